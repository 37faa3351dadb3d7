"""Infers from its name and arguments what an external tool's call does in the workspace. Tools declare none of it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..common.codec import encode_json
from ..records.dsh_tools import get_tool_access
from ..records.run import Call, Run

_PATH_KEY = re.compile(r"(?:path|file|filename|dir|directory|folder|source|destination)s?$", re.IGNORECASE)
_REMOTE_KEYS = frozenset({"owner", "repo", "repository", "project_id", "bucket", "url"})
_PATCH_TARGET = re.compile(r"^(?:\+\+\+ (?:b/)?|\*\*\* \w+ File: )(\S+)", re.MULTILINE)
_INSPECTING_NAME = re.compile(r"(?:^|_)(?:tree|stat|info|status|diff|log|show|query|describe)(?:$|_)")
_EDITING_NAME = re.compile(r"(?:^|_)(?:apply|edit|patch|write|create|update|delete|remove|move)(?:$|_)")


def list_workspace_paths(args: Any, workspace: Path) -> list[Path]:
    """Return the paths in `workspace` that `args` name. A relative path in a remote repository is not local."""
    is_remote = isinstance(args, dict) and not _REMOTE_KEYS.isdisjoint(args)
    paths = []
    for key, text in _list_strings("", args):
        if text.startswith(str(workspace)) or (_PATH_KEY.search(key) and not is_remote and "://" not in text):
            paths += [workspace / text] if "\n" not in text and "\0" not in text and len(text) < 1000 else []
        elif not is_remote and key in ("patch", "diff", "input"):
            paths += (workspace / target for target in _PATCH_TARGET.findall(text))
    return [path for path in paths if path.is_relative_to(workspace)]


def is_writing_call(name: str, args: Any) -> bool:
    """Return whether calling the tool `name` with `args` probably modifies something."""
    if isinstance(args, dict) and (args.get("dryRun") or args.get("dry_run")):
        return False
    short_name = name.rpartition("__")[2].lower()
    if _EDITING_NAME.search(short_name):
        return True
    return get_tool_access(name, args).writes and not _INSPECTING_NAME.search(short_name)


def was_written_before(recording: Run, call: Call, path: Path) -> bool:
    """Return whether a call of `recording` before `call` may have written the file at `path`."""
    for earlier_call in recording.trace:
        if earlier_call.call_id == call.call_id:
            break
        if path.name in encode_json(earlier_call.args).decode() and is_writing_call(
            earlier_call.name, earlier_call.args
        ):
            return True
    return False


def _list_strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    match value:
        case str():
            yield key, value
        case dict():
            for child_key, child in value.items():
                yield from _list_strings(child_key, child)
        case list():
            for child in value:
                yield from _list_strings(key, child)
