"""The record base classes, and the JSON and msgpack encoders and decoders."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec

from .messages import Language, Message
lazy from .validation import build_json_error

# An escaped backslash and a complete pair are matched first, so that only a lone surrogate reaches the group.
_LONE_SURROGATE = re.compile(rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w)")
_LINE_BATCH_SIZE = 128


class Record(msgspec.Struct, frozen=True, rename="camel"):
    """An immutable struct with camelCase keys."""


class StrictRecord(Record, frozen=True, forbid_unknown_fields=True):
    """A record that users write. An unknown key is an error, so that a misspelled one is not ignored."""


def replace_lone_surrogates(data: bytes) -> bytes:
    """Return the JSON `data` with each lone surrogate escape replaced by U+FFFD.

    JavaScript writes one when it truncates a string, and msgspec rejects it.
    """
    return _LONE_SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)


def decode_json[T](data: bytes, target_type: type[T] | Any, source: str) -> T:
    """Decode `data`, which a user may have written, as `target_type`.

    `source` names the input in the InvalidInputError, and may be a Message.
    """
    data = data.removeprefix(b"\xef\xbb\xbf")
    value: T
    try:
        try:
            value = msgspec.json.decode(data, type=target_type, dec_hook=decode_message)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            data = replace_lone_surrogates(data)
            value = msgspec.json.decode(data, type=target_type, dec_hook=decode_message)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise build_json_error(error, source, data, target_type) from None
    return value


def decode_message(_: type, value: Any) -> Message:
    """Return the Message for `value`, in either encoding. This is the `dec_hook` for types with a Message field."""
    return Message.from_json(value)


def get_message_schema(_: type) -> dict[str, str]:
    """Return the JSON Schema of a Message. This is the `schema_hook` for types with a Message field."""
    return {"type": "string"}


def _require_message(value: object) -> Message:
    if not isinstance(value, Message):
        raise TypeError(f"Cannot encode an object of type {type(value).__name__}")
    return value


def _encode_message_text(value: object) -> str:
    return str(_require_message(value))


def _encode_message_with_code(value: object) -> object:
    return _require_message(value).to_json()


_encode_lines = msgspec.json.Encoder(enc_hook=_encode_message_text).encode_lines
encode_json = partial(msgspec.json.encode, enc_hook=_encode_message_text)
"""The public format, in which a message is its English text."""
encode_json_with_codes = msgspec.json.Encoder(enc_hook=_encode_message_with_code).encode
"""For internal storage, where a message keeps its code and parameters."""
encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_encode_message_with_code).encode
"""For internal storage, where a message keeps its code and parameters."""


def encode_localized(value: object, language: Language) -> bytes:
    """Return `value` as JSON with its messages in `language`."""
    return msgspec.json.encode(value, enc_hook=lambda message: _require_message(message).render(language))


def encode_indented(value: object) -> bytes:
    """Return `value` as indented JSON with a final newline."""
    return msgspec.json.format(encode_json(value), indent=1) + b"\n"


def encode_item_per_line(fields: Mapping[str, object]) -> Iterator[bytes]:
    """Yield `fields` as an indented JSON object. A tuple has one item per line, and a Raw value keeps its layout."""
    for index, (name, value) in enumerate(fields.items()):
        yield b"%b\n %b: " % (b"," if index else b"{", encode_json(name))
        if isinstance(value, msgspec.Raw):
            yield bytes(value)
        elif isinstance(value, tuple) and value:
            for start in range(0, len(value), _LINE_BATCH_SIZE):
                yield b",\n  " if start else b"[\n  "
                yield _encode_lines(value[start : start + _LINE_BATCH_SIZE])[:-1].replace(b"\n", b",\n  ")
            yield b"\n ]"
        else:
            yield encode_indented(value)[:-1].replace(b"\n", b"\n ")
    yield b"\n}\n"
