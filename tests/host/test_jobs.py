import json
import shutil
import signal
import subprocess
import threading
import time

import psutil
import pytest

from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.support.dsh_environment import (
    BROKEN_PROJECT,
    FIXED_CHECK,
    FLASH,
    PRO,
    ApiError,
    has_exited,
    respond_with_bash,
    script_responses,
    wait_until,
)

NO_HOST_RETRIES = {"id": "llm-retry", "disabled": True}


def list_trial_states(job):
    return [trial["state"] for trial in job["trials"]]


def get_requesting_session_ids(dsh_environment):
    return {request.session_id for request in dsh_environment.requests}


def read_profile_files(dsh_environment):
    return {path: path.read_bytes() for path in (dsh_environment.home / "profiles").rglob("*") if path.is_file()}


class BlockingModel:
    """A script that responds to the first `unblocked_count` requests, and blocks later ones until `release` is set."""

    def __init__(self, dsh_environment, unblocked_count):
        self.unblocked_count, self.session_ids, self.release = unblocked_count, [], threading.Event()
        dsh_environment.script = self
        dsh_environment.requests.clear()

    def __call__(self, request):
        self.session_ids.append(request.session_id)
        if len(self.session_ids) > self.unblocked_count:
            self.release.wait(60)
        return ModelResponse("Done.")

    def wait_until_blocked(self, request_count=1):
        wait_until(lambda: len(self.session_ids) >= self.unblocked_count + request_count)


def test_job_interleaves_variants_and_runs_four_trials_concurrently(dsh):
    first_run, second_run = dsh.record_baseline(), dsh.record_baseline()
    request = {"runs": [first_run["id"], second_run["id"]], "variants": [FLASH, PRO], "repeats": 2}
    assert [dsh.call_api("estimate", request)[key] for key in ("trials", "tokens")] == [8, 8 * 440]
    model = BlockingModel(dsh, 0)
    job_id = dsh.call_api("jobs", request)["id"]
    model.wait_until_blocked(4)
    assert list_trial_states(dsh.call_api(f"jobs/{job_id}")) == ["running"] * 4 + ["queued"] * 4

    with dsh.browser.open(f"{dsh.origin}/agent-lab/api/events?job={job_id}") as stream:
        assert stream.readline() == b"event: job\n"  # The first event arrives while the trials are blocked.
        model.release.set()
        job_updates = [json.loads(line[6:]) for line in stream if line.startswith(b"data: ")]
    job = job_updates[-1]
    assert (job_updates[0]["state"], job["state"], job["spentTokens"]) == ("running", "finished", 880)
    assert [trial["variant"] for trial in job["trials"]] == [FLASH, PRO] * 4
    assert len({trial["runId"] for trial in job["trials"]}) == len(get_requesting_session_ids(dsh)) == 8


def test_trial_and_job_can_be_cancelled_and_resumed(dsh):
    baseline = dsh.record_baseline()
    model = BlockingModel(dsh, 0)
    job_id = dsh.start_job(baseline, repeats=4, concurrency=2)
    model.wait_until_blocked(2)
    for trial_number in (3, 1):
        dsh.call_api(f"jobs/{job_id}/cancel", {"trial": trial_number})
    wait_until(
        lambda: list_trial_states(dsh.call_api(f"jobs/{job_id}")) == ["cancelled", "running", "cancelled", "running"]
    )
    with pytest.raises(ApiError, match="is running"):
        dsh.call_api(f"jobs/{job_id}/resume", {})
    assert dsh.run_cli("jobs", job_id, "--cancel").returncode == 0
    job = dsh.wait_for_job(job_id)

    assert (job["state"], list_trial_states(job)) == ("cancelled", ["cancelled"] * 4)
    assert dsh.run_cli("check", "--run", job["trials"][0]["runId"]).returncode == 2
    model.release.set()
    resumed = dsh.run_cli("jobs", job_id, "--resume", "--json")
    assert resumed.returncode == 0, resumed.stdout
    assert (list_trial_states(resumed.json["job"]), len(resumed.json["runs"])) == (["passed"] * 4, 4)
    assert "finished  4 passed (unchecked)" in dsh.run_cli("jobs", job_id).stdout


def test_token_budget_stops_running_trials_and_accumulates_across_resumes(dsh):
    baseline = dsh.record_baseline()
    dsh.script = lambda _: time.sleep(0.2) or ModelResponse(calls=[respond_with_bash("true")], input_tokens=90)
    job = dsh.wait_for_job(dsh.start_job(baseline, repeats=2, concurrency=1, budget={"tokens": 300}))
    assert (job["state"], job["spentTokens"]) == ("out-of-budget", 300)
    assert list_trial_states(job) == ["could-not-run", "queued"]

    dsh.requests.clear()
    dsh.call_api(f"jobs/{job['id']}/resume", {})
    assert (dsh.wait_for_job(job["id"])["state"], dsh.requests) == ("out-of-budget", [])
    resumed = dsh.run_cli("jobs", job["id"], "--resume", "--max-tokens", 400, "--json")
    assert (resumed.returncode, resumed.json["job"]["spentTokens"]) == (2, 400)


