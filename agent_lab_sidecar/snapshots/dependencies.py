"""Describes installed dependencies without reading most of their files, so that a reinstallation can be recognized."""

import csv
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..common.hashing import compute_digest
from ..common.text import format_path
from ..masking.key_file_patterns import KEY_FILE_PATTERNS
from ..records.files import DependencyDirectory
from .database import CHUNK_BYTES, SnapshotDatabase
from .git import read_if_file
from .package_sources import PackageSources, find_state_files, read_package_sources
from .timestamps import read_stable_signature
from .tree import Snapshot, format_relative_path

NODE_MODULES = "node_modules"
MODULE_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts", ".node", ".wasm")
_CACHE_DIRECTORY = re.compile(
    r"(.*[._-])?(cache|te?mp|logs|coverage|reports?|results)([._-].*)?|\.(vite|ignored|old|astro|nitro|mf).*"
)
_MAX_MODULE_DEPTH = 4
_MAX_LISTED_PACKAGES = 100
_MAX_SCRIPT_BYTES = 16_384
_EDITABLE_FLAG = re.compile(rb'"editable":\s*true')
_ENVIRONMENT_FILES = ("pyvenv.cfg", ".gitignore", "CACHEDIR.TAG", "lib64")


class InstallerFile(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A small file or a symlink that an installer generated. Its content may differ with each installation."""

    data: bytes
    """The content, or the target of a symlink."""
    mode: int
    """Includes the file type."""
    modified_ns: int


class DependencyManifest(msgspec.Struct):
    """The contents of a node_modules directory or a virtual environment, by relative path."""

    packages: dict[bytes, bytes] = {}
    """For a Node package's directory, the digest of package.json. For a .dist-info, `compute_record_digest`.

    Empty for a directory of generated modules, such as .prisma.
    """
    files: dict[bytes, InstallerFile] = {}
    sources: PackageSources = {}


class RecordRow(NamedTuple):
    """A file that a Python distribution installed."""

    path: str
    """Relative to site-packages."""
    digest: str
    size: int


def is_virtual_env(directory: str) -> bool:
    """Return whether `directory` is a Python virtual environment."""
    return os.path.isfile(os.path.join(directory, "pyvenv.cfg"))


def is_cache_directory(name: str) -> bool:
    """Return whether `name` is that of a directory for a Node tool's caches or reports, which no code imports."""
    return bool(_CACHE_DIRECTORY.fullmatch(name))


def get_package_name(path: bytes) -> str:
    """Return the name of the package at `path`, which is a key of `DependencyManifest.packages`."""
    if path.endswith(b".dist-info"):
        return os.fsdecode(posixpath.basename(path).partition(b"-")[0]).lower()
    return os.fsdecode(path).rpartition(f"{NODE_MODULES}/")[2]


def describe_packages(path: str, packages: Iterable[bytes]) -> DependencyDirectory:
    """Return the record of the dependency directory `path` with `packages`, which are keys of its manifest."""
    names = sorted({format_path(get_package_name(package)) for package in packages})
    return DependencyDirectory(path, tuple(names[:_MAX_LISTED_PACKAGES]))


def load_manifest(database: SnapshotDatabase, content_id: bytes) -> DependencyManifest:
    """Return the manifest `content_id` in `database`, or an empty one if `content_id` is empty."""
    if not content_id:
        return DependencyManifest()
    return msgspec.msgpack.decode(database.read_content(content_id), type=DependencyManifest)


def iter_installations(database: SnapshotDatabase, old: Snapshot, new: Snapshot) -> Iterator[DependencyDirectory]:
    """Yield the packages that were installed or upgraded between the snapshots `old` and `new`."""
    if old.dependencies is None:
        return
    for path, content_id in sorted((new.dependencies or {}).items()):
        if (old_id := old.dependencies.get(path, b"")) != content_id:
            added = (
                load_manifest(database, content_id).packages.items() - load_manifest(database, old_id).packages.items()
            )
            if added:
                yield describe_packages(format_relative_path(path, new.subdirectory), (package for package, _ in added))


def is_built_from_directory(dist_info: Path) -> bool:
    """Return whether the distribution with `dist_info` contains a copy of a local project's code."""
    origin = read_if_file(dist_info / "direct_url.json")
    return b'"dir_info"' in origin and not _EDITABLE_FLAG.search(origin)


def read_record(dist_info: Path) -> list[RecordRow]:
    """Return the rows with a digest in the RECORD file of the directory `dist_info`."""
    with suppress(csv.Error):
        rows = csv.reader(os.fsdecode(read_if_file(dist_info / "RECORD")).splitlines())
        return [RecordRow(row[0], row[1], int(row[2])) for row in rows if len(row) == 3 and row[2].isdecimal()]
    return []


def compute_record_digest(rows: list[RecordRow]) -> bytes:
    """Return a digest of the code that `rows` list. It omits metadata and scripts, which depend on the installer."""
    lines = sorted(
        f"{row.path},{row.digest}"
        for row in rows
        if (".dist-info/" not in row.path or row.path.endswith("/entry_points.txt"))
        and not (row.path.startswith(("../../../bin/", "../../Scripts/")) and row.size <= _MAX_SCRIPT_BYTES)
    )
    return compute_digest(os.fsencode("\n".join(lines)))


class ManifestReader:
    """Reads the manifest of the dependency `directory` at the time `now_ns`."""

    def __init__(self, directory: str, now_ns: int) -> None:
        self._directory, self._now_ns = directory, now_ns
        self._manifest = DependencyManifest()
        self.signatures: dict[bytes, int] = {}
        """The manifest is valid until the signature of one of these paths changes."""

    def read_manifest(self) -> DependencyManifest:
        """Return the manifest. Paths that cannot be read are omitted."""
        if os.path.basename(self._directory) == NODE_MODULES:
            self._add_node_packages()
            state_files = find_state_files(Path(self._directory))
            sources = read_package_sources({name: self._watch(str(path)) for name, path in state_files.items()})
            names = set(map(get_package_name, self._manifest.packages))
            self._manifest.sources = {name: digests for name, digests in sources.items() if name in names}
        else:
            self._add_python_packages()
        return self._manifest

    def _add_node_packages(self) -> None:
        stack = [""]
        while stack:
            prefix = stack.pop()
            for entry in self._iter_entries(prefix):
                path = prefix + entry.name
                if not entry.is_dir(follow_symlinks=False):
                    self._add_file(path, CHUNK_BYTES)
                elif prefix in (".pnpm/", ".bun/") and entry.name != NODE_MODULES:
                    stack.append(f"{path}/{NODE_MODULES}/")
                elif entry.name in (".bin", ".pnpm", ".bun", NODE_MODULES) or entry.name.startswith("@"):
                    stack.append(f"{path}/")
                elif not entry.name.startswith(".") and (data := read_if_file(self._watch(f"{path}/package.json"))):
                    self._manifest.packages[os.fsencode(path)] = compute_digest(data)
                    if os.path.isdir(nested := os.path.join(entry.path, NODE_MODULES)) and not os.path.islink(nested):
                        stack.append(f"{path}/{NODE_MODULES}/")
                elif not is_cache_directory(entry.name) and self._contains_module(f"{path}/", _MAX_MODULE_DEPTH):
                    self._manifest.packages[os.fsencode(path)] = b""

    def _contains_module(self, prefix: str, max_depth: int) -> bool:
        return max_depth > 0 and any(
            self._contains_module(f"{prefix}{entry.name}/", max_depth - 1)
            if entry.is_dir(follow_symlinks=False)
            else entry.name.endswith(MODULE_SUFFIXES)
            for entry in self._iter_entries(prefix)
        )

    def _add_python_packages(self) -> None:
        for entry in self._iter_entries(""):
            if entry.name in _ENVIRONMENT_FILES:
                self._add_file(entry.name, _MAX_SCRIPT_BYTES)
            elif entry.name in ("bin", "Scripts") and not entry.is_symlink():
                for script in self._iter_entries(f"{entry.name}/"):
                    self._add_file(f"{entry.name}/{script.name}", _MAX_SCRIPT_BYTES)
        root = Path(self._directory)
        for pattern in ("lib/*/site-packages", "Lib/site-packages"):
            for site_packages in root.glob(pattern):
                prefix = f"{site_packages.relative_to(root).as_posix()}/"
                for entry in self._iter_entries(prefix):
                    if entry.name.endswith(".dist-info"):
                        self._add_distribution(prefix, entry.name)
                    elif entry.name.endswith((".pth", ".egg-link")) or entry.name.startswith("_virtualenv"):
                        self._add_file(prefix + entry.name, _MAX_SCRIPT_BYTES)

    def _add_distribution(self, prefix: str, name: str) -> None:
        dist_info = self._watch(f"{prefix}{name}/RECORD").parent
        if not (rows := read_record(dist_info)):
            return
        self._manifest.packages[os.fsencode(prefix + name)] = compute_record_digest(rows)
        # An editable install is rebuilt whenever the project's metadata changes, and contains none of its code.
        if _EDITABLE_FLAG.search(read_if_file(dist_info / "direct_url.json")):
            for path in (f"{name}/RECORD", *(row.path for row in rows)):
                self._add_file(posixpath.normpath(posixpath.join(prefix, path)), CHUNK_BYTES)

    def _add_file(self, path: str, max_bytes: int) -> None:
        if path.startswith(("../", "/")) or KEY_FILE_PATTERNS.matches(posixpath.basename(path), False):
            return
        full_path = os.path.join(self._directory, path)
        with suppress(OSError):
            status = os.lstat(full_path)
            if stat.S_ISLNK(status.st_mode):
                data = os.fsencode(os.readlink(full_path))
            elif stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes:
                data = self._watch(path).read_bytes()
            else:
                return
            self._manifest.files[os.fsencode(path)] = InstallerFile(data, status.st_mode, status.st_mtime_ns)

    def _iter_entries(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        with suppress(OSError), os.scandir(self._watch(prefix)) as entries:
            yield from sorted(entries, key=lambda entry: entry.name)

    def _watch(self, path: str) -> Path:
        """Record the signature of the relative `path`, and return its absolute path."""
        full_path = os.path.join(self._directory, path)
        self.signatures[os.fsencode(full_path)] = read_stable_signature(os.fsencode(full_path), self._now_ns)
        return Path(full_path)
