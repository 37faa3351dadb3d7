"""The subset of ATIF, Harbor's Agent Trajectory Interchange Format, that Agent Lab reads and writes.

Field names are JSON keys. The metadata classes contain what ATIF has no field for, under `extra.agent_lab`.
"""

from typing import Any, Literal

import msgspec

from ..records.run import Outcome, Run, Turn
from .transcript import Count


class _AtifStruct(msgspec.Struct, omit_defaults=True):
    pass


class ContentPart(_AtifStruct):
    """One part of a multimodal message."""

    type: str
    text: str | None = None
    source: dict[str, Any] | None = None


Content = str | list[ContentPart]


class CallMetadata(_AtifStruct):
    """Agent Lab's additional fields of a tool call."""

    outcome: Outcome
    parent: str | None = None
    duration_ms: Count = 0
    error_code: str | None = None
    exit_code: int | None = None
    result_truncated: bool = msgspec.field(default=False, name="result_cut")
    args_truncated: bool = msgspec.field(default=False, name="args_cut")
    wrapped: bool = False
    """ATIF requires an object, so arguments of any other type are wrapped under the key `value`."""


class CallExtra(_AtifStruct):
    """The `extra` object of a tool call."""

    agent_lab: CallMetadata | None = None


class ToolCall(_AtifStruct):
    """A tool call that a step requests."""

    tool_call_id: str
    function_name: str
    arguments: Any
    extra: CallExtra | None = None


class SubagentRef(_AtifStruct):
    """A reference to a subagent's trajectory, which is embedded or in a separate file."""

    trajectory_id: str | None = None
    session_id: str | None = None
    trajectory_path: str | None = None


class ResultExtra(_AtifStruct):
    """The `extra` object of a result. Agents use either key to flag an error."""

    is_error: Any = None
    tool_result_is_error: Any = None


class ObservationResult(_AtifStruct):
    """The result of a tool call."""

    source_call_id: str | None = None
    content: Content | None = None
    subagent_trajectory_ref: list[SubagentRef] | None = None
    extra: ResultExtra | None = None


class Observation(_AtifStruct):
    """The results of a step's tool calls."""

    results: list[ObservationResult]


class MetricsExtra(_AtifStruct):
    """The `extra` object of metrics, which has the cache write tokens."""

    cache_creation_input_tokens: Count | None = None
    total_cache_creation_input_tokens: Count | None = None


class Metrics(_AtifStruct):
    """The token counts of one step."""

    prompt_tokens: Count | None = None
    """Includes cache reads and writes."""
    completion_tokens: Count | None = None
    cached_tokens: Count | None = None
    extra: MetricsExtra | None = None


class FinalMetrics(_AtifStruct):
    """The totals of a trajectory."""

    total_prompt_tokens: Count | None = None
    total_completion_tokens: Count | None = None
    total_cached_tokens: Count | None = None
    total_steps: Count | None = None
    extra: MetricsExtra | None = None


class StepMetadata(_AtifStruct):
    """Agent Lab's additional fields of a step."""

    turn: Count
    step: Count = 0
    steering: bool = False
    attachments: Count = 0
    answered: bool = True
    """False for calls whose model reply was not recorded."""


class StepExtra(_AtifStruct):
    """The `extra` object of a step."""

    agent_lab: StepMetadata | None = None
    tool_result_is_error: Any = None


class Step(_AtifStruct):
    """A system message, a user message, or an agent's reply with its tool calls."""

    step_id: int
    source: Literal["system", "user", "agent"]
    message: Content
    timestamp: str | None = None
    model_name: str | None = None
    reasoning_effort: str | float | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    observation: Observation | None = None
    metrics: Metrics | None = None
    is_copied_context: bool | None = None
    extra: StepExtra | None = None


class Agent(_AtifStruct):
    """The agent that produced a trajectory."""

    name: str
    version: str
    model_name: str | None = None
    tool_definitions: list[dict[str, Any]] | None = None


class TrajectoryMetadata(_AtifStruct):
    """Agent Lab's additional fields of a trajectory."""

    run: Run | None = None
    """The exported run without its prompts, trace and replies, which are in the steps."""
    content_id: str | None = None
    """The content id at export, by which the import detects edits."""
    last_turn: Turn | None = None
    """Set only in a subagent's trajectory."""


class TrajectoryExtra(_AtifStruct):
    """The `extra` object of a trajectory."""

    agent_lab: TrajectoryMetadata | None = None


class Trajectory(_AtifStruct):
    """The root object of an ATIF file, or an embedded subagent."""

    schema_version: str
    agent: Agent
    steps: list[Step]
    session_id: str | None = None
    trajectory_id: str | None = None
    notes: str | None = None
    final_metrics: FinalMetrics | None = None
    continued_trajectory_ref: str | None = None
    subagent_trajectories: list[Trajectory] | None = None
    extra: TrajectoryExtra | None = None
