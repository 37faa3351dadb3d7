"""Suites and replays on a real Dask cluster on loopback."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from agent_lab_sidecar import __version__
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.check_files import get_checks_path, get_evidence_directory, read_evidence
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.suite.helpers import (
    FIXED_CHECK,
    FLASH,
    PRO,
    TASK,
    commit_all,
    list_outcomes,
    list_processes,
    start_suite_process,
    write_files,
    write_suite,
)
from tests.suite.test_launching import create_marking_patch
from tests.suite.test_suite_jobs import EXAMPLE_SUITE, PLUGIN_FILES, get_session_ids, list_files_containing
from tests.support import dsh_environment as environments
from tests.support.directories import list_changes
from tests.support.dsh_environment import (
    API_KEY,
    BROKEN_PROJECT,
    create_environment,
    fix_with_flash_only,
    respond_with_bash,
    script_responses,
    wait_until,
)

pytestmark = pytest.mark.dsh

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
COORDINATOR_API_KEY = "the-key-of-the-coordinator-0815"
COMMAND_CHECK = {"type": "command", "run": "sh check.sh && echo verified"}
# Dask executes a preload script twice, so the wrapper must be idempotent.
LOG_SNAPSHOT_IMPORTS = """
from agent_lab_sidecar.snapshots.store import SnapshotStore

original = SnapshotStore.original = getattr(SnapshotStore, "original", SnapshotStore.import_snapshots)
SnapshotStore.import_snapshots = lambda self, data: print("Snapshot imported.", flush=True) or original(self, data)
"""
OVERRIDE_VERSION = """
import agent_lab_sidecar

agent_lab_sidecar.__version__ = "0.6.0"
"""
BLOCK_WORKER_MODULE = """
import sys

sys.modules["agent_lab_sidecar.executors.dask_worker"] = None
"""


class DaskProcess(NamedTuple):
    process: subprocess.Popen
    address: str
    dsh_home: Path
    log_path: Path

    def count_snapshot_imports(self):
        return self.log_path.read_text().splitlines().count("Snapshot imported.")

    def is_source_of(self, request):
        """The system prompt names the trial's working directory, which is in the worker's DSH home."""
        return f"{self.dsh_home}/" in json.dumps(request.body)


class Cluster:
    """A scheduler and one worker. Each worker has a separate DSH home."""

    def __init__(self, dsh_environment, exit_stack):
        self.dsh_environment, self._process_count = dsh_environment, 0
        self.scheduler = exit_stack.enter_context(self._run_process("scheduler", ["--port", "0"], "Scheduler at"))
        self.address = self.scheduler.address
        self.worker = exit_stack.enter_context(self.run_worker())

    @contextmanager
    def run_worker(self, preload=LOG_SNAPSHOT_IMPORTS, **env):
        directory = str(self.dsh_environment.directory)
        options = [self.address, "--no-nanny", "--nthreads", "1", "--local-directory", directory, "--preload", preload]
        with self._run_process("worker", options, "Start worker at", **env) as worker:
            wait_until(lambda: "Registered to" in worker.log_path.read_text())
            yield worker
        wait_until(lambda: self._has_removed(worker))

    def run_cli(self, *args, **env):
        return self.dsh_environment.run_cli(*args, "--scheduler", self.address, **env)

    def _has_removed(self, worker):
        pattern = rf"Remove worker.*{re.escape(worker.address)}"
        return self.scheduler.process.poll() is not None or re.search(pattern, self.scheduler.log_path.read_text())

    @contextmanager
    def _run_process(self, role, options, address_label, **env):
        directory = self.dsh_environment.directory
        self._process_count += 1
        dsh_home = directory / f"{role}-{self._process_count}"
        log_path = dsh_home.with_suffix(".log")
        argv = [sys.executable, "-m", "dask", role, *options, *LOOPBACK_OPTIONS]
        env = self.dsh_environment.env | {"DSH_HOME": str(dsh_home)} | env
        with log_path.open("w") as log:
            process = subprocess.Popen(argv, env=env, cwd=directory, stdout=log, stderr=log)
        try:
            address = wait_until(lambda: re.search(rf"{address_label}: +(\S+)\s", log_path.read_text()))[1]
            yield DaskProcess(process, address, dsh_home, log_path)
        finally:
            process.kill()
            process.wait()


@contextmanager
def create_cluster():
    with create_environment() as dsh_environment, ExitStack() as exit_stack:
        yield Cluster(dsh_environment, exit_stack)


@pytest.fixture(scope="module")
def cluster():
    with create_cluster() as cluster:
        yield cluster


@pytest.fixture
def dsh_environment(cluster):
    cluster.dsh_environment.script = fix_with_flash_only
    cluster.dsh_environment.requests.clear()
    return cluster.dsh_environment


@pytest.fixture(scope="module")
def baselines(cluster):
    """Runs of separate tasks in the coordinator's store, by name. The DSH that recorded them has stopped."""
    dsh_environment, runs = cluster.dsh_environment, {}
    ignored_files = {
        "checked": {},
        "unchecked": {},
        "cache-only": {"__pycache__/calc.pyc": "bytecode"},
        "ignored": {"__pycache__/calc.pyc": "bytecode", "data.bin": "input"},
    }
    dsh_environment.script = fix_with_flash_only
    dsh_environment.start().wait_for_sidecar()
    for name, files in ignored_files.items():
        project = dsh_environment.create_project(BROKEN_PROJECT | {".gitignore": "__pycache__/\n*.bin\n"} | files)
        commit_all(project)
        runs[name] = dsh_environment.record_baseline(project=project)
    dsh_environment.set_checks(runs["checked"], FIXED_CHECK, COMMAND_CHECK)
    project = dsh_environment.create_project(BROKEN_PROJECT | {".gitignore": "*.bin", "data.bin": "input"})
    session_id = dsh_environment.create_session(project, "Fix calc.py, and wait for the specification.")
    dsh_environment.record_session(session_id)  # Waits for the snapshot after the turn.
    write_files(project, {"spec.txt": "edited"})
    dsh_environment.send_prompt(session_id, "Continue.")
    runs["edited"] = dsh_environment.record_session(session_id)
    checks = {"type": "file-exists", "path": "spec.txt"}, {"type": "changed-files", "allow": ["calc.py"]}
    dsh_environment.set_checks(runs["edited"], *checks)
    dsh_environment.stop()
    return runs


