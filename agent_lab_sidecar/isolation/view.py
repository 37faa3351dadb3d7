"""Builds the file system and the environment variables that the processes in one copy get."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from ..common.path_rewriting import build_path_rewriter
from ..dsh.host import HostRuntime
from ..records.files import WorkingCopy
from ..records.replay import IsolationScope
from ..store.store import Store
from .caches import get_interpreter_directory
from .environments import (
    find_environment_root,
    list_local_installations,
    list_project_environments,
    list_search_directories,
)
from .mounts import Mount, find_concealing_mount, is_within, list_outermost_paths, rebase_path, sort_mounts
from .scope import SANDBOX_TEMP_DIRECTORY, iter_data_mounts, list_hidden_paths, list_originals

_MAX_SIBLING_ENTRIES = 1000


class CopyView:
    """What a process in `copy` sees, given the copy's present files. Its construction and its methods block."""

    def __init__(
        self,
        store: Store,
        copy: WorkingCopy,
        scope: IsolationScope,
        runtime: HostRuntime,
        environment: dict[str, str],
        *,
        can_mount: bool,
        setup_command: str = "",
    ) -> None:
        """`scope` is resolved. `runtime` and `environment` are the host's.

        An environment that `setup_command` names is not shared, since a mount point could not be replaced.
        """
        self._store, self._root, self._setup_command = store, os.path.realpath(copy.path), setup_command
        search_directories = list_search_directories(environment)
        installations = list(list_local_installations(search_directories))
        # Python would import such a project instead of the copy, whatever else links the two.
        projects = [item.project for item in installations if item.has_source_in(self._root)]
        scope = replace(
            scope, originals=tuple(dict.fromkeys((*scope.originals, *list_originals(IsolationScope(tuple(projects))))))
        )
        self.copy, self.scope, self.can_mount = copy, scope, can_mount
        self.originals = list_originals(scope)
        hidden_paths = list_hidden_paths(scope, self.originals)
        self._mounts = sort_mounts(
            [
                *map(Mount, hidden_paths),
                *iter_data_mounts(store),
                Mount(os.path.dirname(self._root), os.path.dirname(self._root)),
                *(Mount(path, self._root) for path in (*self.originals, self._root)),
            ]
        )
        self._shared_paths = list_outermost_paths(self._iter_shared_paths(runtime, search_directories, hidden_paths))
        self._installations = [
            installation
            for installation in installations
            if any(is_within(installation.project, original) for original in self.originals)
        ]
        self._mounts = sort_mounts([*self._mounts, *(Mount(path, path) for path in self._shared_paths)])
        installed_paths = [path for installation in self._installations for path in installation.installed_paths]
        self._mounts = sort_mounts([*self._mounts, *map(Mount, self._select_visible_paths(installed_paths))])
        self._rewrite_originals = build_path_rewriter(filter(self._is_rewritable, scope.originals), copy.path)
        self.environment = self._build_environment(environment)

    def list_mounts(self, writable_directory: str | None) -> list[Mount]:
        """Return the sorted mounts of a process that can write only in `writable_directory` of the copy."""
        mounts = list(self._mounts)
        if writable_directory:
            source = os.path.realpath(writable_directory)
            if is_within(source, self._root):
                roots = (*self.originals, self._root)
                mounts += (Mount(rebase_path(source, self._root, root), source, writable=True) for root in roots)
        return sort_mounts(mounts)

    def list_mount_points(self) -> list[str]:
        """Return the directories of the copy that other directories are mounted on, at the path of an original."""
        mount_points = []
        for index, mount in enumerate(self._mounts):
            parent = find_concealing_mount(self._mounts[:index], mount.path)
            if parent and parent.source:
                mount_points.append(rebase_path(mount.path, parent.path, parent.source))
        return mount_points

    def list_sibling_links(self) -> dict[str, str]:
        """Return the targets of the symlinks beside the copy, by name, that make `../NAME` lead where it did."""
        store_root = os.path.realpath(self._store.root)
        originals = (path for path in map(os.path.realpath, self.scope.originals) if not is_within(path, store_root))
        if not (original := next((path for path in originals if path in self.originals), None)):
            return {}
        links = {}
        with suppress(OSError), os.scandir(os.path.dirname(original)) as entries:
            for entry in islice(entries, _MAX_SIBLING_ENTRIES):
                if entry.name[0] != "." and entry.is_dir() and not self.find_concealed_root(os.path.realpath(entry)):
                    links[entry.name] = entry.path
        links[os.path.basename(original)] = self._root
        # Node searches the parents of a script, and the copy stays free to install its own.
        if (modules := os.path.join(original, "node_modules")) in self._shared_paths and self.can_mount:
            links["node_modules"] = modules
        return links

    def list_ancestor_markers(self) -> list[str]:
        """Return the paths above the copy that would make DSH take one of its ancestors for the project's root."""
        return [str(directory / ".git") for directory in Path(self._root).parents]

    def find_concealed_root(self, path: str) -> str | None:
        """Return the hidden or replaced directory that contains the real `path`, or None if `path` is visible."""
        mount = find_concealing_mount(self._mounts, path)
        return mount.path if mount else None

    def is_in_origin(self, path: str) -> bool:
        """Return whether the real `path` is in a recorded directory, whose earlier version the copy has."""
        return not self.scope.is_suite and any(is_within(path, original) for original in self.originals)

    def relocate_directory(self, directory: str) -> Mount:
        """Return a mount that shows the concealed `directory` at a path to which no other path leads."""
        return Mount(os.path.realpath(self._store.root) + "/relocated" + directory, directory)

    def relocate_programs(self, programs: tuple[str, ...]) -> list[Mount]:
        """Return the mounts for those of DSH's own `programs` that would be missing in the sandbox."""
        directories = (
            f"{head}{separator}" if separator else os.path.dirname(program)
            for program in programs
            if self.find_concealed_root(program) or is_within(program, SANDBOX_TEMP_DIRECTORY)
            for head, separator, _ in [program.partition("/node_modules")]
        )
        return [self.relocate_directory(directory) for directory in list_outermost_paths(directories)]

    def list_import_paths(self, map_original: Callable[[str], str], *, includes_editable: bool) -> list[str]:
        """Return the source directories of the installed packages of the project, at the paths from `map_original`."""
        projects = (
            map_original(item.project) for item in self._installations if includes_editable or item.installed_paths
        )
        return [source if os.path.isdir(source := os.path.join(project, "src")) else project for project in projects]

    def rewrite_paths(self, text: str) -> str:
        """Return `text`, a path or a list of paths, with the copy for each original. Shared paths stay."""
        return os.pathsep.join(
            entry if any(is_within(entry, path) for path in self._shared_paths) else self._rewrite_originals(entry)
            for entry in text.split(os.pathsep)
        )

    def _is_rewritable(self, original: str) -> bool:
        return original in self.originals or not os.path.exists(original) or original == self.copy.origin

    def _select_visible_paths(self, paths: list[str]) -> list[str]:
        return [path for path in paths if os.path.exists(path) and not self.find_concealed_root(path)]

    def _iter_shared_paths(
        self, runtime: HostRuntime, search_directories: list[str], hidden_paths: list[str]
    ) -> Iterator[str]:
        """Yield the concealed paths that hold tools or configuration rather than the project, to show read-only."""
        environments = [find_environment_root(path) for path in search_directories if self.find_concealed_root(path)]
        # A work tree often links to the dependencies of the main one.
        environments += (path for directory in hidden_paths for path in list_project_environments(directory))
        for path in filter(None, environments):
            mount = find_concealing_mount(self._mounts, path)
            # A replay's copy has what could be restored of its origin's environments. The rest may be the solution.
            if not mount or path == mount.path or self.is_in_origin(path) or _has_own_version(mount, path):
                continue
            if os.path.basename(path) not in self._setup_command:
                yield path
        skill_directories = map(os.path.realpath, runtime.skill_directories)
        readable_paths = map(os.path.expanduser, self._store.read_settings().replay.readable_paths)
        for path in (
            *(path for path in skill_directories if not self.is_in_origin(path)),
            *map(os.path.realpath, readable_paths),
            str(get_interpreter_directory(self._store)),
        ):
            if os.path.isdir(path) and self.find_concealed_root(path):
                yield path

    def _build_environment(self, host_environment: dict[str, str]) -> dict[str, str]:
        environment = {name: self.rewrite_paths(value) for name, value in host_environment.items()}
        import_paths = self.list_import_paths(self._rewrite_originals, includes_editable=not self.can_mount)
        for name, entries in (("PYTHONPATH", import_paths), ("GIT_CEILING_DIRECTORIES", [os.path.dirname(self._root)])):
            if entries:
                environment[name] = os.pathsep.join(filter(None, [environment.get(name), *entries]))
        return environment


def _has_own_version(mount: Mount, path: str) -> bool:
    """Return whether the copy that `mount` shows has more than an empty mount point at `path`."""
    if not mount.source:
        return False
    own_path = rebase_path(path, mount.path, mount.source)
    with suppress(OSError):
        return os.path.islink(own_path) or bool(os.listdir(own_path))
    return os.path.lexists(own_path)
