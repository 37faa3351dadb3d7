"""The attribution of changes between turns, and their repetition in a trial."""

import shutil
import time
from contextlib import nullcontext

import pytest

from agent_lab_sidecar.common.errors import ConflictError, UnavailableError
from agent_lab_sidecar.records.files import DependencyDirectory, FileChange
from agent_lab_sidecar.records.run import Command, Prompt, Session, Turn
from agent_lab_sidecar.snapshots.attribution import exclude_job_output, may_job_edit_files
from agent_lab_sidecar.snapshots.turn_index import (
    find_run_files,
    find_session_root,
    record_turn_flags,
    record_turn_snapshot,
)
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.suite.format import load_suite
from agent_lab_sidecar.suite.preparation import TaskPreparer
from agent_lab_sidecar.tasks.suggestions import suggest_checks
from agent_lab_sidecar.workspace.copies import restore_paths
from tests.support.builders import build_call, build_run
from tests.support.directories import commit_files, posix_only, read_tree, run_git, write_files

SPEC = "one\ntwo\nthree\nfour\nfive\n"


@pytest.fixture
def record_run(project, store, snapshots):
    """A function that records two turns, and returns the run. Each step is a function, or the files to write.

    `later` has the steps before and during a third turn.
    """
    commit_files(project, {"spec.txt": SPEC, "app/main.py": "bug", ".gitignore": "node_modules\n*.local"})

    def record(first_turn, pause, second_turn, *trace, flags=(), directory=project, later=(), **fields):
        created_at = time.time_ns() // 1_000_000
        steps = [
            (1, "before", first_turn),
            (1, "after", pause),
            (2, "before", second_turn),
            *zip((2, 3, 3), ("after", "before", "after"), (*later, {}), strict=False),
        ]
        for turn, moment, step in steps:
            snapshot_id = snapshots.create(directory, find_session_root(store, "session", directory))
            record_turn_flags(store, "session", turn, snapshot_id, flags if moment == "after" else ())
            record_turn_snapshot(store, "session", turn, moment, snapshot_id)
            step() if callable(step) else write_files(project, step)
        session = Session("session", cwd=str(directory), created_at=created_at, updated_at=time.time_ns() // 10**6)
        numbers = range(1, steps[-1][0] + 1)
        fields = {"prompts": tuple(Prompt("Next.", number) for number in numbers), "session": session} | fields
        fields["turns"] = tuple(Turn(number, "completed") for number in numbers)
        return build_run(*trace, files=find_run_files(store, build_run(*trace, **fields)), **fields)

    return record


def map_changes(changes):
    return {change.path: change.kind for change in changes}


def test_changes_between_turns_are_the_users(record_run):
    pause = {"spec.txt": "edited", "agent.txt": "edited", "user.txt": ""}
    commands = (Command("/plan", 1, 0),)
    files = record_run({"agent.txt": ""}, pause, {"user.txt": "extended"}, commands=commands).files
    (edit,) = files.user_edits
    assert map_changes(edit.changes) == {"spec.txt": "changed", "agent.txt": "changed", "user.txt": "added"}
    assert (edit.prompt_index, map_changes(files.changes)) == (2, {"agent.txt": "added", "user.txt": "changed"})


@pytest.mark.parametrize("options", [{"flags": ["background-work"]}, {"prompts": (Prompt("One.", 1),)}])
def test_changes_during_background_work_are_the_agents(record_run, options):
    files = record_run({}, {"app/main.py": "fix"}, {}, **options).files
    assert (files.user_edits, map_changes(files.changes)) == ((), {"app/main.py": "changed"})


def test_edit_before_a_retry_precedes_the_retried_prompt(record_run):
    prompts = Prompt("One.", 1), Prompt("continue", 2, retry=True)
    files = record_run({}, {"spec.txt": "edited"}, {}, prompts=prompts).files
    assert ([edit.prompt_index for edit in files.user_edits], files.changes) == ([0], ())


def test_log_of_a_running_server_is_the_agents(record_run):
    server = build_call("bash", {"command": "npm run dev > server.log 2>&1", "run_in_background": True})
    files = record_run({}, {"server.log": "GET /", "spec.txt": "edited"}, {}, server).files
    assert (map_changes(files.changes), files.user_edits[0].changes) == (
        {"server.log": "added"},
        (FileChange("spec.txt", "changed"),),
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cd web && PORT=80 npm run dev 2>&1 | tee log", False),
        ("python3 -m http.server 8000", False),
        ("npx tsc --watch", False),
        ("sleep 600", False),
        ("sleep 5; sed -i s/a/b/ calc.py", True),
        ("sleep 5; echo fix > calc.py", True),
        ("npm run codegen", True),
    ],
)
def test_only_servers_and_watchers_are_known_not_to_edit_files(command, expected):
    assert may_job_edit_files(command) is expected


