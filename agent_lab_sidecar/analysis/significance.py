"""Significance tests of a candidate's pass rate against a baseline's. docs/verdict.md explains the choice of tests."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist, fmean
from typing import NamedTuple

lazy import numpy as np

STANDARD_NORMAL = NormalDist()


class ContingencyTable(NamedTuple):
    """The 2x2 table of one task: passes and trials in each arm. Trials that could not run are excluded."""

    baseline_passed: int
    baseline_total: int
    candidate_passed: int
    candidate_total: int

    @property
    def has_both_arms(self) -> bool:
        """Whether both arms have at least one trial."""
        return self.baseline_total > 0 and self.candidate_total > 0

    @property
    def pooled_counts(self) -> tuple[int, int]:
        """The passes and the trials of both arms together."""
        return self.baseline_passed + self.candidate_passed, self.baseline_total + self.candidate_total

    @property
    def difference(self) -> float:
        """The candidate's pass rate minus the baseline's. With a single division, exactly -1/2 equals -0.5."""
        numerator = self.candidate_passed * self.baseline_total - self.baseline_passed * self.candidate_total
        return numerator / (self.candidate_total * self.baseline_total)

    @property
    def variance(self) -> float:
        """The variance of `difference` under the null hypothesis, which assigns the passes to the arms at random."""
        passed, total = self.pooled_counts
        return passed * (total - passed) / ((total - 1) * self.candidate_total * self.baseline_total)


@lru_cache(maxsize=4096)
def compute_null_distribution(table: ContingencyTable) -> tuple[float, ...]:
    """Return the hypergeometric probabilities of 0, 1, 2... candidate passes, given the margins of `table`."""
    passed, total = table.pooled_counts
    assignment_count = math.comb(total, table.candidate_total)
    return tuple(
        math.comb(passed, k) * math.comb(total - passed, table.candidate_total - k) / assignment_count
        for k in range(table.candidate_total + 1)
    )


class StratifiedPermutationTest:
    """An exact group sequential test of the candidate's total passes, stratified by task and by look.

    The boundary of each look comes from the null distribution of the paths that crossed no earlier boundary
    (alpha spending: Lan and DeMets, 1983), so the type I error of all looks is at most the last `cumulative_alpha`.
    """

    def __init__(self) -> None:
        self._continuation_probabilities: Sequence[float] = [1.0]
        """By total passes, the null probability of the paths that have crossed no boundary."""
        self._spent_alpha = 0.0
        self._candidate_passed = 0
        self._expected_minus_observed = 0.0
        self._variance = 0.0

    @property
    def z_score(self) -> float:
        """The number of standard deviations by which the candidate's passes are below their null expectation."""
        return self._expected_minus_observed / math.sqrt(self._variance) if self._variance else 0.0

    def analyze_look(self, new_tables: Sequence[ContingencyTable], cumulative_alpha: float) -> bool:
        """Add `new_tables`, the trials since the previous look, and return whether the null hypothesis is rejected.

        `cumulative_alpha` is the type I error allowed for this look and all earlier ones together.
        """
        table_counts = Counter(new_tables)
        support_size = len(self._continuation_probabilities)
        support_size += sum(table.candidate_total * count for table, count in table_counts.items())
        fft_size = 1 << support_size.bit_length()
        spectrum = np.fft.rfft(self._continuation_probabilities, fft_size)
        for table, count in table_counts.items():
            spectrum *= np.fft.rfft(compute_null_distribution(table), fft_size) ** count
            weight = table.candidate_total * table.baseline_total / (table.candidate_total + table.baseline_total)
            self._candidate_passed += count * table.candidate_passed
            self._expected_minus_observed -= count * weight * table.difference
            self._variance += count * weight**2 * table.variance
        probabilities = np.fft.irfft(spectrum, fft_size)[:support_size].clip(min=0)
        boundary = int(probabilities.cumsum().searchsorted(cumulative_alpha - self._spent_alpha, side="right"))
        self._spent_alpha += float(probabilities[:boundary].sum())
        probabilities[:boundary] = 0
        self._continuation_probabilities = probabilities.tolist()
        return self._candidate_passed < boundary


@lru_cache(maxsize=4096)
def compute_log_e_value(table: ContingencyTable) -> float:
    """Return the log of an e-value for a decrease in the pass rate of the task in `table`.

    It is the likelihood under a fixed mixture of alternatives, divided by the maximum likelihood under the null
    hypothesis (Wasserman, Ramdas and Balakrishnan, 2020). Under the null hypothesis, the probability that it ever
    reaches 1/alpha is at most alpha, for any number of looks.
    """
    if not table.has_both_arms or table.difference >= 0:
        return -math.inf
    passed, total = table.pooled_counts
    null_log_likelihood = passed * math.log(passed / total) + (total - passed) * math.log(1 - passed / total)
    baseline = _compute_mixture_log_likelihood(table.baseline_total - table.baseline_passed, table.baseline_total)
    candidate = _compute_mixture_log_likelihood(table.candidate_passed, table.candidate_total)
    return baseline + candidate - null_log_likelihood


