"""The lifetime of a launched host and of its agents."""

import sys

import anyio
import psutil
import pytest

from agent_lab_sidecar.common.concurrency import open_background_group
from agent_lab_sidecar.common.errors import UnavailableError
from agent_lab_sidecar.dsh.executable import Executable, find_embedded_dsh
from agent_lab_sidecar.executors.host_connection import launch_headless_host
from agent_lab_sidecar.records.keys import Variant
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.trials.spec import Attempt, TrialSpec
from tests.support.dsh_environment import has_exited, respond_with_bash, script_responses, wait_until


async def test_launch_error_contains_the_output_of_the_process(store):
    dsh = Executable((sys.executable, "-c", "print('Invalid patch')"), embedded=False)
    with pytest.raises(UnavailableError) as exception_info:
        async with launch_headless_host(store, dsh=dsh):
            pass
    message = exception_info.value.message
    assert (message.code, message.parameters) == ("dsh.launch-failed", {"output": "Invalid patch"})


async def test_cancellation_closes_the_agent_and_then_stops_the_host(dsh_environment):
    dsh_environment.script = script_responses(respond_with_bash("touch started; sleep 60"))
    store, attempt = Store(dsh_environment.store), Attempt("job", "attempt")
    trial = TrialSpec(
        kind="replay",
        task_key="task",
        title="Sleep",
        variant=Variant("deepseek-official", "deepseek-flash", preset="standard"),
        prompts=("Sleep.",),
        start_snapshot=SnapshotStore(store).create(dsh_environment.create_project()),
    )
    options = {"dsh": find_embedded_dsh(), "home": dsh_environment.home, "environment": dsh_environment.env}
    existing_processes, host_processes = set(psutil.Process().children(recursive=True)), set()

    async def cancel_during_tool_call(scope):
        while not (store.replays_directory / "attempt" / "workspace" / "started").exists():
            await anyio.sleep(0.05)
        host_processes.update(set(psutil.Process().children(recursive=True)) - existing_processes)
        scope.cancel()

    async with open_background_group() as task_group:
        task_group.start_soon(cancel_during_tool_call, task_group.cancel_scope)
        async with launch_headless_host(store, **options) as connection:
            try:
                await connection.runner.execute_trial(trial, attempt)
            finally:
                with anyio.CancelScope(shield=True):
                    log = await connection.host.read_log(attempt.session_id)

    assert '"reason":{"kind":"aborted","reason":{"kind":"user"}}' in log
    assert host_processes
    wait_until(lambda: all(map(has_exited, host_processes)), 5)
    assert not list(dsh_environment.home.glob(".agent-lab-host-*"))