@pytest.mark.parametrize(
    ("flags", "trace", "is_agents"),
    [
        ([], [], True),
        (["shared-repository"], [], False),
        (["sandboxed"], [build_call("bash", {"command": "make"}), build_call("todo_write")], False),
        (["sandboxed"], [build_call("bash", {"command": "make", "sandbox_permissions": "danger-full-access"})], True),
        (["sandboxed"], [build_call("mcp__files__write_file")], True),
    ],
)
def test_change_outside_the_working_directory_is_listed_if_the_agent_may_have_made_it(
    project, record_run, flags, trace, is_agents
):
    run = record_run({"spec.txt": "", "app/main.py": "fix"}, {}, {}, *trace, flags=flags, directory=project / "app")
    assert set(map_changes(run.files.changes)) == {"main.py", *["../spec.txt"] * is_agents}


def test_repository_that_the_agent_creates_does_not_change_the_root(project, record_run):
    run = record_run(lambda: commit_files(project / "app", {"new": ""}), {}, {}, directory=project / "app")
    assert map_changes(run.files.changes) == {"new": "added"}


def test_installation_between_turns_is_recorded(record_run):
    (edit,) = record_run({}, {"node_modules/new/package.json": "{}"}, {}).files.user_edits
    assert edit.installations == (DependencyDirectory("node_modules", ("new",)),)


def test_edit_is_merged_before_its_prompt_and_is_not_the_trials_change(record_run, open_trial):
    files = record_run({}, {"spec.txt": SPEC.replace("five", "user"), "new/file": "user"}, {}).files
    root, workspace = open_trial(files.start, user_edits=files.user_edits)
    workspace.prepare_prompt(0)
    assert (root / "spec.txt").read_text() == SPEC
    write_files(root, {"spec.txt": SPEC.replace("one", "agent")})
    workspace.prepare_prompt(1)
    assert (root / "spec.txt").read_text() == SPEC.replace("one", "agent").replace("five", "user")
    trial_files = workspace.capture_files()
    assert (map_changes(trial_files.changes), trial_files.user_edits) == ({"spec.txt": "changed"}, files.user_edits)


@pytest.mark.parametrize("content", [SPEC.replace("five", "agent"), b"\0binary", None])
def test_conflict_names_the_file_and_writes_nothing(record_run, open_trial, content):
    files = record_run({}, {"spec.txt": SPEC.replace("five", "user"), "new": ""}, {}).files
    root, workspace = open_trial(files.start, user_edits=files.user_edits)
    write_files(root, {"spec.txt": content}) if content else (root / "spec.txt").unlink()
    expected = read_tree(root)
    with pytest.raises(ConflictError, match=r"before prompt 2 cannot be merged .* of spec\.txt\."):
        workspace.prepare_prompt(1)
    assert read_tree(root) == expected


@posix_only
def test_edit_is_not_written_through_a_symlink(record_run, open_trial, tmp_path):
    files = record_run({}, {"app/new": ""}, {}).files
    root, workspace = open_trial(files.start, user_edits=files.user_edits)
    (root / "app").rename(tmp_path / "outside")
    (root / "app").symlink_to(tmp_path / "outside")
    with pytest.raises(ConflictError, match="app/new"):
        workspace.prepare_prompt(1)
    assert not (tmp_path / "outside/new").exists()


