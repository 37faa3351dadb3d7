"""The `compare` command."""

from collections.abc import Mapping
from pathlib import Path

import click

from ..common.ci_commands import escape_ci_commands
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..compare.results import Row, RowDetail, RowSide
from ..runs.comparison import compare_runs, iter_file_diffs, iter_row_details
from ..store.index import RunIndex
from ..store.store import Store
from .comparison_text import format_comparison, format_row
from .output import json_option, print_json
lazy from ..reports.html import render_comparison_html


@click.command("compare")
@click.argument("a_id", metavar="A")
@click.argument("b_id", metavar="B")
@click.option("-d", "--differences", "differences_only", is_flag=True, help="Omit the rows that are the same.")
@click.option("--details", is_flag=True, help="Expand every differing row and file, and do not truncate diffs.")
@click.option("--row", "row_number", type=click.IntRange(min=1), metavar="N", help="Show only row N, expanded.")
@click.option("--raw", is_flag=True, help="Like --details, but without normalizing the texts.")
@click.option(
    "--html", "html_path", type=click.Path(dir_okay=False, path_type=Path), help="Also write a single-file HTML report."
)
@json_option
def compare_command(
    a_id: str,
    b_id: str,
    differences_only: bool,
    details: bool,
    row_number: int | None,
    raw: bool,
    html_path: Path | None,
    as_json: bool,
) -> None:
    """Show how run B differs from the baseline A."""
    index = RunIndex(Store())
    masker = index.store.masker.with_file_cache()
    comparison = compare_runs(index, a_id, b_id, masker)
    rows = dict(enumerate(comparison.rows, 1))
    if html_path:
        html_path.parent.mkdir(parents=True, exist_ok=True)
        html_path.write_bytes(render_comparison_html(index, masker, a_id, b_id).encode())

    def load_row_details(numbers: list[int]) -> dict[int, RowDetail]:
        if not numbers:
            return {}
        call_indexes = [(_get_call_index(rows[number].a), _get_call_index(rows[number].b)) for number in numbers]
        return dict(zip(numbers, iter_row_details(index, a_id, b_id, call_indexes, masker, raw=raw), strict=True))

    if row_number:
        if row_number not in rows:
            raise InvalidInputError(Message("cli.row-not-found", row_number=row_number, row_count=len(rows)))
        detail = load_row_details([row_number])[row_number]
        if as_json:
            print_json(detail)
        else:
            click.echo(escape_ci_commands(format_row(row_number, rows[row_number], detail)))
        return
    if as_json:
        print_json(comparison)
        return

    verbose = details or raw
    if differences_only:
        rows = _select_differing_rows(rows)
    row_details = load_row_details(
        [number for number, row in rows.items() if raw or (details and row.status != "same")]
    )
    paths = [file.path for file in comparison.files or () if verbose]
    file_diffs = {diff.path: diff for diff in iter_file_diffs(index, a_id, b_id, paths, masker)} if paths else {}
    text = format_comparison(comparison, rows, row_details, file_diffs, verbose=verbose, raw=raw)
    click.echo(escape_ci_commands(text))


def _get_call_index(side: RowSide | None) -> int | None:
    return side.index if side else None


def _select_differing_rows(rows: Mapping[int, Row]) -> dict[int, Row]:
    """Return the `rows` that differ, and their ancestors, which show where a nested call was made."""
    selected_numbers: set[int] = set()
    for number, row in reversed(list(rows.items())):
        if row.status != "same" or number in selected_numbers:
            selected_numbers.update([number] if row.parent is None else [number, row.parent + 1])
    return {number: row for number, row in rows.items() if number in selected_numbers}
