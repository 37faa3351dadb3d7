"""The subset of DSH's log formats v0 to v4 that runs are built from. Field names are DSH's JSON keys."""

from typing import Any

import msgspec

from ..common.codec import Record, decode_json
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..common.validation import describe_decode_error
from .errors import add_line_number, build_input_error
from .transcript import Count, Timestamp, Tool, Usage

MAX_LOG_VERSION = 4


class Header(Record, frozen=True):
    """The first line of a session log."""

    version: int
    id: str
    created_at: Timestamp
    cwd: str | None = None
    agent_preset: str | None = None
    parent_session: str | None = None
    origin: str | None = None
    delegation_depth: int = 0
    is_seeded: bool = False
    seed_length: Count = 0
    """The number of events that a fork inherited. Only v0 and v1 have it."""

    @property
    def is_subagent(self) -> bool:
        """Whether another session started this one as its subagent."""
        return self.origin == "subagent"


def parse_header(line: bytes, source: str) -> Header:
    """Return the header in `line`, or raise an InvalidInputError that names `source`."""
    try:
        fields: dict[str, Any] = decode_json(line, dict[str, Any], source)
    except InvalidInputError:
        fields = {}
    version = fields.get("version")
    if fields.get("type") == "session" and isinstance(version, int) and not 0 <= version <= MAX_LOG_VERSION:
        raise build_input_error(
            source, Message("capture.unsupported-log-version", version=version, max_version=MAX_LOG_VERSION)
        )
    if fields.get("type") != "session" or "createdAt" not in fields:
        raise build_input_error(source, Message("capture.not-a-session-log"))
    try:
        return msgspec.convert(fields, Header)
    except msgspec.ValidationError as error:
        raise build_input_error(source, add_line_number(1, describe_decode_error(error, fields))) from None


class Payload(msgspec.Struct, rename="camel", gc=False):
    """The base class of events and their data. Unknown keys are skipped during decoding."""


class Event[D](Payload, tag_field="type", kw_only=True):
    """One line of a log after the header."""

    data: D
    seq: Count | None = None
    time: Timestamp = 0
    surface_op: str | dict[str, Any] = "append"
    """An object when the event replaces earlier events in the model's context."""


class Attachment(Payload):
    """A reference to an image or a file."""

    attachment_id: str = ""


class ContentBlock(Payload):
    """One part of a message: text, reasoning, a tool call or an attachment."""

    type: str
    text: str = ""
    id: str = ""
    attachment: Attachment | None = None
    # Before v4, a tool result is a block with nested blocks.
    tool_call_id: str = ""
    content: tuple[ContentBlock, ...] = ()
    is_error: bool = False


class ModelConfig(Payload):
    """The provider, model and reasoning effort of a request."""

    provider: str | None = None
    model: str | None = None
    reasoning_effort: str | None = None


class MessageBody(Payload):
    """The content of a system message or a tool result."""

    content: tuple[ContentBlock, ...]
    tool_call_id: str = ""
    is_error: bool = False


class KindTag(Payload):
    """An object of which only the discriminator `kind` is read."""

    kind: str


class MessageSource(KindTag):
    """The origin of a user message. Any plugin can define a kind, so the other fields have no fixed type."""

    plugin: Any = None
    changes: Any = None
    entries: Any = None


class UserMessage(Payload):
    """The data of `user/message`. `source` distinguishes a person's prompt from injected context."""

    content: tuple[ContentBlock, ...]
    source: MessageSource


class SteeringMessage(Payload):
    """The data of `steering/message`."""

    message: UserMessage


class SystemMessage(Payload):
    """The data of `system/message`."""

    message: MessageBody


class ErrorInfo(Payload):
    """The error of a turn or a tool call."""

    code: str | None = None
    message: str | None = None


class Chunk(Payload):
    """One chunk of a streamed model response."""

    type: str
    usage: Usage | None = None
    reason: KindTag | None = None


class StreamRecord(Payload):
    """The data of `assistant/chunk`, or one item of a logged stream."""

    chunk: Chunk | None = None


