"""Completes the dependency directories of a working copy with the packages that were reinstalled after its snapshot.

A file that changed after the snapshot may contain the solution. It is copied only if it belongs to a package that
was installed then, and only as its installer wrote it.
"""

import base64
import hashlib
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ..common.filesystem import remove_tree
from ..common.hashing import compute_digest
from ..common.messages import Message
from ..common.text import format_list, format_path
from ..records.files import DependencyDirectory
from ..snapshots.database import SnapshotDatabase
from ..snapshots.dependencies import (
    NODE_MODULES,
    DependencyManifest,
    ManifestReader,
    RecordRow,
    compute_record_digest,
    describe_packages,
    get_package_name,
    is_virtual_env,
    load_manifest,
    read_record,
)
from ..snapshots.git import read_if_file
from ..snapshots.package_sources import PackageSources, find_state_files, read_package_sources
from ..snapshots.tree import Entry, Snapshot, format_relative_path, walk_tree
from .ignored_files import IgnoredFileCopier
from .node_projects import NodeProject, has_install_script

_MAX_EXTRACTION_PAUSE_NS = 5 * 10**9
# npm, pnpm and Yarn write one of these files after everything else.
_COMPLETION_MARKERS = (
    ".package-lock.json",
    ".modules.yaml",
    ".pnpm-workspace-state-v1.json",
    ".yarn-integrity",
    ".yarn-state.yml",
)


class UserPackages(NamedTuple):
    """The packages that the user added between two turns, which the baseline's earlier turns did not have."""

    paths: frozenset[bytes]
    """Keys of a manifest's `packages`."""
    snapshot_ns: int
    """The time of the snapshot after their installation."""


def restore_dependencies(
    database: SnapshotDatabase,
    snapshot: Snapshot,
    copier: IgnoredFileCopier,
    ignored_paths: set[str],
    user_packages: UserPackages | None = None,
) -> Iterator[DependencyDirectory]:
    """Complete the dependency directories among the `ignored_paths` of `snapshot`, which `copier` has copied.

    Yields those that remain incomplete. `user_packages` need no verification unless they have changed since.
    """
    content_ids = snapshot.dependencies
    if content_ids is None:
        content_ids = {os.fsencode(path): b"" for path in ignored_paths if _is_dependency_path(copier, path)}
    project = NodeProject(database, snapshot, copier)
    for encoded_path, content_id in sorted(content_ids.items()):
        path, display_path = os.fsdecode(encoded_path), format_relative_path(encoded_path, snapshot.subdirectory)
        if not content_id:
            if _are_all_packages_missing(copier, path):
                yield DependencyDirectory(display_path)
            continue
        manifest = load_manifest(database, content_id)
        if posixpath.basename(path) == NODE_MODULES:
            restorer = _NodeRestorer(
                database, snapshot, copier, path, manifest, project=project, user_packages=user_packages
            )
            packages = restorer.restore_directory()
            outputs = project.remove_incomplete_outputs(path, ignored_paths)
        else:
            packages, outputs = _PythonRestorer(copier, path, manifest).restore_directory(), []
        if packages or outputs:
            missing = describe_packages(display_path, packages)
            yield replace(missing, packages=(*(f"./{format_path(output)}" for output in outputs), *missing.packages))


def describe_missing_dependencies(missing: DependencyDirectory) -> Message:
    """Return the message that says which packages are `missing`."""
    if not missing.packages:
        return Message("workspace.dependencies-missing", path=missing.path)
    if outputs := _list_build_outputs(missing):
        return Message("workspace.build-output-missing", path=missing.path, outputs=format_list(outputs, 5))
    return Message("workspace.packages-missing", path=missing.path, packages=format_list(missing.packages, 5))


def is_reinstalled(working_directory: str, missing: DependencyDirectory) -> bool:
    """Return whether the copy's `working_directory` now has any `missing` package, and all generated code."""
    directory = os.path.normpath(os.path.join(working_directory, missing.path))
    if not all(os.path.exists(os.path.join(directory, output)) for output in _list_build_outputs(missing)):
        return False
    manifest = ManifestReader(directory, 0).read_manifest()
    names = {name for name in missing.packages if not name.startswith("./")}
    if not names:
        return bool(manifest.packages or manifest.files)
    installed_names = set(map(get_package_name, manifest.packages))
    generated_names = {name for name in names if name.startswith(".")}
    return generated_names <= installed_names and not names.isdisjoint(installed_names)


def _list_build_outputs(missing: DependencyDirectory) -> list[str]:
    """Among the names of `missing`, the build output of a linked package is a relative path such as ./lib/dist."""
    return [name.removeprefix("./") for name in missing.packages if name.startswith("./")]


def _is_dependency_path(copier: IgnoredFileCopier, path: str) -> bool:
    return posixpath.basename(path) in (NODE_MODULES, ".venv", "venv") or is_virtual_env(copier.get_source_path(path))