@posix_only
def test_branch_switch_applies_every_kind_of_change_and_is_noted(project, record_run, open_trial):
    def switch_branch():
        run_git(project, "switch", "-qc", "other")
        shutil.rmtree(project / "app")
        (project / "spec.txt").unlink()
        (project / "link").symlink_to("app")
        (project / ".gitignore").chmod(0o755)
        commit_files(project, {"app": "now a file", "spec.txt/part": "now a directory"})

    files = record_run({}, switch_branch, {}).files
    root, workspace = open_trial(files.start, user_edits=files.user_edits)
    workspace.prepare_prompt(1)
    assert run_git(root, "add", "-A") + run_git(root, "write-tree") == run_git(project, "rev-parse", "HEAD^{tree}")
    assert (files.changes, workspace.capture_files().changes) == ((), ())
    assert [note.code for note in workspace.copy.notes] == ["workspace.commit-not-repeated"]


def test_commit_of_the_baselines_work_does_not_reach_the_trial(project, record_run, open_trial):
    files = record_run({"app/main.py": "fix"}, lambda: commit_files(project, {}), {}).files
    root, workspace = open_trial(files.start, user_edits=files.user_edits)
    workspace.prepare_prompt(1)
    assert map_changes(files.changes) == {"app/main.py": "changed"}
    assert ((root / "app/main.py").read_text(), run_git(root, "rev-list", "--all", "--count")) == ("bug", "1")


def test_protect_restores_the_users_version_without_the_agents_changes(record_run, store, make_copy):
    tampered = SPEC.replace("one", "agent")
    pause = {"spec.txt": tampered.replace("five", "user"), "tests/new": "user", "notes": "user"}
    files = record_run({"spec.txt": tampered}, pause, {"tests/new": "agent", "notes": "agent"}).files
    root, _ = make_copy(files.end)
    restore_paths(store, files.start, root, ["spec.txt", "tests"], files.user_edits)
    contents = [(root / path).read_text() for path in ("spec.txt", "tests/new", "notes")]
    assert contents == [SPEC.replace("five", "user"), "user", "agent"]


def test_suggestions_omit_the_users_lines_and_files(record_run, store):
    pause = {"spec.txt": f"by the user\n{SPEC}", "user.txt": ""}
    store.write_run(run := record_run({}, pause, {"spec.txt": f"by the user\n{SPEC}by the agent\n"}))
    changed_files, file_contains = (item.check for item in suggest_checks(RunIndex(store), run.id).suggestions[:2])
    assert (changed_files.allow, file_contains.text) == (("spec.txt",), "by the agent")


SOLUTION = "def add(a, b):\n    return a + b\n"


@pytest.fixture(params=["replay", "suite"])
def open_run(request, store, cli, tmp_path, open_trial):
    """A function that opens a trial of a run, directly or through a promoted task."""

    def open_workspace(run):
        if request.param == "replay":
            return open_trial(run.files.start, user_edits=run.files.user_edits)
        store.write_run(run)
        result = cli("promote", run.id, "--suite", path := tmp_path / "evals/suite.yml", "--name", "t")
        assert result.exit_code == 0, result.stderr
        (scratch := tmp_path / "scratch").mkdir()
        task = TaskPreparer(store, load_suite(path), scratch, []).prepare_tasks(["t"])["t"]
        return open_trial(task.start_snapshot, user_edits=task.user_edits)

    return open_workspace


@pytest.mark.parametrize("suffix", ["", "# user\n"])
@pytest.mark.parametrize("is_copy", [False, True])
def test_moved_solution_does_not_reach_an_idle_trial(project, record_run, open_run, suffix, is_copy):
    def move_solution():
        write_files(project, {"adder.py": SOLUTION + suffix})
        if not is_copy:
            (project / "calc.py").unlink()

    root, workspace = open_run(record_run({"calc.py": SOLUTION}, move_solution, {}))
    with pytest.raises(ConflictError, match=r"adder\.py"):
        workspace.prepare_prompt(1)
    assert not (root / "adder.py").exists()
    write_files(root, {"calc.py": SOLUTION})
    workspace.prepare_prompt(1)
    assert (root / "adder.py").read_text() == SOLUTION + suffix


