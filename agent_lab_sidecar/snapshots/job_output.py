"""Finds the files that the background jobs of a shell command redirect their output to."""

import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise

_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*) | (?P<operator>&&|\|\||&>>?|\d*(?:>[>&|]?|<<<|<<-?|<&?)|\|&?|[&;()\n])
    | (?P<word>(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s&|;()<>])+)""",
    re.VERBOSE | re.DOTALL,
)
_OUTPUT_OPERATOR = re.compile(r"[&\d]*>[>&|]?")
_QUOTED_TEXT = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)""", re.DOTALL)


def iter_job_outputs(command: str, directory: str, *, is_background: bool) -> Iterator[str]:
    """Yield the output paths of the pipelines that `command`, which starts in `directory`, leaves running.

    With `is_background`, that includes its last pipeline. The paths may contain unexpanded variables.
    """
    words: list[str] = []
    outputs: list[str] = []
    list_directory, outer_directories, previous = directory, [], ""
    tokens = [*_iter_tokens(command.strip().rstrip(";")), ("&" if is_background else ";", "")]
    for operator, word in tokens:
        if not operator:
            if _OUTPUT_OPERATOR.fullmatch(previous):
                if not (previous.endswith("&") and word.isdecimal()):
                    outputs.append(posixpath.join(directory, word))
            elif "<" not in previous:
                words.append(word)
        elif "<" not in operator and ">" not in operator:
            if words[:1] == ["tee"]:
                outputs += (posixpath.join(directory, path) for path in words[1:] if not path.startswith("-"))
            elif words[:1] == ["cd"]:
                directory = posixpath.join(directory, words[-1] if words[1:] else "~")
            for option, script in pairwise(words):
                if re.fullmatch(r"-\w*c", option) and any(name.endswith("sh") for name in words):
                    yield from iter_job_outputs(script, directory, is_background=operator == "&")
            words = []
            if operator == "(":
                outer_directories.append((directory, list_directory))
                list_directory = directory
            elif operator == ")" and outer_directories:
                directory, list_directory = outer_directories.pop()
            elif operator == "&":
                yield from outputs
                outputs, directory = [], list_directory  # A background list runs in a subshell.
            elif operator in (";", "\n"):
                outputs, list_directory = [], directory
            elif operator in ("&&", "||"):
                outputs = []
        previous = operator


def _iter_tokens(command: str) -> Iterator[tuple[str, str]]:
    """Yield each operator or unquoted word of `command` as `(operator, word)`, without comments and heredoc bodies."""
    position, previous = 0, ""
    delimiters: list[str] = []
    while match := _TOKEN.search(command, position):
        position, operator = match.end(), match["operator"] or ""
        word = _QUOTED_TEXT.sub(lambda quoted: "".join(quoted.groups("")), match["word"] or "")
        if match["comment"] or match[0] == "\\\n":
            continue
        if previous in ("<<", "<<-"):
            delimiters.append(word)
        while operator == "\n" and delimiters:
            end = re.compile(rf"^\t*{re.escape(delimiters.pop(0))}$", re.MULTILINE).search(command, position)
            position = end.end() if end else len(command)
        previous = operator
        yield operator, word
