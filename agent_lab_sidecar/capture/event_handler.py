"""Builds a transcript from the events of one DSH session."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from ..common.codec import replace_lone_surrogates
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..records.run import Call, Command, Prompt, Reply, Session, Turn
from ..records.user_inputs import is_command
from . import dsh_events as events
from .dsh_events import Event, join_block_texts
from .instructions import InstructionCollector
from .tool_outcomes import CRASH_ERROR_CODES, classify_tool_result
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

# DSH adds this to a subagent's prompt. It contains the parent's id, so it would make every such prompt unique.
_PARENT_ID_PREFIX = "Your parent agent id is "
# Early releases of DSH name only the plugin as the source, so the instructions in their logs are unknown.
_INSTRUCTION_PLUGINS = ("tool-skill", "agent-instructions")
_NO_ERROR = events.ErrorInfo()


class _PendingCall(msgspec.Struct, gc=False):
    """A call that has no result yet."""

    index: int
    started_at: float
    job_status: str | None = None
    approval_denied: bool = False
    next_duplicate: _PendingCall | None = None
    """A later call of the same reply with the same logged id. Results arrive in call order."""


class TranscriptBuilder:
    """Accumulates the events of the session with `header`. `HANDLERS` maps event types to its methods."""

    def __init__(self, header: events.Header) -> None:
        self._header = header
        self._config = AgentConfig(preset=header.agent_preset)
        self._instructions = InstructionCollector()
        self._has_unstructured_instructions = False
        self._in_seed = header.is_seeded or header.seed_length > 0
        self._session = Session(
            header.id,
            cwd=header.cwd,
            created_at=int(header.created_at),
            parent_id=header.parent_session,
            fork=self._in_seed,
        )
        self._reset_state()

    def _reset_state(self) -> None:
        self._transcript = Transcript(self._session)
        self._id_allocator = CallIdAllocator()
        self._pending_calls: dict[str, _PendingCall] = {}
        # Maps the allocated id of each call that the last reply requested, and that has not started, to its logged id.
        self._requested_ids: dict[str, str] = {}
        self._call_ids_by_approval: dict[str, str | None] = {}
        self._call_ids_by_workflow: dict[str | None, tuple[str, ...]] = {}
        self._running_commands: dict[str, Command] = {}
        self._streamed_usage: Usage | None = None
        self._step_started_at: float | None = None
        self._last_activity_at = self._header.created_at
        self._turn = 0

    def discard_seed(self) -> None:
        """Discard what a fork inherited, except the configuration, which the fork does not log again."""
        self._in_seed = False
        self._reset_state()

    def build_transcript(self) -> Transcript:
        """Return the transcript. Call this once, after the last event."""
        if self._in_seed:
            self.discard_seed()
            self._transcript.log_truncated = True
        self._close_step(self._last_activity_at)
        self._drop_unstarted_calls()
        self._transcript.session = replace(self._session, updated_at=int(self._last_activity_at))
        self._transcript.configs = self._transcript.configs or [self._config]
        # DSH injects the instructions with the first step.
        if (self._transcript.step_count or self._instructions.texts) and not self._has_unstructured_instructions:
            self._transcript.instructions = self._instructions
        return self._transcript

    def handle_seed_end(self, event: Event[events.SeedEnd]) -> None:
        """Discard the preceding events if `event` marks them as inherited."""
        if event.data.inherited:
            self.discard_seed()

    def handle_title(self, event: Event[events.Title]) -> None:
        """Set the title from `event`."""
        self._transcript.title = event.data.title

    def handle_setting_change(self, event: Event[events.SettingChange]) -> None:
        """Set the sandbox mode, approval policy or preset from `event`."""
        data, config = event.data, self._config
        self._update_config(
            event.time,
            sandbox=data.mode or config.sandbox,
            approval=data.policy or config.approval,
            preset=data.agent_preset or config.preset,
        )

    def handle_request(self, event: Event[events.Request]) -> None:
        """Set the model, system prompt and tools from `event`."""
        header = event.data.header
        tools = None
        if not isinstance(header.tools, str):
            tools = [Tool(tool) if isinstance(tool, str) else tool for tool in header.tools or ()]
        if any(exceeds_max_depth(tool.parameters) for tool in tools or ()):
            raise InvalidInputError(Message("capture.tool-schema-too-deep"))
        self._update_config(
            event.time,
            provider=header.config.provider or UNKNOWN,
            model=header.config.model or UNKNOWN,
            effort=header.config.reasoning_effort,
            system_prompt=header.system or self._config.system_prompt,
            tools=tools,
        )

    def handle_system_message(self, event: Event[events.SystemMessage]) -> None:
        """Set the system prompt from `event`, unless its text is empty."""
        if text := join_block_texts(event.data.message.content):
            self._update_config(event.time, system_prompt=text)

    def _update_config(self, time: float, **changes: Any) -> None:
        self._config = self._config._replace(**changes)
        # Before the first reply, a change alters the fingerprint, so the run must count as updated.
        if not self._transcript.configs:
            self._last_activity_at = time

    def handle_user_message(self, event: Event[events.UserMessage]) -> None:
        """Add the prompt in `event`, unless it replaces earlier events, as a compaction summary does."""
        if event.surface_op == "append":
            self._add_prompt(event.data, event.time)

    def handle_steering_message(self, event: Event[events.SteeringMessage]) -> None:
        """Add the prompt in `event`."""
        self._add_prompt(event.data.message, event.time)

    def _add_prompt(self, message: events.UserMessage, time: float) -> None:
        if message.source.kind != "user":
            self._add_instructions(message)
            return
        texts = [block.text for block in message.content if block.type == "text"]
        attachment_count = len(message.content) - len(texts)
        if self._header.is_subagent and len(texts) > 1 and texts[-1].startswith(_PARENT_ID_PREFIX):
            texts.pop()
        is_steering = any(reply.turn == self._turn for reply in self._transcript.replies[-1:])
        self._transcript.prompts.append(Prompt("\n".join(texts), self._turn, is_steering, attachment_count))
        self._last_activity_at = time

    def _add_instructions(self, message: events.UserMessage) -> None:
        source, has_replied = message.source, bool(self._transcript.replies)
        if source.kind == "agent-instructions":
            blocks = (block.text for block in message.content)
            self._instructions.add_files(blocks, source.changes, has_replied=has_replied)
        elif source.kind == "skill-catalog" and not has_replied:
            self._instructions.set_catalog(source.entries)
        elif source.kind == "skill-invocation":
            self._instructions.add_skill(join_block_texts(message.content))
        elif source.kind == "plugin" and str(source.plugin).endswith(_INSTRUCTION_PLUGINS):
            self._has_unstructured_instructions = True

    def handle_command_start(self, event: Event[events.CommandEvent]) -> None:
        """Remember the slash command in `event` until it ends, if it changes the agent's mode or goal."""
        name, argument = event.data.name, event.data.args.strip()
        if name == "plan" and argument != "off":
            argument = ""  # DSH logs this message as a prompt.
        if is_command(text := f"/{name} {argument}".rstrip()) and text != "/goal":
            self._running_commands[event.data.command_id] = Command(text, self._turn + 1, len(self._transcript.prompts))

    def handle_command_end(self, event: Event[events.CommandEvent]) -> None:
        """Add the command that `event` ends, if it succeeded."""
        if (command := self._running_commands.pop(event.data.command_id, None)) and event.data.kind == "success":
            self._transcript.commands.append(command)

    def handle_turn_start(self, event: Event[events.TurnStart]) -> None:
        """Open the turn of `event`. Calls that are still pending can no longer get a result."""
        self._pending_calls.clear()
        self._turn = event.data.turn
        self._transcript.turns[self._turn] = Turn(self._turn, None)
        self._last_activity_at = event.time

    def handle_turn_end(self, event: Event[events.TurnEnd]) -> None:
        """Record the end reason and the error in `event`."""
        turn_number, reason = event.data.turn, event.data.reason
        # A fork made in the middle of a turn begins by closing that turn, which is its parent's.
        if turn_number in self._transcript.turns or not self._session.fork:
            error = reason.error or _NO_ERROR
            self._transcript.turns[turn_number] = Turn(turn_number, reason.kind, error.code, error.message)
            self._last_activity_at = event.time

    def handle_step_start(self, event: Event[events.Payload]) -> None:
        """Start a step at the time of `event`, closing the previous step if it is still open."""
        if self._step_started_at is not None:
            self._close_step(self._last_activity_at)
        self._transcript.step_count += 1
        self._last_activity_at = self._step_started_at = event.time

    def handle_step_end(self, event: Event[events.Payload]) -> None:
        """Close the current step at the time of `event`."""
        self._close_step(event.time)

    def _close_step(self, time: float) -> None:
        if self._step_started_at is not None and time > self._step_started_at:
            self._transcript.duration_ms += int(time - self._step_started_at)
            self._last_activity_at = time
        self._step_started_at = None
        if self._streamed_usage:
            self._record_usage(None)

    def handle_chunk(self, event: Event[events.StreamRecord]) -> None:
        """Track the usage in `event`. In v0 and v1, chunks are the only record of a failed attempt."""
        if chunk := event.data.chunk:
            self._streamed_usage = chunk.usage or self._streamed_usage
            if chunk.reason and chunk.reason.kind == "error":
                self._record_usage(None)

    def handle_usage_report(self, event: Event[events.UsageReport]) -> None:
        """Record the tokens of the failed attempt or the compaction in `event`."""
        self._record_usage(event.data.get_usage())
        self._last_activity_at = event.time

    def _record_usage(self, usage: Usage | None) -> None:
        if usage := usage or self._streamed_usage:
            self._transcript.usages.append(usage)
        self._streamed_usage = None

    def handle_assistant_message(self, event: Event[events.AssistantMessage]) -> None:
        """Add the reply in `event` with its usage, and allocate ids for the calls that it requests."""
        data, transcript = event.data, self._transcript
        if data.message is None:
            raise InvalidInputError(Message("capture.pre-release-log"))
        if event.surface_op != "append":
            return
        self._record_usage(data.usage or data.get_usage())
        if self._config.model == UNKNOWN and (source := data.message.source) and source.model:
            self._config = self._config._replace(provider=source.provider or UNKNOWN, model=source.model)
        if not transcript.configs or transcript.configs[-1] is not self._config:
            transcript.configs.append(self._config)
        if self._requested_ids:
            self._drop_unstarted_calls()
        text = reasoning = ""
        call_ids = []
        for block in data.message.content:
            if block.type == "tool-call":
                call_ids.append(call_id := self._id_allocator.allocate_id(block.id))
                self._requested_ids[call_id] = block.id
            elif block.type == "text":
                text += block.text
            elif block.type == "reasoning":
                reasoning += block.text
        transcript.replies.append(
            Reply(0, data.turn or self._turn, data.step, text, reasoning, tuple(call_ids), int(event.time))
        )
        self._last_activity_at = event.time

    def _drop_unstarted_calls(self) -> None:
        """Remove from the last reply the calls that are not in the trace. DSH starts none from a truncated reply."""
        if self._requested_ids:
            last_reply = self._transcript.replies[-1]
            started_ids = tuple(call_id for call_id in last_reply.calls if call_id not in self._requested_ids)
            self._transcript.replies[-1] = replace(last_reply, calls=started_ids)
            self._requested_ids.clear()

    def handle_tool_call(self, event: Event[events.ToolCall]) -> None:
        """Add the call in `event` as pending."""
        data, calls = event.data, self._transcript.calls
        for call_id, logged_id in self._requested_ids.items():
            if logged_id == data.call_id:
                del self._requested_ids[call_id]
                break
        else:
            call_id = self._id_allocator.allocate_id(data.call_id)
        pending = _PendingCall(len(calls), event.time)
        if (queued := self._pending_calls.setdefault(data.call_id, pending)) is not pending:
            while queued.next_duplicate:
                queued = queued.next_duplicate
            queued.next_duplicate = pending
        calls.append(
            Call(call_id, data.name, parse_arguments(data.arguments), "pending", "", None, 0, data.turn, data.step)
        )
        self._last_activity_at = event.time

    def handle_tool_result(self, event: Event[events.ToolResult]) -> None:
        """Complete the pending call that the result in `event` belongs to."""
        message = event.data.message
        if message is None:
            raise InvalidInputError(Message("capture.pre-release-log"))
        if event.surface_op != "append":
            return
        result = message if message.tool_call_id or not message.content else message.content[0]
        error = event.data.error
        if result.tool_call_id not in self._pending_calls and not (error and error.code in CRASH_ERROR_CODES):
            # Skipping such a result would hide a failure or an entire call.
            if not result.tool_call_id:
                raise InvalidInputError(Message("capture.result-without-call-id"))
            if result.tool_call_id in self._requested_ids.values():
                raise InvalidInputError(Message("capture.result-without-call", call_id=result.tool_call_id))
        self._complete_call(result.tool_call_id, result.content, result.is_error, error, event.time)

    def handle_dispatch_start(self, event: Event[events.CodeModeCall]) -> None:
        """Add the code-mode call in `event` as pending, under its parent call."""
        data, calls = event.data, self._transcript.calls
        args = parse_arguments(replace_lone_surrogates(bytes(data.arguments)).decode())
        call = Call(self._id_allocator.allocate_id(data.sub_call_id), data.name, args, "pending", turn=self._turn)
        if caller := self._pending_calls.get(data.parent_call_id):
            parent = calls[caller.index]
            call = replace(call, parent=parent.call_id, turn=parent.turn, step=parent.step)
        self._pending_calls[data.sub_call_id] = _PendingCall(len(calls), event.time)
        calls.append(call)
        self._last_activity_at = event.time

    def handle_dispatch_end(self, event: Event[events.CodeModeCall]) -> None:
        """Complete the code-mode call in `event`, adding it first if its start was not logged."""
        data = event.data
        if data.sub_call_id not in self._pending_calls:
            self.handle_dispatch_start(event)
        self._complete_call(data.sub_call_id, data.content, data.is_error, data.error, event.time)

    def _complete_call(
        self,
        call_id: str,
        content: tuple[events.ContentBlock, ...],
        is_error: bool,
        error: events.ErrorInfo | None,
        time: float,
    ) -> None:
        # A result without a pending call is a duplicate, or belongs to a call that a fork inherited.
        if pending := self._pending_calls.pop(call_id, None):
            if pending.next_duplicate:
                self._pending_calls[call_id] = pending.next_duplicate
            call, text = self._transcript.calls[pending.index], join_block_texts(content)
            outcome, error_code, exit_code = classify_tool_result(
                call.name,
                call.args,
                text,
                is_error,
                error.code if error else None,
                pending.job_status,
                pending.approval_denied,
            )
            duration_ms = int(time - pending.started_at) if time > pending.started_at else 0
            self._transcript.calls[pending.index] = replace(
                call, outcome=outcome, result=text, duration_ms=duration_ms, error_code=error_code, exit_code=exit_code
            )
            self._last_activity_at = time

    def handle_job_settled(self, event: Event[events.JobSettlement]) -> None:
        """Attach the job status in `event` to its pending call."""
        job = event.data
        if job.tool_call and (pending := self._pending_calls.get(job.tool_call.call_id)):
            pending.job_status = job.detail or (None if job.status == "completed" else job.status)

    def handle_approval(self, event: Event[events.Approval]) -> None:
        """Attach the approval decision in `event` to its pending call."""
        call_id = self._call_ids_by_approval.setdefault(event.data.id, event.data.call_id)
        if pending := self._pending_calls.get(call_id or ""):
            pending.approval_denied = event.data.outcome in ("rejected", "unavailable")
            if event.data.outcome == "allowed-once":
                self._transcript.approved_calls.append(self._transcript.calls[pending.index].call_id)

    def handle_delegation(self, event: Event[events.Delegation]) -> None:
        """Record the subagent in `event`, with the pending calls that may have started it."""
        data = event.data
        call_ids = tuple(self._transcript.calls[pending.index].call_id for pending in self._pending_calls.values())
        if data.run_id:
            # A workflow can start more agents after the call that launched it has returned.
            call_ids = self._call_ids_by_workflow.setdefault(data.run_id, call_ids)
        if data.child_id and (data.run_id or data.child_id not in self._transcript.subagent_starts):
            self._transcript.subagent_starts[data.child_id] = SubagentStart(data.child_id, call_ids, data.label)


