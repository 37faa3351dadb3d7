"""What a user can ask of a replay, and the estimate that they get."""

from typing import Annotated

from msgspec import Meta

from ..common.codec import Record, StrictRecord
from ..common.messages import Message
from ..jobs.limits import Budget, Concurrency
from ..records.constraints import NonBlankString
from ..trials.spec import DEFAULT_TIMEOUT_MINUTES
from ..trials.tool_policy import ExternalTool


class ReplayRequest(StrictRecord, frozen=True):
    """Asks for one trial per baseline, variant and repeat."""

    runs: tuple[str, ...] = ()
    """The ids of the baselines."""
    tasks: tuple[str, ...] = ()
    """Each task's baseline is its latest session with the task's start state, or else its latest such trial."""
    variants: tuple[str, ...] = ()
    """Variant keys. Without any, the baseline's own variant runs again."""
    repeats: Annotated[int, Meta(ge=1)] = 1
    prompts: Annotated[tuple[NonBlankString, ...], Meta(min_length=1)] | None = None
    """One per turn. They replace the baseline's prompts."""
    system_prompt: NonBlankString | None = None
    """Appended to the system prompt."""
    workspace: str | None = None
    """Start from this directory's current files instead of the baseline's start state."""
    setup: tuple[NonBlankString, ...] = ()
    """Commands that prepare each copy, in the sandbox. Without any, those of a baseline that is a replay apply."""
    recorded_model: bool = False
    from_step: Annotated[int, Meta(ge=1)] | None = None
    """Play this many steps from the recording, then call the live model."""
    from_call: str | None = None
    """Call the live model from the step that made this call."""
    recorded_tools: tuple[str, ...] = ()
    live_tools: tuple[NonBlankString, ...] = ()
    """Tools that may run although they act outside the sandbox. `*` matches any text."""
    timeout_minutes: Annotated[float, Meta(gt=0, le=1440)] = DEFAULT_TIMEOUT_MINUTES
    concurrency: Concurrency | None = None
    """By default 4, or on a cluster the number of its threads."""
    budget: Budget = Budget()


class ReplayEstimate(Record, frozen=True):
    """The cost of the trials if each costs as much as its baseline."""

    trials: int
    tokens: int
    duration_ms: int
    variants: tuple[str, ...]
    notes: tuple[Message, ...]
    external_tools: tuple[ExternalTool, ...] = ()
    """The tools that act outside the sandbox, and how a call of each is handled."""
