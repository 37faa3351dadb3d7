"""Formats a comparison as text for a terminal."""

import shutil
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from operator import attrgetter

import click

from ..common.messages import Message
from ..compare.results import Comparison, DiffLine, FileDiff, Row, RowDetail, TextDiff
from ..compare.textdiff import diff_texts
from .formatting import format_columns
from .output import escape_for_terminal

_ROW_STYLES = {
    "same": ("=", None),
    "args": ("~", "yellow"),
    "result": ("≈", "cyan"),
    "flip": ("!", "magenta"),
    "missing": ("-", "red"),
    "added": ("+", "green"),
}
_METRIC_LABELS = {
    "toolCalls": "Tool calls",
    "failures": "Failures",
    "steps": "Steps",
    "totalTokens": "Tokens",
    "durationMs": "Duration, ms",
}
_CHANGE_LABELS = {"added": "only in B", "deleted": "only in A", "changed": "differs"}
_INSTRUCTION_LABELS = {
    "file": ("instructions", ""),
    "nested-file": ("instructions", ""),
    "skill-description": ("skills", " (description)"),
    "skill": ("skills", ""),
}
_DIFF_LINE_STYLES = {"same": (" ", None), "removed": ("-", "red"), "added": ("+", "green")}
# These limits apply unless `verbose` is set.
_MAX_LINES = 20
_CONTEXT_CHARS = 60


def format_comparison(
    comparison: Comparison,
    rows: Mapping[int, Row],
    row_details: Mapping[int, RowDetail],
    file_diffs: Mapping[str, FileDiff],
    *,
    verbose: bool,
    raw: bool,
) -> str:
    """Return `comparison` as styled text that lists `rows`, by row number, and expands `row_details` and `file_diffs`.

    With `verbose`, diffs are not truncated. With `raw`, the prompts and final replies are not normalized.
    """
    prompt_diff, reply_diff = comparison.prompt, comparison.final_text
    if raw:
        prompt_diff = diff_texts(comparison.a.prompt, comparison.b.prompt)
        reply_diff = diff_texts(comparison.a.final_text, comparison.b.final_text)
    sections = {
        "": _format_summary(comparison),
        "Configuration": _format_configuration(comparison, verbose),
        "Prompt": () if prompt_diff.same else _format_diff(prompt_diff, verbose),
        "Calls": _format_rows(rows, row_details, show_unchanged=False),
        "Totals": _format_totals(comparison),
        "Resulting files": _format_files(comparison, file_diffs),
        "Final reply": [f"  {Message('cli.no-differences')}"] if reply_diff.same else _format_diff(reply_diff, verbose),
    }
    bodies = {title: "\n".join(lines) for title, lines in sections.items()}
    return "\n\n".join(f"{_style_bold(title)}\n{body}" if title else body for title, body in bodies.items() if body)


def format_row(number: int, row: Row, detail: RowDetail) -> str:
    """Return `row` as styled text, followed by all of `detail`, including its unchanged lines."""
    return "\n".join(_format_rows({number: row}, {number: detail}, show_unchanged=True))


def _style_bold(text: str) -> str:
    return click.style(text, bold=True)


def _style_dim(text: str) -> str:
    return click.style(text, dim=True)


def _escape_line(text: object) -> str:
    return escape_for_terminal(str(text)).replace("\n", "␊")


