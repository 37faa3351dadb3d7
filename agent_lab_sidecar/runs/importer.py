"""Imports session logs, ATIF trajectories and run files into the store."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..capture.dsh_session import capture_session
from ..capture.log_reader import MIB, read_lines
from ..capture.run_builder import CapturedRun
from ..common.codec import Record
from ..common.errors import ConflictError, LabError, NotFoundError
from ..common.messages import Message, join_messages
from ..common.text import add_label, format_path
from ..masking.masker import Masker
from ..records.continuation import has_same_behaviour
from ..records.run import Run
from ..records.summary import RunSummary, summarize_run
from ..store.store import Store, get_dsh_home, require_safe_name
from .json_files import (
    FileKind,
    SiblingFiles,
    capture_document,
    detect_file_kind,
    find_referenced_names,
    read_document,
)
from .log_discovery import (
    LogFile,
    SubagentLogFinder,
    find_session_logs,
    is_log_name,
    open_log,
    read_log_lines,
    select_newest_versions,
    walk_importable_files,
)
from .recorder import RunRecorder
from .store_import import StoreImporter

type ProgressCallback = Callable[[int, int], None]
"""Receives the number of processed files and the total number of files."""

_MAX_DECOMPRESSED_UPLOAD_BYTES = 512 * MIB
_MAX_COMPRESSION_RATIO = 1000


class ImportProblem(Record, frozen=True):
    """A file that was not imported."""

    file: str
    cause: Message


class ImportResult(Record, frozen=True):
    """What an import stored, and what it could not."""

    runs: tuple[RunSummary, ...]
    problems: tuple[ImportProblem, ...] = ()
    checks: tuple[str, ...] = ()
    """The keys of the tasks whose checks were imported."""
    notes: tuple[Message, ...] = ()
    """Data that the runs are missing, and checks that were skipped or need approval."""


def store_run(store: Store, captured: CapturedRun) -> Run:
    """Store the session `captured` in `store`. A run that is already stored only gains the data that it is missing."""
    return RunRecorder(store, store.masker).store_run(captured, is_new_capture=True)


def import_paths(
    store: Store, paths: Iterable[Path | str], masker: Masker, on_progress: ProgressCallback = lambda *_: None
) -> ImportResult:
    """Import `paths`: files, directories, or ids of sessions in DSH's home. An invalid file does not stop the rest."""
    importer = _Importer(store, masker)
    is_explicit_by_file: dict[Path, bool] = {}
    for path in paths:
        with importer.record_errors(path):
            for file, is_explicit in importer.expand_argument(str(path)):
                is_explicit_by_file[file] = is_explicit or is_explicit_by_file.get(file, False)
    files = select_newest_versions(is_explicit_by_file)
    processed_count = 0

    def advance_progress() -> None:
        nonlocal processed_count
        processed_count += 1
        on_progress(processed_count, len(files))

    logs = []
    for file in files:
        with importer.record_errors(file):
            if log := importer.import_or_defer_file(file, is_explicit_by_file[file]):
                logs.append(log)
                continue
        if file not in importer.references_by_trajectory:
            advance_progress()
    importer.import_checks()
    referenced_files = {
        file.parent / name for file, names in importer.references_by_trajectory.items() for name in names
    }
    merged_files: set[Path] = set()
    for file in sorted(importer.references_by_trajectory, key=referenced_files.__contains__):
        if file.resolve() not in merged_files:
            merged_files |= importer.import_trajectory(file)
        advance_progress()
    subagent_finder = SubagentLogFinder(logs)
    rejected_session_ids: set[str] = set()
    # Parents are imported first, so that a subagent becomes a separate run only if no parent merged it.
    # Older sessions are next, because the first gives its task the key and the start state.
    for log in sorted(
        logs, key=lambda log: (log.header.is_subagent, log.header.delegation_depth, log.header.created_at)
    ):
        if log.path not in subagent_finder.merged_paths:
            is_parent_rejected = log.header.is_subagent and log.header.parent_session in rejected_session_ids
            if is_parent_rejected or not importer.import_log(log, subagent_finder):
                rejected_session_ids.add(log.header.id)
        advance_progress()
    return importer.build_result()


