import hashlib
import json
import os
import shutil
import time

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.checks.base import EvidenceEntry
from agent_lab_sidecar.grading.grader import grade_run, list_pending_requests, store_evidence
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import FileChange, RunFiles, WorkingCopy
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.tasks.operations import preview_checks
from tests.support.builders import build_run

TOKEN = "ghp_" + "a1B2" * 9


@pytest.fixture(params=["snapshot", "directory"])
def create_finished_run(request, add_fix_run, project):
    """Creates a run with an end snapshot, or one that has only its directory."""
    return add_fix_run if request.param == "snapshot" else lambda: build_run(cwd=str(project))


def test_file_checks_agree_on_snapshots_and_directories(evaluate_check, create_finished_run, project):
    (project / "src").mkdir()
    (project / "src" / "说明.txt").write_bytes("\ufeff一\r\n二\r\n".encode() + b"\xff")
    (project / "link").symlink_to("src")
    (project / "dangling").symlink_to("nothing")
    run = create_finished_run()
    assert evaluate_check(run, "file-contains", path="./link\\说明.txt", text="一\n二").ok
    assert evaluate_check(run, "file-exists", path="src/").ok
    assert evaluate_check(run, "file-not-exists", path="calc.py/below").ok
    assert "does not exist" in evaluate_check(run, "file-exists", path="dangling").detail
    assert "is a directory" in evaluate_check(run, "file-contains", path="src", text="x").detail
    assert "is a file" in evaluate_check(run, "file-not-exists", path="calc.py").detail
    assert (
        'its content is "def add(a, b): return a'
        in evaluate_check(run, "file-contains", path="calc.py", text="*").detail
    )


@pytest.mark.parametrize("path", ["../Proj/f", "../proj2/f", "a/../../f", "..\\f", "{}/f", "C:\\f", "out", "up/f"])
@pytest.mark.parametrize("check_type", ["file-contains", "file-exists", "file-not-exists"])
def test_path_outside_the_workspace_fails(evaluate_check, create_finished_run, project, path, check_type):
    for sibling in (".", "Proj", "proj2"):
        (project.parent / sibling).mkdir(exist_ok=True)
        (project.parent / sibling / "f").write_text("expected")
    (project / "out").symlink_to(project.parent / "proj2" / "f")
    (project / "up").symlink_to("..")
    fields = {"text": "expected"} if check_type == "file-contains" else {}
    result = evaluate_check(create_finished_run(), check_type, path=path.format(project.parent), **fields)
    assert result.status == "failed"
    assert "outside the workspace" in result.detail


def test_snapshot_result_ignores_later_directory_changes(evaluate_check, add_fix_run, project):
    run = add_fix_run()
    shutil.rmtree(project)
    result = evaluate_check(run, "file-contains", path="calc.py", text="a + b")
    assert result.detail == 'calc.py contains "a + b". Checked in the end snapshot.'


def test_ignored_path_is_read_from_the_directory(evaluate_check, add_fix_run, project):
    (project / "dist").mkdir()
    (project / "dist" / "out.js").write_text("built")
    run = add_fix_run()
    result = evaluate_check(run, "file-contains", path="dist/out.js", text="built")
    assert result.ok
    assert "The end snapshot does not cover the path." in result.detail
    shutil.rmtree(project)
    assert evaluate_check(run, "file-not-exists", path="dist/out.js").status == "could-not-run"