def summarize_replays(dsh_environment, output):
    """Return what the coordinator's store has for each trial of `output`, without ids, paths and durations."""
    store, summaries = Store(dsh_environment.store), []
    for trial in output["job"]["trials"]:
        run = store.read_run(trial["runId"])
        evidence = map(read_evidence, get_evidence_directory(store, run.id).glob("*.json"))
        check = dsh_environment.run_cli("check", "--run", run.id, "--json")
        summaries.append(
            {
                "trial": (trial["variant"], trial["state"], trial["tokens"], trial["calls"]),
                "run": (run.task_key, run.variant, run.final_text, [(call.name, call.outcome) for call in run.trace]),
                "changes": list_changes(SnapshotStore(store), run.files.start, run.files.end),
                "evidence": sorted((entry.exit_code, entry.output) for entry in evidence),
                "check_exit_code": check.returncode,
            }
        )
    return summaries


def test_dry_run_does_not_start_patches_on_workers(cluster, dsh_environment):
    marker = dsh_environment.directory / "marker"
    variants = {"next": FLASH | {"patches": ["patch.yml"]}}
    suite = write_suite(create_marking_patch(dsh_environment.directory / "dry", marker), variants=variants)
    result = cluster.run_cli("run", suite, "--dry-run")
    assert (result.returncode, marker.exists()) == (0, False), result.stderr
    assert "could not run here" not in result.stdout


