"""Parses DSH session logs, from files or from the host, into runs."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import msgspec

from ..common.codec import replace_lone_surrogates
from ..common.errors import InvalidInputError
from ..common.messages import NO_MESSAGE, Message, join_messages
from ..common.text import add_label
from ..common.validation import describe_decode_error
from ..masking.masker import Masker
from . import dsh_events as events
from .errors import add_line_number, build_input_error
from .event_handler import HANDLERS, Handler, TranscriptBuilder
from .run_builder import CapturedRun, assemble_run, finalize_run
from .transcript import SubagentStart, Transcript

_DELEGATING_TOOLS = ("subagent", "subagent_fork")
_EVENT_TYPES = {name: (data_type, handler) for names, data_type, handler in HANDLERS for name in names.split()}
_HANDLERS_BY_CLASS: dict[type, Handler | None] = {
    msgspec.defstruct(name, [("data", data_type)], bases=(events.Event,), tag=name, kw_only=True): handler
    for name, (data_type, handler) in _EVENT_TYPES.items()
}
_decode_listed_event: Callable[[bytes], Any] = msgspec.json.Decoder(reduce(operator.or_, _HANDLERS_BY_CLASS)).decode
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _UnlistedEvent(events.Payload):
    type: str
    seq: int | None = None


_decode_unlisted_event = msgspec.json.Decoder(_UnlistedEvent).decode


def capture_session(
    lines: Iterable[bytes],
    source: str,
    masker: Masker,
    find_child_log: Callable[[str], Iterable[bytes] | None],
    list_children: Callable[[str], Iterable[str]] = lambda _: (),
) -> CapturedRun:
    """Return the run that `assemble_session` builds from the same arguments, with an id and masked by `masker`."""
    return finalize_run(assemble_session(lines, source, find_child_log, list_children), masker)


def assemble_session(
    lines: Iterable[bytes],
    source: str,
    find_child_log: Callable[[str], Iterable[bytes] | None],
    list_children: Callable[[str], Iterable[str]] = lambda _: (),
) -> CapturedRun:
    """Return the run in `lines`, unmasked and without an id. `source` names the log in errors.

    `lines` are JSONL with the header first and no event omitted. Iterating may raise EOFError if the file is truncated.
    `find_child_log` returns the lines of a subagent by its session id. Logs before v4 do not name their subagents, so
    `list_children` returns the ids of the sessions whose header names a given parent.
    """

    def parse_log(lines: Iterable[bytes], source: str) -> Transcript:
        transcript = _parse_transcript(lines, source)
        call_ids = tuple(call.call_id for call in transcript.calls if call.name in _DELEGATING_TOOLS)
        if len(call_ids) > len(transcript.subagent_starts):
            for child_id in list_children(transcript.session.id):
                transcript.subagent_starts.setdefault(child_id, SubagentStart(child_id, call_ids))
        return transcript

    def load_child(child_id: str) -> Transcript | None:
        child_lines = find_child_log(child_id)
        if child_lines is None:
            return None
        return parse_log(child_lines, add_label(source, Message("capture.subagent-label", name=child_id)))

    return assemble_run(parse_log(lines, source), load_child, _DELEGATING_TOOLS)


def list_child_ids(lines: Iterable[bytes]) -> list[str]:
    """Return the ids of the subagents that the v4 log in `lines` started, in order, excluding inherited ones."""
    child_ids: dict[str, None] = {}
    for line in lines:
        if b'"childId"' in line or b'"inherited"' in line:
            data = event.data if (event := _try_decode_event(line)) else None
            if isinstance(data, events.SeedEnd) and data.inherited:
                child_ids.clear()
            elif isinstance(data, events.Delegation) and data.child_id:
                child_ids[data.child_id] = None
    return list(child_ids)


def count_event_tokens(line: bytes) -> int:
    """Return the number of tokens that the v4 event in `line` adds to its run's total."""
    event = _try_decode_event(line) if b'"usage"' in line else None
    if event and event.surface_op == "append" and isinstance(event.data, events.UsageReport):
        return usage.total_tokens if (usage := event.data.get_usage()) else 0
    return 0