def _are_all_packages_missing(copier: IgnoredFileCopier, path: str) -> bool:
    """Without a manifest, only the deletion or the reinstallation of the entire directory `path` can be recognized."""
    if path in copier.missing_paths:
        return True
    if not any(omitted_path.startswith(f"{path}/") for omitted_path in copier.omitted_paths):
        return False
    source, target = (
        ManifestReader(directory, 0).read_manifest().packages
        for directory in (copier.get_source_path(path), os.path.join(copier.destination, path))
    )
    return bool(source and not target)


class _Restorer:
    """Restores the dependency directory `path` to `manifest`. Other paths are relative to that directory."""

    def __init__(self, copier: IgnoredFileCopier, path: str, manifest: DependencyManifest) -> None:
        self._copier, self._path, self._manifest = copier, path, manifest
        self._source, self._target = Path(copier.get_source_path(path)), Path(copier.destination, path)
        prefix = f"{path}/"
        self._changed_paths = {name.removeprefix(prefix) for name in copier.omitted_paths if name.startswith(prefix)}
        self._restored_paths: set[str] = set()

    def restore_directory(self) -> list[bytes]:
        """Restore what can be restored, and return the paths of the other packages."""
        copier = self._copier
        for encoded_path, file in self._manifest.files.items():
            if not os.path.lexists(self._target / (path := os.fsdecode(encoded_path))):
                copier.write_installer_file(f"{self._path}/{path}", file)
                self._changed_paths.discard(path)
                self._restored_paths.add(f"{self._path}/{path}")
        missing_packages = [
            package
            for package, digest in self._manifest.packages.items()
            if not self._restore_package(os.fsdecode(package), digest)
        ]
        copier.omitted_paths = [path for path in copier.omitted_paths if path not in self._restored_paths]
        if not missing_packages:
            copier.missing_paths = [path for path in copier.missing_paths if path != self._path]
            if self._path not in copier.copied_paths:
                copier.copied_paths.append(self._path)
        return missing_packages

    def _restore_package(self, package: str, digest: bytes) -> bool:
        """Copy the changed files of `package`, and return whether it is complete. `digest` is from the manifest."""
        raise NotImplementedError

    def _copy_changed_file(self, path: str) -> bool:
        if is_copied := self._copier.copy_reinstalled_file(f"{self._path}/{path}"):
            self._changed_paths.discard(path)
            self._restored_paths.add(f"{self._path}/{path}")
        return is_copied


class _PythonRestorer(_Restorer):
    """Verifies each file with the digest in its distribution's RECORD."""

    def _restore_package(self, package: str, digest: bytes) -> bool:
        if self._restore_files(package, digest):
            return True
        remove_tree(os.fsencode(self._target / package))  # Otherwise an installer would consider it installed.
        return False

    def _restore_files(self, package: str, digest: bytes) -> bool:
        record_path = f"{package}/RECORD"
        if record_path in self._changed_paths and compute_record_digest(read_record(self._source / package)) == digest:
            self._copy_changed_file(record_path)
        if not (self._target / record_path).exists():
            return False
        for row in read_record(self._target / package) if self._has_changed_code else ():
            path = posixpath.normpath(posixpath.join(posixpath.dirname(package), row.path))
            if path in self._changed_paths and not (self._matches_row(path, row) and self._copy_changed_file(path)):
                return False
        return True

    @cached_property
    def _has_changed_code(self) -> bool:
        return any(not path.endswith(".pyc") for path in self._changed_paths)

    def _matches_row(self, path: str, row: RecordRow) -> bool:
        algorithm, _, expected = row.digest.partition("=")
        if path.endswith(".pyc") or algorithm not in ("sha256", "sha384", "sha512"):
            return False
        digest = hashlib.new(algorithm, read_if_file(self._source / path))
        return expected.rstrip("=") in (
            base64.urlsafe_b64encode(digest.digest()).decode().rstrip("="),
            digest.hexdigest(),
        )


