"""Working directories, user edits, setup commands and private files of suite tasks."""

import json
from pathlib import Path

import pytest

from agent_lab_sidecar.checks.files import CommandPasses, FileContains
from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.common.hashing import compute_hex_digest
from agent_lab_sidecar.records.files import RunFiles, UserEdit
from agent_lab_sidecar.records.run import Prompt
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.check_files import write_checks
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.suite.format import load_suite
from agent_lab_sidecar.suite.preparation import TaskPreparer
from agent_lab_sidecar.suite.start_state import compute_content_digest
from agent_lab_sidecar.workspace.copies import apply_user_edit, create_copy
from agent_lab_sidecar.workspace.scratch import open_scratch_directory
from tests.suite.helpers import TASK, commit_all, read_tree, run_git, store_project_run, write_files, write_suite
from tests.support.builders import build_call

MONOREPO = {"packages/app/main.js": "bug", "packages/lib/index.js": "lib", ".gitignore": "node_modules\n"}


@pytest.fixture
def prepare_task(tmp_path):
    """Return a function that prepares a suite's task in an empty store, and returns it with a copy of it."""
    store = Store(tmp_path / "other-store")

    def prepare(suite_path, name="t"):
        with open_scratch_directory(store) as scratch:
            task = TaskPreparer(store, load_suite(suite_path), scratch, []).prepare_tasks([name])[name]
            copy = create_copy(store, task.start_snapshot, store.replays_directory / task.start_snapshot / "workspace")
        for edit in task.user_edits:
            apply_user_edit(store, edit, Path(copy.path))
        return task, copy

    return prepare


def test_promoted_subdirectory_names_the_commit_and_the_working_directory(store, cli, tmp_path, prepare_task):
    project = write_files(tmp_path / "project", MONOREPO | {"package-lock.json": "{}", "node_modules/m/index.js": ""})
    commit, app = commit_all(project), project / "packages/app"
    files = RunFiles(SnapshotStore(store).create(app), subdirectory="packages/app")
    call = build_call("bash", {"command": f"cat {app}/main.js {project}/packages/lib/index.js"})
    run = store_project_run(store, app, call, files=files, prompt=f"Fix {app}/main.js, not {project}/packages/lib.")
    write_checks(store, run.task_key, None, (CommandPasses(f"{project}/test.sh"), FileContains(f"{app}/main.js", "x")))

    assert cli("promote", run.id, "--suite", project / "evals/suite.yml", "--name", "t").exit_code == 0

    task = load_suite(project / "evals/suite.yml").content.tasks["t"]
    assert (task.workspace.commit, task.workspace.overlay, task.working_directory) == (commit, None, "packages/app")
    assert task.prompt == "Fix $LAB_WORKSPACE/main.js, not $LAB_ROOT/packages/lib."
    assert task.checks == (CommandPasses("../../test.sh"), FileContains("main.js", "x"))
    assert task.setup == ("cd ../.. && npm ci",)
    assert "$LAB_ROOT/packages/lib/index.js" in (project / "evals" / task.recording).read_text()
    _, copy = prepare_task(project / "evals/suite.yml")
    assert Path(copy.working_directory, "../lib/index.js").read_text() == "lib"
    run_git(copy.path, "diff-index", "--quiet", "HEAD")


def test_setup_option_replaces_the_inferred_commands(store, cli, tmp_path):
    project = write_files(tmp_path / "project", {"uv.lock": "", ".venv/pyvenv.cfg": ""})
    arguments = ["promote", store_project_run(store, project).id, "--suite", tmp_path / "suite.yml", "--name"]
    assert "inferred from its lockfiles" in cli(*arguments, "inferred").stderr
    cli(*arguments, "given", "--setup", f"{project}/install.sh")
    assert "--setup" in cli(*arguments, "blank", "--setup", " ").stderr
    setups = [task.setup for task in load_suite(tmp_path / "suite.yml").content.tasks.values()]
    assert setups == [("uv sync --frozen --all-packages",), ("./install.sh",)]


def store_edited_run(store, project, edit_files):
    snapshots = SnapshotStore(store)
    before = snapshots.create(project)
    edit_files()
    after = snapshots.create(project)
    files = RunFiles(before, user_edits=(UserEdit(1, before, after, snapshots.list_changes(before, after)),))
    return store_project_run(store, project, files=files, prompts=(Prompt("One.", 1), Prompt("Two.", 2)))


