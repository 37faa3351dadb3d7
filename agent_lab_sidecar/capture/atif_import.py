"""Parses an ATIF trajectory of any agent into a run."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import chain, dropwhile, repeat

import msgspec
from msgspec.structs import replace

from ..common.codec import decode_json
from ..common.errors import InvalidInputError
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
from ..common.text import add_label, make_excerpt
from ..masking.masker import Masker
from ..records.run import Call, Prompt, Reply, Run, Session, Turn
from ..records.task_identity import mark_retries
from . import atif
from .errors import build_input_error
from .run_builder import CapturedRun, assemble_run, compute_content_id, finalize_run, mask_captured_run
from .transcript import (
    UNKNOWN,
    AgentConfig,
    CallIdAllocator,
    SubagentStart,
    Tool,
    Transcript,
    Usage,
    exceeds_max_depth,
    parse_arguments,
)

type FileFinder = Callable[[str], bytes | None]

# These tools end the agent's work, so their calls often have no result.
_TERMINAL_TOOL = re.compile(r"finish|submit|complet|final|done", re.IGNORECASE)


def capture_atif(data: bytes, source: str, masker: Masker, find_file: FileFinder = lambda _: None) -> CapturedRun:
    """Return the run in the ATIF JSON `data`, masked by `masker`. `source` names the file in errors.

    `find_file` returns the content of a subagent's or a continuation's file by its path, at most once per file.
    """
    root = _load_trajectory(data, source, find_file)
    subagents: dict[str, atif.Trajectory] = {}
    queue = [root]
    for parent in queue:
        children_by_name = {
            child.trajectory_id or child.session_id or "": child for child in parent.subagent_trajectories or ()
        }
        for ref in _list_subagent_refs(parent):
            name = _get_subagent_name(ref)
            if name not in children_by_name and ref.trajectory_path and (file_data := find_file(ref.trajectory_path)):
                child_source = add_label(source, Message("capture.subagent-label", name=ref.trajectory_path))
                children_by_name[name] = _load_trajectory(file_data, child_source, find_file)
        subagents |= children_by_name
        queue += children_by_name.values()
    session_id = root.session_id or root.trajectory_id or compute_hex_digest(data)[:16]
    try:
        children = {name: _TrajectoryParser(child, name).parse_steps() for name, child in subagents.items()}
        transcript = _TrajectoryParser(root, session_id).parse_steps()
    except InvalidInputError as error:
        raise build_input_error(source, error.message) from None
    referenced_names = {name for agent in (transcript, *children.values()) for name in agent.subagent_starts}
    transcript.subagent_starts |= {name: SubagentStart(name, ()) for name in children if name not in referenced_names}
    captured = assemble_run(transcript, children.get)
    metadata = root.extra.agent_lab if root.extra else None
    if metadata and metadata.run:
        run = _restore_exported_run(captured.run, metadata.run, metadata.content_id)
        return mask_captured_run(captured._replace(run=run), masker)
    return finalize_run(captured, masker)


def _decode_trajectory(data: bytes, source: str) -> atif.Trajectory:
    trajectory: atif.Trajectory = decode_json(data, atif.Trajectory, source)
    if not re.fullmatch(r"ATIF-v1\.\d+", trajectory.schema_version):
        raise build_input_error(source, Message("capture.unsupported-atif-version", version=trajectory.schema_version))
    return trajectory


def _load_trajectory(data: bytes, source: str, find_file: FileFinder) -> atif.Trajectory:
    """Decode the trajectory in `data`, and append its continuations."""
    trajectory = _decode_trajectory(data, source)
    while (path := trajectory.continued_trajectory_ref) and (file_data := find_file(path)):
        continuation = _decode_trajectory(
            file_data, add_label(source, Message("capture.continuation-label", path=path))
        )
        # A continuation's leading user steps are the agent's own summary, not new prompts.
        trajectory.steps += dropwhile(lambda step: step.is_copied_context or step.source == "user", continuation.steps)
        trajectory.subagent_trajectories = [
            *(trajectory.subagent_trajectories or ()),
            *(continuation.subagent_trajectories or ()),
        ]
        trajectory.final_metrics = continuation.final_metrics or trajectory.final_metrics
        trajectory.continued_trajectory_ref = continuation.continued_trajectory_ref
    return trajectory


def _list_subagent_refs(trajectory: atif.Trajectory) -> list[atif.SubagentRef]:
    results = (result for step in trajectory.steps if step.observation for result in step.observation.results)
    return [ref for result in results for ref in result.subagent_trajectory_ref or ()]


def _get_subagent_name(ref: atif.SubagentRef) -> str:
    return ref.trajectory_id or ref.trajectory_path or ref.session_id or UNKNOWN


def _restore_exported_run(imported: Run, exported: Run, exported_content_id: str | None) -> Run:
    """Return the `exported` run if the file is unedited, so that it cannot count twice in a matrix cell.

    Otherwise return `imported` with a new id.
    """
    stats = replace(exported.stats, tool_calls=imported.stats.tool_calls, failures=imported.stats.failures)
    indexes_by_session = {child.session_id: agent for agent, child in enumerate(exported.subagents, 1)}
    agent_indexes = [0, *(indexes_by_session.get(child.session_id) for child in imported.subagents)]
    run = replace(
        exported,
        format=imported.format,
        stats=stats,
        prompts=mark_retries(imported.prompts, {turn.number: turn for turn in exported.turns}),
        trace=imported.trace,
        replies=imported.replies,
    )
    if None not in agent_indexes:
        # Subagents whose log was missing are not in the file, but keep their numbers.
        trace = tuple(replace(call, agent=agent_indexes[call.agent]) for call in imported.trace)
        replies = [replace(reply, agent=agent_indexes[reply.agent]) for reply in imported.replies]
        run = replace(run, trace=trace, replies=tuple(sorted(replies, key=lambda reply: reply.agent)))
        if compute_content_id(run) == exported_content_id:
            return run
    edited = replace(imported, variant=exported.variant, turns=exported.turns, log_truncated=exported.log_truncated)
    return replace(edited, id=compute_content_id(edited))


class _TrajectoryParser:
    def __init__(self, trajectory: atif.Trajectory, session_id: str) -> None:
        self._trajectory = trajectory
        self._transcript = Transcript(Session(session_id, "atif"))
        self._id_allocator = CallIdAllocator()
        self._turn = self._step = 0

    def parse_steps(self) -> Transcript:
        trajectory, transcript = self._trajectory, self._transcript
        timestamps: list[int] = []
        for step in trajectory.steps:
            # Copied steps belong to an earlier trajectory, but the first user step is still the prompt.
            if step.is_copied_context and (transcript.prompts or step.source != "user"):
                continue
            if step.timestamp:
                timestamps.append(_parse_timestamp_ms(step.timestamp))
                if step.source == "agent" and len(timestamps) > 1:
                    transcript.duration_ms += max(0, timestamps[-1] - timestamps[-2])
            if step.source == "user":
                self._add_user_step(step)
            elif step.source == "agent":
                self._add_agent_step(step)
            else:
                self._record_subagents(step.observation.results if step.observation else [], {})
        if not any(usage.total_tokens for usage in transcript.usages) and (totals := trajectory.final_metrics):
            tokens = totals.total_prompt_tokens, totals.total_completion_tokens, totals.total_cached_tokens
            transcript.usages.append(_build_usage(*tokens, totals.extra))
        if trajectory.continued_trajectory_ref:
            transcript.turns[self._turn] = Turn(self._turn, None)
            transcript.notes.append(Message("capture.missing-continuation", path=trajectory.continued_trajectory_ref))
        if trajectory.extra and (metadata := trajectory.extra.agent_lab) and metadata.last_turn:
            transcript.turns = {0: metadata.last_turn}
        transcript.session = replace(
            transcript.session, created_at=min(timestamps, default=0), updated_at=max(timestamps, default=0)
        )
        transcript.configs = [_build_agent_config(trajectory)]
        return transcript

    def _add_user_step(self, step: atif.Step) -> None:
        if step.extra and (metadata := step.extra.agent_lab):
            prompt = Prompt(_join_content(step.message), metadata.turn, metadata.steering, metadata.attachments)
        else:
            parts = [atif.ContentPart("text", step.message)] if isinstance(step.message, str) else step.message
            texts = [part.text or "" for part in parts if part.type == "text"]
            turn = self._turn + 1 if self._step or not self._turn else self._turn
            prompt = Prompt("\n".join(texts), turn, attachments=len(parts) - len(texts))
        self._turn, self._step = prompt.turn, 0
        self._transcript.prompts.append(prompt)
        self._transcript.turns[self._turn] = Turn(self._turn, None)

    def _add_agent_step(self, step: atif.Step) -> None:
        transcript = self._transcript
        metadata = (step.extra and step.extra.agent_lab) or atif.StepMetadata(self._turn or 1, self._step + 1)
        self._turn, self._step = metadata.turn, metadata.step
        tool_calls = step.tool_calls or []
        results = _assign_results_to_calls(step.observation.results, tool_calls) if step.observation else []
        results_by_call: dict[str | None, list[atif.ObservationResult]] = {}
        for result in results:
            results_by_call.setdefault(result.source_call_id, []).append(result)
        allocated_ids: dict[str | None, str] = {}
        is_error = bool(step.extra and step.extra.tool_result_is_error is True)
        calls = [
            self._convert_call(call, results_by_call.get(call.tool_call_id, []), allocated_ids, is_error)
            for call in tool_calls
        ]
        transcript.calls += calls
        self._record_subagents(results, allocated_ids)
        if metadata.answered:
            call_ids = tuple(call.call_id for call in calls if not call.parent)
            text, at_ms = _join_content(step.message), _parse_timestamp_ms(step.timestamp) if step.timestamp else 0
            transcript.replies.append(
                Reply(0, metadata.turn, metadata.step, text, step.reasoning_content or "", call_ids, at_ms)
            )
        if metrics := step.metrics:
            transcript.usages.append(
                _build_usage(metrics.prompt_tokens, metrics.completion_tokens, metrics.cached_tokens, metrics.extra)
            )
        transcript.step_count += 1
        # ATIF has no end reason. A turn counts as completed if it ends in an agent step with no pending call.
        has_pending_call = any(call.outcome == "pending" and not _TERMINAL_TOOL.search(call.name) for call in calls)
        transcript.turns[metadata.turn] = Turn(metadata.turn, None if has_pending_call else "completed")

    def _convert_call(
        self,
        tool_call: atif.ToolCall,
        results: list[atif.ObservationResult],
        allocated_ids: dict[str | None, str],
        is_error: bool,
    ) -> Call:
        args = tool_call.arguments
        if exceeds_max_depth(args):
            args = msgspec.json.encode(args).decode()
        is_error |= any(
            True in (result.extra.is_error, result.extra.tool_result_is_error) for result in results if result.extra
        )
        metadata = tool_call.extra.agent_lab if tool_call.extra else None
        if metadata is None:
            metadata = atif.CallMetadata("pending" if not results else "error" if is_error else "ok")
            args = parse_arguments(args) if isinstance(args, str) else args
        elif metadata.wrapped and isinstance(args, dict):
            args = args.get("value")
        parent = allocated_ids.get(metadata.parent)
        allocated_ids[tool_call.tool_call_id] = self._id_allocator.allocate_id(tool_call.tool_call_id)
        return Call(
            allocated_ids[tool_call.tool_call_id],
            tool_call.function_name,
            args,
            metadata.outcome,
            "\n".join(_join_content(result.content) for result in results if result.content),
            parent,
            turn=self._turn,
            step=self._step,
            duration_ms=metadata.duration_ms,
            error_code=metadata.error_code,
            exit_code=metadata.exit_code,
            result_truncated=metadata.result_truncated,
            args_truncated=metadata.args_truncated,
        )

    def _record_subagents(self, results: list[atif.ObservationResult], allocated_ids: dict[str | None, str]) -> None:
        for result in results:
            call_ids = (allocated_ids[result.source_call_id],) if result.source_call_id in allocated_ids else ()
            for ref in result.subagent_trajectory_ref or ():
                name = _get_subagent_name(ref)
                self._transcript.subagent_starts.setdefault(name, SubagentStart(name, call_ids))


def _assign_results_to_calls(
    results: list[atif.ObservationResult], calls: list[atif.ToolCall]
) -> list[atif.ObservationResult]:
    """Assign the `results` that have no call id to the `calls` that have no result, in order.

    If there are fewer results, the last calls get them: Terminus, for example, sends several commands and receives one
    terminal screen.
    """
    answered_ids = {result.source_call_id for result in results}
    unassigned = [result for result in results if not result.source_call_id]
    if not unassigned or not calls:
        return results
    unanswered_ids = [call.tool_call_id for call in calls if call.tool_call_id not in answered_ids]
    unanswered_ids = unanswered_ids or [calls[-1].tool_call_id]
    padded = [atif.ObservationResult()] * (len(unanswered_ids) - len(unassigned)) + unassigned
    assignments = zip(padded, chain(unanswered_ids, repeat(unanswered_ids[-1])), strict=False)
    return [result for result in results if result.source_call_id] + [
        replace(result, source_call_id=call_id) for result, call_id in assignments
    ]


def _build_agent_config(trajectory: atif.Trajectory) -> AgentConfig:
    """Return the configuration. The agent's name is the preset, so that two agents never share a matrix cell."""
    agent, steps = trajectory.agent, trajectory.steps
    model_name = agent.model_name or next((step.model_name for step in steps if step.model_name), UNKNOWN)
    provider, _, model = model_name.partition("/") if "/" in model_name else (UNKNOWN, "", model_name)
    effort = next((str(step.reasoning_effort) for step in steps if step.reasoning_effort is not None), None)
    tools = None
    if agent.tool_definitions is not None:
        if exceeds_max_depth(agent.tool_definitions):
            raise InvalidInputError(Message("capture.tool-schema-too-deep"))
        functions = [definition.get("function", definition) for definition in agent.tool_definitions]
        tools = [_convert_tool(function) for function in functions if isinstance(function, dict)]
    system_prompt = _join_content(steps[0].message) if steps and steps[0].source == "system" else None
    return AgentConfig(
        _sanitize_key_part(provider),
        _sanitize_key_part(model),
        effort and _sanitize_key_part(effort),
        _sanitize_key_part(agent.name),
        system_prompt,
        tools,
    )


