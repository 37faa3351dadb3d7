"""Reads, saves and previews a task's name and checks, and sets its start state."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from msgspec import field

from ..checks.base import EvidenceRequest, InconclusiveCheckError
from ..checks.evaluation import RunGrade, evaluate_checks
from ..checks.registry import Check
from ..checks.reply import COMPLETED
from ..common.codec import Record, encode_json
from ..common.errors import ConflictError, InvalidInputError
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
from ..grading.evidence import StoredEvidence
from ..grading.grader import grade_run
from ..records.files import RunFiles
from ..records.run import Run, Session, Stats, Turn
from ..records.summary import FileProblem
from ..snapshots.store import SnapshotStore
from ..store.check_files import (
    decode_checks,
    get_checks_path,
    read_checks,
    read_checks_bytes,
    set_unapproved_checks,
    write_checks,
)
from ..store.index import RunIndex
from ..store.write_lock import lock_store
from ..workspace.start_states import StartStates, find_baseline

_MAX_NAME_CHARS = 200


class TaskChecks(Record, frozen=True):
    """A task's name and checks, for editing."""

    task_key: str
    name: str | None
    checks: tuple[Check, ...]
    revision: str
    """A digest of the checks. Saving requires the revision that was read."""
    problem: FileProblem | None = None
    """Why the checks file is invalid. Saving with this revision replaces the file."""


class ChecksPreview(Record, frozen=True):
    """The results of unsaved checks."""

    grade: RunGrade = field(name="judgement")
    idle: RunGrade
    """The grade of an agent that does nothing. If it passes, the checks cannot show that the task was done."""


class TaskStartState(Record, frozen=True):
    """The start state of a task."""

    task_key: str
    replay_from: str
    """The run that replays of the task start from."""


def read_task_checks(index: RunIndex, task_key: str) -> TaskChecks:
    """Return the name and the checks of `task_key` in `index`. An invalid checks file is returned as a problem."""
    path = get_checks_path(index.store, task_key)
    data = read_checks_bytes(index.store, task_key)
    try:
        checks_file = decode_checks(b"[]" if data is None else data, str(path))
    except InvalidInputError as error:
        problem = FileProblem(str(path), error.message, error.remedy, task_key)
        return TaskChecks(task_key, None, (), compute_hex_digest(data or b"")[:16], problem)
    return _build_task_checks(task_key, checks_file.name, checks_file.checks)


def save_checks(index: RunIndex, task_key: str, checks: Sequence[Check], revision: str) -> TaskChecks:
    """Save and approve `checks` for `task_key` in `index`. Raise ConflictError unless `revision` is current."""
    # Struct constructors do not validate, and a file that cannot be decoded must never be written.
    checks = decode_checks(encode_json(checks), "checks").checks
    with lock_store(index.store):
        current = read_task_checks(index, task_key)
        if current.revision != revision:
            raise ConflictError(Message("tasks.stale-revision", task_key=task_key))
        _update_checks_file(index, task_key, current.name, checks)
        set_unapproved_checks(index.store, task_key, ())
    return _build_task_checks(task_key, current.name, checks)


def rename_task(index: RunIndex, task_key: str, name: str) -> TaskChecks:
    """Set the `name` of `task_key` in `index`. An empty `name` removes it."""
    name = " ".join(name.split())
    if len(name) > _MAX_NAME_CHARS:
        raise InvalidInputError(Message("tasks.name-too-long", length=len(name), max_length=_MAX_NAME_CHARS))
    with lock_store(index.store):
        checks = read_checks(index.store, task_key).checks
        _update_checks_file(index, task_key, name or None, checks)
    return _build_task_checks(task_key, name or None, checks)


def _update_checks_file(index: RunIndex, task_key: str, name: str | None, checks: tuple[Check, ...]) -> None:
    """Write `name` and `checks`, with the project and the definition that they are for."""
    runs = index.get_listing().by_task.get(task_key, [])
    project = next((run.project for run in reversed(runs) if run.project), None)
    definition = next((run.definition for run in runs if run.definition), None)
    with suppress(InvalidInputError):
        stored = read_checks(index.store, task_key)
        project, definition = project or stored.project, stored.definition or definition
    write_checks(index.store, task_key, name, checks, project=project, definition=definition)


def set_start_state(index: RunIndex, task_key: str, run_id: str) -> TaskStartState:
    """Make the start files and the user edits of the run `run_id` the start state of its task `task_key` in `index`."""
    store, run = index.store, index.store.read_summary(run_id)
    runs = index.get_listing().by_task.get(task_key, [])
    if not any(other.id == run_id for other in runs):
        raise InvalidInputError(Message("tasks.run-of-other-task", run_id=run_id, task_key=task_key))
    if run.definition or (run.replay and run.replay.kind == "suite"):
        raise InvalidInputError(Message("tasks.start-state-of-suite", task_key=task_key))
    if not run.start_snapshot or not SnapshotStore(store).exists(run.start_snapshot):
        raise InvalidInputError(Message("tasks.no-start-snapshot", run_id=run_id))
    with lock_store(store):
        StartStates(index).save_state(runs, run)
    return TaskStartState(task_key, find_baseline(index, task_key).id)


def preview_checks(index: RunIndex, run_id: str, checks: Sequence[Check]) -> ChecksPreview:
    """Evaluate `checks` for the run `run_id` in `index` and for an idle agent. Nothing is saved or collected."""
    run = index.store.read_run(run_id)
    return ChecksPreview(grade_run(index.store, run, checks), _grade_idle_run(index, run, checks))


def grade_idle_agent(index: RunIndex, task_key: str) -> RunGrade:
    """Evaluate the saved checks of `task_key` in `index` for an idle agent. `could-not-run` means inconclusive."""
    run = index.store.read_run(find_baseline(index, task_key).id)
    return _grade_idle_run(index, run, read_checks(index.store, task_key).checks)


class _IdleEvidence(StoredEvidence):
    """Hides the run's directory and evidence cache, which show the work of the real agent."""

    def get_directory(self) -> NoReturn:
        """Raise InconclusiveCheckError."""
        raise InconclusiveCheckError(Message("tasks.start-path-unknown"))

    def get_collected(self, request: EvidenceRequest) -> NoReturn:
        """Raise InconclusiveCheckError for every `request`."""
        raise InconclusiveCheckError(Message("tasks.start-state-not-collected"))

    def find_stored_outcome(self, key: str) -> None:
        """Return None for every `key`."""
        return


def _grade_idle_run(index: RunIndex, run: Run, checks: Sequence[Check]) -> RunGrade:
    idle_run = Run(
        id=run.id,
        task_key=run.task_key,
        variant=run.variant,
        session=Session(run.session.id, cwd=run.session.cwd),
        fingerprint=run.fingerprint,
        stats=Stats(),
        files=RunFiles(run.files.start, run.files.start, ()),
        prompt=run.prompt,
        turns=(Turn(1, COMPLETED),),
    )
    return evaluate_checks(checks, _IdleEvidence(index.store, idle_run))


def _build_task_checks(task_key: str, name: str | None, checks: tuple[Check, ...]) -> TaskChecks:
    return TaskChecks(task_key, name, checks, compute_hex_digest(b"checks" + encode_json(checks))[:16])
