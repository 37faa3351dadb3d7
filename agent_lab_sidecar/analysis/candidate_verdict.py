"""Computes the verdict of one candidate from its trials, with the reasons and caveats."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from ..common.messages import Message
from ..common.text import format_list
from .gate_types import (
    CandidateVerdict,
    CostChange,
    GatePolicy,
    GateTrial,
    RateDifference,
    TaskFinding,
    TaskVerdict,
    TrialCounts,
    TrialOutcome,
    Verdict,
)
from .rate_difference import describe_difference
from .sequential_test import Outcomes, SequentialDesign, SequentialTest, count_outcomes, is_suspected_regression
from .significance import ContingencyTable, compute_null_distribution, estimate_rate_difference

# With a larger detectable drop the test is underpowered: a passing verdict excludes only a severe regression.
_MAX_DETECTABLE_DROP = 0.3
_IMPROVEMENT_ALPHA = 0.05
_MAX_LISTED_TASKS = 5


class VariantResults:
    """The results of one variant. `trials` has them by task index, and then by repeat index."""

    def __init__(self, trials: list[dict[int, GateTrial]]) -> None:
        self.trials = trials
        self.outcomes: list[Outcomes] = [
            [_get_effective_outcome(cell.get(repeat)) for repeat in range(max(cell, default=-1) + 1)] for cell in trials
        ]

    def list_completed_trials(self, task_index: int) -> list[GateTrial]:
        """Return the trials of the task at `task_index` that passed or failed."""
        return [trial for trial in self.trials[task_index].values() if trial.outcome != "could-not-run"]

    def count_trials(self, task_index: int, required_repeats: int) -> TrialCounts:
        """Count the first `required_repeats` outcomes of the task at `task_index`, and all its hard violations."""
        passed, total = count_outcomes(self.outcomes[task_index][:required_repeats])
        hard_violations = sum(trial.hard_violation for trial in self.list_completed_trials(task_index))
        return TrialCounts(passed, total - passed, required_repeats - total, hard_violations)


def _get_effective_outcome(trial: GateTrial | None) -> TrialOutcome | None:
    if trial is None:
        return None
    return "failed" if trial.hard_violation and trial.outcome == "passed" else trial.outcome


def compute_candidate_verdict(
    policy: GatePolicy, variant: str, candidate: VariantResults, baseline: VariantResults | None
) -> tuple[CandidateVerdict, list[TaskVerdict]]:
    """Return the verdict of `policy` on `variant`, whose results are `candidate`, and the verdict on each task."""
    test = None
    if baseline:
        test = SequentialTest(SequentialDesign.from_policy(policy), baseline.outcomes, candidate.outcomes)
    tasks = []
    for task_index, task_name in enumerate(policy.tasks):
        required_repeats = test.required_repeats[task_index] if test else policy.repeats
        candidate_counts = candidate.count_trials(task_index, required_repeats)
        baseline_counts = _count_baseline_trials(policy, baseline, task_index, required_repeats)
        regressed = test is not None and task_index in test.regressed_task_indexes
        finding = _classify_task(candidate_counts, baseline_counts, regressed=regressed)
        tasks.append(TaskVerdict(task_name, variant, finding, candidate_counts, baseline_counts))

    difference = detectable_drop = tokens = duration = None
    if baseline and test and (tables := test.build_suite_tables()):
        difference = _compute_rate_difference(tables)
        detectable_drop = test.estimate_detectable_drop()
        tokens = _compute_cost_change(
            policy, candidate, baseline, lambda trial: trial.tokens, policy.max_token_increase
        )
        duration = _compute_cost_change(
            policy, candidate, baseline, lambda trial: trial.duration_ms, policy.max_time_increase
        )

    initial_counts = [count_outcomes(outcomes[: policy.repeats]) for outcomes in candidate.outcomes]
    not_run_count = sum(counts.not_run for task in tasks for counts in (task.trials, task.baseline) if counts)
    failures = []
    if violated_tasks := _format_tasks_with_finding(tasks, "violated"):
        failures.append(Message("analysis.hard-check-violated", tasks=violated_tasks))
    failures += _iter_pass_rate_failures(policy, tasks, initial_counts)
    if not not_run_count:
        failures += _iter_cost_failures(policy, tokens, duration)
    suite_regressed = test is not None and test.suite_regressed
    regressions = []
    if difference and suite_regressed:
        regressions += [Message("analysis.suite-regressed"), describe_difference(difference)]
    if regressed_tasks := _format_tasks_with_finding(tasks, "regressed"):
        regressions.append(Message("analysis.tasks-regressed", tasks=regressed_tasks))
    faults = [Message("analysis.trials-not-run", trial_count=not_run_count)] if not_run_count else []

    verdict: Verdict = "failed" if failures else "regressed" if regressions else "could-not-run" if faults else "passed"
    passed, total = map(sum, zip(*initial_counts, strict=True))
    if verdict != "passed":
        reasons = [*failures, *regressions, *faults]
    elif difference:
        reasons = [Message("analysis.no-regression"), describe_difference(difference)]
    else:
        reasons = [Message("analysis.trials-passed", passed_count=passed, trial_count=total)]
    power_caveats = [_describe_power(policy, tasks, detectable_drop)] if difference and not regressions else []
    return CandidateVerdict(
        variant=variant,
        verdict=verdict,
        reasons=tuple(reasons),
        caveats=(*power_caveats, *_iter_caveats(policy, tasks)),
        pass_rate=passed / total if total else None,
        difference=difference,
        suite_regressed=suite_regressed,
        detectable_drop=detectable_drop,
        tokens=tokens,
        duration_ms=duration,
    ), tasks


def _count_baseline_trials(
    policy: GatePolicy, baseline: VariantResults | None, task_index: int, required_repeats: int
) -> TrialCounts | None:
    if baseline is None:
        return None
    if policy.stored_repeats is None:
        return baseline.count_trials(task_index, required_repeats)
    if not baseline.trials[task_index]:
        return None
    # The missing trials of a stored baseline cannot be run, so they are required only if the task has no other.
    counts = baseline.count_trials(task_index, len(baseline.outcomes[task_index]))
    if baseline.list_completed_trials(task_index):
        return TrialCounts(counts.passed, counts.failed, 0, counts.hard_violations)
    return counts


def _classify_task(candidate: TrialCounts, baseline: TrialCounts | None, *, regressed: bool) -> TaskFinding:
    arms = [candidate, baseline] if baseline else [candidate]
    if candidate.hard_violations:
        return "violated"
    if regressed:
        return "regressed"
    if any(counts.not_run for counts in arms):
        return "could-not-run"
    if baseline:
        table = ContingencyTable(
            baseline.passed, baseline.passed + baseline.failed, candidate.passed, candidate.passed + candidate.failed
        )
        if is_suspected_regression(table):
            return "suspect"
        # Fisher's exact test, one-sided
        if sum(compute_null_distribution(table)[candidate.passed :]) <= _IMPROVEMENT_ALPHA:
            return "improved"
    if any(counts.passed and counts.failed for counts in arms):
        return "flaky"
    return "passing" if candidate.passed else "failing"


def _compute_rate_difference(tables: Sequence[ContingencyTable]) -> RateDifference:
    return RateDifference(
        fmean(table.baseline_passed / table.baseline_total for table in tables),
        fmean(table.candidate_passed / table.candidate_total for table in tables),
        *estimate_rate_difference(tables),
    )


def _compute_cost_change(
    policy: GatePolicy,
    candidate: VariantResults,
    baseline: VariantResults,
    get_cost: Callable[[GateTrial], int],
    limit: float | None,
) -> CostChange | None:
    """Only the configured repeats count, because the later ones were selected by failures."""

    def list_costs(results: VariantResults, task_index: int, repeats: int) -> list[int]:
        return [get_cost(trial) for trial in results.list_completed_trials(task_index) if trial.repeat < repeats]

    task_means = []
    for task_index in range(len(policy.tasks)):
        baseline_costs = list_costs(baseline, task_index, policy.stored_repeats or policy.repeats)
        candidate_costs = list_costs(candidate, task_index, policy.repeats)
        if baseline_costs and candidate_costs:
            task_means.append((fmean(baseline_costs), fmean(candidate_costs)))
    if not task_means:
        return None
    baseline_mean, candidate_mean = map(fmean, zip(*task_means, strict=True))
    # Without rounding, floating-point error could make a change of exactly `limit` exceed it.
    change = round(candidate_mean / baseline_mean - 1, 9) if baseline_mean else None
    over_limit = limit is not None and (candidate_mean > 0 if change is None else change > limit)
    return CostChange(baseline_mean, candidate_mean, change, over_limit)


def _iter_cost_failures(
    policy: GatePolicy, tokens: CostChange | None, duration: CostChange | None
) -> Iterator[Message]:
    if tokens and tokens.over_limit:
        if tokens.change is None:
            yield Message("analysis.token-limit-exceeded-from-zero", limit=policy.max_token_increase)
        else:
            yield Message("analysis.token-limit-exceeded", change=tokens.change, limit=policy.max_token_increase)
    if duration and duration.over_limit:
        if duration.change is None:
            yield Message("analysis.time-limit-exceeded-from-zero", limit=policy.max_time_increase)
        else:
            yield Message("analysis.time-limit-exceeded", change=duration.change, limit=policy.max_time_increase)


def _iter_pass_rate_failures(
    policy: GatePolicy, tasks: list[TaskVerdict], initial_counts: list[tuple[int, int]]
) -> Iterator[Message]:
    """A pass rate fails only if it would be below the minimum even if every trial that did not run had passed."""
    min_pass_rate = policy.min_pass_rate
    if min_pass_rate is None:
        min_pass_rate = 1
        initial_counts = [counts for counts, task in zip(initial_counts, tasks, strict=True) if task.baseline is None]
    failed_count = sum(total - passed for passed, total in initial_counts)
    trial_count = len(initial_counts) * policy.repeats
    if failed_count and (trial_count - failed_count) / trial_count < min_pass_rate:
        only_new_tasks = policy.baseline is not None and policy.min_pass_rate is None
        yield Message(
            "analysis.new-task-pass-rate-too-low" if only_new_tasks else "analysis.pass-rate-too-low",
            failed_count=failed_count,
            trial_count=trial_count,
            min_percent=min_pass_rate * 100,
        )


def _describe_power(policy: GatePolicy, tasks: list[TaskVerdict], detectable_drop: float | None) -> Message:
    baselines = [task.baseline for task in tasks if task.baseline and task.baseline.passed + task.baseline.failed]
    if not any(counts.passed for counts in baselines):
        return Message("analysis.baseline-never-passed")
    if detectable_drop is None:
        return Message("analysis.no-detectable-drop", task_count=len(baselines), repeats=policy.repeats)
    return Message(
        "analysis.low-power" if detectable_drop > _MAX_DETECTABLE_DROP else "analysis.detectable-drop",
        task_count=len(baselines),
        repeats=policy.repeats,
        points=max(1, round(detectable_drop * 100)),
    )


def _iter_caveats(policy: GatePolicy, tasks: list[TaskVerdict]) -> Iterator[Message]:
    if suspected_tasks := _format_tasks_with_finding(tasks, "suspect"):
        yield Message("analysis.regression-suspected", tasks=suspected_tasks)
    if violated_tasks := _format_tasks([task for task in tasks if task.baseline and task.baseline.hard_violations]):
        yield Message("analysis.baseline-violated-hard-check", tasks=violated_tasks)
    if policy.stored_repeats is not None:
        yield Message("analysis.stored-baseline")
        if new_tasks := _format_tasks([task for task in tasks if task.baseline is None]):
            yield Message("analysis.tasks-not-in-baseline", tasks=new_tasks)
    if policy.baseline is None and policy.repeats == 1:
        yield Message("analysis.single-repeat")


def _format_tasks_with_finding(tasks: list[TaskVerdict], finding: TaskFinding) -> Message:
    return _format_tasks([task for task in tasks if task.finding == finding])


def _format_tasks(tasks: list[TaskVerdict]) -> Message:
    """Return the quoted names of `tasks`. The message is empty if `tasks` is."""
    return format_list([f'"{task.task}"' for task in tasks], _MAX_LISTED_TASKS)