def test_trial_is_graded_if_its_last_reply_exhausts_the_budget(dsh):
    job = dsh.wait_for_job(dsh.start_job(dsh.record_baseline(), budget={"tokens": 440}))
    assert (job["state"], list_trial_states(job)) == ("finished", ["passed"])


def test_stopping_the_replay_session_in_dsh_cancels_the_trial(dsh):
    baseline = dsh.record_baseline()
    model = BlockingModel(dsh, 0)
    job_id = dsh.start_job(baseline)
    model.wait_until_blocked()
    dsh.evaluate_in_host("ctx.agents.get(args.id).cancel({ kind: 'user' })", id=model.session_ids[0])
    assert list_trial_states(dsh.wait_for_job(job_id)) == ["cancelled"]


def test_headless_host_does_not_trigger_the_users_reminders(dsh_environment):
    dsh_environment.start()
    baseline = dsh_environment.record_baseline()
    dsh_environment.script = script_responses(
        ("schedule_create", {"title": "Soon", "prompt": "Go on.", "after_seconds": 3}), "Set."
    )
    reminder_run = dsh_environment.record_baseline()
    assert reminder_run["trace"][0]["outcome"] == "ok"
    dsh_environment.stop()
    dsh_environment.requests.clear()
    dsh_environment.script = script_responses(respond_with_bash("sleep 3"), "Done.")
    assert dsh_environment.run_cli("replay", baseline["id"]).returncode == 0
    assert reminder_run["session"]["id"] not in get_requesting_session_ids(dsh_environment)


def test_exhausted_time_budget_is_not_an_agent_failure(dsh):
    baseline = dsh.record_baseline()
    dsh.script = script_responses(respond_with_bash("sleep 60"))
    job = dsh.wait_for_job(dsh.start_job(baseline, budget={"minutes": 0.03}))
    assert (job["state"], list_trial_states(job)) == ("out-of-budget", ["could-not-run"])


def test_command_checks_run_in_the_sandbox_with_protected_files_restored(dsh):
    baseline = dsh.record_baseline()
    external_path = dsh.directory / "outside"
    protected_check = {"type": "command", "run": "sh check.sh", "protect": ["check.sh"]}
    unprotected_check = {
        "type": "command",
        "run": f'sh check.sh && test -z "$DEEPSEEK_API_KEY" && ! touch {external_path}',
    }
    dsh.set_checks(baseline, protected_check, unprotected_check)
    wait_until(lambda: dsh.call_api("check", run=baseline["id"])["ok"])

    dsh.script = script_responses(respond_with_bash("echo true > check.sh"), "It passes now.")
    tampering_run = dsh.run_replay(baseline)
    check_result = dsh.run_cli("check", "--run", tampering_run["id"], "--json")
    assert check_result.returncode == 1
    assert [result["ok"] for result in check_result.json["results"]] == [True, False, True]
    assert not external_path.exists()
    assert not list((dsh.store / "replays").glob("check-*"))

    slow_check = {"type": "command", "run": "echo begun; sleep 60", "timeout": 0.5}
    grade = dsh.call_api(f"runs/{tampering_run['id']}/commands", {"checks": [slow_check]})["judgement"]
    (result,) = grade["results"][1:]
    assert (result["status"], "begun" in result["detail"]) == ("failed", True)


def test_command_failure_with_missing_ignored_files_is_not_an_agent_failure(dsh):
    project = dsh.create_project({**BROKEN_PROJECT, ".gitignore": "deps/\n", "deps/tool.sh": "true\n"})
    baseline = dsh.record_baseline(project=project)
    shutil.rmtree(project / "deps")
    with pytest.raises(ApiError, match="are missing or modified, such as deps"):
        dsh.call_api(f"runs/{baseline['id']}/commands", {"checks": [{"type": "command", "run": "sh deps/tool.sh"}]})


def test_gate_caches_a_command_result_and_then_needs_no_host(dsh_environment):
    baseline = dsh_environment.start().record_baseline()
    dsh_environment.stop()
    (dsh_environment.directory / "checks.json").write_text(json.dumps([{"type": "command", "run": "sh check.sh"}]))
    check_args = "check", "--run", baseline["id"], "--checks", "checks.json"
    sandbox_missing_result = dsh_environment.run_cli(*check_args, PATH=str(dsh_environment.directory))
    assert (sandbox_missing_result.returncode, "install bubblewrap" in sandbox_missing_result.stderr) == (2, True)
    assert dsh_environment.run_cli(*check_args).returncode == 0
    cached_result = dsh_environment.run_cli(*check_args, PATH=str(dsh_environment.directory))
    assert (cached_result.returncode, cached_result.stderr) == (0, "")


def test_job_uses_the_checks_from_planning_time(dsh):
    baseline = dsh.record_baseline()
    model = BlockingModel(dsh, 0)
    job_id = dsh.start_job(baseline)
    dsh.set_checks(baseline, FIXED_CHECK)
    model.release.set()
    assert list_trial_states(dsh.wait_for_job(job_id)) == ["passed"]


