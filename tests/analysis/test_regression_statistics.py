import itertools
import math
from collections import defaultdict
from random import Random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hypergeom

from agent_lab_sidecar.analysis.gate_types import GatePolicy
from agent_lab_sidecar.analysis.regression import estimate_trials
from agent_lab_sidecar.analysis.significance import ContingencyTable, StratifiedPermutationTest, compute_log_e_value
from benchmarks.gate_power import MAIN_SCENARIOS, Scenario, build_uniform_effect, simulate_scenario, simulate_suite


@st.composite
def contingency_tables(draw, max_trials=12):
    baseline_total, candidate_total = draw(st.integers(1, max_trials)), draw(st.integers(1, max_trials))
    return ContingencyTable(
        draw(st.integers(0, baseline_total)), baseline_total, draw(st.integers(0, candidate_total)), candidate_total
    )


@given(contingency_tables())
def test_single_look_at_one_task_equals_fishers_exact_test(table):
    null_distribution = hypergeom(
        table.baseline_total + table.candidate_total,
        table.baseline_passed + table.candidate_passed,
        table.candidate_total,
    )
    p_value = null_distribution.cdf(table.candidate_passed)
    assert StratifiedPermutationTest().analyze_look([table], p_value + 1e-9)
    assert not StratifiedPermutationTest().analyze_look([table], p_value - 1e-9)
    count_variance = null_distribution.expect(lambda passed: passed**2) - null_distribution.expect() ** 2
    expected_variance = count_variance * (1 / table.candidate_total + 1 / table.baseline_total) ** 2
    assert table.variance == pytest.approx(expected_variance, abs=1e-9)


def test_type_i_error_of_all_looks_is_close_to_and_at_most_alpha():
    """Enumerate every assignment of fixed pass totals to the arms, for three looks at two tasks."""
    pass_totals = (4, 3, 2, 4, 3, 4)
    strata = [
        [(ContingencyTable(total - k, 4, k, 4), hypergeom.pmf(k, 8, total, 4)) for k in range(total + 1)]
        for total in pass_totals
    ]
    type_i_error = 0
    for assignment in itertools.product(*strata):
        test, tables = StratifiedPermutationTest(), [table for table, _ in assignment]
        looks = enumerate((0.06, 0.08, 0.1))
        if any(test.analyze_look(tables[2 * index : 2 * index + 2], alpha) for index, alpha in looks):
            type_i_error += math.prod(probability for _, probability in assignment)
    assert 0.07 < type_i_error <= 0.1


@pytest.mark.parametrize(("baseline_rate", "candidate_rate"), [(0.1, 0.1), (0.5, 0.5), (0.9, 0.9), (0.45, 0.55)])
def test_e_value_controls_type_i_error_with_a_look_after_every_trial(baseline_rate, candidate_rate):
    alpha, type_i_error, probabilities = 0.05, 0, {(0, 0): 1.0}
    for total in range(1, 36):
        next_probabilities = defaultdict(float)
        for (passes, probability), baseline_pass, candidate_pass in itertools.product(
            probabilities.items(), (0, 1), (0, 1)
        ):
            next_probabilities[passes[0] + baseline_pass, passes[1] + candidate_pass] += (
                probability
                * (1 - baseline_rate, baseline_rate)[baseline_pass]
                * (1 - candidate_rate, candidate_rate)[candidate_pass]
            )
        probabilities = {
            passes: probability
            for passes, probability in next_probabilities.items()
            if compute_log_e_value(ContingencyTable(passes[0], total, passes[1], total)) < -math.log(alpha)
        }
        type_i_error = 1 - sum(probabilities.values())
    assert 0 < type_i_error <= alpha


def test_simulated_gate_meets_documented_error_rates_and_trial_counts():
    no_change, task_failure, uniform_drop = (simulate_scenario(scenario, 400, seed=5) for scenario in MAIN_SCENARIOS)
    assert no_change.rejection_rate <= 0.02
    assert task_failure.rejection_rate >= 0.99
    assert uniform_drop.rejection_rate >= 0.88
    assert max(no_change.mean_trials, task_failure.mean_trials) <= 215
    assert uniform_drop.mean_trials <= 215 + 2 * uniform_drop.trials_standard_error
    assert min(no_change.coverage, task_failure.coverage, uniform_drop.coverage) >= 0.93
    policy = GatePolicy(tasks=tuple(map(str, range(30))), candidates=("new",), repeats=3, baseline="old")
    assert estimate_trials(policy).expected == pytest.approx(no_change.mean_trials, rel=0.03)


@pytest.mark.parametrize("parameters", [{}, {"task_count": 8}, {"stored_baseline": True}])
def test_power_at_detectable_drop_is_about_80_percent(parameters):
    rng = Random(5)
    drop = fmean(simulate_suite(Scenario("", **parameters), rng)[0].candidates[0].detectable_drop for _ in range(30))
    scenario = Scenario("drop", build_uniform_effect(drop / 0.8), **parameters)
    assert 0.75 <= simulate_scenario(scenario, 1000, seed=5).rejection_rate <= 0.95
