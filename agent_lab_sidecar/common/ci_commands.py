"""Prevents a CI runner from parsing printed text as a command, such as `::error::x` or `##[group]`."""

import re

# GitHub Actions skips leading whitespace, and its comparison ignores invisible characters. It finds `##[` anywhere
# in a line, as Azure Pipelines finds `##vso[` and TeamCity `##teamcity[`.
_LINE_COMMAND = re.compile(r"^(?:[^\w!-~\n]|\x1b\[[\d;]*m)*?(?=:[^\w -~\n]*:)", re.MULTILINE)
_INLINE_COMMAND = r"(##(?:vso|teamcity)?)\["


def escape_ci_commands(text: str) -> str:
    """Return `text` with a backslash in each command."""
    return re.sub(_INLINE_COMMAND, r"\1\\[", _LINE_COMMAND.sub(r"\g<0>\\", text) if ":" in text else text)


def escape_ci_commands_in_json(document: bytes) -> bytes:
    """Return the JSON `document` with commands escaped and the same value. No line of JSON starts with a colon."""
    return re.sub(_INLINE_COMMAND.encode(), rb"\1\\u005b", document)


def escape_ci_commands_in_xml(document: bytes) -> bytes:
    """Return the XML `document` with its commands escaped and its content unchanged."""
    text = document.decode().replace("\r", "&#13;")
    text = re.sub(rf"({_LINE_COMMAND.pattern}):", r"\1&#58;", text, flags=re.MULTILINE)
    return re.sub(_INLINE_COMMAND, r"\1&#91;", text).encode()
