"""A task keeps its start state, and runs from other start states do not count in its rate."""

import os

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.capture.run_builder import CapturedRun
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import FileChange, RunFiles, UserEdit, WorkingCopy
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.records.run import Prompt
from agent_lab_sidecar.replay.planner import plan_replay
from agent_lab_sidecar.replay.request import ReplayRequest
from agent_lab_sidecar.runs.importer import store_run
from agent_lab_sidecar.runs.operations import move_run, remove_run
from agent_lab_sidecar.snapshots.content_digest import compute_content_digests
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.tasks.matrix import build_matrix, get_cell_detail
from tests.suite.helpers import store_project_run, write_files
from tests.support.builders import build_run

REPLAY = Replay("replay", "job", WorkingCopy("/copy"), "completed")


@pytest.fixture
def index(store):
    return RunIndex(store)


@pytest.fixture
def record_run(store, tmp_path):
    """Returns a function that stores a run whose start state has `text` in calc.py."""

    def record_run(text, **fields):
        project = write_files(tmp_path / "project", {"calc.py": text, ".gitignore": "*.pyc\n"})
        return store_project_run(store, project, **fields)

    return record_run


def get_counts(index, variant="acme/small@high"):
    matrix = build_matrix(index)
    cell, total = matrix.tasks[0].cells[variant], next(total for total in matrix.variants if total.key == variant)
    assert (total.passed, total.total) == (cell.passed, cell.total)
    return (cell.passed, cell.total), [(part.differences, part.passed, part.total) for part in cell.parts.values()]


def plan_start_snapshot(index, task_key):
    return plan_replay(index, Masker(), ReplayRequest(tasks=(task_key,)), ()).trials[0].start_snapshot


def test_digest_depends_only_on_the_files(store, tmp_path):
    def compute_digest(project):
        snapshot_id = SnapshotStore(store).create(project)
        return compute_content_digests(store, [snapshot_id, "absent"])[snapshot_id]

    files = {"src/calc.py": "a - b", ".gitignore": "*.pyc\n"}
    expected = compute_digest(write_files(tmp_path / "a", files))
    project = write_files(tmp_path / "b", files | {"src/__pycache__/calc.pyc": "x"})
    os.utime(project / "src/calc.py", (1, 1))
    assert compute_digest(project) == expected
    (project / "src/calc.py").chmod(0o755)
    digests = {expected, compute_digest(project), compute_digest(write_files(project, {"src/calc.py": "a + b"}))}
    assert len(digests) == 3


def test_task_keeps_its_start_state_until_it_is_changed(cli, index, record_run):
    record_run("broken", reason="max-tokens")
    repeated = record_run("broken")
    fixed = record_run("fixed")
    assert get_counts(index) == ((1, 2), [((), 1, 2), (("start-state",), 1, 1)])
    assert plan_start_snapshot(index, fixed.task_key) == repeated.files.start
    assert "other start state" in cli("matrix").stdout
    gate = cli("check", "--task", fixed.task_key, "--variant", fixed.variant)
    assert f"agent-lab set-start {fixed.id}" in gate.stdout

    assert cli("set-start", fixed.id, "--json").json == {"taskKey": fixed.task_key, "replayFrom": fixed.id}
    record_run("other")
    assert get_counts(index)[0] == (1, 1)
    assert plan_start_snapshot(index, fixed.task_key) == fixed.files.start


def test_variant_with_only_another_start_state_has_no_rate(index, record_run):
    record_run("broken")
    run = record_run("fixed", variant="acme/large@high")
    assert get_counts(index, run.variant) == ((0, 0), [(("start-state",), 1, 1)])
    (key,) = get_cell_detail(index, run.task_key, run.variant).cell.parts
    detail = get_cell_detail(index, run.task_key, run.variant, fingerprint=key)
    assert (detail.cell.rate, detail.runs[0].differences) == (1, ("start-state",))


def test_failure_from_another_start_state_does_not_make_a_task_flaky(index, record_run):
    record_run("broken")
    record_run("other", reason="max-tokens")
    assert build_matrix(index, only="flaky").total == 0


def test_start_state_survives_an_older_recording_and_the_removal_of_its_session(index, store, record_run, tmp_path):
    older = record_run("older")
    store.remove_run(older.id)
    baseline = record_run("broken")
    trial = build_run(replay=REPLAY, files=baseline.files)
    store.write_run(trial)
    assert store_run(store, CapturedRun(older, {})).task_key == baseline.task_key
    assert build_matrix(index).tasks[0].replay_from == baseline.id
    store.remove_run(baseline.id)
    assert build_matrix(index).tasks[0].replay_from == trial.id


