"""Finds the files to import, and the logs of a session's subagents."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..capture.dsh_events import Header
from ..capture.dsh_session import read_log_header
from ..capture.log_reader import read_lines
from ..common.errors import InvalidInputError, LabError
from ..common.messages import Message
from ..store.store import get_dsh_home

_DSH_LOG_NAME = re.compile(r"session(?:\.v(\d+))?\.jsonl(?:\.zstd?)?", re.IGNORECASE)
_LOG_NAME = re.compile(r".*\.jsonl(?:\.zstd?)?", re.IGNORECASE)
_EXCLUDED_DIRECTORIES = frozenset({".git", ".venv", "node_modules"})
# These contain the user's files, not records.
_EXCLUDED_STORE_DIRECTORIES = _EXCLUDED_DIRECTORIES | {"replays", "snapshots"}


class LogFile(NamedTuple):
    """A session log whose header has been read."""

    path: Path
    header: Header


def is_log_name(name: str) -> bool:
    """Return whether the file name `name` has the extension of a session log."""
    return bool(_LOG_NAME.fullmatch(name))


def read_log_lines(path: Path) -> Iterator[bytes]:
    """Yield the decompressed lines of the log at `path`."""
    try:
        with path.open("rb") as file:
            yield from read_lines(file, str(path))
    except OSError as error:
        raise InvalidInputError(Message("common.read-failed", path=path, reason=error.strerror)) from None


def open_log(path: Path) -> LogFile:
    """Read the header of the log at `path`."""
    return LogFile(path, read_log_header(read_log_lines(path), str(path)))


def walk_importable_files(directory: Path, errors: list[OSError]) -> Iterator[Path]:
    """Yield the logs and JSON files under `directory`. Append the error of each unreadable directory to `errors`."""
    for parent, subdirectories, names in os.walk(directory, onerror=errors.append):
        is_store = "runs" in subdirectories or Path(parent).name == "agent-lab"
        excluded = _EXCLUDED_STORE_DIRECTORIES if is_store else _EXCLUDED_DIRECTORIES
        subdirectories[:] = sorted(set(subdirectories) - excluded)
        for name in sorted(names):
            is_importable = not name.startswith(".") and (is_log_name(name) or name.lower().endswith(".json"))
            if is_importable and (path := Path(parent, name)).is_file():
                yield path


def select_newest_versions(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` without the older log versions, which DSH leaves in a session's directory after a migration."""
    versions = {path: _parse_log_version(path) for path in paths}
    newest_versions: dict[Path, int] = {}
    for path, version in versions.items():
        newest_versions[path.parent] = max(newest_versions.get(path.parent, 0), version or 0)
    return [path for path, version in versions.items() if version in (None, newest_versions[path.parent])]


def _parse_log_version(path: Path) -> int | None:
    match = _DSH_LOG_NAME.fullmatch(path.name)
    return int(match[1] or 0) if match else None


def find_session_logs(session_id: str) -> list[Path]:
    """Return the logs of `session_id` in DSH's home. The id is compared with directory names, never used as a path."""
    names = {session_id.lower(), f"session-{session_id.lower()}"}
    directories = sorted(path for path in (get_dsh_home() / "sessions").glob("*/*") if path.name.lower() in names)
    return _select_dsh_logs(path for directory in directories for path in directory.glob("*"))


def _select_dsh_logs(paths: Iterable[Path]) -> list[Path]:
    return select_newest_versions(
        path for path in sorted(paths) if _parse_log_version(path) is not None and path.is_file()
    )


