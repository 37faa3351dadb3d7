"""Suite jobs over HTTP, in the sidecar of the real DSH."""

import json
import os
import threading
import urllib.error

import pytest

from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.suite.helpers import FLASH, PRO, TASK, list_outcomes, write_files, write_suite
from tests.suite.test_launching import create_marking_patch
from tests.support.builders import build_run
from tests.support.dsh_environment import (
    API_KEY,
    ApiError,
    fix_with_flash_only,
    respond_with_bash,
    script_responses,
    wait_until,
)


@pytest.fixture
def directory(dsh, request):
    return dsh.directory / f"suite-{abs(hash(request.node.name))}"


def expect_error(dsh, path, body):
    with pytest.raises(ApiError) as caught:
        dsh.call_api(path, body)
    return caught.value


def test_suite_can_be_estimated_started_and_watched_and_its_report_equals_the_commands(dsh, directory):
    suite = write_suite(directory, variants={"good": FLASH, "bad": PRO})
    estimate = dsh.call_api("suites/estimate", {"suite": str(suite)})
    assert (estimate, dsh.requests) == (dsh.run_cli("run", suite, "--dry-run", "--json").json, [])

    job = dsh.call_api("suites/jobs", {"suite": str(suite)})
    assert (job["kind"], job["state"], [trial["arm"] for trial in job["trials"]]) == (
        "suite",
        "running",
        ["good", "bad"],
    )
    with dsh.browser.open(f"{dsh.origin}/agent-lab/api/events?job={job['id']}") as stream:
        events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: ")]
    report = dsh.call_api(f"jobs/{job['id']}/report")
    command_report = dsh.run_cli("run", suite, "--json").json

    assert (events[-1]["state"], report["verdict"]) == ("finished", "failed")
    assert (report["tasks"], list_outcomes(report)) == (command_report["tasks"], list_outcomes(command_report))
    assert dsh.call_api(f"jobs/{command_report['job']}/report") == command_report
    assert not list((dsh.store / "replays").glob("suite-*"))


def test_cancelled_suite_has_no_passing_report_until_it_is_resumed(dsh, directory):
    release = threading.Event()
    dsh.script = lambda request: release.wait(60) and fix_with_flash_only(request)
    job_id = dsh.call_api("suites/jobs", {"suite": str(write_suite(directory, repeats=2)), "concurrency": 1})["id"]
    wait_until(lambda: dsh.requests)
    assert expect_error(dsh, f"jobs/{job_id}/report", None).message_code == "jobs.report-not-found"

    dsh.call_api(f"jobs/{job_id}/cancel", {})
    assert dsh.wait_for_job(job_id)["state"] == "cancelled"
    assert dsh.call_api(f"jobs/{job_id}/report")["verdict"] == "could-not-run"

    release.set()
    dsh.call_api(f"jobs/{job_id}/resume", {})
    assert dsh.wait_for_job(job_id)["state"] == "finished"
    assert dsh.call_api(f"jobs/{job_id}/report")["verdict"] == "passed"


def test_resume_rejects_a_changed_suite_and_the_jobs_command_exits_by_the_verdict(dsh, directory):
    suite = write_suite(directory, variants={"bad": PRO})
    original = suite.read_text()
    job_id = dsh.call_api("suites/jobs", {"suite": str(suite), "budget": {"tokens": 1}})["id"]
    assert dsh.wait_for_job(job_id)["state"] == "out-of-budget"

    suite.write_text(original.replace("a + b", "a - b"))
    assert expect_error(dsh, f"jobs/{job_id}/resume", {}).message_code == "suite-jobs.suite-changed"

    suite.write_text(original)
    resumed = dsh.run_cli("jobs", job_id, "--resume", "--max-tokens", 100_000, "--json")
    assert (resumed.returncode, resumed.json["job"]["state"], resumed.json["report"]["verdict"]) == (
        1,
        "finished",
        "failed",
    )


def test_resume_retains_the_jobs_budget_unless_the_request_replaces_it(dsh, directory):
    job_id = dsh.call_api("suites/jobs", {"suite": str(write_suite(directory, budget={"tokens": 1}))})["id"]
    assert dsh.wait_for_job(job_id)["state"] == "out-of-budget"

    write_suite(directory)  # Only a request changes the budget of a job.
    dsh.call_api(f"jobs/{job_id}/resume", {})
    assert dsh.wait_for_job(job_id)["state"] == "out-of-budget"

    dsh.call_api(f"jobs/{job_id}/resume", {"budget": {}})
    assert dsh.wait_for_job(job_id)["state"] == "finished"


@pytest.mark.parametrize("path", ["suites/estimate", "suites/jobs"])
@pytest.mark.parametrize(
    ("content", "key_path"),
    [
        ({"variants": {"next": FLASH | {"patches": ["patch.yml"]}}}, "variants.next.patches"),
        ({"liveTools": ["*"]}, "liveTools"),
        ({"tasks": {"t": TASK | {"workspace": {"git": "file:///absent", "commit": "main"}}}}, "tasks.t.workspace.git"),
    ],
    ids=["patch", "live-tools", "git-url"],
)
def test_suite_that_would_act_outside_the_sandbox_is_forbidden(dsh, directory, path, content, key_path):
    marker = directory / "marker"
    suite = write_suite(create_marking_patch(directory, marker), **content)
    job_count = dsh.call_api("jobs")["total"]
    error = expect_error(dsh, path, {"suite": str(suite)})

    assert (error.status, key_path in str(error)) == (403, True)
    assert (marker.exists(), dsh.requests, dsh.call_api("jobs")["total"]) == (False, [], job_count)


