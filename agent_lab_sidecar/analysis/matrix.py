"""Aggregates graded runs into a matrix of tasks and variants."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from msgspec import field
from msgspec.structs import asdict, replace

from ..common.codec import Record
from ..records.status import Status
from ..records.summary import FileProblem, RunSummary
from .pass_rates import compute_pass_all_k, compute_pass_at_k, compute_wilson_interval
from .pools import Condition, Pool, split_by_settings


class RunMetrics(Record, frozen=True):
    """Metrics of a set of runs. Those that could not run count only in `could_not_run`. An undefined metric is None."""

    total: int
    passed: int
    could_not_run: int
    rate: float | None
    interval: tuple[float, float] | None
    """The 95% Wilson interval of the rate."""
    mean_tool_calls: float | None
    mean_tokens: float | None
    mean_duration_ms: float | None
    tokens_per_solved: float | None
    """The tokens of all trials, including failed ones, divided by the number of passes."""


class MatrixCell(RunMetrics, frozen=True):
    """The metrics of one task under one variant. Only runs under the task's current conditions count."""

    pass_at_k: float | None
    pass_all_k: float | None
    """pass^k. Both are None with fewer than k trials."""
    fingerprint_count: int = field(name="fingerprints")
    """More than 1 means that the runs differ in start state, definition, instructions or settings."""
    parts: dict[str, MatrixCell]
    """A cell for each pool, unless all runs are current. `split` also divides them by settings."""
    differences: tuple[Condition, ...] = ()
    """For a part, how its runs differ from those that the cell counts."""


class MatrixRow(Record, frozen=True):
    """One task, with a cell per variant."""

    key: str
    name: str | None
    title: str
    prompt: str
    check_count: int = field(name="checks")
    unchecked: bool
    """The task has no checks, so its runs pass on `turn-completed` alone."""
    problem: FileProblem | None
    """Its checks file cannot be read, so none of its runs is graded."""
    replay_from: str
    """The run that replays start from: the latest with the task's start state, preferably a recorded session."""
    updated_at: int
    cells: dict[str, MatrixCell]
    project: str | None = None
    """The name of the task's working directory."""


class VariantTotal(RunMetrics, frozen=True):
    """One variant over all tasks. Counts are sums. The rate and means weight all tasks equally, as a verdict does."""

    key: str
    task_count: int = field(name="tasks")


class Matrix(Record, frozen=True):
    """One page of the matrix of tasks and variants."""

    tasks: list[MatrixRow]
    total: int
    """The number of matching tasks on all pages."""
    variants: list[VariantTotal]
    """The column totals over all matching tasks."""
    k: int
    problems: list[FileProblem]


def compute_metrics(runs: Sequence[RunSummary], statuses: Mapping[str, Status]) -> RunMetrics:
    """Return the pooled metrics of `runs`. `statuses` has the status of each by run id."""
    total = passed = tool_calls = tokens = duration_ms = 0
    for run in runs:
        if (status := statuses[run.id]) != "could-not-run":
            stats = run.stats
            total += 1
            passed += status == "passed"
            tool_calls += stats.tool_calls
            tokens += stats.total_tokens
            duration_ms += stats.duration_ms
    if not total:
        return RunMetrics(0, 0, len(runs), None, None, None, None, None, None)
    means = tool_calls / total, tokens / total, duration_ms / total
    tokens_per_solved = tokens / passed if passed else None
    interval = compute_wilson_interval(passed, total)
    return RunMetrics(total, passed, len(runs) - total, passed / total, interval, *means, tokens_per_solved)


def build_cell(pools: Sequence[Pool], statuses: Mapping[str, Status], k: int, split: bool = False) -> MatrixCell:
    """Return the cell with `pools`, with pass@k and pass^k for `k`. `split` also divides its parts by settings."""
    settings_pools = split_by_settings(pools)
    parts = settings_pools if split else pools
    cell = build_part(Pool("", _get_current_runs(pools), ()), statuses, k)
    return replace(
        cell,
        fingerprint_count=len(settings_pools),
        parts={part.key: build_part(part, statuses, k) for part in parts if parts[1:] or part.differences},
    )


def build_part(pool: Pool, statuses: Mapping[str, Status], k: int) -> MatrixCell:
    """Return the cell that has only the runs of `pool`, with pass@k and pass^k for `k`."""
    metrics = compute_metrics(pool.runs, statuses)
    return MatrixCell(
        **asdict(metrics),
        pass_at_k=compute_pass_at_k(metrics.passed, metrics.total, k),
        pass_all_k=compute_pass_all_k(metrics.passed, metrics.total, k),
        fingerprint_count=len({run.settings_digest for run in pool.runs}),
        parts={},
        differences=pool.differences,
    )


def _get_current_runs(pools: Sequence[Pool]) -> list[RunSummary]:
    return [] if pools[0].differences else pools[0].runs


def compute_pooled_totals(
    tasks: Iterable[Mapping[str, Sequence[Pool]]], statuses: Mapping[str, Status]
) -> list[VariantTotal]:
    """Return each variant's total over the current pools, sorted by variant. Each of `tasks` has pools by variant."""
    groups = defaultdict(list)
    for pools_by_variant in tasks:
        for variant, pools in pools_by_variant.items():
            groups[variant].append(_get_current_runs(pools))
    return [_compute_variant_total(variant, groups[variant], statuses) for variant in sorted(groups)]


def _compute_variant_total(
    variant: str, task_groups: Sequence[Sequence[RunSummary]], statuses: Mapping[str, Status]
) -> VariantTotal:
    """A suite repeats a failing task more often than the others, so a pooled rate would be biased downward."""
    runs = [run for group in task_groups for run in group]
    task_metrics = [metrics for group in task_groups if (metrics := compute_metrics(group, statuses)).total]
    if not task_metrics:
        return VariantTotal(**asdict(compute_metrics(runs, statuses)), key=variant, task_count=len(task_groups))
    task_means = (
        (metrics.rate, metrics.mean_tool_calls, metrics.mean_tokens, metrics.mean_duration_ms)
        for metrics in task_metrics
    )
    rate, tool_calls, tokens, duration_ms = map(fmean, zip(*task_means, strict=True))
    total = sum(metrics.total for metrics in task_metrics)
    # The number of equally weighted trials whose mean has the same variance as this mean of task means.
    effective_sample_size = len(task_metrics) ** 2 / sum(1 / metrics.total for metrics in task_metrics)
    return VariantTotal(
        total=total,
        passed=sum(metrics.passed for metrics in task_metrics),
        could_not_run=len(runs) - total,
        rate=rate,
        interval=compute_wilson_interval(rate * effective_sample_size, effective_sample_size),
        mean_tool_calls=tool_calls,
        mean_tokens=tokens,
        mean_duration_ms=duration_ms,
        tokens_per_solved=tokens / rate if rate else None,
        key=variant,
        task_count=len(task_groups),
    )


def compute_variant_totals(runs: Iterable[RunSummary], statuses: Mapping[str, Status]) -> list[VariantTotal]:
    """Return each variant's total over `runs`, which all ran under their tasks' current conditions."""
    tasks = defaultdict(list)
    for run in runs:
        tasks[run.task_key].append(run)
    return compute_pooled_totals(map(group_by_variant, tasks.values()), statuses)


def group_by_variant(runs: Iterable[RunSummary]) -> dict[str, list[Pool]]:
    """Return one pool per variant of `runs`, which belong to one task and ran under its current conditions."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.variant].append(run)
    return {variant: [Pool(variant, groups[variant], ())] for variant in sorted(groups)}
