"""Plain-text formatting that several commands share."""

from collections.abc import Iterable, Sequence

from ..common.messages import Message, join_messages
from ..records.summary import FileProblem
from .output import print_error

_TIME_UNITS = ((86_400_000, "d"), (3_600_000, "h"), (60_000, "min"))
_MAX_PRINTED_PROBLEMS = 20


def format_age(milliseconds: int | None) -> str:
    """Return `milliseconds` in the largest unit that fits, such as `3 h`."""
    if milliseconds is None:
        return "unknown"
    unit_ms, unit_name = next((unit for unit in _TIME_UNITS if milliseconds >= unit[0]), (1000, "s"))
    return f"{milliseconds // unit_ms} {unit_name}"


def format_columns(rows: Iterable[Sequence[str]]) -> str:
    """Return `rows` as a table. The last column is not padded, so it can contain user text of any display width."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join([*map(str.ljust, row[:-1], widths, strict=False), row[-1]]).rstrip() for row in table)


def print_problems(problems: Sequence[FileProblem]) -> None:
    """Print the first of `problems` to stderr, followed by the number of omitted ones."""
    for problem in problems[:_MAX_PRINTED_PROBLEMS]:
        print_error(join_messages(problem.message, problem.remedy))
    if len(problems) > _MAX_PRINTED_PROBLEMS:
        print_error(Message("cli.omitted-problems", file_count=len(problems) - _MAX_PRINTED_PROBLEMS))
