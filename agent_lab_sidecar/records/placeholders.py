"""The text that replaces a masked secret: `[secret:KEY_ID:DIGEST]`.

An unkeyed placeholder, `[secret:DIGEST]`, confirms a guess of its secret. Runs of 0.5 and job plans contain that form,
and masking them again converts it.
"""

import re

from ..common.codec import encode_json

PLACEHOLDER = re.compile(r"\[secret:(?:[0-9a-f]{6}:)?[0-9a-f]{12}\]")
_KEY_ID = re.compile(rb"\[secret:([0-9a-f]{6}:)?[0-9a-f]{12}\]")


def has_placeholder(text: str) -> bool:
    """Return whether `text` contains the placeholder of a secret."""
    return PLACEHOLDER.search(text) is not None


def erase_placeholders(text: str) -> str:
    """Return `text` with all placeholders made equal, so that it depends on no secret and no key."""
    return PLACEHOLDER.sub("[secret]", text)


def find_key_ids(value: object) -> set[bytes]:
    """Return the key ids of the placeholders in a JSON-encodable `value`. An unkeyed placeholder has an empty id."""
    return set(_KEY_ID.findall(encode_json(value)))


def match_masked_text(masked: str, original: str) -> dict[str, str] | None:
    """Return the part of `original` that each placeholder in `masked` replaces, or None if the rest differs."""
    prefix, *literals = PLACEHOLDER.split(masked)
    if not original.startswith(prefix):
        return None
    secrets, offset = {}, len(prefix)
    for number, (placeholder, literal) in enumerate(zip(PLACEHOLDER.findall(masked), literals, strict=True), 1):
        index = original.rfind(literal) if number == len(literals) else original.find(literal, offset + 1)
        if index <= offset:
            return None
        secrets[placeholder], offset = original[offset:index], index + len(literal)
    return secrets if offset == len(original) else None
