"""Prints text, JSON and errors, escaped for terminals and CI runners."""

from typing import NoReturn

import click

from ..common.ci_commands import escape_ci_commands, escape_ci_commands_in_json
from ..common.codec import encode_json
from ..common.errors import LabError
from ..common.messages import Message

# An agent's text must not control the terminal, so control characters become Unicode control pictures or U+FFFD.
_CONTROL_REPLACEMENTS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"} | dict.fromkeys(
    [*range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)], 0xFFFD
)


def _store_json_flag(ctx: click.Context, _: click.Parameter, as_json: bool) -> bool:
    """Store `as_json` in `ctx`, where `exit_with_error` reads it."""
    ctx.meta["json"] = as_json
    return as_json


json_option = click.option("--json", "as_json", is_flag=True, callback=_store_json_flag, help="Print one JSON object.")


def escape_for_terminal(text: str) -> str:
    """Return `text` with its control characters replaced and its CI commands escaped."""
    return escape_ci_commands(text.translate(_CONTROL_REPLACEMENTS))


def print_text(text: str, *, err: bool = False) -> None:
    """Print the escaped `text` to stdout, or with `err` to stderr."""
    click.echo(escape_for_terminal(text), err=err)


def print_note(message: Message) -> None:
    """Print `message` to stderr as a note."""
    print_text(f"note: {message}", err=True)


def print_error(message: Message) -> None:
    """Print `message` to stderr, after the program name."""
    print_text(f"agent-lab: {message}", err=True)


def print_json(value: object) -> None:
    """Print `value` to stdout as one line of JSON, with CI commands escaped."""
    click.echo(escape_ci_commands_in_json(encode_json(value)))


def exit_with_error(ctx: click.Context, error: LabError) -> NoReturn:
    """Print `error` to stderr, and with `--json` also to stdout, then exit with code 2."""
    if ctx.meta.get("json"):
        print_json({"error": error.to_dict()})
    print_error(error.to_message())
    ctx.exit(2)
