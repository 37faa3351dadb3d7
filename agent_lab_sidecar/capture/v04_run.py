"""Reads the run files of dsh-agent-lab 0.4, which stored only top-level calls and truncated long texts."""

import re
from typing import Any

from msgspec.structs import replace

from ..common.codec import Record, decode_json, encode_json
from ..common.messages import Message
from ..masking.masker import Masker
from ..records.keys import PROMPT_SEPARATOR, compute_task_key, join_prompts
from ..records.run import Call, Prompt, Run, Session, Turn
from .errors import build_input_error
from .run_builder import assemble_run
from .tool_outcomes import classify_tool_result
from .transcript import (
    UNKNOWN,
    AgentConfig,
    CallIdAllocator,
    Count,
    Timestamp,
    Transcript,
    Usage,
    exceeds_max_depth,
    parse_arguments,
)

_MAX_SCHEMA_VERSION = 2
_NESTING_TOOLS = frozenset({"run_code", "subagent", "subagent_fork", "workflow"})
_MIN_TRUNCATED_LENGTH = 200
_TRUNCATION_MARKER = re.compile(r"\s*[\[(]?(?:…|\.\.\.|\btruncated\b|已?截断)")
_MARKER_SEARCH_CHARS = 64


class _Session(Record, frozen=True):
    session_id: str
    cwd: str | None = None
    created_at: Timestamp | None = None
    agent_preset: str | None = None


class _Config(Record, frozen=True):
    provider: str | None = None
    model: str | None = None
    reasoning_effort: str | None = None
    agent_preset: str | None = None
    tool_count: Count | None = None
    tools_hash: str | None = None
    system_prompt_hash: str | None = None
    sandbox_mode: str | None = None
    approval_policy: str | None = None


class _Stats(Usage, frozen=True):
    steps: Count = 0
    duration_ms: Timestamp = 0
    assistant_chars: Count | None = None


class _Call(Record, frozen=True):
    call_id: str
    name: str
    turn: Count = 0
    step: Count = 0
    args: Any = None
    args_raw: str | None = None
    duration_ms: Timestamp | None = None
    result_text: str | None = None
    result_chars: Count | None = None
    is_error: bool | None = None
    error_code: str | None = None


class _Turn(Record, frozen=True):
    turn: Count
    reason: str | None = None
    ended_at: Timestamp | None = None


class _RunFile(Record, frozen=True):
    schema_version: int
    id: str
    session: _Session
    stats: _Stats
    trace: list[_Call]
    config: _Config = _Config()
    turns: tuple[_Turn, ...] = ()
    captured_at: Timestamp = 0
    title: str | None = None
    prompt: str | None = None
    final_text: str | None = None
    task_key: str | None = None
    """Added by Agent Lab when the run is moved to another task."""


def read_v04_run(data: bytes, source: str) -> Run:
    """Return the run in the 0.4 file `data`, which `source` names in errors.

    0.4 masked nothing, so the run is masked here to keep the file's secrets out of reports.
    """
    run_file: _RunFile = decode_json(data, _RunFile, source)
    if run_file.schema_version > _MAX_SCHEMA_VERSION:
        message = Message(
            "capture.unsupported-v04-schema", version=run_file.schema_version, max_version=_MAX_SCHEMA_VERSION
        )
        raise build_input_error(source, message)
    prompt, prompt_truncated = _detect_truncation(run_file.prompt or "")
    final_text, final_text_truncated = run_file.final_text or "", False
    if run_file.stats.assistant_chars != _get_utf16_length(final_text):
        final_text, final_text_truncated = _detect_truncation(final_text)
    run = assemble_run(_build_transcript(run_file, prompt), lambda _: None).run
    has_nested_calls = any(call.name in _NESTING_TOOLS for call in run.trace)
    notes = [Message("capture.v04-nested-calls-missing")] if has_nested_calls else []
    if (
        prompt_truncated
        or final_text_truncated
        or any(call.args_truncated or call.result_truncated for call in run.trace)
    ):
        notes.append(Message("capture.v04-texts-truncated"))
    run = replace(
        run,
        id=run_file.id,
        task_key=run_file.task_key or compute_task_key(join_prompts([run_file.prompt or ""]) or run.session.id),
        fingerprint=replace(
            run.fingerprint,
            tool_count=run_file.config.tool_count or 0,
            tools_hash=run_file.config.tools_hash,
            system_prompt_hash=run_file.config.system_prompt_hash,
        ),
        final_text=final_text,
        prompt_truncated=prompt_truncated,
        final_text_truncated=final_text_truncated,
        nested_unknown=has_nested_calls,
        notes=tuple(notes),
    )
    return Masker.for_environment(key=None).mask_all(run)


