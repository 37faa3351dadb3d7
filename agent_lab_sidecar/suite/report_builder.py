"""Builds the report of a suite job from its trials."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from ..analysis.regression import compute_verdict
from ..common.messages import Message
from ..jobs.state import Job
from .plan import SuitePlan
from .results import SuiteReport, SuiteTrial

_MAX_LISTED_FAULTS = 5


def build_suite_report(
    plan: SuitePlan, job: Job | None, trials: Sequence[SuiteTrial], problem: Message | None = None
) -> SuiteReport:
    """Return the unmasked report on `trials` of `plan`. Without `job`, `problem` says why none was started."""
    verdict = compute_verdict(plan.policy, trials)
    problem = _describe_stop(job) if job else problem
    if problem:
        candidates = tuple(
            replace(candidate, verdict="could-not-run") if candidate.verdict == "passed" else candidate
            for candidate in verdict.candidates
        )
        verdict = replace(verdict, verdict="could-not-run", candidates=candidates)
    if plan.mode == "recorded-model":
        caveats = (Message("suite-jobs.recorded-model-caveat"),)
        verdict = replace(verdict, candidates=tuple(replace(entry, caveats=caveats) for entry in verdict.candidates))
    if any(trial.isolation == "file-tools" for trial in trials):
        caveat = Message("isolation.file-tools-only")
        candidates = tuple(replace(entry, caveats=(*entry.caveats, caveat)) for entry in verdict.candidates)
        verdict = replace(verdict, candidates=candidates)
    fault_counts = Counter(trial.fault for trial in trials if trial.fault and trial.variant in plan.variant_names)
    fault_messages = [
        Message("suite-jobs.trials-could-not-run", trial_count=count, fault=fault.to_message())
        for fault, count in fault_counts.most_common(_MAX_LISTED_FAULTS)
    ]
    return SuiteReport(
        **asdict(verdict),
        suite=plan.suite.name,
        job=job.id if job else None,
        state=job.state if job else "could-not-run",
        mode=plan.mode,
        spent_tokens=job.spent_tokens if job else 0,
        spent_ms=job.spent_ms if job else 0,
        problems=(problem, *fault_messages) if problem else tuple(fault_messages),
        notes=tuple(plan.notes),
        task_keys={name: plan.suite.get_task_key(name) for name in plan.tasks},
        variant_keys={variant_name: trial.variant.key for (_, variant_name), trial in plan.trials.items()},
        trials=tuple(sorted(trials, key=lambda trial: trial.task)),
    )


def _describe_stop(job: Job) -> Message | None:
    match job.state:
        case "out-of-budget":
            return Message("suite-jobs.out-of-budget", job_id=job.id)
        case "cancelled":
            return Message("suite-jobs.cancelled", job_id=job.id)
        case "interrupted":
            return Message("suite-jobs.interrupted", job_id=job.id)
    return None
