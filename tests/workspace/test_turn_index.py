import time

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.records.faults import SHARED_DIRECTORY
from agent_lab_sidecar.records.files import FileChange, RunFiles
from agent_lab_sidecar.records.run import Session, Turn
from agent_lab_sidecar.snapshots.database import open_database
from agent_lab_sidecar.snapshots.turn_index import find_run_files, record_turn_snapshot
from tests.support import builders
from tests.support.directories import write_files

SESSION_ID = "../../会话\ud83d\0"
V05_SHARED_DIRECTORY_TEXT = (
    "Another session worked in the same folder meanwhile, so the files do not show what this one did."
)


@pytest.fixture
def recorded_run(project, store, snapshots):
    """A run of two turns, and the ids of the snapshots before and after each."""
    created_at, snapshot_ids = time.time_ns() // 1_000_000, []
    for turn in (1, 2):
        for moment in ("before", "after"):
            snapshot_ids.append(snapshots.create(project))
            record_turn_snapshot(store, SESSION_ID, turn, moment, snapshot_ids[-1])
            write_files(project, {f"turn-{turn}": ""})
    session = Session(SESSION_ID, cwd=str(project), created_at=created_at, updated_at=time.time_ns() // 1_000_000)
    return builders.build_run(session=session, turns=(Turn(1, "completed"), Turn(2, "completed"))), snapshot_ids


def test_run_files_span_the_first_to_the_last_turn(store, recorded_run):
    run, snapshot_ids = recorded_run
    added = (FileChange("turn-1", "added"), FileChange("turn-2", "added"))
    assert find_run_files(store, run) == RunFiles(snapshot_ids[0], snapshot_ids[3], added)
    assert find_run_files(store, replace(run, turns=run.turns[:1])) == RunFiles(
        snapshot_ids[0], snapshot_ids[1], added[:1]
    )
    assert find_run_files(store, replace(run, turns=run.turns[1:])) == RunFiles(
        snapshot_ids[2], snapshot_ids[3], added[1:]
    )


def test_open_or_unrecorded_last_turn_has_no_end_snapshot(store, recorded_run):
    run, snapshot_ids = recorded_run
    for last_turn, problem in [
        (Turn(2, None), "The last turn has not ended."),
        (Turn(3, "completed"), "No snapshot was taken after the last turn."),
    ]:
        assert find_run_files(store, replace(run, turns=(run.turns[0], last_turn))) == RunFiles(
            snapshot_ids[0], problem=problem
        )


def test_snapshot_of_a_later_turn_is_not_used_as_the_start(store, recorded_run):
    run, snapshot_ids = recorded_run
    record_turn_snapshot(store, SESSION_ID, 1, "before", None, Message.from_text("Too late."))
    assert find_run_files(store, run) == RunFiles(end=snapshot_ids[3], problem="Too late.")


def test_other_log_with_the_same_session_id_has_no_snapshots(store, recorded_run):
    run, _ = recorded_run
    created_at = run.session.created_at
    for session_fields in (
        {"cwd": "/other"},
        {"cwd": "/a\0\ud83d"},
        {"cwd": None},
        {"created_at": created_at + 10**6, "updated_at": 10**30},
        {"created_at": 1, "updated_at": 2},
    ):
        assert find_run_files(store, replace(run, session=replace(run.session, **session_fields))) == RunFiles()


def test_unrecorded_session_has_no_snapshots_and_creates_no_store(store):
    assert find_run_files(store, builders.build_run()) == RunFiles()
    assert not store.root.exists()


def store_problem_as_text(store, text):
    with open_database(store) as database:
        database.connection.execute("UPDATE turns SET problem = ? WHERE problem IS NOT NULL", (text,))


def test_stored_problem_keeps_its_code_and_parameters(store, recorded_run):
    run, _ = recorded_run
    expected = Message("snapshots.too-many-files", path="项目\udcff", max_files=20_000, settings_path="settings.toml")
    record_turn_snapshot(store, SESSION_ID, 1, "before", None, expected)

    problem = find_run_files(store, run).problem

    assert (problem, problem.code, problem.render("zh")) == (expected, expected.code, expected.render("zh"))


@pytest.mark.parametrize("text", ["Too late.", '"quoted"', '{"text": "a", "code": "b", "parameters": {}}'])
def test_problem_stored_by_an_earlier_release_is_read_as_text(store, recorded_run, text):
    run, _ = recorded_run
    record_turn_snapshot(store, SESSION_ID, 1, "before", None, Message.from_text("placeholder"))
    store_problem_as_text(store, text)

    problem = find_run_files(store, run).problem

    assert (problem, problem.code) == (text, "text")


@pytest.mark.parametrize("stored_form", ["code", "code with other text", "0.5 text"])
def test_shared_directory_in_any_turn_discards_the_end_snapshot(store, recorded_run, stored_form):
    run, snapshot_ids = recorded_run
    problem = SHARED_DIRECTORY.cause
    if stored_form == "code with other text":
        problem = Message.restore("The text of another release.", problem.code, {})
    record_turn_snapshot(store, SESSION_ID, 2, "before", snapshot_ids[2], problem)
    if stored_form == "0.5 text":
        store_problem_as_text(store, V05_SHARED_DIRECTORY_TEXT)

    files = find_run_files(store, run)

    assert files == RunFiles(snapshot_ids[0], problem=SHARED_DIRECTORY.cause)
    assert files.problem.code == "records.shared-directory"
    assert find_run_files(store, replace(run, turns=run.turns[:1])).end == snapshot_ids[1]


@pytest.mark.parametrize(
    ("index", "expected"),
    [(0, "The snapshot from before turn 1 has expired."), (3, "The snapshot from after turn 2 has expired.")],
)
def test_removed_snapshot_is_reported_as_expired(store, recorded_run, index, expected):
    run, snapshot_ids = recorded_run
    with open_database(store) as database:
        database.connection.execute("DELETE FROM snapshots WHERE id = ?", (snapshot_ids[index],))

    assert find_run_files(store, run).problem == expected
