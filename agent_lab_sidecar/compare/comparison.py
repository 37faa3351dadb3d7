"""Builds the comparison of two runs: aligned rows, similarity score, metrics and notes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from ..common.messages import Message
from ..common.text import add_label
from ..records.run import FAILURE_OUTCOMES, Run
from ..records.settings import CompareSettings
from ..records.truncation import is_truncated
from .baseline_variation import BaselineVariation
from .fingerprints import diff_fingerprints, diff_instructions, diff_system_prompts, diff_tools
from .normalized_calls import NormalizedTrace
from .results import (
    ComparedRun,
    Comparison,
    MetricDelta,
    MetricName,
    Row,
    RowCounts,
    RowSide,
    ScoreParts,
    TextDiff,
    ToolTotals,
)
from .textdiff import diff_texts
from .trace_alignment import AlignedRow, align_traces, has_only_top_level_calls, should_flatten_code_calls
from .v04_truncation import trim_to_known_prefix

_STATS_ATTRIBUTES: Mapping[MetricName, str] = {
    "toolCalls": "tool_calls",
    "failures": "failures",
    "steps": "steps",
    "totalTokens": "total_tokens",
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "cacheReadTokens": "cache_read_tokens",
    "durationMs": "duration_ms",
}


def build_comparison(
    a: Run, b: Run, settings: CompareSettings, *, texts: Mapping[str, str] = frozendict(), repeats: Sequence[Run] = ()
) -> Comparison:
    """Return the comparison of the baseline `a` with the candidate `b`, both normalized with `settings`.

    `texts` has the texts of both fingerprints by hash. `repeats` are runs that show the baseline variation of `a`.
    """
    trace_a, trace_b = NormalizedTrace(a, settings), NormalizedTrace(b, settings)
    aligned_rows = align_traces(trace_a, trace_b)
    counts = _count_statuses(aligned_rows)
    score, score_parts = _compute_score(a, b, counts)
    first_divergence = next((index for index, row in enumerate(aligned_rows) if row.status != "same"), None)
    variation_indexes: set[int] = set()
    if repeats and first_divergence is not None:
        variation = BaselineVariation(trace_a, [NormalizedTrace(repeat, settings) for repeat in repeats])
        variation_indexes = variation.find_row_indexes(trace_b, aligned_rows)

    fingerprint_differences = diff_fingerprints(a, b)
    differing_fields = {difference.field for difference in fingerprint_differences}
    system_prompt_diff = diff_system_prompts(a.fingerprint, b.fingerprint, texts)
    tool_changes = diff_tools(a.fingerprint, b.fingerprint, texts)
    notes = [*_iter_run_notes("A", a), *_iter_run_notes("B", b)]
    if should_flatten_code_calls(a, b) or should_flatten_code_calls(b, a):
        notes.append(Message("compare.code-mode-flattened"))
    if a.task_key != b.task_key:
        notes.append(Message("compare.different-tasks"))
    if "systemPrompt" in differing_fields and system_prompt_diff is None:
        notes.append(Message("compare.system-prompt-unknown"))
    if "tools" in differing_fields and tool_changes is None:
        notes.append(Message("compare.tool-list-unknown"))

    return Comparison(
        a=_build_compared_run(a),
        b=_build_compared_run(b),
        score=score,
        parts=score_parts,
        counts=counts,
        first_divergence=first_divergence,
        repeats=tuple(repeat.id for repeat in repeats),
        metrics=tuple(_iter_metric_deltas(a, b)),
        tools=_compute_tool_totals(a, b),
        fingerprint=fingerprint_differences,
        system_prompt=system_prompt_diff,
        tool_changes=tool_changes or (),
        instruction_changes=diff_instructions(a.fingerprint, b.fingerprint, texts),
        prompt=_diff_prose(trace_a, trace_b, "prompt"),
        final_text=_diff_prose(trace_a, trace_b, "final_text"),
        files=None,
        notes=tuple(notes),
        rows=tuple(_iter_rows(aligned_rows, variation_indexes)),
    )


def compute_similarity(a: Run, b: Run, settings: CompareSettings) -> float:
    """Return the `score` that `build_comparison` would give for `a`, `b` and `settings`."""
    aligned_rows = align_traces(NormalizedTrace(a, settings), NormalizedTrace(b, settings))
    return _compute_score(a, b, _count_statuses(aligned_rows))[0]


def _diff_prose(a: NormalizedTrace, b: NormalizedTrace, field_name: Literal["prompt", "final_text"]) -> TextDiff:
    left, right = getattr(a.run, field_name), getattr(b.run, field_name)
    if left != right:
        left, right = a.normalizer.normalize_prose(left), b.normalizer.normalize_prose(right)
    return diff_texts(
        *trim_to_known_prefix(left, is_truncated(a.run, field_name), right, is_truncated(b.run, field_name))
    )


def _count_statuses(rows: Sequence[AlignedRow]) -> RowCounts:
    return RowCounts(**Counter[str]([row.status for row in rows]))


def _compute_score(a: Run, b: Run, counts: RowCounts) -> tuple[float, ScoreParts]:
    row_count = counts.same + counts.args + counts.result + counts.flip + counts.missing + counts.added
    weighted_count = counts.same + 0.9 * counts.result + 0.5 * counts.args + 0.3 * counts.flip
    trace_score = weighted_count / row_count if row_count else 1
    ignore_tokens = _uses_recorded_replies(a) or _uses_recorded_replies(b)
    token_score = 1 if ignore_tokens else _compute_count_similarity(a.stats.total_tokens, b.stats.total_tokens)
    failure_score = _compute_count_similarity(a.stats.failures, b.stats.failures)
    total_score = 1 - 0.6 * (1 - trace_score) - 0.25 * (1 - token_score) - 0.15 * (1 - failure_score)
    parts = ScoreParts(*map(_convert_to_percent, (trace_score, token_score, failure_score)))
    return _convert_to_percent(total_score), parts


def _uses_recorded_replies(run: Run) -> bool:
    """Recorded replies use no tokens, so the token count of such a run does not reflect its behaviour."""
    return run.replay is not None and run.replay.mode != "live"


def _compute_count_similarity(a: int, b: int) -> float:
    return 1 - abs(a - b) / max(a, b, 1)


def _convert_to_percent(fraction: float) -> float:
    """A `fraction` below 1 is never rounded up to 100."""
    return 100.0 if fraction == 1 else min(round(100 * abs(fraction), 1), 99.9)


def _iter_rows(aligned_rows: Sequence[AlignedRow], variation_indexes: set[int]) -> Iterator[Row]:
    for index, row in enumerate(aligned_rows):
        left = right = None
        if (item := row.a) is not None:
            call, preview = item.call, item.format_preview()
            left = RowSide(item.index, call.outcome, call.turn, call.step, preview)
        if (item := row.b) is not None:
            call, preview = item.call, preview if row.status == "same" else item.format_preview()
            right = RowSide(item.index, call.outcome, call.turn, call.step, preview)
        yield Row(
            row.status, call.name, left, right, row.depth, row.parent, row.changed_keys, index in variation_indexes
        )


def _build_compared_run(run: Run) -> ComparedRun:
    return ComparedRun(
        run.id,
        run.task_key,
        run.variant,
        run.title,
        run.session,
        run.fingerprint,
        run.end_reason,
        run.prompt,
        run.final_text,
    )


def _iter_metric_deltas(a: Run, b: Run) -> Iterator[MetricDelta]:
    for name, attribute in _STATS_ATTRIBUTES.items():
        left, right = getattr(a.stats, attribute), getattr(b.stats, attribute)
        yield MetricDelta(name, left, right, right - left)


def _compute_tool_totals(a: Run, b: Run) -> tuple[ToolTotals, ...]:
    calls_a, calls_b = (Counter([call.name for call in run.trace]) for run in (a, b))
    failures_a, failures_b = (
        Counter([call.name for call in run.trace if call.outcome in FAILURE_OUTCOMES]) for run in (a, b)
    )
    return tuple(
        ToolTotals(name, calls_a[name], calls_b[name], failures_a[name], failures_b[name])
        for name, _ in (calls_a + calls_b).most_common()
    )


def _iter_run_notes(side: str, run: Run) -> Iterator[Message]:
    # The notes from the import are more specific, so the generic ones are only for a run that has none.
    yield from (add_label(side, note) for note in run.notes or _iter_generic_notes(run))
    if run.turns and run.end_reason is None and not run.log_truncated:
        yield Message("compare.run-in-progress", side=side)
    if has_only_top_level_calls(run):
        yield Message("compare.top-level-calls-only", side=side)
    if _uses_recorded_replies(run):
        yield Message("compare.tokens-excluded", side=side)
    if run.replay and run.replay.start_directory:
        yield Message("compare.start-directory-used", side=side, directory=run.replay.start_directory)


def _iter_generic_notes(run: Run) -> Iterator[Message]:
    if run.log_truncated:
        yield Message("compare.log-truncated")
    if any(subagent.missing for subagent in run.subagents):
        yield Message("compare.subagent-log-missing")
    if (
        is_truncated(run, "prompt")
        or is_truncated(run, "final_text")
        or any(is_truncated(call, "result") or is_truncated(call, "args") for call in run.trace)
    ):
        yield Message("compare.texts-truncated")