def _try_decode_event(line: bytes) -> events.Event[Any] | None:
    try:
        event: events.Event[Any] = _decode_listed_event(replace_lone_surrogates(line))
    except _DECODE_ERRORS:
        return None
    return event


def _decode_any_event(line: bytes) -> Any:
    """Decode `line` on the slow path, which accepts lone surrogates and unlisted event types."""
    line = replace_lone_surrogates(line)
    envelope = _decode_unlisted_event(line)
    if envelope.type == "session":
        raise InvalidInputError(Message("capture.second-session-header"))
    return _decode_listed_event(line) if envelope.type in _EVENT_TYPES else envelope


def read_log_header(lines: Iterable[bytes], source: str) -> events.Header:
    """Return the header in the first non-blank line of `lines`. `source` names the log in errors."""
    try:
        first_line = next((line for line in lines if line.strip()), None)
    except EOFError:
        first_line = None
    if first_line is None:
        raise build_input_error(source, Message("capture.empty-log"))
    return events.parse_header(first_line, source)


def _parse_transcript(lines: Iterable[bytes], source: str) -> Transcript:
    numbered_lines = enumerate(lines, 1)
    header = read_log_header((line for _, line in numbered_lines), source)
    builder = TranscriptBuilder(header)
    first_gap_line, is_tail_truncated = _dispatch_events(numbered_lines, header, builder, source)
    transcript = builder.build_transcript()
    if first_gap_line:
        transcript.notes.append(Message("capture.missing-events", line_number=first_gap_line))
    if is_tail_truncated or transcript.log_truncated:
        transcript.notes.append(Message("capture.truncated-log"))
    transcript.log_truncated |= is_tail_truncated or first_gap_line > 0
    return transcript


def _dispatch_events(
    numbered_lines: Iterator[tuple[int, bytes]], header: events.Header, builder: TranscriptBuilder, source: str
) -> tuple[int, bool]:
    """Pass each event to its handler on `builder`.

    Return the line number of the first gap in the sequence numbers, or 0, and whether the last line is truncated.
    """
    has_packed_rows = header.version < 2
    seed_length = header.seed_length
    expected_seq = first_gap_line = 0
    try:
        for line_number, line in numbered_lines:
            try:
                try:
                    event = _decode_listed_event(line)
                except _DECODE_ERRORS:
                    if not line.strip():
                        continue
                    event = _decode_any_event(line)
                if event.seq != expected_seq and event.seq is not None:
                    # Some v0 and v1 logs were published with rows removed. They are read, but marked as truncated.
                    if not has_packed_rows:
                        raise InvalidInputError(
                            Message("capture.unexpected-sequence-number", expected=expected_seq, actual=event.seq)
                        )
                    expected_seq, first_gap_line = event.seq, first_gap_line or line_number
                if handler := _HANDLERS_BY_CLASS.get(type(event)):
                    handler(builder, event)
                elif has_packed_rows and isinstance(packed := getattr(event, "data", None), events.PackedChunks):
                    expected_seq += len(packed.dt)
                expected_seq += 1
                if seed_length and expected_seq >= seed_length:
                    builder.discard_seed()
                    seed_length = 0
            except _DECODE_ERRORS as error:
                if not isinstance(error, msgspec.ValidationError | RecursionError) and _is_at_end(numbered_lines):
                    return first_gap_line, True
                raise _build_line_error(source, line_number, _describe_invalid_event(error, line)) from None
            except InvalidInputError as error:
                raise _build_line_error(source, line_number, error.message, error.remedy) from None
    except EOFError:
        return first_gap_line, True
    return first_gap_line, False


def _is_at_end(numbered_lines: Iterator[tuple[int, bytes]]) -> bool:
    return not any(line.strip() for _, line in numbered_lines)


def _describe_invalid_event(error: Exception, line: bytes) -> Message:
    try:
        value = msgspec.json.decode(replace_lone_surrogates(line))
    except _DECODE_ERRORS:
        value = None
    return Message("capture.invalid-event", reason=describe_decode_error(error, value))


def _build_line_error(
    source: str, line_number: int, message: Message, remedy: Message = NO_MESSAGE
) -> InvalidInputError:
    return InvalidInputError(
        add_label(source, add_line_number(line_number, message)),
        join_messages(Message("capture.nothing-imported"), remedy),
    )
