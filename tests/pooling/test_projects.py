"""The same prompt is one task per project, and committed keys keep working in another checkout."""

import itertools
import json
import shutil

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.checks.reply import FinalContains
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.keys import compute_task_key
from agent_lab_sidecar.runs.exporter import export_run
from agent_lab_sidecar.runs.importer import import_bytes, import_paths
from agent_lab_sidecar.store.check_files import read_checks
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.tasks.gate import evaluate_gate
from agent_lab_sidecar.tasks.operations import read_task_checks, save_checks
from tests.suite.helpers import commit_all, run_git, write_files
from tests.support.logs import LogBuilder

PROMPT = "fix the tests"
PROMPT_KEY = compute_task_key(PROMPT)
VARIANT = "acme/small@high"
_serial_numbers = itertools.count(1)


def import_session(store, directory, reply="Done.", prompt=PROMPT):
    """Import a session in `directory` that is newer than all earlier ones, and return its summary."""
    serial = next(_serial_numbers)
    log = LogBuilder(f"session-{serial}", prompt, cwd=str(directory), createdAt=serial).add_final_reply(reply)
    (run,) = import_bytes(store, "session.jsonl", log.encode_jsonl(), Masker()).runs
    return run


def create_repository(directory):
    write_files(directory, {"README": str(directory), "packages/app/a.py": "", "packages/lib/b.py": ""})
    commit_all(directory)
    write_files(directory, {"second": ""})
    commit_all(directory)
    return directory


def require_text(store, task_key, text):
    index = RunIndex(store)
    save_checks(index, task_key, [FinalContains(text)], read_task_checks(index, task_key).revision)


def commit_lab_files(source, destination):
    for name in ("runs", "checks"):
        shutil.copytree(source.root / name, destination / name)
    return destination


@pytest.mark.parametrize("kind", ["repository", "directory", "missing"])
def test_same_prompt_in_two_projects_is_two_tasks(cli, store, tmp_path, kind):
    directories = [tmp_path / parent / "app" for parent in "abc"]
    for directory in directories if kind != "missing" else ():
        create_repository(directory) if kind == "repository" else directory.mkdir(parents=True)
    keys = [import_session(store, directory).task_key for directory in directories]
    assert (keys[0], len(set(keys))) == (PROMPT_KEY, 3)
    assert [import_session(store, directory).task_key for directory in directories] == keys
    require_text(store, keys[0], "absent")
    rows = cli("matrix", "--json").json["tasks"]
    assert {row["key"]: row["cells"][VARIANT]["passed"] for row in rows} == dict(zip(keys, (0, 2, 2), strict=True))


def test_clones_and_worktrees_are_one_project_but_packages_are_not(store, tmp_path):
    import_session(store, create_repository(tmp_path / "other"))
    original = create_repository(tmp_path / "original")
    run_git(tmp_path, "clone", "-q", original, "clone")
    run_git(tmp_path, "clone", "-q", "--depth=1", original.as_uri(), "shallow")
    run_git(original, "worktree", "add", "-q", tmp_path / "worktree")
    (tmp_path / "link").symlink_to(original)
    keys = [
        {
            import_session(store, tmp_path / name / package).task_key
            for name in ("original", "clone", "shallow", "worktree", "link")
        }
        for package in ("", "packages/app", "packages/lib")
    ]
    assert list(map(len, keys)) == [1, 1, 1]
    assert len(set.union(*keys, {PROMPT_KEY})) == 4


def test_remote_identifies_a_shallow_clone_without_its_credentials(store, tmp_path):
    original = create_repository(tmp_path / "original")
    run_git(tmp_path, "clone", "-q", "--depth=1", original.as_uri(), "shallow")
    run_git(original, "remote", "add", "origin", "git@git.invalid:Acme/app.git")
    run_git(tmp_path / "shallow", "remote", "set-url", "origin", "https://ci:hunter2@git.invalid:8443/acme/app/")
    first, second = (import_session(store, tmp_path / name) for name in ("original", "shallow"))
    assert (second.task_key, second.project.remote) == (first.task_key, first.project.remote)
    assert second.project.root_commit is None
    assert "hunter2" not in store.get_run_path(second.id).read_text()


