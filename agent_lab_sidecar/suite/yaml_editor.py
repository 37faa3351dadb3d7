"""Inserts entries into the text of a suite file, preserving its existing formatting and comments."""

import io
import re
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.nodes import MappingNode
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from ..common.codec import encode_json
from ..common.yaml_reader import YamlFile

# Scalars that other YAML parsers would not read as strings, and characters that must be escaped.
_NEEDS_QUOTES = re.compile(
    r"\A(?i:y|n|yes|no|on|off|[-+]?[\d:._]+)\Z|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"
)
_BLOCK_SCALAR_CONTENT = re.compile(r"\S.*\n.*\S\n?", re.DOTALL)


def insert_entry(path: Path, text: str, section: str, name: str, record: object) -> str:
    """Return `text` with `record` added as `name` to the top-level mapping `section`. `path` is used in errors."""
    source = YamlFile(path, text)
    bom, text, root = text.removesuffix(source.text), source.text, source.root
    entry = {name: msgspec.json.decode(encode_json(record))}
    pairs = root.value if isinstance(root, MappingNode) else []
    section_index = next((index for index, (key, _) in enumerate(pairs) if key.value == section), None)
    parent = root if section_index is None else pairs[section_index][1]
    if section_index is None:
        entry = {section: entry}

    is_flow_document = isinstance(root, MappingNode) and root.flow_style
    if isinstance(parent, MappingNode) and parent.flow_style and (parent.value or is_flow_document):
        start = text.index("{", parent.start_mark.index) + 1
        return bom + text[:start] + _format_json(entry)[1:-1] + ", " * bool(parent.value) + text[start:]

    end = root.end_mark.index if root else len(text)
    if section_index is not None and section_index + 1 < len(pairs):
        next_key_mark = pairs[section_index + 1][0].start_mark
        end = next_key_mark.index - next_key_mark.column
    head, tail = text[:end], text[end:]
    if isinstance(parent, MappingNode) and parent.value:
        indent = parent.value[0][0].start_mark.column
    elif parent and section_index is not None:
        indent = pairs[section_index][0].start_mark.column + 2
        if parent.value != "":  # Remove an explicit `{}` or `null`.
            head = head[: parent.start_mark.index].rstrip(" ") + head[parent.end_mark.index :]
    else:
        indent = 0
    # Unindented comments belong to the next key.
    if tail and (comments := re.search(r"(?m)^(?:\r?\n)*(?:#.*\n(?:\r?\n)*)+\Z", head)):
        head, tail = head[: comments.start()], comments[0] + tail
    lines = [f"{' ' * indent}{line}" if line else "" for line in format_yaml(entry).split("\n")]
    newline = "\r\n" if "\r\n" in text else "\n"
    return bom + head + newline * bool(head and not head.endswith("\n")) + newline.join(lines) + tail


def format_yaml(content: dict[str, Any]) -> str:
    """Return `content` as block-style YAML, with each check and each variant on one line."""
    yaml, stream = YAML(pure=True), io.StringIO()
    yaml.width = 10**9
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_apply_style(content), stream)
    return stream.getvalue()


def _format_json(content: dict[str, Any]) -> str:
    return _NEEDS_QUOTES.sub(lambda match: f"\\u{ord(match[0]):04x}", encode_json(content).decode())


def _apply_style(value: Any, *, flow_style: bool = False) -> Any:
    if isinstance(value, dict):
        flow_style = flow_style or isinstance(value.get("type") or value.get("provider"), str)
        mapping = CommentedMap(
            (_apply_style(key), _apply_style(item, flow_style=flow_style)) for key, item in value.items()
        )
        if flow_style:
            mapping.fa.set_flow_style()
        return mapping
    if isinstance(value, list):
        return [_apply_style(item, flow_style=flow_style) for item in value]
    if not isinstance(value, str):
        return value
    if "\n" in value and not flow_style and _BLOCK_SCALAR_CONTENT.fullmatch(value) and not _NEEDS_QUOTES.search(value):
        return LiteralScalarString(value)
    needs_quotes = (
        _NEEDS_QUOTES.search(value) or re.search(r"[\n\t]|^[?:<=-]", value) or (flow_style and re.search("[?:]", value))
    )
    return DoubleQuotedScalarString(value) if needs_quotes else value