type Handler = Callable[[TranscriptBuilder, Event[Any]], None]

# Each row has space-separated event types, the type of their data, and their handler.
HANDLERS: tuple[tuple[str, type[events.Payload], Handler | None], ...] = (
    ("session/end-seed", events.SeedEnd, TranscriptBuilder.handle_seed_end),
    ("session/title", events.Title, TranscriptBuilder.handle_title),
    (
        "sandbox/mode approval/policy agent-preset/selected",
        events.SettingChange,
        TranscriptBuilder.handle_setting_change,
    ),
    ("request/header", events.Request, TranscriptBuilder.handle_request),
    ("system/message", events.SystemMessage, TranscriptBuilder.handle_system_message),
    ("user/message", events.UserMessage, TranscriptBuilder.handle_user_message),
    ("steering/message", events.SteeringMessage, TranscriptBuilder.handle_steering_message),
    ("command/run", events.CommandEvent, TranscriptBuilder.handle_command_start),
    ("command/done", events.CommandEvent, TranscriptBuilder.handle_command_end),
    ("turn/start", events.TurnStart, TranscriptBuilder.handle_turn_start),
    ("turn/end", events.TurnEnd, TranscriptBuilder.handle_turn_end),
    ("step/start", events.Payload, TranscriptBuilder.handle_step_start),
    ("step/end", events.Payload, TranscriptBuilder.handle_step_end),
    ("assistant/chunk", events.StreamRecord, TranscriptBuilder.handle_chunk),
    ("assistant/attempt compaction/summary", events.UsageReport, TranscriptBuilder.handle_usage_report),
    ("assistant/message", events.AssistantMessage, TranscriptBuilder.handle_assistant_message),
    ("tool/call", events.ToolCall, TranscriptBuilder.handle_tool_call),
    ("tool/result", events.ToolResult, TranscriptBuilder.handle_tool_result),
    ("tool/ptc-dispatch-start tool/code-dispatch-start", events.CodeModeCall, TranscriptBuilder.handle_dispatch_start),
    ("tool/ptc-dispatch tool/code-dispatch", events.CodeModeCall, TranscriptBuilder.handle_dispatch_end),
    ("job/settled", events.JobSettlement, TranscriptBuilder.handle_job_settled),
    ("approval/asked approval/decided", events.Approval, TranscriptBuilder.handle_approval),
    (
        "subagent/catalog tool-workflow/run-start tool-workflow/agent-start",
        events.Delegation,
        TranscriptBuilder.handle_delegation,
    ),
    ("text-chunks reasoning-chunks tool-call-chunks", events.PackedChunks, None),
    # Unlisted types are skipped too, but are decoded twice. These are listed because they are frequent.
    (
        "job/registered session-log-deepseek/delivery-accepted agent/inbox/spliced workspace/changes",
        events.Payload,
        None,
    ),
)
