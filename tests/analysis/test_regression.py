import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_lab_sidecar.analysis.gate_types import GatePolicy, GateTrial, GateVerdict, TrialCounts
from agent_lab_sidecar.analysis.rate_difference import describe_difference
from agent_lab_sidecar.analysis.regression import compute_verdict, estimate_trials, plan_next_trials
from agent_lab_sidecar.common.codec import decode_json, encode_json
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.reports.suite_text import list_candidate_sentences

OUTCOMES_BY_LETTER = {"P": "passed", "F": "failed", "H": "passed", "x": "could-not-run", "X": "could-not-run"}


def build_policy(task_count=2, repeats=3, baseline="old", candidates=("new",), **fields):
    names = tuple(f"t{number}" for number in range(task_count))
    return GatePolicy(tasks=names, candidates=candidates, repeats=repeats, baseline=baseline, **fields)


def build_scripted_agent(**scripts):
    """`new="F"` or `new_t0="FP"` gives the outcomes by repeat; the last one repeats. H and X violate a hard check."""

    def run_trial(task, variant, repeat):
        script = scripts.get(f"{variant}_{task}", scripts.get(variant, "P"))
        letter = script[min(repeat, len(script) - 1)]
        return GateTrial(
            task, variant, repeat, OUTCOMES_BY_LETTER[letter], letter in "HX", tokens=100, duration_ms=1000
        )

    return run_trial


def run_planned_trials(policy, run_trial, results=()):
    results = list(results)
    while slots := plan_next_trials(policy, results):
        results += [run_trial(slot.task, slot.variant, slot.repeat) for slot in slots]
    return results


def compute_scripted_verdict(policy, **scripts):
    return compute_verdict(policy, run_planned_trials(policy, build_scripted_agent(**scripts)))


def list_findings(verdict):
    return [task.finding for task in verdict.tasks]


def build_stored_trials(policy, tasks=None, **scripts):
    run_trial = build_scripted_agent(**scripts)
    return [run_trial(task, "old", repeat) for task in tasks or policy.tasks for repeat in range(policy.stored_repeats)]


def test_first_round_interleaves_variants():
    slots = plan_next_trials(build_policy(repeats=2), [])
    assert [(slot.repeat, slot.task, slot.variant) for slot in slots] == [
        (repeat, task, variant) for repeat in (0, 1) for task in ("t0", "t1") for variant in ("old", "new")
    ]


def test_unchanged_suite_passes_without_additional_trials():
    policy = build_policy(task_count=30)
    results = run_planned_trials(policy, build_scripted_agent())
    verdict = compute_verdict(policy, results)
    assert len(results) == 180
    assert verdict.verdict == "passed"
    assert verdict.candidates[0].reasons == (
        "No regression was found.",
        "The pass rate changed from 100% to 100%: +0 points, with a 95% confidence interval of -4 to +4.",
    )
    assert decode_json(encode_json(verdict), GateVerdict, "verdict") == verdict


@pytest.mark.parametrize("repeats", [1, 3, 10])
@pytest.mark.parametrize("tasks", [1, 2, 30])
def test_total_failure_of_every_task_is_confirmed(tasks, repeats):
    verdict = compute_scripted_verdict(build_policy(tasks, repeats), new="F")
    assert verdict.verdict == "regressed"
    assert list_findings(verdict) == ["regressed"] * tasks
    assert verdict.candidates[0].difference.estimate == -1
    assert not any("Insufficient evidence" in caveat for caveat in verdict.candidates[0].caveats)


def test_only_the_failing_task_among_1000_gets_confirmation_trials():
    policy = build_policy(task_count=1000)
    results = run_planned_trials(policy, build_scripted_agent(new_t7="F"))
    verdict = compute_verdict(policy, results)
    assert verdict.candidates[0].reasons == ('Additional repeats confirmed a regression in "t7".',)
    assert {trial.task for trial in results if trial.repeat > 6} == {"t7"}


def test_passing_confirmation_trials_clear_suspected_regression():
    verdict = compute_scripted_verdict(build_policy(), new_t0="FFFP")
    assert (verdict.verdict, list_findings(verdict)) == ("passed", ["flaky", "passing"])


def test_single_pass_does_not_end_confirmation():
    assert list_findings(compute_scripted_verdict(build_policy(), new_t0="FFFPF")) == ["regressed", "passing"]


