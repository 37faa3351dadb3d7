"""The handlers that adapt an operation on runs or tasks to a route. Most operations need no adapter."""

from ..common.codec import StrictRecord
from ..compare.results import Comparison, FileDiff, RowDetail
from ..masking.masker import Masker
from ..records.summary import RunSummary
from ..runs import comparison, exporter
from ..runs import operations as run_operations
from ..runs.importer import ImportResult, import_bytes
from ..service.cleanup import CleanupReport, clean_store
from ..service.lab import Lab
from ..store.check_files import CheckList
from ..store.index import RunIndex
from ..tasks import operations as task_operations
from ..tasks.gate import GateReport, evaluate_gate
from ..tasks.operations import ChecksPreview, TaskChecks, TaskStartState
from .routing import Download
lazy from ..suite.promotion import build_suite_archive


class MoveRequest(StrictRecord, frozen=True):
    """Asks to move a run to another task."""

    task_key: str


class RenameRequest(StrictRecord, frozen=True):
    """Asks to name a task. An empty name removes the name."""

    name: str


class StartStateRequest(StrictRecord, frozen=True):
    """Asks to give a task the start state of one of its runs."""

    run_id: str


class UnsavedChecks(StrictRecord, frozen=True):
    """Checks to grade a run with, in place of its task's."""

    checks: CheckList


class ChecksEdit(UnsavedChecks, frozen=True):
    """Asks to replace a task's checks."""

    revision: str
    """The revision that was read. The edit is rejected if the checks have changed since."""


def import_file(index: RunIndex, masker: Masker, body: bytes, name: str = "upload") -> ImportResult:
    """Import the file in `body`, which messages call `name`."""
    return import_bytes(index.store, name, body, masker)


def export_run(index: RunIndex, run_id: str) -> Download:
    """Return `run_id` as an ATIF file."""
    return Download(f"{run_id}.atif.json", "application/json", exporter.export_run(index.store, run_id))


def move_run(index: RunIndex, run_id: str, body: MoveRequest) -> RunSummary:
    """Move `run_id` to the task in `body`."""
    return run_operations.move_run(index, run_id, body.task_key)


def preview_checks(index: RunIndex, run_id: str, body: UnsavedChecks) -> ChecksPreview:
    """Grade `run_id` with the checks in `body`, from stored evidence only."""
    return task_operations.preview_checks(index, run_id, body.checks)


async def collect_evidence(lab: Lab, run_id: str, body: UnsavedChecks) -> ChecksPreview:
    """Grade `run_id` with the checks in `body`, after collecting the evidence that is missing."""
    return await lab.collect_evidence(run_id, body.checks)


def check_run(
    index: RunIndex, run: str | None = None, task: str | None = None, variant: str | None = None
) -> GateReport:
    """Apply the gate to `run`, or to the latest run of `task` and `variant`."""
    return evaluate_gate(index, run_id=run, task_key=task, variant=variant)


def compare_runs(index: RunIndex, a: str, b: str) -> Comparison:
    """Compare the run `b` with the baseline `a`."""
    return comparison.compare_runs(index, a, b)


def compare_row(
    index: RunIndex, a: str, b: str, a_index: int | None = None, b_index: int | None = None, raw: bool = False
) -> RowDetail:
    """Return the diffs between the call `a_index` of `a` and `b_index` of `b`. With `raw`, nothing is normalized."""
    return comparison.get_row_detail(index, a, b, a_index, b_index, raw=raw)


def compare_file(index: RunIndex, masker: Masker, a: str, b: str, path: str) -> FileDiff:
    """Return the diff of the file `path` between the end states of `a` and `b`."""
    return comparison.get_file_diff(index, a, b, path, masker)


async def save_checks(lab: Lab, task_key: str, body: ChecksEdit) -> TaskChecks:
    """Replace the checks of `task_key` with those in `body`."""
    return await lab.save_checks(task_key, body.checks, body.revision)


def rename_task(index: RunIndex, task_key: str, body: RenameRequest) -> TaskChecks:
    """Give `task_key` the name in `body`."""
    return task_operations.rename_task(index, task_key, body.name)


def set_start_state(index: RunIndex, task_key: str, body: StartStateRequest) -> TaskStartState:
    """Give `task_key` the start state of the run in `body`."""
    return task_operations.set_start_state(index, task_key, body.run_id)


def export_suite(index: RunIndex, masker: Masker, task_key: str) -> Download:
    """Return a zip file with a new suite that contains `task_key`."""
    name, archive = build_suite_archive(index, masker, task_key)
    return Download(f"suite-{name}.zip", "application/zip", archive)


def get_storage(index: RunIndex) -> CleanupReport:
    """Return the disk usage of the store of `index`, and what cleanup would free."""
    return clean_store(index.store, dry_run=True)


def free_storage(index: RunIndex) -> CleanupReport:
    """Remove what the store of `index` no longer needs."""
    return clean_store(index.store, dry_run=False)
