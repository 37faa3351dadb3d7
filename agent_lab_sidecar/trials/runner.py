"""Executes a trial: creates the working copy, runs the agent, stores the run and grades it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from anyio import CancelScope, to_thread
from msgspec.structs import replace

from ..capture.run_builder import CapturedRun, finalize_run
from ..common.codec import Record, encode_json
from ..common.concurrency import cancel_on_event
from ..common.errors import NotFoundError
from ..common.messages import Message
from ..common.text import add_label
from ..dsh.host import Host, TrialEvent
from ..dsh.sandbox import require_sandbox
from ..dsh.sessions import read_session
from ..grading.collection import collect_evidence
from ..grading.grader import grade_run, mask_details, store_outcomes
from ..isolation.sandbox import open_copy_sandbox
from ..isolation.scope import resolve_scope
from ..masking.variables import is_distinctive
from ..records.faults import STOP_FAULTS, Fault, get_run_fault
from ..records.files import RunFiles, WorkingCopy
from ..records.replay import IsolationScope, Replay
from ..records.run import Run
from ..snapshots.database import open_database
from ..snapshots.tree import load_snapshot
from ..store.store import Store
from ..workspace.copies import finalize_copy, remove_copy
from ..workspace.paths import build_copy_rewriter
from .agent import TrialAgent
from .escalations import EscalatedResult, Escalations
from .external_tools import RecordedToolResult, ToolRequest
from .isolation import TrialIsolation, isolate_trial
from .playback import Chunk
from .preflight import require_variant
from .provenance import add_provenance
from .secret_recovery import restore_secrets
from .setup import run_setup
from .spec import Attempt, TrialResult, TrialSpec
from .tool_policy import ExternalTool, ToolPolicyResolver
from .user_responses import Answer, Question
from .verification import find_unapplied_change
from .workspace import TrialWorkspace


class TrialOutput(NamedTuple):
    """The masked run of an agent, which is not stored yet."""

    captured: CapturedRun
    persisted: bool
    """Whether DSH confirmed that it stored the session's log."""


class _ReplyRequest(Record, frozen=True):
    trial: str
    session_id: str
    purpose: str | None = None


class _QuestionsRequest(Record, frozen=True):
    trial: str
    questions: tuple[Question, ...]


