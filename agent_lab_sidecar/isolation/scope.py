"""Decides which directories a copy stands for, and which paths are hidden from the processes in it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..records.files import WorkingCopy
from ..records.replay import IsolationScope
from ..store.store import Store, get_dsh_home
from .mounts import Mount, is_within, list_outermost_paths
from .repositories import list_related_directories

SANDBOX_TEMP_DIRECTORY = "/tmp"
_PRIVATE_HOME_ENTRIES = ("agent-lab", "sessions", "storages", "cache")
"""Of a DSH home. So is every name that starts with a dot, such as the credentials file."""


def resolve_scope(scope: IsolationScope, copy: WorkingCopy, working_directories: Iterable[str]) -> IsolationScope:
    """Return `scope` with the origin of `copy`, and with `working_directories`, in which its task ran before."""
    originals, hidden = [*scope.originals, copy.origin or ""], list(scope.hidden)
    suffix = os.sep + os.path.normpath(copy.subdirectory) if copy.subdirectory else ""
    for directory in filter(_is_valid_path, working_directories):
        real_path = os.path.realpath(directory)
        (originals if real_path.endswith(suffix) else hidden).append(real_path.removesuffix(suffix))
    return IsolationScope(
        tuple(dict.fromkeys(filter(_is_valid_path, originals))), tuple(dict.fromkeys(hidden)), scope.is_suite
    )


def list_originals(scope: IsolationScope) -> list[str]:
    """Return the real paths of the originals in `scope` at which a copy can be mounted."""
    return list_outermost_paths(filter(os.path.isdir, _list_concealable_paths(scope.originals)))


def list_hidden_paths(scope: IsolationScope, originals: list[str]) -> list[str]:
    """Return the existing paths that `scope` hides, with the repositories related to them and to `originals`."""
    hidden = _list_concealable_paths(scope.hidden)
    related = _list_concealable_paths(list_related_directories([*originals, *hidden]))
    return [path for path in list_outermost_paths([*hidden, *related, *originals]) if path not in originals]


def iter_data_mounts(store: Store) -> Iterator[Mount]:
    """Yield the mounts that hide `store`, and the sessions and the credentials of DSH."""
    for home in {os.path.realpath(path) for path in (get_dsh_home(), Path.home() / ".dsh")}:
        with suppress(OSError):
            entries = list(os.scandir(home))
            private = {entry.path for entry in entries if entry.name in _PRIVATE_HOME_ENTRIES or entry.name[0] == "."}
            # Hiding the directory also hides what is added during the trial, such as the storage of another host.
            if _is_concealable(home):
                yield Mount(home)
                yield from (Mount(entry.path, entry.path) for entry in entries if entry.path not in private)
            else:
                private &= {os.path.join(home, name) for name in (*_PRIVATE_HOME_ENTRIES, ".credentials.yaml", ".env")}
            yield from (Mount(path) for path in _list_concealable_paths(private) if not _is_covered(path, home))
    yield Mount(os.path.realpath(store.root))
    for directory in (store.runs_directory, store.checks_directory, store.snapshots_directory, store.replays_directory):
        yield from (
            Mount(path) for path in _list_concealable_paths([str(directory)]) if not _is_covered(path, store.root)
        )


def _is_covered(path: str, directory: str | Path) -> bool:
    return _is_concealable(real_path := os.path.realpath(directory)) and is_within(path, real_path)


def _is_valid_path(path: str) -> bool:
    """A path may come from an imported run."""
    return os.path.isabs(path) and "\0" not in path


_resolve_home = cache(os.path.realpath)


def _is_concealable(path: str) -> bool:
    """A directory that contains the home directory or the system's programs also contains the user's tools."""
    required_paths = _resolve_home(os.path.expanduser("~")), SANDBOX_TEMP_DIRECTORY, "/usr/bin"
    return not any(is_within(required_path, path) for required_path in required_paths)


def _list_concealable_paths(paths: Iterable[str]) -> list[str]:
    real_paths = (os.path.realpath(path) for path in paths if _is_valid_path(path))
    return [path for path in real_paths if (os.path.isdir(path) or os.path.isfile(path)) and _is_concealable(path)]