def _format_summary(comparison: Comparison) -> Iterator[str]:
    yield format_columns(
        [label, *map(_escape_line, (run.id, run.variant, run.end_reason or "not ended"))]
        for label, run in (("A", comparison.a), ("B", comparison.b))
    )
    parts = comparison.parts
    yield ""
    yield _style_bold(f"Similarity {comparison.score:g}") + _style_dim(
        f"  (trace {parts.trace:g}, tokens {parts.tokens:g}, failures {parts.failures:g})"
    )
    counts = {status: getattr(comparison.counts, status) for status in _ROW_STYLES}
    yield ", ".join(
        click.style(f"{count:,} {status}", fg=_ROW_STYLES[status][1], dim=not count) for status, count in counts.items()
    )
    if comparison.first_divergence is not None:
        row = comparison.rows[comparison.first_divergence]
        positions = "; ".join(
            f"{label} turn {side.turn}, step {side.step}" for label, side in (("A", row.a), ("B", row.b)) if side
        )
        yield Message("cli.first-divergence", row_number=comparison.first_divergence + 1, positions=positions)
        if comparison.repeats:
            yield Message(
                "cli.baseline-variation",
                variation_count=sum(row.is_baseline_variation for row in comparison.rows),
                difference_count=len(comparison.rows) - counts["same"],
                repeat_count=len(comparison.repeats),
            )
    yield from (click.style(f"Note: {_escape_line(note)}", fg="yellow") for note in comparison.notes)


def _format_configuration(comparison: Comparison, verbose: bool) -> Iterator[str]:
    for difference in comparison.fingerprint:
        label = "system prompt" if difference.field == "systemPrompt" else difference.field
        a_value, b_value = (_escape_line(value or "not recorded") for value in (difference.a, difference.b))
        yield f"  {label}: {a_value} → {b_value}"
        if difference.field == "systemPrompt" and comparison.system_prompt:
            yield from _format_diff(comparison.system_prompt, verbose, "    ")
        for change in comparison.instruction_changes:
            field, suffix = _INSTRUCTION_LABELS[change.source]
            if field == difference.field:
                yield f"    {_escape_line(change.name)}{suffix}: {_CHANGE_LABELS[change.kind]}"
                yield from _format_diff(change.diff, verbose, "      ") if change.diff else ()
        for tool in comparison.tool_changes if difference.field == "tools" else ():
            yield f"    {_escape_line(tool.name)}: {_CHANGE_LABELS[tool.kind]}"
            for diff in (tool.description, tool.parameters):
                if not diff.same and (verbose or tool.kind == "changed"):
                    yield from _format_diff(diff, verbose, "      ")


def _format_rows(rows: Mapping[int, Row], details: Mapping[int, RowDetail], show_unchanged: bool) -> Iterator[str]:
    number_width = len(str(max(rows, default=0)))
    terminal_width = max(shutil.get_terminal_size((160, 0)).columns, 60)
    for number, row in rows.items():
        sign, color = _ROW_STYLES[row.status]
        sides = [side for side in (row.a, row.b) if side]
        outcomes = list(dict.fromkeys(side.outcome for side in sides))
        annotations = [
            *([" → ".join(outcomes)] if outcomes != ["ok"] else []),
            *([f"changed: {_escape_line(', '.join(row.changed_keys))}"] if row.changed_keys else []),
            *(["baseline variation"] if row.is_baseline_variation else []),
        ]
        indent = "  " * min(row.depth, 10)
        prefix = f"  {number:>{number_width}} {sign} {row.status:<7} {indent}{_escape_line(row.name)}  "
        suffix = f"  [{'; '.join(annotations)}]" if annotations else ""
        preview_width = max(terminal_width - len(prefix) - len(suffix), 30)
        first_preview, *other_previews = (
            _truncate_line(preview, preview_width) for preview in dict.fromkeys(side.preview for side in sides)
        )
        continuation = "".join(f"\n{'→ ':>{len(prefix)}}{preview}" for preview in other_previews)
        yield click.style(
            f"{prefix}{first_preview}{suffix}{continuation}",
            fg=None if row.is_baseline_variation else color,
            dim=row.is_baseline_variation or row.status == "same",
        )
        if number in details:
            yield from _format_row_detail(details[number], show_unchanged, " " * (number_width + 5))


def _truncate_line(text: str, max_length: int) -> str:
    return _escape_line(text if len(text) <= max_length else text[: max_length - 1] + "…")