def test_killed_worker_counts_each_trial_once_and_verdict_matches_local_run(cluster, dsh_environment):
    variants = {"current": FLASH, "next": PRO | {"patches": ["patch/advice.yml"]}}
    task = TASK | {"checks": [FIXED_CHECK, {"type": "command", "run": "sh check.sh"}], "setup": ["touch ready"]}
    # No other test has this file, so no worker has the start snapshot yet.
    directory = write_files(dsh_environment.directory / "killed", PLUGIN_FILES | {"project/unique.txt": "killed"})
    suite = write_suite(directory, repeats=3, variants=variants, tasks={"killed": task})
    killed, previous_import_count = threading.Event(), cluster.worker.count_snapshot_imports()

    def kill_worker_mid_trial(request):
        if request.step == 1 and second_worker.is_source_of(request) and not killed.is_set():
            killed.set()
            second_worker.process.kill()
            time.sleep(1)
        return fix_with_flash_only(request)

    dsh_environment.script = kill_worker_mid_trial
    with cluster.run_worker() as second_worker:
        remote = cluster.run_cli("run", suite, "--json", DEEPSEEK_API_KEY=COORDINATOR_API_KEY)
    requests = list(dsh_environment.requests)
    wait_until(lambda: not list_processes(dsh_environment), 20)
    (row,) = (row for row in dsh_environment.run_cli("matrix", "--json").json["tasks"] if row["name"] == "killed")
    local = dsh_environment.run_cli("run", suite, "--json")

    assert killed.is_set()
    assert f"Worker {second_worker.address} was lost" in remote.stderr
    assert cluster.worker.count_snapshot_imports() - previous_import_count == 1
    assert second_worker.count_snapshot_imports() == 1
    assert (remote.returncode, remote.json["tasks"]) == (local.returncode, local.json["tasks"])
    assert (remote.json["verdict"], list_outcomes(remote.json)) == ("failed", list_outcomes(local.json))
    assert len({request.session_id for request in requests}) == 6 + 1
    for request in requests:
        assert ("Leave the code" in json.dumps(request.body)) == (request.model == PRO["model"])
    assert [(cell["passed"], cell["total"]) for cell in row["cells"].values()] == [(3, 3), (0, 3)]
    assert list_files_containing(dsh_environment.directory, COORDINATOR_API_KEY) == []


def test_coordinator_budget_stops_trial_on_worker(cluster, dsh_environment):
    dsh_environment.script = lambda request: ModelResponse(calls=[respond_with_bash(f"sleep 0.2; echo {request.step}")])
    result = cluster.run_cli("run", write_suite(dsh_environment.directory / "budget"), "--max-tokens", 300, "--json")
    assert (result.returncode, result.json["state"]) == (2, "out-of-budget")
    assert result.json["spentTokens"] == 110 * len(dsh_environment.requests) <= 550
    assert list_processes(dsh_environment) == []


def test_suite_recordings_are_sent_to_workers(cluster, dsh_environment):
    result = cluster.run_cli("run", EXAMPLE_SUITE, "--recorded-model", "--variant", "next")
    assert (result.returncode, dsh_environment.requests) == (0, [])


def test_workers_stop_trials_when_coordinator_is_killed(cluster, dsh_environment):
    dsh_environment.script = lambda request: ModelResponse(calls=[respond_with_bash(f"sleep 1; echo {request.step}")])
    suite = write_suite(dsh_environment.directory / "orphaned")
    coordinator = start_suite_process(dsh_environment, suite, "--scheduler", cluster.address)
    wait_until(lambda: dsh_environment.requests)
    coordinator.kill()
    coordinator.communicate()
    assert list_processes(dsh_environment)
    wait_until(lambda: not list_processes(dsh_environment), 45)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"project/.env": "A=1"}, "are not sent to workers: .env."),
        ({"patch/plugin/text.mjs": f"export const text = '{API_KEY}'"}, "text.mjs contains a secret."),
    ],
    ids=["key-file", "secret-in-patch"],
)
def test_suite_with_secrets_is_rejected(cluster, dsh_environment, tmp_path, files, expected_message):
    variants = {"v": FLASH | {"patches": ["patch/advice.yml"]}}
    result = cluster.run_cli("run", write_suite(write_files(tmp_path, PLUGIN_FILES | files), variants=variants))
    assert (result.returncode, dsh_environment.requests) == (2, [])
    assert expected_message in result.stderr


