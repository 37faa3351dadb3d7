"""Benchmarks snapshots and workspace copies. They have no command, so they are called in-process, as in a trial."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.snapshots.tree_builder import WriteBarrier
from agent_lab_sidecar.workspace.copies import create_copy, finalize_copy
from benchmarks.inputs import populate_workspace
from benchmarks.measurement import Measurement, Target, time_call
from benchmarks.processes import time_process


def run_benchmarks(context):
    """Yield the measurements of this group."""
    for shape in context.shapes:
        yield from _measure_shape(context, shape)


def _measure_shape(context, shape):
    workspace, store = context.directory / f"workspace-{shape}", context.get_store(shape)
    label = f"{context.scale_count(20_000):,} files, {shape}"
    populate_workspace(context, workspace, shape)
    snapshots = SnapshotStore(store)
    first_ms = time_call(snapshots.create, workspace)
    snapshot_id = snapshots.create(workspace)
    unchanged_ms, walk_ms = context.measure_medians(
        lambda: time_call(snapshots.create, workspace), lambda: time_call(_stat_tree, workspace), sample_multiplier=3
    )
    if shape == "realistic":
        yield _measure_subdirectory(context, snapshots, workspace / "package0", label)
    # Deleting a copy would slow down the next one, so each copy gets a new directory.
    destinations = (context.directory / f"copy-{shape}-{index}" for index in count())

    def time_restore():
        duration_ms = time_call(create_copy, store, snapshot_id, destination := next(destinations))
        finalize_copy(destination)
        return duration_ms

    restore_ms, cp_ms = context.measure_medians(
        time_restore, lambda: time_process("cp", "-a", workspace, next(destinations))
    )
    yield Measurement(f"Restore {label}", restore_ms, cp_ms, Target(1.5, 1), is_overhead=True)
    yield Measurement(f"Snapshot {label}: unchanged", unchanged_ms, walk_ms, Target(2, 1.2), is_overhead=True)
    yield Measurement(f"Snapshot {label}: initial", first_ms, cp_ms, is_overhead=True)


def _measure_subdirectory(context, snapshots, directory, label):
    """Measure how long a tool in `directory` must wait for the snapshot of its repository."""

    def time_until_writable():
        barrier = WriteBarrier()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(snapshots.create, directory, barrier=barrier).add_done_callback(lambda _: barrier.close())
            return time_call(barrier.release_when_stored)

    writable_ms, subdirectory_ms = context.measure_medians(
        time_until_writable, lambda: time_call(snapshots.create_exact, directory), sample_multiplier=3
    )
    return Measurement(
        f"Snapshot {label}: until a subdirectory is writable", writable_ms, subdirectory_ms, is_overhead=True
    )


def _stat_tree(directory):
    for entry in os.scandir(directory):
        entry.stat(follow_symlinks=False)
        if entry.is_dir(follow_symlinks=False) and entry.name != ".git":
            _stat_tree(entry.path)
