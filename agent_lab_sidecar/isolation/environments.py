"""Finds the installed environments that a shell uses, and the installations of a project in them."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.request import url2pathname

import msgspec

from ..snapshots.git import read_if_file

_ENVIRONMENT_NAMES = (".venv", "venv", "node_modules")
_SITE_PATTERNS = ("lib/python3*/*-packages", "Lib/site-packages")


class LocalInstallation(NamedTuple):
    """A Python package that was installed from the directory `project`."""

    name: str
    project: str
    installed_paths: tuple[str, ...]
    """Its top-level packages and modules. Empty if the installation is editable."""

    def has_source_in(self, directory: str) -> bool:
        """Return whether the project in `directory` is a version of this package, by its name."""
        paths = (
            os.path.join(directory, parent, self.name + suffix)
            for parent in ("", "src")
            for suffix in ("/__init__.py", ".py")
        )
        pattern = rb"(?im)^name\s*=\s*.%b['\"]" % re.escape(os.fsencode(self.name)).replace(b"_", b"[-_.]")
        return any(map(os.path.exists, paths)) or bool(
            re.search(pattern, read_if_file(Path(directory, "pyproject.toml")))
        )


class _DirectoryInfo(msgspec.Struct):
    editable: bool = False


class _DirectUrl(msgspec.Struct):
    url: str
    dir_info: _DirectoryInfo


def list_search_directories(environment: dict[str, str]) -> list[str]:
    """Return the real paths of the absolute entries of PATH in `environment`."""
    entries = environment.get("PATH", "").split(os.pathsep)
    return [os.path.realpath(entry) for entry in dict.fromkeys(entries) if os.path.isabs(entry)]


def find_environment_root(path: str) -> str | None:
    """Return the outermost Python environment or node_modules directory that contains `path`, if any."""
    for directory in reversed((Path(path), *Path(path).parents)):
        markers = (directory / "pyvenv.cfg", directory / "conda-meta")
        if directory.name == "node_modules" or any(map(os.path.exists, markers)):
            return str(directory)
    return None


def list_project_environments(directory: str) -> list[str]:
    """Return the environments that have their usual names at the top of the project `directory`."""
    return [path for name in _ENVIRONMENT_NAMES if os.path.isdir(path := os.path.join(directory, name))]


def list_local_installations(search_directories: Iterable[str]) -> Iterator[LocalInstallation]:
    """Yield the packages that the Pythons in `search_directories` have installed from local directories."""
    for prefix in dict.fromkeys(map(os.path.dirname, search_directories)):
        for site_directory in _list_site_directories(prefix):
            with suppress(OSError):
                yield from _scan_site_directory(site_directory, site_directory.stat().st_mtime_ns)


@lru_cache
def _list_site_directories(prefix: str) -> list[Path]:
    return [path.resolve() for pattern in _SITE_PATTERNS for path in Path(prefix).glob(pattern)]


@lru_cache
def _scan_site_directory(directory: Path, _modified_ns: int) -> list[LocalInstallation]:
    """Read the records that PEP 610 defines. An installation changes `_modified_ns`, which invalidates the cache."""
    installations = []
    for path in directory.glob("*.dist-info/direct_url.json"):
        with suppress(msgspec.DecodeError, OSError, ValueError):
            origin = msgspec.json.decode(read_if_file(path), type=_DirectUrl)
            records = (
                [] if origin.dir_info.editable else os.fsdecode(read_if_file(path.with_name("RECORD"))).splitlines()
            )
            names = {line.partition(",")[0].partition("/")[0] for line in records} - {"", "..", "__pycache__"}
            installed_paths = tuple(str(directory / name) for name in sorted(names - {path.parent.name}))
            project = os.path.realpath(url2pathname(origin.url, require_scheme=True))
            installations.append(LocalInstallation(path.parent.name.partition("-")[0], project, installed_paths))
    return installations
