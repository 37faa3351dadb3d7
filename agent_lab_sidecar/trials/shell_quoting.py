"""Escapes the working copy's path in a recorded shell command, if it contains a space or another metacharacter."""

import re
from collections.abc import Iterator
from typing import Any

_MARKER = "\0"
"""Replaces each occurrence of the directory while the command is parsed."""
_METACHARACTER = re.compile(r"""[\s'"`$&|;()<>*?\[\]{}!#]""")
_COMMAND_SUBSTITUTION = r"\$\([^()]*\)"
_SHELL_TOKEN = re.compile(
    rf"""<<-?\s*['"]?(?P<delimiter>\w+)['"]?(?P<line>[^\n]*)(?P<heredoc>\n.*?^\s*(?P=delimiter)$)
    | (?P<single_quoted>'[^']*') | (?P<double_quoted>"(?>(?:\\.|{_COMMAND_SUBSTITUTION}|[^"\\])*)")
    | (?P<comment>(?<!\S)\#[^\n]*) | \\[^\0] | (?P<unquoted>\0)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_COMMAND_LITERAL = re.compile(r"""\bcommand["']?\s*:\s*(["'`])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)


def quote_directory(tool: str, args: Any, directory: str) -> Any:
    """Return the `args` of a call of `tool`, with `directory` escaped wherever a shell parses it."""
    key = {"bash": "command", "pwsh": "command", "run_code": "code"}.get(tool)
    text = args.get(key) if isinstance(args, dict) else None
    if not isinstance(text, str) or _MARKER in text or not _METACHARACTER.search(directory):
        return args
    text = text.replace(directory, _MARKER)
    if tool == "run_code":
        text = _COMMAND_LITERAL.sub(lambda match: _quote_in_literal(match, directory), text)
        return {**args, key: text.replace(_MARKER, directory)}
    return {**args, key: _replace_markers(text, _escape_occurrences(text, directory, "`" if tool == "pwsh" else "\\"))}


def _quote_in_literal(match: re.Match[str], directory: str) -> str:
    """Escape `directory` for the shell, and then for the JavaScript string literal that contains the command."""
    command = re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), match[2])
    paths = _escape_occurrences(command, directory, "\\")
    return _replace_markers(match[0], (re.sub(rf"[\\{match[1]}]", r"\\\g<0>", path) for path in paths))


def _replace_markers(text: str, replacements: Iterator[str]) -> str:
    return re.sub(_MARKER, lambda _: next(replacements), text)


def _escape_occurrences(command: str, directory: str, escape: str) -> Iterator[str]:
    """Yield `directory` for each marker in `command`, escaped for the quoting context of that marker."""
    for token in _SHELL_TOKEN.finditer(command):
        if token["unquoted"]:
            yield _METACHARACTER.sub(lambda match: escape + match[0], directory)
        elif token["single_quoted"]:
            yield from [directory.replace("'", "''" if escape == "`" else "'\\''")] * token[0].count(_MARKER)
        elif token["double_quoted"]:
            for part in re.findall(rf"{_COMMAND_SUBSTITUTION}|\0", token[0]):
                if part == _MARKER:
                    yield re.sub(r'["$`]', lambda match: escape + match[0], directory)
                else:
                    yield from _escape_occurrences(part, directory, escape)
        else:
            yield from _escape_occurrences(token["line"] or "", directory, escape)
            yield from [directory] * (token["heredoc"] or token["comment"] or "").count(_MARKER)
