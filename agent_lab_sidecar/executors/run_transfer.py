"""Sends a finished run from a worker's store to the coordinator's, with only the files that it changed."""

from ..checks.base import EvidenceEntry
from ..common.codec import Record
from ..records.run import Run
from ..snapshots.store import SnapshotStore
from ..store.check_files import get_evidence_directory, get_evidence_path, read_evidence, write_evidence
from ..store.store import Store, require_safe_name


class RunPayload(Record, frozen=True):
    """A run with the texts, command results and snapshots that it refers to."""

    run: Run
    texts: dict[str, str]
    command_results: dict[str, EvidenceEntry]
    snapshots: bytes
    """The result of `SnapshotStore.export_snapshots`."""


def pack_run(store: Store, run_id: str, base_id: str) -> RunPayload:
    """Return the payload of the run `run_id`, for a receiver that already has the snapshot `base_id`."""
    run = store.read_run(run_id)
    command_results = {
        path.stem: result
        for path in get_evidence_directory(store, run_id).glob("*.json")
        if (result := read_evidence(path))
    }
    snapshots = SnapshotStore(store).export_snapshots(filter(None, (run.files.start, run.files.end)), base_id)
    return RunPayload(run, store.read_texts(run), command_results, snapshots)


def unpack_run(store: Store, payload: RunPayload) -> None:
    """Write `payload` to `store`. The run is written last, so that it never refers to missing data."""
    SnapshotStore(store).import_snapshots(payload.snapshots)
    for key, result in payload.command_results.items():
        write_evidence(get_evidence_path(store, payload.run.id, require_safe_name(key, "check key")), result)
    store.write_run(payload.run, payload.texts)
