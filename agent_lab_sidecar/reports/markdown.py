"""Renders a suite's report as Markdown, for a job summary or a pull request."""

import re

from ..analysis.gate_types import CandidateVerdict, TaskVerdict
from ..common.ci_commands import escape_ci_commands
from ..common.errors import LabError
from ..common.messages import Message
from ..common.text import make_excerpt
from ..suite.results import SuiteReport
from .suite_text import (
    format_candidate_title,
    format_counts,
    format_headline,
    format_verdict,
    list_candidate_sentences,
    list_candidate_tasks,
    list_failures,
)

# GitHub drops a job summary that exceeds 1 MiB.
_MAX_ROWS = 200
_MAX_FAILURES = 30


def render_suite_markdown(report: SuiteReport) -> str:
    """Return `report` as Markdown, with a section for each candidate."""
    blocks = [f"## {_escape_markdown(format_headline(report))}", *map(_escape_markdown, report.problems)]
    for candidate in report.candidates:
        tasks = list_candidate_tasks(report, candidate)
        blocks += [
            f"### {_escape_markdown(format_candidate_title(report, candidate))}",
            "\n".join(f"- {_escape_markdown(sentence)}" for sentence in list_candidate_sentences(candidate)),
            _render_task_table(report, candidate, tasks[:_MAX_ROWS]),
        ]
        if len(tasks) > _MAX_ROWS:
            blocks.append(Message("reports.omitted-tasks", task_count=len(tasks) - _MAX_ROWS))
        failures = [
            f"- {_escape_markdown(task.task)}: {_format_code_span(failure)}"
            for task in tasks
            for failure in list_failures(report, task)
        ]
        if failures:
            blocks += ["Failed checks:", "\n".join(failures[:_MAX_FAILURES])]
    return escape_ci_commands("\n\n".join([*blocks, *map(_escape_markdown, report.notes)]) + "\n")


def render_error_markdown(error: LabError) -> str:
    """Return the report of a suite that could not run because of `error`."""
    return f"## Agent Lab: could not run\n\n{escape_ci_commands(_format_code_span(str(error), 3000))}\n"


def _render_task_table(report: SuiteReport, candidate: CandidateVerdict, tasks: list[TaskVerdict]) -> str:
    header = ["Task", "Finding", *filter(None, [report.baseline]), candidate.variant]
    rows = [
        [
            task.task,
            format_verdict(task.finding),
            *[format_counts(task.baseline)] * bool(report.baseline),
            format_counts(task.trials),
        ]
        for task in tasks
    ]
    header_line, *row_lines = ("| " + " | ".join(map(_escape_markdown, row)) + " |" for row in (header, *rows))
    return "\n".join([header_line, "|---" * len(header) + "|", *row_lines])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$@!]|(?<=\w):(?=//|\w+:)|(?<=www)\.|^[-+]", r"\\\g<0>", _format_line(text, 1000))


def _format_code_span(text: str, max_length: int = 400) -> str:
    """Return an agent's `text` as a code span, in which nothing becomes a link, an image or a mention."""
    line = _format_line(text, max_length)
    delimiter = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{delimiter} {line} {delimiter}"


def _format_line(text: str, max_length: int) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", "\ufffd", make_excerpt(text, max_length))
