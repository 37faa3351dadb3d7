"""Benchmarks short trials against the same trials without isolation, alternating in one host."""

import os
import time
from contextlib import ExitStack, nullcontext
from statistics import median
from types import SimpleNamespace
from unittest.mock import patch

import anyio

from agent_lab_sidecar.executors.host_connection import launch_headless_host
from agent_lab_sidecar.records.keys import Variant
from agent_lab_sidecar.records.replay import IsolationScope
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.trials import runner
from agent_lab_sidecar.trials.spec import Attempt, TrialSpec
from benchmarks.measurement import Measurement, Target
from tests.support.directories import commit_files
from tests.support.dsh_environment import BROKEN_PROJECT, FIX_PROMPT, create_environment

_WARM_UP_PAIRS = 5


def run_benchmarks(context):
    """Yield the measurements of this group."""
    with create_environment() as environment, patch.dict(os.environ, environment.env, clear=True):
        isolated_ms, reference_ms = anyio.run(_time_trials, environment, max(context.scale_count(100), 4))
    yield Measurement("Isolation of a short trial", isolated_ms, reference_ms, Target(1.05), is_overhead=True)


async def _time_trials(environment, pair_count):
    store, project = Store(), environment.create_project({})
    commit_files(project, BROKEN_PROJECT)
    trial = TrialSpec(
        kind="replay",
        task_key="task-benchmark",
        title="Benchmark",
        variant=Variant("deepseek-official", "deepseek-flash", "high", "standard"),
        prompts=(FIX_PROMPT,),
        start_snapshot=SnapshotStore(store).create(project),
    )
    durations_ms = {True: [], False: []}
    async with launch_headless_host(store) as connection:
        for index in range(2 * (_WARM_UP_PAIRS + pair_count)):
            is_isolated = index % 4 in (0, 3)  # The order alternates, because DSH slows down as sessions accumulate.
            with nullcontext() if is_isolated else _disable_isolation():
                start_time = time.perf_counter()
                result = await connection.runner.execute_trial(trial, Attempt("job-benchmark", f"trial-{index}"))
                durations_ms[is_isolated].append((time.perf_counter() - start_time) * 1000)
            assert result.status == "passed", result
            environment.requests.clear()
    return (median(durations_ms[is_isolated][_WARM_UP_PAIRS:]) for is_isolated in (True, False))


def _disable_isolation():
    async def skip_isolation(*_):
        view = SimpleNamespace(scope=IsolationScope())
        return SimpleNamespace(
            level=None, copy_view=view, agent_view=None, mcp_servers=(), find_problem=lambda *_: None
        )

    stack = ExitStack()
    stack.enter_context(patch.object(runner, "open_copy_sandbox", lambda *_: nullcontext()))
    stack.enter_context(patch.object(runner, "isolate_trial", skip_isolation))
    return stack
