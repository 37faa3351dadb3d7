"""Builds single-file HTML reports: Agent Lab's page with embedded data."""

from collections.abc import Iterable, Iterator

from msgspec import field
from msgspec.structs import replace

from ..analysis.gate_types import GateVerdict
from ..analysis.matrix import Matrix
from ..capture.identifiers import get_public_task_key
from ..checks.evaluation import RunGrade
from ..common.codec import Record
from ..common.errors import LabError
from ..common.messages import Message
from ..compare.results import Comparison, FileDiff, RowDetail
from ..grading.grader import grade_run
from ..masking.masker import Masker
from ..records.run import Run
from ..runs.comparison import compare_runs, iter_file_diffs, iter_row_details
from ..store.check_files import read_run_checks
from ..store.index import RunIndex
from .html_template import measure_embedded_size, render_standalone_page

MAX_COMPARISONS = 20
# Size limits per report. Each is divided equally among the report's comparisons.
ROW_BYTES = 6_000_000
DETAIL_BYTES = 6_000_000
FILE_BYTES = 3_000_000


class EmbeddedComparison(Record, frozen=True):
    """A comparison, with the data that the page would otherwise request from the API."""

    comparison: Comparison
    omitted_row_count: int = field(name="rowsLeftOut")
    details: dict[int, RowDetail]
    """By row index."""
    files: dict[str, FileDiff]
    grades: dict[str, RunGrade] = field(name="judgements")
    """By run id."""


class ExamplePair(Record, frozen=True):
    """A run that passed a task, and a run of the variant that failed it."""

    task: str
    variant: str
    passed_run_id: str = field(name="passed")
    failed_run_id: str = field(name="failed")


class SuiteResult(Record, frozen=True):
    """The part of a report that describes a suite's run."""

    verdict: GateVerdict
    notes: tuple[Message, ...]
    matrix: Matrix
    pairs: list[ExamplePair]
    """Most severe first. The report has one comparison for each."""


class HtmlReport(Record, frozen=True):
    """The data that an HTML report embeds."""

    title: Message
    suite: SuiteResult | None
    comparisons: list[EmbeddedComparison]
    omitted_comparison_count: int = field(default=0, name="comparisonsLeftOut")


def render_comparison_html(index: RunIndex, masker: Masker, a_id: str, b_id: str) -> str:
    """Return the report that compares the run `b_id` with the baseline `a_id`."""
    title = Message.from_text(f"{a_id} → {b_id}")
    comparison = _embed_comparison(index, masker.with_file_cache(), a_id, b_id, comparison_count=1)
    return render_standalone_page(title, HtmlReport(title, None, [comparison]))


def render_suite_result(index: RunIndex, masker: Masker, title: Message, suite: SuiteResult) -> str:
    """Return the report of `suite`, with a comparison for each of its first `MAX_COMPARISONS` pairs."""
    pairs, masker = suite.pairs[:MAX_COMPARISONS], masker.with_file_cache()
    comparisons = [
        _embed_comparison(index, masker, pair.passed_run_id, pair.failed_run_id, len(pairs)) for pair in pairs
    ]
    report = HtmlReport(title, masker.mask_all(replace(suite, pairs=pairs)), comparisons, len(suite.pairs) - len(pairs))
    return render_standalone_page(title, report)


def _embed_comparison(
    index: RunIndex, masker: Masker, a_id: str, b_id: str, comparison_count: int
) -> EmbeddedComparison:
    comparison = compare_runs(index, a_id, b_id, masker)
    runs = [index.store.read_run(run_id) for run_id in (a_id, b_id)]
    run_masker = masker.with_runs(*runs)
    a_key, b_key = (get_public_task_key(run_masker.mask_all(replace(run, trace=(), replies=()))) for run in runs)
    comparison = replace(comparison, a=replace(comparison.a, task_key=a_key), b=replace(comparison.b, task_key=b_key))
    rows = tuple(_limit_size(comparison.rows, ROW_BYTES // comparison_count))
    # Differing rows come first, so that the size limit drops the details of equal rows.
    rows_by_index = dict(sorted(enumerate(rows), key=lambda entry: entry[1].status == "same"))
    call_indexes = ((row.a.index if row.a else None, row.b.index if row.b else None) for row in rows_by_index.values())
    # The diffs contain both texts, so the calls themselves are redundant.
    details = (replace(detail, a=None, b=None) for detail in iter_row_details(index, a_id, b_id, call_indexes, masker))
    indexed_details = zip(rows_by_index, details, strict=True)
    paths = [file.path for file in comparison.files or ()]
    diffs = iter_file_diffs(index, a_id, b_id, paths, masker) if paths else ()
    return EmbeddedComparison(
        comparison=replace(comparison, rows=rows),
        omitted_row_count=len(comparison.rows) - len(rows),
        details=dict(_limit_size(indexed_details, DETAIL_BYTES // comparison_count, skip_large=True)),
        files={diff.path: diff for diff in _limit_size(diffs, FILE_BYTES // comparison_count, skip_large=True)},
        grades=run_masker.mask_all(dict(_grade_runs(index, runs))),
    )


def _limit_size[T](items: Iterable[T], max_bytes: int, *, skip_large: bool = False) -> Iterator[T]:
    """Yield the first `items` that fit in `max_bytes`. With `skip_large`, skip any that exceeds half of `max_bytes`."""
    remaining_bytes = max_bytes
    for item in items:
        size = measure_embedded_size(item)
        if skip_large and size > max_bytes // 2:
            continue
        remaining_bytes -= size
        if remaining_bytes < 0:
            return
        yield item


def _grade_runs(index: RunIndex, runs: Iterable[Run]) -> Iterator[tuple[str, RunGrade]]:
    for run in runs:
        try:
            yield run.id, grade_run(index.store, run, read_run_checks(index.store, run))
        except LabError:  # Unreadable checks must not prevent the comparison.
            continue
