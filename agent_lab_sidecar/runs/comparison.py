"""Compares two stored runs, including their configurations, the baseline's repeats and the resulting files."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from ..analysis.pools import have_same_configuration
from ..capture.identifiers import rehash_texts
from ..common.errors import InvalidInputError, LabError, NotFoundError
from ..common.messages import Message, join_messages
from ..compare.comparison import build_comparison
from ..compare.normalized_calls import NormalizedTrace
from ..compare.results import Comparison, FileDiff, FileDifference, RowDetail
from ..compare.row_detail import build_row_detail
from ..compare.textdiff import diff_texts
from ..grading.grader import grade_run
from ..grading.publishing import unify_masking
from ..masking.masker import Masker
from ..records.run import Run
from ..records.summary import RunSummary, summarize_run
from ..snapshots.store import SnapshotStore
from ..store.check_files import read_run_checks
from ..store.index import RunIndex
from ..store.store import Store

MAX_REPEATS = 5
MAX_REPEAT_CALLS = 2000
"""Each repeat costs one more alignment, so runs with more calls are compared without repeats."""
MAX_FILES = 2000
MAX_FILE_BYTES = 2_000_000
_MAX_GRADED_REPEATS = 20


def compare_runs(index: RunIndex, a_id: str, b_id: str, masker: Masker | None = None) -> Comparison:
    """Compare the run `b_id` with the baseline `a_id`. With `masker`, mask both again, as a report requires."""
    store = index.store
    a, b = (store.read_run(run_id, replies=False) for run_id in (a_id, b_id))
    notes = []
    try:
        repeats = list(islice(_iter_passing_repeats(index, a, b), MAX_REPEATS))
    except LabError as error:
        repeats = []
        notes.append(Message("runs.baseline-variation-unavailable", reason=error.to_message()))
    a, b, *repeats = unify_masking(store, (a, b, *repeats), masker)
    texts = store.read_texts(a) | store.read_texts(b)
    texts = masker.with_runs(a, b).mask_all(texts) if masker else texts
    # A text's hash would confirm a guess of a secret that was not known when its run was stored.
    (a, a_texts), (b, b_texts) = rehash_texts(a, texts), rehash_texts(b, texts)
    texts = a_texts | b_texts
    comparison = build_comparison(a, b, store.read_settings().compare, texts=texts, repeats=repeats)

    files = None
    try:
        if a.files.end or b.files.end:
            files = _list_file_differences(store, a, b)
    except LabError as error:
        notes.append(Message("runs.files-not-compared", reason=error.message))
    if files and len(files) > MAX_FILES:
        notes.append(Message("runs.file-list-truncated", file_count=len(files), max_files=MAX_FILES))
    return replace(comparison, files=files and files[:MAX_FILES], notes=(*comparison.notes, *notes))


def get_row_detail(
    index: RunIndex, a_id: str, b_id: str, a_index: int | None, b_index: int | None, *, raw: bool = False
) -> RowDetail:
    """Return the diffs of the row whose calls are at `a_index` and `b_index`. With `raw`, skip normalization."""
    return next(iter_row_details(index, a_id, b_id, [(a_index, b_index)], raw=raw))


def iter_row_details(
    index: RunIndex,
    a_id: str,
    b_id: str,
    call_indexes: Iterable[tuple[int | None, int | None]],
    masker: Masker | None = None,
    *,
    raw: bool = False,
) -> Iterator[RowDetail]:
    """Yield the result of `get_row_detail` for each pair in `call_indexes`, reading the runs only once."""
    settings = index.store.read_settings().compare
    runs = [index.store.read_run(run_id, replies=False) for run_id in (a_id, b_id)]
    a, b = (NormalizedTrace(run, settings) for run in unify_masking(index.store, runs, masker))
    return (build_row_detail(a, b, a_index, b_index, raw) for a_index, b_index in call_indexes)


def get_file_diff(index: RunIndex, a_id: str, b_id: str, path: str, masker: Masker) -> FileDiff:
    """Return the diff of the resulting file at `path`. Snapshots are not masked, so `masker` masks the text."""
    return next(iter_file_diffs(index, a_id, b_id, [path], masker))


def iter_file_diffs(index: RunIndex, a_id: str, b_id: str, paths: Iterable[str], masker: Masker) -> Iterator[FileDiff]:
    """Yield the result of `get_file_diff` for each of `paths`, reading the runs only once."""
    snapshots = SnapshotStore(index.store)
    runs = [index.store.read_run(run_id, replies=False) for run_id in (a_id, b_id)]
    snapshot_ids, masker = [_require_end_snapshot(run) for run in runs], masker.with_runs(*runs)
    for path in paths:
        a_content, b_content = (_read_content(snapshots, snapshot_id, path) for snapshot_id in snapshot_ids)
        if a_content is not None or b_content is not None:
            yield _diff_contents(path, a_content, b_content, masker)
        elif any(path in snapshots.list_paths(snapshot_id) for snapshot_id in snapshot_ids):
            yield FileDiff(path, None, None, None, "not-a-file")
        else:
            raise NotFoundError(Message("runs.resulting-file-not-found", path=path))


def _read_content(snapshots: SnapshotStore, snapshot_id: str, path: str) -> bytes | None:
    try:
        return snapshots.read_file(snapshot_id, path)
    except InvalidInputError:  # A symlink to a target outside the workspace has no content in the snapshot.
        return None


def _diff_contents(path: str, a_content: bytes | None, b_content: bytes | None, masker: Masker) -> FileDiff:
    a_size, b_size = (None if content is None else len(content) for content in (a_content, b_content))
    contents = (a_content or b"", b_content or b"")
    if max(map(len, contents)) > MAX_FILE_BYTES:
        return FileDiff(path, a_size, b_size, None, "too-large")
    if any(b"\0" in content for content in contents):
        return FileDiff(path, a_size, b_size, None, "binary")
    a_text, b_text = (masker.mask(content.decode(errors="backslashreplace")) for content in contents)
    return FileDiff(path, a_size, b_size, diff_texts(a_text, b_text))


def _require_end_snapshot(run: Run) -> str:
    if not run.files.end:
        message = Message("runs.no-end-snapshot", run_id=run.id)
        raise NotFoundError(join_messages(message, run.files.problem), message.get_remedy())
    return run.files.end


def _list_file_differences(store: Store, a: Run, b: Run) -> tuple[FileDifference, ...]:
    """Return the files that differ between the end snapshots, starting with those that a run changed."""
    a_changes, b_changes = ({change.path: change.kind for change in run.files.changes or ()} for run in (a, b))
    differences = [
        FileDifference(change.path, change.kind, a_changes.get(change.path), b_changes.get(change.path))
        for change in SnapshotStore(store).list_changes(_require_end_snapshot(a), _require_end_snapshot(b))
    ]
    return tuple(sorted(differences, key=lambda file: (not (file.by_a or file.by_b), file.path)))


def _iter_passing_repeats(index: RunIndex, a: Run, b: Run) -> Iterator[Run]:
    """Yield the passing runs of other sessions that have the task and the configuration of `a`.

    The calls of a failing run must never count as baseline variation.
    """
    if len(a.trace) > MAX_REPEAT_CALLS:
        return
    baseline = summarize_run(a)

    def is_repeat(run: RunSummary) -> bool:
        return (
            run.variant == a.variant
            and have_same_configuration(run, baseline)
            and run.session_id not in (a.session.id, b.session.id)
            and run.stats.tool_calls <= MAX_REPEAT_CALLS
            and not run.fault
        )

    repeats = [run for run in index.get_task_listing(a.task_key).by_task.get(a.task_key, []) if is_repeat(run)]
    checks = read_run_checks(index.store, a) if repeats else ()
    for summary in repeats[:_MAX_GRADED_REPEATS]:
        run = index.store.read_run(summary.id)
        if grade_run(index.store, run, checks).status == "passed":
            yield run
