"""Turns the errors of msgspec and of the JSON and TOML parsers into messages that name the key and the value.

msgspec reports an error only as text, so this module parses that text. The tests list every form of it.
"""

import ast
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
lazy from json import JSONDecodeError
lazy from tomllib import TOMLDecodeError

import msgspec

from .errors import InvalidInputError
from .messages import Message, join_messages
from .text import add_label
from .value_descriptions import describe_expectation, describe_type, describe_value, get_type_name, quote_excerpt

type _KeyPath = tuple[str | int, ...]

_ANY_KEY = "*"
_MAX_REDECODED_BYTES = 1 << 20
_MAX_CHOICES = 30
_LOCATED_ERROR = re.compile(r"(.*?)(?: - at (`key` in )?`\$([^`]*)`)?", re.DOTALL)
_PATH_SEGMENT = re.compile(r"\.([^.\[]+)|\[(\d+)\]|\[\.\.\.\]")


def describe_decode_error(error: Exception, value: Any = None, target_type: Any = Any) -> Message:
    """Return the message for the decoder's `error`. It has the parameter `key_path` unless the root is invalid.

    `value` is the untyped input, in which the invalid value is looked up. `target_type` supplies the valid choices.
    """
    if isinstance(error, msgspec.ValidationError):
        return _describe_validation_error(error, value, target_type)
    # msgspec.toml wraps the parser's error.
    is_wrapper = isinstance(error, msgspec.DecodeError) and error.__suppress_context__
    match error.__context__ if is_wrapper and error.__context__ else error:
        case UnicodeError():
            return Message("validation.invalid-utf8")
        case RecursionError():
            return Message("validation.nested-too-deeply")
        case JSONDecodeError(lineno=line, colno=column):
            return Message("validation.invalid-json-at-line", line=line, column=column)
        case TOMLDecodeError(lineno=line, colno=column, msg=reason):
            return Message("validation.invalid-toml", line=line, column=column, reason=reason)
    return _describe_syntax_error(str(error))


def build_decode_error(
    error: Exception, source: str, value: Any = None, target_type: Any = Any, remedy: Message | None = None
) -> InvalidInputError:
    """Return the error to raise for the decoder's `error` in the input named `source`, which may be a Message."""
    message = describe_decode_error(error, value, target_type)
    return InvalidInputError(add_label(source, message), message.get_remedy() or remedy)


def build_json_error(error: Exception, source: str, data: bytes, target_type: Any) -> InvalidInputError:
    """Return `build_decode_error` for the JSON `data`. The invalid value is looked up only in a small document."""
    value = None
    if isinstance(error, msgspec.ValidationError) and len(data) <= _MAX_REDECODED_BYTES:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            value = msgspec.json.decode(data)
    return build_decode_error(error, source, value, target_type)


def convert_value[T](value: Any, target_type: type[T] | Any, source: str, *, strict: bool = True) -> T:
    """Validate the untyped `value` as `target_type`. `source` names the input in the InvalidInputError."""
    try:
        converted: T = msgspec.convert(
            value, target_type, strict=strict, dec_hook=lambda _, item: Message.from_json(item)
        )
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise build_decode_error(error, source, value, target_type) from None
    return converted


