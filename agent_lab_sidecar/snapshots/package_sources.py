"""Reads which archive or commit each Node package came from. Two builds of a package can share one package.json."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..common.hashing import compute_digest
from .git import read_if_file

type PackageSources = dict[str, list[bytes]]
"""By package name, the sorted digests of its sources. A source itself may be a URL with credentials."""

_PNPM_ENTRY = re.compile(r"^  '?/?(@?[^@\s']+)@.*:\r?\n    resolution: (.*)", re.MULTILINE)
_YARN_STATE_ENTRY = re.compile(r'^"(@?[^@\s"]+)@(?:virtual:\w+#)?(.*)":', re.MULTILINE)
_BUN_ENTRY = re.compile(r'^    "(?:[^"]*/)??((?:@[^"/]+/)?[^"/]+)": (\[".*\])', re.MULTILINE)


def _parse_npm_state(text: str) -> Iterator[tuple[str, str]]:
    for path, entry in json.loads(text)["packages"].items():
        yield path.rpartition("node_modules/")[2], entry.get("integrity") or entry.get("resolved") or ""


def _parse_yarn_integrity(text: str) -> Iterator[tuple[str, str]]:
    for pattern, url in json.loads(text)["lockfileEntries"].items():
        yield pattern[0] + pattern[1:].partition("@")[0], url


_PARSERS: dict[str, Callable[[str], Iterable[tuple[str, str]]]] = {
    "node_modules/.package-lock.json": _parse_npm_state,
    "node_modules/.pnpm/lock.yaml": _PNPM_ENTRY.findall,
    "node_modules/.yarn-integrity": _parse_yarn_integrity,
    "node_modules/.yarn-state.yml": _YARN_STATE_ENTRY.findall,
    "bun.lock": _BUN_ENTRY.findall,
}


def find_state_files(node_modules: Path) -> dict[str, Path]:
    """Return the installer's files that describe `node_modules`, by name. A workspace has them in its root."""
    for directory in node_modules.parents:
        paths = {name: directory / name for name in _PARSERS if os.path.isfile(directory / name)}
        if paths or os.path.exists(directory / ".git"):
            return paths
    return {}


def read_package_sources(state_files: dict[str, Path]) -> PackageSources:
    """Return the sources in `state_files`, which is a result of `find_state_files`. Invalid files are skipped."""
    sources: dict[str, set[bytes]] = {}
    for file_name, path in state_files.items():
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            for name, source in _PARSERS[file_name](read_if_file(path).decode()):
                if source:
                    sources.setdefault(name, set()).add(compute_digest(source.encode()))
    return {name: sorted(digests) for name, digests in sources.items()}
