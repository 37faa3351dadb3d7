"""Benchmarks the matrix, the run list and the gate on a store with many runs."""

import json
import sys

from benchmarks.inputs import populate_store
from benchmarks.measurement import Measurement, Target, measure_memory
from benchmarks.processes import build_environment, start_server, time_cli, time_process, time_reference


def run_benchmarks(context):
    """Yield the measurements of this group."""
    with start_server(context.get_store("empty")) as server:
        yield measure_memory("Memory, idle `serve`", server.process, 80)
    for shape in context.shapes:
        yield from _measure_shape(context, shape)


def _measure_shape(context, shape):
    store, run_count = context.get_store(shape), context.scale_count(10_000)
    run = populate_store(context, store, shape)
    label = f"{run_count:,} runs, {shape}"
    indexing_ms = time_cli(store, "matrix", "--json")

    def time_first_request(path, *, wait_for_idle=True):
        with start_server(store, wait_for_idle=wait_for_idle) as server:
            return server.time_request(path)

    scan_ms, matrix_ms, run_list_ms, during_startup_ms = context.measure_medians(
        lambda: time_reference("scan", store.runs_directory),
        lambda: time_first_request("matrix"),
        lambda: time_first_request("runs"),
        lambda: time_first_request("matrix", wait_for_idle=False),
    )
    yield Measurement(f"Matrix, {label}: first HTTP request", matrix_ms, scan_ms, Target(50, 100))
    yield Measurement(f"Run list, {label}: first HTTP request", run_list_ms, scan_ms, Target(50, 100))
    with start_server(store) as server:
        assert json.loads(server.send_request("runs"))["total"] == run_count

        def time_request_after_write():
            store.write_run(run)
            return server.time_request("matrix")

        (after_write_ms,) = context.measure_medians(time_request_after_write)
        yield Measurement(f"Matrix, {label}: after a run file changed", after_write_ms, scan_ms)
        yield measure_memory(f"Memory, {label}", server.process, 200)
    yield Measurement(f"Matrix, {label}: during server start-up", during_startup_ms, scan_ms)
    (cli_ms,) = context.measure_medians(lambda: time_cli(store, "matrix", "--json"))
    yield Measurement(f"Matrix, {label}: CLI process", cli_ms, scan_ms)
    yield Measurement(f"Matrix, {label}: CLI process, building the index", indexing_ms, scan_ms)

    check_task_ms, check_run_ms, interpreter_ms = context.measure_medians(
        lambda: time_cli(store, "check", "--task", run.task_key, "--variant", run.variant),
        lambda: time_cli(store, "check", "--run", run.id),
        lambda: time_process(sys.executable, "-c", "import msgspec, click", env=build_environment(store)),
        sample_multiplier=5,
    )
    yield Measurement(f"`check --task`, {label}: CLI process", check_task_ms, scan_ms, Target(25, 40))
    yield Measurement(
        f"`check --run`, {shape}: CLI process", check_run_ms, interpreter_ms, Target(1.5, 1.2), is_overhead=True
    )
