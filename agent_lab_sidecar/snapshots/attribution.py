"""Decides from a session's tool calls which changes to its files may be the agent's."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any

from ..records.dsh_tools import ARGUMENT_ROLES, DESCRIPTIVE_ARGUMENTS, ID_TOOLS, SHELL_TOOLS, get_tool_access
from ..records.files import FileChange
from ..records.run import Run
from .job_output import iter_job_outputs

_SERVER_COMMAND = re.compile(
    r"(?:\w+=\S* +|(?:nohup|exec|npx|uv run|poetry run|bundle exec) +)*"
    r"(?:(?:npm|pnpm|yarn|bun)(?: run)? (?:dev|start|serve|preview|watch)\b|(?:sleep|vite|uvicorn|gunicorn|nodemon) "
    r"|vite$|(?:next|nuxt|astro) dev\b|(?:mkdocs|jekyll|ng) serve\b|(?:flask|streamlit) run\b|(?:rails|hugo) server\b"
    r"|\S*python[\d.]* (?:-m http\.server|manage\.py runserver)\b|node \S*server\.[cm]?[jt]s\b|tee |.* --watch\b)"
)
_COMMAND_SEPARATOR = re.compile(r"&&|[|;\n]+")


def may_write_files(tool: str, args: Any) -> bool:
    """Return whether calling `tool` with `args` may write to a local file."""
    return (
        tool in (*SHELL_TOOLS, "write", "edit", "str_replace_editor", "apply_patch")
        and get_tool_access(tool, args).writes
    )


def may_job_edit_files(command: str) -> bool:
    """Return whether the background job `command` may edit the project. A development server or watcher does not."""
    return any(
        not _SERVER_COMMAND.match(part) and may_write_files("bash", {"command": part})
        for part in filter(None, map(str.strip, _COMMAND_SEPARATOR.split(command)))
    )


def exclude_job_output(changes: Sequence[FileChange], run: Run, turn: int) -> tuple[FileChange, ...]:
    """Return `changes` without the files that a background command of `run` before `turn` redirected its output to."""
    cwd = run.session.cwd or "/"
    paths: set[str] = set()
    for call in run.trace:
        if call.name in SHELL_TOOLS and isinstance(call.args, dict) and (call.agent or call.turn < turn):
            command, directory = str(call.args.get("command")), posixpath.join(cwd, str(call.args.get("workdir") or ""))
            paths.update(iter_job_outputs(command, directory, is_background=bool(call.args.get("run_in_background"))))
    # The directory of a path with a variable is unknown.
    names = {posixpath.basename(path) for path in paths if "$" in path or "/~" in path}
    paths = set(map(posixpath.normpath, paths))
    return tuple(
        change
        for change in changes
        if posixpath.normpath(posixpath.join(cwd, change.path)) not in paths
        and posixpath.basename(change.path) not in names
    )


def may_bypass_sandbox(run: Run) -> bool:
    """Return whether a call of `run` may have written outside the working directory although it had a sandbox."""
    for call in run.trace:
        access = get_tool_access(call.name, call.args)
        if not access.writes or call.outcome == "denied":
            continue
        is_built_in = call.name in ARGUMENT_ROLES or call.name in DESCRIPTIVE_ARGUMENTS or call.name in ID_TOOLS
        if not is_built_in or (isinstance(call.args, dict) and call.args.get("sandbox_permissions")):
            return True
        # The sandbox lets file tools write to the temp directory, which may contain the repository.
        cwd = run.session.cwd or ""
        if access.target and not posixpath.normpath(posixpath.join(cwd, access.target)).startswith(f"{cwd}/"):
            return True
    return bool(run.approved_calls)
