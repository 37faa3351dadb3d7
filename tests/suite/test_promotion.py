import io
import json
import zipfile
from pathlib import Path

import pytest

from agent_lab_sidecar.checks.files import CommandPasses, FileContains
from agent_lab_sidecar.checks.limits import MinSimilarity
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.store.check_files import write_checks
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.suite.format import load_suite
from agent_lab_sidecar.suite.preparation import TaskPreparer
from agent_lab_sidecar.suite.promotion import build_suite_archive
from agent_lab_sidecar.workspace.copies import create_copy
from agent_lab_sidecar.workspace.scratch import open_scratch_directory
from tests.suite.helpers import TASK, commit_all, read_tree, run_git, store_project_run, write_files, write_suite
from tests.support.builders import build_call
from tests.support.dsh_environment import BROKEN_PROJECT

TOKEN = "ghp_" + "a1B2c3D4e5" * 4


@pytest.fixture
def create_start_copy(tmp_path):
    """Return a function that creates the workspace of a suite task's trial, using an empty store."""

    def create(suite_path, task):
        store = Store(tmp_path / f"store-{len(list(tmp_path.iterdir()))}")
        with open_scratch_directory(store) as scratch:
            prepared = TaskPreparer(store, load_suite(suite_path), scratch, []).prepare_tasks([task])[task]
            create_copy(store, prepared.start_snapshot, store.replays_directory / "copy" / "workspace")
        return store.replays_directory / "copy" / "workspace"

    return create


def create_edge_case_project(directory):
    """Create a commit, then every type of change that committed files alone cannot represent."""
    committed = {
        "deleted.txt": "",
        "deleted/deep/file": "",
        "tool.sh": "",
        "to-directory": "",
        "to-file/x": "",
        "tracked.log": "1",
    }
    commit_all(write_files(directory, BROKEN_PROJECT | committed))
    (directory / "deleted.txt").unlink()
    run_git(directory, "rm", "-rq", "deleted", "to-file", "to-directory")
    uncommitted = {".gitignore": "*.log\n", "lib/.gitattributes": "* text eol=crlf\n", "lib/mixed.txt": b"a\r\nb\n"}
    uncommitted |= {
        "tracked.log": "2",
        "to-directory/x": "",
        "to-file": "",
        "新 文件.bin": b"\xff\0",
        ".agent-lab.json": "mine",
    }
    commit_all(write_files(write_files(directory, uncommitted) / "vendor", {"nested.txt": "x"}))
    (directory / "tool.sh").chmod(0o755)
    (directory / "calc.py").chmod(0o444)
    (directory / "empty/inner").mkdir(parents=True)
    (directory / "link").symlink_to("lib/mixed.txt")
    return directory


@pytest.mark.parametrize("in_repository", [True, False], ids=["overlay", "directory"])
def test_start_state_round_trips_through_commit_and_clone(store, cli, tmp_path, create_start_copy, in_repository):
    project = create_edge_case_project(tmp_path / "project")
    run, expected_tree = store_project_run(store, project), read_tree(project)
    commit = run_git(project, "rev-parse", "HEAD")
    write_files(project, {"answer.txt": "The agent's work."})
    repository = project if in_repository else tmp_path / "suites"
    write_files(
        repository, {"evals/.gitignore": "lib/\n*.json\n*.bin\nbuild\n", "evals/.gitattributes": "* text=auto\n"}
    )

    assert cli("promote", run.id, "--suite", repository / "evals/suite.yml", "--name", "build").exit_code == 0
    run_git(repository, "init", "-q")
    run_git(repository, "add", "evals")
    run_git(repository, "commit", "-qm", "Add the suite")
    run_git(
        tmp_path,
        "-c",
        "core.autocrlf=true",
        "-c",
        "core.symlinks=false",
        "clone",
        "-q",
        "--no-local",
        repository,
        "clone",
    )
    project.rename(tmp_path / "moved")
    copy = create_start_copy(tmp_path / "clone/evals/suite.yml", "build")

    assert read_tree(copy) == expected_tree
    assert (run_git(copy, "rev-parse", "HEAD") == commit) == in_repository
    assert (
        run_git(copy, "rev-list", "--all", "--count") == run_git(copy / "vendor", "rev-list", "--all", "--count") == "1"
    )
    assert (tmp_path / "clone/evals/suite-tasks/build/overlay/check.sh").exists() is False