def test_start_state_differs_after_a_setup_that_changes_files_or_in_a_chosen_directory(index, store, record_run):
    baseline = record_run("broken")
    for text in ("broken", "fixed by setup"):
        trial = record_run(text, replay=REPLAY)
        store.write_run(replace(trial, files=replace(trial.files, before_setup=baseline.files.start)))
    record_run("fixed", replay=replace(REPLAY, start_directory="/fixed"))
    store.write_run(build_run(files=RunFiles()))
    assert get_counts(index) == ((3, 3), [((), 3, 3), (("start-state",), 1, 1), (("start-state",), 1, 1)])


@pytest.fixture
def record_edited_run(store, record_run, tmp_path):
    """Returns a function that stores a run in which the user wrote `text` to calc.py before `prompt_index`."""

    def record_edited_run(text, prompt_index=1):
        run = record_run("broken")
        after = SnapshotStore(store).create(write_files(tmp_path / "project", {"calc.py": text}))
        edit = UserEdit(prompt_index, run.files.start, after, (FileChange("calc.py", "changed"),))
        store.write_run(run := replace(run, files=replace(run.files, user_edits=(edit,))))
        return run

    return record_edited_run


def test_user_edits_are_part_of_the_start_state(cli, index, record_run, record_edited_run):
    baseline = record_run("broken")
    record_edited_run("fixed")
    repeated = record_edited_run("fixed")
    record_edited_run("fixed", prompt_index=2)
    record_edited_run("other")
    assert (get_counts(index)[0], len(get_counts(index)[1])) == ((1, 1), 4)
    assert build_matrix(index).tasks[0].replay_from == baseline.id
    assert cli("set-start", repeated.id, "--json").json["replayFrom"] == repeated.id
    assert get_counts(index)[0] == (2, 2)


def test_trial_that_stopped_before_an_edit_is_pooled_with_its_baseline(index, store, record_edited_run):
    baseline = record_edited_run("fixed")
    replay = replace(REPLAY, baseline_id=baseline.id)
    store.write_run(complete := build_run(replay=replay, files=baseline.files))
    store.write_run(build_run(replay=replay, files=RunFiles(baseline.files.start)))
    assert get_counts(index)[0] == (3, 3)
    remove_run(index, baseline.id)
    assert (get_counts(index)[0], build_matrix(index).tasks[0].replay_from) == ((2, 2), complete.id)


@pytest.mark.parametrize("operation", ["remove", "move"])
def test_task_without_a_run_of_its_start_state_is_not_replayed(cli, index, record_run, operation):
    first, fixed = record_run("broken"), record_run("fixed")
    if operation == "remove":
        assert "set-start" in cli("rm", first.id).stdout
        assert get_counts(index)[0] == (0, 0)
    else:
        move_run(index, first.id, "task-0123456789ab")
    with pytest.raises(InvalidInputError, match="start state"):
        plan_start_snapshot(index, fixed.task_key)
    assert cli("set-start", fixed.id).exit_code == 0
    assert plan_start_snapshot(index, fixed.task_key) == fixed.files.start


def test_removal_keeps_the_start_state_of_a_later_run_and_resets_that_of_an_empty_task(index, record_run):
    first, fixed, repeated = record_run("broken"), record_run("fixed"), record_run("broken")
    assert remove_run(index, first.id).note is None
    assert plan_start_snapshot(index, first.task_key) == repeated.files.start
    for run in (repeated, fixed):
        remove_run(index, run.id)
    new_run = record_run("other")
    assert plan_start_snapshot(index, first.task_key) == new_run.files.start


def test_set_start_rejects_a_run_without_a_snapshot(cli, store):
    store.write_run(run := build_run(files=RunFiles("snap-absent")))
    result = cli("set-start", run.id)
    assert (result.exit_code, "no start snapshot" in result.stderr) == (2, True)
    assert not store.start_states_directory.exists()


def test_moving_an_older_run_to_a_task_does_not_change_its_start_state(index, record_run):
    older, baseline = record_run("older", prompt="Reworded."), record_run("broken")
    move_run(index, older.id, baseline.task_key)
    assert build_matrix(index).tasks[0].replay_from == baseline.id


def test_continuing_the_first_session_does_not_change_its_former_tasks_start_state(index, store, record_run):
    first, _ = record_run("broken"), record_run("fixed")
    prompts = (*first.prompts, Prompt("Now document it.", 2))
    continued = replace(first, id="run-continued", task_key="task-continued", prompts=prompts)
    store_run(store, CapturedRun(continued, {}))
    assert first.id not in [run.id for run in index.get_listing().by_task[first.task_key]]
    with pytest.raises(InvalidInputError, match="start state"):
        plan_start_snapshot(index, first.task_key)