def _format_row_detail(detail: RowDetail, show_unchanged: bool, indent: str) -> Iterator[str]:
    argument_diffs = ((argument.key or "arguments", argument.diff) for argument in detail.arguments)
    for label, diff in (*argument_diffs, ("result", detail.result)):
        if show_unchanged or not diff.same:
            yield indent + _style_bold(_escape_line(label))
            yield from _format_diff(diff, verbose=True, indent=indent, show_unchanged=show_unchanged)


def _format_totals(comparison: Comparison) -> Iterator[str]:
    metric_rows = [
        [
            f"  {_METRIC_LABELS[metric.name]}",
            f"{metric.a:,} → {metric.b:,}",
            f"{metric.delta:+,}" if metric.delta else "",
        ]
        for metric in comparison.metrics
        if metric.name in _METRIC_LABELS
    ]
    tool_rows = [
        [
            f"    {_escape_line(tool.name)}",
            f"{tool.calls_a:,} → {tool.calls_b:,}",
            f"failed {tool.failures_a:,} → {tool.failures_b:,}" if tool.failures_a or tool.failures_b else "",
        ]
        for tool in comparison.tools
    ]
    yield format_columns([metric_rows[0], *tool_rows, *metric_rows[1:]])


def _format_files(comparison: Comparison, file_diffs: Mapping[str, FileDiff]) -> Iterator[str]:
    if comparison.files == ():
        yield f"  {Message('cli.no-differences')}"
    files = comparison.files or ()
    for file in files if file_diffs else files[:_MAX_LINES]:
        changes = [f"{change} by {label}" for label, change in (("A", file.by_a), ("B", file.by_b)) if change]
        suffix = _style_dim(f" ({', '.join(changes)})") if changes else ""
        yield f"  {_escape_line(file.path)}: {_CHANGE_LABELS[file.kind]}{suffix}"
        if file_diff := file_diffs.get(file.path):
            if file_diff.diff:
                yield from _format_diff(file_diff.diff, verbose=True, indent="    ")
            else:
                yield _style_dim(f"    {Message('cli.no-file-diff', problem=file_diff.problem)}")
    if not file_diffs and len(files) > _MAX_LINES:
        yield _style_dim(f"  {Message('cli.omitted-files', file_count=len(files) - _MAX_LINES)}")


def _format_diff(diff: TextDiff, verbose: bool, indent: str = "  ", show_unchanged: bool = False) -> list[str]:
    lines = []
    for section in diff.sections:
        visible_lines = section.lines if show_unchanged or not section.folded else ()
        if not verbose:  # Limit each group, so that a long removal does not hide the lines that replace it.
            visible_lines = tuple(
                line
                for _, group in groupby(visible_lines, attrgetter("kind"))
                for line in islice(group, _MAX_LINES // 3)
            )
        lines += [indent + _format_diff_line(line, verbose) for line in visible_lines]
        if omitted_count := section.count - len(visible_lines):
            notice = Message("cli.unchanged-lines" if section.folded else "cli.omitted-lines", line_count=omitted_count)
            lines.append(_style_dim(f"{indent}  {notice}"))
    if not verbose and len(lines) > _MAX_LINES:
        return [*lines[:_MAX_LINES], _style_dim(f"{indent}  {Message('cli.diff-truncated')}")]
    return lines


def _format_diff_line(line: DiffLine, verbose: bool) -> str:
    sign, color = _DIFF_LINE_STYLES[line.kind]
    truncate_context = not verbose and (line.kind == "same" or len(line.parts) > 1)
    styled_parts = [click.style(f"{sign} ", fg=color)]
    for index, part in enumerate(line.parts):
        is_changed = index % 2 == 1
        if truncate_context and not is_changed and len(part) > 2 * _CONTEXT_CHARS + 10:
            part = f"{part[:_CONTEXT_CHARS]} … {part[-_CONTEXT_CHARS:]}"
        styled_parts.append(
            click.style(escape_for_terminal(part), fg=color, dim=not color or None, reverse=is_changed or None)
        )
    return "".join(styled_parts)