def test_small_drop_in_every_task_is_suite_regression():
    verdict = compute_scripted_verdict(build_policy(task_count=30), new="PFP")
    assert verdict.verdict == "regressed"
    assert verdict.candidates[0].suite_regressed
    assert verdict.candidates[0].difference.high < 0
    assert describe_difference(verdict.candidates[0].difference) in verdict.candidates[0].reasons
    assert set(list_findings(verdict)) == {"flaky"}


@pytest.mark.parametrize(("later_outcome", "expected"), [("F", "regressed"), ("P", "passed")])
def test_inconclusive_interim_analysis_adds_one_repeat_of_every_task(later_outcome, expected):
    policy = build_policy(task_count=30)
    results = run_planned_trials(
        policy, build_scripted_agent(**{f"new_t{number}": f"PPF{later_outcome}P" for number in range(5)})
    )
    assert sum(trial.repeat == 3 for trial in results) == 60
    assert compute_verdict(policy, results).verdict == expected


def test_tasks_get_independent_findings():
    verdict = compute_scripted_verdict(build_policy(task_count=4), old_t0="F", old_t1="F", new_t1="F", new_t2="PFP")
    assert (verdict.verdict, list_findings(verdict)) == ("passed", ["improved", "failing", "flaky", "passing"])


def test_candidates_get_separate_verdicts_and_share_baseline_trials():
    policy = build_policy(candidates=("good", "bad", "worse"))
    results = run_planned_trials(policy, build_scripted_agent(bad_t0="F", worse_t0="F"))
    verdict = compute_verdict(policy, results)
    assert [candidate.verdict for candidate in verdict.candidates] == ["passed", "regressed", "regressed"]
    assert verdict.verdict == "regressed"
    trial_counts = {name: sum(trial.variant == name for trial in results) for name in ("old", "good", "bad")}
    assert trial_counts["good"] == 6 < trial_counts["old"] == trial_counts["bad"]


def test_hard_violation_in_confirmation_trial_fails_gate():
    verdict = compute_scripted_verdict(build_policy(), new_t1="FFFHP")
    assert verdict.verdict == "failed"
    assert verdict.candidates[0].reasons[0] == 'A hard check was violated in "t1".'


def test_baseline_hard_violation_is_only_a_caveat():
    verdict = compute_scripted_verdict(build_policy(), old_t0="PHP")
    assert verdict.verdict == "passed"
    assert verdict.tasks[0].baseline == TrialCounts(passed=2, failed=1, not_run=0, hard_violations=1)
    assert any("baseline violated a hard check" in caveat for caveat in verdict.candidates[0].caveats)


@pytest.mark.parametrize(
    "scripts", [{"new_t0": "PxP"}, {"old_t0": "PxP"}, {"new": "x"}, {"new": "X"}, {"new_t0": "FFFx"}, {"old": "x"}]
)
def test_fault_in_required_trial_gives_could_not_run(scripts):
    policy = build_policy()
    results = run_planned_trials(policy, build_scripted_agent(**scripts))
    assert compute_verdict(policy, results).verdict == "could-not-run"
    assert len(results) <= 16


def test_confirmed_regression_takes_precedence_over_could_not_run():
    verdict = compute_scripted_verdict(build_policy(), new_t0="F", new_t1="xP")
    assert (verdict.verdict, list_findings(verdict)) == ("regressed", ["regressed", "could-not-run"])


@pytest.mark.parametrize("trial_budget", [0, 11, 12, 15])
def test_exhausted_budget_gives_could_not_run(trial_budget):
    policy = build_policy()
    assert (
        compute_verdict(policy, run_planned_trials(policy, build_scripted_agent(new_t0="F"))[:trial_budget]).verdict
        == "could-not-run"
    )


def test_retry_replaces_only_trial_that_could_not_run():
    policy = build_policy(task_count=1, repeats=1, baseline=None)
    not_run, failed, passed = (GateTrial("t0", "new", 0, outcome) for outcome in ("could-not-run", "failed", "passed"))
    assert compute_verdict(policy, [not_run, passed]).verdict == "passed"
    assert compute_verdict(policy, [failed, passed]).verdict == "failed"
    assert compute_verdict(policy, [failed, not_run]).verdict == "failed"


