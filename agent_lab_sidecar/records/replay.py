"""What a run records about the trial that produced it."""

from typing import Literal

from msgspec import field

from ..common.codec import Record
from ..common.messages import Message
from .files import WorkingCopy

ReplayMode = Literal["live", "recorded-model", "from-step"]
IsolationLevel = Literal["full", "file-tools"]
"""With `file-tools`, the platform could not hide paths from shells."""


class IsolationScope(Record, frozen=True):
    """The paths of this machine that could give a trial the solution."""

    originals: tuple[str, ...] = ()
    """The directories that the copy stands for."""
    hidden: tuple[str, ...] = ()
    """Further files and directories to hide. The store and DSH's own data are always hidden."""
    is_suite: bool = False
    """Whether the start state was built rather than recorded. It uses the originals' tools, and none of /tmp."""


class Replay(Record, frozen=True):
    """How and why Agent Lab started this run."""

    kind: Literal["replay", "suite", "experiment"]
    job: str
    copy: WorkingCopy
    end_reason: str
    """The last turn's end reason, or `timeout`, `cancelled`, `budget` or `tool-blocked` if Agent Lab stopped it."""
    baseline_id: str | None = None
    prompt_edited: bool = False
    start_directory: str | None = field(default=None, name="chosenFolder")
    """The directory whose current files it started from, if any. They may already contain the solution."""
    mode: ReplayMode = "live"
    from_step: int | None = None
    recorded_tools: tuple[str, ...] = ()
    system_prompt: str | None = None
    live_tools: tuple[str, ...] = ()
    """Tools that were called and ran outside the sandbox."""
    answered_tools: tuple[str, ...] = ()
    """Tools that would have run outside the sandbox, and returned their recorded results instead."""
    skipped_writes: tuple[str, ...] = ()
    """The live or answered tools whose writes to the workspace did not reach the copy."""
    blocked_tools: tuple[str, ...] = ()
    """Tools that would have run outside the sandbox, and had no recorded result. The trial could not run."""
    isolation: IsolationLevel | None = None
    """None if a release up to 0.6 ran the trial, which hid nothing."""
    scope: IsolationScope = IsolationScope()
    setup: tuple[str, ...] = ()
    """The commands that prepared the copy."""
    problem: Message | None = None
    """Why the trial could not run, although its agent started."""
