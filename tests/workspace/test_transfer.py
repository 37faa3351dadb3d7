import random

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.checks.base import EvidenceEntry
from agent_lab_sidecar.common.errors import InvalidInputError, NotFoundError
from agent_lab_sidecar.executors.run_transfer import pack_run, unpack_run
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.snapshots.database import CHUNK_BYTES
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.check_files import get_evidence_path, read_evidence, write_evidence
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.workspace.copies import create_copy, finalize_copy
from tests.support.builders import build_run
from tests.support.directories import commit_files, list_changes, run_git, write_files

LARGE_DATA = random.Random(1).randbytes(CHUNK_BYTES + 10)
COMMAND_RESULT = EvidenceEntry(0, output="output")


@pytest.fixture
def worker_store(tmp_path):
    return Store(tmp_path / "worker")


@pytest.fixture
def start_id(project, snapshots, worker_store):
    """A snapshot with git history that both stores have."""
    commit_files(project, {".gitignore": "dist", "large": LARGE_DATA, "src/calc.py": "a - b"})
    snapshot_id = snapshots.create(project)
    SnapshotStore(worker_store).import_snapshots(snapshots.export_snapshots([snapshot_id]))
    return snapshot_id


@pytest.fixture
def end_id(worker_store, start_id):
    """The end snapshot of a trial on the worker, whose copy still exists."""
    directory = worker_store.replays_directory / "trial" / "workspace"
    create_copy(worker_store, start_id, directory)
    write_files(directory, {"large": LARGE_DATA + b"appended", "src/calc.py": "a + b", "dist/out": ""})
    finalize_copy(directory)
    return SnapshotStore(worker_store).create(directory)


@pytest.fixture
def payload(worker_store, start_id, end_id):
    run = build_run(files=RunFiles(start_id, end_id, ()))
    worker_store.write_run(run)
    write_evidence(get_evidence_path(worker_store, run.id, "key"), COMMAND_RESULT)
    return pack_run(worker_store, run.id, start_id)


def test_run_payload_has_only_the_chunks_that_the_base_does_not(store, snapshots, start_id, end_id, payload):
    unpack_run(store, payload)

    assert len(payload.snapshots) < 5_000
    assert store.read_run(payload.run.id) == payload.run
    assert read_evidence(get_evidence_path(store, payload.run.id, "key")) == COMMAND_RESULT
    assert list_changes(snapshots, start_id, end_id) == {"large": "changed", "src/calc.py": "changed"}
    assert snapshots.read_file(end_id, "large") == LARGE_DATA + b"appended"


def test_end_snapshot_is_remote_even_with_the_same_hostname(store, end_id, payload, make_copy):
    unpack_run(store, payload)

    copy, record = make_copy(end_id)

    assert (record.copied_paths, record.missing) == ((), ("dist",))
    assert run_git(copy, "log", "--format=%s") == "Start state"


def test_run_without_snapshots_needs_no_base_in_the_receiving_store(worker_store, start_id, tmp_path):
    worker_store.write_run(run := build_run())
    receiver = Store(tmp_path / "receiver")

    unpack_run(receiver, pack_run(worker_store, run.id, start_id))

    assert receiver.read_run(run.id) == run


def test_transfer_is_rejected_without_its_base(payload, tmp_path):
    snapshots = SnapshotStore(Store(tmp_path / "receiver"))
    with pytest.raises(NotFoundError):
        snapshots.import_snapshots(payload.snapshots)
    assert snapshots.list_ids() == set()


def test_damaged_transfer_is_rejected_and_writes_nothing(store, snapshots, start_id, payload):
    data, rng = payload.snapshots, random.Random(2)
    damaged_versions = [b"", data[:-1], data + b"\0", data.replace(b"a + b", b"a * b")]
    for offset in [*range(10), *rng.sample(range(len(data)), 150)]:
        damaged_versions.append(data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :])

    for damaged in damaged_versions:
        with pytest.raises(InvalidInputError):
            unpack_run(store, replace(payload, snapshots=damaged))

    assert snapshots.list_ids() == {start_id}
    assert not store.get_run_path(payload.run.id).exists()


@pytest.mark.parametrize("field", ["run id", "run id without results", "evidence key"])
def test_unpack_run_rejects_unsafe_names(store, payload, tmp_path, field):
    if field == "evidence key":
        payload = replace(payload, command_results={"../escaped": COMMAND_RESULT})
    else:
        command_results = payload.command_results if field == "run id" else {}
        payload = replace(payload, run=replace(payload.run, id="../escaped"), command_results=command_results)

    with pytest.raises(InvalidInputError, match=r"\.\./escaped"):
        unpack_run(store, payload)

    assert list(tmp_path.rglob("escaped*")) == []


def test_several_snapshots_share_their_chunks_in_one_transfer(project, snapshots, worker_store):
    write_files(project, {"large": LARGE_DATA})
    snapshot_ids = [snapshots.create(write_files(project, {"version": version})) for version in "12"]

    data = snapshots.export_snapshots(snapshot_ids)

    receiver = SnapshotStore(worker_store)
    assert len(data) < len(LARGE_DATA) + 5_000
    assert receiver.import_snapshots(data) == sorted(snapshot_ids)
    assert [receiver.read_file(snapshot_id, "version") for snapshot_id in snapshot_ids] == [b"1", b"2"]
