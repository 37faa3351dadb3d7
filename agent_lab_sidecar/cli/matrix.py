"""The `matrix` and `set-start` commands."""

from collections.abc import Iterator
from typing import get_args

import click

from ..analysis.matrix import MatrixCell, MatrixRow
from ..common.messages import Message
from ..common.text import make_excerpt
from ..store.index import RunIndex
from ..store.store import Store
from ..tasks.matrix import DEFAULT_K, TaskFilter, build_matrix
from ..tasks.operations import set_start_state
from .formatting import format_columns, print_problems
from .output import json_option, print_json, print_text


@click.command("matrix")
@click.option("--search", default="", metavar="WORDS", help="Search the task's key, name, title or prompt.")
@click.option("--only", type=click.Choice(get_args(TaskFilter)), default="all", help="Show only tasks in this state.")
@click.option("--split", is_flag=True, help="Also split cells by tools, system prompt and sandbox.")
@click.option("-k", type=int, default=DEFAULT_K, show_default=True, help="The k of pass@k and pass^k.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Show only the N tasks with the newest runs.")
@json_option
def matrix_command(search: str, only: TaskFilter, split: bool, k: int, limit: int | None, as_json: bool) -> None:
    """Show how often each variant passes each task."""
    matrix = build_matrix(RunIndex(Store()), search=search, only=only, split=split, k=k, limit=limit)
    print_problems(matrix.problems)
    if as_json:
        print_json(matrix)
    elif matrix.total:
        header = ("  VARIANT", "PASSED", "95%", f"PASS@{k}", f"PASS^{k}", "CALLS", "TOKENS", "SECONDS", "PER PASS", "")
        tables = (f"{_format_heading(row)}\n{format_columns([header, *_format_variants(row)])}" for row in matrix.tasks)
        print_text("\n\n".join(tables))
        if len(matrix.tasks) < matrix.total:
            print_text("\n" + Message("cli.task-page", visible_count=len(matrix.tasks), total_count=matrix.total))
    else:
        print_text(Message("cli.no-matching-tasks" if search or only != "all" else "cli.no-runs"))


@click.command("set-start")
@click.argument("run_id", metavar="RUN")
@json_option
def set_start_command(run_id: str, as_json: bool) -> None:
    """Make the files that RUN started from the start state of its task."""
    index = RunIndex(Store())
    start_state = set_start_state(index, index.store.read_summary(run_id).task_key, run_id)
    if as_json:
        print_json(start_state)
    else:
        print_text(Message("tasks.start-state-set", task_key=start_state.task_key, run_id=run_id))


def _format_heading(row: MatrixRow) -> str:
    checks_label = (
        "unreadable checks" if row.problem else "unchecked" if row.unchecked else f"checks: {row.check_count}"
    )
    project_label = f"  [{make_excerpt(row.project, 40)}]" if row.project else ""
    return f"{row.key}  {make_excerpt(row.name or row.title or row.prompt, 70)}  ({checks_label}){project_label}"


def _format_variants(row: MatrixRow) -> Iterator[tuple[str, ...]]:
    for variant, cell in row.cells.items():
        yield f"  {variant}", *_format_metrics(cell)
        for fingerprint, part in cell.parts.items():
            yield f"    fingerprint {fingerprint}", *_format_metrics(part)


def _format_metrics(cell: MatrixCell) -> tuple[str, ...]:
    notes = [
        f"{cell.could_not_run} could not run" if cell.could_not_run else "",
        f"{cell.fingerprint_count} fingerprints" if cell.fingerprint_count > 1 else "",
        *(f"other {condition.replace('-', ' ')}" for condition in cell.differences),
    ]
    return (
        f"{cell.passed}/{cell.total}",
        f"{cell.interval[0]:.0%}-{cell.interval[1]:.0%}" if cell.interval else "-",
        _format_number(cell.pass_at_k, ".0%"),
        _format_number(cell.pass_all_k, ".0%"),
        _format_number(cell.mean_tool_calls, ",.1f"),
        _format_number(cell.mean_tokens, ",.0f"),
        _format_number(cell.mean_duration_ms and cell.mean_duration_ms / 1000, ",.1f"),
        _format_number(cell.tokens_per_solved, ",.0f"),
        ", ".join(filter(None, notes)),
    )


def _format_number(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
