"""Estimates the cost of a suite job."""

from statistics import fmean

from ..analysis.gate_types import TrialEstimate
from ..analysis.regression import estimate_trials
from ..common.codec import Record
from ..common.messages import Message
from ..common.text import format_list
from ..jobs.limits import DEFAULT_CONCURRENCY, Budget
from ..jobs.protocols import JobSettings
from ..records.run import Stats
from ..store.index import RunIndex
from ..trials.tool_policy import ExternalTool
lazy from .plan import SuitePlan

_MAX_SAMPLED_RUNS = 20


class SuiteEstimate(Record, frozen=True):
    """The size and the expected cost of a suite job."""

    suite: str
    tasks: tuple[str, ...]
    variants: tuple[str, ...]
    trials: TrialEstimate
    tokens: int | None
    """For the expected trial count, from each task's earlier runs or its recording. None if there are none."""
    duration_ms: int | None
    budget: Budget
    notes: tuple[Message, ...]
    external_tools: tuple[ExternalTool, ...]
    """The tools that act outside the sandbox. A dry run starts no patch, so it omits those that patches add."""


def estimate_suite(
    index: RunIndex, plan: SuitePlan, settings: JobSettings, external_tools: tuple[ExternalTool, ...]
) -> SuiteEstimate:
    """Return the estimate for `plan` under `settings`, from the runs in `index`. It lists `external_tools`."""
    counts, notes, budget = estimate_trials(plan.policy), list(plan.notes), settings.budget
    samples = _collect_samples(index, plan)
    tokens = duration_ms = None
    if samples:
        mean_tokens = fmean(fmean(stats.total_tokens for stats in sample) for sample in samples.values())
        mean_duration_ms = fmean(fmean(stats.duration_ms for stats in sample) for sample in samples.values())
        concurrency = min(settings.concurrency or DEFAULT_CONCURRENCY, counts.minimum)
        tokens = round(counts.expected * mean_tokens) if plan.mode == "live" else 0
        duration_ms = round(counts.expected * mean_duration_ms / concurrency)
    if unsampled_tasks := [name for name in plan.tasks if name not in samples]:
        notes.append(Message("suite-jobs.unknown-cost", tasks=format_list(unsampled_tasks)))
    if tokens and budget.tokens and tokens > budget.tokens:
        notes.append(Message("suite-jobs.budget-too-small", tokens=budget.tokens))
    return SuiteEstimate(
        suite=plan.suite.name,
        tasks=tuple(plan.tasks),
        variants=plan.variant_names,
        trials=counts,
        tokens=tokens,
        duration_ms=duration_ms,
        budget=budget,
        notes=tuple(notes),
        external_tools=external_tools,
    )


def _collect_samples(index: RunIndex, plan: SuitePlan) -> dict[str, list[Stats]]:
    runs_by_task, samples = index.get_listing().by_task, {}
    for name, task in plan.tasks.items():
        runs = runs_by_task.get(plan.suite.get_task_key(name), [])
        live_stats = [run.stats for run in runs if not run.fault and run.replay and run.replay.mode == "live"]
        if sample := live_stats[:_MAX_SAMPLED_RUNS] or ([task.recording.stats] if task.recording else []):
            samples[name] = sample
    return samples
