"""Summarizes a comparison in neutral English text for a model."""

import json
from collections.abc import Iterator

from .results import Comparison, Row

_MAX_FILES = 10
_STATUS_LABELS = frozendict(
    args="different arguments",
    result="different result",
    flip="failed on one side",
    missing="only in A",
    added="only in B",
)


def summarize_differences(comparison: Comparison, max_chars: int = 2000) -> str:
    """Return the differences of `comparison`, one per line, in at most `max_chars` characters."""
    lines = list(_iter_lines(comparison))
    if len(full_text := "\n".join(lines)) <= max_chars:
        return full_text
    remaining_chars = max_chars - len(f"({len(lines)} more lines omitted.)")
    line_count = 0
    while (remaining_chars := remaining_chars - len(lines[line_count]) - 1) >= 0:
        line_count += 1
    return "\n".join([*lines[:line_count], f"({len(lines) - line_count} more lines omitted.)"])[: max(max_chars, 0)]


def _quote_text(text: str) -> str:
    """Quoting prevents the agent's text from being read as a line of the summary."""
    return json.dumps(text[:200], ensure_ascii=False)


def _iter_lines(comparison: Comparison) -> Iterator[str]:
    counts = comparison.counts
    yield (
        f"Aligned calls: {counts.same} same, {counts.args} with different arguments, "
        f"{counts.result} with a different result, {counts.flip} that failed on one side only, "
        f"{counts.missing} only in A, {counts.added} only in B."
    )
    metrics = {metric.name: f"A {metric.a}, B {metric.b}" for metric in comparison.metrics}
    yield f"Failed calls: {metrics['failures']}. Tokens: {metrics['totalTokens']}."
    yield "The final replies are the same." if comparison.final_text.same else "The final replies differ."
    yield from comparison.notes
    if files := comparison.files:
        paths = ", ".join(_quote_text(file.path) for file in files[:_MAX_FILES])
        suffix = f" and {len(files) - _MAX_FILES} more" if len(files) > _MAX_FILES else ""
        yield f"Resulting files that differ: {paths}{suffix}."
    yield from (_format_row(row) for row in comparison.rows if row.status != "same")


def _format_row(row: Row) -> str:
    name = row.name if row.name.isidentifier() else _quote_text(row.name)
    sides = "; ".join(
        f"{label} {_quote_text(side.preview)} ({side.outcome})" for label, side in (("A", row.a), ("B", row.b)) if side
    )
    keys = f" [{', '.join(map(_quote_text, row.changed_keys))}]" if row.changed_keys else ""
    return f"- {name}, {_STATUS_LABELS[row.status]}{keys}: {sides}"
