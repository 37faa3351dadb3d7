import itertools
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent_lab_sidecar.analysis.pass_rates import compute_pass_all_k, compute_pass_at_k, compute_wilson_interval
from agent_lab_sidecar.analysis.regression import compute_verdict
from agent_lab_sidecar.checks.base import EvidenceEntry
from agent_lab_sidecar.checks.files import CommandPasses
from agent_lab_sidecar.grading.grader import store_evidence
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import WorkingCopy
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.records.run import Fingerprint, Turn
from agent_lab_sidecar.runs.operations import list_runs
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.tasks.gate import evaluate_gate
from agent_lab_sidecar.tasks.matrix import build_matrix, get_cell_detail
from agent_lab_sidecar.tasks.operations import rename_task
from tests.analysis.test_regression import build_policy, build_scripted_agent, run_planned_trials
from tests.support.builders import build_call

DONE_CHECK = {"type": "final-contains", "text": "done"}
REPLAY = Replay("replay", "job", WorkingCopy("/copy"), "completed")


def wait_for_stable_signatures():
    """A file written within the last clock tick is never cached, which would hide a stale cache entry."""
    time.sleep(0.03)


@pytest.mark.parametrize(
    ("passed", "total", "interval"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilson_interval_matches_reference_values(passed, total, interval):
    assert compute_wilson_interval(passed, total) == pytest.approx(interval, abs=5e-5)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(1, 5))
def test_pass_rates_match_exhaustive_sampling(trials, k):
    passed, total = sum(trials), len(trials)
    low, high = compute_wilson_interval(passed, total)
    assert 0 <= low <= passed / total <= high <= 1
    samples = list(itertools.combinations(trials, k))
    for formula, rule in ((compute_pass_at_k, any), (compute_pass_all_k, all)):
        assert formula(passed, total, k) == (pytest.approx(sum(map(rule, samples)) / len(samples)) if samples else None)


def test_cell_counts_could_not_run_separately(cli, add_run, set_checks):
    first = add_run(build_call("bash"), build_call("bash"), final_text="done", tokens=100)
    add_run(final_text="done", tokens=200)
    add_run(build_call("bash"), tokens=600)
    add_run(turns=(Turn(1, "error", "RATE_LIMIT"),), tokens=99_999)
    set_checks(first.task_key, DONE_CHECK)
    (task,) = cli("matrix", "--json", "-k", 2).json["tasks"]
    assert (task["key"], task["unchecked"]) == (first.task_key, False)
    expected = {"total": 3, "passed": 2, "couldNotRun": 1, "meanToolCalls": 1, "meanTokens": 300}
    expected |= {"tokensPerSolved": 450, "passAtK": 1, "passAllK": pytest.approx(1 / 3)}
    assert {name: task["cells"][first.variant][name] for name in expected} == expected
    assert "2/3     21%-94%" in cli("matrix").stdout


def test_matrix_applies_search_filter_and_pagination(index, add_run, set_checks):
    flaky = add_run(prompt="Sort the 列表")
    add_run(prompt="Sort the 列表", reason="aborted")
    failing = add_run(prompt="Parse dates", variant="acme/big@high")
    add_run(prompt="Parse dates", final_text="done")
    broken = add_run(prompt="Broken")
    set_checks(failing.task_key, DONE_CHECK)
    set_checks(broken.task_key, {"type": "nope"})
    rename_task(index, failing.task_key, "Calendar")

    def list_task_keys(**options):
        return [row.key for row in build_matrix(index, **options).tasks]

    assert list_task_keys() == [broken.task_key, failing.task_key, flaky.task_key]
    assert (
        list_task_keys(search="列表 SORT")
        == list_task_keys(only="flaky")
        == list_task_keys(only="unchecked")
        == [flaky.task_key]
    )
    assert list_task_keys(search="calend") == list_task_keys(offset=1, limit=1) == [failing.task_key]
    assert list_task_keys(only="failing") == [failing.task_key, flaky.task_key]
    assert list_task_keys(only="could-not-run") == [broken.task_key]
    matrix = build_matrix(index, limit=1)
    assert (matrix.total, matrix.problems) == (3, [matrix.tasks[0].problem])
    assert [(total.key, total.task_count, total.passed, total.total) for total in matrix.variants] == [
        ("acme/big@high", 1, 0, 1),
        ("acme/small@high", 3, 2, 3),
    ]
    assert [total.key for total in build_matrix(index, only="flaky").variants] == ["acme/small@high"]


def test_replay_source_is_the_latest_import_or_else_the_latest_replay(index, add_run, store):
    imported = add_run()
    add_run(replay=REPLAY)
    replayed = add_run(replay=REPLAY)
    assert build_matrix(index).tasks[0].replay_from == imported.id
    store.remove_run(imported.id)
    assert build_matrix(index).tasks[0].replay_from == replayed.id


def test_continued_session_supersedes_its_earlier_run(index, add_run):
    earlier = add_run(build_call("read"), reason=None)
    continued = add_run(*earlier.trace, build_call("edit"), session=earlier.session)
    cell = build_matrix(index).tasks[0].cells[earlier.variant]
    assert (cell.passed, cell.total) == (1, 1)
    assert evaluate_gate(index, task_key=earlier.task_key, variant=earlier.variant).run_id == continued.id


def test_cell_detail_lists_runs_and_splits_by_fingerprint(index, add_run):
    passed_runs = [add_run(build_call("read"), build_call("edit")) for _ in range(3)]
    other_fingerprint = Fingerprint("acme", "small", "high", "standard", tools_hash="other")
    failed_runs = [add_run(build_call("read"), reason="aborted", fingerprint=other_fingerprint) for _ in range(3)]
    key, variant = passed_runs[0].task_key, passed_runs[0].variant
    cell = build_matrix(index, split=True).tasks[0].cells[variant]
    assert (cell.fingerprint_count, sorted(part.passed for part in cell.parts.values())) == (2, [0, 3])
    detail = get_cell_detail(index, key, f"{variant}#standard", limit=4)
    assert (detail.cell, detail.total) == (cell, 6)
    assert [graded.grade.status for graded in detail.runs] == ["failed"] * 3 + ["passed"]
    assert {(feature.name, feature.passing, feature.failing) for feature in detail.failure_features.features} == {
        ("edit", 3, 0)
    }
    part = get_cell_detail(index, key, variant, fingerprint=detail.runs[0].run.fingerprint)
    assert {graded.run.id for graded in part.runs} == {run.id for run in failed_runs}
    assert (list(part.fingerprints.values()), part.failure_features) == ([other_fingerprint], None)


@pytest.fixture
def get_status(index, store):
    """Returns a run's status, and asserts that the gate, a warm index and a new index agree on it."""

    def get_status(run):
        wait_for_stable_signatures()
        status = evaluate_gate(index, run_id=run.id).status
        for run_index in (index, RunIndex(store)):
            row = next(row for row in build_matrix(run_index).tasks if row.key == run.task_key)
            cell = row.cells[run.variant]
            assert (cell.passed, cell.could_not_run) == (status == "passed", status == "could-not-run")
        return status

    return get_status


def test_status_cache_is_invalidated_by_checks_and_run_files(get_status, add_run, set_checks, store):
    run = add_run(final_text="dune")
    assert get_status(run) == "passed"
    path = set_checks(run.task_key, DONE_CHECK)
    assert get_status(run) == "failed"
    store.get_run_path(run.id).write_text(store.get_run_path(run.id).read_text().replace("dune", "done"))
    assert get_status(run) == "passed"
    path.write_text(path.read_text().replace("done", "dine"))
    assert get_status(run) == "failed"
    path.unlink()
    assert get_status(run) == "passed"


def test_status_cache_is_invalidated_by_the_run_directory(get_status, add_run, set_checks, project):
    run = add_run(cwd=str(project))
    set_checks(run.task_key, {"type": "file-contains", "path": "calc.py", "text": "a + b"})
    assert get_status(run) == "failed"
    (project / "calc.py").write_text("a + b")
    assert get_status(run) == "passed"
    shutil.rmtree(project)
    assert get_status(run) == "could-not-run"


def test_status_cache_is_invalidated_by_snapshot_presence(get_status, add_fix_run, set_checks, store, tmp_path):
    run = add_fix_run()
    set_checks(run.task_key, {"type": "file-contains", "path": "calc.py", "text": "a + b"})
    assert get_status(run) == "passed"
    store.snapshots_directory.rename(tmp_path / "moved")
    assert get_status(run) == "could-not-run"
    (tmp_path / "moved").rename(store.snapshots_directory)
    assert get_status(run) == "passed"


def test_status_cache_is_invalidated_by_evidence_and_reference_runs(get_status, add_run, set_checks, store):
    run, reference = add_run(), add_run(prompt="Other.")
    similar = {"type": "min-similarity", "run": reference.id, "min": 90}
    set_checks(run.task_key, {"type": "command", "run": "make"}, similar)
    assert get_status(run) == "could-not-run"
    store_evidence(store, Masker(), run, CommandPasses("make").request, EvidenceEntry(0))
    assert get_status(run) == "passed"
    store.write_run(replace(reference, trace=(build_call("bash"),)))
    assert get_status(run) == "failed"


def test_new_index_grades_only_changed_runs(index, add_run, set_checks, store, monkeypatch):
    runs = [add_run(final_text="done") for _ in range(3)]
    set_checks(runs[0].task_key, DONE_CHECK)
    wait_for_stable_signatures()
    build_matrix(index)
    new_run = add_run()
    read_ids, read_run = set(), Store.read_run
    monkeypatch.setattr(Store, "read_run", lambda self, run_id: read_ids.add(run_id) or read_run(self, run_id))
    cell = build_matrix(RunIndex(store)).tasks[0].cells[new_run.variant]
    assert (cell.passed, cell.total, read_ids) == (3, 4, {new_run.id})


def test_search_matches_the_full_prompt(cli, add_run):
    expected = add_run(prompt="Read this. " * 100 + "Then find the 针 needle.")
    add_run(prompt="Read this. " * 100)
    for _ in range(2):
        assert [row["key"] for row in cli("matrix", "--search", "针 READ", "--json").json["tasks"]] == [
            expected.task_key
        ]
        runs = cli("list", "--search", "针 READ acme/small", "--json").json["runs"]
        assert [run["id"] for run in runs] == [expected.id]


def test_search_rereads_a_long_prompt_only_after_it_changes(index, add_run, store, monkeypatch):
    edited, other = (add_run(prompt="Read this. " * 100 + "needle") for _ in range(2))
    wait_for_stable_signatures()
    assert list_runs(index, search="needle").total == 2
    store.write_run(replace(edited, prompt="Read this. " * 100 + "thread"))
    wait_for_stable_signatures()
    index.get_listing()
    read_ids, read_run = [], Store.read_run
    monkeypatch.setattr(Store, "read_run", lambda self, run_id: read_ids.append(run_id) or read_run(self, run_id))
    for word, run in (("needle", other), ("thread", edited)):
        assert [summary.id for summary in list_runs(RunIndex(store), search=word).runs] == [run.id]
    assert read_ids == [edited.id]


def test_totals_weight_tasks_equally_like_the_suite_verdict(index, add_run):
    policy, trials = build_policy(task_count=4), []
    for trial in run_planned_trials(policy, build_scripted_agent(new_t0="F")):
        tokens, reason = (100, "completed") if trial.outcome == "passed" else (500, "max-tokens")
        add_run(prompt=trial.task, variant=trial.variant, tokens=tokens, reason=reason)
        trials.append(replace(trial, tokens=tokens))
    add_run(prompt="Never ran.", variant="new", turns=(Turn(1, "error", "RATE_LIMIT"),))
    (verdict,) = compute_verdict(policy, trials).candidates
    new, old = build_matrix(index).variants
    assert (new.passed, new.could_not_run) == (9, 1)
    assert new.total > 12
    assert (old.rate, new.rate) == (verdict.difference.baseline_rate, verdict.difference.rate) == (1, 0.75)
    assert (new.mean_tokens, new.tokens_per_solved) == (verdict.tokens.candidate, pytest.approx(200 / 0.75))
    assert (
        compute_wilson_interval(9, 12)[0]
        < new.interval[0]
        < new.rate
        < new.interval[1]
        < compute_wilson_interval(9, 12)[1]
    )


def test_totals_equal_pooled_metrics_for_equal_trial_counts(index, add_run):
    for prompt, reason in itertools.product("abc", ("completed", "completed", "max-tokens")):
        add_run(prompt=prompt, reason=reason)
    (total,) = build_matrix(index).variants
    assert (total.rate, *total.interval) == pytest.approx((6 / 9, *compute_wilson_interval(6, 9)))
