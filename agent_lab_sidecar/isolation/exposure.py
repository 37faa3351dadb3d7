"""Detects that an agent's shell reached a hidden path, where the sandbox could not hide it."""

import os
import re
from collections.abc import Iterable, Iterator

from ..records.dsh_tools import SHELL_TOOLS
from ..records.run import Call
from .mounts import is_within
from .view import CopyView

_SCRIPT_KEYS = frozendict({**dict.fromkeys(SHELL_TOOLS, "command"), "run_code": "code"})
_WORD = re.compile(r"""(?:\\ |[^\s"'`;|&<>()=,])+""")
_QUOTED_TEXT = re.compile(r"""(["'])([^"'\n]*)\1""")
_HOME_PREFIX = re.compile(r"^(?:~|\$\{?HOME\}?|\$env:USERPROFILE)(?=[/\\]|$)")
_GLOB_SUFFIX = re.compile(r"[^/\\]*[*?].*")
_RECURSIVE_COMMAND = re.compile(r"\b(?:find|fd|rg|ag|tar|rsync|(?:e?grep|cp)\b.* -(?:\w*[rR]|-recursive))|-Recurse\b")


def find_touched_path(view: CopyView, calls: Iterable[Call]) -> str | None:
    """Return a path that `view` conceals and that one of `calls` named or searched, as far as its text shows."""
    concealed_paths = [mount.path for mount in view.list_mounts(None) if mount.source != mount.path]
    for call in calls:
        script = call.args.get(_SCRIPT_KEYS.get(call.name, "")) if isinstance(call.args, dict) else None
        if not isinstance(script, str):
            continue
        directory = os.path.join(view.copy.working_directory, str(call.args.get("workdir") or ""))
        for path, is_recursive in _iter_named_paths(script, directory):
            # A directory between the store and the copy holds only names.
            if view.find_concealed_root(path) and (is_recursive or not is_within(view.copy.path, path)):
                return path
            if is_recursive and not is_within(path, view.copy.path):
                for concealed_path in concealed_paths:
                    if is_within(concealed_path, path):
                        return concealed_path
    return None


def _iter_named_paths(script: str, directory: str) -> Iterator[tuple[str, bool]]:
    """Yield the real path of each existing file in `script`, and whether the command reads what is below it."""
    for command in re.split(r"[;|&\n]+", script.replace("\0", "")):
        words = [word.replace("\\ ", " ") for word in _WORD.findall(command)]
        is_recursive = bool(_RECURSIVE_COMMAND.search(command))
        for word in (".", *words, *(text for _, text in _QUOTED_TEXT.findall(command))):
            expanded = _HOME_PREFIX.sub(lambda _: os.path.expanduser("~"), word)
            prefix, has_glob = _GLOB_SUFFIX.subn("", expanded)
            if os.path.exists(path := os.path.join(directory, prefix)):
                yield os.path.realpath(path), is_recursive or bool(has_glob and prefix.strip("/"))
        if words[:1] == ["cd"]:
            directory = os.path.join(directory, os.path.expanduser(_HOME_PREFIX.sub("~", (*words, "~")[1])))
