"""Options that the commands which run agents share."""

from pathlib import Path

import click

_POSITIVE_FLOAT = click.FloatRange(0, min_open=True)
max_tokens_option = click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The job's token budget.")
max_minutes_option = click.option("--max-minutes", type=_POSITIVE_FLOAT, metavar="N", help="The job's time budget.")
start_directory_option = click.option(
    "--workspace",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Start from the current files in DIR instead of the run's start state.",
)


def _store_profile_name(ctx: click.Context, _: click.Parameter, name: str | None) -> None:
    ctx.meta["profile"] = name


profile_option = click.option(
    "--profile",
    metavar="NAME",
    expose_value=False,
    callback=_store_profile_name,
    help="The DSH profile. By default the one that Agent Lab is installed in.",
)


def get_profile_option() -> str | None:
    """Return the value of `profile_option` in the running command."""
    name: str | None = click.get_current_context().meta.get("profile")
    return name


def split_tool_names(ctx: click.Context, _: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names in the comma-separated `values` of a repeatable option. This is a click callback."""
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


live_tools_option = click.option(
    "--live-tools",
    metavar="PATTERN",
    multiple=True,
    callback=split_tool_names,
    help="Allow these tools to run although they act outside the sandbox. * matches any text.",
)