def test_directory_replaces_a_missing_snapshot_only_for_unmodified_paths(store, parse_checks, project):
    run = build_run(cwd=str(project), files=RunFiles(end="snap-elsewhere"))
    recent_run = replace(run, session=replace(run.session, updated_at=time.time_ns() // 1_000_000 + 1))
    two_checks = parse_checks(
        {"type": "file-exists", "path": "calc.py"}, {"type": "file-not-exists", "path": "no/such"}
    )
    assert grade_run(store, recent_run, two_checks).status == "passed"
    assert {result.status for result in grade_run(store, run, two_checks).results[1:]} == {"could-not-run"}
    checks = parse_checks({"type": "file-exists", "path": "calc.py"})
    assert grade_run(store, run, checks).status == "could-not-run"
    assert grade_run(store, run, checks, project).status == "passed"


@pytest.mark.parametrize("cwd", [None, "/no/such/directory", ".", "C:\\proj"])
def test_file_not_exists_is_inconclusive_without_a_workspace(evaluate_check, cwd):
    assert evaluate_check(build_run(cwd=cwd), "file-not-exists", path="x").status == "could-not-run"


def test_replay_is_checked_in_its_working_copy(evaluate_check, project, tmp_path):
    run = build_run(cwd=str(project), replay=Replay("replay", "job", WorkingCopy(str(tmp_path)), "completed"))
    assert evaluate_check(run, "file-exists", path="calc.py").status == "failed"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no FIFOs")
def test_fifo_is_not_opened(evaluate_check, create_finished_run, project):
    os.mkfifo(project / "pipe")
    assert "not a regular file" in evaluate_check(create_finished_run(), "file-contains", path="pipe", text="x").detail


def test_failure_detail_contains_no_secret(evaluate_check, create_finished_run, project):
    (project / "config.py").write_text("#" * 180 + f" {TOKEN}")
    (project / ".env").write_text("DB=hunter2")
    (project / "alias").symlink_to(".env")
    run = create_finished_run()
    assert "ghp_" not in evaluate_check(run, "file-contains", path="config.py", text="?").detail
    for path in (".env", "alias"):
        result = evaluate_check(run, "file-contains", path=path, text="?")
        assert result.status == "failed"
        assert "hunter2" not in result.detail


@pytest.mark.parametrize(
    ("cached", "expected_ending"),
    [
        (EvidenceEntry(0), "exited with 0."),
        (EvidenceEntry(3, output="1 failed\n"), "it exited with 3. Its output ends:\n1 failed"),
        (EvidenceEntry(None, True), "it timed out after 300 s."),
        (EvidenceEntry(0, True), "it timed out after 300 s."),
    ],
)
def test_command_check_reads_its_cached_result(store, parse_checks, cached, expected_ending):
    run, checks = build_run(), parse_checks({"type": "command", "run": "sh check.sh"})
    store_evidence(store, Masker(), run, checks[0].request, cached)
    result = grade_run(store, run, checks).results[1]
    assert result.detail.endswith(expected_ending)
    assert result.ok == (cached == EvidenceEntry(0))


def test_cached_result_is_keyed_by_command_and_run(store, parse_checks, add_fix_run):
    run, base_check = add_fix_run(), {"type": "command", "run": "make"}
    store_evidence(store, Masker(), run, parse_checks(base_check)[0].request, EvidenceEntry(0))
    other_checks = [base_check | {"protect": ["t"]}, base_check | {"timeout": 1}, base_check | {"run": "make all"}]
    checks = parse_checks(base_check | {"hard": True, "timeout": 300}, *other_checks, *other_checks)
    assert list_pending_requests(store, run, checks) == [check.request for check in parse_checks(*other_checks)]
    assert list_pending_requests(store, add_fix_run(), parse_checks(base_check))
    assert not list_pending_requests(store, add_fix_run(log_truncated=True), checks)


def test_cached_output_is_masked_and_truncated_and_a_corrupt_entry_is_pending(store, parse_checks, add_fix_run):
    run, checks = add_fix_run(), parse_checks({"type": "command", "run": "make"})
    store_evidence(
        store, Masker(), run, checks[0].request, EvidenceEntry(0, output="x" * 99_999 + f" {TOKEN} " + "y" * 15_980)
    )
    (path,) = (store.checks_directory / "results" / run.id).iterdir()
    assert path.stat().st_size < 17_000
    assert "a1B2" not in path.read_text()
    path.write_text("{}")
    assert grade_run(store, run, checks).status == "could-not-run"
    assert list_pending_requests(store, run, checks) == [checks[0].request]


@pytest.mark.parametrize(("exit_code", "status"), [(0, "passed"), (1, "failed")])
def test_stored_outcome_without_a_code_applies_to_the_run_but_not_to_an_idle_agent(
    store, index, parse_checks, add_run, exit_code, status
):
    run, checks = add_run(), parse_checks({"type": "file-exists", "path": "a", "hard": True})
    assert grade_run(store, run, checks).status == "could-not-run"
    key = hashlib.sha256(b'{"type":"file-exists","path":"a"}').hexdigest()[:16]
    (directory := store.checks_directory / "results" / run.id).mkdir(parents=True)
    (directory / f"{key}.json").write_text(json.dumps({"exitCode": exit_code, "output": "As found."}))
    preview = preview_checks(index, run.id, checks)
    assert (preview.grade.status, preview.grade.results[1].detail) == (status, "As found.")
    assert preview.idle.status == "could-not-run"


@pytest.mark.parametrize(
    ("allow", "expected"),
    [(["**"], False), (["*", "../../**"], False), (["*", "../lib"], True), (["../*/*.js"], False)],
)
def test_change_outside_the_working_directory_must_be_allowed_explicitly(evaluate_check, allow, expected):
    run = build_run(files=RunFiles(changes=(FileChange("../lib/a.js", "changed"), FileChange("b.js", "added"))))
    assert evaluate_check(run, "changed-files", allow=allow).ok is expected