def test_live_replay_on_cluster_matches_local_replay(cluster, baselines, dsh_environment):
    variant_options = ["--variant", environments.FLASH, "--variant", environments.PRO]
    arguments = ["replay", baselines["checked"]["id"], *variant_options, "--json"]

    remote = cluster.run_cli(*arguments, DEEPSEEK_API_KEY="")

    assert remote.returncode == 0, remote.stderr
    assert set(map(cluster.worker.is_source_of, dsh_environment.requests)) == {True}
    fixed, unfixed = summaries = summarize_replays(dsh_environment, remote.json)
    assert (fixed["trial"], fixed["check_exit_code"]) == ((environments.FLASH, "passed", 440, 3), 0)
    assert (unfixed["trial"], unfixed["check_exit_code"]) == ((environments.PRO, "failed", 330, 2), 1)
    assert (fixed["changes"], unfixed["changes"]) == ({"calc.py": "changed"}, {})
    assert (0, "verified") in [(exit_code, output.strip()) for exit_code, output in fixed["evidence"]]
    assert (1, "") in unfixed["evidence"]
    assert summaries == summarize_replays(dsh_environment, dsh_environment.run_cli(*arguments).json)


def test_recorded_replay_on_cluster_matches_local_replay(cluster, baselines, dsh_environment):
    arguments = ["replay", baselines["checked"]["id"], "--recorded-model", "--json"]

    remote = cluster.run_cli(*arguments)

    assert remote.returncode == 0, remote.stderr
    assert Path(remote.json["runs"][0]["cwd"]).is_relative_to(cluster.worker.dsh_home)
    (summary,) = summarize_replays(dsh_environment, remote.json)
    assert (summary["trial"][1:], summary["check_exit_code"]) == (("passed", 0, 3), 0)
    assert summary["changes"] == {"calc.py": "changed"}
    assert (0, "verified") in [(exit_code, output.strip()) for exit_code, output in summary["evidence"]]
    assert [summary] == summarize_replays(dsh_environment, dsh_environment.run_cli(*arguments).json)
    assert dsh_environment.requests == []


@pytest.mark.parametrize("job_type", ["replay", "suite"])
def test_local_job_resumes_on_cluster(cluster, baselines, dsh_environment, job_type):
    if job_type == "replay":
        arguments = ["replay", baselines["checked"]["id"], "--concurrency", 1]
    else:
        arguments = ["run", write_suite(dsh_environment.directory / "resumed", concurrency=1)]
    dsh_environment.run_cli(*arguments, "--repeats", 2, "--max-tokens", 600)
    stopped = dsh_environment.run_cli("jobs", "--json").json["jobs"][0]
    assert (stopped["kind"], stopped["state"], stopped["trials"][0]["state"]) == (job_type, "out-of-budget", "passed")
    dsh_environment.requests.clear()

    result = cluster.run_cli("jobs", stopped["id"], "--resume", "--max-tokens", 5000, "--json")

    assert result.returncode == 0, result.stderr
    job = result.json["job"]
    assert (job["id"], job["state"], job["spentTokens"]) == (stopped["id"], "finished", stopped["spentTokens"] + 440)
    assert (job["trials"][0], job["trials"][1]["state"]) == (stopped["trials"][0], "passed")
    assert [run["id"] for run in result.json["runs"]] == [trial["runId"] for trial in job["trials"]]
    assert len(get_session_ids(dsh_environment)) == 1
    assert all(map(cluster.worker.is_source_of, dsh_environment.requests))


def test_replay_with_ignored_files_is_rejected(cluster, baselines, dsh_environment):
    result = cluster.run_cli("replay", baselines["ignored"]["id"], "--json")
    assert (result.returncode, dsh_environment.requests) == (2, [])
    assert result.json["error"]["messageCode"] == "executors.ignored-files"
    assert "are not sent to workers: data.bin." in result.stderr


def test_replay_with_ignored_files_and_setup_applies_the_user_edit_on_the_worker(cluster, baselines, dsh_environment):
    baseline = baselines["edited"]
    assert baseline["files"]["userEdits"][0]["changes"] == [{"path": "spec.txt", "kind": "added"}]
    result = cluster.run_cli("replay", baseline["id"], "--setup", "touch data.bin", "--json")
    assert [trial["state"] for trial in result.json["job"]["trials"]] == ["passed"], result.stderr


def test_replay_with_only_ignored_caches_is_accepted(cluster, baselines, dsh_environment):
    baseline = baselines["cache-only"]
    assert SnapshotStore(Store(dsh_environment.store)).list_ignored_paths(baseline["files"]["start"])
    result = cluster.run_cli("replay", baseline["id"], "--json")
    assert result.returncode == 0, result.stderr
    assert [trial["state"] for trial in result.json["job"]["trials"]] == ["passed"]


