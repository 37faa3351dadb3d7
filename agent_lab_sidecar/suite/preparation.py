"""Builds the start snapshot of each suite task, and loads its recording and its reference runs."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ..common.codec import encode_json
from ..common.errors import InvalidInputError, LabError
from ..common.filesystem import find_repository, read_regular_file
from ..common.globs import normalize_relative_path
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
from ..common.text import format_list
from ..common.yaml_reader import KeyPath
from ..records.files import StagedChange, UserEdit
from ..records.run import Run
from ..snapshots.store import SnapshotStore
from ..store.run_format import decode_run
from ..store.store import Store
from .format import GitWorkspace, Suite, SuiteTask
from .private_files import has_recording, list_repository_paths, remove_tracked_paths
from .start_state import apply_overlay, check_out_commit, compute_content_digest, fetch_commit, is_url


class PreparedTask(NamedTuple):
    """The inputs that the trials of a suite task need."""

    start_snapshot: str
    """The id of the start snapshot."""
    digest: str
    """Covers the prompts, the start state and the grading, and is the same on every machine."""
    recording: Run | None
    reference_runs: tuple[Run, ...]
    """The runs that the task's checks reference."""
    user_edits: tuple[UserEdit, ...] = ()


class _StartState(NamedTuple):
    directory: Path
    digest: str
    repositories: tuple[Path | None, ...]
    """For a commit, the local repositories of which it may be a version."""


@contextmanager
def annotate_errors(suite: Suite, *key_path: str | int) -> Iterator[None]:
    """Re-raise a LabError or an OSError as an InvalidInputError that names the line of `key_path` in `suite`."""
    try:
        yield
    except LabError as error:
        raise suite.source.build_error(key_path, error.message, error.remedy) from None
    except OSError as error:
        cause = Message("suite.inaccessible-path", path=error.filename, reason=error.strerror)
        raise suite.source.build_error(key_path, cause) from None


