import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_lab_sidecar.service import cleanup
from agent_lab_sidecar.snapshots.database import get_database_path, open_database
from tests.support.directories import posix_only, read_tree, write_files

SCRIPT_HEADER = """
import os, sys
from pathlib import Path
from agent_lab_sidecar.common.errors import LabError
from agent_lab_sidecar.service import cleanup
from agent_lab_sidecar.snapshots import gc
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.workspace.copies import create_copy, finalize_copy
store, project, pinned_id = Store(), Path(sys.argv[1]), sys.argv[2]
"""
SNAPSHOT_LOOP = """
cleanup._GRACE_NS = cleanup._DAY_NS = 0
gc._sleep_between_batches = lambda: None
print(flush=True)
while True:
    (project / "churn").write_bytes(os.urandom(2_000_000))
    directory = store.replays_directory / os.urandom(4).hex() / "workspace"
    create_copy(store, SnapshotStore(store).create(project), directory)
    finalize_copy(directory)
    cleanup.collect_garbage(store, dry_run=False, pinned=[pinned_id])
"""
FULL_DISK_TEMPLATE = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
try:
    {}
except LabError as error:
    print(error)
"""


@pytest.fixture
def pinned_id(project, snapshots):
    return snapshots.create(write_files(project, {f"d{n % 5}/f{n}": str(n) * 100 for n in range(50)}))


def read_snapshot_files(snapshots, snapshot_id):
    return {path: snapshots.read_file(snapshot_id, path) for path in snapshots.list_paths(snapshot_id)}


def test_database_stays_consistent_when_the_process_is_killed(
    project, store, snapshots, pinned_id, make_copy, monkeypatch
):
    rng, expected = random.Random(4), read_snapshot_files(snapshots, pinned_id)
    for _ in range(int(os.environ.get("AGENT_LAB_TEST_KILLS", 8))):
        with subprocess.Popen(
            [sys.executable, "-c", SCRIPT_HEADER + SNAPSHOT_LOOP, project, pinned_id], stdout=subprocess.PIPE
        ) as child:
            child.stdout.readline()
            time.sleep(rng.uniform(0, 0.25))
            assert child.poll() is None
            child.kill()
        with open_database(store) as database:
            assert database.connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert all(
            expected.items() <= read_snapshot_files(snapshots, snapshot_id).items()
            for snapshot_id in snapshots.list_ids()
        )
        assert snapshots.exists(pinned_id)
    monkeypatch.setattr(cleanup, "_GRACE_NS", 0)
    monkeypatch.setattr(cleanup, "_DAY_NS", 0)
    assert cleanup.collect_garbage(store, dry_run=False, pinned=[pinned_id]).used_bytes < 500_000
    assert os.listdir(store.replays_directory) == []
    assert read_tree(make_copy(snapshots.create(project))[0]) == read_tree(project)


def test_cleanup_truncates_the_database_after_an_interrupted_vacuum(store, snapshots, pinned_id):
    path, expected = get_database_path(store), read_snapshot_files(snapshots, pinned_id)
    original_size = path.stat().st_size
    with path.open("ab") as file:
        file.write(bytes(2**21))
    report = cleanup.collect_garbage(store, dry_run=False, pinned=[pinned_id])
    assert (report.used_bytes, report.freed_bytes) == (original_size, 2**21)
    assert read_snapshot_files(snapshots, pinned_id) == expected


@posix_only
@pytest.mark.parametrize(
    "action",
    ["SnapshotStore(store).create(project)", "create_copy(store, pinned_id, store.replays_directory / 't/workspace')"],
    ids=["snapshot", "copy"],
)
def test_full_disk_is_reported_and_damages_no_snapshot(project, store, snapshots, pinned_id, action):
    write_files(project, {"big": random.Random(1).randbytes(3_000_000)})
    if "copy" in action:
        pinned_id = snapshots.create(project)
    expected = read_snapshot_files(snapshots, pinned_id)
    stdout = subprocess.check_output(
        [sys.executable, "-c", SCRIPT_HEADER + FULL_DISK_TEMPLATE.format(action), project, pinned_id], text=True
    )
    assert "Check the free disk space" in stdout
    assert list(store.replays_directory.glob("*")) == []
    assert read_snapshot_files(snapshots, pinned_id) == expected
    assert len(snapshots.read_file(snapshots.create(project), "big")) == 3_000_000


def test_concurrent_snapshots_and_copies_in_a_new_store(project, snapshots, make_copy):
    write_files(project, {f"f{n}": str(n) for n in range(50)})
    with ThreadPoolExecutor(8) as pool:
        copies = list(pool.map(lambda _: read_tree(make_copy(snapshots.create(project))[0]), range(8)))
    assert copies == [read_tree(project)] * 8


def test_deleted_database_is_recreated(project, store, snapshots, pinned_id):
    expected = read_snapshot_files(snapshots, pinned_id)
    get_database_path(store).unlink()
    assert not snapshots.exists(pinned_id)
    assert read_snapshot_files(snapshots, snapshots.create(project)) == expected
