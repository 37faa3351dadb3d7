"""What a project's own Node packages add to an installation: install scripts, links and build output.

Paths are relative to the root of the snapshot, which is itself the empty path.
"""

import json
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ..common.filesystem import remove_tree
from ..snapshots.database import SnapshotDatabase
from ..snapshots.dependencies import MODULE_SUFFIXES, NODE_MODULES, is_cache_directory, load_manifest
from ..snapshots.git import read_if_file
from ..snapshots.tree import Snapshot
from .ignored_files import IgnoredFileCopier

_INSTALL_SCRIPTS = frozenset({"preinstall", "install", "postinstall"})
_PREPARE_SCRIPTS = ("prepublish", "preprepare", "prepare", "postprepare", "dependencies")
_PATCH_KEYWORD = re.compile(rb"node_modules|(?<![a-z])patch|git apply")
_ENTRY_POINT_FIELDS = ("main", "module", "exports", "types", "bin")


def has_install_script(package_json: Path) -> bool:
    """Return whether the file `package_json` defines a preinstall, install or postinstall script."""
    return not _INSTALL_SCRIPTS.isdisjoint(_get_scripts(_read_package_json(package_json)))


class NodeProject:
    """The Node packages of `snapshot` that are the project's own. `copier` has copied its ignored paths."""

    def __init__(self, database: SnapshotDatabase, snapshot: Snapshot, copier: IgnoredFileCopier) -> None:
        self._copier, self._origin = copier, os.fsdecode(snapshot.origin)
        self._working_directory = os.fsdecode(snapshot.subdirectory)
        self._links: dict[str, dict[str, str]] = {}
        """For the parent of each node_modules, the project directories that it links to, by package name."""
        for encoded_path, content_id in (snapshot.dependencies or {}).items():
            if posixpath.basename(path := os.fsdecode(encoded_path)) == NODE_MODULES:
                self._links[posixpath.dirname(path)] = {
                    os.fsdecode(name): target
                    for name, file in load_manifest(database, content_id).files.items()
                    if stat.S_ISLNK(file.mode) and not name.startswith(b".")
                    if (target := self._resolve_link(f"{path}/{os.fsdecode(name)}", os.fsdecode(file.data))) is not None
                }

    def can_patch_packages(self, node_modules: str) -> bool:
        """Return whether an installation in `node_modules` runs a script of the project that may modify packages.

        Both the snapshot's and the original's scripts count. No timestamp distinguishes their writes from the
        installer's, and what they read is unknown.
        """
        parent = posixpath.dirname(node_modules)
        directories = {
            *map(str, PurePosixPath(node_modules).parents),
            *(directory for directory in self._links if _is_within(directory, parent)),
            *self._links.get(parent, {}).values(),
        }
        roots = (self._origin, self._copier.destination)
        return any(_has_patch_script(Path(root, directory)) for root in roots for directory in directories)

    def remove_incomplete_outputs(self, node_modules: str, ignored_paths: set[str]) -> list[str]:
        """Remove the incomplete build output among `ignored_paths` of the packages that `node_modules` links to.

        Returns its paths relative to `node_modules`, such as `lib/dist`. The working directory's own output is exempt.
        """
        outputs = []
        for name, directory in self._iter_linked_packages(posixpath.dirname(node_modules)):
            for path in sorted(path for path in ignored_paths if path.startswith(f"{directory}/")):
                relative_path = path.removeprefix(f"{directory}/")
                if self._is_incomplete_output(path, relative_path):
                    remove_tree(os.fsencode(os.path.join(self._copier.destination, path)))
                    outputs.append(f"{name}/{relative_path}")
        return outputs

    def _resolve_link(self, link: str, target: str) -> str | None:
        path = Path(os.path.normpath(os.path.join(self._origin, os.path.dirname(link), target)))
        if not path.is_relative_to(self._origin):
            return None
        parts = path.relative_to(self._origin).parts
        return None if NODE_MODULES in parts else "/".join(parts)

    def _iter_linked_packages(self, parent: str) -> Iterator[tuple[str, str]]:
        """Yield the link path and directory of each library that `parent` links to, directly or through another."""
        queue, visited = list(self._links.get(parent, {}).items()), set()
        for name, directory in queue:
            if directory not in visited:
                visited.add(directory)
                queue += [
                    (f"{name}/{NODE_MODULES}/{key}", path) for key, path in self._links.get(directory, {}).items()
                ]
                if self._is_external_library(directory):
                    yield name, directory

    def _is_external_library(self, directory: str) -> bool:
        """Npm links every package of a workspace, including applications that nothing imports."""
        if _is_within(directory, self._working_directory) or _is_within(self._working_directory, directory):
            return False
        root = Path(self._copier.destination)
        package = _read_package_json(root / directory / "package.json")
        return (
            any(field in package for field in _ENTRY_POINT_FIELDS)
            or os.path.exists(self._copier.get_source_path(f"{directory}/index.js"))
            or f'"{package.get("name")}"'.encode() in read_if_file(root / self._working_directory / "package.json")
        )

    def _is_incomplete_output(self, path: str, path_in_package: str) -> bool:
        if any(name == NODE_MODULES or is_cache_directory(name) for name in path_in_package.split("/")):
            return False
        if posixpath.basename(path).startswith("."):
            return False
        if path in self._copier.missing_paths:
            return posixpath.splitext(path)[1] in ("", *MODULE_SUFFIXES)
        return any(
            omitted_path.endswith((*MODULE_SUFFIXES, ".json", ".css")) and _is_within(omitted_path, path)
            for omitted_path in self._copier.omitted_paths
        )


def _is_within(path: str, directory: str) -> bool:
    return not directory or path == directory or path.startswith(f"{directory}/")


def _read_package_json(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(package := json.loads(read_if_file(path)), dict):
            return package
    return {}


def _get_scripts(package: dict[str, Any]) -> dict[str, Any]:
    return scripts if isinstance(scripts := package.get("scripts"), dict) else {}


def _has_patch_script(directory: Path) -> bool:
    """A prepare script usually builds or installs git hooks, so it counts only with a sign of patching."""
    package = _read_package_json(directory / "package.json")
    scripts = dict(_get_scripts(package))
    if not _INSTALL_SCRIPTS.isdisjoint(scripts) or package.get("patchedDependencies"):
        return True
    commands = [str(scripts.pop(name)) for name in _PREPARE_SCRIPTS if name in scripts]
    for command in commands:
        words = re.findall(r"[\w./:@-]+", command)
        commands += [str(scripts.pop(word)) for word in words if word in scripts]
        files = [directory / word for word in words if not word.startswith("/") and not word.endswith(".json")]
        if any(map(_PATCH_KEYWORD.search, (command.encode(errors="replace"), *map(read_if_file, files)))):
            return True
    return False
