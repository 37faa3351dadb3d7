"""The format-independent record of one agent's session, from which runs are assembled."""

from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from ..common.codec import Record, decode_json
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..records.run import Call, Command, Prompt, Reply, Session, Turn
from .instructions import InstructionCollector

Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)]
MAX_TIMESTAMP_MS = 10**14
Timestamp = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIMESTAMP_MS)]
UNKNOWN = "unknown"
_MAX_DEPTH = 64
_decode_json = msgspec.json.Decoder().decode


class Usage(Record, frozen=True, gc=False):
    """The token counts of one model request."""

    input_tokens: Count = 0
    output_tokens: Count = 0
    """Includes reasoning tokens."""
    cache_read_tokens: Count = 0
    cache_write_tokens: Count = 0

    @property
    def total_tokens(self) -> int:
        """The sum of all four counts."""
        return self.input_tokens + self.output_tokens + self.cache_read_tokens + self.cache_write_tokens


class Tool(Record, frozen=True):
    """A tool definition. Its fields are hashed into the fingerprint, in this order."""

    name: str
    description: str = ""
    parameters: Any = None


class AgentConfig(NamedTuple):
    """The settings that a run's fingerprint and variant are computed from."""

    provider: str = UNKNOWN
    model: str = UNKNOWN
    effort: str | None = None
    preset: str | None = None
    system_prompt: str | None = None
    tools: list[Tool] | None = None
    sandbox: str | None = None
    approval: str | None = None


class SubagentStart(NamedTuple):
    """The start of a subagent, as its parent's log records it."""

    session_id: str
    candidate_call_ids: tuple[str, ...]
    """The calls that may have started the subagent. Logs do not record which one did."""
    label: str | None = None


@dataclass
class Transcript:
    """The prompts, replies and calls of one agent, excluding those of its subagents."""

    session: Session
    configs: list[AgentConfig] = field(default_factory=list)
    """The configurations under which the model replied, in order. Never empty after parsing."""
    instructions: InstructionCollector | None = None
    """None if the source does not record them."""
    title: str = ""
    prompts: list[Prompt] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    approved_calls: list[str] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    turns: dict[int, Turn] = field(default_factory=dict)
    usages: list[Usage] = field(default_factory=list)
    subagent_starts: dict[str, SubagentStart] = field(default_factory=dict)
    step_count: int = 0
    duration_ms: int = 0
    log_truncated: bool = False
    notes: list[Message] = field(default_factory=list)

    @property
    def final_text(self) -> str:
        """The last non-blank reply since the last prompt. A reply to an earlier prompt does not count."""
        last_prompt_turn = next((prompt.turn for prompt in reversed(self.prompts)), 0)
        return next(
            (reply.text for reply in reversed(self.replies) if reply.text.strip() and reply.turn >= last_prompt_turn),
            "",
        )


class CallIdAllocator:
    """Makes call ids unique, because some providers restart their numbering in every reply."""

    def __init__(self) -> None:
        self._use_counts: dict[str, int] = {}

    def allocate_id(self, call_id: str) -> str:
        """Return `call_id`, with a `~N` suffix if it is already allocated."""
        while call_id in self._use_counts:
            self._use_counts[call_id] += 1
            call_id = f"{call_id}~{self._use_counts[call_id]}"
        self._use_counts[call_id] = 1
        return call_id


def parse_arguments(text: str) -> Any:
    """Return the decoded JSON `text`, or `text` itself if it is invalid or too deeply nested for recursive code."""
    try:
        value = _decode_json(text)
    except msgspec.DecodeError, RecursionError:
        try:
            value = decode_json(text.strip().encode() or b"{}", Any, "arguments")
        except InvalidInputError:
            return text
    return text if len(text) > 2 * _MAX_DEPTH and exceeds_max_depth(value) else value


def exceeds_max_depth(value: Any) -> bool:
    """Return whether the lists and dicts in `value` are nested more than `_MAX_DEPTH` levels deep."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        level = [
            item
            for container in level
            for item in (
                container.values() if type(container) is dict else container if type(container) is list else ()
            )
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return False
    return True
