"""The matrix of tasks by variants, and the runs of one cell."""

from typing import Literal

from msgspec import field

from ..analysis.matrix import Matrix, MatrixCell, MatrixRow, build_cell, build_part
from ..analysis.pools import Condition, split_by_settings
from ..checks.evaluation import RunGrade
from ..common.codec import Record
from ..common.errors import InvalidInputError, NotFoundError
from ..common.messages import Message
from ..common.pagination import get_page
from ..compare.results import FailureFeatures
from ..grading.grader import grade_run
from ..grading.status_cache import StatusTable
from ..records.run import Fingerprint
from ..records.summary import FileProblem, RunSummary
from ..runs.prompt_search import search_full_prompts
from ..runs.search import build_matcher, filter_by_variant
from ..store.check_files import read_run_checks
from ..store.index import RunIndex
from .pooling import PoolTable, get_pool_table
lazy from ..compare.failure_features import find_failure_features
lazy from ..grading.publishing import unify_masking

TaskFilter = Literal["all", "failing", "flaky", "could-not-run", "unchecked", "checked"]
DEFAULT_K = 3
_MAX_K = 1000
_MAX_FEATURE_RUNS = 50


class GradedRun(Record, frozen=True):
    """A run with the results of its task's checks."""

    run: RunSummary
    grade: RunGrade = field(name="judgement")
    differences: tuple[Condition, ...] = ()
    """Those of the cell's part that the run belongs to."""


class CellDetail(Record, frozen=True):
    """One cell of the matrix, with one page of its runs."""

    task_key: str
    variant: str
    cell: MatrixCell
    runs: list[GradedRun]
    total: int
    """The number of runs on all pages, including those that could not run."""
    fingerprints: dict[str, Fingerprint]
    """The fingerprints of the runs on this page, by digest and by the key of their part."""
    failure_features: FailureFeatures | None = field(name="separation")
    """Computed from the latest 50 passed and 50 failed runs. None unless the cell has both."""
    problems: list[FileProblem]


def build_matrix(
    index: RunIndex,
    *,
    search: str = "",
    only: TaskFilter = "all",
    split: bool = False,
    k: int = DEFAULT_K,
    offset: int = 0,
    limit: int | None = None,
) -> Matrix:
    """Return the page at `offset` and `limit` of the tasks in `index`, the task with the newest run first.

    `search` matches key, name, title and prompt, and `only` filters by status. `split` also divides each cell by
    tools, system prompt and sandbox. `k` is that of pass@k.
    """
    _validate_k(k)
    pool_table = get_pool_table(index)
    table = pool_table.statuses
    runs_by_task = table.listing.by_task
    task_keys = [key for key in runs_by_task if only == "all" or _matches_filter(pool_table, key, only)]
    if matches_search := build_matcher(search):
        sources = {key: pool_table.get_baseline(key) for key in task_keys}
        prompt_matches = search_full_prompts(index, table.listing, sources.values(), search)
        task_keys = [
            key
            for key, run in sources.items()
            if matches_search(key, table.get_task(key).name or "", run.title, prompt_matches.get(run.id, run.prompt))
        ]
    totals = pool_table.totals if len(task_keys) == len(runs_by_task) else pool_table.compute_totals(task_keys)
    rows = [_build_row(pool_table, key, k, split) for key in get_page(task_keys, offset, limit)]
    return Matrix(rows, len(task_keys), totals, k, table.problems)


