"""The regression gate of a suite: plans the next trials, and computes the verdict from their results. No I/O."""

import random
from collections.abc import Iterable
from statistics import fmean

from ..common.errors import InvalidInputError
from ..common.messages import Message
from .candidate_verdict import VariantResults, compute_candidate_verdict
from .gate_types import MAX_REPEATS, GatePolicy, GateTrial, GateVerdict, TrialEstimate, TrialOutcome, TrialSlot, Verdict
from .sequential_test import Outcomes, SequentialDesign, SequentialTest

_VERDICTS_BY_SEVERITY: tuple[Verdict, ...] = ("failed", "regressed", "could-not-run", "passed")


def plan_next_trials(policy: GatePolicy, results: Iterable[GateTrial]) -> list[TrialSlot]:
    """Return the trials that `policy` requires and `results` does not have. Run them and repeat until there are none.

    A could-not-run result counts as a result: omit it from `results` to have that trial planned again.
    The list is sorted by repeat and then by task, so that the variants of a task run under the same conditions.
    """
    arms = _group_by_variant(policy, results)
    required_repeats = _compute_required_repeats(policy, {variant: arm.outcomes for variant, arm in arms.items()})
    slots = [
        TrialSlot(task, variant, repeat)
        for task_index, task in enumerate(policy.tasks)
        for variant, repeats in required_repeats.items()
        for repeat in range(repeats[task_index])
        if repeat not in arms[variant].trials[task_index]
    ]
    return sorted(slots, key=lambda slot: slot.repeat)


def compute_verdict(policy: GatePolicy, results: Iterable[GateTrial]) -> GateVerdict:
    """Return the verdict of `policy` on `results`.

    A required trial that has no result, for example because the budget was exhausted, counts as could-not-run.
    """
    arms = _group_by_variant(policy, results)
    baseline = None if policy.baseline is None else arms[policy.baseline]
    verdicts = [compute_candidate_verdict(policy, variant, arms[variant], baseline) for variant in policy.candidates]
    return GateVerdict(
        verdict=min((candidate.verdict for candidate, _ in verdicts), key=_VERDICTS_BY_SEVERITY.index),
        baseline=policy.baseline,
        candidates=tuple(candidate for candidate, _ in verdicts),
        tasks=tuple(task for _, tasks in verdicts for task in tasks),
    )


def estimate_trials(policy: GatePolicy) -> TrialEstimate:
    """Return the number of trials that `policy` requires. The expected value comes from a short seeded simulation."""
    runs_baseline = policy.baseline is not None and policy.stored_repeats is None
    cell_count = len(policy.tasks) * (len(policy.candidates) + runs_baseline)
    min_trials = cell_count * policy.repeats
    baseline = policy.baseline
    if baseline is None:
        return TrialEstimate(min_trials, min_trials, min_trials)
    max_repeats = SequentialDesign.from_policy(policy).max_repeats
    rng = random.Random(0)

    def sample_outcomes(rate: float, repeats: int) -> list[TrialOutcome]:
        return ["passed" if rng.random() < rate else "failed" for _ in range(repeats)]

    def simulate_trial_count() -> int:
        rates = [rng.betavariate(4, 1) for _ in policy.tasks]
        outcomes: dict[str, list[Outcomes]] = {
            variant: [sample_outcomes(rate, max_repeats) for rate in rates] for variant in policy.candidates
        }
        outcomes[baseline] = [sample_outcomes(rate, policy.stored_repeats or max_repeats) for rate in rates]
        return sum(map(sum, _compute_required_repeats(policy, outcomes).values()))

    simulation_count = min(300, max(10, 12_000 // cell_count))
    expected_trials = round(fmean(simulate_trial_count() for _ in range(simulation_count)))
    return TrialEstimate(min_trials, expected_trials, cell_count * max_repeats)


def _compute_required_repeats(policy: GatePolicy, outcomes: dict[str, list[Outcomes]]) -> dict[str, list[int]]:
    """Return the number of trials required so far, by variant and task index. A stored baseline is excluded."""
    if policy.baseline is None:
        return {variant: [policy.repeats] * len(policy.tasks) for variant in policy.candidates}
    design = SequentialDesign.from_policy(policy)
    required_repeats = {
        variant: SequentialTest(design, outcomes[policy.baseline], outcomes[variant]).required_repeats
        for variant in policy.candidates
    }
    if policy.stored_repeats is not None:
        return required_repeats
    baseline_repeats = [max(repeats) for repeats in zip(*required_repeats.values(), strict=True)]
    return {policy.baseline: baseline_repeats, **required_repeats}


def _group_by_variant(policy: GatePolicy, results: Iterable[GateTrial]) -> dict[str, VariantResults]:
    """Results of tasks or variants that are not in `policy`, as in a stored or filtered suite run, are ignored."""
    variants = policy.candidates if policy.baseline is None else (policy.baseline, *policy.candidates)
    cells: dict[str, dict[str, dict[int, GateTrial]]] = {name: {task: {} for task in policy.tasks} for name in variants}
    for trial in results:
        cell = cells.get(trial.variant, {}).get(trial.task)
        if cell is None:
            continue
        # Further looks approximately double the repeats, so a valid index is always below this limit.
        if not 0 <= trial.repeat < 3 * MAX_REPEATS:
            raise InvalidInputError(
                Message("analysis.invalid-repeat-index", task=trial.task, variant=trial.variant, repeat=trial.repeat)
            )
        # The first pass or failure is final, so that a retry cannot replace a failure.
        if trial.repeat not in cell or cell[trial.repeat].outcome == "could-not-run":
            cell[trial.repeat] = trial
    return {variant: VariantResults(list(cells_by_task.values())) for variant, cells_by_task in cells.items()}
