"""Compares texts that dsh-agent-lab 0.4 truncated. Only the prefix that both runs stored can differ."""

import json
import re
from typing import Any

_KEY_PATTERN = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
# The start of a JSON string, up to its last complete character.
_STRING_PREFIX_PATTERN = re.compile(r'"(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*')
_MAX_PARTIAL_NOISE_CHARS = 200


def trim_to_known_prefix(a: str, a_truncated: bool, b: str, b_truncated: bool) -> tuple[str, str]:
    """Return `a` and `b`, both trimmed to the length of the shortest one that is truncated."""
    truncated_texts = [text for text, truncated in ((a, a_truncated), (b, b_truncated)) if truncated]
    if not truncated_texts:
        return a, b
    prefix = min(truncated_texts, key=len)
    end = len(prefix)
    if a[:end] != b[:end]:
        # Truncation may have split a path or an id, which normalization then did not recognize.
        tail_start = max(prefix.rfind("\n") + 1, end - _MAX_PARTIAL_NOISE_CHARS)
        other_tail = (b if prefix is a else a)[tail_start : end + 10]
        if placeholder := re.search(r"<(?:cwd|id|spill|time|masked)>", other_tail):
            end = tail_start + placeholder.start()
    return a[:end], b[:end]


def parse_truncated_arguments(prefix: str) -> tuple[dict[str, Any], str | None]:
    """Return the arguments in `prefix`, the start of a JSON object, and the key of the string that is truncated."""
    args: dict[str, Any] = {}
    position = 0
    while key_match := _KEY_PATTERN.match(prefix, position):
        try:
            key = json.loads(key_match[1])
        except ValueError:
            break
        try:
            value, position = json.JSONDecoder().raw_decode(prefix, key_match.end())
        except ValueError, RecursionError:
            try:
                string_match = _STRING_PREFIX_PATTERN.match(prefix, key_match.end())
                return (args | {key: json.loads(string_match[0] + '"')}, key) if string_match else (args, None)
            except ValueError:
                break
        if position < len(prefix):  # A number at the end of `prefix` may have lost digits.
            args[key] = value
    return args, None