@pytest.mark.parametrize(
    ("min_pass_rate", "script", "expected"),
    [
        (None, "P", "passed"),
        (None, "FP", "failed"),
        (None, "FxP", "failed"),
        (0.9, "FP", "passed"),
        (0.9, "FFP", "failed"),
        (0.9, "FxP", "could-not-run"),
        (0, "HP", "failed"),
    ],
)
def test_min_pass_rate_determines_verdict_without_baseline(min_pass_rate, script, expected):
    assert (
        compute_scripted_verdict(
            build_policy(repeats=5, baseline=None, min_pass_rate=min_pass_rate), new_t0=script
        ).verdict
        == expected
    )


def test_explicit_min_pass_rate_applies_with_baseline():
    verdict = compute_scripted_verdict(build_policy(min_pass_rate=0.6), old_t0="F", new_t0="F")
    assert verdict.candidates[0].reasons == ("3 of 6 trials failed, and at least 60% must pass.",)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({}, "No regression"),
        ({"max_token_increase": 0.1}, "No regression"),
        ({"max_token_increase": 0.05}, "Tokens per trial changed by +10.0%, and the limit is +5.0%."),
        ({"max_time_increase": 0.5}, "Time per trial changed by +100.0%, and the limit is +50.0%."),
    ],
)
def test_cost_limits_fail_only_larger_increases(limits, reason):
    policy = build_policy(**limits)
    results = [
        msgspec.structs.replace(trial, tokens=110, duration_ms=2000) if trial.variant == "new" else trial
        for trial in run_planned_trials(policy, build_scripted_agent())
    ]
    candidate = compute_verdict(policy, results).candidates[0]
    assert (candidate.tokens.change, candidate.duration_ms.change) == (0.1, 1)
    assert candidate.reasons[0].startswith(reason)
    assert (candidate.verdict == "passed") == (reason == "No regression")


def test_cost_limits_fail_any_increase_from_zero():
    policy = build_policy(max_token_increase=0.1, max_time_increase=0.5)
    results = [
        msgspec.structs.replace(trial, tokens=0, duration_ms=0) if trial.variant == "old" else trial
        for trial in run_planned_trials(policy, build_scripted_agent())
    ]
    assert compute_verdict(policy, results).candidates[0].reasons == (
        "Tokens per trial increased from 0, and the limit is +10.0%.",
        "Time per trial increased from 0, and the limit is +50.0%.",
    )


def test_reason_with_truncated_task_list_is_translated():
    reason = compute_scripted_verdict(build_policy(task_count=7), new="H").candidates[0].reasons[0]
    assert reason == 'A hard check was violated in "t0", "t1", "t2", "t3", "t4" and 2 more.'
    assert '"t0"、"t1"' in reason.render("zh")
    assert "more" not in reason.render("zh")


@pytest.mark.parametrize(
    ("policy", "scripts", "underpowered"),
    [
        (build_policy(task_count=1, repeats=1), {}, True),
        (build_policy(task_count=1), {}, True),
        (build_policy(task_count=30), {"old": "F", "new": "F"}, True),
        (build_policy(repeats=1, baseline=None), {}, True),
        (build_policy(task_count=30), {}, False),
    ],
)
def test_underpowered_suite_reports_insufficient_evidence(policy, scripts, underpowered):
    caveats = compute_scripted_verdict(policy, **scripts).candidates[0].caveats
    assert any(caveat.startswith("Insufficient evidence") for caveat in caveats) == underpowered


def test_stored_baseline_confirms_total_failure_without_being_rerun():
    policy = build_policy(task_count=30, stored_repeats=3)
    results = run_planned_trials(policy, build_scripted_agent(new_t0="F"), build_stored_trials(policy))
    assert sum(trial.variant == "old" for trial in results) == 90
    assert list_findings(compute_verdict(policy, results))[0] == "regressed"


def test_confirmation_is_skipped_if_significance_is_unreachable():
    policy = build_policy(stored_repeats=1)
    results = run_planned_trials(policy, build_scripted_agent(new_t0="F"), build_stored_trials(policy))
    verdict = compute_verdict(policy, results)
    assert len(results) == 2 + 6
    assert list_findings(verdict) == ["suspect", "passing"]
    assert any('much lower in "t0"' in caveat for caveat in verdict.candidates[0].caveats)


@pytest.mark.parametrize(("script", "expected"), [("P", "passed"), ("FP", "failed")])
def test_task_missing_from_stored_baseline_must_pass(script, expected):
    policy = build_policy(stored_repeats=3)
    results = run_planned_trials(
        policy, build_scripted_agent(new_t1=script), build_stored_trials(policy, tasks=["t0", "removed"])
    )
    assert compute_verdict(policy, results).verdict == expected