def test_patched_job_of_a_command_is_not_resumed_over_http_but_by_the_jobs_command(dsh, directory):
    marker = directory / "marker"
    suite = write_suite(create_marking_patch(directory, marker), variants={"next": FLASH | {"patches": ["patch.yml"]}})
    job_id = dsh.run_cli("run", suite, "--max-tokens", 1, "--json").json["job"]
    marker.unlink()

    assert expect_error(dsh, f"jobs/{job_id}/resume", {"budget": {"tokens": 100_000}}).status == 403
    assert not marker.exists()
    assert dsh.run_cli("jobs", job_id, "--resume", "--max-tokens", 100_000).returncode == 0
    assert marker.exists()


def test_setup_and_command_checks_cannot_write_outside_the_copy(dsh, directory):
    outside = dsh.directory / "outside"
    attempt_write = f"! touch {outside}"
    dsh.script = script_responses(respond_with_bash(attempt_write), ModelResponse("Done."))
    task = TASK | {"setup": [attempt_write], "checks": [{"type": "command", "run": attempt_write}]}
    suite = write_suite(directory, tasks={"t": task}, liveTools=["mcp__x"])
    job = dsh.wait_for_job(dsh.call_api("suites/jobs", {"suite": str(suite), "liveTools": ["mcp__x"]})["id"])

    assert (job["trials"][0]["state"], outside.exists()) == ("passed", False)


@pytest.mark.parametrize(
    "body",
    [
        {"suite": "suite.yml"},
        {"suite": "/dev/null"},
        {"suite": "SUITE", "baseline": "out"},
        {"suite": "SUITE", "scheduler": "tcp://127.0.0.1:1"},
        {"suite": "SUITE", "junit": "report.xml"},
    ],
    ids=["relative", "not-a-file", "relative-baseline", "scheduler", "output-file"],
)
def test_request_cannot_name_a_scheduler_an_output_file_or_a_relative_path(dsh, directory, body):
    body = body | {"suite": body["suite"].replace("SUITE", str(write_suite(directory)))}

    assert (expect_error(dsh, "suites/jobs", body).status, dsh.requests) == (400, [])


def test_jobs_command_does_not_trust_a_suite_that_was_started_over_http(dsh, directory):
    job_id = dsh.call_api("suites/jobs", {"suite": str(write_suite(directory)), "budget": {"tokens": 1}})["id"]
    dsh.wait_for_job(job_id)
    dsh.requests.clear()
    write_suite(directory, liveTools=["*"])
    result = dsh.run_cli("jobs", job_id, "--resume", "--max-tokens", 100_000, "--json")

    assert (result.returncode, result.json["error"]["code"], dsh.requests) == (2, "forbidden", [])


def test_reference_run_enters_the_store_only_through_the_command_and_masked(dsh, directory):
    run = build_run(id="run-reference", final_text=f"The key is {API_KEY}.")
    write_files(directory, {"run-reference.json": encode_json(run)})
    suite = write_suite(
        directory, tasks={"t": TASK | {"checks": [{"type": "min-similarity", "run": run.id, "min": 0}]}}
    )
    stored_path = dsh.store / "runs" / "run-reference.json"

    assert (expect_error(dsh, "suites/jobs", {"suite": str(suite)}).status, stored_path.exists()) == (403, False)
    assert dsh.run_cli("run", suite).returncode == 0
    assert API_KEY not in stored_path.read_text()
    assert dsh.wait_for_job(dsh.call_api("suites/jobs", {"suite": str(suite)})["id"])["state"] == "finished"


@pytest.mark.parametrize("recording", ["fifo", "/dev/null"])
def test_recording_that_is_not_a_regular_file_is_rejected(dsh, directory, recording):
    suite = write_suite(directory, tasks={"t": TASK | {"recording": recording}})
    os.mkfifo(directory / "fifo")
    error = expect_error(dsh, "suites/estimate", {"suite": str(suite)})

    assert (error.status, "not a regular file" in str(error)) == (400, True)


def test_secret_in_a_suite_reaches_neither_an_error_nor_the_job_files(dsh, directory):
    suite = write_suite(directory, variants={"v": FLASH | {"model": API_KEY}})
    for path in ("suites/estimate", "suites/jobs"):
        with pytest.raises(urllib.error.HTTPError) as caught:
            dsh.browser.open(f"{dsh.origin}/agent-lab/api/{path}", json.dumps({"suite": str(suite)}).encode())
        body = caught.value.read().decode()
        assert ("[secret:" in body, API_KEY in body) == (True, False)

    write_suite(directory, tasks={"t": TASK | {"checks": [{"type": "command", "run": f"false {API_KEY}"}]}})
    job = dsh.wait_for_job(dsh.call_api("suites/jobs", {"suite": str(suite)})["id"])
    assert job["trials"][0]["state"] == "failed"
    assert [path.name for path in (dsh.store / "jobs").iterdir() if API_KEY.encode() in path.read_bytes()] == []


def test_stopping_dsh_interrupts_a_suite_job_and_removes_its_start_directories(dsh_environment):
    dsh_environment.script = script_responses(respond_with_bash("sleep 60"))
    suite = write_suite(dsh_environment.start().directory / "suite")
    job_id = dsh_environment.call_api("suites/jobs", {"suite": str(suite)})["id"]
    wait_until(lambda: dsh_environment.requests)
    dsh_environment.stop()

    assert dsh_environment.run_cli("jobs", job_id, "--json").json["state"] in ("interrupted", "cancelled")
    assert not list((dsh_environment.store / "replays").glob("suite-*"))
