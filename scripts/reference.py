"""Regenerates the reference sections of the docs: the check types, the HTTP routes and the commands."""

import json
from pathlib import Path
from typing import Any

import click
import msgspec

from agent_lab_sidecar.checks.registry import CHECK_TYPES
from agent_lab_sidecar.cli import main
from agent_lab_sidecar.server.routes import ROUTES

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
MARKER = "<!-- The rest of this page is written by scripts/reference.py. -->\n"


def render_pages() -> dict[Path, str]:
    """Return the text of each reference page, with the section after `MARKER` regenerated."""
    sections = {
        DOCS_DIRECTORY / "checks.md": _render_checks(),
        DOCS_DIRECTORY / "http-api.md": _render_routes(),
        DOCS_DIRECTORY / "cli.md": _render_commands(),
    }
    return {page: page.read_text("utf-8").partition(MARKER)[0] + MARKER + section for page, section in sections.items()}


def _render_checks() -> str:
    _, schemas = msgspec.json.schema_components(CHECK_TYPES)
    return "".join(_render_check(schemas[check_type.__name__]) for check_type in CHECK_TYPES)


def _render_check(schema: dict[str, Any]) -> str:
    fields = schema["properties"]
    rows = [
        _render_field(name, field, is_required=name in schema["required"])
        for name, field in fields.items()
        if name not in ("type", "hard")
    ]
    table = "\n| Field | Type | Default | Description |\n|---|---|---|---|\n" + "".join(rows) if rows else ""
    return f"\n### `{fields['type']['enum'][0]}`\n\n{schema['description']}\n{table}"


def _render_field(name: str, field: dict[str, Any], *, is_required: bool) -> str:
    member = next(member for member in field.get("anyOf", [field]) if member["type"] != "null")
    type_name = f"list of {member['items']['type']}s" if member["type"] == "array" else member["type"]
    default = "required" if is_required else f"`{json.dumps(field['default'])}`"
    return f"| `{name}` | {type_name} | {default} | {field['description']} |\n"


def _render_routes() -> str:
    rows = (f"| `{route.method} {route.path}` | {route.summary} |\n" for route in ROUTES)
    return "\n| Route under `/agent-lab/api` | Description |\n|---|---|\n" + "".join(rows)


def _render_commands() -> str:
    root = click.Context(main, info_name="agent-lab", terminal_width=110, **main.context_settings)
    commands = {name: command for name in main.list_commands(root) if (command := main.get_command(root, name))}
    return "".join(
        f"\n## {name}\n\n```text\n{click.Context(command, root, name).get_help()}\n```\n"
        for name, command in commands.items()
    )


if __name__ == "__main__":
    for page, text in render_pages().items():
        page.write_text(text, "utf-8", newline="\n")
