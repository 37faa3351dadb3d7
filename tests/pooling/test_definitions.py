"""Each trial of a suite keeps the definition of its task, in whatever order outputs are imported."""

import itertools
import json

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.checks.reply import FinalContains
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import WorkingCopy
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.runs.importer import import_paths
from agent_lab_sidecar.store.check_files import read_checks
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.suite.results import StoredResults, SuiteTrial, write_results
from agent_lab_sidecar.tasks.gate import evaluate_gate
from agent_lab_sidecar.tasks.matrix import build_matrix, get_cell_detail
from agent_lab_sidecar.tasks.operations import read_task_checks, save_checks
from tests.support.builders import build_run

KEY, VARIANT = "task-0123456789ab", "acme/small@high"


def write_output(directory, expected_text, *replies, digest=None, is_released=False):
    """Write the output of a suite whose task requires `expected_text`, with a trial for each of `replies`."""
    source, digest = Store(directory.with_suffix(".store")), digest or f"digest-{expected_text}"
    replay = Replay("suite", "job", WorkingCopy("/copy"), "completed")
    runs = [build_run(task_key=KEY, final_text=reply, replay=replay) for reply in replies]
    for run in runs:
        source.write_run(run)
    trials = tuple(SuiteTrial("task", "variant", repeat, "passed", run_id=run.id) for repeat, run in enumerate(runs))
    results = StoredResults(mode="live", repeats=1, tasks={"task": digest}, task_keys=(KEY,), trials=trials)
    checks = {KEY: ("task", [FinalContains(expected_text)])}
    write_results(source, Masker(), directory, results, checks, {} if is_released else {"task": digest})
    return runs


def import_outputs(store, *directories):
    result = import_paths(store, directories, Masker())
    assert result.problems == ()
    return result


def list_statuses(store, runs):
    index = RunIndex(store)
    statuses = [evaluate_gate(index, run_id=run.id).status for run in runs]
    grades = {graded.run.id: graded.grade.status for graded in get_cell_detail(index, KEY, VARIANT).runs}
    assert [grades[run.id] for run in runs] == statuses
    return statuses


@pytest.mark.parametrize("released_count", [0, 1, 2])
def test_result_does_not_depend_on_the_order_of_the_outputs(tmp_path, released_count):
    old, new = tmp_path / "old", tmp_path / "new"
    runs = write_output(old, "one", "one", "one", "two", is_released=released_count > 0)
    runs += write_output(new, "two", "two", "one", is_released=released_count > 1)
    matrices = []
    for number, batches in enumerate(([[old, new]], [[new, old]], [[old], [new]], [[new], [old], [new], [old]])):
        store = Store(tmp_path / f"store-{number}")
        assert [import_outputs(store, *batch).notes for batch in batches] == [()] * len(batches)
        assert list_statuses(store, runs) == ["passed", "passed", "failed", "passed", "failed"]
        assert read_checks(store, KEY).checks == (FinalContains("two"),)
        matrices.append(build_matrix(RunIndex(store)))
    assert all(a == b for a, b in itertools.pairwise(matrices))
    cell = matrices[0].tasks[0].cells[VARIANT]
    assert (cell.passed, cell.total, matrices[0].variants[0].total) == (1, 2, 2)
    assert [(part.differences, part.passed) for part in cell.parts.values()] == [((), 1), (("definition",), 2)]


def test_outputs_with_equal_checks_are_pooled_only_if_the_definition_is_equal(store, tmp_path):
    for name, digest in (("a", "old prompt"), ("b", "new prompt"), ("c", "new prompt")):
        write_output(tmp_path / name, "one", "one", digest=digest, is_released=name == "b")
    import_outputs(store, *(tmp_path / name for name in "cab"))
    assert build_matrix(RunIndex(store)).tasks[0].cells[VARIANT].total == 2


def test_edited_checks_apply_to_their_definition_and_are_not_replaced(store, tmp_path):
    runs = write_output(tmp_path / "old", "one", "one")
    import_outputs(store, tmp_path / "old")
    index = RunIndex(store)
    save_checks(index, KEY, [FinalContains("edited")], read_task_checks(index, KEY).revision)
    runs += write_output(tmp_path / "new", "two", "two")
    assert [note.code for note in import_outputs(store, tmp_path / "new").notes] == ["runs.checks-conflict"]
    assert list_statuses(store, runs) == ["failed", "passed"]


def test_trials_of_a_released_store_keep_their_checks(store, tmp_path):
    runs = write_output(store.root, "one", "one", is_released=True)
    runs += write_output(tmp_path / "new", "two", "two")
    import_outputs(store, tmp_path / "new")
    assert list_statuses(store, runs) == ["passed", "passed"]
    assert read_checks(store, KEY).checks == (FinalContains("two"),)


def test_invalid_checks_in_a_run_file_never_pass(cli, store, tmp_path):
    (run,) = write_output(tmp_path / "out", "one", "one")
    stored = Store(tmp_path / "out").read_run(run.id)
    store.write_run(replace(stored, definition=replace(stored.definition, checks=({"type": "unknown"},))))
    assert cli("check", "--run", run.id).exit_code == 2
    assert json.loads(cli("matrix", "--json").stdout)["tasks"][0]["cells"][VARIANT]["couldNotRun"] == 1


def test_trials_of_a_released_store_are_not_pooled_with_an_imported_definition_with_equal_checks(store, tmp_path):
    write_output(store.root, "one", "one", is_released=True)
    write_output(tmp_path / "new", "one", "one", digest="new prompt")
    import_outputs(store, tmp_path / "new")
    assert build_matrix(RunIndex(store)).tasks[0].cells[VARIANT].total == 1
