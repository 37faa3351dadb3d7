"""Measures the type I error rate and the power of the suite gate, on simulated agents with known pass rates.

Every suite is run with `plan_next_trials` and `compute_verdict`, as in the suite runner.

    python benchmarks/gate_power.py [--suites N] [--seed N]
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, stdev

import click

from agent_lab_sidecar.analysis.gate_types import GatePolicy, GateTrial, GateVerdict
from agent_lab_sidecar.analysis.regression import compute_verdict, plan_next_trials

type Rates = list[float]
type Effect = Callable[[Rates], tuple[Rates, Rates]]
"""Maps the sampled pass rates of the tasks to those of the baseline and those of the candidate."""


def apply_no_effect(rates: Rates) -> tuple[Rates, Rates]:
    """Return `rates` for both the baseline and the candidate."""
    return rates, rates


def build_single_task_effect(candidate_rate: float) -> Effect:
    """Return the effect in which the pass rate of one task drops from 0.95 to `candidate_rate`."""
    return lambda rates: ([0.95, *rates[1:]], [candidate_rate, *rates[1:]])


def build_uniform_effect(relative_drop: float) -> Effect:
    """Return the effect in which every pass rate drops by the fraction `relative_drop`."""
    return lambda rates: (rates, [rate * (1 - relative_drop) for rate in rates])


@dataclass(frozen=True)
class Scenario:
    """The parameters of a simulated suite. `name` is part of the random seed."""

    name: str
    effect: Effect = apply_no_effect
    task_count: int = 30
    repeats: int = 3
    pass_rate: float | None = None
    """The pass rate of every task. If None, each is sampled from Beta(4, 1)."""
    candidate_count: int = 1
    stored_baseline: bool = False


MAIN_SCENARIOS = (
    Scenario("No change"),
    Scenario("One task falls from 0.95 to 0", build_single_task_effect(0)),
    Scenario("Every rate falls by a quarter", build_uniform_effect(0.25)),
)
SECONDARY_SCENARIOS = (
    Scenario("No change, all rates 0.5", pass_rate=0.5),
    Scenario("No change, all rates 0.9", pass_rate=0.9),
    Scenario("No change, 1 task", task_count=1),
    Scenario("No change, 5 tasks", task_count=5),
    Scenario("No change, 200 tasks", task_count=200),
    Scenario("No change, 1 repeat", repeats=1),
    Scenario("No change, 10 repeats", repeats=10),
    Scenario("No change, 3 candidates", candidate_count=3),
    Scenario("No change, stored baseline", stored_baseline=True),
    Scenario("One task falls from 0.95 to 0.2", build_single_task_effect(0.2)),
    Scenario("One task falls from 0.95 to 0.5", build_single_task_effect(0.5)),
    Scenario("One task falls from 0.95 to 0, 1 repeat", build_single_task_effect(0), repeats=1),
    Scenario("One task falls from 0.95 to 0, stored baseline", build_single_task_effect(0), stored_baseline=True),
    Scenario("Every rate falls by a tenth", build_uniform_effect(0.1)),
    Scenario("Every rate falls by a quarter, 1 repeat", build_uniform_effect(0.25), repeats=1),
    Scenario("Every rate falls by a quarter, stored baseline", build_uniform_effect(0.25), stored_baseline=True),
)


def simulate_suite(scenario: Scenario, rng: random.Random) -> tuple[GateVerdict, int, float]:
    """Return the verdict on one suite of `scenario`, its trial count, and the true difference in mean pass rate."""
    tasks = tuple(f"task-{index}" for index in range(scenario.task_count))
    baseline_rates, candidate_rates = scenario.effect([scenario.pass_rate or rng.betavariate(4, 1) for _ in tasks])
    rates = dict(zip(tasks, zip(baseline_rates, candidate_rates, strict=True), strict=True))
    policy = GatePolicy(
        tasks=tasks,
        candidates=tuple(f"next-{index}" for index in range(scenario.candidate_count)),
        repeats=scenario.repeats,
        baseline="current",
        stored_repeats=scenario.repeats if scenario.stored_baseline else None,
    )

    def run_trial(task: str, variant: str, repeat: int) -> GateTrial:
        passed = rng.random() < rates[task][variant != "current"]
        return GateTrial(task, variant, repeat, "passed" if passed else "failed")

    results = [run_trial(task, "current", repeat) for task in tasks for repeat in range(policy.stored_repeats or 0)]
    stored_count = len(results)
    while slots := plan_next_trials(policy, results):
        results += [run_trial(slot.task, slot.variant, slot.repeat) for slot in slots]
    true_difference = fmean(candidate_rates) - fmean(baseline_rates)
    return compute_verdict(policy, results), len(results) - stored_count, true_difference


@dataclass(frozen=True)
class ScenarioMetrics:
    """The operating characteristics of the gate in one scenario."""

    rejection_rate: float
    """The fraction of suites that did not pass."""
    mean_trials: float
    trials_standard_error: float
    coverage: float
    """The fraction of suites whose 95% confidence interval contained the true difference."""


def simulate_scenario(scenario: Scenario, suite_count: int, seed: int) -> ScenarioMetrics:
    """Return the metrics of `suite_count` simulated suites of `scenario`."""
    rng = random.Random(f"{seed} {scenario.name}")
    rejected_count, covered_count, trial_counts = 0, 0, []
    for _ in range(suite_count):
        verdict, trial_count, true_difference = simulate_suite(scenario, rng)
        difference = verdict.candidates[0].difference
        rejected_count += verdict.verdict != "passed"
        covered_count += difference is not None and difference.low <= true_difference <= difference.high
        trial_counts.append(trial_count)
    return ScenarioMetrics(
        rejection_rate=rejected_count / suite_count,
        mean_trials=fmean(trial_counts),
        trials_standard_error=stdev(trial_counts) / math.sqrt(suite_count),
        coverage=covered_count / suite_count,
    )


@click.command(help=__doc__)
@click.option(
    "--suites",
    "main_suite_count",
    type=click.IntRange(10),
    default=20_000,
    help="The number of suites per main scenario. The other scenarios use 20% of it.",
)
@click.option("--seed", default=2027)
def main(main_suite_count: int, seed: int) -> None:
    """Print the metrics of every scenario as a Markdown table."""
    print("| Scenario | Suites | Rejection rate | Trials | Interval coverage |\n|---|--:|--:|--:|--:|")
    for scenario in MAIN_SCENARIOS + SECONDARY_SCENARIOS:
        suite_count = main_suite_count if scenario in MAIN_SCENARIOS else main_suite_count // 5
        metrics = simulate_scenario(scenario, suite_count, seed)
        standard_error = math.sqrt(metrics.rejection_rate * (1 - metrics.rejection_rate) / suite_count)
        print(
            f"| {scenario.name} | {suite_count:,} | {metrics.rejection_rate:.2%} ± {standard_error * 100:.2f} "
            f"| {metrics.mean_trials:.1f} ± {metrics.trials_standard_error:.1f} | {metrics.coverage:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