def import_bytes(store: Store, name: str, data: bytes, masker: Masker) -> ImportResult:
    """Import the uploaded file `data`, or raise a LabError. `name` labels it and is never opened as a path."""
    importer = _Importer(store, masker)
    file_kind = FileKind.LOG if is_log_name(name) else detect_file_kind(data)
    if file_kind is FileKind.LOG:
        max_bytes = min(_MAX_DECOMPRESSED_UPLOAD_BYTES, max(16 * MIB, _MAX_COMPRESSION_RATIO * len(data)))
        importer.add_run(capture_session(read_lines(io.BytesIO(data), name, max_bytes), name, masker, lambda _: None))
    else:
        add_run = importer.add_run_file if file_kind is FileKind.RUN else importer.add_trajectory
        add_run(capture_document(file_kind, data, name, masker, lambda _: None))
    return importer.build_result()


def _remove_label(message: Message, label: str) -> Message:
    """Return `message` without the `label` that `add_label` put before it, if it has that label."""
    if message.code != "common.labelled":
        return message
    prefix, body = (Message.from_json(message.parameters[name]) for name in ("label", "message"))
    if prefix == Message.from_text(label):
        return body
    # The label of a subagent's log is itself labelled with the parent's path.
    return add_label(_remove_label(prefix, label), body)


