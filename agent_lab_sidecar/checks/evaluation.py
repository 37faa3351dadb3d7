"""The evaluator that the gate, the matrix and suites share."""

from collections.abc import Sequence

from ..common.codec import Record
from ..common.messages import NO_MESSAGE, Message
from ..records.faults import Fault, get_run_fault
from ..records.status import Status
from ..records.summary import RunSummary
from .base import BaseCheck, CheckOutcome, Evidence, InconclusiveCheckError
from .registry import Check
from .reply import COMPLETED, TurnCompleted

_SCRIPT_TOOLS = ("bash", "pwsh", "run_code")


class CheckResult(Record, frozen=True):
    """The result of one check for one run."""

    type: str
    ok: bool
    detail: Message
    status: Status
    check: Check
    remedy: Message
    """How to make the check conclusive. Empty unless `status` is `could-not-run`."""


class RunGrade(Record, frozen=True):
    """The results of all checks for one run."""

    status: Status
    results: tuple[CheckResult, ...]
    """`turn-completed`, then the other checks in their order."""
    unchecked: bool
    """Whether `turn-completed` is the only check."""
    fault: Fault | None
    """Why the run itself could not run. If set, `results` do not affect `status`."""


def evaluate_checks(checks: Sequence[Check], evidence: Evidence) -> RunGrade:
    """Evaluate `turn-completed` and `checks` against `evidence`."""
    built_in = TurnCompleted(hard=any(check.hard for check in checks if isinstance(check, TurnCompleted)))
    results = tuple(_build_result(check, evidence) for check in (built_in, *list_custom_checks(checks)))
    statuses = {result.status for result in results}
    fault = get_run_fault(evidence.run)
    status: Status = "could-not-run"
    if not fault and "failed" in statuses:
        status = "failed"
    elif not fault and statuses == {"passed"}:
        status = "passed"
    return RunGrade(status, results, len(results) == 1, fault)


def list_custom_checks(checks: Sequence[Check]) -> list[Check]:
    """Return `checks` without `turn-completed`, which is always evaluated."""
    return [check for check in checks if not isinstance(check, TurnCompleted)]


def get_unchecked_status(run: RunSummary) -> Status:
    """Return the status that `evaluate_checks` gives `run` for no checks, without reading the run file."""
    if run.fault:
        return "could-not-run"
    return "passed" if run.end_reason == COMPLETED else "failed"


def _build_result(check: Check, evidence: Evidence) -> CheckResult:
    try:
        ok, detail = _evaluate_check(check, evidence)
    except InconclusiveCheckError as error:
        return CheckResult(check.type, False, error.reason, "could-not-run", check, error.remedy)
    return CheckResult(check.type, ok, detail, "passed" if ok else "failed", check, NO_MESSAGE)


def _evaluate_check(check: BaseCheck, evidence: Evidence) -> CheckOutcome:
    replay = evidence.run.replay
    if replay and replay.skipped_writes and check.depends_on_workspace:
        raise InconclusiveCheckError(Message("checks.writes-skipped", tool_name=replay.skipped_writes[0]))
    outcome = _get_outcome(check, evidence)
    # An escalated command that the sandbox stopped may not have made all of its changes to the copy.
    if (
        replay
        and not outcome.ok
        and check.depends_on_workspace
        and not set(replay.answered_tools).isdisjoint(_SCRIPT_TOOLS)
    ):
        raise InconclusiveCheckError(Message("isolation.escalation-incomplete", detail=outcome.detail))
    return outcome


def _get_outcome(check: BaseCheck, evidence: Evidence) -> CheckOutcome:
    """Evaluate `check`, and fall back to its stored outcome if the evidence is insufficient."""
    try:
        return check.evaluate(evidence)
    except InconclusiveCheckError:
        key = check.outcome_key
        outcome = evidence.find_stored_outcome(key) if key else None
        if outcome is None:
            raise
    return outcome if outcome.ok else CheckOutcome(False, outcome.detail.map_text(evidence.mask))
