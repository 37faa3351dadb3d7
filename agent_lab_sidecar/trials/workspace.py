"""The files of one trial, from the creation of its copy to its end snapshot."""

from pathlib import Path

from msgspec.structs import replace

from ..common.errors import InvalidInputError, LimitExceededError, UnavailableError
from ..common.messages import Message, join_messages
from ..common.text import format_list
from ..records.files import RunFiles, UserEdit, list_edit_snapshots
from ..snapshots.ignored_changes import is_key_file
from ..snapshots.store import SnapshotStore
from ..store.store import Store
from ..workspace.copies import (
    apply_user_edit,
    apply_user_installation,
    apply_user_staging,
    copy_user_ignored_files,
    create_copy,
    remove_incomplete_node_modules,
)
from ..workspace.dependencies import describe_missing_dependencies, is_reinstalled
from ..workspace.user_edits import EditHistory
from .spec import TrialSpec


class TrialWorkspace:
    """The working copy of `trial`, created at `root`. Every method blocks."""

    def __init__(self, store: Store, trial: TrialSpec, root: Path) -> None:
        self._store, self._snapshots = store, SnapshotStore(store)
        self._trial, self._start_snapshot = trial, trial.start_snapshot
        self._applied_edits: list[UserEdit] = []
        self._merged_edits: list[UserEdit] = []
        """For each applied edit, the snapshots of the copy before and after the merge."""
        self.copy = create_copy(store, trial.start_snapshot, root)
        self._copy_edited_key_files()
        if trial.setup:
            remove_incomplete_node_modules(self.copy)

    def finish_setup(self) -> None:
        """Fix the state that the agent starts from. Call it after the trial's setup commands, even if it has none.

        Raises UnavailableError if dependencies that the baseline had are still missing.
        """
        copy, has_setup = self.copy, bool(self._trial.setup)
        for missing in copy.missing_dependencies:
            if not (has_setup and is_reinstalled(copy.working_directory, missing)):
                cause = describe_missing_dependencies(missing)
                raise UnavailableError(
                    join_messages(cause, Message("workspace.setup-installed-nothing")) if has_setup else cause,
                    Message("workspace.reinstall-with-setup"),
                )
        if has_setup:
            rebuilt_paths = {missing.path for missing in copy.missing_dependencies}
            missing_paths = tuple(path for path in copy.missing if path not in rebuilt_paths)
            self.copy = replace(copy, missing=missing_paths, missing_dependencies=())
            self._start_snapshot = self._create_snapshot()

    def prepare_prompt(self, index: int) -> None:
        """Apply the user's edits that precede the prompt at `index`. A LabError means that the trial could not run."""
        root = Path(self.copy.path)
        for edit in (edit for edit in self._trial.user_edits if edit.prompt_index == index):
            before = self._create_snapshot()
            history = EditHistory(
                self._trial.start_snapshot,
                baseline_ids=[applied.before for applied in (*self._applied_edits, edit)],
                trial_ids=[*list_edit_snapshots(self._merged_edits), before],
            )
            apply_user_staging(self._store, edit, ["before"], before, root)
            apply_user_edit(self._store, edit, root, history)
            apply_user_staging(self._store, edit, ["after", "index"], before, root)
            if paths := copy_user_ignored_files(self._store, edit.after, edit.ignored_changes, root):
                raise UnavailableError(
                    Message("replay.ignored-edit-missing", prompt_number=index + 1, paths=format_list(paths))
                )
            for installed in edit.installations:
                if not (self._trial.setup and is_reinstalled(self.copy.working_directory, installed)):
                    apply_user_installation(self._store, self._trial.start_snapshot, edit, installed, root)
            self._applied_edits.append(edit)
            self._merged_edits.append(replace(edit, before=before, after=self._create_snapshot()))
            if edit.moves_head:
                note = Message("workspace.commit-not-repeated", prompt_number=index + 1)
                self.copy = replace(self.copy, notes=(*self.copy.notes, note))

    def capture_files(self) -> RunFiles:
        """Take the end snapshot, and return the run's files."""
        files = RunFiles(
            self._start_snapshot,
            user_edits=tuple(self._applied_edits),
            subdirectory=self.copy.subdirectory,
            before_setup=self._trial.start_snapshot if self._trial.setup else None,
        )
        try:
            end_snapshot = self._create_snapshot()
            changes = self._snapshots.list_changes(self._start_snapshot, end_snapshot, self._merged_edits)
            return replace(files, end=end_snapshot, changes=changes)
        # A StoreError propagates, because a full disk may have made the agent fail too.
        except (InvalidInputError, LimitExceededError) as error:
            return replace(files, problem=error.to_message())

    def _copy_edited_key_files(self) -> None:
        """The earlier version of a key file that the user edited is lost, so the first turns get the edited one."""
        for edit in self._trial.user_edits:
            changes = [change for change in edit.ignored_changes if is_key_file(change.path)]
            start_paths = self._snapshots.list_ignored_paths(self._start_snapshot) if changes else []
            changes = [change for change in changes if change.path in start_paths]
            failed_paths = copy_user_ignored_files(self._store, edit.after, changes, Path(self.copy.path))
            paths = {change.path for change in changes}.difference(failed_paths)
            self.copy = replace(
                self.copy,
                copied_paths=tuple(sorted(paths.union(self.copy.copied_paths))),
                omitted_paths=tuple(path for path in self.copy.omitted_paths if path not in paths),
            )

    def _create_snapshot(self) -> str:
        return self._snapshots.create_exact(Path(self.copy.path), self.copy.subdirectory)
