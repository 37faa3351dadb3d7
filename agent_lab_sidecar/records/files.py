"""The files of a run: its snapshots, its changes, and the copy that a trial ran in."""

import os
from collections.abc import Iterable
from typing import Literal

from msgspec import field

from ..common.codec import Record
from ..common.messages import Message


class FileChange(Record, frozen=True):
    """A path that differs between the start and the end snapshot."""

    path: str
    """Relative to the working directory. A path elsewhere in its repository starts with `../`."""
    kind: Literal["added", "changed", "deleted"]


class DependencyDirectory(Record, frozen=True):
    """A node_modules directory or a virtual environment, and some of its packages."""

    path: str
    packages: tuple[str, ...] = ()
    """Up to 100 names. Empty if they are unknown."""


class StagedChange(Record, frozen=True):
    """A path whose entry in the git index the user changed."""

    path: str
    source: Literal["before", "after", "index"] = "after"
    """The entry equals the file before the edit, the file after it, or neither."""


class IgnoredFileChange(Record, frozen=True):
    """An ignored file or a key file that the user wrote. Its content is not stored."""

    path: str
    may_contain_agent_work: bool = False


class UserEdit(Record, frozen=True):
    """The changes that the user made to the files between two turns."""

    prompt_index: int
    """The index in `list_user_inputs` of the prompt that they precede."""
    before: str
    after: str
    """The snapshots that differ by the edit."""
    changes: tuple[FileChange, ...] = ()
    """Those of their differences that are the user's."""
    moves_head: bool = False
    """Whether the user also committed or switched branches, which a trial does not repeat."""
    installations: tuple[DependencyDirectory, ...] = ()
    """The packages that the user installed or upgraded."""
    staged_changes: tuple[StagedChange, ...] = ()
    ignored_changes: tuple[IgnoredFileChange, ...] = ()


def list_edit_snapshots(edits: Iterable[UserEdit]) -> tuple[str, ...]:
    """Return the ids of the snapshots that `edits` refer to."""
    return tuple(snapshot_id for edit in edits for snapshot_id in (edit.before, edit.after))


class RunFiles(Record, frozen=True):
    """The snapshots from before and after a run."""

    start: str | None = None
    end: str | None = None
    changes: tuple[FileChange, ...] | None = None
    """The agent's changes. None unless both snapshots exist."""
    problem: Message | None = None
    """Why a snapshot is missing."""
    user_edits: tuple[UserEdit, ...] = ()
    subdirectory: str = ""
    """The working directory, relative to the root of the snapshots, if it is not their root."""
    before_setup: str | None = None
    """The snapshot that a trial's setup commands turned into `start`."""

    def list_intermediate_snapshots(self) -> tuple[str, ...]:
        """Return the ids of the snapshots that the run needs besides `start` and `end`."""
        return (*list_edit_snapshots(self.user_edits), *filter(None, [self.before_setup]))


def is_dependency_in_scope(path: str) -> bool:
    """Return whether the dependency directory `path` is under the working directory, or in one of its ancestors."""
    return not path.startswith("../") or set(path.split("/")[:-1]) == {".."}


class WorkingCopy(Record, frozen=True):
    """The isolated directory that a trial ran in. The listed paths are relative to its working directory."""

    path: str
    origin: str | None = None
    copied_paths: tuple[str, ...] = field(default=(), name="brought")
    """Ignored paths copied from the original directory."""
    omitted_paths: tuple[str, ...] = field(default=(), name="leftOut")
    """Ignored files that changed after the snapshot and may contain the solution."""
    notes: tuple[Message, ...] = ()
    missing: tuple[str, ...] = ()
    """Ignored paths that the original directory no longer has, so a failure in the copy may not be the agent's."""
    subdirectory: str = ""
    """The working directory, relative to `path` and to `origin`, if it is not their root."""
    missing_dependencies: tuple[DependencyDirectory, ...] = ()
    """The packages that the working directory or an ancestor lacks. The paths are also in `missing`."""

    @property
    def working_directory(self) -> str:
        """The directory in the copy in which the agent or a command starts."""
        return os.path.join(self.path, self.subdirectory) if self.subdirectory else self.path