class _NodeRestorer(_Restorer):
    """Node's installers record no digest of a file, so the times of the writes show whether it was patched."""

    def __init__(
        self,
        database: SnapshotDatabase,
        snapshot: Snapshot,
        copier: IgnoredFileCopier,
        path: str,
        manifest: DependencyManifest,
        *,
        project: NodeProject,
        user_packages: UserPackages | None,
    ) -> None:
        super().__init__(copier, path, manifest)
        self._database, self._snapshot, self._project = database, snapshot, project
        self._user_packages = user_packages

    def _restore_package(self, package: str, digest: bytes) -> bool:
        if not digest:  # Generated modules depend on the project's files, so a rewritten one may contain the solution.
            is_rewritten = any(path.startswith(f"{package}/") for path in self._changed_paths)
            return not is_rewritten and (self._target / package).exists()
        paths = self._changed_paths_by_package.get(package, [])
        if f"{package}/package.json" not in paths:
            has_patch = any(not _is_runtime_output(path.removeprefix(package)) for path in paths)
            return not has_patch and (self._target / package / "package.json").exists()
        package_json = self._source / package / "package.json"
        if compute_digest(read_if_file(package_json)) != digest:
            return False
        paths = [
            path for path in paths if self._is_installed_in_time(path) or not _is_runtime_output(path[len(package) :])
        ]
        if digest in self._local_packages:
            is_original = all(self._matches_local_file(digest, path, package) for path in paths)
        elif self._is_unchanged_user_package(package, paths):
            is_original = True
        elif self._is_patchable or not self._has_same_source(package):
            return False
        else:
            is_original = all(map(self._is_installed_in_time, paths)) and (
                not self._has_pause(paths) or has_install_script(package_json) or f"{package}/binding.gyp" in paths
            )
        return is_original and all(map(self._copy_changed_file, paths))

    def _is_unchanged_user_package(self, package: str, paths: list[str]) -> bool:
        if not (added := self._user_packages) or os.fsencode(package) not in added.paths:
            return False
        return all(self._is_written_by(path, added.snapshot_ns) for path in paths)

    @cached_property
    def _is_patchable(self) -> bool:
        return self._project.can_patch_packages(self._path)

    @cached_property
    def _current_sources(self) -> PackageSources:
        return read_package_sources(find_state_files(self._source))

    def _has_same_source(self, package: str) -> bool:
        name = get_package_name(os.fsencode(package))
        return set(self._manifest.sources.get(name, ())).issubset(self._current_sources.get(name, ()))

    @cached_property
    def _changed_paths_by_package(self) -> dict[str, list[str]]:
        paths_by_package: dict[str, list[str]] = {}
        for path in self._changed_paths:
            # The innermost node_modules decides, so that a new nested package is no change to the one that has it.
            head, separator, tail = path.rpartition(f"/{NODE_MODULES}/")
            name = "/".join(tail.split("/")[: 2 if tail.startswith("@") else 1])
            paths_by_package.setdefault(head + separator + name, []).append(path)
        return paths_by_package

    @cached_property
    def _local_packages(self) -> dict[bytes, dict[str, Entry]]:
        """By the digest of its package.json, the entries of each of the project's own packages, by relative path."""
        packages: dict[bytes, dict[str, Entry]] = {}
        digests = set(self._manifest.packages.values())
        for _, content_id, entries in walk_tree(self._database, self._snapshot.tree):
            for digest in digests.intersection(entry.content for entry in entries if entry.name == b"package.json"):
                packages[digest] = {
                    os.fsdecode(path + entry.name): entry
                    for path, _, package_entries in walk_tree(self._database, content_id)
                    for entry in package_entries
                }
        return packages

    def _matches_local_file(self, digest: bytes, path: str, package: str) -> bool:
        entry = self._local_packages[digest].get(path.removeprefix(f"{package}/"))
        if not entry or entry.kind != "file":
            return False
        return self._database.read_content(entry.content) == read_if_file(self._source / path)

    @cached_property
    def _completion_ns(self) -> int | None:
        """When the last installation ended. A workspace's packages share the marker of its root."""
        for directory in (self._source, *(parent / NODE_MODULES for parent in self._source.parents)):
            if times := [
                path.stat().st_ctime_ns for name in _COMPLETION_MARKERS if (path := directory / name).exists()
            ]:
                return max(times)
            if os.fsencode(directory.parent) == self._snapshot.origin:
                break
        return None

    def _is_installed_in_time(self, path: str) -> bool:
        return self._is_written_by(path, self._completion_ns)

    def _is_written_by(self, path: str, deadline_ns: int | None) -> bool:
        with suppress(OSError):
            status = (self._source / path).lstat()
            # Another project's installation updates the ctime of a hard link to pnpm's store.
            written_ns = status.st_mtime_ns if status.st_nlink > 1 else max(status.st_mtime_ns, status.st_ctime_ns)
            return deadline_ns is None or written_ns <= deadline_ns
        return False

    def _has_pause(self, paths: list[str]) -> bool:
        """Return whether some of a package's `paths` were written long after the others, between two installations."""
        statuses = [(self._source / path).lstat() for path in paths]
        # An installer changes the mode of executables much later, and a hard link is as old as the store's file.
        times = sorted(
            status.st_ctime_ns for status in statuses if status.st_nlink == 1 and not status.st_mode & stat.S_IXUSR
        )
        return any(later - earlier > _MAX_EXTRACTION_PAUSE_NS for earlier, later in pairwise(times))


def _is_runtime_output(path_in_package: str) -> bool:
    """Some packages write caches and logs to their own directory."""
    return "/." in posixpath.dirname(path_in_package) or path_in_package.endswith((".log", ".pyc"))