def _convert_tool(function: dict[str, object]) -> Tool:
    return Tool(
        name=str(function.get("name") or function.get("type") or UNKNOWN),
        description=str(function.get("description") or ""),
        parameters=function.get("parameters", function.get("input_schema")),
    )


def _sanitize_key_part(name: str) -> str:
    """Replace the characters of `name` that are separators in a variant key."""
    return re.sub(r"[\s#+@]+", "-", name.strip()) or UNKNOWN


def _join_content(content: atif.Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(
        part.text or "" if part.type == "text" else f"[{part.type} {(part.source or {}).get('path', '')}]"
        for part in content
    )


def _build_usage(
    prompt_tokens: int | None, output_tokens: int | None, cached_tokens: int | None, extra: atif.MetricsExtra | None
) -> Usage:
    cache_write_tokens = (extra and (extra.cache_creation_input_tokens or extra.total_cache_creation_input_tokens)) or 0
    return Usage(
        max(0, (prompt_tokens or 0) - (cached_tokens or 0) - cache_write_tokens),
        output_tokens or 0,
        cached_tokens or 0,
        cache_write_tokens,
    )


def _parse_timestamp_ms(timestamp: str) -> int:
    try:
        parsed = datetime.fromisoformat(timestamp)
        return max(0, round(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() * 1000))
    except ValueError, OverflowError:
        raise InvalidInputError(Message("capture.invalid-timestamp", timestamp=make_excerpt(timestamp))) from None
