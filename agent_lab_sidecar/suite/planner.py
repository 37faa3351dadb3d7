"""The planner of suite jobs, which run in rounds until the gate has a verdict."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import asdict, replace

from ..analysis.regression import plan_next_trials
from ..common.codec import encode_json
from ..common.errors import ConflictError, InvalidInputError, LabError, NotFoundError, UnavailableError
from ..common.hashing import compute_hex_digest
from ..common.messages import Message, join_messages
from ..jobs.limits import Budget
from ..jobs.protocols import JobSettings, PlannedTrial, TrialExecutor
from ..jobs.state import DECIDED_STATES, Job
from ..records.keys import join_prompts
from ..records.placeholders import erase_placeholders
from ..records.run import Stats, TaskDefinition
from ..records.summary import RunSummary
from ..runs.checks_import import list_trials_without_definition, preserve_definition
from ..snapshots.content_digest import compute_content_digests
from ..store.check_files import build_definition, read_checks, write_checks
from ..store.index import RunIndex
from ..store.write_lock import lock_store
from ..trials.spec import TrialResult, TrialSpec
from ..trials.tool_policy import ExternalTool, describe_external_tools
from ..workspace.edit_digest import compute_edit_digest
from ..workspace.scratch import open_scratch_directory
from .estimate import SuiteEstimate, estimate_suite
from .format import load_suite
from .plan import SuitePlan, get_slot
from .report_builder import build_suite_report
from .request import ResumeState, SuiteOptions, SuiteRequest, read_resume_state, write_resume_state
from .restrictions import forbid_unrequested_patterns, forbid_unrequested_tools, require_absolute_paths
from .results import StoredResults, SuiteReport, SuiteTrial, write_results
from .validation import validate_variants


class SuitePlanner:
    """A TrialPlanner for a suite file."""

    def __init__(
        self,
        index: RunIndex,
        request: SuiteRequest,
        *,
        is_restricted: bool,
        job_id: str | None = None,
        output_paths: Collection[Path] = (),
    ) -> None:
        """Plan `request`, or with `job_id` its resume, in the store of `index`.

        With `is_restricted`, the rules in restrictions.py apply. No workspace gets the files at `output_paths`.
        """
        self._index, self._store, self._is_restricted = index, index.store, is_restricted
        self._external_tools: tuple[ExternalTool, ...] = ()
        self._run_stats: dict[str, Stats] = {}
        path, options = Path(request.suite), request.get_options()
        previous = read_resume_state(self._store, job_id) if job_id else ResumeState("", options, Budget())
        if options not in (SuiteOptions(), previous.options):
            raise InvalidInputError(Message("suite-jobs.options-changed", job_id=job_id))
        options, live_tools = previous.options, tuple(dict.fromkeys((*previous.live_tools, *request.live_tools)))
        outputs = tuple(dict.fromkeys((*previous.output_paths, *(str(output.resolve()) for output in output_paths))))
        if is_restricted:
            require_absolute_paths(path, request.baseline)
        suite = load_suite(path)
        if is_restricted:
            forbid_unrequested_patterns(suite, live_tools)
        with ExitStack() as resources:
            self.plan = SuitePlan(
                self._store,
                suite,
                options,
                resources.enter_context(open_scratch_directory(self._store)),
                [Path(hidden) for hidden in (*outputs, options.baseline_directory) if hidden],
                live_tools=live_tools,
                is_restricted=is_restricted,
            )
            digest = self.plan.compute_digest()
            if job_id and digest != previous.digest:
                raise ConflictError(Message("suite-jobs.suite-changed", path=path, job_id=job_id))
            self._resources = resources.pop_all()
        overrides = previous.budget.override(request.budget)
        stays_restricted = is_restricted and (previous.is_restricted or not job_id)
        self._resume_state = ResumeState(
            digest, options, overrides, live_tools, str(path.absolute()), outputs, stays_restricted
        )
        self.settings = JobSettings(
            kind="suite",
            title=Message.from_text(suite.name),
            budget=suite.content.budget.override(overrides),
            concurrency=request.concurrency or suite.content.concurrency,
        )

    @classmethod
    def from_job(cls, index: RunIndex, job: Job, budget: Budget | None, *, is_restricted: bool) -> SuitePlanner:
        """Return the planner that resumes `job` from the suite file that started it. `budget` replaces the job's."""
        state = read_resume_state(index.store, job.id)
        if not state.suite_path:
            raise InvalidInputError(Message("suite-jobs.suite-path-unknown", job_id=job.id))
        request = SuiteRequest(state.suite_path, budget=budget or Budget())
        planner = cls(index, request, is_restricted=is_restricted or state.is_restricted, job_id=job.id)
        planner.settings = planner.settings._replace(budget=budget or job.budget)
        return planner

    async def validate_plan(self, executor: TrialExecutor, *, dry_run: bool) -> Sequence[Message]:
        """Validate every variant with `executor`. With `dry_run`, a missing host, key or sandbox is only a note."""
        try:
            self._external_tools = await validate_variants(self.plan, executor, dry_run=dry_run)
        except UnavailableError as error:
            if not dry_run:
                raise
            self.plan.notes.append(join_messages(Message("suite-jobs.cannot-run-here"), error.to_message()))
        if self._is_restricted:
            forbid_unrequested_tools(self._external_tools, self._resume_state.live_tools)
        notes = describe_external_tools(self._external_tools)
        self.plan.notes += notes
        return notes

    def build_estimate(self) -> SuiteEstimate:
        """Return the cost that earlier runs and recordings suggest."""
        return estimate_suite(self._index, self.plan, self.settings, self._external_tools)

    def prepare_job(self, job_id: str) -> None:
        """Store the resume state of `job_id`, and the tasks' names, checks and reference runs for the matrix."""
        store, suite = self._store, self.plan.suite
        runs_by_task = self._index.get_listing().by_task
        with lock_store(store):
            for name, task in self.plan.tasks.items():
                task_key, checks = suite.get_task_key(name), store.masker.mask_all(suite.content.tasks[name].checks)
                with suppress(LabError):  # An invalid checks file is replaced.
                    self._assign_definitions(name, runs_by_task.get(task_key, []))
                write_checks(store, task_key, name, checks, definition=self._definitions[name].digest)
                for reference in task.reference_runs:
                    if not store.get_run_path(reference.id).exists():
                        store.write_run(store.masker.with_runs(reference).mask_all(reference))
        write_resume_state(store, job_id, self._resume_state)

    def plan_trials(self, trials: Sequence[PlannedTrial]) -> Sequence[TrialSpec]:
        """Return the trials that the gate needs after `trials`."""
        slots = plan_next_trials(self.plan.policy, self._list_results(trials))
        # These specs are stored, and a check may contain a secret. `refresh_trial` restores the checks.
        return [replace(self.plan.get_trial(slot), checks=()) for slot in slots]

    def refresh_trial(self, trial: TrialSpec) -> TrialSpec:
        """Return this plan's spec for the slot of `trial`. A resume builds new start snapshots."""
        return replace(self.plan.get_trial(get_slot(trial)), definition=self._definitions[trial.title])

    def build_report(self, job: Job, trials: Sequence[PlannedTrial]) -> SuiteReport:
        """Return the verdict on `trials` of `job`."""
        return self._store.masker.mask_all(build_suite_report(self.plan, job, self._list_results(trials)))

    def build_unstarted_report(self, problem: Message) -> SuiteReport:
        """Return the report of a job that `problem` kept from starting."""
        return self._store.masker.mask_all(build_suite_report(self.plan, None, self.plan.stored_trials, problem))

    def export_results(self, directory: Path, report: SuiteReport) -> None:
        """Write the runs and checks of `report` to `directory`, which a later job can use as its baseline."""
        plan = self.plan
        results = StoredResults(
            mode=plan.mode,
            repeats=plan.repeats,
            tasks={name: task.digest for name, task in plan.tasks.items()},
            task_keys=tuple(report.task_keys.values()),
            trials=tuple(trial for trial in report.trials if trial.variant in plan.variant_names),
        )
        checks = {key: (name, plan.suite.content.tasks[name].checks) for name, key in report.task_keys.items()}
        digests = {name: definition.digest for name, definition in self._definitions.items()}
        write_results(self._store, self._store.masker, directory, results, checks, digests)

    def close(self) -> None:
        """Remove the start directories."""
        self._resources.close()

    def _assign_definitions(self, name: str, runs: Sequence[RunSummary]) -> None:
        """Give a definition to each trial in `runs` that a release up to 0.6 stored for the task `name`.

        A trial gets the current one only if its checks, prompts and start files are known to be the current ones.
        """
        if not (trials := list_trials_without_definition(runs)):
            return
        store, task_key = self._store, self.plan.suite.get_task_key(name)
        task, prepared = self.plan.suite.content.tasks[name], self.plan.tasks[name]
        digests = compute_content_digests(
            store, {prepared.start_snapshot, *(run.start_snapshot or "" for run in trials)}
        )
        inputs = store.masker.mask_all((join_prompts(task.prompts), task.setup, task.checks))
        stored_checks, other_trials = read_checks(store, task_key).checks, []
        for summary in trials:
            run = store.read_run(summary.id)
            has_same_files = digests.get(run.files.start or "") == digests[prepared.start_snapshot]
            has_same_inputs = run.replay and (run.prompt, run.replay.setup, stored_checks) == inputs
            if has_same_files and has_same_inputs and not prepared.user_edits:
                store.write_run(replace(run, definition=self._definitions[name]))
            else:
                other_trials.append(summary)
        preserve_definition(store, task_key, other_trials)

    @cached_property
    def _definitions(self) -> dict[str, TaskDefinition]:
        return {name: self._build_definition(name) for name in self.plan.tasks}

    def _build_definition(self, name: str) -> TaskDefinition:
        task, prepared = self.plan.suite.content.tasks[name], self.plan.tasks[name]
        texts = task.prompts, task.setup, task.checks
        masked_texts, digest = self._store.masker.mask_all(texts), prepared.digest
        if masked_texts != texts:  # The task's digest would confirm a guess of the secret.
            files_digest = compute_content_digests(self._store, [prepared.start_snapshot])[prepared.start_snapshot]
            timeout_minutes = task.timeout_minutes or self.plan.suite.content.timeout_minutes
            edit_digests = [compute_edit_digest(self._store, edit) for edit in prepared.user_edits]
            identity = masked_texts, files_digest, task.lab_tools, timeout_minutes, edit_digests
            digest = compute_hex_digest(erase_placeholders(encode_json(identity).decode()))[:16]
        return build_definition(digest, masked_texts[2])

    def _list_results(self, trials: Sequence[PlannedTrial]) -> list[SuiteTrial]:
        return [*self.plan.stored_trials, *map(self._build_result, trials)]

    def _build_result(self, trial: PlannedTrial) -> SuiteTrial:
        status = trial.status
        result = status.result or TrialResult("could-not-run")
        if result.run_id and result.run_id not in self._run_stats:
            with suppress(NotFoundError):
                self._run_stats[result.run_id] = self._store.read_run(result.run_id).stats
        stats = self._run_stats.get(result.run_id or "", Stats(total_tokens=status.tokens))
        return SuiteTrial(
            **asdict(get_slot(trial.spec)),
            outcome=result.status if status.state in DECIDED_STATES else "could-not-run",
            hard_violation=result.hard_violation,
            tokens=stats.total_tokens,
            duration_ms=stats.duration_ms,
            run_id=result.run_id if result.run_id in self._run_stats else None,
            failed_checks=result.failed_checks,
            fault=result.fault,
            isolation=result.isolation,
        )