class TrialRunner:
    """Executes trials in one host, and handles the shim's `trial.*` methods."""

    def __init__(self, store: Store, host: Host, experiment_tools: tuple[str, ...]) -> None:
        """`experiment_tools` are the names of the agent_experiment_* tools in `host`."""
        self.store, self.host, self.experiment_tools = store, host, experiment_tools
        self.policies = ToolPolicyResolver(store, host, experiment_tools)
        self._agents: dict[str, TrialAgent] = {}
        host.rpc.register_handler("trial.reportEvent", self._handle_event)
        host.rpc.register_handler("trial.getRecordedReply", self._get_recorded_reply)
        host.rpc.register_handler("trial.getRecordedToolResult", self._get_recorded_tool_result)
        host.rpc.register_handler("trial.resolveExternalToolCall", self._resolve_external_tool_call)
        host.rpc.register_handler("trial.requireEscalation", self._require_escalation)
        host.rpc.register_handler("trial.resolveEscalatedResult", self._resolve_escalated_result)
        host.rpc.register_handler("trial.decideApproval", self._decide_approval)
        host.rpc.register_handler("trial.answerQuestions", self._answer_questions)

    def get_attempt(self, session_id: str) -> Attempt:
        """Return the attempt of the running trial whose root session is `session_id`."""
        return self._get_agent(session_id).attempt

    def get_live_tools(self, session_id: str) -> tuple[str, ...]:
        """Return the live tool patterns of the running trial whose root session is `session_id`."""
        return self._get_agent(session_id).external_tools.policy.live_patterns

    async def validate_trials(self, trials: Sequence[TrialSpec], *, sandbox: bool = True) -> tuple[ExternalTool, ...]:
        """Raise a LabError if one of `trials` cannot run, else return their external tools. This calls no model.

        With `sandbox`, the host's sandbox is tested too.
        """
        catalog, tools = await self.host.get_catalog(), []
        for trial in {encode_json(trial): trial for trial in trials}.values():
            require_variant(catalog, trial)
            policy = await self.policies.resolve(trial)
            await restore_secrets(self.store, self.host, trial, policy.recording)
            tools += policy.list_external_tools()
        if sandbox:
            await require_sandbox(self.host)
        return tuple(dict.fromkeys(tools))

    async def execute_trial(self, trial: TrialSpec, attempt: Attempt) -> TrialResult:
        """Run `trial`, then store and grade its run. If `attempt` has a valid stored run already, only grade that."""
        run = await to_thread.run_sync(self._find_stored_run, attempt)
        if not run:
            output = await self.run_agent(trial, attempt)
            if not output:
                return TrialResult("could-not-run", fault=STOP_FAULTS[attempt.stop_reason or "cancelled"])
            run, texts, _ = output.captured
            fault = get_run_fault(run)
            if fault and fault.transient and not attempt.is_last and not attempt.stop_reason:
                return TrialResult("could-not-run", fault=fault)
            attempt.run_id = run.id
            attempt.on_change()
            await attempt.flush()
            await to_thread.run_sync(self.store.write_run, run, texts)
        if run.end_reason == "completed" and not get_run_fault(run):
            async with cancel_on_event(attempt.stopped):
                await collect_evidence(self.store, self.host, self.store.masker, run, trial.checks)
        return await to_thread.run_sync(self._grade_trial, trial, run)

    async def run_agent(self, trial: TrialSpec, attempt: Attempt) -> TrialOutput | None:
        """Run the agent of `trial` in a new working copy. Return None if `attempt` stopped before the agent started."""
        policy = await self.policies.resolve(trial)
        trial, recording, secrets = await restore_secrets(self.store, self.host, trial, policy.recording)
        policy = policy._replace(recording=recording)
        settings = self.store.read_settings()
        root = self.store.replays_directory.resolve() / attempt.name / "workspace"
        # A large copy or snapshot must not delay the exit of the process. Garbage collection removes a partial one.
        workspace = await to_thread.run_sync(TrialWorkspace, self.store, trial, root, abandon_on_cancel=True)
        copy, ended_ns = workspace.copy, None
        recorded_directory = recording.session.cwd if recording else None
        directories = [*trial.original_directories, recorded_directory or ""]
        rewrite_paths = build_copy_rewriter(copy, directories)
        try:
            scope, start_ms = await to_thread.run_sync(self._resolve_scope, trial, attempt, copy, directories)
            # Read the key files now, because the agent may delete or change one after reading it.
            masker = await to_thread.run_sync(self.store.masker.with_workspaces, copy.path, copy.origin)
            masker = masker.with_secrets(filter(is_distinctive, secrets))
            agent = TrialAgent(
                trial, attempt, workspace, policy, rewrite_paths, self.experiment_tools, masker, settings
            )
            async with open_copy_sandbox(self.store, self.host, copy, scope, trial.variant.preset) as sandbox:
                async with cancel_on_event(attempt.stopped):
                    await run_setup(sandbox, trial.setup, masker)
                    await to_thread.run_sync(workspace.finish_setup)
                if attempt.stop_reason:
                    return None
                isolation = await isolate_trial(sandbox, trial, policy, start_ms)
                self._agents[agent.session_id] = agent
                try:
                    close_result = await agent.run(self.host, isolation)
                finally:
                    del self._agents[agent.session_id]
            ended_ns = time.time_ns()
            files = await to_thread.run_sync(workspace.capture_files, abandon_on_cancel=True)
        finally:
            with CancelScope(shield=True):
                if attempt.session_id:
                    await to_thread.run_sync(finalize_copy, root, ended_ns)
                else:
                    await to_thread.run_sync(remove_copy, root)
        captured = await read_session(self.host, agent.session_id, close_result.log)
        problem = agent.problem or find_unapplied_change(trial, captured, rewrite_paths)
        problem = problem or await to_thread.run_sync(isolation.find_problem, captured.run.trace, policy)
        run = _add_trial_metadata(captured.run, agent, isolation, workspace.copy, files, problem)
        captured = await to_thread.run_sync(
            add_provenance, self.store, CapturedRun(run, captured.texts), trial.definition
        )
        captured = await to_thread.run_sync(finalize_run, captured, masker)
        return TrialOutput(captured, close_result.persisted)

    def _resolve_scope(
        self, trial: TrialSpec, attempt: Attempt, copy: WorkingCopy, directories: list[str]
    ) -> tuple[IsolationScope, float]:
        """Return the scope of `trial`, and the time of its start state in epoch milliseconds."""
        scope = trial.scope
        for agent in list(self._agents.values()):
            # The child of an experiment must not see what is hidden from the trial that started it.
            if agent.attempt is attempt.budget_owner and agent.isolation:
                scope = agent.isolation.copy_view.scope
        with open_database(self.store) as database:
            created_ns = load_snapshot(database, trial.start_snapshot).created_ns
        return resolve_scope(scope, copy, directories), created_ns / 1e6

    def _grade_trial(self, trial: TrialSpec, run: Run) -> TrialResult:
        grade = grade_run(self.store, run, trial.checks)
        if grade.status != "passed" or trial.stores_outcomes:
            grade = mask_details(self.store, run, grade)
        if trial.stores_outcomes:
            store_outcomes(self.store, run, grade)
        failures = [result for result in grade.results if result.status == "failed" and not grade.fault]
        faults = [Fault(result.detail, result.remedy) for result in grade.results if result.status == "could-not-run"]
        return TrialResult(
            grade.status,
            run.id,
            grade.fault or (faults[0] if grade.status == "could-not-run" else None),
            tuple(add_label(result.type, result.detail) for result in failures),
            any(result.check.hard for result in failures),
            grade.unchecked,
            run.replay.isolation if run.replay else None,
        )

    def _find_stored_run(self, attempt: Attempt) -> Run | None:
        if not attempt.run_id or not self.store.get_run_path(attempt.run_id).exists():
            return None
        run = self.store.read_run(attempt.run_id)
        return None if get_run_fault(run) else run

    def _get_agent(self, session_id: str) -> TrialAgent:
        if session_id not in self._agents:
            raise NotFoundError(Message("trials.not-running", session_id=session_id))
        return self._agents[session_id]

    def _handle_event(self, event: TrialEvent) -> None:
        if agent := self._agents.get(event.trial):
            agent.handle_event(event)

    async def _get_recorded_reply(self, request: _ReplyRequest) -> list[Chunk] | None:
        playback = self._get_agent(request.trial).playback
        return await playback.take_reply(request.session_id, request.purpose) if playback else None

    def _get_recorded_tool_result(self, request: ToolRequest) -> str:
        recorded_tools = self._get_agent(request.trial).recorded_tools
        assert recorded_tools, "only a trial with a recording has recorded tools"
        return recorded_tools.take_result(request.name, request.args)

    def _resolve_external_tool_call(self, request: ToolRequest) -> RecordedToolResult | None:
        return self._get_agent(request.trial).external_tools.resolve_call(request)

    def _get_escalations(self, session_id: str) -> Escalations:
        escalations = self._get_agent(session_id).escalations
        assert escalations, "only a trial with a recording repeats approvals"
        return escalations

    def _require_escalation(self, request: ToolRequest) -> None:
        self._get_escalations(request.trial).require_approval(request)

    def _resolve_escalated_result(self, result: EscalatedResult) -> RecordedToolResult | None:
        return self._get_escalations(result.trial).resolve_result(result)

    def _decide_approval(self, request: ToolRequest) -> str:
        return self._get_agent(request.trial).user_responses.decide_approval(request.name, request.call_id)

    def _answer_questions(self, request: _QuestionsRequest) -> list[Answer] | None:
        return self._get_agent(request.trial).user_responses.answer_questions(request.questions)


