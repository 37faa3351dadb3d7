"""The specification of a trial, the state of an attempt at it, and its result."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

import anyio
import anyio.lowlevel
import msgspec

from ..checks.registry import Check
from ..common.codec import Record
from ..common.messages import Message
from ..dsh.patches import PatchSet
from ..records.faults import Fault
from ..records.files import UserEdit
from ..records.keys import Variant
from ..records.replay import IsolationLevel, IsolationScope, ReplayMode
from ..records.run import TaskDefinition

DEFAULT_TIMEOUT_MINUTES = 20.0
StopReason = Literal["cancelled", "budget", "timeout", "tool-blocked", "problem"]


class Lineage(Record, frozen=True):
    """Makes the trial's agent the child of a session."""

    parent_session: str
    depth: int
    sandbox_mode: str


class TrialSpec(Record, frozen=True, kw_only=True):
    """The complete input of a replay, suite or experiment trial. Its JSON keys, order and defaults are hashed."""

    kind: Literal["replay", "suite", "experiment"]
    """Recorded in the run. It does not affect how the trial is executed."""
    task_key: str
    title: str
    variant: Variant
    """Its preset is never None."""
    prompts: tuple[str, ...]
    """One per turn, masked. Some are slash commands."""
    start_snapshot: str = msgspec.field(name="start")
    """The snapshot that the working copy is created from."""
    original_directories: tuple[str, ...] = msgspec.field(default=(), name="oldFolders")
    """In the prompts and the recording, these paths are replaced with that of the working copy."""
    setup: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    timeout_seconds: float = DEFAULT_TIMEOUT_MINUTES * 60
    max_tokens: int | None = None
    system_prompt: str | None = None
    lab_tools: bool = False
    """Whether the agent sees the agent_experiment_* tools."""
    mode: ReplayMode = "live"
    from_step: int | None = None
    recorded_tools: tuple[str, ...] = ()
    recording: str | None = None
    """Path of the run file that recorded replies and results come from."""
    baseline_id: str | None = None
    baseline_session: str | None = None
    """The session whose log has the secrets that the baseline masks."""
    prompt_edited: bool = False
    start_directory: str | None = msgspec.field(default=None, name="chosenFolder")
    lineage: Lineage | None = None
    arm: str | None = None
    """The variant's name in a suite, where two names may have the same settings."""
    repeat: int = 0
    live_tools: tuple[str, ...] = ()
    """Patterns of the tools that may run although they act outside the sandbox."""
    baseline_preset: str | None = None
    """A tool that this preset has is not one that the variant adds."""
    literal_secrets: tuple[str, ...] = ()
    """The placeholders of secrets that the request contained literally. Only these are restored by lookup."""
    patches: PatchSet = PatchSet()
    """The patches of the host that the trial must run in."""
    stores_outcomes: bool = False
    """Whether the outcomes of file checks are stored with the run, so that it can be graded without its snapshots."""
    user_edits: tuple[UserEdit, ...] = ()
    """Each is applied to the copy before its prompt."""
    scope: IsolationScope = IsolationScope()
    """The origin of the start snapshot need not be listed."""
    definition: TaskDefinition | None = None
    """Of the suite's task, with masked checks."""


class TrialResult(Record, frozen=True):
    """The outcome of an attempt. `hard_violation` is true if a check with `hard` failed."""

    status: Literal["passed", "failed", "could-not-run"]
    run_id: str | None = None
    fault: Fault | None = None
    failed_checks: tuple[Message, ...] = ()
    hard_violation: bool = False
    unchecked: bool = False
    """Whether `turn-completed` was the only check."""
    isolation: IsolationLevel | None = None


@dataclass
class Attempt:
    """The state that the runner shares with its caller: the runner reports progress, and either side can stop."""

    job_id: str
    name: str
    """The name of the directory that contains the working copy."""
    is_last: bool = True
    """Whether no retry follows, so that even a run with a transient fault is stored."""
    run_id: str | None = None
    """Set just before the run is stored, so that the trial is not run again after a crash."""
    budget_owner: Attempt | None = None
    """The attempt whose agent started this one, and whose budget includes its tokens."""
    session_id: str | None = None
    token_count: int = 0
    call_count: int = 0
    on_change: Callable[[], None] = lambda: None
    flush: Callable[[], Awaitable[None]] = anyio.lowlevel.checkpoint
    """Returns when every change that was reported through `on_change` is stored."""
    stop_reason: StopReason | None = None
    stopped: anyio.Event = field(default_factory=anyio.Event)

    def stop(self, reason: StopReason) -> None:
        """Request a stop for `reason`. The first reason is retained."""
        self.stop_reason = self.stop_reason or reason
        self.stopped.set()

    def add_tokens(self, token_count: int) -> None:
        """Add `token_count` to this attempt and to its budget owner."""
        self.token_count += token_count
        self.on_change()
        if self.budget_owner:
            self.budget_owner.add_tokens(token_count)