class _Importer:
    """Stores the runs of one import, and accumulates its result."""

    def __init__(self, store: Store, masker: Masker) -> None:
        self._store = store
        self._masker = masker.with_file_cache()
        self._recorder = RunRecorder(store, self._masker)
        self._stores = StoreImporter(store, self._masker, self._recorder.assigner, self.add_run_file)
        self.deferred_checks: list[tuple[Path, bool]] = []
        self._runs: dict[str, RunSummary] = {}
        self._problems: list[ImportProblem] = []
        self._task_keys_with_checks: list[str] = []
        self._notes: list[Message] = []
        self._files_by_directory: dict[str, set[Path]] = {}
        self._skipped_files: set[Path] = set()
        self.references_by_trajectory: dict[Path, set[str]] = {}

    def build_result(self) -> ImportResult:
        """Return the result so far. A directory without an importable file counts as a problem."""
        directory_problems = [
            ImportProblem(format_path(directory), Message("runs.no-importable-files"))
            for directory, files in self._files_by_directory.items()
            if files <= self._skipped_files
        ]
        return ImportResult(
            tuple(self._runs.values()),
            (*self._problems, *directory_problems),
            tuple(self._task_keys_with_checks),
            tuple(self._notes),
        )

    @contextmanager
    def record_errors(self, path: Path | str) -> Iterator[None]:
        """Suppress a LabError or an OSError in the block, and record it as a problem of `path`."""
        try:
            yield
        except LabError as error:
            self._add_problem(path, join_messages(_remove_label(error.message, str(path)), error.remedy))
        except OSError as error:
            self._add_problem(path, Message("runs.unreadable-path", reason=error.strerror))

    def _add_problem(self, path: Path | str, cause: Message) -> None:
        self._problems.append(ImportProblem(format_path(str(path)), cause))

    def expand_argument(self, argument: str) -> list[tuple[Path, bool]]:
        """Return the files that `argument` denotes, each with whether it is explicit and not found in a directory."""
        path = Path(argument).expanduser()
        if argument and path.is_dir():
            errors: list[OSError] = []
            files = list(walk_importable_files(path.resolve(), errors))
            for error in errors:
                self._add_problem(error.filename, Message("runs.unreadable-path", reason=error.strerror))
            self._files_by_directory[argument] = set(files)
            return [(file, False) for file in files]
        if path.is_file():
            return [(path.parent.resolve() / path.name, True)]
        if log_paths := find_session_logs(argument.strip()):
            return [(log_path.resolve(), True) for log_path in log_paths]
        raise NotFoundError(Message("runs.import-source-not-found", sessions_directory=get_dsh_home() / "sessions"))

    def import_or_defer_file(self, file: Path, is_explicit: bool) -> LogFile | None:
        """Import a run file. Return a log, and add any other file to `deferred_checks` or `references_by_trajectory`.

        Logs and trajectories are deferred until all are known, because some are parts of others.
        """
        if is_log_name(file.name):
            return open_log(file)
        data = read_document(file)
        file_kind = detect_file_kind(data)
        if file_kind is FileKind.LOG:
            return open_log(file)
        has_run_file_path = file.parent.name == "runs" and file.name.startswith("run-")
        if file_kind is FileKind.CHECKS or (file.parent.name == "checks" and file.name.startswith("task-")):
            self.deferred_checks.append((file, is_explicit))
        elif file_kind is FileKind.ATIF:
            self.references_by_trajectory[file] = find_referenced_names(data) - {file.name}
        elif file_kind is not FileKind.OTHER or is_explicit or has_run_file_path:
            self._stores.import_run(file, file_kind, data)
        else:
            self._skipped_files.add(file)
        return None

    def import_checks(self) -> None:
        """Import the deferred checks files. They follow the runs, which show the definition that is newest."""
        for file, is_explicit in self.deferred_checks:
            with self.record_errors(file):
                task_key, outcome = self._stores.import_checks(file, is_approved=is_explicit)
                if outcome == "conflict":
                    self._notes.append(Message("runs.checks-conflict", task_key=task_key, path=file))
                elif task_key not in self._task_keys_with_checks:
                    self._task_keys_with_checks.append(task_key)
                if outcome == "held":
                    self._notes.append(add_label(task_key, Message("grading.approve-checks", path=file)))

    def add_run_file(self, captured: CapturedRun) -> Run:
        """Store `captured` from a run file, whose id is unverified and may belong to a different stored run."""
        run = captured.run
        if self._store.get_run_path(run.id).exists() and not has_same_behaviour(self._store.read_run(run.id), run):
            raise ConflictError(Message("runs.id-conflict", run_id=run.id))
        return self.add_run(captured, is_new_capture=False)

    def add_trajectory(self, captured: CapturedRun) -> Run:
        """Store `captured` from an ATIF file, which is another agent's session or the export of a stored run."""
        return self.add_run(captured, is_new_capture=captured.run.session.source == "atif" and not captured.run.project)

    def import_trajectory(self, file: Path) -> set[Path]:
        """Import the ATIF trajectory in `file`, and return the paths of all of its parts."""
        siblings = SiblingFiles(file)
        with self.record_errors(file):
            data = read_document(file)
            self.add_trajectory(
                capture_document(FileKind.ATIF, data, str(file), self._masker, lambda _: None, siblings.read_file)
            )
        return siblings.visited_paths

    def import_log(self, log: LogFile, subagent_finder: SubagentLogFinder) -> bool:
        """Import `log` with the logs of its subagents, and return whether that succeeded."""
        with self.record_errors(log.path):
            self.add_run(
                capture_session(
                    read_log_lines(log.path),
                    str(log.path),
                    self._masker,
                    lambda child_id: subagent_finder.read_child_log(child_id, log.path),
                    lambda parent_id: subagent_finder.list_child_ids(parent_id, log.path),
                )
            )
            return True
        return False

    def add_run(self, captured: CapturedRun, *, is_new_capture: bool = True) -> Run:
        """Store `captured` as `RunRecorder.store_run` does with `is_new_capture`, and add it to the result."""
        require_safe_name(captured.run.task_key, "task key")
        run = self._recorder.store_run(captured, is_new_capture=is_new_capture)
        if run.id not in self._runs:
            self._notes += [add_label(run.id, note) for note in run.notes]
        self._runs[run.id] = summarize_run(run)
        return run
