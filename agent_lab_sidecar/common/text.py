"""Formats paths, excerpts and lists for messages."""

import os
from collections.abc import Collection, Sequence
lazy from difflib import get_close_matches

from .messages import Message

EXCERPT_CHARS = 300
_MAX_CHOICES = 30


def format_path(path: bytes | str) -> str:
    """Return `path` with the bytes that are not UTF-8 escaped, so that JSON can encode it."""
    return os.fsencode(path).decode(errors="backslashreplace")


def make_excerpt(text: str, limit: int = EXCERPT_CHARS) -> str:
    """Return the start of `text` on one line of at most `limit` characters."""
    line = " ".join(text[: limit * 8].split())
    return line if len(line) <= limit and len(text) <= limit * 8 else line[: limit - 1] + "…"


def format_list(items: Sequence[str | bytes], limit: int = 10) -> Message:
    """Return the first `limit` of `items` separated by commas, followed by the number of omitted ones."""
    visible = [item if isinstance(item, Message) else format_path(item) for item in items[:limit]]
    if len(items) > limit:
        return Message("common.truncated-list", items=visible, omitted_count=len(items) - limit)
    return Message("common.list", items=visible)


def add_label(label: object, message: Message) -> Message:
    """Return `message` after `label`, such as a path or a run id, and a colon."""
    return Message("common.labelled", label=label, message=message)


def suggest_choice(value: str, choices: Collection[str]) -> Message:
    """Return a remedy that names the one of `choices` that is closest to `value`, or else lists them."""
    if matches := get_close_matches(value.lower(), choices, 1, 0.7):
        return Message("common.closest-choice", choice=matches[0])
    return Message("common.choices", choices=list(choices)[:_MAX_CHOICES])
