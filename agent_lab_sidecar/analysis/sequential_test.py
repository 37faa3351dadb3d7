"""The sequential procedure that tests one candidate against the baseline, with its stopping rules.

A task's trials are indexed by repeat, and each stage reads the first n of them. The same results therefore always
give the same decisions, in any order of arrival, and all stages and candidates share the trial at each index.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from .gate_types import GatePolicy, TrialOutcome
from .significance import (
    STANDARD_NORMAL,
    ContingencyTable,
    StratifiedPermutationTest,
    Threshold,
    compute_log_e_value,
    estimate_detectable_drop,
)

type Outcomes = Sequence[TrialOutcome | None]
"""The outcomes of one task under one variant, by repeat index. None is a trial that has no result yet."""

# For any pass rates, the probability of a type I error is at most the sum of these two.
SUITE_ALPHA = 0.009
TASK_ALPHA = 0.001
POWER = 0.8
# For each look at the suite: the cumulative fraction of SUITE_ALPHA, and the minimum z-score for another look.
_ALPHA_SPENDING_SCHEDULE = ((0.75, 1.5), (0.9, 1.9), (0.97, 2.2), (1.0, math.inf))
# The cumulative number of additional repeats of a suspected regression after each confirmation stage. With a stored
# baseline only the candidate gets more trials, so it needs many more.
_CONFIRMATION_REPEATS = (2, 4, 6, 9, 14, 22, 32)
_STORED_BASELINE_CONFIRMATION_REPEATS = (2, 4, 8, 16, 32, 64, 128)


class Look(NamedTuple):
    """An interim or final analysis of the suite, after `repeats` trials of each task."""

    repeats: int
    cumulative_alpha: float
    futility_z_score: float
    """If the z-score is below this, there is no further look."""


@dataclass(frozen=True)
class SequentialDesign:
    """The sample sizes and error rates of the procedure."""

    repeats: int
    candidate_count: int
    stored_repeats: int | None

    @classmethod
    def from_policy(cls, policy: GatePolicy) -> Self:
        """Return the design for `policy`."""
        return cls(policy.repeats, len(policy.candidates), policy.stored_repeats)

    @property
    def looks(self) -> list[Look]:
        """The planned analyses of the suite. A stored baseline allows only one."""
        schedule = _ALPHA_SPENDING_SCHEDULE if self.stored_repeats is None else _ALPHA_SPENDING_SCHEDULE[-1:]
        increment = math.ceil(self.repeats / 3)
        return [
            Look(self.repeats + index * increment, fraction * SUITE_ALPHA / self.candidate_count, futility_z_score)
            for index, (fraction, futility_z_score) in enumerate(schedule)
        ]

    @property
    def confirmation_repeats(self) -> list[int]:
        """The total repeats of a suspected regression after each confirmation stage."""
        schedule = _CONFIRMATION_REPEATS if self.stored_repeats is None else _STORED_BASELINE_CONFIRMATION_REPEATS
        return [self.repeats + additional_repeats for additional_repeats in schedule]

    @property
    def max_repeats(self) -> int:
        """The maximum number of trials of one task under one variant."""
        return max(self.confirmation_repeats[-1], self.looks[-1].repeats)


def is_suspected_regression(table: ContingencyTable) -> bool:
    """Return whether the drop in `table` justifies confirmation trials.

    It does if it is at least 0.5, or if the pass rate fell to 0 from at least 0.25.
    """
    if not table.has_both_arms:
        return False
    return table.difference <= -0.5 or (
        table.candidate_passed == 0 and 4 * table.baseline_passed >= table.baseline_total
    )


def _is_total_failure(table: ContingencyTable) -> bool:
    """Return whether the pass rate fell to 0 from at least 0.5."""
    return table.has_both_arms and table.candidate_passed == 0 and table.difference <= -0.5


def count_outcomes(outcomes: Outcomes) -> tuple[int, int]:
    """Return the number of `outcomes` that passed, and the number that either passed or failed."""
    passed = outcomes.count("passed")
    return passed, passed + outcomes.count("failed")


class SequentialTest:
    """Runs the procedure as far as the results allow. `baseline` and `candidate` have the outcomes by task index."""

    def __init__(self, design: SequentialDesign, baseline: Sequence[Outcomes], candidate: Sequence[Outcomes]) -> None:
        self._design = design
        self._baseline = baseline
        self._candidate = candidate
        self._has_stored_baseline = design.stored_repeats is not None
        self._task_indexes = range(len(candidate))
        self._log_e_value_threshold = math.log(len(candidate) * design.candidate_count / TASK_ALPHA)
        self.required_repeats = [design.repeats] * len(candidate)
        """The number of trials of each task that the procedure requires so far."""
        self._suite_repeats = 0
        self.suite_regressed = False
        self.regressed_task_indexes: set[int] = set()
        self._run_procedure()

    def build_suite_tables(self, start_repeat: int = 0) -> list[ContingencyTable]:
        """Return each task's table over the repeats from `start_repeat` that all tasks were given.

        Confirmation trials are excluded, because they were selected by their task's earlier outcomes.
        """
        end_repeat = self._suite_repeats
        tables = (
            ContingencyTable(
                *count_outcomes(baseline[start_repeat : self._design.stored_repeats or end_repeat]),
                *count_outcomes(candidate[start_repeat:end_repeat]),
            )
            for baseline, candidate in zip(self._baseline, self._candidate, strict=True)
        )
        return [table for table in tables if table.has_both_arms]

    def estimate_detectable_drop(self) -> float | None:
        """Return the minimum drop in the mean pass rate that the suite test detects with `POWER`, if there is one."""
        first, last = self._design.looks[0], self._design.looks[-1]
        if self._design.stored_repeats is not None:
            critical_z_score = -STANDARD_NORMAL.inv_cdf(last.cumulative_alpha)
            thresholds = [Threshold(self._design.stored_repeats, last.repeats, critical_z_score)]
        else:
            # The interim analyses spend part of alpha, so the final one is about as strict as one test at alpha / 2.
            thresholds = [
                Threshold(first.repeats, first.repeats, first.futility_z_score),
                Threshold(last.repeats, last.repeats, -STANDARD_NORMAL.inv_cdf(last.cumulative_alpha / 2)),
            ]
        return estimate_detectable_drop(self.build_suite_tables(), thresholds, POWER)

    def _run_procedure(self) -> None:
        """Total failures are confirmed first: that takes few trials, and one makes further looks unnecessary."""
        suite_test = StratifiedPermutationTest()
        for look in self._design.looks:
            start_repeat, self._suite_repeats = self._suite_repeats, look.repeats
            self.required_repeats = [max(look.repeats, repeats) for repeats in self.required_repeats]
            self.suite_regressed = suite_test.analyze_look(self.build_suite_tables(start_repeat), look.cumulative_alpha)
            if self._has_pending_tasks():
                return
            if start_repeat == 0:
                self._confirm_regressions(_is_total_failure)
                if self._has_pending_tasks():
                    return
            if (
                self.suite_regressed
                or self.regressed_task_indexes
                or suite_test.z_score < look.futility_z_score
                or any(map(self._has_faults, self._task_indexes))
            ):
                break
        self._confirm_regressions(_is_total_failure if self.suite_regressed else is_suspected_regression)

    def _confirm_regressions(self, is_suspected: Callable[[ContingencyTable], bool]) -> None:
        stages = self._design.confirmation_repeats
        for task_index in self._task_indexes:
            while not self._has_pending_trials(task_index):
                table = self._build_task_table(task_index)
                if compute_log_e_value(table) >= self._log_e_value_threshold:
                    self.regressed_task_indexes.add(task_index)
                    break
                repeats = self.required_repeats[task_index]
                remaining_repeats = stages[-1] - repeats
                if (
                    remaining_repeats <= 0
                    or not is_suspected(table)
                    or self._has_faults(task_index)
                    or not self._can_reach_significance(table, remaining_repeats)
                ):
                    break
                self.required_repeats[task_index] = next(stage for stage in stages if stage > repeats)

    def _build_task_table(self, task_index: int) -> ContingencyTable:
        repeats = self.required_repeats[task_index]
        baseline = self._baseline[task_index] if self._has_stored_baseline else self._baseline[task_index][:repeats]
        return ContingencyTable(*count_outcomes(baseline), *count_outcomes(self._candidate[task_index][:repeats]))

    def _can_reach_significance(self, table: ContingencyTable, remaining_repeats: int) -> bool:
        """Return whether the drop is significant if the baseline passes, and the candidate fails, every later trial."""
        baseline_repeats = 0 if self._has_stored_baseline else remaining_repeats
        extreme_table = ContingencyTable(
            table.baseline_passed + baseline_repeats,
            table.baseline_total + baseline_repeats,
            table.candidate_passed,
            table.candidate_total + remaining_repeats,
        )
        return compute_log_e_value(extreme_table) >= self._log_e_value_threshold

    def _get_required_outcomes(self, task_index: int) -> list[Outcomes]:
        arms = [self._candidate] if self._has_stored_baseline else [self._baseline, self._candidate]
        return [arm[task_index][: self.required_repeats[task_index]] for arm in arms]

    def _has_pending_trials(self, task_index: int) -> bool:
        repeats = self.required_repeats[task_index]
        return any(len(outcomes) < repeats or None in outcomes for outcomes in self._get_required_outcomes(task_index))

    def _has_faults(self, task_index: int) -> bool:
        """No more trials are requested after one could not run, because the provider or sandbox may be unavailable."""
        return any("could-not-run" in outcomes for outcomes in self._get_required_outcomes(task_index))

    def _has_pending_tasks(self) -> bool:
        return any(map(self._has_pending_trials, self._task_indexes))
