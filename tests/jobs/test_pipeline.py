"""What every job gets from the pipeline, on the real DSH."""

import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.suite.helpers import TASK, list_processes, write_suite
from tests.support.dsh_environment import FIXED_CHECK, fix_with_flash_only, wait_until

REPORT_SQLITE_ON_EVENT_LOOP = """
import asyncio, runpy, sqlite3, sys

def report_statement(statement):
    label = "SQL on the event loop:" if asyncio._get_running_loop() else "SQL in a thread:"
    print(label, statement[:60], file=sys.stderr)

def connect(*args, connect=sqlite3.connect, **options):
    connection = connect(*args, **options)
    connection.set_trace_callback(report_statement)
    return connection

sqlite3.connect = connect
runpy.run_module("agent_lab_sidecar", run_name="__main__")
"""


@pytest.mark.parametrize("host", ["launched", "attached"])
def test_replay_command_survives_a_host_crash(dsh_environment, host):
    baseline = dsh_environment.start().record_baseline()
    dsh_environment.set_checks(baseline, FIXED_CHECK)
    if host == "launched":
        dsh_environment.stop()
    dsh_environment.requests.clear()
    crashed = threading.Event()

    def crash_in_second_trial(request):
        if len({earlier.session_id for earlier in dsh_environment.requests}) == 2 and not crashed.is_set():
            crashed.set()
            for process in list_processes(dsh_environment):
                process.kill()
        return fix_with_flash_only(request)

    dsh_environment.script = crash_in_second_trial
    result = dsh_environment.run_cli("replay", baseline["id"], "--repeats", 3, "--concurrency", 1, "--json")

    assert (crashed.is_set(), result.returncode, len(result.json["runs"])) == (True, 0, 3), result.stderr
    trials = result.json["job"]["trials"]
    assert [(trial["state"], trial["attempts"]) for trial in trials] == [("passed", 1), ("passed", 2), ("passed", 1)]
    wait_until(lambda: not list_processes(dsh_environment), 20)


def test_replay_command_does_not_resume_a_cancelled_trial_after_a_crash(dsh_environment):
    baseline = dsh_environment.start().record_baseline()
    dsh_environment.requests.clear()

    def cancel_second_trial_and_crash(request):
        (job,) = dsh_environment.call_api("jobs")["jobs"]
        dsh_environment.call_api(f"jobs/{job['id']}/cancel", {"trial": 2})
        dsh_environment.get_sidecar_process().kill()
        return fix_with_flash_only(request)

    dsh_environment.script = cancel_second_trial_and_crash
    result = dsh_environment.run_cli("replay", baseline["id"], "--repeats", 2, "--concurrency", 1, "--json")

    assert (result.returncode, result.json["job"]["state"]) == (2, "interrupted")
    assert len({request.session_id for request in dsh_environment.requests}) == 1


def test_interrupting_a_resume_while_dsh_launches_starts_no_trial(dsh_environment):
    suite = write_suite(dsh_environment.directory / "suite")
    job_id = dsh_environment.run_cli("run", suite, "--max-tokens", 1, "--json").json["job"]
    job = dsh_environment.run_cli("jobs", job_id, "--json").json
    argv = [*dsh_environment.command, "jobs", job_id, "--resume", "--max-tokens", "100000"]
    with subprocess.Popen(argv, env=dsh_environment.env) as process:
        wait_until(lambda: list_processes(dsh_environment))
        process.send_signal(signal.SIGTERM)

    assert (process.returncode, dsh_environment.run_cli("jobs", job_id, "--json").json) == (2, job)
    assert not list((dsh_environment.store / "replays").glob("suite-*"))


def test_no_sql_statement_runs_on_the_event_loop(dsh_environment):
    task = TASK | {"setup": ["touch ready"], "checks": [FIXED_CHECK, {"type": "command", "run": "sh check.sh"}]}
    suite = write_suite(dsh_environment.directory / "suite", tasks={"t": task})

    def run_traced(*args):
        argv = [sys.executable, "-c", REPORT_SQLITE_ON_EVENT_LOOP, *map(str, args), "--json"]
        result = subprocess.run(argv, env=dsh_environment.env, capture_output=True, text=True, check=True)
        assert "SQL in a thread:" in result.stderr
        assert [line for line in result.stderr.splitlines() if "SQL on the event loop:" in line] == []
        return json.loads(result.stdout)

    report = run_traced("run", suite, "--html", suite.with_suffix(".html"), "--out", suite.with_name("out"))
    run_traced("replay", report["trials"][0]["runId"])
