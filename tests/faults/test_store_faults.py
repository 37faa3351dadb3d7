"""A store that is full, read-only, corrupt, or written by several processes concurrently."""

import json
import os
import sqlite3
import subprocess
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.jobs.limits import Budget
from agent_lab_sidecar.jobs.state import Job
from agent_lab_sidecar.jobs.store import JobStore, generate_job_id, list_pinned_snapshots
from agent_lab_sidecar.records.keys import Variant
from agent_lab_sidecar.trials.spec import TrialSpec
from tests.support.dsh_environment import (
    FIXED_CHECK,
    ApiError,
    fixing_script,
    has_exited,
    respond_with_bash,
    script_responses,
    wait_until,
)

TRIAL = TrialSpec(
    kind="replay", task_key="task-1", title="", variant=Variant("p", "m"), prompts=("Go.",), start_snapshot="snap-1"
)


def create_job(job_store):
    job = Job(generate_job_id(), "replay", Message.from_text("A job"), int(time.time() * 1000), Budget(), 1)
    job_store.create_job(job, [TRIAL])
    return job


def fill_filesystem(directory):
    with suppress(OSError), (directory / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


@contextmanager
def start_server(dsh_environment):
    """Start `agent-lab serve`, and yield a function that returns the status and the body of a response."""
    with subprocess.Popen(
        [*dsh_environment.command, "serve"], env=dsh_environment.env, stdout=subprocess.PIPE, text=True
    ) as server:
        base_url, _, token = server.stdout.readline().strip().partition("?token=")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def call_server(path, body=None, method=None):
            data, headers = body and json.dumps(body).encode(), {"Authorization": f"Bearer {token}"}
            try:
                response = opener.open(urllib.request.Request(f"{base_url}api/{path}", data, headers, method=method))
            except urllib.error.HTTPError as error:
                response = error
            with response:
                return response.status, json.load(response)

        try:
            yield call_server
        finally:
            server.terminate()
    assert server.returncode == 0


def test_full_disk_interrupts_a_job_without_a_verdict_and_fails_no_user_turn(
    dsh_environment, mount_filesystem, build_run_json
):
    mount_filesystem(dsh_environment.store, "-t", "tmpfs", "-o", "size=8m", "tmpfs")
    dsh_environment.start()
    baseline = dsh_environment.record_baseline()
    dsh_environment.set_checks(baseline, FIXED_CHECK)
    disk_filled = threading.Event()
    dsh_environment.script = lambda request: (
        disk_filled.wait(60) and script_responses(respond_with_bash("true"))(request)
    )
    dsh_environment.requests.clear()
    job_id = dsh_environment.start_job(baseline, repeats=3, concurrency=1)
    wait_until(lambda: dsh_environment.requests)
    fill_filesystem(dsh_environment.store)
    disk_filled.set()

    job = dsh_environment.wait_for_job(job_id)  # The script calls bash indefinitely.
    assert (job["state"], {trial["state"] for trial in job["trials"]}) == ("interrupted", {"cut-off", "queued"})
    dsh_environment.script = fixing_script
    session_id = dsh_environment.create_session(dsh_environment.create_project(), "The user's own turn.")
    (dsh_environment.directory / "run.json").write_text(json.dumps(build_run_json("new")))
    for write_operation in (
        lambda: dsh_environment.record_session(session_id),
        lambda: dsh_environment.set_checks(baseline),
    ):
        fill_filesystem(dsh_environment.store)
        with pytest.raises(ApiError, match="free disk space"):
            write_operation()
    assert dsh_environment.run_cli("import", "run.json").returncode == 2
    assert dsh_environment.run_cli("check", "--run", baseline["id"]).returncode == 0
    assert not list(dsh_environment.store.rglob("*.tmp"))

    (dsh_environment.store / "filler").unlink()
    assert dsh_environment.record_session(session_id)["turns"][0]["reason"] == "completed"
    dsh_environment.call_api(f"jobs/{job_id}/resume", {})
    assert [trial["state"] for trial in dsh_environment.wait_for_job(job_id)["trials"]] == ["passed"] * 3


def test_read_only_store_serves_reads_and_rejects_writes(dsh_environment, make_store_read_only, build_run_json):
    dsh_environment.start()
    baseline = dsh_environment.record_baseline()
    dsh_environment.set_checks(baseline, FIXED_CHECK)
    replay = dsh_environment.run_replay(baseline)
    dsh_environment.script = script_responses(respond_with_bash("sleep 60"))
    job_id = dsh_environment.start_job(baseline)
    wait_until(lambda: dsh_environment.call_api(f"jobs/{job_id}")["trials"][0]["calls"])
    sidecar = dsh_environment.get_sidecar_process()
    sidecar.suspend()  # Prevents a clean shutdown when DSH exits.
    dsh_environment.process.kill()
    sidecar.kill()
    dsh_environment.process.wait()
    wait_until(lambda: has_exited(sidecar))
    make_store_read_only()
    read_paths = ["runs", "matrix", "jobs", "storage", f"check?run={replay['id']}"]
    read_paths.append(f"compare?a={baseline['id']}&b={replay['id']}")

    with start_server(dsh_environment) as call_server:
        assert {path: call_server(path)[1].get("error") for path in read_paths} == dict.fromkeys(read_paths)
        assert call_server(f"jobs/{job_id}")[1]["state"] == "interrupted"
        for status, response in (
            call_server("import", build_run_json("new")),
            call_server(f"runs/{replay['id']}", method="DELETE"),
        ):
            assert (status, "permissions" in response["error"]["remedy"]) == (500, True)

    dsh_environment.script = fixing_script
    dsh_environment.start()
    session_id = dsh_environment.create_session(dsh_environment.create_project(), "The user's own turn.")
    assert dsh_environment.requests[-1].step == 3
    assert dsh_environment.call_api("check", run=replay["id"])["ok"]
    dsh_environment.requests.clear()
    for write_operation in (
        lambda: dsh_environment.record_session(session_id),
        lambda: dsh_environment.start_job(baseline),
        lambda: dsh_environment.set_checks(replay),
    ):
        with pytest.raises(ApiError, match="permissions"):
            write_operation()
    assert not dsh_environment.requests
    doctor = dsh_environment.run_cli("doctor")
    assert (doctor.returncode, "Cannot write in" in doctor.stdout) == (2, True), doctor.stderr


@pytest.mark.parametrize(
    ("corrupting_sql", "expected_text"),
    [
        ("PRAGMA user_version = 99", "from a newer Agent Lab"),
        ("UPDATE jobs SET head = x'7b'", "Deleting the file removes the jobs"),
        (None, "Deleting the file removes the jobs"),
    ],
    ids=["newer format", "corrupt row", "corrupt file"],
)
def test_corrupt_or_newer_job_database_is_reported_and_not_modified(store, cli, corrupting_sql, expected_text):
    path = store.root / "jobs" / "jobs.db"
    with closing(JobStore(store)) as job_store:
        create_job(job_store)
    if corrupting_sql:
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(corrupting_sql)
    else:
        path.write_bytes(b"not a database" * 100)
    original_content = path.read_bytes()

    for command in ("jobs", "gc"):
        result = cli(command)
        assert (result.exit_code, expected_text in result.stderr, str(path) in result.stderr) == (2, True, True)
    assert (cli("matrix").exit_code, path.read_bytes()) == (0, original_content)
    path.unlink()
    assert cli("jobs", "--json").json["jobs"] == []


def test_open_job_store_recreates_a_deleted_database(store):
    with closing(JobStore(store)) as job_store, closing(JobStore(store)) as other_job_store:
        create_job(job_store)
        (store.root / "jobs" / "jobs.db").unlink()
        new_job = create_job(job_store)
        assert job_store.list_ids() == other_job_store.list_ids() == [new_job.id]


def test_interrupted_job_pins_its_snapshots_until_retention_ends(store, monkeypatch):
    with closing(JobStore(store)) as job_store:
        job = create_job(job_store)
        assert list_pinned_snapshots(store) == {"snap-1"}
        monkeypatch.setattr("time.time", lambda: job.created_at / 1000 + 15 * 86_400)
        assert list_pinned_snapshots(store) == set()
        with job_store.lock_job(job.id):
            assert list_pinned_snapshots(store) == {"snap-1"}


def test_concurrent_imports_by_cli_and_sidecar_lose_no_run(dsh_environment, build_run_json):
    for directory_name in "ab":
        (dsh_environment.directory / directory_name).mkdir()
        for index in range(40):
            for name in (f"{directory_name}{index}", f"both{index}"):
                (dsh_environment.directory / directory_name / f"{name}.json").write_text(
                    json.dumps(build_run_json(name))
                )

    with start_server(dsh_environment) as call_server, ThreadPoolExecutor() as pool:
        futures = [pool.submit(dsh_environment.run_cli, *args) for args in (["import", "a"], ["import", "b"], ["gc"])]
        posted_names = []
        while not all(future.done() for future in futures) or len(posted_names) < 40:
            for name in (f"both{len(posted_names) % 40}", f"http{len(posted_names)}"):
                assert call_server("import", build_run_json(name))[0] == 200
            posted_names.append(name)
            assert call_server("runs?limit=1")[1]["problems"] == []
        assert [future.result().returncode for future in futures] == [0, 0, 0]
        expected_names = {*posted_names, *(f"{prefix}{index}" for prefix in ("a", "b", "both") for index in range(40))}
        for listing in (call_server("runs?limit=100000")[1], dsh_environment.run_cli("list", "--json").json):
            assert listing["total"] == len(expected_names)


def test_gc_removes_only_stale_temporary_files(store, cli):
    store.runs_directory.mkdir(parents=True)
    names = (f".{'a' * 12}.tmp", f".{'b' * 12}.tmp", ".notes.tmp")
    stale_file, recent_file, user_file = (store.runs_directory / name for name in names)
    for path in (stale_file, recent_file, user_file):
        path.touch()
        os.utime(path, None if path == recent_file else (0, 0))
    assert cli("gc").exit_code == 0
    assert set(store.runs_directory.iterdir()) == {recent_file, user_file}
