"""Collects the files of a variant's DSH patches."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..common.codec import Record
from ..common.errors import LimitExceededError
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
lazy from ..masking.key_file_patterns import KEY_FILE_PATTERNS

_MAX_FILE_COUNT = 5_000
_SCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")
_SKIPPED_DIRECTORIES = ("node_modules", "__pycache__")
_YAML_PATH_PATTERN = r"""(?<![\w./])(\.\.?/[^\s'",\]}]+)|\bname"?: *['"]?((?:/|[A-Za-z]:)[^\s'",\]}]+)"""
_YAML_SPACED_PATH_PATTERN = r"""(?m)\bname"?: *['"]?(\.\.?/[^'",}#\n]*[^\s'",}#])"""
_SCRIPT_PATH_PATTERN = r"""['"`]([\w.][\w./@ -]{2,200})['"`]"""


class PatchSet(Record, frozen=True):
    """The patches of a variant. Variants with equal patch sets and presets share a host."""

    patches: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """The patches, and the local files that they and their plugins reference."""
    digest: str = ""


def read_patches(patches: Sequence[Path]) -> PatchSet:
    """Return the patch set of `patches`.

    Its digest also covers the plugins' code, and depends on neither the files' location nor their line endings.
    """
    digests: dict[Path, str] = {}
    queue = list(patches)
    for path in queue:
        if path not in digests:
            data = path.read_bytes().replace(b"\r\n", b"\n")
            digests[path] = compute_hex_digest(data)
            queue += (
                reference
                for reference in _find_referenced_files(path, data, is_patch=path in patches)
                if not KEY_FILE_PATTERNS.matches(reference.name, False)
            )
        if len(digests) > _MAX_FILE_COUNT:
            raise LimitExceededError(Message("patches.too-many-files", path=patches[0], max_files=_MAX_FILE_COUNT))
    # package.json determines how Node loads a script. It is not hashed, so that a version bump keeps the digest.
    manifests = (_find_package_manifest(path) for path in digests if path.suffix in _SCRIPT_SUFFIXES)
    files = dict.fromkeys([*digests, *filter(None, manifests)])
    digest = compute_hex_digest("".join(digests.values())) if digests else ""
    return PatchSet(tuple(map(str, patches)), tuple(map(str, files)), digest)


def _find_referenced_files(path: Path, data: bytes, *, is_patch: bool) -> Iterator[Path]:
    text, references = data.decode(errors="replace"), []
    if is_patch or path.suffix in (".yml", ".yaml"):
        references = [relative or absolute for relative, absolute in re.findall(_YAML_PATH_PATTERN, text)]
        references += re.findall(_YAML_SPACED_PATH_PATTERN, text)
    elif path.suffix in _SCRIPT_SUFFIXES:
        references = re.findall(_SCRIPT_PATH_PATTERN, text)
    for reference in dict.fromkeys(references):
        target = Path(os.path.normpath(path.parent / reference))
        is_relative = reference.startswith(("./", "../"))
        if os.path.isfile(target):
            yield target
        elif is_relative and os.path.isdir(target) and not path.is_relative_to(target):
            yield from _walk_source_files(target)
        elif is_relative:
            yield from (script for suffix in _SCRIPT_SUFFIXES if os.path.isfile(script := Path(f"{target}{suffix}")))


def _walk_source_files(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = sorted(
            name for name in subdirectories if name not in _SKIPPED_DIRECTORIES and name[0] != "."
        )
        yield from (path for name in sorted(names) if name[0] != "." and (path := Path(parent, name)).is_file())


def _find_package_manifest(script: Path) -> Path | None:
    return next(filter(os.path.isfile, (directory / "package.json" for directory in script.parents)), None)
