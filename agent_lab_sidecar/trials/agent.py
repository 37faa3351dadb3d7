"""Runs one agent in the host, in a prepared working copy, from its creation to its disposal."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio
from anyio import to_thread
from msgspec.structs import replace

from ..capture.dsh_session import count_event_tokens
from ..common.concurrency import cancel_on_event, open_background_group
from ..common.errors import LabError
from ..common.messages import Message
from ..dsh.host import AgentMeta, AgentSpec, CloseResult, Host, ModelRoute, TrialEvent
from ..masking.masker import Masker
from ..records.settings import Settings
from ..records.user_inputs import is_command
from .escalations import Escalations
from .external_tools import ExternalTools
from .isolation import TrialIsolation
from .playback import RECORDING_ENDED, Playback
from .recorded_tools import RecordedTools
from .spec import Attempt, TrialSpec
from .tool_policy import ToolPolicy
from .user_responses import UserResponses
from .workspace import TrialWorkspace

FINAL_REPLY_GRACE_SECONDS = 1
CLOSE_TIMEOUT_SECONDS = 60
CANCEL_TIMEOUT_SECONDS = 5
_PROGRESS_EVENTS = ("assistant/message", "assistant/attempt", "compaction/summary", "tool/call", "turn/end")
_PLAYBACK_EVENTS = ("user/message", "tool/result")


class TrialAgent:
    """The agent of one `attempt` at `trial`. `rewrite_paths` replaces the original directories with `workspace`."""

    def __init__(
        self,
        trial: TrialSpec,
        attempt: Attempt,
        workspace: TrialWorkspace,
        policy: ToolPolicy,
        rewrite_paths: Callable[[str], str],
        experiment_tools: tuple[str, ...],
        masker: Masker,
        settings: Settings,
    ) -> None:
        self.session_id = f"session-{uuid.uuid4()}"
        self.trial, self.attempt = trial, attempt
        self.finished = False
        """Whether the agent ended by itself, before Agent Lab stopped it."""
        self.isolation: TrialIsolation | None = None
        """Set when the agent runs."""
        self.problem: Message | None = None
        """Why Agent Lab stopped the trial, if it could not run."""
        self._workspace, self._rewrite_paths, self._experiment_tools = workspace, rewrite_paths, experiment_tools
        directory = workspace.copy.working_directory
        self._background_seconds = settings.replay.background_seconds
        self._unsent_prompt_count = len(trial.prompts)
        self._turn_failed = self._turn_aborted = self._last_reply_is_final = False
        self._start_ended, self._conversation_ended = anyio.Event(), anyio.Event()
        self._conversation_error: Exception | None = None
        recording = policy.recording
        # These tools call a model themselves, and a recorded-model trial must call none.
        called_tools = {call.name for call in recording.trace} if recording and trial.mode == "recorded-model" else ()
        model_calling_tools = [name for name in ("web_search", *experiment_tools) if name in called_tools]
        self._recorded_tool_names = tuple(dict.fromkeys((*trial.recorded_tools, *model_calling_tools)))
        self.recorded_tools: RecordedTools | None = None
        self.playback: Playback | None = None
        self.escalations: Escalations | None = None
        if recording:
            names = {*self._recorded_tool_names, *policy.external_tools}
            self.recorded_tools = RecordedTools(recording, names, directory, rewrite_paths, masker, settings.compare)
            self.escalations = Escalations(recording, self.recorded_tools, self.stop_with_problem)
            if trial.mode != "live":
                self.playback = Playback(recording, trial.from_step, self.session_id, directory, rewrite_paths)
        self.user_responses = UserResponses(recording)
        self.external_tools = ExternalTools(
            policy, self.recorded_tools, trial, Path(directory), lambda: attempt.stop("tool-blocked")
        )

    def handle_event(self, event: TrialEvent) -> None:
        """Update the playback and the attempt's progress from `event`."""
        if self.playback:
            self.playback.handle_event(event)
        if event.type == "tool/call":
            self.external_tools.needs_structured_content |= "structuredContent" in event.line
            self.attempt.call_count += 1
            self.attempt.on_change()
        elif event.type == "turn/end" and event.session_id == self.session_id:
            reason = event.decode_data()["reason"]
            self._turn_failed = reason["kind"] == "error" and reason["error"]["code"] != RECORDING_ENDED
            if reason["kind"] == "aborted":
                self._turn_aborted = True
                self.attempt.stop("cancelled")  # The user can stop the session on its page in DSH.
        elif token_count := count_event_tokens(event.line.encode()):
            if event.session_id == self.session_id:
                self._last_reply_is_final = event.type == "assistant/message" and '"type":"tool-call"' not in event.line
            self.attempt.add_tokens(token_count)

    def stop_with_problem(self, problem: Message) -> None:
        """Stop the trial, which could not run because of `problem`."""
        self.problem = self.problem or problem
        self.attempt.stop("problem")

    async def run(self, host: Host, isolation: TrialIsolation) -> CloseResult:
        """Run the agent in `host` with `isolation` until it finishes or the attempt stops. It is always closed."""
        self.isolation = isolation
        async with open_background_group() as task_group:
            task_group.start_soon(self._stop_after_timeout)
            task_group.start_soon(self._run_conversation, host, isolation)
            try:
                await self._wait_until_closable()
                close_result = await self._close_agent(host, CLOSE_TIMEOUT_SECONDS)
            except anyio.get_cancelled_exc_class():
                task_group.cancel_scope.cancel()
                with anyio.CancelScope(shield=True), suppress(LabError):
                    await self._close_agent(host, CANCEL_TIMEOUT_SECONDS)
                raise
            self.finished = not self.attempt.stop_reason or (close_result.idle and not self._has_pending_turns())
            await self._conversation_ended.wait()
        if self._conversation_error:
            raise self._conversation_error
        return close_result

    async def _stop_after_timeout(self) -> None:
        await anyio.sleep(self.trial.timeout_seconds)
        self.attempt.stop("timeout")

    async def _wait_until_closable(self) -> None:
        async with cancel_on_event(self.attempt.stopped):
            await self._conversation_ended.wait()
        await self._start_ended.wait()
        # If the final reply exhausts the budget, the run is complete all the same.
        if self._last_reply_is_final and not self._has_pending_turns():
            with anyio.move_on_after(FINAL_REPLY_GRACE_SECONDS):
                await self._conversation_ended.wait()

    def _has_pending_turns(self) -> bool:
        return self._turn_aborted or self._unsent_prompt_count > 0 or self._has_due_reply()

    def _has_due_reply(self) -> bool:
        return bool(self.playback and self.playback.has_due_reply())

    def _should_stop(self) -> bool:
        return bool(self._turn_failed or self.attempt.stop_reason)

    async def _run_conversation(self, host: Host, isolation: TrialIsolation) -> None:
        try:
            await host.start_agent(self._build_agent_spec(isolation))
            self._start_ended.set()
            self.attempt.session_id = self.session_id
            self.attempt.on_change()
            await self._send_prompts(host)
        except Exception as error:  # noqa: BLE001 - `run` raises it after the agent is closed.
            self._conversation_error = error
        finally:
            self._start_ended.set()
            self._conversation_ended.set()

    async def _send_prompts(self, host: Host) -> None:
        for index, prompt in enumerate(self.trial.prompts):
            if self._should_stop():
                return
            try:
                await to_thread.run_sync(self._workspace.prepare_prompt, index)
            except LabError as error:
                self.stop_with_problem(error.message)
                return
            if self.playback:
                self.playback.begin_prompt(index)
            self._unsent_prompt_count -= 1
            source = None if is_command(prompt) else "user"
            await host.send_prompt(self.session_id, self._rewrite_paths(prompt), self._background_seconds, source)
            # A notification that started a turn in the recording may have arrived during an earlier turn this time.
            while self._has_due_reply() and not self._should_stop():
                await host.send_prompt(self.session_id, "Continue.", self._background_seconds, "agent-lab")

    async def _close_agent(self, host: Host, timeout_seconds: float) -> CloseResult:
        with anyio.move_on_after(timeout_seconds):
            return await host.close_agent(self.session_id, "parent" if self.trial.lineage else "user")
        raise LabError(Message("trials.close-timed-out", session_id=self.session_id, timeout_seconds=timeout_seconds))

    def _build_agent_spec(self, isolation: TrialIsolation) -> AgentSpec:
        trial, variant, lineage = self.trial, self.trial.variant, self.trial.lineage
        sandbox_mode, meta = "workspace-write", AgentMeta(self._workspace.copy.working_directory, variant.preset or "")
        if lineage:
            sandbox_mode = lineage.sandbox_mode
            meta = replace(meta, parent_session=lineage.parent_session, delegation_depth=lineage.depth)
        repeats_approvals = bool(self.user_responses.approved_tools)
        return AgentSpec(
            session_id=self.session_id,
            title=f"Lab: {trial.title}",
            meta=meta,
            options=ModelRoute(variant.provider, variant.model, variant.effort, trial.max_tokens),
            policy=(
                ("sandbox/mode", {"mode": sandbox_mode}),
                ("approval/policy", {"policy": "ask" if repeats_approvals else "never"}),
            ),
            system_prompt=trial.system_prompt and self._rewrite_paths(trial.system_prompt),
            view=isolation.agent_view,
            mcp_servers=isolation.mcp_servers,
            repeats_approvals=repeats_approvals,
            hidden_tools=() if trial.lab_tools else self._experiment_tools,
            recorded_tools=self._recorded_tool_names,
            confined_tools=(*self.external_tools.policy.confined_tools, *self._recorded_tool_names),
            recorded_model=self.playback is not None,
            events=_PROGRESS_EVENTS + (_PLAYBACK_EVENTS if self.playback else ()),
        )
