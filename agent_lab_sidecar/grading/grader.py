"""Grades a stored run, and maintains its evidence cache."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from ..checks.base import CheckOutcome, EvidenceEntry, EvidenceRequest
from ..checks.evaluation import RunGrade, evaluate_checks
from ..checks.registry import Check
from ..records.faults import get_run_fault
from ..records.run import Run
from ..store.check_files import get_evidence_path, read_evidence, read_unapproved_keys, write_evidence
from ..store.store import Store
from .evidence import StoredEvidence
lazy from ..masking.masker import Masker
lazy from ..snapshots.store import SnapshotStore

MAX_STORED_OUTPUT_CHARS = 16_000


def grade_run(store: Store, run: Run, checks: Sequence[Check], workspace: Path | None = None) -> RunGrade:
    """Evaluate `checks` for `run` against the evidence in `store`, without collecting any.

    `workspace` replaces the run's directory for paths that no snapshot covers.
    """
    return evaluate_checks(checks, StoredEvidence(store, run, workspace))


def mask_details(store: Store, run: Run, grade: RunGrade) -> RunGrade:
    """Return `grade` with the secrets of `store` and `run` masked in its details, which quote the checks' fields."""
    masker = store.masker.with_runs(run)
    results = (replace(result, detail=masker.mask_all(result.detail)) for result in grade.results)
    return replace(grade, results=tuple(results))


def list_pending_requests(store: Store, run: Run, checks: Sequence[Check]) -> list[EvidenceRequest]:
    """Return the distinct requests of `checks` for `run` that are uncached, approved, and have snapshots in `store`."""
    if get_run_fault(run):
        return []
    requests = {request.key: request for check in checks for request in check.list_evidence_requests()}
    uncached_keys = [key for key in requests if read_evidence(get_evidence_path(store, run.id, key)) is None]
    if not uncached_keys:
        return []
    # A suite's checks come from the file that the user ran, which approves them.
    is_suite_run = run.replay and run.replay.kind == "suite"
    unapproved_keys = [] if is_suite_run else read_unapproved_keys(store, run.task_key)
    return [
        requests[key]
        for key in uncached_keys
        if key not in unapproved_keys and _has_snapshots(store, run, requests[key])
    ]


def store_outcomes(store: Store, run: Run, grade: RunGrade) -> None:
    """Cache the conclusive outcomes of `grade` that have a key in `store`. Unlike snapshots, they go with `run`."""
    for result in grade.results:
        if result.status != "could-not-run" and (key := result.check.outcome_key):
            entry = EvidenceEntry.from_outcome(CheckOutcome(result.ok, result.detail))
            write_evidence(get_evidence_path(store, run.id, key), entry)


def store_evidence(store: Store, masker: Masker, run: Run, request: EvidenceRequest, result: EvidenceEntry) -> None:
    """Cache `result` in `store` as the evidence for `request` and `run`, with only the end of its output.

    `masker` is applied before the truncation, which could split a secret.
    """
    result = masker.mask_all(result)
    if len(result.output) > MAX_STORED_OUTPUT_CHARS:
        result = replace(result, output=result.output[-MAX_STORED_OUTPUT_CHARS:], message=UNSET)
    write_evidence(get_evidence_path(store, run.id, request.key), result)


def _has_snapshots(store: Store, run: Run, request: EvidenceRequest) -> bool:
    snapshot_ids = request.list_required_snapshots(run.files)
    return all(snapshot_id and SnapshotStore(store).exists(snapshot_id) for snapshot_id in snapshot_ids)
