"""A run: one session with its subagents, excluding the events that a fork inherited."""

from typing import Any, Literal

from msgspec import field

from ..common.codec import Record
from ..common.messages import Message
from .files import RunFiles
from .project import Project
from .replay import Replay

FORMAT_VERSION = 1

Outcome = Literal["ok", "error", "exit", "denied", "aborted", "pending"]
InstructionKind = Literal["file", "nested-file", "skill-description", "skill"]
FAILURE_OUTCOMES: frozenset[Outcome] = frozenset({"error", "exit", "denied", "aborted"})


class Call(Record, frozen=True, omit_defaults=True, gc=False):
    """One tool call and its result."""

    call_id: str
    """Unique within the run."""
    name: str
    args: Any
    """The decoded arguments, or their raw text if that was not JSON."""
    outcome: Outcome
    result: str = ""
    parent: str | None = None
    """The call that made this one, from code mode or through a subagent. It comes earlier in the trace."""
    agent: int = 0
    """0 is the session itself; n is `Run.subagents[n - 1]`."""
    turn: int = 0
    step: int = 0
    duration_ms: int = 0
    error_code: str | None = None
    exit_code: int | None = None
    result_truncated: bool = field(default=False, name="resultCut")
    """dsh-agent-lab 0.4 truncated `result`. Read this through `is_truncated`."""
    args_truncated: bool = field(default=False, name="argsCut")
    """dsh-agent-lab 0.4 truncated `args`, which is a prefix of the raw JSON. Read this through `is_truncated`."""


class Reply(Record, frozen=True, omit_defaults=True, gc=False):
    """One model response. A run's replies are the recording that a replay can play back."""

    agent: int = 0
    turn: int = 0
    step: int = 0
    text: str = ""
    reasoning: str = ""
    calls: tuple[str, ...] = ()
    """The ids of the tool calls in the response, in order."""
    timestamp_ms: int = field(default=0, name="atMs")
    """Epoch milliseconds. A recorded replay preserves the order of the replies across agents."""


class Prompt(Record, frozen=True, omit_defaults=True):
    """One user message."""

    text: str
    turn: int
    steering: bool = False
    """Whether it was sent while the turn was in progress."""
    attachments: int = 0
    """The number of attached images and files. Their content is not stored."""
    retry: bool = False
    """It only resumed the previous turn after an error, so it is no part of the task."""


class Command(Record, frozen=True):
    """A slash command with which the user changed the agent's mode or goal."""

    text: str
    """As typed, such as `/goal Fix the tests`. A message that it carried is a prompt instead."""
    turn: int
    """The first turn that began after it."""
    prompt_count: int
    """The number of prompts before it."""


class Turn(Record, frozen=True):
    """One turn of the session, and how it ended."""

    number: int
    reason: str | None
    """DSH's end reason, such as `completed`. None while the turn is open."""
    error_code: str | None = None
    error_message: str | None = None


class Subagent(Record, frozen=True):
    """A child session that the agent started."""

    session_id: str
    parent_call: str | None
    prompt: str = ""
    final_text: str = ""
    end_reason: str | None = None
    error_code: str | None = None
    missing: bool = False
    """Its log was not found, so its calls and tokens are unknown."""


class Instruction(Record, frozen=True, gc=False):
    """An instruction file such as AGENTS.md, or the description or the body of a skill."""

    kind: InstructionKind
    name: str
    """A path relative to the project's root or starting with a home directory, or the name of a skill."""
    text_hash: str

    @property
    def is_on_demand(self) -> bool:
        """Whether the agent's own calls decide if it is sent, so that its absence from a run is no difference."""
        return self.kind in ("nested-file", "skill")


class Fingerprint(Record, frozen=True):
    """The configuration that the agent ran with."""

    provider: str
    model: str
    effort: str | None = None
    preset: str | None = None
    tool_count: int = 0
    tools_hash: str | None = None
    system_prompt_hash: str | None = None
    """Each of the two hashes identifies a text that is stored once for all runs that share it."""
    sandbox: str | None = None
    approval: str | None = None
    instructions: tuple[Instruction, ...] | None = None
    """None if they are unknown. They are not hashed into the run's id."""

    def list_hashes(self) -> list[str]:
        """Return the hashes of all texts that are stored separately from the run."""
        hashes = self.system_prompt_hash, self.tools_hash, *(item.text_hash for item in self.instructions or ())
        return list(filter(None, hashes))


class TaskDefinition(Record, frozen=True):
    """The version of a suite's task that a trial ran under."""

    digest: str
    """Covers the prompts, the start state, the setup and the checks."""
    checks: tuple[dict[str, Any], ...]
    """As in a checks file."""


class Stats(Record, frozen=True, gc=False):
    """The call counts, token counts and duration of a run."""

    tool_calls: int = 0
    failures: int = 0
    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    total_tokens: int = 0
    duration_ms: int = 0


class Session(Record, frozen=True):
    """The identity and the origin of the recorded session."""

    id: str
    source: Literal["dsh", "atif", "dsh-agent-lab"] = "dsh"
    cwd: str | None = None
    created_at: int = 0
    updated_at: int = 0
    """Epoch milliseconds of the last activity."""
    parent_id: str | None = None
    fork: bool = False


class Run(Record, frozen=True, kw_only=True):
    """One recorded session. The fields are the keys of a run file, in order."""

    format: int = FORMAT_VERSION
    id: str
    task_key: str
    variant: str
    title: str = ""
    session: Session
    fingerprint: Fingerprint
    stats: Stats
    log_truncated: bool = field(default=False, name="cutOff")
    """The log ended in the middle of a line or frame."""
    prompt_truncated: bool = field(default=False, name="promptCut")
    """dsh-agent-lab 0.4 truncated `prompt`. Read this through `is_truncated`."""
    final_text_truncated: bool = field(default=False, name="finalTextCut")
    """dsh-agent-lab 0.4 truncated `final_text`. Read this through `is_truncated`."""
    nested_unknown: bool = False
    """The run used code mode or subagents, but its source did not record their calls or tokens."""
    notes: tuple[Message, ...] = ()
    """Warnings about data that is missing from the run."""
    files: RunFiles = RunFiles()
    replay: Replay | None = None
    project: Project | None = None
    definition: TaskDefinition | None = None
    prompt: str
    prompts: tuple[Prompt, ...] = ()
    commands: tuple[Command, ...] = ()
    approved_calls: tuple[str, ...] = ()
    """The ids of the calls for which the user granted an approval."""
    final_text: str = ""
    turns: tuple[Turn, ...] = ()
    subagents: tuple[Subagent, ...] = ()
    trace: tuple[Call, ...] = ()
    replies: tuple[Reply, ...] = ()

    @property
    def end_reason(self) -> str | None:
        """The replay's end reason, or else the last turn's. None if that turn is open or there is none."""
        if self.replay:
            return self.replay.end_reason
        return self.turns[-1].reason if self.turns else None