class SubagentLogFinder:
    """Finds subagent logs among the logs to import, and in the adjacent directories where DSH stores them."""

    def __init__(self, logs: list[LogFile]) -> None:
        self._input_logs = logs
        self.merged_paths: set[Path] = set()
        """The logs that `read_child_log` has returned, which must not become separate runs."""

    def read_child_log(self, session_id: str, parent_path: Path) -> Iterator[bytes] | None:
        """Return the lines of the subagent `session_id`. Of several logs, choose the nearest to `parent_path`."""
        logs = self._input_logs_by_id.get(session_id) or self._adjacent_logs_by_id.get(session_id)
        if not logs:
            return self._read_damaged_log(session_id)
        if not (logs := [log for log in logs if self._is_possible_child(log, parent_path)]):
            return None
        nearest = max(logs, key=lambda log: (len({*log.path.parents} & {*parent_path.parents}), log.header.version))
        self.merged_paths.add(nearest.path)
        return read_log_lines(nearest.path)

    def list_child_ids(self, session_id: str, parent_path: Path) -> list[str]:
        """Return the ids of the subagents of `session_id`, oldest first. `parent_path` is the log being imported."""
        logs = self._logs_by_parent_id.get(session_id, [])
        return [log.header.id for log in logs if self._is_possible_child(log, parent_path)]

    def _is_possible_child(self, child: LogFile, parent_path: Path) -> bool:
        """Return False if `child` is nearer to another log with its parent's id. Published logs share their ids."""
        ancestors = self._ancestors_by_duplicate_id.get(child.header.parent_session, ())
        if parent_path not in ancestors:
            return True
        nearest_ancestor = next((directory for directory in child.path.parents if directory in ancestors), None)
        return nearest_ancestor in parent_path.parents

    @cached_property
    def _ancestors_by_duplicate_id(self) -> dict[str | None, set[Path]]:
        """For each id that several logs have: the paths of those logs and of their ancestor directories."""
        id_counts = Counter(log.header.id for log in self._input_logs)
        ancestors: dict[str | None, set[Path]] = defaultdict(set)
        for log in self._input_logs:
            if id_counts[log.header.id] > 1:
                ancestors[log.header.id].update([log.path, *log.path.parents])
        return ancestors

    def _read_damaged_log(self, session_id: str) -> Iterator[bytes] | None:
        """Find a log by its directory name, so that a damaged header fails the parent's import."""
        return next((read_log_lines(path) for path in self._adjacent_paths if path.parent.name == session_id), None)

    @cached_property
    def _adjacent_paths(self) -> list[Path]:
        searches = set()
        for log in self._input_logs:
            directory = log.path.parent
            if _parse_log_version(log.path) is None:
                continue
            searches.add((directory, "subagents/*/*"))
            # DSH groups sessions by working directory, and a subagent's may differ from its parent's.
            if directory.parent.name.startswith("--"):
                searches.add((directory.parent.parent, "--*/*/*"))
            elif directory.name == log.header.id:
                searches.add((directory.parent, "*/*"))
        return _select_dsh_logs({path for directory, pattern in searches for path in directory.glob(pattern)})

    @cached_property
    def _adjacent_logs(self) -> list[LogFile]:
        input_paths = {log.path for log in self._input_logs}
        logs = []
        for path in self._adjacent_paths:
            if path not in input_paths:
                with suppress(LabError):
                    logs.append(open_log(path))
        return logs

    @cached_property
    def _input_logs_by_id(self) -> dict[str, list[LogFile]]:
        return _group_children_by_id(self._input_logs)

    @cached_property
    def _adjacent_logs_by_id(self) -> dict[str, list[LogFile]]:
        return _group_children_by_id(self._adjacent_logs)

    @cached_property
    def _logs_by_parent_id(self) -> dict[str | None, list[LogFile]]:
        groups: dict[str | None, list[LogFile]] = defaultdict(list)
        for log in sorted(self._input_logs + self._adjacent_logs, key=lambda log: log.header.created_at):
            if log.header.is_subagent:
                groups[log.header.parent_session].append(log)
        return groups


def _group_children_by_id(logs: list[LogFile]) -> dict[str, list[LogFile]]:
    groups: dict[str, list[LogFile]] = defaultdict(list)
    for log in logs:
        if log.header.parent_session:
            groups[log.header.id].append(log)
    return groups