class PackedChunks(Payload):
    """A v0 or v1 row that represents consecutive chunk events, with their time deltas in `dt`."""

    dt: list[float]


class UsageReport(Payload):
    """The data of an event that consumed tokens."""

    usage: Usage | None = None
    stream: msgspec.Raw = msgspec.Raw(b"[]")

    def get_usage(self) -> Usage | None:
        """Return `usage`, or else the last usage in `stream`, which is all that a failed attempt logs."""
        if self.usage:
            return self.usage
        records: list[StreamRecord] = decode_json(bytes(self.stream), list[StreamRecord], "stream")
        return next((record.chunk.usage for record in reversed(records) if record.chunk and record.chunk.usage), None)


class AssistantMessageBody(Payload):
    """The content of a reply, and the model that produced it."""

    content: tuple[ContentBlock, ...]
    source: ModelConfig | None = None


class AssistantMessage(UsageReport):
    """The data of `assistant/message`. Pre-release logs have no `message`."""

    turn: Count = 0
    step: Count = 0
    message: AssistantMessageBody | None = None


class TurnStart(Payload):
    """The data of `turn/start`."""

    turn: Count = 0
    step: Count = 0


class TurnEndReason(KindTag):
    """Why a turn ended."""

    error: ErrorInfo | None = None


class TurnEnd(Payload):
    """The data of `turn/end`."""

    turn: Count
    reason: TurnEndReason


class ToolCall(Payload):
    """The data of `tool/call`."""

    call_id: str
    name: str
    arguments: str
    turn: Count = 0
    step: Count = 0


class ToolResult(Payload):
    """The data of `tool/result`. Pre-release logs have no `message`."""

    message: MessageBody | None = None
    error: ErrorInfo | None = None


class CodeModeCall(Payload):
    """The data of the dispatch events, which record a call made inside code mode."""

    parent_call_id: str
    sub_call_id: str
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")
    is_error: bool = False
    content: tuple[ContentBlock, ...] = ()
    error: ErrorInfo | None = None


class CallRef(Payload):
    """A reference to a tool call."""

    call_id: str


class JobSettlement(Payload):
    """The data of `job/settled`: the final status of a tool call's process."""

    status: str
    detail: str | None = None
    tool_call: CallRef | None = None


class Approval(Payload):
    """The data of `approval/asked` and `approval/decided`."""

    id: str
    call_id: str | None = None
    outcome: str | None = None


class CommandEvent(Payload):
    """The data of `command/run` and `command/done`."""

    command_id: str = ""
    name: str = ""
    args: str = ""
    kind: str = ""


class RequestHeader(Payload):
    """The model, system prompt and tools of a request."""

    config: ModelConfig
    system: str | None = None
    tools: list[Tool | str] | str | None = None
    """Published logs often have only the tools' names here, or one placeholder text."""


class Request(Payload):
    """The data of `request/header`."""

    header: RequestHeader


class SettingChange(Payload):
    """The data of an event that sets the sandbox mode, the approval policy or the preset."""

    mode: str | None = None
    policy: str | None = None
    agent_preset: str | None = None


class Title(Payload):
    """The data of `session/title`."""

    title: str


class SeedEnd(Payload):
    """The data of `session/end-seed`. With `inherited`, the preceding events belong to the fork's parent."""

    inherited: bool = False


class Delegation(Payload):
    """The data of an event that starts a subagent or a workflow run."""

    child_id: str | None = None
    label: str | None = None
    run_id: str | None = None
    """The id of the workflow run, if a workflow started the subagent."""


def join_block_texts(blocks: tuple[ContentBlock, ...]) -> str:
    """Return the text of `blocks`. An attachment is represented by its id, which is a hash of its content."""
    if len(blocks) == 1 and blocks[0].text:
        return blocks[0].text
    return "\n".join(
        block.text if block.type == "text" else f"[{block.type} {(block.attachment or Attachment()).attachment_id}]"
        for block in blocks
    )
