"""The gate: selects one run, grades it by its task's checks, and reports one status."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..checks.evaluation import RunGrade
from ..checks.registry import Check
from ..common.codec import Record
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..grading.grader import grade_run, list_pending_requests
from ..records.placeholders import find_key_ids
from ..records.replay import IsolationLevel
from ..records.summary import FileProblem
from ..runs.search import get_age_ms
from ..store.check_files import decode_checks, get_checks_path, read_run_checks
from ..store.store import Store
from .checks_lookup import ChecksLookup
from .run_selection import RunSelector, SelectedRun, select_run
lazy from ..store.index import RunIndex


class GateVariant(Record, frozen=True):
    """The variant of the graded run."""

    key: str
    provider: str
    model: str
    effort: str | None


class GateReport(RunGrade, frozen=True):
    """The grade of the selected run."""

    ok: bool
    run_id: str
    task_key: str
    variant: GateVariant
    checks: tuple[Check, ...]
    age_ms: int | None
    """The time since the run's last activity. None if its source had no timestamps."""
    problems: tuple[FileProblem, ...]
    """The unreadable run files of other tasks that were found while selecting the run."""
    has_other_start_state: bool = False
    """Whether a task's latest run did not start from the task's start state."""
    isolation: IsolationLevel | None = None
    """That of the run, if it is a trial."""


class GatePaths(NamedTuple):
    """Paths that replace those of the default store, for example in a CI checkout."""

    runs_directory: Path | None = None
    checks_directory: Path | None = None
    checks_file: Path | None = None
    workspace: Path | None = None
    """Replaces the run's directory for paths that no snapshot covers."""


def evaluate_gate(
    index: RunIndex, *, run_id: str | None = None, task_key: str | None = None, variant: str | None = None
) -> GateReport:
    """Grade the run `run_id` in `index`, or the latest run of `task_key` and `variant`. No evidence is collected."""
    lookup = ChecksLookup([index.store])
    selected = select_run(index.store, RunSelector(run_id, task_key, variant), lookup, index)
    store, checks_key = lookup.find_checks(selected.run, task_key)
    return _build_report(store, selected, read_run_checks(store, selected.run, checks_key), None)


def run_gate(
    selector: RunSelector,
    paths: GatePaths,
    collect_evidence: Callable[[Store, str, Sequence[Check]], None],
    *,
    always_mask: bool,
) -> tuple[GateReport, Path]:
    """Grade the run that `selector` selects in `paths`. Return the masked report and the path of the checks file.

    `collect_evidence(store, run_id, checks)` is called first if a request is pending. Without `always_mask`, the
    report of a passed run that contains no placeholder is not masked.
    """
    store = Store(runs_directory=paths.runs_directory, checks_directory=paths.checks_directory)
    lookup = ChecksLookup(_list_checks_stores(store, paths))
    selected = select_run(store, selector, lookup)
    run, task_key = selected.run, selected.run.task_key
    if paths.checks_file:
        checks = _read_checks_file(paths.checks_file)
    else:
        store, task_key = lookup.find_checks(run, selector.task_key)
        checks = read_run_checks(store, run, task_key)
    if list_pending_requests(store, run, checks):
        collect_evidence(store, run.id, checks)
    report = _build_report(store, selected, checks, paths.workspace)
    # The report quotes the checks, but searching the workspace for secrets would double the time of a passing gate.
    if always_mask or not report.ok or find_key_ids(run):
        report = store.masker.with_runs(run).mask_all(report)
    return report, paths.checks_file or get_checks_path(store, task_key)


def _list_checks_stores(store: Store, paths: GatePaths) -> list[Store]:
    """Fall back to the `checks` directory next to the runs, so that a checkout's runs never pass as unchecked."""
    if not paths.runs_directory or paths.checks_directory:
        return [store]
    sibling_directory = store.runs_directory.resolve().parent / "checks"
    return [store, Store(runs_directory=store.runs_directory, checks_directory=sibling_directory)]


def _read_checks_file(path: Path) -> tuple[Check, ...]:
    try:
        return decode_checks(path.read_bytes(), str(path)).checks
    except OSError as error:
        raise InvalidInputError(Message("common.read-failed", path=path, reason=error.strerror)) from None


def _build_report(store: Store, selected: SelectedRun, checks: tuple[Check, ...], workspace: Path | None) -> GateReport:
    run = selected.run
    grade = grade_run(store, run, checks, workspace)
    return GateReport(
        status=grade.status,
        results=grade.results,
        unchecked=grade.unchecked,
        fault=grade.fault,
        ok=grade.status == "passed",
        run_id=run.id,
        task_key=run.task_key,
        variant=GateVariant(run.variant, run.fingerprint.provider, run.fingerprint.model, run.fingerprint.effort),
        checks=checks,
        age_ms=get_age_ms(run.session.updated_at),
        problems=tuple(selected.problems),
        has_other_start_state=selected.has_other_start_state,
        isolation=run.replay.isolation if run.replay else None,
    )
