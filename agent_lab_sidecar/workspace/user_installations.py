"""Gives a working copy the packages that the user installed between two turns."""

import json
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..common.filesystem import remove_tree
from ..records.files import DependencyDirectory, UserEdit
from ..snapshots.database import SnapshotDatabase
from ..snapshots.dependencies import (
    NODE_MODULES,
    DependencyManifest,
    ManifestReader,
    get_package_name,
    is_built_from_directory,
    is_virtual_env,
    load_manifest,
    read_record,
)
from ..snapshots.git import read_if_file
from ..snapshots.tree import Snapshot, format_relative_path, load_snapshot
from ..store.store import Store
from .dependencies import UserPackages, restore_dependencies
from .ignored_files import IgnoredFileCopier
from .writer import make_directories

_REQUIREMENT = re.compile(rb"^Requires-Dist: *([\w.-]+)(?!.*\bextra *==)", re.MULTILINE)


def copy_installation(
    store: Store, database: SnapshotDatabase, start_id: str, edit: UserEdit, installed: DependencyDirectory, root: Path
) -> bool:
    """Repeat the changes of `edit` to the directory of `installed` in the copy of the snapshot `start_id` at `root`.

    The trial's other packages stay, and the baseline's are not added. Returns False if that is impossible.
    """
    snapshots = [load_snapshot(database, snapshot_id) for snapshot_id in (start_id, edit.before, edit.after)]
    manifest_ids, subdirectory = snapshots[-1].dependencies or {}, snapshots[-1].subdirectory
    key = next((key for key in manifest_ids if format_relative_path(key, subdirectory) == installed.path), b"")
    target = root / os.fsdecode(key)
    if not (manifest_ids.get(key) and target.parent.is_dir() and target.resolve() == target):
        return False
    start, before, after = (load_manifest(database, (item.dependencies or {}).get(key, b"")) for item in snapshots)
    if target.name != NODE_MODULES and before.files and not is_virtual_env(str(target)):
        return False  # The baseline created the environment, and the trial did not.
    added = [package for package, digest in after.packages.items() if before.packages.get(package) != digest]
    current = ManifestReader(str(target), 0).read_manifest()
    # The start snapshot's time makes every later file count as reinstalled, because the baseline may have patched it.
    snapshot = replace(snapshots[0], dependencies={key: manifest_ids[key]})
    old_names = set(map(get_package_name, before.packages))
    new_paths = frozenset(package for package in added if get_package_name(package) not in old_names)
    user_packages = UserPackages(new_paths, snapshots[-1].created_ns)
    with tempfile.TemporaryDirectory(prefix="installation-", dir=root.parent) as scratch:
        source = Path(scratch, "source")
        if not _build_directory(store, database, snapshot, root, os.fsdecode(key), source, user_packages=user_packages):
            return False
        if any(is_built_from_directory(source / os.fsdecode(package)) for package in added):
            return False  # It may contain the baseline's earlier work.
        baseline_packages = after.packages.items() - start.packages.items() - current.packages.items()
        missing_names = {_normalize_name(get_package_name(path)) for path, _ in baseline_packages if path not in added}
        if any(not missing_names.isdisjoint(_read_requirements(source / os.fsdecode(package))) for package in added):
            return False
        if not (before.packages or before.files or os.path.lexists(target)):
            source.rename(target)
            return True
        target.mkdir(exist_ok=True)
        _remove_replaced_packages(target, current, before, after, added)
        paths = [path for package in added for path in _iter_package_paths(source, package)]
        paths += _iter_changed_installer_files(before, after, include_state=current.packages == before.packages)
        for path in paths:
            if os.path.lexists(source / path):
                make_directories(os.fsencode(target), os.fsencode(path[: path.rfind("/") + 1]))
                remove_tree(os.fsencode(target / path))
                (source / path).rename(target / path)
    return True


def _build_directory(
    store: Store,
    database: SnapshotDatabase,
    snapshot: Snapshot,
    root: Path,
    path: str,
    output_directory: Path,
    *,
    user_packages: UserPackages,
) -> bool:
    """Write the dependency directory `path` of `snapshot` to `output_directory`, and return whether it is complete.

    It is built at `path` under `root`, because its scripts contain that location.
    """
    copier, target, backup = IgnoredFileCopier(store, snapshot, str(root)), root / path, output_directory.parent / "old"
    if not copier.has_original:
        return False
    with suppress(FileNotFoundError):
        target.rename(backup)
    try:
        copier.copy_path(path)
        return not list(restore_dependencies(database, snapshot, copier, {path}, user_packages))
    finally:
        for old, new in ((target, output_directory), (backup, target)):
            with suppress(FileNotFoundError):
                old.rename(new)


def _remove_replaced_packages(
    target: Path, current: DependencyManifest, before: DependencyManifest, after: DependencyManifest, added: list[bytes]
) -> None:
    """Remove from `target` the `current` packages that the user uninstalled, or that one of `added` replaces."""
    removed = {_get_package_key(package) for package in (*added, *(before.packages.keys() - after.packages.keys()))}
    paths = [
        path
        for package in current.packages
        if _get_package_key(package) in removed
        for path in _iter_package_paths(target, package)
    ]
    for path in (*paths, *map(os.fsdecode, before.files.keys() - after.files.keys())):
        if (parent := (target / path).parent).is_dir() and parent.resolve().is_relative_to(target):
            remove_tree(os.fsencode(target / path))
            with suppress(OSError):  # Python would import an empty directory as a namespace package.
                parent.rmdir()
    target.mkdir(exist_ok=True)


def _iter_package_paths(directory: Path, package: bytes) -> Iterator[str]:
    """Yield the paths that belong to `package`, relative to the dependency `directory`, without nested packages."""
    path = os.fsdecode(package)
    if not path.endswith(".dist-info"):
        yield from (f"{path}/{name}" for name in os.listdir(directory / path) if name != NODE_MODULES)
        return
    for row in read_record(directory / path):
        file_path = posixpath.normpath(posixpath.join(posixpath.dirname(path), row.path))
        if not f"{file_path}/".startswith(("../", "./", "/", f"{path}/")):
            yield file_path
    yield path


def _iter_changed_installer_files(
    before: DependencyManifest, after: DependencyManifest, *, include_state: bool
) -> Iterator[str]:
    """Yield the installer files that differ. Hidden state files list every package, so they need `include_state`."""
    for path, file in after.files.items():
        is_state = path.startswith(b".") and b".bin/" not in path and not stat.S_ISLNK(file.mode)
        if (path not in before.files or before.files[path].data != file.data) and (include_state or not is_state):
            yield os.fsdecode(path)


def _read_requirements(package: Path) -> set[str]:
    """Return the normalized names of the packages that the installed `package` depends on."""
    names = [name.decode() for name in _REQUIREMENT.findall(read_if_file(package / "METADATA"))]
    with suppress(ValueError, TypeError, AttributeError):
        metadata = json.loads(read_if_file(package / "package.json"))
        names += (name for key in ("dependencies", "peerDependencies") for name in metadata.get(key, ()))
    return set(map(_normalize_name, names))


def _get_package_key(package: bytes) -> str:
    """Return a key that the versions of `package` share. The path of a .dist-info contains the version."""
    return get_package_name(package) if package.endswith(b".dist-info") else os.fsdecode(package)


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
