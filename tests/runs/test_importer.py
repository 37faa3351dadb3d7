"""Import of logs, trajectories and run files, and the `import` command."""

import json

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.continuation import is_continuation
from agent_lab_sidecar.records.files import RunFiles, WorkingCopy
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.runs.importer import import_bytes, import_paths, store_run
from agent_lab_sidecar.store.check_files import get_evidence_directory, read_evidence
from agent_lab_sidecar.store.store import Store
from tests.support.logs import LogBuilder


@pytest.fixture
def sessions_directory(home):
    return home / "sessions"


def import_runs(store, *paths):
    imported = import_paths(store, paths, Masker())
    assert not imported.problems
    return [store.read_run(summary.id) for summary in imported.runs]


def test_import_selects_newest_log_version_in_directory(store, sessions_directory):
    LogBuilder(version=0).write_file(sessions_directory, "session.jsonl")
    LogBuilder(version=3).add_final_reply("Newest.").write_file(sessions_directory, "session.v3.jsonl.zstd")
    assert [run.final_text for run in import_runs(store, sessions_directory)] == ["Newest."]


def test_import_reports_invalid_files_and_stores_valid_ones(cli, sessions_directory, store):
    LogBuilder("good").add_final_reply().write_file(sessions_directory)
    future = LogBuilder("future", version=99).write_file(sessions_directory)
    (sessions_directory / "pi.jsonl").write_text('{"type":"session","version":3,"id":"x","timestamp":"2026"}\n')
    (sessions_directory / "empty.jsonl").touch()
    (sessions_directory / "package.json").write_text('{"name": "not ours"}')
    result = cli("import", sessions_directory, "nothing-here", "--json")
    assert (result.exit_code, len(result.json["runs"]), len(result.json["problems"])) == (2, 1, 4)
    assert f"{future}: The log has format version 99" in result.stderr
    for cause in [
        "pi.jsonl: The file is not a DSH session log",
        "empty.jsonl: The log is empty",
        "nothing-here: No such file",
    ]:
        assert cause in result.stderr
    assert len(list(store.runs_directory.iterdir())) == 1


def test_import_fails_without_importable_files(cli, tmp_path):
    (tmp_path / "package.json").write_text("{}")
    assert "contains no session log" in cli("import", tmp_path).stderr
    assert cli("import", tmp_path).exit_code == cli("import", tmp_path / "package.json").exit_code == 2


def test_import_deduplicates_equal_logs_but_not_different_logs_with_same_id(store, sessions_directory, tmp_path):
    LogBuilder().add_final_reply("One.").write_file(sessions_directory)
    copy = LogBuilder().add_final_reply("One.").write_file(tmp_path / "copy", "renamed.txt")
    other = LogBuilder().add_final_reply("Two.").write_file(tmp_path / "other")
    assert import_runs(store, "session-1") == import_runs(store, copy) == import_runs(store, sessions_directory, copy)
    assert sorted(run.final_text for run in import_runs(store, sessions_directory, other)) == ["One.", "Two."]
    assert len(list(store.runs_directory.iterdir())) == 2


def test_import_merges_subagents_into_parent_but_not_forks(store, sessions_directory):
    parent = LogBuilder().add_call("subagent", {}, child="k").add_final_reply()
    child = (
        parent.create_child("k")
        .add_call("read", {})
        .add_final_reply()
        .write_file(sessions_directory, project="--other-project--")
    )
    LogBuilder("experiment", parentSession=parent.id).add_final_reply().write_file(sessions_directory)
    path = parent.write_file(sessions_directory)
    progress = []
    imported = import_paths(store, [sessions_directory], Masker(), lambda *counts: progress.append(counts))
    assert {run.session_id: run.stats.tool_calls for run in imported.runs} == {"session-1": 2, "experiment": 0}
    assert progress == [(1, 3), (2, 3), (3, 3)]
    assert import_runs(store, path) == import_runs(store, "session-1") == [store.read_run(imported.runs[1].id)]
    assert [(run.session.id, run.prompt) for run in import_runs(store, child)] == [("k", "Count.")]


