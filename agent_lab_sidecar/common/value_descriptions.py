"""Describes types, constraints and values for validation messages, in the terms of JSON rather than of Python."""

import ast
import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

import msgspec

from .messages import Message

# A value may be a secret, and masking cannot find a part of one. A long string is therefore reduced to a short prefix.
_MAX_QUOTED_CHARS = 60
_MAX_WRONG_TYPE_CHARS = 16
_PREFIX_CHARS = 12

_TYPE_CODES = frozendict(
    int="validation.type-integer",
    float="validation.type-number",
    decimal="validation.type-number",
    str="validation.type-text",
    bytes="validation.type-text",
    bool="validation.type-boolean",
    null="validation.type-null",
    array="validation.type-array",
    object="validation.type-object",
    date="validation.type-date",
    time="validation.type-date",
    datetime="validation.type-date",
)
_BOUND_CODES = frozendict(
    {
        ">": "validation.greater-than",
        ">=": "validation.at-least",
        "<": "validation.less-than",
        "<=": "validation.at-most",
        "that's a multiple of": "validation.multiple-of",
    }
)
_PATTERN_CODES = frozendict(
    {
        r"\S": "validation.not-blank",
        r"^\s*[^\s\x00][^\x00]*$": "validation.not-blank-without-nul",
        r"^[^\x00-\x1f]+$": "validation.single-line",
        r"^[^\x00-\x1f]*[^\x00-\x20]$": "validation.trimmed-line",
        r"^\w[\w.-]*$": "validation.safe-name",
        r"^\w[\w./-]*$": "validation.revision",
        r"^[^\s#+]+$": "validation.variant-part",
        r"^\s*[^\s\x00-\x1f,|*]+\s*$": "validation.single-name",
        r"^[A-Za-z0-9_-]{1,64}\Z": "validation.ascii-name",
    }
)


def get_type_name(value: object) -> str:
    """Return msgspec's name for the type of `value`."""
    if isinstance(value, Mapping):
        return "object"
    if isinstance(value, list | tuple):
        return "array"
    return "null" if value is None else type(value).__name__


def describe_type(type_names: str, *, is_actual: bool = False) -> Message:
    """Return the description of msgspec's `type_names`, such as `int | str`.

    Unless `is_actual`, null is left out of a union: it only means that the key is optional.
    """
    names = type_names.split(" | ")
    if not is_actual and len(names) > 1:
        names = [name for name in names if name != "null" and not (name == "int" and "float" in names)]
    codes = dict.fromkeys(_TYPE_CODES.get(name, "validation.type-other") for name in names)
    return reduce(lambda first, second: Message("validation.either", first=first, second=second), map(Message, codes))


def describe_expectation(text: str) -> Message | None:
    """Return the description of the constraint in msgspec's error `text`, or None if it has none."""
    if match := re.fullmatch(r"Expected `\w+` ([<>]=?|that's a multiple of) (\S+)", text):
        return Message(_BOUND_CODES[match[1]], bound=match[2].removesuffix(".0"))
    if match := re.fullmatch(r"Expected `str` matching regex (.*)", text, re.DOTALL):
        pattern = ast.literal_eval(match[1])
        code = _PATTERN_CODES.get(pattern)
        return Message(code) if code else Message("validation.matching", pattern=pattern)
    length_error = r"Expected `(\w+)` of (at least |at most )?length ([<>]= )?(\d+)(?: to (\d+))?(?:, got \d+)?"
    if not (match := re.fullmatch(length_error, text)):
        return None
    value_type, comparison, length = describe_type(match[1]), match[2] or match[3], int(match[4])
    if match[5]:
        return Message("validation.length-range", type=value_type, min_length=length, max_length=int(match[5]))
    if not comparison:
        return Message("validation.exact-length", type=value_type, length=length)
    if comparison in ("at most ", "<= "):
        return Message("validation.max-length", type=value_type, length=length)
    if length == 1:
        return Message("validation.not-empty", type=value_type)
    return Message("validation.min-length", type=value_type, length=length)


def describe_value(value: Any, *, is_wrong_type: bool = False) -> str | None:
    """Return `value` as JSON if it is a short scalar, and otherwise its type. Return None for None, which is unknown.

    With `is_wrong_type`, the type explains the error, so only a very short string is quoted.
    """
    if value is None:
        return None
    if isinstance(value, str) and not (is_wrong_type and len(value) > _MAX_WRONG_TYPE_CHARS):
        return quote_excerpt(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(value) if is_wrong_type else str(value).removesuffix(".0")
    if isinstance(value, int) and value.bit_length() <= 64:
        return str(value)
    return describe_type(get_type_name(value), is_actual=True)


def quote_excerpt(text: str) -> str:
    """Return `text`, or only its start if it is long, as a JSON string."""
    excerpt = text if len(text) <= _MAX_QUOTED_CHARS else f"{text[:_PREFIX_CHARS]}…"
    return msgspec.json.encode(excerpt.encode(errors="replace").decode()).decode()