def test_project_survives_git_init_and_a_rewritten_root_commit(store, tmp_path):
    project = write_files(tmp_path / "project", {"a": ""})
    keys = {import_session(store, project).task_key}
    commit_all(project)
    keys.add(import_session(store, project).task_key)
    run_git(project, "commit", "-q", "--amend", "-m", "Other")
    assert keys | {import_session(store, project).task_key} == {PROMPT_KEY}


def test_key_of_a_released_run_stays_with_its_project(store, tmp_path):
    old, new = (create_repository(tmp_path / name) for name in ("old", "new"))
    store.write_run(LogBuilder(prompt=PROMPT, cwd=str(old)).add_final_reply().build_run())
    assert import_session(store, new).task_key != PROMPT_KEY
    assert import_session(store, old).task_key == PROMPT_KEY


def test_checks_without_runs_stay_with_their_project(store, tmp_path):
    first, second = (create_repository(tmp_path / name) for name in ("first", "second"))
    run = import_session(store, first)
    require_text(store, PROMPT_KEY, "Done")
    store.remove_run(run.id)
    assert import_session(store, second).task_key != PROMPT_KEY
    assert import_session(store, first).task_key == PROMPT_KEY


@pytest.mark.parametrize("has_repository", [True, False], ids=["repository", "directory"])
@pytest.mark.parametrize("origin", ["released", "first project", "second project"])
@pytest.mark.parametrize("imports_committed_files", [True, False], ids=["import", "--checks-dir"])
def test_ci_gates_a_new_session_by_the_committed_key(
    cli, store, tmp_path, has_repository, origin, imports_committed_files
):
    developer_store, project, checkout = (
        Store(tmp_path / "developer"),
        tmp_path / "dev" / "app",
        tmp_path / "ci" / "app",
    )
    create_repository(project) if has_repository else write_files(project, {"a": ""})
    if origin == "second project":
        import_session(developer_store, create_repository(tmp_path / "other"))
    run = import_session(developer_store, project)
    if origin == "released":
        developer_store.write_run(replace(developer_store.read_run(run.id), project=None))
    require_text(developer_store, run.task_key, "Done")
    committed = commit_lab_files(developer_store, tmp_path / "lab")
    shutil.copytree(project, checkout)
    shutil.rmtree(project)

    options = () if imports_committed_files else ("--checks-dir", committed / "checks")
    if imports_committed_files:
        assert cli("import", committed).exit_code == 0
    for reply, exit_code in (("Gave up.", 1), ("Done.", 0)):
        new_run = import_session(store, checkout, reply)
        for selector in (("--task", run.task_key, "--variant", VARIANT), ("--run", new_run.id)):
            result = cli("check", *selector, *options, "--json")
            assert (result.exit_code, result.json["runId"], result.json["unchecked"]) == (exit_code, new_run.id, False)


def test_committed_keys_of_two_packages_do_not_depend_on_the_order_in_ci(cli, store, tmp_path):
    developer_store, repository = Store(tmp_path / "developer"), create_repository(tmp_path / "repository")
    keys = {name: import_session(developer_store, repository / "packages" / name).task_key for name in ("app", "lib")}
    for name, key in keys.items():
        require_text(developer_store, key, name)
    run_git(tmp_path, "clone", "-q", repository, "checkout")
    runs = {name: import_session(store, tmp_path / "checkout" / "packages" / name, name) for name in ("lib", "app")}
    for name, key in keys.items():
        for selector in (("--task", key, "--variant", VARIANT), ("--run", runs[name].id)):
            report = cli("check", *selector, "--checks-dir", developer_store.checks_directory, "--json").json
            assert (report["runId"], report["checks"][0]["text"], report["ok"]) == (runs[name].id, name, True)


def test_stores_of_two_projects_are_imported_as_two_tasks(store, tmp_path):
    sources = [Store(tmp_path / f"store-{name}") for name in "ab"]
    for source, name in zip(sources, "ab", strict=True):
        import_session(source, create_repository(tmp_path / name), name)
        require_text(source, PROMPT_KEY, name)
    result = import_paths(store, [source.root for source in sources], Masker())
    assert (result.problems, result.notes) == ((), ())
    texts = {run.project.name: read_checks(store, run.task_key).checks[0].text for run in result.runs}
    assert texts == {"a": "a", "b": "b"}


