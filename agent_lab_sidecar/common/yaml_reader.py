"""Decodes YAML into records. The target type determines a scalar's type, so `off`, `123` and `1.10` can be strings."""

import math
import re
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from .errors import InvalidInputError, LimitExceededError
from .messages import Message
from .text import add_label, suggest_choice
from .validation import describe_decode_error
from .value_descriptions import describe_value

type KeyPath = tuple[str | int, ...]

_MAX_FILE_BYTES = 8_000_000
_MAX_VALUE_COUNT = 500_000
_BOOLEANS = frozendict(true=True, yes=True, false=False, no=False)
_TYPE_NAME_CODES: frozendict[Any, str] = frozendict(
    {
        str: "yaml.type-string",
        int: "yaml.type-integer",
        float: "yaml.type-number",
        bool: "yaml.type-boolean",
        tuple: "yaml.type-list",
    }
)


def read_yaml_text(path: Path) -> str:
    """Return the text of the UTF-8 file at `path`."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise LimitExceededError(Message("yaml.file-too-large", path=path, max_megabytes=_MAX_FILE_BYTES // 10**6))
        return path.read_bytes().decode()
    except OSError as error:
        raise InvalidInputError(Message("common.read-failed", path=path, reason=error.strerror)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _build_located_error(f"{path}:{line}", Message("yaml.not-utf8")) from None


class YamlFile:
    """A parsed YAML document that tracks the line of each key, so that errors can name it."""

    def __init__(self, path: Path, text: str) -> None:
        """Parse `text`. `path` only names the file in errors."""
        self.path, self.text = path, text.removeprefix("\ufeff")
        self._lines: dict[KeyPath, int] = {(): 1}
        self._value_count = 0
        try:
            self.root: Node | None = YAML(typ="safe", pure=True).compose(self.text)
        except MarkedYAMLError as error:
            line = (error.problem_mark or error.context_mark).line + 1
            cause = _describe_syntax_error(error)
            remedy = cause.get_remedy() or Message("yaml.quoting-hint")
            raise _build_located_error(f"{path}:{line}", cause, remedy) from None
        except ReaderError as error:
            line = self.text.count("\n", 0, error.position) + 1
            cause = Message("yaml.invalid-character", code_point=error.character)
            raise _build_located_error(f"{path}:{line}", cause) from None
        except ValueError, OverflowError:  # An escape sequence beyond the range of Unicode.
            raise _build_located_error(str(path), Message("yaml.invalid-escape")) from None
        except RecursionError:
            raise _build_located_error(str(path), Message("yaml.nesting-too-deep")) from None

    def decode[T](self, target_type: type[T]) -> T:
        """Return the document as `target_type`. An empty document is an empty mapping."""
        try:
            value: T = self._decode_node(self.root or MappingNode("", []), target_type, ())
        except RecursionError:
            raise _build_located_error(str(self.path), Message("yaml.recursive-merge")) from None
        return value

    def build_error(self, key_path: KeyPath, cause: Message, remedy: Message | None = None) -> InvalidInputError:
        """Return the error `FILE:LINE: key.path: cause`. Without `remedy`, the catalog's remedy for `cause` is used.

        If `key_path` is not in the file, the line is that of its nearest ancestor.
        """
        ancestors = (key_path[:length] for length in range(len(key_path), -1, -1))
        line = next(self._lines[ancestor] for ancestor in ancestors if ancestor in self._lines)
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key_path).removeprefix(".")
        return _build_located_error(f"{self.path}:{line}: {key}" if key else f"{self.path}:{line}", cause, remedy)

    def _decode_node(self, node: Node, target_type: Any, key_path: KeyPath) -> Any:
        member_types = _list_member_types(target_type)
        record_types = [member for member in member_types if isinstance(member, msgspec.StructMeta)]
        type_arguments = {get_origin(member): get_args(member) for member in member_types}
        value: Any
        if isinstance(node, MappingNode) and record_types:
            return self._decode_record(self._collect_entries(node, key_path), record_types, key_path)
        if isinstance(node, MappingNode) and dict in type_arguments:
            key_type, item_type = type_arguments[dict]
            return {
                self._validate_value(key, key_type, (*key_path, key)): self._decode_node(
                    item, item_type, (*key_path, key)
                )
                for key, item in self._collect_entries(node, key_path).items()
            }
        if isinstance(node, SequenceNode) and tuple in type_arguments:
            self._count_values(len(node.value))
            items = {(*key_path, index): item for index, item in enumerate(node.value)}
            self._lines |= {item_path: item.start_mark.line + 1 for item_path, item in items.items()}
            item_type = type_arguments[tuple][0]
            value = tuple(self._decode_node(item, item_type, item_path) for item_path, item in items.items())
        elif not isinstance(node, ScalarNode) or (value := self._decode_scalar(node, member_types, key_path)) is None:
            remedy = Message("yaml.quoting-hint") if str in member_types else None
            raise self.build_error(key_path, _describe_type_mismatch(node, member_types), remedy)
        return self._validate_value(value, target_type, key_path)

    def _decode_scalar(self, node: ScalarNode, member_types: tuple[Any, ...], key_path: KeyPath) -> Any:
        """Return the value of `node` as one of `member_types`, or None if it has none of them."""
        start, end = node.start_mark.index, node.end_mark.index
        if self.text.startswith("!", start) and not str(node.tag).endswith(":str"):
            raise self.build_error(key_path, Message("yaml.unquoted-tag"))
        if self.text.startswith("! ", start):
            raise self.build_error(key_path, Message("yaml.dropped-exclamation-mark"))
        if not node.style and re.match(r" #\d", self.text[end : end + 3]):
            raise self.build_error(key_path, Message("yaml.unquoted-comment"))
        if str in member_types:
            return _join_surrogates(node.value)
        for member in member_types:
            if member is bool:
                return _BOOLEANS.get(node.value.lower())
            if member in (int, float):
                try:
                    number = float(node.value)
                except ValueError:
                    return None
                if math.isfinite(number) and (member is float or number.is_integer()):
                    return member(number)
        return None

    def _decode_record(self, entries: dict[str, Node], record_types: list[Any], key_path: KeyPath) -> Any:
        record_type = record_types[0]
        if tag_field := record_type.__struct_config__.tag_field:
            types_by_tag = {candidate.__struct_config__.tag: candidate for candidate in record_types}
            if tag_field not in entries:
                cause = Message("yaml.missing-key", key=tag_field)
                raise self.build_error(key_path, cause, suggest_choice("", types_by_tag))
            tag = self._decode_node(entries.pop(tag_field), str, (*key_path, tag_field))
            if tag not in types_by_tag:
                cause = Message("yaml.unknown-tag", key=tag_field, value=describe_value(tag))
                raise self.build_error((*key_path, tag_field), cause, suggest_choice(tag, types_by_tag))
            record_type = types_by_tag[tag]
        fields, values = _get_fields_by_key(record_type), {}
        for key, node in entries.items():
            if key not in fields:
                raise self.build_error((*key_path, key), Message("yaml.unknown-key"), suggest_choice(key, fields))
            field = fields[key]
            if field.required or not (isinstance(node, ScalarNode) and str(node.tag).endswith(":null")):
                values[field.name] = self._decode_node(node, field.type, (*key_path, key))
        if missing_keys := [key for key, field in fields.items() if field.required and key not in entries]:
            raise self.build_error(key_path, Message("yaml.missing-key", key=missing_keys[0]))
        try:
            return record_type(**values)
        except ValueError as error:
            raise self.build_error(key_path, Message.from_json(error.args[0])) from None

    def _collect_entries(self, node: Node, key_path: KeyPath) -> dict[str, Node]:
        """Return the value nodes of the mapping `node` by key, including those that `<<` merges into it."""
        self._count_values(len(node.value) + 1)
        merged_entries: dict[str, Node] = {}
        explicit_entries: dict[str, Node] = {}
        lines: dict[KeyPath, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise self.build_error(key_path, Message("yaml.non-scalar-key"), Message("yaml.quoting-hint"))
            key, line = _join_surrogates(key_node.value), key_node.start_mark.line + 1
            if key in explicit_entries:
                self._lines[*key_path, key] = line
                cause = Message("yaml.duplicate-key", first_line=lines[*key_path, key])
                raise self.build_error((*key_path, key), cause)
            if str(key_node.tag).endswith(":merge"):
                for source in reversed(value_node.value) if isinstance(value_node, SequenceNode) else [value_node]:
                    if not isinstance(source, MappingNode):
                        raise self.build_error(key_path, Message("yaml.invalid-merge"))
                    merged_entries |= self._collect_entries(source, key_path)
            else:
                explicit_entries[key], lines[*key_path, key] = value_node, line
        self._lines |= lines
        return merged_entries | explicit_entries

    def _validate_value(self, value: Any, target_type: Any, key_path: KeyPath) -> Any:
        try:
            return msgspec.convert(value, target_type)
        except msgspec.ValidationError as error:
            if value in ("", ()):
                raise self.build_error(key_path, Message("yaml.empty-value")) from None
            raise self.build_error(key_path, describe_decode_error(error, value, target_type)) from None

    def _count_values(self, count: int) -> None:
        """Bound the work, because nested aliases expand exponentially."""
        self._value_count += count
        if self._value_count > _MAX_VALUE_COUNT:
            raise LimitExceededError(Message("yaml.too-many-values", path=self.path, max_values=_MAX_VALUE_COUNT))


def _build_located_error(location: str, cause: Message, remedy: Message | None = None) -> InvalidInputError:
    return InvalidInputError(add_label(location, cause), cause.get_remedy() if remedy is None else remedy)


def _describe_syntax_error(error: MarkedYAMLError) -> Message:
    if error.problem == "but found another document":
        return Message("yaml.several-documents")
    if "escape" in (error.problem or ""):
        return Message("yaml.invalid-escape")
    if not error.context_mark:
        return Message("yaml.syntax-error", problem=error.problem)
    line = error.context_mark.line + 1
    return Message("yaml.syntax-error-in-context", problem=error.problem, context=error.context, line=line)


def _describe_type_mismatch(node: Node, member_types: tuple[Any, ...]) -> Message:
    codes = dict.fromkeys(
        _TYPE_NAME_CODES.get(get_origin(member) or member, "yaml.type-mapping") for member in member_types
    )
    expected, *alternatives = map(Message, codes)
    for alternative in alternatives:
        expected = Message("yaml.type-union", first=expected, second=alternative)
    if isinstance(node, ScalarNode):
        actual = describe_value(node.value, is_wrong_type=True)
    else:
        actual = Message("yaml.type-mapping" if isinstance(node, MappingNode) else "yaml.type-list")
    return Message("yaml.type-mismatch", expected=expected, actual=actual)


def _join_surrogates(text: str) -> str:
    """JSON encoders escape an emoji as a surrogate pair, which YAML decodes as two characters."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@cache
def _list_member_types(target_type: Any) -> tuple[Any, ...]:
    """Return the types other than None that `target_type` allows, without aliases and constraints."""
    if isinstance(target_type, TypeAliasType):
        return _list_member_types(target_type.__value__)
    if get_origin(target_type) is Annotated:
        return _list_member_types(get_args(target_type)[0])
    if get_origin(target_type) is Union:
        return tuple(member for argument in get_args(target_type) for member in _list_member_types(argument))
    return () if target_type is NoneType else (target_type,)


@cache
def _get_fields_by_key(record_type: Any) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(record_type)}
