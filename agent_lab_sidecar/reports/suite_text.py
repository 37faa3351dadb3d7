"""The sentences and table cells that a suite's terminal, Markdown, JUnit and HTML reports share."""

from ..analysis.gate_types import CandidateVerdict, CostChange, TaskFinding, TaskVerdict, TrialCounts, Verdict
from ..analysis.rate_difference import describe_difference
from ..common.messages import Message, join_messages
from ..common.text import add_label
from ..suite.results import SuiteReport

_MAX_FAILURES_PER_TASK = 3
_SEVERITY_ORDER = ("violated", "regressed", "could-not-run", "suspect", "failing", "flaky", "improved", "passing")
_VERDICT_CODES = frozendict(
    {
        "passed": "reports.verdict-passed",
        "failed": "reports.verdict-failed",
        "violated": "reports.verdict-violated",
        "regressed": "reports.verdict-regressed",
        "could-not-run": "reports.verdict-could-not-run",
        "suspect": "reports.verdict-suspect",
        "failing": "reports.verdict-failing",
        "flaky": "reports.verdict-flaky",
        "improved": "reports.verdict-improved",
        "passing": "reports.verdict-passing",
    }
)


def format_verdict(verdict: Verdict | TaskFinding) -> Message:
    """Return the display name of `verdict`."""
    return Message(_VERDICT_CODES[verdict])


def format_headline(report: SuiteReport) -> Message:
    """Return the suite name, the verdict and the cost of `report` on one line."""
    trial_count = sum(
        trial.outcome != "could-not-run" and trial.variant in report.variant_keys for trial in report.trials
    )
    return Message(
        "reports.headline",
        suite=report.suite,
        verdict=format_verdict(report.verdict),
        trial_count=trial_count,
        token_count=report.spent_tokens,
        seconds=report.spent_ms / 1000,
    )


def format_candidate_title(report: SuiteReport, candidate: CandidateVerdict) -> Message:
    """Return the heading of the section of `report` that describes `candidate`."""
    verdict = format_verdict(candidate.verdict)
    if report.baseline:
        return Message("reports.candidate-title", variant=candidate.variant, baseline=report.baseline, verdict=verdict)
    return add_label(candidate.variant, verdict)


def list_candidate_sentences(candidate: CandidateVerdict) -> list[Message]:
    """Return the reasons, the pass rates, the costs and the caveats of `candidate`."""
    sentences = list(candidate.reasons)
    reasons_include_rates = candidate.verdict == "passed" or candidate.suite_regressed
    if candidate.difference and not reasons_include_rates:
        sentences.append(describe_difference(candidate.difference))
    if candidate.tokens and candidate.duration_ms:
        tokens = Message("reports.tokens-per-trial", change=_format_cost_change(candidate.tokens, 1, 0))
        seconds = Message("reports.seconds-per-trial", change=_format_cost_change(candidate.duration_ms, 1000, 1))
        sentences.append(join_messages(tokens, seconds))
    return [*sentences, *candidate.caveats]


def list_candidate_tasks(report: SuiteReport, candidate: CandidateVerdict) -> list[TaskVerdict]:
    """Return the task verdicts of `candidate` in `report`, most severe first."""
    tasks = (task for task in report.tasks if task.variant == candidate.variant)
    return sorted(tasks, key=lambda task: _SEVERITY_ORDER.index(task.finding))


def format_counts(counts: TrialCounts | None) -> str:
    """Return `counts` as a table cell, such as `2/3`."""
    if counts is None:
        return "-"
    ratio = f"{counts.passed}/{counts.passed + counts.failed}"
    return (
        Message("reports.counts-with-not-run", ratio=ratio, not_run_count=counts.not_run) if counts.not_run else ratio
    )


def list_failures(report: SuiteReport, task: TaskVerdict) -> list[Message]:
    """Return the first distinct check failures of `task`, each labelled with the first run in which it occurred."""
    run_ids_by_detail: dict[Message, str | None] = {}
    for trial in report.list_trials(task.task, task.variant, "failed"):
        for detail in trial.failed_checks:
            run_ids_by_detail.setdefault(detail, trial.run_id)
    return [add_label(run_id, detail) for detail, run_id in run_ids_by_detail.items()][:_MAX_FAILURES_PER_TASK]


def _format_cost_change(cost: CostChange, divisor: int, precision: int) -> Message:
    return Message(
        "reports.cost-range" if cost.change is None else "reports.cost-range-with-change",
        baseline=f"{cost.baseline / divisor:,.{precision}f}",
        candidate=f"{cost.candidate / divisor:,.{precision}f}",
        change=cost.change,
    )