def test_export_keeps_the_project_key_of_a_prompt_with_a_secret(store, tmp_path):
    prompt = "Deploy with sk-" + "a1" * 16
    first, second = (import_session(store, tmp_path / name, prompt=prompt) for name in "ab")
    exported = json.loads(export_run(store, second.id))["extra"]["agent_lab"]["run"]
    assert exported["taskKey"] == second.task_key != first.task_key


def test_gate_does_not_grade_a_stale_run_if_the_new_session_is_in_another_directory(cli, store, tmp_path):
    first = import_session(store, write_files(tmp_path / "first", {"a": ""}))
    require_text(store, PROMPT_KEY, "Done")
    second = import_session(store, write_files(tmp_path / "second", {"a": ""}), "Gave up.")
    task_selector = ("--task", PROMPT_KEY, "--variant", VARIANT)
    for selector in (task_selector, task_selector, ("--run", second.id)):
        result = cli("check", *selector)
        assert (result.exit_code, PROMPT_KEY in result.stderr, second.task_key in result.stderr) == (2, True, True)
    assert cli("check", "--run", second.id, "--checks", store.checks_directory / f"{PROMPT_KEY}.json").exit_code == 1
    require_text(store, second.task_key, "Gave up")
    assert cli("check", *task_selector, "--json").json["runId"] == first.id
    assert cli("check", "--run", second.id).exit_code == 0


@pytest.mark.parametrize("is_released", [False, True])
def test_gate_ignores_a_newer_session_in_an_unrelated_repository(cli, store, tmp_path, is_released):
    first = import_session(store, create_repository(tmp_path / "first"))
    if is_released:
        store.write_run(replace(store.read_run(first.id), project=None))
    require_text(store, PROMPT_KEY, "Done")
    second = import_session(store, create_repository(tmp_path / "second"), "Gave up.")
    assert cli("check", "--task", PROMPT_KEY, "--variant", VARIANT, "--json").json["runId"] == first.id
    assert cli("check", "--run", second.id, "--json").json["unchecked"]


@pytest.mark.parametrize("is_fork", [False, True], ids=["clone", "fork"])
@pytest.mark.parametrize("is_second_project", [False, True], ids=["first project", "second project"])
@pytest.mark.parametrize("transfer", ["copy", "import before", "import after", "--checks-dir"])
def test_shallow_clone_is_graded_by_the_committed_checks(cli, store, tmp_path, is_fork, is_second_project, transfer):
    developer_store, repository = Store(tmp_path / "developer"), create_repository(tmp_path / "repository")
    run_git(tmp_path, "clone", "-q", "--depth=1", repository.as_uri(), "checkout")
    run_git(repository, "remote", "add", "origin", f"git@git.invalid:{'alice' if is_fork else 'acme'}/app.git")
    run_git(tmp_path / "checkout", "remote", "set-url", "origin", "https://git.invalid/acme/app")
    if is_second_project:
        import_session(developer_store, create_repository(tmp_path / "other"))
    task_key = import_session(developer_store, repository).task_key
    require_text(developer_store, task_key, "Done")
    if transfer == "copy":
        commit_lab_files(developer_store, store.root)
    if transfer == "import before":
        assert cli("import", developer_store.checks_directory).exit_code == 0
    run = import_session(store, tmp_path / "checkout", "Gave up.")
    if transfer == "import after":
        assert cli("import", developer_store.checks_directory).exit_code == 0
    options = ("--checks-dir", developer_store.checks_directory) if transfer == "--checks-dir" else ()
    for selector in (("--task", task_key, "--variant", VARIANT), ("--run", run.id)):
        result = cli("check", *selector, *options, "--json")
        assert (result.exit_code, result.json["runId"]) == (1, run.id)
    if not options:
        assert evaluate_gate(RunIndex(store), run_id=run.id).status == "failed"