class TaskPreparer:
    """Prepares the tasks of one suite, and collects `notes` for the user."""

    def __init__(self, store: Store, suite: Suite, scratch: Path, outputs: Collection[Path]) -> None:
        """Start states are built in `scratch`, which must outlive the trials. They exclude the paths in `outputs`."""
        self._store, self._suite, self._scratch = store, suite, scratch
        self._excluded_paths = suite.list_private_paths() | {path.resolve() for path in outputs}
        self._start_states: dict[str | GitWorkspace | None, _StartState] = {}
        self._snapshots = SnapshotStore(store)
        self._snapshot_ids: dict[tuple[Path, str], str] = {}
        """By root and working directory."""
        self._directory_numbers = count()
        self.notes: list[Message] = []

    def prepare_tasks(self, names: Sequence[str]) -> dict[str, PreparedTask]:
        """Return the prepared task for each of `names`. Tasks with the same start state share a snapshot."""
        return {name: self._prepare_task(name) for name in names}

    def _prepare_task(self, name: str) -> PreparedTask:
        suite, task = self._suite, self._suite.content.tasks[name]
        if task.workspace not in self._start_states:
            self._start_states[task.workspace] = self._build_start_state(task.workspace, ("tasks", name, "workspace"))
        start_state = self._start_states[task.workspace]
        with annotate_errors(suite, "tasks", name, "recording"):
            recording = _read_run_file(suite.resolve_path(task.recording)) if task.recording else None
            if task.recording and recording:
                _require_uncommitted_recording(start_state, suite.resolve_path(task.recording), recording.id)
        with annotate_errors(suite, "tasks", name, "workingDirectory"):
            subdirectory = _resolve_subdirectory(start_state.directory, task.working_directory or ".")
        with annotate_errors(suite, "tasks", name, "workspace"):
            start_snapshot = self._get_snapshot_id(start_state.directory, subdirectory)
        edits = [self._prepare_edit(name, index, start_snapshot, subdirectory) for index in range(len(task.user_edits))]
        references: list[Run] = []
        for index, check in enumerate(task.checks):
            with annotate_errors(suite, "tasks", name, "checks", index, "run"):
                references += (
                    self._read_reference_run(run_id, task, recording) for run_id in check.list_reference_run_ids()
                )
        timeout_minutes = task.timeout_minutes or suite.content.timeout_minutes
        identity = [task.prompts, task.setup, task.checks, task.lab_tools, timeout_minutes, start_state.digest]
        if subdirectory or edits:  # Stored baselines have the digests of tasks without these.
            identity += [subdirectory, [digest for _, digest in edits]]
        digest = compute_hex_digest(encode_json(identity))[:16]
        return PreparedTask(start_snapshot, digest, recording, tuple(references), tuple(edit for edit, _ in edits))

    def _prepare_edit(self, name: str, index: int, start_snapshot: str, subdirectory: str) -> tuple[UserEdit, str]:
        """Return the user edit at `index` of the task `name`, and its digest."""
        task, key_path = self._suite.content.tasks[name], ("tasks", name, "userEdits", index)
        edit = task.user_edits[index]
        if edit.before_prompt > len(task.prompts):
            message = Message("suite.edit-after-last-prompt", number=edit.before_prompt, prompt_count=len(task.prompts))
            raise self._suite.source.build_error((*key_path, "beforePrompt"), message)
        snapshot_ids, digest = {"old": start_snapshot}, str(edit.before_prompt)
        for key, source in (("old", edit.old), ("new", edit.new)):
            if source:
                with annotate_errors(self._suite, *key_path, key):
                    self._apply_overlay(source, directory := self._create_directory())
                    snapshot_ids[key] = self._get_snapshot_id(directory, subdirectory)
                    digest += f" {key} {compute_content_digest(directory)}"
        changes = self._snapshots.list_changes(snapshot_ids["old"], snapshot_ids["new"])
        changes = tuple(change for change in changes if edit.old or change.kind != "deleted")
        staged = tuple(map(StagedChange, edit.stage))
        digest += f" stage {edit.stage}" if staged else ""
        return UserEdit(
            edit.before_prompt - 1, snapshot_ids["old"], snapshot_ids["new"], changes, staged_changes=staged
        ), digest

    def _get_snapshot_id(self, root: Path, subdirectory: str) -> str:
        if (root, subdirectory) not in self._snapshot_ids:
            self._snapshot_ids[root, subdirectory] = self._snapshots.create_exact(root, subdirectory)
        return self._snapshot_ids[root, subdirectory]

    def _create_directory(self) -> Path:
        directory = self._scratch / f"start-{next(self._directory_numbers)}"
        directory.mkdir()
        return directory

    def _read_reference_run(self, run_id: str, task: SuiteTask, recording: Run | None) -> Run:
        """Look in `recording`, then next to it (without one, next to the suite file), then in the store."""
        if recording and recording.id == run_id:
            return recording
        path = self._suite.resolve_path(task.recording or "recording.json").with_name(f"{run_id}.json")
        return _read_run_file(path) if path.exists() else self._store.read_run(run_id)

    def _build_start_state(self, workspace: str | GitWorkspace | None, key_path: KeyPath) -> _StartState:
        directory, commit, private_paths = self._create_directory(), "", []
        repositories: tuple[Path | None, ...] = ()
        if isinstance(workspace, GitWorkspace):
            commit = self._check_out_workspace(workspace, directory, key_path)
            local_repository = (
                None if is_url(workspace.git) else find_repository(self._suite.resolve_path(workspace.git))
            )
            # A URL or another clone may name the suite's own repository.
            repositories = local_repository, find_repository(self._suite.source.path.resolve().parent)
            private_paths += list_repository_paths(self._suite.list_private_paths(), repositories)
            private_paths += list_repository_paths(self._excluded_paths, [local_repository])
            workspace, key_path = workspace.overlay, (*key_path, "overlay")
        with annotate_errors(self._suite, *key_path):
            if workspace:
                self._apply_overlay(workspace, directory)
            # The commit decides the private files' content, and stored baselines have digests that include them.
            digest = commit + compute_content_digest(directory)
            remove_tracked_paths(directory, private_paths)
        return _StartState(directory, digest, repositories)

    def _apply_overlay(self, relative_path: str, destination: Path) -> None:
        source = self._resolve_directory(relative_path)
        if ignored_paths := apply_overlay(self._store, source, destination, self._excluded_paths):
            self.notes.append(
                Message("suite.ignored-files-excluded", directory=relative_path, paths=format_list(ignored_paths))
            )

    def _check_out_workspace(self, workspace: GitWorkspace, destination: Path, key_path: KeyPath) -> str:
        commit = workspace.commit
        with annotate_errors(self._suite, *key_path, "git"):
            if is_url(workspace.git):
                repository = self._scratch / f"remote-{compute_hex_digest(workspace.git)[:12]}"
                commit = fetch_commit(workspace.git, commit, repository)
            else:
                repository = self._resolve_directory(workspace.git)
        with annotate_errors(self._suite, *key_path, "commit"):
            return check_out_commit(repository, commit, destination)

    def _resolve_directory(self, relative_path: str) -> Path:
        directory = self._suite.resolve_path(relative_path)
        if not directory.is_dir():
            raise InvalidInputError(
                Message("common.not-a-directory", path=directory), Message("suite.relative-path-hint")
            )
        if Path.home().resolve().is_relative_to(directory):
            raise InvalidInputError(Message("suite.workspace-contains-home", path=directory))
        return directory


def _require_uncommitted_recording(start_state: _StartState, path: Path, run_id: str) -> None:
    for relative_path in list_repository_paths([path], start_state.repositories):
        if has_recording(start_state.directory, relative_path, run_id):
            raise InvalidInputError(Message("suite.commit-contains-recording", path=relative_path))


def _resolve_subdirectory(root: Path, path: str) -> str:
    """Return the working directory `path` without symlinks, relative to `root`. Empty for `root` itself."""
    directory = (root / (normalize_relative_path(path) or os.pardir)).resolve()
    if not (directory.is_relative_to(root) and directory.is_dir()) or ".git" in directory.relative_to(root).parts:
        raise InvalidInputError(Message("suite.working-directory-not-found", path=path))
    return "/".join(directory.relative_to(root).parts)


def _read_run_file(path: Path) -> Run:
    try:
        return decode_run(read_regular_file(path), str(path))
    except LabError as error:
        raise InvalidInputError(error.message, Message("suite.restore-run-file-hint")) from None
