"""User-facing messages: a stable code, named parameters, and a template per language.

The code `jobs.not-found` is the key of an entry in `locale/en/jobs.json` and `locale/zh/jobs.json`. Templates use
`str.format` syntax with two additions: a list parameter is joined with commas, and `{count:trial|trials}` selects the
singular or the plural. The optional entry `<code>.remedy` says what the user can do about the message.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any, Literal, Self

import msgspec

Language = Literal["en", "zh"]
type Parameter = str | int | float | tuple[Parameter, ...]

CATALOG_DIRECTORY = Path(__file__).parents[1] / "locale"
TEXT_CODE = "text"
"""The code of a text that has no template, such as the output of another program."""

_SEQUENCE_CODE = "sequence"
_TEMPLATE_ERRORS = (LookupError, ValueError, TypeError)
_MAX_DEPTH = 32
_LIST_SEPARATORS = frozendict(en=", ", zh="、")
_SENTENCE_SEPARATORS = frozendict(en=" ", zh="")


class Message(str):
    """A string whose value is the English text, and which keeps the code and parameters that it was rendered from.

    String operations return a plain `str`, so combine messages with `join_messages`, or pass one as a parameter.
    """

    __slots__ = ("code", "parameters")
    code: str
    parameters: Mapping[str, Parameter]

    def __new__(cls, code: str, /, **parameters: object) -> Self:
        normalized = {name: _normalize_parameter(value) for name, value in parameters.items()}
        return cls.restore(_render_template(code, normalized, "en"), code, normalized)

    @classmethod
    def restore(cls, text: str, code: str, parameters: Mapping[str, Parameter]) -> Self:
        """Return a message that was stored or sent. It keeps `text`, even if the template of `code` has changed."""
        message = str.__new__(cls, text)
        message.code, message.parameters = code, parameters
        return message

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Wrap `text` that Agent Lab did not write, and therefore cannot translate."""
        return cls.restore(_escape_surrogates(text), TEXT_CODE, frozendict())

    @classmethod
    def from_json(cls, value: Any, depth: int = 0) -> Self:
        """Return the message for a decoded JSON `value`: the result of `to_json`, or only the text.

        `depth` is its nesting level in another message.
        """
        match value:
            case str():
                return value if isinstance(value, cls) else cls.from_text(value)
            case {"text": str(text), "code": str(code), "parameters": dict(parameters)}:
                decoded = {name: _decode_parameter(item, depth + 1) for name, item in parameters.items()}
                return cls.restore(text, code, decoded)
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")

    def to_json(self) -> dict[str, object]:
        """Return the form in which a message is stored with its code."""
        return {"text": str(self), "code": self.code, "parameters": self.parameters}

    def get_remedy(self) -> Message:
        """Return the catalog's remedy for this message, or `NO_MESSAGE` if it has none."""
        code = f"{self.code}.remedy"
        if code in _get_catalog(code, "en"):
            with suppress(*_TEMPLATE_ERRORS):  # A stored message may lack a parameter.
                return Message(code, **self.parameters)
        return NO_MESSAGE

    def render(self, language: Language) -> str:
        """Return the text in `language`. A stored message that no longer fits its template stays English."""
        if language != "en":
            with suppress(*_TEMPLATE_ERRORS):
                return _render_template(self.code, self.parameters, language)
        return str(self)

    def map_text(self, transform: Callable[[str], str]) -> Message:
        """Apply `transform`, such as masking, to the text and to every parameter.

        The code is dropped if the text that the transformed parameters render as still needs transforming.
        """
        text = transform(str(self))
        parameters = {name: _map_parameter(value, transform) for name, value in self.parameters.items()}
        if text == self and parameters == self.parameters:
            return self
        with suppress(*_TEMPLATE_ERRORS):
            # A conversion such as `!r` can hide a parameter's value from `transform` in the original text.
            rendered = _render_template(self.code, parameters, "en")
            if (text := transform(rendered)) == rendered:
                return Message.restore(text, self.code, parameters)
        return Message.from_text(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Message.restore, (str(self), self.code, dict(self.parameters))


def join_messages(*messages: Message | None) -> Message:
    """Return the non-empty `messages` as consecutive sentences."""
    parts = tuple(filter(None, messages))
    if len(parts) < 2:
        return parts[0] if parts else NO_MESSAGE
    return Message.restore(" ".join(parts), _SEQUENCE_CODE, {"parts": parts})


@cache
def load_catalog(namespace: str, language: Language) -> dict[str, str]:
    """Return the templates of `namespace` in `language`, by code."""
    return msgspec.json.decode((CATALOG_DIRECTORY / language / f"{namespace}.json").read_bytes(), type=dict[str, str])


@cache
def list_namespaces() -> frozenset[str]:
    """Return the first parts of all codes. Each is the name of a catalog file."""
    return frozenset(name.removesuffix(".json") for name in os.listdir(CATALOG_DIRECTORY / "en"))


class _TemplateFormatter(Formatter):
    def __init__(self, language: Language) -> None:
        self._language = language

    def format_field(self, value: Any, format_spec: str) -> str:
        if "|" in format_spec:
            return format_spec.split("|")[0 if value == 1 else 1]
        if isinstance(value, tuple):
            return _LIST_SEPARATORS[self._language].join(self.format_field(item, format_spec) for item in value)
        return format(value.render(self._language) if isinstance(value, Message) else value, format_spec)


def _get_catalog(code: str, language: Language) -> Mapping[str, str]:
    # A code may come from an imported file, so it must not choose a path.
    namespace = code.partition(".")[0]
    return load_catalog(namespace, language) if namespace in list_namespaces() else {}


def _render_template(code: str, parameters: Mapping[str, Any], language: Language) -> str:
    formatter = _TemplateFormatter(language)
    if code == _SEQUENCE_CODE:
        return _SENTENCE_SEPARATORS[language].join(formatter.format_field(part, "") for part in parameters["parts"])
    template = _get_catalog(code, language)[code]
    # Grading creates a message per check and run, and `format_map` is five times as fast.
    if language == "en" and "|" not in template and tuple not in map(type, parameters.values()):
        return template.format_map(parameters)
    return formatter.vformat(template, (), parameters)


def _normalize_parameter(value: object) -> Parameter:
    if isinstance(value, Message | int | float):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_normalize_parameter, value))
    return _escape_surrogates(str(value))


def _escape_surrogates(text: str) -> str:
    """A file name that is not UTF-8 contains surrogates, which JSON cannot encode."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _decode_parameter(value: Any, depth: int) -> Parameter:
    """`value` may come from an imported file, and the result must be safe to render and to encode as msgpack."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"Message parameters are nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, list | tuple):
        return tuple(_decode_parameter(item, depth + 1) for item in value)
    if isinstance(value, int) and value.bit_length() > 63:
        return str(value)
    return Message.from_json(value, depth) if isinstance(value, dict) else _normalize_parameter(value)


def _map_parameter(value: Parameter, transform: Callable[[str], str]) -> Parameter:
    if isinstance(value, tuple):
        return tuple(_map_parameter(item, transform) for item in value)
    if isinstance(value, Message):
        return value.map_text(transform)
    return transform(value) if isinstance(value, str) else value


NO_MESSAGE = Message.from_text("")