@pytest.mark.parametrize("first_line", ["one", "trial"])
@pytest.mark.parametrize("last_line", ["five", "user"])
def test_rename_moves_the_trials_version(project, record_run, open_run, first_line, last_line):
    def rename_file():
        (project / "spec.txt").unlink()
        write_files(project, {"renamed.txt": SPEC.replace("one", "fix").replace("five", last_line)})

    root, workspace = open_run(record_run({"spec.txt": SPEC.replace("one", "fix")}, rename_file, {}))
    write_files(root, {"spec.txt": SPEC.replace("one", first_line)})
    workspace.prepare_prompt(1)
    assert (root / "renamed.txt").read_text() == SPEC.replace("one", first_line).replace("five", last_line)
    assert not (root / "spec.txt").exists()


@pytest.mark.parametrize("is_idle", [False, True])
@pytest.mark.parametrize("reverted_by", ["user", "agent"])
def test_restored_solution_reaches_only_a_trial_that_wrote_it(record_run, open_run, is_idle, reverted_by):
    fix, revert = {"app/main.py": SOLUTION}, {"app/main.py": "bug"}
    steps = (revert, {}) if reverted_by == "user" else ({}, revert)
    root, workspace = open_run(record_run(fix, *steps, later=(fix, {})))
    write_files(root, {} if is_idle else fix)
    workspace.prepare_prompt(1)
    write_files(root, steps[1])
    with pytest.raises(ConflictError, match=r"app/main\.py") if is_idle else nullcontext():
        workspace.prepare_prompt(2)
    assert (root / "app/main.py").read_text() == ("bug" if is_idle else SOLUTION)


def test_users_file_may_share_a_line_with_the_baselines(record_run, open_run):
    users_file = {"test_calc.py": "import math\nassert add(1, 2) == 3\n"}
    root, workspace = open_run(record_run({"calc.py": f"import math\n{SOLUTION}"}, users_file, {}))
    workspace.prepare_prompt(1)
    assert (root / "test_calc.py").read_text() == users_file["test_calc.py"]


@pytest.mark.parametrize(
    ("command", "is_job_output"),
    [
        ("cat > app/log <<'EOF'\nQ&A\nfn f(s: &str) &\nEOF", False),
        ("curl 'http://localhost/?a=1&b=2' > app/log", False),
        ('echo "a & b" > app/log # c &', False),
        ("make &> app/log", False),
        ("echo > app/log; npm run dev > other &", False),
        ("echo > app/log && npm run dev &", False),
        ("npm run dev > log 2>&1 &", False),
        ("npm run dev > /tmp/log &", False),
        ("cat > a <<EOF\nit's\nEOF\nnpm run dev >> './app/log' 2>&1 &\nsleep 1", True),
        ("cd app && npm run dev 2>&1 | tee -a log &", True),
        ("cd api && npm start & (cd app; npm run dev &> log) &", True),
        ("nohup sh -c 'npm run dev > app/log' &", True),
        ('npm run dev > "$PWD/app/log" &', True),
    ],
)
def test_only_the_output_of_a_background_pipeline_is_excluded(command, is_job_output):
    run, changes = build_run(build_call("bash", {"command": command})), (FileChange("app/log", "changed"),)
    assert exclude_job_output(changes, run, 2) == (() if is_job_output else changes)


@pytest.mark.parametrize("has_edit", [False, True])
def test_staging_adds_the_trials_version(project, record_run, open_run, has_edit):
    def stage_files():
        write_files(project, {"user.txt": "user"} if has_edit else {})
        run_git(project, "add", "-A")

    root, workspace = open_run(record_run({"app/main.py": "fix", "baseline.txt": "fix"}, stage_files, {}))
    write_files(root, {"app/main.py": "trial"})
    workspace.prepare_prompt(1)
    assert run_git(root, "diff", "--cached", "--name-only").split() == ["app/main.py", *["user.txt"] * has_edit]
    assert run_git(root, "show", ":app/main.py") == "trial"
    run_git(root, "diff-files", "--quiet")