@pytest.mark.parametrize(("script", "expected"), [("xP", "passed"), ("x", "could-not-run")])
def test_stored_task_requires_one_completed_trial(script, expected):
    policy = build_policy(stored_repeats=3)
    assert (
        compute_verdict(
            policy, run_planned_trials(policy, build_scripted_agent(), build_stored_trials(policy, old_t0=script))
        ).verdict
        == expected
    )


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"task_count": 0}, "no tasks"),
        ({"candidates": ()}, "no candidate variants"),
        ({"candidates": ("old",)}, "Duplicate variant name 'old'"),
        ({"repeats": 0}, "repeats: 0"),
        ({"min_pass_rate": 90}, "minPassRate: 90"),
        ({"max_time_increase": float("nan")}, "maxTimeIncrease: nan"),
        ({"baseline": None, "max_token_increase": 0.1}, "require a baseline"),
    ],
)
def test_gate_policy_rejects_invalid_values(overrides, expected_text):
    with pytest.raises(InvalidInputError, match=expected_text):
        build_policy(**overrides)


@pytest.mark.parametrize("repeat", [-1, 10**12])
def test_verdict_rejects_out_of_range_repeat_index(repeat):
    with pytest.raises(InvalidInputError, match=f"repeat index {repeat}"):
        compute_verdict(build_policy(), [GateTrial("t0", "old", repeat, "passed")])


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 2), st.sampled_from([None, 1, 3]), st.integers())
def test_procedure_is_bounded_and_resumes_to_same_verdict(tasks, repeats, candidates, stored_repeats, seed):
    policy = build_policy(tasks, repeats, candidates=("a", "b")[:candidates], stored_repeats=stored_repeats)

    def run_trial(task, variant, repeat):
        rate = random.Random(f"{seed} {task} {variant}").choice([0, 0.3, 0.7, 1, 1])
        sample = random.Random(f"{seed} {task} {variant} {repeat}").random()
        outcome = "could-not-run" if sample > 0.99 else "passed" if sample < rate else "failed"
        return GateTrial(task, variant, repeat, outcome)

    stored_trials = [run_trial(task, "old", repeat) for task in policy.tasks for repeat in range(stored_repeats or 0)]
    uninterrupted, round_count = list(stored_trials), 0
    while slots := plan_next_trials(policy, uninterrupted):
        uninterrupted += [run_trial(slot.task, slot.variant, slot.repeat) for slot in slots]
        round_count += 1
    resumed, rng = list(stored_trials), random.Random(seed)
    while slots := plan_next_trials(policy, resumed):
        finished = rng.sample(slots, rng.randint(1, len(slots)))
        assert compute_verdict(policy, resumed).verdict != "passed"
        resumed += [run_trial(slot.task, slot.variant, slot.repeat) for slot in finished]

    assert round_count <= 18
    assert len(resumed) == len(uninterrupted) == len(set(uninterrupted))
    assert set(resumed) == set(uninterrupted)
    assert compute_verdict(policy, resumed) == compute_verdict(policy, uninterrupted)


def test_estimate_bounds_equal_actual_trial_counts():
    policy = build_policy(task_count=1)
    estimate = estimate_trials(policy)
    # A constant drop of 0.5 remains a suspected regression and never becomes significant.
    assert (
        len(run_planned_trials(policy, build_scripted_agent(old="PPF" + "PPPF" * 8, new="FFF" + "FFFP" * 8)))
        == estimate.maximum
    )
    assert len(run_planned_trials(policy, build_scripted_agent())) == estimate.minimum


def test_estimate_is_exact_without_baseline():
    estimate = estimate_trials(build_policy(baseline=None, candidates=("a", "b")))
    assert (estimate.minimum, estimate.expected, estimate.maximum) == (12, 12, 12)


@pytest.mark.parametrize("script", ["P", "H"])
def test_report_states_rate_difference_once_for_any_task_name(script):
    policy = GatePolicy(tasks=("merge-intervals",), candidates=("new",), repeats=3, baseline="old")
    sentences = list_candidate_sentences(compute_scripted_verdict(policy, new=script).candidates[0])
    assert " ".join(sentences).count("95% confidence interval") == 1
