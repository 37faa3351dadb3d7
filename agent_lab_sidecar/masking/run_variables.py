"""Finds key-file variables in a run's own calls. The files may have changed since, or be on another machine."""

import os
import re
from collections.abc import Iterable, Iterator

from ..records.placeholders import has_placeholder
from ..records.run import Call, Run
from .key_files import is_key_file, read_key_file
from .variables import Variable

_PATH_ARGUMENTS = ("file_path", "path")
_COMMAND_ARGUMENTS = ("command", "code")
_KEY_FILE_HINT = re.compile(r"\.(?:env|key|pem|ppk|ssh|aws|npmrc|pypirc|pgpass|netrc|git-cred)|id_[rde]")
_PATH_TOKEN = re.compile(r"[\w.~/\\-]+")
_QUOTED_VALUE = r""""[^"\n]*"|'[^'\n]*'"""
# Not anchored: a tool puts a line number or a file name first.
_OUTPUT_ASSIGNMENT = re.compile(rf"""(?<![\w$.])([A-Za-z_]\w*)=({_QUOTED_VALUE}|\S+(?: (?!#|\w+=)\S+)*)""")
_COMMAND_ASSIGNMENT = re.compile(rf"""(?<![\w$.])([A-Za-z_]\w*)=({_QUOTED_VALUE}|[^\s"';\\]+)""")
_SOURCE_EXPRESSION = re.compile(r"[\w.]+[(\[].*[)\]][,;]?|(?:process|import\.meta)\.env\..*")
# `grep -r` prints `path:line`, and DSH's grep tool prints the path above its `Line N:` rows.
_SEARCH_RESULT = re.compile(r"(?m)^([\w./\\-]++)(:.*|(?:\nLine \d+: .*)+)")


def find_run_variables(run: Run) -> Iterator[Variable]:
    """Yield the assignments that the calls of `run` read from or wrote to key files, and those files' variables."""
    paths: set[str] = set()
    for call in run.trace:
        for name, value in _find_assignments(call, paths):
            if not has_placeholder(value) and not _SOURCE_EXPRESSION.fullmatch(value):
                yield name, value[1:-1] if re.fullmatch(_QUOTED_VALUE, value) else value
    for path in paths:
        if os.path.isabs(absolute_path := os.path.join(run.session.cwd or "", os.path.expanduser(path))):
            yield from read_key_file(absolute_path, private_key_lines=True)


def _find_assignments(call: Call, paths: set[str]) -> list[Variable]:
    """Return the raw assignments in `call`, and add the key files that it names to `paths`."""
    assignments: list[Variable] = []
    if type(call.args) is not dict:
        return assignments
    for key, text in call.args.items():
        if key in _PATH_ARGUMENTS and type(text) is str and _KEY_FILE_HINT.search(text) and is_key_file(text):
            paths.add(text.replace("\0", ""))
            for content in (call.result, *call.args.values()):
                assignments += _OUTPUT_ASSIGNMENT.findall(content) if type(content) is str else ()
        elif key in _COMMAND_ARGUMENTS and type(text) is str and (named_paths := _find_key_file_paths(text)):
            paths.update(named_paths)
            assignments += _select_variables(_OUTPUT_ASSIGNMENT.finditer(call.result))
            assignments += _select_variables(_COMMAND_ASSIGNMENT.finditer(text))
    if call.name != "read" and ".env" in call.result:
        for path, lines in _SEARCH_RESULT.findall(call.result):
            assignments += _OUTPUT_ASSIGNMENT.findall(lines) if is_key_file(path) else ()
    return assignments


def _select_variables(matches: Iterable[re.Match[str]]) -> Iterator[Variable]:
    """Yield the `matches` that are upper case or start a line. The others may be keyword arguments in source code."""
    for match in matches:
        if match[1].isupper() or match.start() == 0 or match.string[match.start() - 1] == "\n":
            yield match[1], match[2]


def _find_key_file_paths(command: str) -> list[str]:
    tokens = _PATH_TOKEN.findall(command.replace("$HOME", "~")) if _KEY_FILE_HINT.search(command) else []
    return [token for token in tokens if is_key_file(token) and not token.endswith(("process.env", "meta.env"))]