def test_duplicate_parents_each_merge_their_adjacent_child(store, tmp_path):
    for name in ("one", "two"):
        parent = LogBuilder().add_call("subagent", {}, child="k").add_final_reply(name)
        parent.write_file(tmp_path / name)
        parent.create_child("k").add_final_reply(name).write_file(tmp_path / name)
    assert [run.subagents[0].final_text for run in import_runs(store, tmp_path)] == ["one", "two"]


@pytest.mark.parametrize("damaged_index", [0, 1], ids=["parent", "child"])
def test_damaged_parent_or_child_log_stores_neither(store, sessions_directory, damaged_index):
    parent = LogBuilder().add_call("subagent", {}, child="k").add_final_reply()
    logs = [parent, parent.create_child("k").add_final_reply()]
    del logs[damaged_index].rows[3]
    for log in logs:
        log.write_file(sessions_directory)
    imported = import_paths(store, [sessions_directory], Masker())
    assert (imported.runs, ["Line 4" in problem.cause for problem in imported.problems]) == ((), [True])
    assert imported.problems[0].file not in imported.problems[0].cause


def test_child_id_is_not_used_as_path(store, sessions_directory, tmp_path):
    parent = LogBuilder().add_call("subagent", {}, child="../../../../outside/--a-proj--/k").add_final_reply()
    parent.create_child("k").add_final_reply().write_file(tmp_path / "outside")
    assert import_runs(store, parent.write_file(sessions_directory))[0].subagents[0].missing


def test_store_run_adds_only_missing_snapshots_to_stored_run(store):
    captured = LogBuilder().add_final_reply().build_captured_run()
    moved = replace(captured.run, task_key="task-moved", files=RunFiles(start="a"))
    store.write_run(moved)
    assert store_run(store, captured) == moved
    assert store.read_text(moved.fingerprint.system_prompt_hash) == "Be useful."
    assert store_run(store, captured._replace(run=replace(captured.run, files=RunFiles("x", "y")))) == moved
    store_run(store, captured._replace(run=replace(captured.run, files=RunFiles("a", "b"))))
    assert store.read_run(moved.id) == replace(moved, files=RunFiles("a", "b"))


def test_session_in_working_copy_gets_separate_variant(store, sessions_directory):
    copy = str(store.replays_directory / "job" / "workspace")
    log = LogBuilder(cwd=copy).add_final_reply()
    assert [run.variant for run in import_runs(store, log.write_file(sessions_directory))] == [
        "acme/small@high+lab-copy"
    ]
    captured = log.build_captured_run()
    trial = replace(captured.run, replay=Replay("replay", "job", WorkingCopy(copy), "completed"))
    assert store_run(store, captured._replace(run=trial)) == trial
    assert import_runs(store, sessions_directory) == [trial]
    (continued,) = import_runs(store, log.add_prompt("More.").add_final_reply().write_file(sessions_directory))
    assert continued.variant.endswith("+lab-copy")
    assert not is_continuation(continued, trial)


def test_import_of_another_store_does_not_replace_checks(store, tmp_path):
    source_store = Store(tmp_path / "out")
    runs = [
        store_run(source_store, LogBuilder(prompt=prompt).add_final_reply().build_captured_run()) for prompt in "AB"
    ]
    source_checks, local_checks = json.dumps([{"type": "no-tool"}]), json.dumps([{"type": "max-failures", "max": 0}])
    for target_store, run, text in [
        (source_store, runs[0], source_checks),
        (source_store, runs[1], source_checks),
        (store, runs[0], local_checks),
    ]:
        target_store.checks_directory.mkdir(parents=True, exist_ok=True)
        (target_store.checks_directory / f"{run.task_key}.json").write_text(text)
    LogBuilder("in-a-copy").write_file(source_store.replays_directory)
    (source_store.runs_directory / "run-merged.json").write_text("<<<<<<< HEAD\n{}")
    imported = import_paths(store, [source_store.root], Masker())
    assert [store.read_run(run.id) for run in runs] == runs
    assert (len(imported.runs), [problem.file for problem in imported.problems]) == (
        2,
        [str(source_store.get_run_path("run-merged"))],
    )
    assert store.read_text(runs[0].fingerprint.system_prompt_hash) == "Be useful."
    assert [(store.checks_directory / f"{run.task_key}.json").read_text() for run in runs] == [
        local_checks,
        source_checks,
    ]
    assert imported.notes[0].code == "runs.checks-conflict"