def test_replay_with_unapproved_commands_is_rejected(cluster, baselines, dsh_environment, tmp_path):
    baseline, source = baselines["unchecked"], Store(tmp_path / "source")
    source.write_run(Store(dsh_environment.store).read_run(baseline["id"]))
    checks_path = get_checks_path(source, baseline["taskKey"])
    write_files(checks_path.parent, {checks_path.name: json.dumps({"checks": [COMMAND_CHECK]})})
    assert dsh_environment.run_cli("import", source.root).returncode == 0

    result = cluster.run_cli("replay", baseline["id"], "--json")

    assert (result.returncode, dsh_environment.requests) == (2, [])
    error = result.json["error"]
    assert error["messageCode"] == "executors.unapproved-commands"
    assert error["parameters"] == {"task_key": baseline["taskKey"]}
    # Importing the checks file by name approves its commands.
    assert dsh_environment.run_cli("import", checks_path).returncode == 0
    assert cluster.run_cli("replay", baseline["id"], "--dry-run").returncode == 0


@pytest.mark.parametrize(
    ("worker_options", "expected_message"),
    [
        # Releases up to 0.6.0 do not have the module whose functions the coordinator calls.
        ({"preload": OVERRIDE_VERSION + BLOCK_WORKER_MODULE}, f"Expected Agent Lab {__version__}, found 0.6.0."),
        ({"preload": BLOCK_WORKER_MODULE}, "An import failed"),
        ({"DEEPSEEK_API_KEY": ""}, "Provider deepseek-official has no API key"),
    ],
    ids=["other-version", "missing-module", "no-api-key"],
)
def test_misconfigured_worker_is_reported_by_address(
    cluster, baselines, dsh_environment, worker_options, expected_message
):
    with cluster.run_worker(**worker_options) as worker:
        result = cluster.run_cli("replay", baselines["checked"]["id"])
    assert (result.returncode, dsh_environment.requests) == (2, [])
    assert f"Worker {worker.address}: {expected_message}" in result.stderr
    assert list_processes(dsh_environment) == []


def test_misconfigured_worker_that_joins_during_job_gets_no_trials(cluster, baselines, dsh_environment, tmp_path):
    rejected, log_path = threading.Event(), tmp_path / "coordinator.log"
    dsh_environment.script = lambda request: rejected.wait(120) and fix_with_flash_only(request)
    arguments = ["replay", baselines["checked"]["id"], "--repeats", "2", "--scheduler", cluster.address]
    arguments += ["--concurrency", "2"]  # The second trial waits for a worker, and so finds the new one.
    with log_path.open("w") as log:
        coordinator = subprocess.Popen(
            [*dsh_environment.command, *arguments], env=dsh_environment.env, stdout=log, stderr=log
        )
    with ExitStack() as exit_stack:
        exit_stack.callback(coordinator.kill)
        exit_stack.callback(rejected.set)
        wait_until(lambda: dsh_environment.requests)
        worker = exit_stack.enter_context(cluster.run_worker(OVERRIDE_VERSION))
        wait_until(lambda: f"Worker {worker.address} gets no trials. Expected Agent Lab" in log_path.read_text())
        rejected.set()
        assert coordinator.wait(120) == 0, log_path.read_text()
    assert len(get_session_ids(dsh_environment)) == 2
    assert all(map(cluster.worker.is_source_of, dsh_environment.requests))


def test_job_interrupted_by_scheduler_loss_resumes_locally():
    with create_cluster() as cluster:
        dsh_environment = cluster.dsh_environment
        dsh_environment.script = script_responses(respond_with_bash("sleep 60"))
        suite = write_suite(dsh_environment.directory / "suite")
        coordinator = start_suite_process(dsh_environment, suite, "--scheduler", cluster.address)
        wait_until(lambda: dsh_environment.requests)
        cluster.scheduler.process.kill()
        report = json.loads(coordinator.communicate(timeout=90)[0])
        assert (coordinator.returncode, report["state"]) == (2, "interrupted")
        dsh_environment.script = fix_with_flash_only
        assert dsh_environment.run_cli("run", suite, "--resume", report["job"]).returncode == 0
