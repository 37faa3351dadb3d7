"""The planner of replay jobs, which have a single round."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..jobs.limits import DEFAULT_CONCURRENCY, Budget, require_trial_count
from ..jobs.protocols import JobSettings, PlannedTrial, TrialExecutor
from ..jobs.state import DECIDED_STATES, Job
from ..masking.masker import Masker
from ..records.run import Run
from ..snapshots.store import SnapshotStore
from ..store.index import RunIndex
from ..trials.spec import TrialSpec
from ..trials.tool_policy import describe_external_tools
from ..workspace.start_states import find_baseline
from .request import ReplayEstimate, ReplayRequest
from .trial_builder import build_trial


class ReplayPlanner:
    """A TrialPlanner for a fixed list of trials."""

    def __init__(self, settings: JobSettings, trials: Sequence[TrialSpec], estimate: ReplayEstimate) -> None:
        self.settings, self.trials, self._estimate = settings, trials, estimate

    @classmethod
    def from_job(cls, job: Job, specs: Sequence[TrialSpec], budget: Budget | None) -> Self:
        """Return the planner that resumes `job`, whose trials have `specs`. `budget` replaces the job's."""
        trials = [spec for spec, status in zip(specs, job.trials, strict=True) if status.state not in DECIDED_STATES]
        settings = JobSettings(job.kind, job.title, budget or job.budget, job.concurrency)
        return cls(settings, trials, ReplayEstimate(len(trials), 0, 0, (), ()))

    async def validate_plan(self, executor: TrialExecutor, *, dry_run: bool) -> Sequence[Message]:
        """Validate the trials with `executor`. That runs none of the user's code, so `dry_run` changes nothing."""
        tools = tuple(await executor.validate_trials(self.trials)) if self.trials else ()
        notes = describe_external_tools(tools)
        self._estimate = replace(self._estimate, notes=(*self._estimate.notes, *notes), external_tools=tools)
        return notes

    def build_estimate(self) -> ReplayEstimate:
        """Return the cost that the baselines suggest."""
        return self._estimate

    def prepare_job(self, job_id: str) -> None:
        """Do nothing: the stored specs of `job_id` are all that a resume needs."""

    def plan_trials(self, trials: Sequence[PlannedTrial]) -> Sequence[TrialSpec]:
        """Return all trials if `trials` is empty, and otherwise none."""
        return () if trials else self.trials

    def refresh_trial(self, trial: TrialSpec) -> TrialSpec:
        """Return `trial` unchanged."""
        return trial

    def build_report(self, job: Job, trials: Sequence[PlannedTrial]) -> None:
        """Return None: the runs of `trials` are the result of `job`."""

    def close(self) -> None:
        """Do nothing: a replay has no temporary files."""


def plan_replay(
    index: RunIndex, masker: Masker, request: ReplayRequest, experiment_tools: Sequence[str]
) -> ReplayPlanner:
    """Return the planner for `request`, whose baselines are in `index`.

    `experiment_tools` are the names of the agent_experiment_* tools in the host that will run it.
    """
    store = index.store
    run_ids = list(dict.fromkeys([*request.runs, *(find_baseline(index, key).id for key in request.tasks)]))
    if not run_ids:
        raise InvalidInputError(Message("replay.no-baseline"))
    require_trial_count(len(run_ids) * max(len(request.variants), 1) * request.repeats)
    start_snapshot = SnapshotStore(store).create(_parse_directory(request.workspace)) if request.workspace else None
    masker = masker.with_file_cache()
    baselines = [store.read_run(run_id) for run_id in run_ids]
    pairs = [
        (baseline, build_trial(index, run_masker, baseline, variant_key, request, start_snapshot, experiment_tools))
        for baseline, run_masker in zip(baselines, map(masker.with_runs, baselines), strict=True)
        for variant_key in dict.fromkeys(request.variants) or [None]
    ]
    trials = tuple(trial for _, trial in pairs) * request.repeats
    total_duration_ms = sum(baseline.stats.duration_ms for baseline, _ in pairs) * request.repeats
    estimate = ReplayEstimate(
        trials=len(trials),
        tokens=sum(_estimate_tokens(*pair) for pair in pairs) * request.repeats,
        duration_ms=total_duration_ms // min(request.concurrency or DEFAULT_CONCURRENCY, len(trials)),
        variants=tuple(dict.fromkeys(trial.variant.key for trial in trials)),
        notes=tuple(dict.fromkeys(note for pair in pairs for note in (*list_caveats(*pair), *_list_cost_notes(*pair)))),
    )
    title = Message("replay.job-title", task_count=len(run_ids)) if run_ids[1:] else Message.from_text(trials[0].title)
    return ReplayPlanner(JobSettings("replay", title, request.budget, request.concurrency), trials, estimate)


def list_caveats(baseline: Run, trial: TrialSpec) -> list[Message]:
    """Return the respects in which `trial` cannot reproduce the conditions of `baseline`."""
    caveats = []
    if trial.start_directory:
        caveats.append(Message("replay.starts-from-directory", directory=trial.start_directory))
    if any(prompt.steering for prompt in baseline.prompts):
        caveats.append(Message("replay.steering-delayed"))
    if baseline.fingerprint.sandbox not in (None, "workspace-write"):
        caveats.append(Message("replay.sandbox-differs", run_id=baseline.id, sandbox=baseline.fingerprint.sandbox))
    return caveats


def _parse_directory(text: str) -> Path:
    directory = Path(text).expanduser()
    if "\0" in text or not directory.is_absolute() or not directory.is_dir():
        raise InvalidInputError(Message("replay.invalid-workspace", path=text))
    return directory


def _estimate_tokens(baseline: Run, trial: TrialSpec) -> int:
    if trial.mode == "recorded-model":
        return 0
    step_count = max(sum(not reply.agent for reply in baseline.replies), 1)
    return baseline.stats.total_tokens * (step_count - (trial.from_step or 0)) // step_count


def _list_cost_notes(baseline: Run, trial: TrialSpec) -> list[Message]:
    is_unknown = not baseline.stats.total_tokens and trial.mode != "recorded-model"
    return [Message("replay.unknown-cost", run_id=baseline.id)] if is_unknown else []
