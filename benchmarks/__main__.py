"""Prints the measurements as a Markdown table. Exits with 1 if a measurement misses its threshold."""

import os
import platform
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import comparison, host, isolation, log_import, run_store, web_ui, workspaces
from benchmarks.inputs import SHAPES
from benchmarks.measurement import TABLE_HEADER, BenchmarkContext

GROUPS = {
    "compare": comparison.run_benchmarks,
    "store": run_store.run_benchmarks,
    "import": log_import.run_benchmarks,
    "workspace": workspaces.run_benchmarks,
    "ui": web_ui.run_benchmarks,
    "host": host.run_benchmarks,
    "isolation": isolation.run_benchmarks,
}
SCALES = {"small": 0.01, "large": 1, "tenfold": 10}


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
@click.option("--seed", default=1, show_default=True, help="The random seed of all inputs.")
@click.option("--size", type=click.Choice(list(SCALES)), default="large", show_default=True)
@click.option("--shape", "shapes", multiple=True, type=click.Choice(SHAPES), help="The input shape. Default: both.")
@click.option("--samples", default=3, show_default=True, type=click.IntRange(1), help="The median is reported.")
def main(groups, seed, size, shapes, samples):
    """Run the named benchmark groups, or all of them. Thresholds apply only to the large size."""
    print(f"Seed {seed}, {size}; {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}\n")
    print(TABLE_HEADER)
    # The system's temporary directory may be in memory, which would hide disk I/O.
    base_directory = Path.home() / ".cache" / "agent-lab-benchmarks"
    base_directory.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for name in groups or GROUPS:
        with tempfile.TemporaryDirectory(dir=base_directory) as directory:
            context = BenchmarkContext(Path(directory).resolve(), seed, SCALES[size], shapes or SHAPES, samples)
            for measurement in GROUPS[name](context):
                measurement = measurement if size == "large" else measurement._replace(target=None)
                print(measurement.format_row(), flush=True)
                has_failed |= measurement.status == "failed"
    sys.exit(has_failed)


main()