def _describe_syntax_error(text: str) -> Message:
    if text == "Input data was truncated":
        return Message("validation.truncated")
    if "UTF-8" in text:
        return Message("validation.invalid-utf8")
    if not (match := re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", text)):
        return Message("validation.malformed")
    reason, offset = match[1], int(match[2])
    if reason == "trailing characters":
        return Message("validation.trailing-characters", offset=offset)
    if reason.startswith("trailing comma"):
        return Message("validation.trailing-comma", offset=offset)
    if reason == "object keys must be strings":
        return Message("validation.unquoted-key", offset=offset)
    if "escape" in reason or "surrogate" in reason:
        return Message("validation.invalid-escape", offset=offset)
    return Message("validation.invalid-json", offset=offset)


def _describe_validation_error(error: msgspec.ValidationError, root: Any, target_type: Any) -> Message:
    located = _LOCATED_ERROR.fullmatch(str(error))
    assert located
    text, is_key_error = located[1], bool(located[2])
    path = tuple(int(index) if index else key or _ANY_KEY for key, index in _PATH_SEGMENT.findall(located[3] or ""))
    cause = error.__cause__

    if cause and cause.args and isinstance(cause.args[0], Message):
        return _describe_record_error(cause.args[0], _find_value(root, path)[0])
    if is_key_error:
        return Message("validation.invalid-key", **_get_location(_find_value(root, path)[0]))
    if match := re.fullmatch(r"Object (missing required|contains unknown) field `(.*)`", text, re.DOTALL):
        is_missing, key = match[1] == "missing required", match[2]
        path, _ = _find_value(root, path, lambda item: isinstance(item, Mapping) and (key in item) != is_missing)
        code = "validation.missing-key" if is_missing else "validation.unknown-key"
        return Message(code, key_path=_format_key_path((*path, key)))
    if match := re.fullmatch(r"Invalid (enum )?value (.*)", text, re.DOTALL):
        return _describe_choice_error(match[2], root, path, target_type, is_tag=not match[1])
    if match := re.fullmatch(r"Expected `([^`]+)`(?:, got `([^`]+)`)?", text):
        path, value = _find_value(root, path, lambda item: get_type_name(item) == match[2])
        actual = describe_value(value, is_wrong_type=True) or (match[2] and describe_type(match[2], is_actual=True))
        return _describe_mismatch(describe_type(match[1]), actual or None, path)
    path, value = _find_value(root, path)
    if expected := describe_expectation(text):
        has_length = " length " in text and isinstance(value, str | list | tuple | Mapping)
        actual = Message("validation.length", length=len(value)) if has_length else describe_value(value)
        return _describe_mismatch(expected, actual, path)
    if "out of range" in text:
        return Message("validation.out-of-range", **_get_location(path))
    if cause:
        return _describe_record_error(Message.from_text(f"{text.rstrip('.')}."), path)
    return Message("validation.invalid-format", **_get_location(path))


def _describe_record_error(reason: Message, path: _KeyPath) -> Message:
    if not path:
        return reason
    reason = join_messages(reason, reason.get_remedy())
    return Message("validation.invalid-record", key_path=_format_key_path(path), reason=reason)


def _describe_mismatch(expected: Message, actual: str | None, path: _KeyPath) -> Message:
    if actual is None:
        return Message("validation.expected", expected=expected, **_get_location(path))
    return Message("validation.expected-actual", expected=expected, actual=actual, **_get_location(path))


def _describe_choice_error(literal: str, root: Any, path: _KeyPath, target_type: Any, *, is_tag: bool) -> Message:
    try:
        value = ast.literal_eval(literal)
    except ValueError, SyntaxError:
        value = literal[1:-1]  # The JSON decoder does not escape a tag.
    choices = _list_choices(target_type, path)
    path, _ = _find_value(root, path, lambda item: bool(item == value))
    actual = describe_value(value)
    if is_tag:
        return Message("validation.unknown-tag", actual=actual, choices=choices, **_get_location(path))
    if not choices:
        return Message("validation.unknown-choice", actual=actual, **_get_location(path))
    return _describe_mismatch(Message("validation.one-of", choices=choices), actual, path)


def _list_choices(target_type: Any, path: _KeyPath) -> list[str]:
    """Return the literals, enum values and tags that `target_type` allows at `path`."""
    inspect = msgspec.inspect
    choices: list[object] = []
    queue: list[tuple[object, _KeyPath]] = [(inspect.type_info(target_type), path)]
    for node, rest in queue:
        match node, rest:
            case inspect.UnionType(types=members), _:
                queue += [(member, rest) for member in members]
            case inspect.Metadata(type=inner), _:
                queue.append((inner, rest))
            case inspect.LiteralType(values=values), ():
                choices += values
            case inspect.EnumType(cls=enum_type), ():
                choices += [member.value for member in enum_type]
            case inspect.StructType(tag_field=tag_field, tag=tag), (key,) if key == tag_field:
                choices.append(tag)
            case inspect.StructType(fields=fields), (key, *_):
                queue += [(field.type, rest[1:]) for field in fields if field.encode_name == key]
            case inspect.CollectionType(item_type=inner) | inspect.DictType(value_type=inner), (_, *_):
                queue.append((inner, rest[1:]))
    return list(dict.fromkeys(map(str, choices)))[:_MAX_CHOICES]


def _find_value(root: Any, path: _KeyPath, is_invalid: Callable[[Any], bool] | None = None) -> tuple[_KeyPath, Any]:
    """Return `path` with its keys filled in and the value there, or `path` and None if that is ambiguous.

    msgspec omits the keys of a dictionary. It stops at the first error, so the first entry that `is_invalid` is meant.
    """
    candidates: list[tuple[_KeyPath, Any]] = [((), root)]
    for segment in path:
        candidates = [
            ((*prefix, key), child) for prefix, parent in candidates for key, child in _list_children(parent, segment)
        ]
    if len(candidates) == 1:
        return candidates[0]
    return next((candidate for candidate in candidates if is_invalid and is_invalid(candidate[1])), (path, None))


def _list_children(parent: Any, segment: str | int) -> list[tuple[str | int, Any]]:
    if isinstance(segment, int):
        return [(segment, parent[segment])] if isinstance(parent, list | tuple) and segment < len(parent) else []
    if not isinstance(parent, Mapping):
        return []
    if segment == _ANY_KEY:
        return [(str(key), child) for key, child in parent.items()]
    return [(segment, parent[segment])] if segment in parent else []


def _get_location(path: _KeyPath) -> dict[str, str]:
    """Return the parameters that name the value at `path` in a template."""
    if not path:
        return {"subject": Message("validation.root")}
    key_path = _format_key_path(path)
    return {"subject": key_path, "key_path": key_path}


def _format_key_path(path: _KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{_format_key(key)}" for key in path).removeprefix(".")


def _format_key(key: str) -> str:
    return key if re.fullmatch(r"[\w$@*-]{1,60}", key) else quote_excerpt(key)
