"""Formats the output of `agent-lab run` before and after the trials."""

from ..analysis.gate_types import TaskVerdict
from ..common.messages import Message, join_messages
from ..common.text import add_label
from ..reports.suite_text import (
    format_candidate_title,
    format_counts,
    format_headline,
    format_verdict,
    list_candidate_sentences,
    list_candidate_tasks,
    list_failures,
)
from ..suite.estimate import SuiteEstimate
from ..suite.results import SuiteReport
from .formatting import format_columns


def format_suite_estimate(estimate: SuiteEstimate) -> str:
    """Return the expected number of trials and the cost in `estimate`, followed by its notes."""
    trials = estimate.trials
    summary = Message(
        "cli.suite-trial-range" if trials.maximum > trials.minimum else "cli.suite-trial-count",
        task_count=len(estimate.tasks),
        variant_count=len(estimate.variants),
        min_trials=trials.minimum,
        expected_trials=trials.expected,
        max_trials=trials.maximum,
    )
    if estimate.tokens is not None and estimate.duration_ms is not None:
        cost = Message("cli.suite-cost", token_count=estimate.tokens, seconds=estimate.duration_ms / 1000)
        summary = join_messages(summary, cost)
    return "\n".join([summary, *(f"note: {note}" for note in estimate.notes)])


def format_suite_report(report: SuiteReport) -> str:
    """Return a section for each candidate in `report`, followed by the problems and the verdict."""
    lines: list[str] = []
    for candidate in report.candidates if report.job else ():
        tasks = list_candidate_tasks(report, candidate)
        failures = [add_label(task.task, failure) for task in tasks for failure in list_failures(report, task)[:1]]
        table = _format_task_table(tasks, has_baseline=bool(report.baseline))
        body = "\n".join([*list_candidate_sentences(candidate), "", table, *[""] * bool(failures), *failures])
        lines += [format_candidate_title(report, candidate), *(f"  {line}".rstrip() for line in body.split("\n")), ""]
    return "\n".join([*lines, *report.problems, format_headline(report)])


def _format_task_table(tasks: list[TaskVerdict], *, has_baseline: bool) -> str:
    header = ["FINDING", *["BASELINE"] * has_baseline, "PASSED", "TASK"]
    rows = [
        [
            format_verdict(task.finding),
            *[format_counts(task.baseline)] * has_baseline,
            format_counts(task.trials),
            task.task,
        ]
        for task in tasks
    ]
    return format_columns([header, *rows])
