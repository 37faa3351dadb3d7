"""Runs, jobs, suites and a profile from 0.5 work on the real DSH."""

import json
import sys
from pathlib import Path

import pytest

from tests.released.helpers import (
    EXPECTED,
    PASSWORD,
    RUN_IDS,
    SUITE_TOKEN,
    copy_fixture,
    copy_interrupted_suite,
    copy_session_logs,
    copy_store,
    read_stored_run,
)
from tests.support.dsh_environment import BROKEN_PROJECT, create_environment, fixing_script, script_responses

pytestmark = pytest.mark.dsh

PASSWORD_PROMPT = f"Write the database password {PASSWORD} to login.txt."
START_FILES = {
    "fix": BROKEN_PROJECT,
    "git": BROKEN_PROJECT | {"windows.txt": "CRLF\r\n", "latest.txt": "CRLF\r\n", ".gitignore": "*.log\n"},
    "two-turns": {"colours.txt": "red\ngreen\nblue\n"},
    "shared-directory": BROKEN_PROJECT,
    "password": BROKEN_PROJECT,
    "live-failed": BROKEN_PROJECT,
}


@pytest.fixture(scope="module")
def shared_environment():
    with create_environment() as environment:
        environment.env["DB_PASSWORD"] = PASSWORD
        copy_store(environment.home)
        copy_session_logs(environment.home)
        environment.start().wait_for_sidecar()
        yield environment


@pytest.fixture
def running_environment(shared_environment):
    """A running DSH with the store, the session logs and the DB_PASSWORD of the fixtures."""
    shared_environment.script = script_responses("Done.")
    shared_environment.requests.clear()
    return shared_environment


def replay_run(environment, name, **request):
    """Return the trial's state and its run."""
    (trial,) = environment.wait_for_job(environment.start_job({"id": RUN_IDS[name]}, **request))["trials"]
    assert trial["runId"], trial
    return trial["state"], environment.call_api(f"runs/{trial['runId']}")


def run_suite(environment, suite_path, *options):
    result = environment.run_cli("run", suite_path, *options, "--json")
    assert "trials" in (result.json or {}), result.stdout + result.stderr
    return result.json


def list_calls(run):
    return [(call["name"], call["outcome"], call.get("agent", 0)) for call in run["trace"]]


def count_model_sessions(environment):
    return len({request.session_id for request in environment.requests})


@pytest.mark.parametrize("name", ["fix", "subagent", "git", "two-turns", "password", "live-failed"])
def test_run_replays_with_the_recorded_model(running_environment, name):
    baseline = read_stored_run(name)
    state, replay = replay_run(running_environment, name, recordedModel=True)

    assert state == EXPECTED["runs"][baseline["id"]]["verdict"]["status"]
    assert (replay["taskKey"], replay["variant"]) == (baseline["taskKey"], baseline["variant"] + "+recorded-model")
    assert list_calls(replay) == list_calls(baseline)
    assert [change["path"] for change in replay["files"]["changes"]] == [
        change["path"] for change in baseline["files"]["changes"]
    ]
    assert not running_environment.requests


def test_recorded_command_gets_the_password(running_environment):
    _, replay = replay_run(running_environment, "password", recordedModel=True)
    assert Path(replay["replay"]["copy"]["path"], "login.txt").read_text() == f"{PASSWORD}\n"


@pytest.mark.parametrize("name", START_FILES)
def test_live_replay_gets_the_prompts_and_the_start_snapshot(running_environment, name):
    baseline = read_stored_run(name)
    state, replay = replay_run(running_environment, name)

    assert state == "failed"  # The model modifies no file.
    assert (replay["taskKey"], replay["variant"]) == (baseline["taskKey"], baseline["variant"])
    copy_path = Path(replay["replay"]["copy"]["path"])
    assert {path: (copy_path / path).read_bytes().decode() for path in START_FILES[name]} == START_FILES[name]
    assert (copy_path / ".git").exists() == (name == "git")
    expected_prompts = [prompt["text"] for prompt in baseline["prompts"]]
    if name == "password":
        expected_prompts = [PASSWORD_PROMPT]
    user_texts = running_environment.requests[-1].user_texts
    assert [text for text in user_texts if text in expected_prompts] == expected_prompts


def test_live_replay_gets_the_password_from_the_log_if_the_variable_is_unset(dsh_environment):
    dsh_environment.env.pop("DB_PASSWORD", None)
    dsh_environment.script = script_responses("Done.")
    copy_store(dsh_environment.home)
    copy_session_logs(dsh_environment.home)
    result = dsh_environment.run_cli("replay", RUN_IDS["password"])

    assert result.returncode == 0, result.stderr
    assert PASSWORD_PROMPT in dsh_environment.requests[0].user_texts