def _build_transcript(run_file: _RunFile, prompt: str) -> Transcript:
    config, id_allocator = run_file.config, CallIdAllocator()
    calls = [_convert_call(v04_call, id_allocator) for v04_call in run_file.trace]
    turns = {turn.turn: Turn(turn.turn, turn.reason) for turn in run_file.turns}
    # 0.4 listed only the turns that had ended.
    if calls and calls[-1].turn > max(turns, default=0):
        turns[calls[-1].turn] = Turn(calls[-1].turn, None)
    session = Session(
        run_file.session.session_id,
        "dsh-agent-lab",
        run_file.session.cwd,
        created_at=int(run_file.session.created_at or 0),
        updated_at=int(max((turn.ended_at or 0 for turn in run_file.turns), default=0) or run_file.captured_at),
    )
    agent_config = AgentConfig(
        config.provider or UNKNOWN,
        config.model or UNKNOWN,
        config.reasoning_effort,
        config.agent_preset or run_file.session.agent_preset,
        sandbox=config.sandbox_mode,
        approval=config.approval_policy,
    )
    return Transcript(
        session,
        [agent_config],
        title=run_file.title or "",
        prompts=[Prompt(text, turn) for turn, text in enumerate(prompt.split(PROMPT_SEPARATOR), 1) if text],
        calls=calls,
        turns=turns,
        usages=[run_file.stats],
        step_count=run_file.stats.steps,
        duration_ms=int(run_file.stats.duration_ms),
    )


def _convert_call(v04_call: _Call, id_allocator: CallIdAllocator) -> Call:
    args, args_truncated = _convert_arguments(v04_call)
    call = Call(
        id_allocator.allocate_id(v04_call.call_id),
        v04_call.name,
        args,
        "pending",
        turn=v04_call.turn,
        step=v04_call.step,
        args_truncated=args_truncated,
    )
    if v04_call.result_text is None and not v04_call.is_error:
        return call
    result = v04_call.result_text or ""
    outcome, error_code, exit_code = classify_tool_result(
        v04_call.name, args, result, bool(v04_call.is_error), v04_call.error_code
    )
    result_truncated = v04_call.result_chars not in (None, _get_utf16_length(result))
    return replace(
        call,
        outcome=outcome,
        result=_strip_truncation_marker(result) if result_truncated else result,
        result_truncated=result_truncated,
        duration_ms=int(v04_call.duration_ms or 0),
        error_code=error_code,
        exit_code=exit_code,
    )


def _convert_arguments(v04_call: _Call) -> tuple[Any, bool]:
    raw_args = v04_call.args_raw if v04_call.args_raw is not None else encode_json(v04_call.args).decode()
    if not isinstance(parsed := parse_arguments(raw_args), str):
        return parsed, False
    if (
        isinstance(v04_call.args, dict)
        and not exceeds_max_depth(v04_call.args)
        and not _contains_truncated_text(v04_call.args)
    ):
        return v04_call.args, False
    return _detect_truncation(raw_args)


def _contains_truncated_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_contains_truncated_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and _detect_truncation(value)[1]


def _detect_truncation(text: str) -> tuple[str, bool]:
    """Return `text` without its truncation marker, and whether it was truncated.

    0.4 stored the original length only for results. Any other text counts as truncated if it ends, with or without a
    marker, at a round size.
    """
    length = _get_utf16_length(text)
    if length >= _MIN_TRUNCATED_LENGTH:
        if marker := _TRUNCATION_MARKER.search(text, len(text) - _MARKER_SEARCH_CHARS):
            prefix_length = _get_utf16_length(text[: marker.start()])
            if any(
                _is_round_size(size) for size in (length, *range(prefix_length, prefix_length + len(marker[0]) + 1))
            ):
                return _strip_truncation_marker(text), True
        elif _is_round_size(length) and length >= 1000:
            return _strip_truncation_marker(text), True
    return text, False


def _is_round_size(size: int) -> bool:
    return size % 100 == 0 or size % 1024 == 0


def _strip_truncation_marker(text: str) -> str:
    """Remove the marker from `text`, and the U+FFFD that remains if truncation split a surrogate pair."""
    marker = _TRUNCATION_MARKER.search(text, max(0, len(text) - _MARKER_SEARCH_CHARS)) or re.search(r"\s*[\[(]?…", text)
    return text[: marker.start() if marker else None].rstrip("\ufffd")


def _get_utf16_length(text: str) -> int:
    """Return the length of `text` as JavaScript counts it."""
    return len(text.encode("utf-16-le")) // 2
