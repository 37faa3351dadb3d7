"""Encodes a run as an ATIF v1.8 trajectory."""

from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from ..common.codec import decode_json, encode_indented
from ..records.run import FAILURE_OUTCOMES, Call, Prompt, Reply, Run, Turn
from . import atif
from .run_builder import compute_content_id
from .transcript import MAX_TIMESTAMP_MS, UNKNOWN

_SCHEMA_VERSION = "ATIF-v1.8"
_EPOCH = datetime.fromtimestamp(0, UTC)


def encode_atif(run: Run, read_text: Callable[[str | None], str | None]) -> bytes:
    """Return `run` as ATIF JSON. `read_text` returns the system prompt or the tools by hash, like `Store.read_text`."""
    fingerprint, stats = run.fingerprint, run.stats
    agent_name = "unknown" if run.session.source == "atif" else "dsh"
    tools: list[dict[str, Any]] = decode_json(
        (read_text(fingerprint.tools_hash) or "[]").encode(), list, "tool_definitions"
    )
    builder = _StepBuilder(run)
    steps = builder.build_steps(0, run.prompts)
    if system_prompt := read_text(fingerprint.system_prompt_hash):
        steps.insert(0, atif.Step(0, "system", system_prompt))
    for step in steps:
        step.reasoning_effort = fingerprint.effort if step.source == "agent" else None
    children = [
        atif.Trajectory(
            _SCHEMA_VERSION,
            atif.Agent(agent_name, UNKNOWN),
            _number_steps(builder.build_steps(agent, (Prompt(child.prompt, 0),) if child.prompt else ())),
            session_id=child.session_id,
            trajectory_id=child.session_id,
            extra=atif.TrajectoryExtra(atif.TrajectoryMetadata(last_turn=Turn(0, child.end_reason, child.error_code))),
        )
        for agent, child in enumerate(run.subagents, 1)
        if not child.missing
    ]
    trajectory = atif.Trajectory(
        _SCHEMA_VERSION,
        atif.Agent(
            agent_name,
            UNKNOWN,
            f"{fingerprint.provider}/{fingerprint.model}",
            [{"type": "function", "function": tool} for tool in tools] or None,
        ),
        _number_steps(steps),
        session_id=run.session.id,
        notes="\n".join(run.notes) or None,
        final_metrics=atif.FinalMetrics(
            stats.input_tokens + stats.cache_read_tokens + stats.cache_write_tokens,
            stats.output_tokens,
            stats.cache_read_tokens,
            len(steps),
            atif.MetricsExtra(total_cache_creation_input_tokens=stats.cache_write_tokens),
        ),
        subagent_trajectories=children or None,
        extra=atif.TrajectoryExtra(
            atif.TrajectoryMetadata(replace(run, prompts=(), trace=(), replies=()), compute_content_id(run))
        ),
    )
    return encode_indented(trajectory)


def _number_steps(steps: list[atif.Step]) -> list[atif.Step]:
    """Return `steps` with consecutive ids. ATIF requires at least one step."""
    return [replace(step, step_id=number) for number, step in enumerate(steps or [atif.Step(0, "system", "")], 1)]


class _StepBuilder:
    def __init__(self, run: Run) -> None:
        self._calls: dict[int, list[Call]] = defaultdict(list)
        self._replies: dict[int, list[Reply]] = defaultdict(list)
        self._refs_by_call: dict[str | None, list[atif.SubagentRef]] = defaultdict(list)
        for call in run.trace:
            self._calls[call.agent].append(call)
        for reply in run.replies:
            self._replies[reply.agent].append(reply)
        for child in run.subagents:
            if not child.missing:
                self._refs_by_call[child.parent_call].append(atif.SubagentRef(child.session_id, child.session_id))
        if not run.replies and run.final_text:
            last_turn = max([*(call.turn for call in run.trace), *(prompt.turn for prompt in run.prompts)], default=0)
            self._final_steps = [
                atif.Step(0, "agent", run.final_text, extra=_build_step_extra(last_turn, 10**6, answered=False))
            ]
        else:
            self._final_steps = []

    def build_steps(self, agent: int, prompts: tuple[Prompt, ...]) -> list[atif.Step]:
        """Return the steps of `agent` with its `prompts`. A code-mode call is in the step of its parent call."""
        calls = self._calls[agent]
        call_ids = {call.call_id for call in calls}
        steps = [_build_reply_step(reply) for reply in self._replies[agent]]
        steps_by_call = {
            call_id: step for step, reply in zip(steps, self._replies[agent], strict=True) for call_id in reply.calls
        }
        synthetic_steps: dict[tuple[int, int], atif.Step] = {}
        for call in calls:
            step = steps_by_call.get(call.call_id) or steps_by_call.get(call.parent or "")
            if step is None:
                empty_step = atif.Step(0, "agent", "", extra=_build_step_extra(call.turn, call.step, answered=False))
                step = synthetic_steps.setdefault((call.turn, call.step), empty_step)
            steps_by_call[call.call_id] = step
            self._add_call(step, call, call.parent if call.parent in call_ids else None)
        prompt_steps = [
            atif.Step(
                0,
                "user",
                prompt.text,
                extra=_build_step_extra(prompt.turn, steering=prompt.steering, attachments=prompt.attachments),
            )
            for prompt in prompts
        ]
        return sorted([*prompt_steps, *steps, *synthetic_steps.values(), *self._final_steps], key=_get_sort_key)

    def _add_call(self, step: atif.Step, call: Call, parent: str | None) -> None:
        wrapped = not isinstance(call.args, dict)
        metadata = atif.CallMetadata(
            call.outcome,
            parent,
            call.duration_ms,
            call.error_code,
            call.exit_code,
            call.result_truncated,
            call.args_truncated,
            wrapped,
        )
        arguments = {"value": call.args} if wrapped else call.args
        step.tool_calls = step.tool_calls or []
        step.tool_calls.append(atif.ToolCall(call.call_id, call.name, arguments, atif.CallExtra(metadata)))
        subagent_refs = self._refs_by_call.get(call.call_id)
        if call.outcome != "pending" or subagent_refs:
            error_extra = atif.ResultExtra(is_error=True) if call.outcome in FAILURE_OUTCOMES else None
            step.observation = step.observation or atif.Observation([])
            step.observation.results.append(
                atif.ObservationResult(call.call_id, call.result, subagent_refs, error_extra)
            )


def _build_reply_step(reply: Reply) -> atif.Step:
    timestamp = (
        _EPOCH + timedelta(milliseconds=reply.timestamp_ms) if 0 < reply.timestamp_ms <= MAX_TIMESTAMP_MS else None
    )
    return atif.Step(
        0,
        "agent",
        reply.text,
        timestamp=timestamp.isoformat(timespec="milliseconds") if timestamp else None,
        reasoning_content=reply.reasoning or None,
        extra=_build_step_extra(reply.turn, reply.step),
    )


def _build_step_extra(turn: int, step: int = 0, **fields: Any) -> atif.StepExtra:
    return atif.StepExtra(atif.StepMetadata(turn, step, **fields))


def _get_sort_key(step: atif.Step) -> tuple[int, float]:
    """Order by turn and step. A steering message has no recorded step, so it sorts after step 1."""
    metadata = step.extra.agent_lab if step.extra else None
    return (metadata.turn, 1.5 if metadata.steering else metadata.step) if metadata else (0, 0)