def _add_trial_metadata(
    run: Run, agent: TrialAgent, isolation: TrialIsolation, copy: WorkingCopy, files: RunFiles, problem: Message | None
) -> Run:
    """Return `run` with the task of its trial, and the variant with the effort that the host actually used."""
    trial, attempt, tools = agent.trial, agent.attempt, agent.external_tools
    escalated_tools = agent.escalations.answered_tools if agent.escalations else set()
    replay = Replay(
        kind=trial.kind,
        job=attempt.job_id,
        copy=copy,
        end_reason=(run.end_reason if agent.finished else attempt.stop_reason) or "interrupted",
        baseline_id=trial.baseline_id,
        prompt_edited=trial.prompt_edited,
        start_directory=trial.start_directory,
        mode=trial.mode,
        from_step=trial.from_step,
        recorded_tools=trial.recorded_tools,
        system_prompt=trial.system_prompt,
        live_tools=tuple(sorted(tools.live_tools)),
        answered_tools=tuple(sorted(tools.answered_tools | escalated_tools)),
        skipped_writes=tuple(tools.list_skipped_writes()),
        blocked_tools=tuple(sorted(tools.blocked_tools)),
        isolation=isolation.level,
        scope=isolation.copy_view.scope,
        setup=trial.setup,
        problem=problem,
    )
    variant = replace(trial.variant, effort=run.fingerprint.effort or trial.variant.effort)
    return replace(run, task_key=trial.task_key, variant=variant.key, title=trial.title, files=files, replay=replay)