def test_interrupted_replay_job_resumes_without_its_finished_trial(running_environment):
    interrupted_job = EXPECTED["jobs"]["interrupted-replay"]
    running_environment.script = fixing_script
    running_environment.call_api(f"jobs/{interrupted_job['id']}/resume", {})
    job = running_environment.wait_for_job(interrupted_job["id"])

    assert (job["state"], [trial["state"] for trial in job["trials"]]) == ("finished", ["passed"] * 3)
    assert job["trials"][0]["runId"] == interrupted_job["trials"][0]["runId"]
    assert job["spentTokens"] == 3 * interrupted_job["spentTokens"]
    assert count_model_sessions(running_environment) == 2


def test_interrupted_suite_job_resumes_without_its_finished_trial(dsh_environment):
    interrupted_job = EXPECTED["jobs"]["interrupted-suite"]
    copy_store(dsh_environment.home)
    suite_path = copy_interrupted_suite(dsh_environment.home.parent / "suite")
    report = run_suite(dsh_environment, suite_path, "--resume", interrupted_job["id"])

    assert (report["job"], report["state"]) == (interrupted_job["id"], "finished")
    assert [trial["outcome"] for trial in report["trials"]] == ["passed"] * 2
    assert report["trials"][0]["runId"] == interrupted_job["trials"][0]["runId"]
    assert report["variantKeys"] == {"current": interrupted_job["trials"][0]["variant"]}
    assert count_model_sessions(dsh_environment) == 1
    assert any(SUITE_TOKEN in text for text in dsh_environment.requests[0].user_texts)


def test_promoted_suite_passes_with_the_recorded_model(dsh_environment):
    suite_directory = copy_fixture("promoted-suite", dsh_environment.home.parent / "suite")
    report = run_suite(dsh_environment, suite_directory / "suite.yml", "--recorded-model", "--out", "output")
    other_home = str(dsh_environment.home.parent / "other-home")
    assert dsh_environment.run_cli("import", "output", DSH_HOME=other_home).returncode == 0
    for trial in report["trials"]:
        assert dsh_environment.run_cli("check", "--run", trial["runId"], DSH_HOME=other_home).returncode == 0

    assert (report["verdict"], report["problems"]) == ("passed", [])
    assert report["taskKeys"] == EXPECTED["promotedSuite"]["taskKeys"]
    assert [trial["outcome"] for trial in report["trials"]] == ["passed"] * 3
    assert not dsh_environment.requests


def test_output_directory_is_the_baseline_of_each_task(dsh_environment):
    """A task whose digest differs from the one in the directory would have no stored trial."""
    suite_directory = copy_fixture("promoted-suite", dsh_environment.home.parent / "suite")
    baseline_directory = copy_fixture("suite-output", dsh_environment.home.parent / "baseline")
    dsh_environment.script = script_responses("Done.")
    report = run_suite(dsh_environment, suite_directory / "suite.yml", "--baseline", baseline_directory, "--repeats", 1)

    stored_trials = [trial for trial in report["trials"] if trial["variant"] == report["baseline"]]
    assert {trial["runId"]: trial["outcome"] for trial in stored_trials} == {
        trial["runId"]: trial["state"] for trial in EXPECTED["jobs"]["finished-suite"]["trials"]
    }
    assert {trial["outcome"] for trial in report["trials"] if trial not in stored_trials} == {"failed"}
    assert report["variantKeys"] == EXPECTED["promotedSuite"]["variantKeys"]


def test_install_repairs_a_profile_and_uninstall_restores_it(dsh_environment):
    profile = copy_fixture("profile", dsh_environment.home / "profiles" / "web")
    original_manifest = json.loads((profile / "agent-lab.json").read_bytes())["manifestBefore"]
    (profile / "node_modules").mkdir()
    (profile / "node_modules" / "agent-lab").symlink_to(EXPECTED["profileLinkTarget"])
    copy_store(dsh_environment.home)

    result = dsh_environment.run_cli("install")
    assert result.returncode == 0, result.stderr
    dsh_environment.start(launcher=[str(Path(sys.executable).with_name("dsh")), "--profile", "web"]).wait_for_sidecar()
    assert dsh_environment.call_api("status")["attached"]
    assert dsh_environment.call_api("runs")["total"] == len(EXPECTED["runs"])
    dsh_environment.stop()

    assert dsh_environment.run_cli("uninstall").returncode == 0
    assert (profile / "package.json").read_text() == original_manifest
