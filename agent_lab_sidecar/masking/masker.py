"""Replaces secrets with placeholders. Under one masking key, placeholders are equal only if their secrets are."""

import copy
import hashlib
import hmac
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import msgspec
from msgspec.structs import asdict

from ..common.codec import encode_json
from ..common.messages import Message
from ..records.placeholders import PLACEHOLDER, has_placeholder
from ..records.run import Run
from .key_files import read_dsh_credentials, read_workspace_variables
from .run_variables import find_run_variables
from .secret_patterns import UNKEYED_PLACEHOLDER, compile_assignment, compile_literal_search, select_candidate_patterns
from .variables import Secrets, Variable, classify_variables, get_environment_secrets, is_random_token

_BATCH_SIZE = 64
_MAX_CANDIDATES = 64
_MAX_ALIGNED_CHARS = 500
_SPLIT_AT_PLACEHOLDERS = re.compile(f"({PLACEHOLDER.pattern})").split
# The JSON keys of struct fields that are never masked: a password that equals one of their values, such as `standard`,
# must not make the record undecodable. Unlike attribute names, these keys are released and cannot be renamed.
_ENUMERATION_KEYS = frozenset(
    {"outcome", "reason", "endReason", "kind", "mode", "source", "status", "state", "verdict", "finding", "type"}
    | {"provider", "model", "effort", "preset", "variant", "sandbox", "approval"}
)

PROCESS_KEY = os.urandom(32)
"""A masking key that lasts as long as this process."""