def test_import_bytes_detects_file_type_by_content(store):
    log = LogBuilder().add_final_reply()
    for data in (log.encode_jsonl(), b"".join(log.encode_zstd_frames()), encode_json(log.build_run())):
        assert [run.id for run in import_bytes(store, "download", data, Masker()).runs] == [log.build_run().id]
    with pytest.raises(InvalidInputError, match=r"notes\.txt: The file is not a DSH session log"):
        import_bytes(store, "notes.txt", b"Hello.", Masker())
    with pytest.raises(InvalidInputError, match="not a valid run id"):
        import_bytes(store, "run.json", encode_json(replace(log.build_run(), id="../escape")), Masker())


def test_command_results_are_imported_masked_with_their_run(store, tmp_path):
    source_store = Store(tmp_path / "out")
    run = store_run(source_store, LogBuilder().add_final_reply().build_captured_run())
    get_evidence_directory(source_store, run.id).mkdir(parents=True)
    (get_evidence_directory(source_store, run.id) / "key.json").write_text(
        json.dumps({"exitCode": 3, "output": "sk-" + "a1" * 16})
    )
    assert import_runs(store, source_store.root) == [run]
    result = read_evidence(get_evidence_directory(store, run.id) / "key.json")
    assert (result.exit_code, result.output[:8]) == (3, "[secret:")


def test_only_nearest_parent_with_duplicate_id_merges_child(cli, tmp_path):
    first = LogBuilder(prompt="First.").add_call("subagent", {}, child="k").add_final_reply()
    first.write_file(tmp_path / "logs" / "a")
    first.create_child("k").add_call("read", {}).add_final_reply().write_file(tmp_path / "logs" / "a")
    LogBuilder(prompt="Second.").add_call("subagent", {}, child="k").add_final_reply().write_file(
        tmp_path / "logs" / "b"
    )
    runs = cli("import", tmp_path / "logs", "--json").json["runs"]
    assert {run["prompt"]: run["stats"]["toolCalls"] for run in runs} == {"First.": 2, "Second.": 1}


def test_import_rejects_run_file_that_conflicts_with_stored_run(cli, store, tmp_path):
    (run,) = cli("import", LogBuilder().add_final_reply("Fixed.").write_file(tmp_path), "--json").json["runs"]
    copy = tmp_path / "copy.json"
    copy.write_bytes(store.get_run_path(run["id"]).read_bytes())
    assert cli("import", copy).exit_code == 0
    copy.write_bytes(copy.read_bytes().replace(b"Fixed.", b"Broken."))
    result = cli("import", copy)
    assert (result.exit_code, "a different run" in result.stderr) == (2, True)
    assert store.read_run(run["id"]).final_text == "Fixed."


def test_import_problem_omits_file_name_and_keeps_message_code(store, tmp_path):
    path = tmp_path / "notes.jsonl"
    path.write_text("Hello.\n")
    with pytest.raises(InvalidInputError) as error:
        import_bytes(store, str(path), path.read_bytes(), Masker())

    (problem,) = import_paths(store, [path], Masker()).problems

    assert f"{problem.file}: {problem.cause}" == str(error.value)
    assert str(path) not in problem.cause
    assert problem.cause.render("zh") != problem.cause