def test_promoted_edit_is_applied_in_a_clone(store, cli, tmp_path, prepare_task):
    project = write_files(tmp_path / "project", MONOREPO)
    commit_all(project)

    def edit_files():
        (project / "packages/lib/index.js").unlink()
        write_files(project, {"packages/lib/tool.sh": "", ".gitignore": "dist\n", "packages/app/main.js": "edited"})
        (project / "packages/lib/tool.sh").chmod(0o755)

    run, expected = store_edited_run(store, project, edit_files), read_tree(project)
    cli("promote", run.id, "--suite", project / "evals/suite.yml", "--name", "t")
    commit_all(project)
    run_git(tmp_path, "clone", "-q", project, "clone")

    task, copy = prepare_task(tmp_path / "clone/evals/suite.yml")
    assert ([edit.prompt_index for edit in task.user_edits], read_tree(Path(copy.path))) == ([1], expected)


def test_promote_rejects_an_edit_with_a_secret(store, cli, tmp_path):
    project = write_files(tmp_path / "project", MONOREPO)
    run = store_edited_run(store, project, lambda: write_files(project, {"config.py": "ghp_" + "a1B2c3D4e5" * 4}))
    assert "a secret: config.py." in cli("promote", run.id, "--suite", tmp_path / "suite.yml").stderr


def test_edit_without_old_files_adds_to_the_start_state_and_changes_the_digest(tmp_path, prepare_task):
    task = TASK | {"prompt": ["One.", "Two."], "userEdits": [{"beforePrompt": 2, "new": "edit"}]}
    suite, digests = write_suite(tmp_path / "evals", tasks={"t": task}), set()
    for text in ("first", "second"):
        write_files(tmp_path / "evals/edit", {"check.sh": text})
        prepared, copy = prepare_task(suite)
        digests.add(prepared.digest)
        assert (Path(copy.path, "check.sh").read_text(), Path(copy.path, "calc.py").exists()) == (text, True)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        *(
            ({"workingDirectory": path}, "workingDirectory: .* not a directory")
            for path in ("no", "..", "/", "calc.py")
        ),
        ({"userEdits": [{"beforePrompt": 2, "new": "project"}]}, "beforePrompt: .* has 1 prompt"),
        ({"prompt": ["a", "b"], "userEdits": [{"beforePrompt": 2, "new": "no"}]}, r"\.new: .*not a directory"),
    ],
)
def test_invalid_task_is_rejected_with_its_key(tmp_path, prepare_task, fields, expected):
    with pytest.raises(InvalidInputError, match=expected):
        prepare_task(write_suite(tmp_path / "evals", tasks={"t": TASK | fields}))


def test_private_files_of_the_commit_are_removed_without_changing_status_or_digest(tmp_path, prepare_task):
    project = write_files(tmp_path / "project", {"evals/suite-tasks/other/recording.json": "solution"})
    task = {"prompt": "Go.", "workspace": {"git": "..", "commit": "HEAD"}}
    suite = write_suite(project / "evals", tasks={"t": task})
    start_digest = commit_all(project) + compute_content_digest(project)

    prepared, copy = prepare_task(suite)

    assert [path.name for path in Path(copy.path, "evals").iterdir()] == ["project"]
    assert run_git(copy.path, "status", "-s") + run_git(copy.path, "diff-index", "HEAD") == ""
    assert prepared.digest == compute_hex_digest(encode_json([["Go."], [], [], False, 20.0, start_digest]))[:16]


@pytest.mark.parametrize("history", ["committed", "deleted", "other-run"])
def test_commit_with_the_tasks_own_recording_is_rejected(store, tmp_path, prepare_task, history):
    project = write_files(tmp_path / "project", MONOREPO)
    recording, other = (store.get_run_path(store_project_run(store, project).id).read_text() for _ in range(2))
    commit = commit_all(write_files(project, {"recording.json": other if history == "other-run" else recording}))
    if history != "committed":
        (project / "recording.json").unlink()
        commit = commit_all(project)
    task = {"prompt": "Go.", "workspace": {"git": ".", "commit": commit}, "recording": "recording.json"}
    suite = write_suite(write_files(project, {"recording.json": recording}), tasks={"t": task})
    if history == "other-run":
        assert prepare_task(suite)[0].recording.id == json.loads(recording)["id"]
    else:
        with pytest.raises(InvalidInputError, match=r"tasks\.t\.recording: .* own recording, recording\.json"):
            prepare_task(suite)