def test_staging_before_an_edit_and_unstaging_are_repeated(project, record_run, open_trial):
    def stage_first_turn(directory=project):
        write_files(directory, {"spec.txt": f"agent\n{SPEC}", "app/main.py": "fix", "new": "new"})
        run_git(directory, "add", "app", "new")

    def change_index():
        run_git(project, "reset", "-q")
        run_git(project, "add", "spec.txt")
        write_files(project, {"spec.txt": f"agent\n{SPEC}user\n"})

    files = record_run(stage_first_turn, change_index, {}).files
    root, workspace = open_trial(files.start, user_edits=files.user_edits)
    stage_first_turn(root)
    workspace.prepare_prompt(1)
    assert run_git(root, "ls-files", "--stage") == run_git(project, "ls-files", "--stage")


def test_partially_staged_file_cannot_be_repeated(project, record_run, open_trial):
    def stage_part():
        write_files(project, {"spec.txt": "part"})
        run_git(project, "add", "spec.txt")
        write_files(project, {"spec.txt": "part and rest"})

    files = record_run({}, stage_part, {}).files
    with pytest.raises(ConflictError, match=r"before prompt 2 .* spec\.txt"):
        open_trial(files.start, user_edits=files.user_edits)[1].prepare_prompt(1)


@posix_only
def test_staging_ignores_the_configuration_of_the_copy(project, record_run, open_trial, tmp_path):
    files = record_run({"spec.txt": "fix"}, lambda: run_git(project, "add", "-A"), {}).files
    root, workspace = open_trial(files.start, user_edits=files.user_edits)
    write_files(root, {".gitattributes": "* filter=test", "spec.txt": "trial"})
    run_git(root, "config", "filter.test.clean", f"touch {tmp_path}/marker")
    workspace.prepare_prompt(1)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("is_new", [False, True])
def test_edited_key_file_is_copied_but_never_stored(project, record_run, open_trial, store, cli, tmp_path, is_new):
    write_files(project, {} if is_new else {".env": "A=1"})
    store.write_run(run := record_run({"app/main.py": "fix"}, {".env": "PORT=8642097531"}, {}))
    root, workspace = open_trial(run.files.start, user_edits=run.files.user_edits)
    assert ((root / ".env").exists(), workspace.copy.omitted_paths) == (not is_new, (".env",) * is_new)
    workspace.prepare_prompt(1)
    assert (root / ".env").read_text() == "PORT=8642097531"
    assert "ignored files before prompt 2" in cli("promote", run.id, "--suite", tmp_path / "evals/suite.yml").stderr
    paths = [path for path in (*store.root.rglob("*"), *(tmp_path / "evals").rglob("*")) if path.is_file()]
    assert [path for path in paths if b"8642097531" in path.read_bytes()] == [root / ".env"]


@pytest.mark.parametrize(
    ("first_turn", "path", "second_turn", "expected"),
    [
        ({}, "config.local", {}, "copied"),
        ({"app/main.py": "fix"}, "config.local", {}, "error"),
        ({"app/main.py": "fix"}, "unmentioned.local", {}, "omitted"),
        ({".env": "agent"}, ".env", {}, "error"),
        ({}, ".env", {".env": "agent"}, "error"),
    ],
)
def test_ignored_file_is_copied_unless_it_may_be_the_baselines_work(
    record_run, open_trial, first_turn, path, second_turn, expected
):
    files = record_run(first_turn, {path: "user"}, second_turn, build_call("read", {"path": "config.local"})).files
    root, workspace = open_trial(files.start, user_edits=files.user_edits)
    with pytest.raises(UnavailableError, match=path) if expected == "error" else nullcontext():
        workspace.prepare_prompt(1)
    assert (root / path).exists() == (expected == "copied")