def get_cell_detail(
    index: RunIndex,
    task_key: str,
    variant: str,
    *,
    fingerprint: str | None = None,
    k: int = DEFAULT_K,
    offset: int = 0,
    limit: int | None = None,
) -> CellDetail:
    """Return the cell of `task_key` and `variant` in `index`, with the page at `offset` and `limit` of its runs.

    `fingerprint` selects the part with that key, or else the runs with that digest. `k` is that of pass@k.
    """
    _validate_k(k)
    store, pool_table = index.store, get_pool_table(index)
    table = pool_table.statuses
    task = table.get_task(task_key)
    if task.problem:
        raise InvalidInputError(task.problem.message, task.problem.remedy)
    runs = filter_by_variant(table.listing.by_task.get(task_key, []), variant)
    pools = pool_table.get_pools(task_key)[runs[0].variant] if runs else []
    parts = split_by_settings(pools)
    if fingerprint:
        pools = [part for part in parts if part.key == fingerprint]
        pools = pools or [part for part in parts if any(run.fingerprint == fingerprint for run in part.runs)][:1]
        runs = pools[0].runs if pools else []
    if not runs:
        raise NotFoundError(Message("tasks.empty-cell", task_key=task_key, variant=variant))
    parts_by_run = {run.id: part for part in parts for run in part.runs}
    graded_runs, fingerprints = [], {}
    for summary in get_page(runs, offset, limit):
        run, part = store.read_run(summary.id), parts_by_run[summary.id]
        grade = grade_run(store, run, read_run_checks(store, run) if run.definition else task.checks)
        graded_runs.append(GradedRun(summary, grade, part.differences))
        fingerprints[summary.fingerprint] = run.fingerprint
        fingerprints.setdefault(part.key, run.fingerprint)
    return CellDetail(
        task_key=task_key,
        variant=runs[0].variant,
        cell=build_part(pools[0], table.statuses, k) if fingerprint else build_cell(pools, table.statuses, k, True),
        runs=graded_runs,
        total=len(runs),
        fingerprints=fingerprints,
        failure_features=_compute_failure_features(index, table, pools[0].runs),
        problems=[problem for problem in table.problems if problem.task_key in (None, task_key)],
    )


def _validate_k(k: int) -> None:
    if not 1 <= k <= _MAX_K:
        raise InvalidInputError(Message("tasks.invalid-k", k=k, max_k=_MAX_K))


def _matches_filter(pool_table: PoolTable, task_key: str, task_filter: TaskFilter) -> bool:
    table = pool_table.statuses
    task = table.get_task(task_key)
    if task_filter in ("checked", "unchecked"):
        return bool(task.checks or task.problem) == (task_filter == "checked")
    required_statuses = {"failing": {"failed"}, "flaky": {"failed", "passed"}}.get(task_filter, {"could-not-run"})
    current_pools = (pools[0] for pools in pool_table.get_pools(task_key).values() if not pools[0].differences)
    return any(required_statuses <= {table.statuses[run.id] for run in pool.runs} for pool in current_pools)


def _build_row(pool_table: PoolTable, task_key: str, k: int, split: bool) -> MatrixRow:
    table, source = pool_table.statuses, pool_table.get_baseline(task_key)
    task, runs = table.get_task(task_key), table.listing.by_task[task_key]
    pools_by_variant = pool_table.get_pools(task_key)
    return MatrixRow(
        key=task_key,
        name=task.name,
        title=source.title,
        prompt=source.prompt,
        check_count=len(task.checks),
        unchecked=not task.checks and not task.problem,
        problem=task.problem,
        replay_from=source.id,
        updated_at=runs[0].updated_at,
        cells={variant: build_cell(pools, table.statuses, k, split) for variant, pools in pools_by_variant.items()},
        project=source.project.name if source.project else None,
    )


def _compute_failure_features(index: RunIndex, table: StatusTable, runs: list[RunSummary]) -> FailureFeatures | None:
    id_groups = [[run.id for run in runs if table.statuses[run.id] == status] for status in ("passed", "failed")]
    if not all(id_groups):
        return None
    passed, failed = ([index.store.read_run(run_id) for run_id in ids[:_MAX_FEATURE_RUNS]] for ids in id_groups)
    unified = unify_masking(index.store, [*passed, *failed])
    return find_failure_features(unified[: len(passed)], unified[len(passed) :], index.store.read_settings().compare)