def _compute_mixture_log_likelihood(event_count: int, trial_count: int) -> float:
    """The prior has half its mass on an event rate of 0, and half uniformly on all rates."""
    uniform = -math.log((trial_count + 1) * math.comb(trial_count, event_count))
    return (uniform if event_count else math.log1p(math.exp(uniform))) - math.log(2)


def estimate_rate_difference(tables: Sequence[ContingencyTable]) -> tuple[float, float, float]:
    """Return the mean difference in pass rate over `tables`, and the bounds of its 95% confidence interval."""
    difference = fmean(table.difference for table in tables)
    variance = sum(table.variance for table in tables) / len(tables) ** 2
    # A pseudocount of three discordant pairs prevents an interval of zero width when all outcomes are equal.
    variance += 3 / sum(min(table.candidate_total, table.baseline_total) for table in tables) ** 2
    margin = STANDARD_NORMAL.inv_cdf(0.975) * math.sqrt(variance)
    return difference, max(-1.0, difference - margin), min(1.0, difference + margin)


class Threshold(NamedTuple):
    """The z-score that a drop must reach at the given numbers of trials per task."""

    baseline_repeats: int
    candidate_repeats: int
    z_score: float


def estimate_detectable_drop(
    tables: Sequence[ContingencyTable], thresholds: Sequence[Threshold], power: float
) -> float | None:
    """Return the minimum drop in the mean pass rate that reaches all `thresholds` with the probability `power`.

    This is a normal approximation from the baseline counts in `tables`, with the same relative drop in every task.
    Return None if even a drop to 0 has less power.
    """
    task_count = len(tables)
    rate = fmean(table.baseline_passed / table.baseline_total for table in tables)
    # One trial gives no estimate of a task's variance, so that of a task with the suite's mean rate is assumed.
    mean_squared_rate = fmean(
        math.comb(table.baseline_passed, 2) / math.comb(table.baseline_total, 2)
        if table.baseline_total > 1
        else rate**2
        for table in tables
    )
    relative_drops = [step / 400 for step in range(1, 401)]

    def compute_trial_variance(drop: float) -> float:
        """Return the variance of one trial after the relative `drop`, averaged over the tasks."""
        return max(0.0, (1 - drop) * rate - (1 - drop) ** 2 * mean_squared_rate)

    def compute_difference_variance(drop: float, threshold: Threshold) -> float:
        baseline_variance = compute_trial_variance(0) / threshold.baseline_repeats
        return baseline_variance + compute_trial_variance(drop) / threshold.candidate_repeats

    def reaches_threshold(drop: float, threshold: Threshold) -> bool:
        """Return whether the relative `drop` reaches `threshold` if it is observed at exactly its true size."""
        baseline_size, candidate_size = threshold.baseline_repeats, threshold.candidate_repeats
        inverse_size_sum = 1 / baseline_size + 1 / candidate_size
        # The expected value of `ContingencyTable.variance`: the variance within the arms plus that between them.
        within_arms = inverse_size_sum * (
            (baseline_size - 1) * compute_trial_variance(0) + (candidate_size - 1) * compute_trial_variance(drop)
        )
        total_variation = within_arms + compute_difference_variance(drop, threshold) + drop**2 * mean_squared_rate
        null_variance = total_variation / (baseline_size + candidate_size - 1)
        continuity_correction = inverse_size_sum / (2 * task_count)
        return drop * rate >= threshold.z_score * math.sqrt(null_variance / task_count) + continuity_correction

    critical_drops = {
        threshold: next((drop for drop in relative_drops if reaches_threshold(drop, threshold)), math.inf)
        for threshold in thresholds
    }

    def compute_type_ii_error(drop: float, threshold: Threshold) -> float:
        distance = (critical_drops[threshold] - drop) * rate
        standard_error = math.sqrt(compute_difference_variance(drop, threshold) / task_count)
        if not standard_error:
            return float(critical_drops[threshold] > drop)
        return STANDARD_NORMAL.cdf(distance / standard_error)

    for drop in relative_drops:
        if sum(compute_type_ii_error(drop, threshold) for threshold in thresholds) <= 1 - power:
            return drop * rate
    return None
