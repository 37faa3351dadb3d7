"""Monorepos, reinstalled dependencies and edits between turns, through real sessions and replays."""

import json
import shutil
import subprocess
import tarfile

from tests.support.directories import commit_files, run_git, write_files
from tests.support.dsh_environment import PRO, respond_with_bash, script_responses, wait_until

SPEC = "one\ntwo\nthree\nfour\n"


def run_trial(dsh, baseline, **request):
    (trial,) = dsh.wait_for_job(dsh.start_job(baseline, **request))["trials"]
    return trial


def run_npm(project, *arguments):
    options = ["--offline", "--no-audit", "--no-fund", "--no-update-notifier", "--cache", project.parent / "npm-cache"]
    subprocess.run(["npm", *arguments, *options], cwd=project, check=True, capture_output=True)


def create_npm_workspace(dsh):
    """Return a repository whose package `app` needs its sibling and a dependency from a tarball."""
    project = dsh.create_project({".gitignore": "node_modules\n", "AGENTS.md": "Rules of the root."})
    dependency = dsh.create_project({"package.json": '{"name":"one","version":"1.0.0"}', "index.js": "exports.one = 1"})
    with tarfile.open(project / "one.tgz", "w:gz") as archive:
        archive.add(dependency, "package")
    files = {
        "package.json": json.dumps({"workspaces": ["packages/*"], "dependencies": {"one": "file:one.tgz"}}),
        "packages/lib/package.json": '{"name":"lib","version":"1.0.0"}',
        "packages/lib/index.js": "exports.two = 2",
        "packages/app/package.json": '{"name":"app","version":"1.0.0"}',
        "packages/app/sum.js": "exports.sum = require('lib').two - require('one').one",
        "packages/app/test.js": "process.exit(require('./sum').sum === 3 ? 0 : 1)",
    }
    run_npm(write_files(project, files), "install")
    commit_files(project, {})
    return project


def record_turns(dsh, project, edit_files):
    session_id = dsh.create_session(project, f"Start in {project.name}.")
    dsh.record_session(session_id)  # Waits for the snapshot after the turn.
    edit_files()
    dsh.send_prompt(session_id, "Continue with the specification.")
    return dsh.record_session(session_id)


def test_npm_workspace_replays_after_a_reinstallation_and_with_setup(dsh):
    project = create_npm_workspace(dsh)
    fixing = script_responses(respond_with_bash("sed -i 's/ - / + /' sum.js; touch ../lib/x; node test.js"), "Done.")
    idle = script_responses("Nothing to do.")
    dsh.script = lambda request: (fixing if request.model == "deepseek-flash" else idle)(request)
    baseline = dsh.record_baseline(project=project / "packages/app")
    dsh.set_checks(
        baseline,
        {"type": "command", "run": "node test.js && git diff-index --quiet HEAD ../lib", "protect": ["test.js"]},
        {"type": "changed-files", "allow": ["sum.js"]},
    )
    run_npm(project, "ci")

    assert dsh.run_cli("check", "--run", baseline["id"]).returncode == 0
    dsh.requests.clear()
    assert [run_trial(dsh, baseline, **request)["state"] for request in ({}, {"variants": [PRO]})] == [
        "passed",
        "failed",
    ]
    assert "Rules of the root." in "".join(dsh.requests[0].user_texts)

    shutil.rmtree(project / "node_modules")
    dsh.requests.clear()
    trial = run_trial(dsh, baseline)
    assert (trial["state"], dsh.requests) == ("could-not-run", [])
    assert "../../node_modules cannot be restored" in json.dumps(trial)

    setup = "cd ../.. && npm ci --offline --no-audit && mkdir prepared"
    (trial,) = dsh.run_cli("replay", baseline["id"], "--setup", setup, "--json").json["job"]["trials"]
    assert trial["state"] == "passed"
    repetition = dsh.run_replay({"id": trial["runId"]})
    assert (repetition["replay"]["setup"], repetition["replay"]["copy"]["origin"]) == ([setup], str(project))
    assert repetition["files"]["changes"] == baseline["files"]["changes"] == [{"path": "sum.js", "kind": "changed"}]


def test_change_outside_the_working_directory_is_listed_for_an_agent_without_a_sandbox(dsh):
    commit_files(project := dsh.create_project({}), {"app/a": "", "lib/b": ""})
    dsh.script = script_responses(respond_with_bash("touch new ../lib/new"), "Done.")
    baseline = dsh.record_baseline(project=project / "app", sandbox="danger-full-access")
    assert [change["path"] for change in baseline["files"]["changes"]] == ["../lib/new", "new"]


def test_user_edit_is_repeated_by_a_replay_and_by_a_promoted_suite(dsh):
    commit_files(project := dsh.create_project({}), {"app/spec.txt": SPEC, "README": ""})
    app, copy_specification = project / "app", respond_with_bash("cp spec.txt out.txt")
    server = respond_with_bash("sleep 600", run_in_background=True)
    dsh.script = script_responses(server, "Ready.", copy_specification, "Done.")
    baseline = record_turns(dsh, app, lambda: write_files(app, {"spec.txt": SPEC.replace("four", "edited")}))
    dsh.set_checks(
        baseline,
        {"type": "changed-files", "allow": ["out.txt"]},
        {"type": "command", "run": "grep edited spec.txt && cmp spec.txt out.txt", "protect": ["spec.txt"]},
    )
    assert baseline["files"]["changes"] == [{"path": "out.txt", "kind": "added"}]

    dsh.script = script_responses(respond_with_bash("cat spec.txt"), "Ready.", copy_specification, "Done.")
    trial = run_trial(dsh, baseline)
    assert (trial["state"], dsh.call_api(f"runs/{trial['runId']}")["trace"][0]["result"]) == ("passed", SPEC)

    assert dsh.run_cli("promote", trial["runId"], "--suite", project / "evals/suite.yml").returncode == 0
    commit_files(project, {})
    run_git(project, "clone", "-q", project, clone := project.with_name(f"{project.name}-clone"))
    result = dsh.run_cli("run", clone / "evals/suite.yml", "--recorded-model")
    assert result.returncode == 0, result.stdout + result.stderr

    dsh.script = script_responses(respond_with_bash("echo rewritten > spec.txt"), "Ready.")
    trial = run_trial(dsh, baseline)
    assert trial["state"] == "could-not-run"
    assert "cannot be merged with this trial's version of spec.txt" in json.dumps(trial)


def test_background_job_that_writes_between_turns_is_the_agent(dsh):
    project = dsh.create_project({".gitignore": "trigger"})
    command = "until test -e trigger; do sleep 0.05; done; echo result > out.txt; sleep 600"
    dsh.script = script_responses(respond_with_bash(command, run_in_background=True), "Started.")

    def let_job_write():
        (project / "trigger").touch()
        wait_until((project / "out.txt").exists)

    files = record_turns(dsh, project, let_job_write)["files"]
    assert (files["userEdits"], files["changes"]) == ([], [{"path": "out.txt", "kind": "added"}])