def test_promoted_files_contain_no_local_path_or_secret(store, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("LATER_API_KEY", "learnt-after-the-import-42")
    project = write_files(
        tmp_path / "project",
        BROKEN_PROJECT | {".env": "PASSWORD=hunter2", "__pycache__/calc.pyc": f"{tmp_path}/project/calc.py"},
    )
    (project / "out").symlink_to(tmp_path)
    (project / "python").symlink_to("/usr/bin/env")
    trace = [
        build_call("bash", {"command": f"cat {project}/calc.py {Path.home()}/notes"}, "learnt-after-the-import-42"),
        build_call("read", {"file_path": "/var/folders/x/T/dsh-spill-Ab1/out.txt"}),
    ]
    run = store_project_run(store, project, *trace, prompt=f"修改{project}/calc.py")
    checks = (CommandPasses(f"{project}/check.sh"), FileContains(f"{project}/calc.py", "b"), MinSimilarity(run.id, 50))
    write_checks(store, run.task_key, "Fix the sum", checks)

    result = cli("promote", run.id, "--suite", tmp_path / "evals/suite.yml", "--json")

    written = b"".join(entry[0] for entry in read_tree(tmp_path / "evals").values() if entry).decode()
    for private in (str(tmp_path), f"{Path.home()}/", "/var/folders", "/usr/bin", "hunter2", "learnt-after"):
        assert private not in written
    task = load_suite(tmp_path / "evals/suite.yml").content.tasks["fix-the-sum"]
    assert task.prompt == "修改$LAB_WORKSPACE/calc.py"
    assert task.checks == (CommandPasses("./check.sh"), FileContains("calc.py", "b"), checks[2])
    assert (tmp_path / f"evals/suite-tasks/fix-the-sum/{run.id}.json").exists()
    assert [note.rpartition(": ")[2] for note in result.json["notes"][:2]] == [".env.", "python."]


def test_closing_tag_is_not_rewritten_as_a_path(store, cli, tmp_path):
    run = store_project_run(
        store, write_files(tmp_path / "project", BROKEN_PROJECT), cwd="/app", prompt="Put <app></app> in /app/x.xml."
    )
    cli("promote", run.id, "--suite", tmp_path / "suite.yml", "--name", "t")
    assert load_suite(tmp_path / "suite.yml").content.tasks["t"].prompt == "Put <app></app> in $LAB_WORKSPACE/x.xml."


def test_promote_rejects_files_with_a_secret_or_local_path_and_writes_nothing(store, cli, tmp_path):
    project = write_files(
        tmp_path / "project", BROKEN_PROJECT | {"config.py": TOKEN, "paths.txt": f"{tmp_path}/project/x"}
    )
    arguments = [
        "promote",
        store_project_run(store, project).id,
        "--suite",
        tmp_path / "evals/suite.yml",
        "--name",
        "t",
    ]

    rejected = cli(*arguments)
    assert rejected.exit_code == 2
    assert "a secret: config.py." in rejected.stderr
    assert "local absolute path: paths.txt." in rejected.stderr
    assert TOKEN not in rejected.output
    assert not (tmp_path / "evals").exists()

    assert cli(*arguments, "--leave-out", "config.*", "--allow", "paths.txt").exit_code == 0
    assert set(read_tree(tmp_path / "evals/suite-tasks/t/workspace")) == {*BROKEN_PROJECT, "paths.txt"}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["build/"], {"src/build", "a.txt", "b.txt"}),
        (["*.txt", "!b.txt"], {"build/deep/out", "src/build", "b.txt"}),
        (["/build", "*.txt"], {"src/build"}),
    ],
)
def test_leave_out_uses_gitignore_syntax(store, cli, tmp_path, patterns, expected):
    files = dict.fromkeys(("build/deep/out", "src/build", "a.txt", "b.txt"), "")
    run = store_project_run(store, write_files(tmp_path / "project", files))
    flags = [argument for pattern in patterns for argument in ("--leave-out", pattern)]

    assert cli("promote", run.id, "--suite", tmp_path / "suite.yml", "--name", "t", *flags).exit_code == 0
    tree = read_tree(tmp_path / "suite-tasks/t/workspace")
    assert {name for name, entry in tree.items() if entry and name in files} == expected


