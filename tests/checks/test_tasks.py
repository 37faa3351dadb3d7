import json
import shutil
import subprocess
import sys

import pytest

from agent_lab_sidecar.checks.base import EvidenceEntry
from agent_lab_sidecar.checks.files import CommandPasses
from agent_lab_sidecar.checks.limits import MaxFailures
from agent_lab_sidecar.checks.tools import NoTool
from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.common.errors import ConflictError, InvalidInputError, NotFoundError, StoreError
from agent_lab_sidecar.grading.grader import list_pending_requests, store_evidence
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.runs.operations import list_runs, move_run
from agent_lab_sidecar.tasks.operations import (
    grade_idle_agent,
    preview_checks,
    read_task_checks,
    rename_task,
    save_checks,
)
from agent_lab_sidecar.tasks.suggestions import suggest_checks
from tests.support.builders import build_call

TASK_KEY = "task-0123456789ab"
APPEND_CHECKS_SCRIPT = """
import sys
from agent_lab_sidecar.checks.limits import MaxFailures
from agent_lab_sidecar.common.errors import ConflictError
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.tasks.operations import read_task_checks, save_checks

index, task_key, limits = RunIndex(Store()), sys.argv[1], list(map(int, sys.argv[2:]))
while limits:
    current = read_task_checks(index, task_key)
    try:
        save_checks(index, task_key, [*current.checks, MaxFailures(limits[-1])], current.revision)
        limits.pop()
    except ConflictError:
        pass
"""


def test_save_rejects_a_stale_revision_and_rename_keeps_the_revision(index):
    first = read_task_checks(index, TASK_KEY)
    rename_task(index, TASK_KEY, "  修复  add ")
    saved = save_checks(index, TASK_KEY, [NoTool()], first.revision)
    with pytest.raises(ConflictError):
        save_checks(index, TASK_KEY, [], first.revision)
    assert read_task_checks(index, TASK_KEY) == saved
    assert (saved.name, saved.checks) == ("修复 add", (NoTool(),))
    assert rename_task(index, TASK_KEY, "").name is None
    assert read_task_checks(index, TASK_KEY).checks == (NoTool(),)


def test_concurrent_saves_lose_no_check(index):
    commands = [
        [sys.executable, "-c", APPEND_CHECKS_SCRIPT, TASK_KEY, *map(str, range(start, 45, 3))] for start in range(3)
    ]
    assert [process.wait() for process in list(map(subprocess.Popen, commands))] == [0, 0, 0]
    assert sorted(check.max for check in read_task_checks(index, TASK_KEY).checks) == list(range(45))


def test_invalid_checks_file_is_replaced_only_with_its_revision(index, set_checks):
    empty_revision = read_task_checks(index, TASK_KEY).revision
    path = set_checks(TASK_KEY, {"type": "nope"})
    with pytest.raises(ConflictError):
        save_checks(index, TASK_KEY, [], empty_revision)
    with pytest.raises(InvalidInputError):
        rename_task(index, TASK_KEY, "x")
    invalid = read_task_checks(index, TASK_KEY)
    assert "nope" in invalid.problem.message
    assert "nope" in path.read_text()
    assert save_checks(index, TASK_KEY, [NoTool()], invalid.revision) == read_task_checks(index, TASK_KEY)


@pytest.mark.parametrize("content", ['{"format": 2, "checks": []}', '{"format": 2, "checks": [{"type": "new"}]}'])
def test_newer_checks_file_is_never_replaced(index, set_checks, content):
    set_checks(TASK_KEY).write_text(content)
    with pytest.raises(StoreError, match="newer"):
        read_task_checks(index, TASK_KEY)


def test_save_rejects_checks_that_cannot_be_decoded(index):
    with pytest.raises(InvalidInputError):
        save_checks(index, TASK_KEY, [MaxFailures(-1)], read_task_checks(index, TASK_KEY).revision)


@pytest.mark.parametrize(
    ("check", "idle"),
    [
        ({"type": "file-contains", "path": "calc.py", "text": "a + b"}, "failed"),
        ({"type": "file-contains", "path": "calc.py", "text": "def add"}, "passed"),
        ({"type": "changed-files", "allow": ["calc.py"]}, "passed"),
        ({"type": "max-tool-calls", "max": 5}, "passed"),
        ({"type": "tool-called", "name": "edit"}, "failed"),
        ({"type": "file-exists", "path": "dist/out.js"}, "could-not-run"),
        ({"type": "command", "run": "make"}, "could-not-run"),
    ],
)
def test_preview_grades_an_idle_agent(index, add_fix_run, parse_checks, set_checks, project, check, idle):
    (project / "dist").mkdir()
    (project / "dist" / "out.js").touch()
    run = add_fix_run(build_call("edit"))
    store_evidence(index.store, Masker(), run, CommandPasses("make").request, EvidenceEntry(0))
    preview = preview_checks(index, run.id, parse_checks(check))
    assert (preview.grade.status, preview.idle.status) == ("passed", idle)
    assert read_task_checks(index, run.task_key).checks == ()
    set_checks(run.task_key, check)
    assert grade_idle_agent(index, run.task_key) == preview.idle


