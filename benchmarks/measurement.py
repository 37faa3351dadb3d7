"""Timers, the benchmark context, and the rows of the result table."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

from agent_lab_sidecar.store.store import Store

TABLE_HEADER = """\
| Benchmark | Agent Lab | Reference | Ratio | Threshold | Goal | Status |
|---|--:|--:|--:|--:|--:|---|"""


class Target(NamedTuple):
    """A score that misses `threshold` fails the benchmark. `goal` is only reported."""

    threshold: float
    goal: float | None = None


class Measurement(NamedTuple):
    """One table row. Without a `reference`, `target` is an upper bound on `value` itself."""

    name: str
    value: float
    reference: float | None = None
    target: Target | None = None
    unit: str = "ms"
    is_overhead: bool = False
    """The ratio is `value / reference`, so lower is better. Otherwise it is the speedup, `reference / value`."""

    @property
    def score(self):
        """The number that `target` applies to."""
        if self.reference is None:
            return self.value
        return self.value / self.reference if self.is_overhead else self.reference / self.value

    @property
    def status(self):
        """`goal met`, `passed` or `failed`, or an empty string without a target."""
        if not self.target:
            return ""
        higher_is_better = self.reference is not None and not self.is_overhead
        meets_threshold, meets_goal = (
            bound is not None and (self.score >= bound if higher_is_better else self.score <= bound)
            for bound in self.target
        )
        return "goal met" if meets_goal else "passed" if meets_threshold else "failed"

    def format_row(self):
        """Return the Markdown row for `TABLE_HEADER`."""
        bounds = self.target or (None, None)
        if self.reference is None:
            cells = ["", "", *map(self._format_amount, bounds)]
        else:
            decimals = 2 if self.score < 3 else 1 if self.score < 100 else 0
            cells = [
                self._format_amount(self.reference),
                f"{self.score:,.{decimals}f}× {'as long' if self.is_overhead else 'as fast'}",
                *("" if bound is None else f"{bound:g}×" for bound in bounds),
            ]
        return "| " + " | ".join([self.name, self._format_amount(self.value), *cells, self.status]) + " |"

    def _format_amount(self, value):
        return "" if value is None else f"{value:,.{int(abs(value) < 20)}f} {self.unit}"


class BenchmarkContext(NamedTuple):
    """The options and the temporary directory of one benchmark group."""

    directory: Path
    seed: int
    scale: float
    shapes: tuple[str, ...]
    sample_count: int

    def create_random(self, *purpose):
        """Return a generator that depends only on the seed and `purpose`."""
        return Random(f"{self.seed} {purpose}")

    def scale_count(self, large_count):
        """Return `large_count`, which is for the large size, scaled to the selected size."""
        return max(round(large_count * self.scale), 1)

    def get_store(self, name):
        """Return the store in the DSH home `name`."""
        return Store(self.directory / name / "agent-lab")

    def measure_medians(self, *samplers, sample_multiplier=1):
        """Return the median of each of `samplers`, which return milliseconds, or None if they cannot run.

        The samplers are interleaved, so that a load spike affects them equally.
        """
        rounds = [[sampler() for sampler in samplers] for _ in range(self.sample_count * sample_multiplier)]
        return [None if None in samples else median(samples) for samples in zip(*rounds, strict=True)]


def time_call(function, *args):
    """Return the duration of `function(*args)` in milliseconds."""
    start_time = time.perf_counter()
    function(*args)
    return (time.perf_counter() - start_time) * 1000


def measure_memory(name, process, max_megabytes=None):
    """Measure the resident set size of `process`."""
    return Measurement(name, process.memory_info().rss / 1e6, target=max_megabytes and Target(max_megabytes), unit="MB")


def measure_max_latency(workload_name, send_request, run_workload):
    """Measure the maximum duration of `send_request`, which is called repeatedly during `run_workload`."""
    with ThreadPoolExecutor(1) as pool:
        workload, latencies = pool.submit(run_workload), []
        while not (latencies and workload.done()):
            latencies.append(time_call(send_request))
            time.sleep(0.005)
        workload.result()
    return Measurement(f"Max latency of a small request during {workload_name}", max(latencies), target=Target(100))