def test_promote_preserves_the_suite_file_and_rejects_a_duplicate_name(store, cli, tmp_path):
    text = "# Ours\nvariants:\n  mine: {provider: a, model: b}   # keep\ntasks:\n  old: {prompt: 'Go.'}\n"
    suite = write_files(tmp_path, {"suite.yml": text}) / "suite.yml"
    suite.chmod(0o664)
    run = store_project_run(store, write_files(tmp_path / "project", BROKEN_PROJECT))

    assert cli("promote", run.id, "--suite", suite, "--name", "New").exit_code == 0
    edited = suite.read_text()
    assert (edited[: len(text)], suite.stat().st_mode & 0o777) == (text, 0o664)
    for name in ("old", "New", "new", " "):
        assert (cli("promote", run.id, "--suite", suite, "--name", name).exit_code, suite.read_text()) == (2, edited)


def test_run_without_start_state_requires_a_workspace(store, cli, tmp_path):
    project = write_files(tmp_path / "project", BROKEN_PROJECT)
    arguments = ["promote", store_project_run(store, project, files=RunFiles()).id, "--suite", tmp_path / "suite.yml"]
    assert "has no start state" in cli(*arguments).stderr
    assert "may already contain the answer" in cli(*arguments, "--workspace", project).stderr


def test_pushed_commit_is_referenced_by_url_without_credentials(store, cli, tmp_path, create_start_copy, monkeypatch):
    project = write_files(tmp_path / "project", BROKEN_PROJECT)
    commit = commit_all(project)
    run_git(project, "remote", "add", "origin", f"https://me:{TOKEN}@127.0.0.1/project")
    run_git(project, "update-ref", "refs/remotes/origin/main", commit)
    run = store_project_run(store, project)
    commit_all(write_files(project, {"calc.py": "fixed"}))
    cli("promote", run.id, "--suite", tmp_path / "evals/suite.yml", "--name", "t")
    # Redirect the URL to the local repository.
    write_files(tmp_path, {"gitconfig": f'[url "file://{tmp_path}/"]\ninsteadOf = https://127.0.0.1/\n'})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))

    workspace = load_suite(tmp_path / "evals/suite.yml").content.tasks["t"].workspace
    copy = create_start_copy(tmp_path / "evals/suite.yml", "t")
    assert (workspace.git, workspace.commit, workspace.overlay) == ("https://127.0.0.1/project", commit, None)
    assert ((copy / "calc.py").read_text(), run_git(copy, "rev-list", "--all")) == (BROKEN_PROJECT["calc.py"], commit)


@pytest.mark.parametrize("workspace", [".", "project"])
def test_directory_workspace_excludes_history_and_recordings(store, cli, tmp_path, create_start_copy, workspace):
    repository = write_files(tmp_path / "repository", {"project/calc.py": "a + b", ".gitignore": "dist\n"})
    commit_all(repository)
    suite = write_suite(repository, tasks={"t": TASK | {"workspace": workspace}})
    cli("promote", store_project_run(store, repository / "project").id, "--suite", suite)
    commit_all(write_files(repository, {"project/dist/calc.py": "a + b"}))

    copy = create_start_copy(suite, "t")

    assert {Path(name).name for name in read_tree(copy)} - {"project", ".gitignore"} == set(BROKEN_PROJECT)
    assert not (copy / ".git").exists() or run_git(copy, "rev-list", "--all", "--count") == "1"


@pytest.mark.parametrize(
    "manifest",
    [{"deleted": ["../x"]}, {"links": {".git/config": "x"}}, {"deleted": ["/x"]}, {"modes": {"calc.py": "x"}}],
)
def test_invalid_manifest_is_rejected(tmp_path, create_start_copy, manifest):
    suite = write_suite(write_files(tmp_path / "evals", {"project/.agent-lab.json": json.dumps(manifest)}))
    with pytest.raises(InvalidInputError, match=r"suite\.yml:\d+: tasks\.fix-add\.workspace: .*\.agent-lab\.json"):
        create_start_copy(suite, "fix-add")


def test_archive_contains_a_complete_suite(store, tmp_path, create_start_copy):
    project = create_edge_case_project(tmp_path / "project")
    name, archive = build_suite_archive(RunIndex(store), Masker(), store_project_run(store, project).task_key)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path / "unzipped")
    assert read_tree(create_start_copy(tmp_path / "unzipped/suite.yml", name)) == read_tree(project)