def test_suggestions_pass_the_run_and_fail_an_idle_agent(index, add_fix_run):
    run = add_fix_run(
        build_call("edit"), build_call("bash", {"command": "sh check.sh"}), build_call("bash", {"command": "ls"})
    )
    checks = [suggestion.check for suggestion in suggest_checks(index, run.id).suggestions]
    assert json.loads(encode_json(checks)) == [
        {"type": "command", "run": "sh check.sh", "protect": ["check.sh"]},
        {"type": "changed-files", "allow": ["calc.py"]},
        {"type": "file-contains", "path": "calc.py", "text": "return a + b"},
        {"type": "max-tool-calls", "max": 8},
        {"type": "max-failures", "max": 2},
        {"type": "max-total-tokens", "max": 2000, "includeCache": True},
    ]
    assert preview_checks(index, run.id, checks).idle.status == "failed"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ('cd "{cwd}" && python3 -m pytest -q 2>&1 | tail -5', "python3 -m pytest -q"),
        ("cd web && CI=1 npm run test:unit; echo done", "cd web && CI=1 npm run test:unit"),
        ("uv run pytest -k 'a or b' || true", "uv run pytest -k 'a or b'"),
        ("go test ./...\necho ok", "go test ./..."),
        ("cat pytest.ini", None),
        ("pip install pytest", None),
        ("pytest --token [secret:0123456789ab]", None),
    ],
)
def test_suggested_command_preserves_the_test_exit_code(index, add_fix_run, project, command, expected):
    run = add_fix_run(build_call("bash", {"command": command.format(cwd=project)}))
    assert getattr(suggest_checks(index, run.id).suggestions[0].check, "run", None) == expected


def test_list_show_and_rm_operate_on_stored_runs(cli, add_run, index, store):
    old = add_run(build_call("bash", {"command": "ls"}), prompt="整理 Files\x1b[2J", final_text="Sorted.")
    new = add_run(variant="acme/big@high")
    assert [run["id"] for run in cli("list", "--json").json["runs"]] == [new.id, old.id]
    assert [run.id for run in list_runs(index, search="files 整理").runs] == [old.id]
    assert [run.id for run in list_runs(index, variant="acme/big@high#standard").runs] == [new.id]
    page = list_runs(index, offset=1, limit=5)
    assert ([run.id for run in page.runs], page.total) == ([old.id], 2)
    output = cli("show", old.id).stdout
    assert 'bash {"command":"ls"}' in output
    assert "\x1b" not in output + cli("list").stdout
    assert cli("show", old.id, "--json").json["finalText"] == "Sorted."
    store_evidence(store, Masker(), old, CommandPasses("make").request, EvidenceEntry(0))
    store.get_run_path(old.id).write_text("corrupt")
    assert [cli("rm", old.id).exit_code for _ in range(2)] == [0, 2]
    assert not list((store.checks_directory / "results").iterdir())


def test_move_run_changes_only_the_task_key(index, add_run, store):
    run, other = add_run(build_call("bash", {"n": 10**30})), add_run(prompt="Other.")
    before = store.get_run_path(run.id).read_text()
    assert move_run(index, run.id, other.task_key).task_key == other.task_key
    assert store.get_run_path(run.id).read_text() == before.replace(run.task_key, other.task_key)
    assert list_runs(index, task_key=other.task_key).total == 2
    with pytest.raises(NotFoundError):
        move_run(index, run.id, "../elsewhere")


def test_move_run_preserves_the_v04_format(index, store, shared_data):
    path = store.get_run_path("run-mb1k0a00-a1b2")
    store.runs_directory.mkdir(parents=True)
    shutil.copyfile(shared_data / "js-plugin-store" / "runs" / path.name, path)
    before = json.loads(path.read_text())
    move_run(index, path.stem, TASK_KEY)
    assert json.loads(path.read_text()) == before | {"taskKey": TASK_KEY}
    assert index.list_summaries()[0].task_key == TASK_KEY


@pytest.mark.parametrize("approval", ["import", "save"])
def test_commands_from_an_imported_directory_need_approval(cli, index, store, add_fix_run, tmp_path, approval):
    run = add_fix_run()
    file = tmp_path / "imported" / "checks" / f"{run.task_key}.json"
    file.parent.mkdir(parents=True)
    file.write_text('[{"type": "command", "run": "sh imported.sh"}]')
    cli("import", tmp_path / "imported")
    saved = read_task_checks(index, run.task_key)
    assert not list_pending_requests(store, run, saved.checks)
    result = cli("check", "--run", run.id)
    assert (result.exit_code, "by name" in result.stdout) == (2, True)
    if approval == "import":
        cli("import", file)
    else:
        save_checks(index, run.task_key, saved.checks, saved.revision)
    assert list_pending_requests(store, run, saved.checks) == [saved.checks[0].request]
