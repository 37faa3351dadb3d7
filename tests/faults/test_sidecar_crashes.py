"""SIGKILL of the sidecar, inside the real DSH, during each type of write operation."""

import http.client
import itertools
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from agent_lab_sidecar.snapshots import builder
from agent_lab_sidecar.snapshots.database import open_database
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.store import Store
from tests.support.dsh_environment import (
    BROKEN_PROJECT,
    FIXED_CHECK,
    FLASH,
    PRO,
    ApiError,
    has_exited,
    script_responses,
    wait_until,
)

KILL_COUNT = 50
DECIDED_STATES = ("passed", "failed")
FIX_CALL = ("write", {"file_path": "fixed", "content": "a + b"})


class Workload:
    """Performs write operations, and records which of them the sidecar acknowledged."""

    def __init__(self, dsh_environment, build_run_json, monkeypatch):
        self.dsh_environment, self.build_run_json, self.monkeypatch = dsh_environment, build_run_json, monkeypatch
        self.snapshots = SnapshotStore(Store(dsh_environment.store))
        self.counter = itertools.count(1)
        self.imported_run_ids, self.session_ids, self.decided_trials = [], [], {}
        self.saved_max = self.sent_max = self.resuming_sidecar_pid = 0
        self.baseline = dsh_environment.record_baseline()
        dsh_environment.set_checks(self.baseline, {**FIXED_CHECK, "path": "fixed"})
        self.edited_run = dsh_environment.record_baseline()
        self.job_id = dsh_environment.start_job(self.baseline, variants=[FLASH, PRO], repeats=100, concurrency=2)
        dsh_environment.call_api(f"jobs/{self.job_id}/cancel", {})
        dsh_environment.wait_for_job(self.job_id)

    def import_run(self):
        run = self.build_run_json(next(self.counter), final_text="long " * 20_000)
        self.imported_run_ids.append(self.dsh_environment.call_api("import", run)["runs"][0]["id"])

    def edit_checks(self):
        self.sent_max = next(self.counter)
        self.dsh_environment.set_checks(self.edited_run, {"type": "max-tool-calls", "max": self.sent_max})
        self.saved_max = self.sent_max

    def create_snapshots(self):
        project = self.dsh_environment.create_project(
            BROKEN_PROJECT | {f"data/{index}": os.urandom(5000).hex() for index in range(100)}
        )
        self.session_ids.append(self.dsh_environment.create_session(project, "Fix it."))

    def collect_garbage(self):
        with self.monkeypatch.context() as patch:
            patch.setattr(builder, "time", SimpleNamespace(time_ns=lambda: 10**18))  # Older than the retention period.
            self.snapshots.create(
                self.dsh_environment.create_project({f"old/{index}": os.urandom(50_000).hex() for index in range(20)})
            )
        self.dsh_environment.call_api("storage/gc", {})

    def advance_job(self):
        if self.dsh_environment.call_api(f"jobs/{self.job_id}")["state"] != "running":
            self.dsh_environment.call_api(f"jobs/{self.job_id}/resume", {})
            self.resuming_sidecar_pid = json.loads((self.dsh_environment.store / "sidecar.json").read_text())["pid"]
        request_count = len(self.dsh_environment.requests)
        wait_until(
            lambda: (
                len(self.dsh_environment.requests) > request_count
                or self.dsh_environment.call_api(f"jobs/{self.job_id}")["state"] != "running"
            )
        )

    def assert_no_data_loss(self):
        dsh_environment = self.dsh_environment
        if self.resuming_sidecar_pid == dsh_environment.get_sidecar_process().pid:
            # The shim queued this test's resume request, and delivered it to the restarted sidecar.
            dsh_environment.call_api(f"jobs/{self.job_id}/cancel", {})
            dsh_environment.wait_for_job(self.job_id)
        job = dsh_environment.call_api(f"jobs/{self.job_id}")
        assert job["state"] != "running"
        decided_trials = {
            trial["number"]: (trial["runId"], trial["attempts"])
            for trial in job["trials"]
            if trial["state"] in DECIDED_STATES
        }
        assert self.decided_trials.items() <= decided_trials.items()
        self.decided_trials = decided_trials
        for trial in job["trials"]:
            assert trial["state"] not in DECIDED_STATES or (trial["state"] == "passed") == (trial["variant"] == FLASH)
        listing = dsh_environment.call_api("runs", limit=100_000)
        assert not listing["problems"]
        assert {*self.imported_run_ids, *(run_id for run_id, _ in decided_trials.values())} <= {
            run["id"] for run in listing["runs"]
        }
        checks = dsh_environment.call_api(f"tasks/{self.edited_run['taskKey']}/checks")["checks"]
        assert self.saved_max <= (checks[0]["max"] if checks else 0) <= self.sent_max


@pytest.mark.timeout(900)  # Each kill restarts the sidecar, which is slow when other tests share the CPU.
def test_sidecar_kills_lose_no_acknowledged_write_and_cause_no_false_pass(dsh_environment, build_run_json, monkeypatch):
    dsh_environment.script = lambda request: (
        script_responses(FIX_CALL, "Done.") if request.model in FLASH else script_responses("No.")
    )(request)
    dsh_environment.start().wait_for_sidecar()
    workload, generator = Workload(dsh_environment, build_run_json, monkeypatch), random.Random(9)
    operations = itertools.cycle(
        [
            workload.import_run,
            workload.edit_checks,
            workload.create_snapshots,
            workload.collect_garbage,
            workload.advance_job,
        ]
    )

    def repeat_until_exit(operation, sidecar, durations):
        with suppress(ApiError, http.client.HTTPException, ConnectionError):
            while not has_exited(sidecar):
                start_time = time.monotonic()
                operation()
                durations.append(time.monotonic() - start_time)

    with ThreadPoolExecutor(1) as pool:
        for operation in itertools.islice(operations, KILL_COUNT):
            sidecar, durations = dsh_environment.get_sidecar_process(), []
            future = pool.submit(repeat_until_exit, operation, sidecar, durations)
            wait_until(lambda: durations or future.done())  # noqa: B023
            assert durations, future.exception()
            # Scaled by the measured duration, so that the kill can hit any point of the operation on any machine.
            time.sleep(generator.uniform(0, durations[0] * 1.5))
            sidecar.kill()
            future.result()
            dsh_environment.wait_for_sidecar(other_than=sidecar.pid)
            workload.assert_no_data_loss()

    assert workload.decided_trials
    for session_id in workload.session_ids:
        run = dsh_environment.record_session(session_id)
        assert [turn["reason"] for turn in run["turns"]] == ["completed"]
        if snapshot_id := run["files"]["start"]:
            assert len(workload.snapshots.list_paths(snapshot_id)) == 102
            assert workload.snapshots.get_path_kind(snapshot_id, "fixed") == "absent"
    with open_database(Store(dsh_environment.store)) as database:
        assert database.connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    dsh_environment.call_api("storage/gc", {})
    replay = dsh_environment.run_replay(workload.baseline)
    assert dsh_environment.run_cli("check", "--run", replay["id"]).returncode == 0
    assert len(list(dsh_environment.store.glob("sidecar-*"))) == 1