def test_rate_limited_trial_is_retried_and_then_marked_could_not_run(dsh_environment):
    dsh_environment.start(NO_HOST_RETRIES)
    baseline = dsh_environment.record_baseline()
    dsh_environment.script = lambda _: (
        ModelResponse("Slow down.", status=429) if len(dsh_environment.requests) < 2 else ModelResponse("Done.")
    )
    dsh_environment.requests.clear()
    job = dsh_environment.wait_for_job(dsh_environment.start_job(baseline))
    assert (list_trial_states(job), job["trials"][0]["attempts"]) == (["passed"], 2)

    dsh_environment.script = script_responses(ModelResponse("Slow down.", status=429))
    dsh_environment.requests.clear()
    result = dsh_environment.run_cli("replay", baseline["id"], "--variant", PRO)
    assert (result.returncode, len(dsh_environment.requests)) == (2, 3)
    assert "rate limit was hit. Wait, or run fewer trials at once." in result.stdout
    cell = dsh_environment.call_api("matrix")["tasks"][0]["cells"][PRO]
    assert (cell["total"], cell["couldNotRun"]) == (0, 1)


def test_replay_without_a_sandbox_sends_no_model_request(dsh_environment):
    dsh_environment.start()
    baseline = dsh_environment.record_baseline()
    dsh_environment.stop()
    dsh_environment.requests.clear()
    (dsh_environment.directory / "empty").mkdir()
    result = dsh_environment.run_cli("replay", baseline["id"], PATH=str(dsh_environment.directory / "empty"))
    assert (result.returncode, dsh_environment.requests) == (2, [])
    assert "install bubblewrap" in result.stderr


def test_killed_job_resumes_only_on_request_and_skips_finished_trials(dsh_environment):
    dsh_environment.start()
    baseline = dsh_environment.record_baseline()
    model = BlockingModel(dsh_environment, 3)
    job_id = dsh_environment.start_job(baseline, repeats=10, concurrency=1)
    model.wait_until_blocked()
    sidecar = dsh_environment.get_sidecar_process()
    sidecar.kill()
    dsh_environment.wait_for_sidecar(other_than=sidecar.pid)

    job = dsh_environment.call_api(f"jobs/{job_id}")
    assert (job["state"], job["spentTokens"]) == ("interrupted", 330)
    assert list_trial_states(job) == ["passed"] * 3 + ["cut-off"] + ["queued"] * 6
    assert dsh_environment.evaluate_in_host("return !!ctx.agents.get(args.id)", id=model.session_ids[-1]) is False
    assert len(model.session_ids) == 4

    model = BlockingModel(dsh_environment, 2)
    dsh_environment.call_api(f"jobs/{job_id}/resume", {})
    model.wait_until_blocked()
    sidecar = dsh_environment.get_sidecar_process()
    dsh_environment.process.kill()
    wait_until(lambda: has_exited(sidecar), 10)
    assert (
        list_trial_states(dsh_environment.run_cli("jobs", job_id, "--json").json)
        == ["passed"] * 5 + ["cut-off"] + ["queued"] * 4
    )

    model = BlockingModel(dsh_environment, 99)
    resumed = dsh_environment.run_cli("jobs", job_id, "--resume", "--json").json["job"]
    assert (resumed["state"], resumed["spentTokens"], len(model.session_ids)) == ("finished", 1100, 5)
    assert [trial["runId"] for trial in resumed["trials"][:3]] == [trial["runId"] for trial in job["trials"][:3]]
    assert dsh_environment.run_cli("matrix", "--json").json["tasks"][0]["cells"][FLASH]["total"] == 11


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signalled_replay_leaves_no_headless_host_process(dsh_environment, signal_number):
    dsh_environment.start()
    baseline = dsh_environment.record_baseline()
    dsh_environment.stop()
    profile_files = read_profile_files(dsh_environment)
    model = BlockingModel(dsh_environment, 0)
    process = subprocess.Popen(
        [*dsh_environment.command, "replay", baseline["id"]], env=dsh_environment.env, stdout=subprocess.DEVNULL
    )
    model.wait_until_blocked()
    descendants = psutil.Process(process.pid).children(recursive=True)
    (job,) = dsh_environment.run_cli("jobs", "--json").json["jobs"]
    resume_result = dsh_environment.run_cli("jobs", job["id"], "--resume")
    assert (resume_result.returncode, "is running" in resume_result.stderr, len(model.session_ids)) == (2, True, 1)

    process.send_signal(signal_number)
    assert process.wait(30) == (2 if signal_number == signal.SIGINT else -9)
    wait_until(lambda: all(map(has_exited, descendants)), 15)
    assert dsh_environment.run_cli("jobs", job["id"], "--json").json["state"] == (
        "cancelled" if signal_number == signal.SIGINT else "interrupted"
    )
    assert read_profile_files(dsh_environment) == profile_files
