"""Renders a suite's report as JUnit XML: a test suite for each candidate, and a test case for each task."""

from ..analysis.gate_types import CandidateVerdict, TaskVerdict
from ..common.messages import Message
from ..records.status import Status
from ..suite.results import SuiteReport
from .junit import JunitCase, JunitSuite, render_junit
from .suite_text import format_counts, format_verdict, list_candidate_sentences, list_failures


def render_suite_junit(report: SuiteReport) -> bytes:
    """Return `report` as JUnit XML. A case fails only if it fails the gate, so a flaky task passes."""
    return render_junit([_build_candidate_suite(report, candidate) for candidate in report.candidates])


def _build_candidate_suite(report: SuiteReport, candidate: CandidateVerdict) -> JunitSuite:
    status: Status = "failed" if candidate.verdict == "regressed" else candidate.verdict
    sentences = [*(report.problems if status == "could-not-run" else ()), *list_candidate_sentences(candidate)]
    cases = [_build_task_case(report, candidate, task) for task in report.tasks if task.variant == candidate.variant]
    properties = {"variant": report.variant_keys[candidate.variant], "job": report.job or ""}
    suite_case = JunitCase("the suite as a whole", status, "\n".join(sentences))
    return JunitSuite(f"{report.suite} {candidate.variant}", [*cases, suite_case], properties)


def _build_task_case(report: SuiteReport, candidate: CandidateVerdict, task: TaskVerdict) -> JunitCase:
    status: Status = "could-not-run" if task.finding == "could-not-run" else "passed"
    if task.finding in ("violated", "regressed") or (
        candidate.verdict == "failed" and task.trials.failed and not task.baseline
    ):
        status = "failed"
    lines = [_describe_task_result(report, task), *list_failures(report, task)]
    faults = (trial.fault for trial in report.list_trials(task.task, task.variant, "could-not-run"))
    lines += dict.fromkeys(fault.to_message() for fault in faults if fault)
    duration_ms = sum(
        trial.duration_ms
        for outcome in ("passed", "failed")
        for trial in report.list_trials(task.task, task.variant, outcome)
    )
    return JunitCase(task.task, status, "\n".join(lines), duration_ms / 1000)


def _describe_task_result(report: SuiteReport, task: TaskVerdict) -> Message:
    return Message(
        "reports.task-result-with-baseline" if task.baseline else "reports.task-result",
        finding=format_verdict(task.finding),
        counts=format_counts(task.trials),
        baseline_counts=format_counts(task.baseline),
        baseline=report.baseline,
    )
