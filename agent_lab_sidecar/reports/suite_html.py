"""Renders a suite's report as one HTML file: the verdict, the matrix and example comparisons."""

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..analysis.matrix import Matrix, MatrixRow, build_cell, compute_variant_totals, group_by_variant
from ..checks.evaluation import list_custom_checks
from ..common.errors import NotFoundError
from ..masking.masker import Masker
from ..records.status import Status
from ..records.summary import RunSummary, summarize_run
from ..runs.importer import import_paths
from ..store.check_files import read_checks
from ..store.index import RunIndex
from ..store.store import Store
from ..suite.results import SuiteReport
from ..tasks.matrix import DEFAULT_K
from .html import MAX_COMPARISONS, ExamplePair, SuiteResult, render_suite_result
from .suite_text import format_headline, list_candidate_tasks


def render_suite_html(store: Store, masker: Masker, report: SuiteReport, baseline_directory: Path | None) -> str:
    """Return `report` as HTML. `baseline_directory` contains the runs of a stored baseline.

    The matrix contains only the trials of `report`, and its columns have the suite's variant names.
    """
    baseline_store = Store(baseline_directory) if baseline_directory else store
    runs_by_task: dict[str, list[RunSummary]] = defaultdict(list)
    statuses: dict[str, Status] = {}
    for trial in report.trials:
        with suppress(NotFoundError):
            if trial.run_id:
                run = (store if trial.variant in report.variant_keys else baseline_store).read_run(trial.run_id)
                runs_by_task[trial.task].append(replace(summarize_run(run), variant=trial.variant))
                statuses[run.id] = trial.outcome
    rows = [
        _build_matrix_row(store, name, report.task_keys[name], runs, statuses) for name, runs in runs_by_task.items()
    ]
    sample_ids = _select_balanced_sample(report)
    sample = (run for runs in runs_by_task.values() for run in runs if run.id in sample_ids)
    matrix = Matrix(rows, len(rows), compute_variant_totals(sample, statuses), DEFAULT_K, [])
    pairs = [
        pair
        for pair in _list_example_pairs(report)
        if pair.passed_run_id in statuses and pair.failed_run_id in statuses
    ]
    passed_ids = (pair.passed_run_id for pair in pairs[:MAX_COMPARISONS])
    missing_ids = [run_id for run_id in passed_ids if not store.get_run_path(run_id).exists()]
    import_paths(store, map(baseline_store.get_run_path, missing_ids), masker)
    sorted_tasks = tuple(task for candidate in report.candidates for task in list_candidate_tasks(report, candidate))
    verdict = replace(report, trials=(), tasks=sorted_tasks)
    result = SuiteResult(verdict, (*report.problems, *report.notes), matrix, pairs)
    return render_suite_result(RunIndex(store), masker, format_headline(report), result)


def _select_balanced_sample(report: SuiteReport) -> set[str | None]:
    """Return the ids of equally many runs per task. Like the verdict, omit the extra repeats of failing tasks."""
    min_repeats: dict[str, int] = {}
    for (variant, _), trial_count in Counter((trial.variant, trial.task) for trial in report.trials).items():
        min_repeats[variant] = min(trial_count, min_repeats.get(variant, trial_count))
    return {trial.run_id for trial in report.trials if trial.repeat < min_repeats[trial.variant]}


def _build_matrix_row(
    store: Store, task_name: str, task_key: str, runs: list[RunSummary], statuses: dict[str, Status]
) -> MatrixRow:
    checks = list_custom_checks(read_checks(store, task_key).checks)
    return MatrixRow(
        key=task_key,
        name=task_name,
        title=task_name,
        prompt=runs[-1].prompt,
        check_count=len(checks),
        unchecked=not checks,
        problem=None,
        replay_from=runs[-1].id,
        updated_at=runs[-1].updated_at,
        cells={variant: build_cell(pools, statuses, DEFAULT_K) for variant, pools in group_by_variant(runs).items()},
    )


def _list_example_pairs(report: SuiteReport) -> list[ExamplePair]:
    """Return a passing run, preferably the baseline's, and a failing run for each task, most severe first."""
    pairs = []
    for candidate in sorted(report.candidates, key=lambda candidate: candidate.verdict == "passed"):
        for task in list_candidate_tasks(report, candidate):
            passed_trials = [
                trial
                for variant in (report.baseline, task.variant)
                for trial in report.list_trials(task.task, variant, "passed")
            ]
            failed_trials = sorted(
                report.list_trials(task.task, task.variant, "failed"), key=lambda trial: not trial.hard_violation
            )
            if passed_trials and failed_trials and passed_trials[0].run_id and failed_trials[0].run_id:
                pairs.append(ExamplePair(task.task, task.variant, passed_trials[0].run_id, failed_trials[0].run_id))
    return pairs
