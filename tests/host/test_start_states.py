"""Start states of realistic workspaces, through real sessions and replays."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.directories import run_git
from tests.support.dsh_environment import (
    BROKEN_PROJECT,
    FIX_PROMPT,
    FIXED_CHECK,
    FLASH,
    PRO,
    ApiError,
    respond_with_bash,
    script_responses,
    wait_until,
)

FIX_COMMAND = "sed -i 's/-/+/' calc.py"


def create_repository(dsh, files=BROKEN_PROJECT):
    project = dsh.create_project(files)
    for git_args in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        run_git(project, *git_args)
    return project


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def replay_and_get_state(dsh, baseline, **request):
    (trial,) = dsh.wait_for_job(dsh.start_job(baseline, **request))["trials"]
    return trial["state"]


def create_editable_venv(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (next((project / ".venv").glob("lib/*/site-packages")) / "calc.pth").write_text(f"{project}\n")


def test_worktree_copy_has_no_later_commit_and_no_link_to_the_original(dsh):
    main_worktree = create_repository(dsh)
    linked_worktree = main_worktree.with_name(main_worktree.name + "-tree")
    run_git(main_worktree, "worktree", "add", "-q", linked_worktree)
    (linked_worktree / "absolute").symlink_to(linked_worktree / "calc.py")
    (linked_worktree / "relative").symlink_to(f"../{linked_worktree.name}/calc.py")
    baseline = dsh.record_baseline(project=linked_worktree)
    run_git(linked_worktree, "commit", "-qam", "The answer")
    fix_commit, original_files = (
        run_git(linked_worktree, "rev-parse", "HEAD"),
        read_files(main_worktree) | read_files(linked_worktree),
    )
    dsh.script = script_responses(
        respond_with_bash(
            f"git log --all --reflog --format=%s; git cat-file -e {fix_commit} || echo unknown; cat absolute relative"
        ),
        respond_with_bash("echo more >> absolute; git add ."),
        "Done.",
    )
    replay = dsh.run_replay(baseline)

    assert replay["trace"][0]["result"].strip() == f"Start\nunknown\n{BROKEN_PROJECT['calc.py'] * 2}".strip()
    assert replay["trace"][1]["outcome"] == "ok"
    assert replay["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]
    assert read_files(main_worktree) | read_files(linked_worktree) == original_files


def test_ignored_output_that_the_baseline_rebuilt_is_omitted(dsh):
    project = create_repository(
        dsh, BROKEN_PROJECT | {".gitignore": "dist/\n", "dist/calc.py": "old", "dist/logo": "same"}
    )
    dsh.script = script_responses(respond_with_bash(f"{FIX_COMMAND}; cp calc.py dist"), "Built.")
    baseline = dsh.record_baseline(project=project)
    dsh.set_checks(baseline, {**FIXED_CHECK, "path": "dist/calc.py"})
    assert replay_and_get_state(dsh, baseline) == "passed"

    dsh.script = script_responses("Nothing to do.")
    (trial,) = dsh.wait_for_job(dsh.start_job(baseline))["trials"]
    working_copy = dsh.call_api(f"runs/{trial['runId']}")["replay"]["copy"]
    assert (trial["state"], working_copy["brought"], working_copy["leftOut"]) == ("failed", ["dist"], ["dist/calc.py"])
    assert os.listdir(Path(working_copy["path"], "dist")) == ["logo"]


def test_output_rebuilt_after_the_run_makes_only_dependent_checks_inconclusive(dsh):
    project = create_repository(dsh, BROKEN_PROJECT | {".gitignore": "dist/\n"})
    dsh.script = script_responses(respond_with_bash("mkdir dist; echo true > dist/built.sh"), "Built.")
    baseline = dsh.record_baseline(project=project)
    (project / "dist" / "built.sh").write_text("true # rebuilt by hand")
    for command, exit_code in (("sh dist/built.sh", 2), ("sh check.sh", 1)):
        dsh.set_checks(baseline, {"type": "command", "run": command})
        assert dsh.run_cli("check", "--run", baseline["id"]).returncode == exit_code


def test_editable_install_imports_the_source_of_the_working_copy(dsh):
    project = create_repository(dsh, BROKEN_PROJECT | {".gitignore": ".venv\n"})
    create_editable_venv(project)
    baseline = dsh.record_baseline(project=project)
    dsh.set_checks(baseline, {"type": "command", "run": ".venv/bin/python -IB -c 'import calc; 1 / (calc.add(1, 1))'"})
    assert [replay_and_get_state(dsh, baseline), replay_and_get_state(dsh, baseline, variants=[PRO])] == [
        "passed",
        "failed",
    ]


def test_activated_environment_is_redirected_to_the_working_copy(dsh_environment):
    project = create_repository(dsh_environment, BROKEN_PROJECT | {".gitignore": ".venv\n"})
    create_editable_venv(project)
    dsh_environment.env |= {
        "PATH": f"{project}/.venv/bin:{dsh_environment.env['PATH']}",
        "PYTHONPATH": f"{project}/lib",
    }
    dsh_environment.start()
    baseline = dsh_environment.record_baseline(project=project)
    dsh_environment.set_checks(
        baseline,
        {"type": "command", "run": "python -IB -c 'import calc; 1 / calc.add(1, 1)'"},
        {"type": "command", "run": 'test "$PYTHONPATH" = "$PWD/lib"'},
    )
    assert [
        replay_and_get_state(dsh_environment, baseline),
        replay_and_get_state(dsh_environment, baseline, variants=[PRO]),
    ] == [
        "passed",
        "failed",
    ]

    dsh_environment.script = script_responses(respond_with_bash('echo "$PYTHONPATH"; echo "$PATH"'), "Done.")
    replays = [
        dsh_environment.run_replay(baseline, variants=[f"{FLASH}#{preset}"]) for preset in ("standard", "minimal")
    ]
    for run in (
        *replays,
        *(dsh_environment.record_baseline(project=project, preset=preset) for preset in ("standard", "minimal")),
    ):
        python_path, search_path = run["trace"][0]["result"].splitlines()[:2]
        assert (python_path, f"{run['session']['cwd']}/.venv/bin" in search_path) == (
            f"{run['session']['cwd']}/lib",
            True,
        )


def test_command_check_does_not_wait_for_its_background_processes(dsh):
    baseline = dsh.record_baseline()
    dsh.set_checks(baseline, {"type": "command", "run": "sleep 600 & sh check.sh", "timeout": 30})
    assert replay_and_get_state(dsh, baseline) == "passed"


def test_working_copy_is_changed_only_by_writes_after_the_trial(dsh):
    dsh.script = script_responses(respond_with_bash("echo done > note.txt"), "Done.")
    copy_path = dsh.run_replay(dsh.record_baseline())["replay"]["copy"]["path"]

    def get_copy_state():
        return {usage["path"]: usage["state"] for usage in dsh.call_api("storage")["copies"]}[copy_path]

    assert get_copy_state() == "fresh"
    Path(copy_path, "note.txt").write_text("mine")
    assert get_copy_state() == "changed"


def test_home_directory_has_no_start_state(dsh):
    dsh.script = script_responses(respond_with_bash("true"), "Done.")
    baseline = dsh.record_baseline(project=dsh.directory)
    with pytest.raises(ApiError, match="your home directory"):
        dsh.start_job(baseline)


def test_workspace_that_contains_the_store_is_copied_without_it(dsh_environment):
    project = create_repository(dsh_environment)
    dsh_environment.env["DSH_HOME"] = str(project / ".dsh")
    dsh_environment.start()
    baseline = dsh_environment.record_baseline(project=project)
    dsh_environment.set_checks(baseline, FIXED_CHECK)
    replay = dsh_environment.run_replay(baseline, recordedModel=True)

    assert baseline["files"]["changes"] == replay["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]
    assert sorted(os.listdir(replay["session"]["cwd"])) == [".git", "calc.py", "check.sh"]
    assert replay_and_get_state(dsh_environment, replay, variants=[PRO]) == "failed"


def test_symlinked_workspace_has_both_paths_rewritten(dsh):
    project = dsh.create_project()
    link = project.with_name(project.name + "-link")
    link.symlink_to(project)
    dsh.script = script_responses(respond_with_bash(f"cat {link}/calc.py {project}/calc.py; {FIX_COMMAND}"), "Done.")
    baseline = dsh.record_baseline(project=link)
    assert dsh.run_replay(baseline, recordedModel=True)["trace"][0]["result"] == baseline["trace"][0]["result"]


def test_queued_prompts_each_get_their_snapshots(dsh):
    dsh.script = script_responses(
        respond_with_bash("echo 1 > one"), "First.", respond_with_bash("echo 2 > two"), "Second."
    )
    session_id = dsh.create_session(dsh.create_project(), "Write one.", wait=False)
    dsh.send_prompt(session_id, "Write two.")
    baseline = dsh.record_session(session_id)

    assert [change["path"] for change in baseline["files"]["changes"]] == ["one", "two"]
    assert dsh.run_replay(baseline, recordedModel=True)["files"]["changes"] == baseline["files"]["changes"]


@pytest.mark.parametrize("subdirectory", ["", "lib"], ids=["same-directory", "subdirectory"])
def test_concurrent_session_writes_are_not_attributed_to_the_run(dsh, subdirectory):
    project, release = dsh.create_project(BROKEN_PROJECT | {"lib/calc.py": "a - b"}), threading.Event()
    waiting_script, writing_script = (
        script_responses(lambda _: release.wait(30) and "Nothing to do."),
        script_responses(respond_with_bash(FIX_COMMAND), "Done."),
    )
    dsh.script = lambda request: (waiting_script if "Idle" in request.user_texts[0] else writing_script)(request)
    first_session_id = dsh.create_session(project, f"Idle in {project.name}.", wait=False)
    wait_until(lambda: dsh.requests)
    second_run = dsh.record_session(dsh.create_session(project / subdirectory, FIX_PROMPT))
    release.set()
    dsh.evaluate_in_host("await state[args.id].agent.whenIdle()", id=first_session_id)
    run = dsh.record_session(first_session_id)

    assert second_run["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]
    assert run["files"]["changes"] is None
    assert "Another session" in run["files"]["problem"]
    dsh.set_checks(run, {**FIXED_CHECK, "path": str(Path(subdirectory, "calc.py"))})
    assert dsh.run_cli("check", "--run", run["id"]).returncode == 2
    assert replay_and_get_state(dsh, run) == "failed"


def test_concurrent_read_only_session_preserves_the_file_changes(dsh):
    project, release = dsh.create_project(), threading.Event()
    writing_script, reading_script = (
        script_responses(respond_with_bash(FIX_COMMAND), lambda _: release.wait(30) and "Done."),
        script_responses(respond_with_bash("cat calc.py"), "Read."),
    )
    dsh.script = lambda request: (reading_script if "Read" in request.user_texts[0] else writing_script)(request)
    first_session_id = dsh.create_session(project, FIX_PROMPT, wait=False)
    wait_until(lambda: len(dsh.requests) == 2)
    dsh.create_session(project, "Read it.")
    release.set()
    dsh.evaluate_in_host("await state[args.id].agent.whenIdle()", id=first_session_id)
    assert dsh.record_session(first_session_id)["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]


def test_forked_session_starts_from_the_files_at_the_fork(dsh):
    project = dsh.create_project()
    parent_id = dsh.create_session(project, FIX_PROMPT)
    fork_source = "return ctx.get('sessionController').fork({ sessionId: args.id })"
    fork_id = dsh.evaluate_in_host(fork_source, id=parent_id)["sessionId"]
    dsh.evaluate_in_host("state[args.id] = { agent: ctx.agents.get(args.id) }", id=fork_id)
    dsh.script = script_responses(*[""] * 4, respond_with_bash("cp calc.py backup.py"), "Copied.")
    dsh.send_prompt(fork_id, "Keep a copy.")
    run = dsh.record_session(fork_id)

    assert run["files"]["changes"] == [{"path": "backup.py", "kind": "added"}]
    replay = dsh.run_replay(run, recordedModel=True)
    assert "a + b" in Path(replay["session"]["cwd"], "backup.py").read_text()
    with pytest.raises(ApiError, match="forked from"):
        dsh.start_job(run)