class Masker:
    """Masks the values in `secrets`, and any text that has the format of a token or a private key.

    With None for the masking `key`, placeholders are unkeyed. `home` is DSH's home directory.
    """

    def __init__(
        self,
        secrets: Iterable[str] = (),
        key: bytes | None = PROCESS_KEY,
        home: Path | None = None,
    ) -> None:
        self._key, self._home = key, home
        self._secrets_by_placeholder: dict[str, str] = {}
        self._variable_cache: dict[str, tuple[list[Variable], list[Variable]]] | None = None
        self._set_secrets(Secrets(frozenset(filter(None, secrets))))

    @classmethod
    def for_environment(cls, key: bytes | None, home: Path | None = None) -> Self:
        """Return a masker that knows the secrets in this process's environment and DSH's credentials in `home`."""
        return cls(get_environment_secrets(os.environ), key, home).with_workspaces()

    def with_secrets(self, values: Iterable[str], assignments: Iterable[Variable] = ()) -> Self:
        """Return a masker that also masks `values` everywhere, and the values of `assignments` after their names."""
        masker = copy.copy(self)
        masker._set_secrets(Secrets(self._secrets.values.union(values), self._secrets.assignments.union(assignments)))
        return masker

    def with_workspaces(self, *workspaces: str | None, variables: Iterable[Variable] = ()) -> Self:
        """Return a masker that also knows the current key files of `workspaces`, DSH's credentials and `variables`."""
        directories = [directory for directory in dict.fromkeys(workspaces) if directory and os.path.isabs(directory)]
        variable_cache = {} if self._variable_cache is None else self._variable_cache
        if "" not in variable_cache:
            variable_cache[""] = read_dsh_credentials(self._home) if self._home else [], []
        for directory in directories:
            if directory not in variable_cache:
                variable_cache[directory] = read_workspace_variables(directory, str(self._home))
        sources = [variable_cache[directory] for directory in ("", *directories)]
        # A value that `cp .env.example .env` left unchanged is public.
        defaults = {variable for _, templates in sources for variable in templates if not is_random_token(variable[1])}
        all_variables = chain(variables, *(file_variables for file_variables, _ in sources))
        candidates = (variable for variable in all_variables if variable not in defaults)
        return self.with_secrets(*classify_variables(candidates, directories))

    def with_runs(self, *runs: Run) -> Self:
        """Return a masker that also knows the secrets that `runs` could have read."""
        workspaces = [run.session.cwd for run in runs] + [run.replay.copy.origin for run in runs if run.replay]
        return self.with_workspaces(*workspaces, variables=chain.from_iterable(map(find_run_variables, runs)))

    def with_file_cache(self) -> Self:
        """Return a masker that searches each workspace only once, for one operation on many runs."""
        masker = copy.copy(self)
        masker._variable_cache = {}
        return masker

    def without_key(self) -> Self:
        """Return a masker whose placeholders are equal on every machine. Its output must never be published."""
        masker = copy.copy(self)
        masker._key = None
        return masker

    def mask(self, text: str) -> str:
        """Return `text` with a placeholder for each secret."""
        for secret in self._secret_encodings:
            if secret in text:
                parts = _SPLIT_AT_PLACEHOLDERS(text)
                parts[::2] = [part.replace(secret, self._get_placeholder(secret)) for part in parts[::2]]
                text = "".join(parts)
        for name, value in self._secrets.assignments:
            if name in text and value in text:
                text = compile_assignment(name, value).sub(self._mask_match, text)
        # A placeholder creates a word boundary, at which another token may start.
        previous_text = None
        while text != previous_text:
            previous_text = text
            for pattern in select_candidate_patterns(text.encode(errors="replace")):
                text = pattern.sub(self._mask_match, text)
        return text

    def mask_all[T](self, value: T) -> T:
        """Return `value` with every string masked, recursing into structs, lists, tuples and dicts."""
        masked: T = self._mask_value(value)
        return masked

    def mask_like(self, text: str, reference: str) -> str:
        """Return `text` with those words masked whose placeholders occur in `reference`. No file is read."""
        if not has_placeholder(reference):
            return text
        words = [
            text,
            *_align_with_placeholders(text, reference),
            *text.split(),
            *re.split(r"""[\s"'`=:@,;()]+""", text),
            *PLACEHOLDER.findall(text),
        ]
        candidates = list(dict.fromkeys(form for word in words for form in (word, word.rstrip(".")) if len(form) > 2))
        for candidate in candidates[:_MAX_CANDIDATES]:
            for placeholder in (_compute_unkeyed_placeholder(candidate), self._compute_placeholder(candidate)):
                if placeholder in reference:
                    text = text.replace(candidate, placeholder)
        return text

    def find_secrets(self, placeholders: Iterable[str]) -> dict[str, str]:
        """Return the secret of each of `placeholders` that this masker knows or has masked."""
        if not (requested := set(placeholders)):
            return {}
        for secret in self._secret_encodings:
            self._get_placeholder(secret)
        return {key: self._secrets_by_placeholder[key] for key in requested if key in self._secrets_by_placeholder}

    def compute_digest(self, text: str) -> str:
        """Return a hex digest of `text` that nobody can compute without the masking key."""
        assert self._key, "an unkeyed masker has no digest"
        return hmac.digest(self._key, text.encode(), "sha256").hex()

    def _set_secrets(self, secrets: Secrets) -> None:
        self._secrets = secrets
        encodings = {encoding for secret in secrets.values for encoding in _list_encodings(secret)}
        # Longest first, so that a secret that contains another is masked completely.
        self._secret_encodings = sorted(encodings, key=lambda secret: (-len(secret), secret))
        literals = (*self._secret_encodings, *sorted(name for name, _ in secrets.assignments))
        self._json_literals = tuple(_escape_for_json(literal).encode(errors="replace") for literal in literals)

    def _mask_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.map_text(self.mask) if isinstance(value, Message) else self.mask(value)
        if isinstance(value, dict):
            return dict(starmap(self._mask_entry, value.items()))
        if isinstance(value, list | tuple):
            batches = (value[start : start + _BATCH_SIZE] for start in range(0, len(value), _BATCH_SIZE))
            return type(value)(chain.from_iterable(map(self._mask_batch, batches)))
        if isinstance(value, msgspec.Struct):
            fields = asdict(value)
            masked_fields = {name: self._mask_value(fields[name]) for name in _list_maskable_fields(type(value))}
            return type(value)(**fields | masked_fields)
        return value

    def _mask_batch(self, items: Sequence[Any]) -> Sequence[Any]:
        if not self._may_contain_secret(items):
            return items
        return [self._mask_value(item) if self._may_contain_secret(item) else item for item in items]

    def _may_contain_secret(self, value: object) -> bool:
        """Search the JSON of `value` once, which is much faster than searching each string and rarely matches."""
        text = encode_json(value)
        return compile_literal_search(self._json_literals)(text) or bool(select_candidate_patterns(text))

    def _mask_entry(self, key: str, item: Any) -> tuple[str, Any]:
        """Mask a dict entry as a whole, because a `key` such as `api_key` identifies `item` as a secret."""
        key = self.mask(key)
        if isinstance(item, str) and (entry := self.mask(f'{key}": "{item}')).startswith(f'{key}": "'):
            return key, entry[len(key) + 4 :]
        return key, self._mask_value(item)

    def _mask_match(self, match: re.Match[str]) -> str:
        text, placeholder = match.string, self._get_placeholder(match[1])
        return text[match.start() : match.start(1)] + placeholder + text[match.end(1) : match.end()]

    def _get_placeholder(self, secret: str) -> str:
        placeholder, unkeyed = self._compute_placeholder(secret), _compute_unkeyed_placeholder(secret)
        if secret != unkeyed:
            self._secrets_by_placeholder[placeholder] = self._secrets_by_placeholder[unkeyed] = secret
        return placeholder

    def _compute_placeholder(self, secret: str) -> str:
        """Derive the keyed form from the unkeyed one, so that stored unkeyed placeholders convert without `secret`."""
        unkeyed = _compute_unkeyed_placeholder(secret)
        if not self._key:
            return unkeyed
        return f"[secret:{self.compute_digest('key id')[:6]}:{self.compute_digest(unkeyed)[:12]}]"


@cache
def _list_maskable_fields(struct_type: type[msgspec.Struct]) -> tuple[str, ...]:
    names_and_keys = zip(struct_type.__struct_fields__, struct_type.__struct_encode_fields__, strict=True)
    return tuple(name for name, key in names_and_keys if key not in _ENUMERATION_KEYS)


@lru_cache(maxsize=4096)
def _compute_unkeyed_placeholder(secret: str) -> str:
    if re.fullmatch(UNKEYED_PLACEHOLDER, secret):
        return secret
    rounds = 10_000 if len(secret) < 20 else 1
    digest = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"agent-lab", rounds)
    return f"[secret:{digest.hex()[:12]}]"


def _align_with_placeholders(text: str, reference: str) -> Iterator[str]:
    """Yield each part of `text` whose surroundings equal those of a placeholder in `reference`."""
    for match in islice(PLACEHOLDER.finditer(reference), _MAX_CANDIDATES):
        offsets = range(min(len(text), _MAX_ALIGNED_CHARS))
        starts = [size for size in offsets if reference.endswith(text[:size], 0, match.start())]
        ends = [len(text) - size for size in offsets if reference.startswith(text[len(text) - size :], match.end())]
        yield from (text[start:end] for start in starts[-4:] for end in ends[-4:])


def _escape_for_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _list_encodings(secret: str) -> set[str]:
    return {secret, _escape_for_json(secret), json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace")}
