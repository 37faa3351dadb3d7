"""Metadata about DSH's built-in tools. The arguments of any other tool are opaque data."""

import re
from typing import Any, Literal

import msgspec

ArgumentRole = Literal["file", "directory", "command", "prose", "id", "described"]

SHELL_TOOLS = ("bash", "pwsh")
JOB_TOOLS = ("job_output", "job_kill")
_SUBAGENT_TOOLS = ("subagent", "subagent_fork")
_FILE_TOOLS = ("read", "read_image", "write", "edit", "str_replace_editor", "apply_patch", "glob", "grep")
_OTHER_TOOLS = ("run_code", "workflow", "web_fetch", "web_search", "job_output", "job_list", "skill", "todo_write")

# Models add these keys even where a tool's schema lacks them, and the tool then ignores them.
DESCRIPTIVE_ARGUMENTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*SHELL_TOOLS, *_SUBAGENT_TOOLS, *_FILE_TOOLS, *_OTHER_TOOLS), ("description", "justification")),
    "job_kill": ("reason",),
}
"""The arguments of each tool that only describe the call."""
ARGUMENT_ROLES: dict[str, dict[str, ArgumentRole]] = {
    **{name: {"command": "command", "workdir": "directory"} for name in SHELL_TOOLS},
    **{name: {"file_path": "file", "path": "file"} for name in ("read", "read_image", "write", "edit")},
    **{name: {"path": "directory"} for name in ("glob", "grep")},
    **{name: {"prompt": "prose", "cwd": "directory"} for name in _SUBAGENT_TOOLS},
    **{name: {"job_id": "id"} for name in JOB_TOOLS},
    **{name: {"task_id": "id"} for name in ("bash_output", "bash_kill")},
    **{name: {"id": "id"} for name in ("schedule_update", "schedule_delete")},
    "send_message": {"agent_id": "id", "subagent_id": "id", "message": "prose"},
    "interrupt_agent": {"agent_id": "id"},
    "update_goal": {"goal_id": "id"},
    "str_replace_editor": {"path": "file"},
    "working_directory": {"cd": "file"},
    "run_code": {"code": "command"},
    "workflow": {"script": "command", "meta": "described"},
    "present": {"files": "described"},
}
"""How each argument of each tool is normalized."""
ARGUMENT_DEFAULTS = {("edit", "replace_all"): False, **{(name, "run_in_background"): False for name in SHELL_TOOLS}}
"""The default values of arguments, by tool and key."""

VERBATIM_TOOLS = frozenset({"read", "write", "edit", "glob", "grep", "str_replace_editor", "web_fetch", "web_search"})
"""Tools whose results quote files or pages, in which a duration is content rather than noise."""
ID_TOOLS = frozenset(
    {"send_message", "interrupt_agent", "list_agents", "create_goal", "get_goal", "update_goal"}
    | {"schedule_create", "schedule_update", "schedule_delete", "schedule_list"}
)
"""Tools whose results contain UUIDs that DSH generated."""

_MAIN_KEYS = ("command", "file_path", "pattern", "path", "url", "prompt", "code", "script", "cd", "name", "job_id")
_READ_TOOL_NAME = re.compile(r"(?:^|[_.-])(?:read|get|list|search|find|fetch|view|glob|grep|lookup|skill)(?:$|[_.-])")
_WRITE_TOOL_NAME = re.compile(r"(?:^|[_.-])(?:write|set|add|create|update|delete|remove|replace|mark|save)(?:$|[_.-])")
_READ_ONLY_COMMAND = re.compile(
    r"\s*(?:cd|ls|cat|head|tail|wc|pwd|echo|printf|grep|rg|stat|file|which|diff|du|tree|sed -n|"
    r"find(?!.* -(?:delete|exec|ok|fprint))|git (?:status|log|diff|show|blame|ls-files)|Get-\w+)(?:\s|$)"
)
_NON_WRITING_REDIRECT = re.compile(r"\d?>(?:&\d| ?/dev/null)")
_COMMAND_SEPARATORS = re.compile(r"[|&;\n]+")


def get_main_argument(args: dict[str, Any]) -> str | None:
    """Return the key in `args` whose value best identifies the call, or None."""
    for key in _MAIN_KEYS:
        if key in args and type(args[key]) is str:
            return key
    return None


class ToolAccess(msgspec.Struct, gc=False):
    """What a call reads or writes."""

    writes: bool
    target: str | None
    """The path or resource, or None if it is unknown."""


def get_tool_access(name: str, args: Any) -> ToolAccess:
    """Return what the tool `name` may access with `args`. A call is a write unless it is known to be read-only."""
    args = args if isinstance(args, dict) else {}
    if name in SHELL_TOOLS:
        return ToolAccess(not _is_read_only_command(str(args.get("command"))), None)
    if name in ("read", "read_image", "write", "edit", "str_replace_editor"):
        path = args.get("file_path", args.get("path"))
        writes = name in ("write", "edit") or args.get("command", "view") != "view"
        return ToolAccess(writes, path if isinstance(path, str) else None)
    if name in ("todo_write", "web_fetch", "web_search"):
        return ToolAccess(name == "todo_write", f"<{name}>")
    # DSH runs the subagents of one step concurrently, so their order is irrelevant.
    is_read_only = name in _SUBAGENT_TOOLS or (
        _READ_TOOL_NAME.search(name.lower()) and not _WRITE_TOOL_NAME.search(name.lower())
    )
    return ToolAccess(not is_read_only, None)


def _is_read_only_command(command: str) -> bool:
    if ">" in command:
        command = _NON_WRITING_REDIRECT.sub("", command)
    if ">" in command or "`" in command or "$(" in command or "<(" in command:
        return False
    return all(map(_READ_ONLY_COMMAND.match, _COMMAND_SEPARATORS.split(command)))


def has_access_conflict(first: ToolAccess, second: ToolAccess) -> bool:
    """Return whether `first` and `second` may have the same target, and at least one of them writes."""
    may_overlap = first.target is None or second.target is None or first.target == second.target
    return may_overlap and (first.writes or second.writes)
