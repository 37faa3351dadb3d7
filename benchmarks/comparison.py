"""Benchmarks the comparison of two long runs."""

from benchmarks.inputs import create_comparison_runs
from benchmarks.measurement import Measurement, Target, measure_memory
from benchmarks.processes import start_server, time_cli, time_reference


def run_benchmarks(context):
    """Yield the measurements of this group."""
    for shape in context.shapes:
        store = context.get_store(shape)
        baseline, edited, replayed, unrelated = create_comparison_runs(context, store, shape)
        for label, candidate, target in (
            ("10% edits", edited, Target(10, 20)),
            ("10% edits, in another directory", replayed, Target(10, 20)),
            ("unrelated", unrelated, Target(3, 5)),
        ):
            yield from _measure_pair(context, store, f"{label}, {shape}", baseline, candidate, target)
        with start_server(store) as server:
            yield server.measure_max_latency(f"a comparison, {shape}", f"compare?a={baseline.id}&b={unrelated.id}")
            yield measure_memory(f"Memory after that comparison, {shape}", server.process)


def _measure_pair(context, store, label, baseline, candidate, target):
    def time_first_request():
        with start_server(store) as server:
            return server.time_request(f"compare?a={baseline.id}&b={candidate.id}")

    http_ms, cli_ms, reference_ms = context.measure_medians(
        time_first_request,
        lambda: time_cli(store, "compare", baseline.id, candidate.id, "--json"),
        # At the tenfold size, the reference implementation's alignment table needs 20 GB.
        lambda: time_reference("align", baseline.log_path, candidate.log_path) if context.scale <= 1 else None,
    )
    name = f"Compare {context.scale_count(5000):,} calls per run, {label}"
    yield Measurement(f"{name}: first HTTP request", http_ms, reference_ms, target)
    yield Measurement(f"{name}: CLI process", cli_ms, reference_ms)
