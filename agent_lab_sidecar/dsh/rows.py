"""Reads and writes the rows of DSH's YAML files as nodes, so that `!!js` expressions and scalars stay as written."""

from collections.abc import Iterable, Iterator
from io import StringIO
from pathlib import Path
from typing import Self

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from ..common.yaml_reader import YamlFile, read_yaml_text

PRESET_MODULE = "@deepseek-ai/dsh-agent-preset"
_TAG_PREFIX = "tag:yaml.org,2002:"


class Row:
    """A YAML mapping: a plugin's entry, a row of a patch, or the `config` of either. Any other node has no keys."""

    def __init__(self, node: Node | None) -> None:
        self.node = node if isinstance(node, MappingNode) else MappingNode(f"{_TAG_PREFIX}map", [])

    @classmethod
    def create(cls, **values: Node | str | bool) -> Self:
        """Return a new row with `values`."""
        row = cls(None)
        for key, value in values.items():
            row.set_value(key, value)
        return row

    @property
    def entries(self) -> dict[str, Node]:
        """The value of each key."""
        return {str(key.value): value for key, value in self.node.value}

    @property
    def id(self) -> str | None:
        """The value of `id`."""
        return self.get_text("id")

    @property
    def name(self) -> str | None:
        """The value of `name`, which is the plugin's module."""
        return self.get_text("name")

    @property
    def config(self) -> Row:
        """The value of `config`."""
        return Row(self.entries.get("config"))

    def get_text(self, key: str) -> str | None:
        """Return the value of `key` if it is a scalar other than null or an expression."""
        node = self.entries.get(key)
        is_literal = isinstance(node, ScalarNode) and str(node.tag).removeprefix(_TAG_PREFIX) not in ("js", "null")
        return str(node.value) if node and is_literal else None

    def is_true(self, key: str) -> bool:
        """Return whether the value of `key` is the literal `true`."""
        return self.get_text(key) in ("true", "True", "TRUE")

    def set_value(self, key: str, value: Node | str | bool) -> None:
        """Add or replace `key` with `value`."""
        other_pairs = [pair for pair in self.node.value if pair[0].value != key]
        self.node.value = [*other_pairs, (_to_node(key), _to_node(value))]

    def append_rows(self, key: str, rows: Iterable[Row]) -> None:
        """Append `rows` to the list at `key`."""
        self.set_value(key, _to_sequence([*self.list_rows(key), *rows]))

    def list_rows(self, key: str) -> list[Row]:
        """Return the rows in the list at `key`."""
        return _list_rows(self.entries.get(key))


def walk_rows(rows: Iterable[Row], *, skip_disabled: bool = False) -> Iterator[Row]:
    """Yield `rows` and the rows of their groups. With `skip_disabled`, omit what is disabled unconditionally."""
    for row in rows:
        if not (skip_disabled and row.is_true("disabled")):
            yield row
            if row.is_true("group"):
                yield from walk_rows(row.list_rows("config"), skip_disabled=skip_disabled)


def parse_rows(path: Path, text: str) -> list[Row]:
    """Return the top-level rows in `text`. `path` only names it in errors."""
    return _list_rows(YamlFile(path, text).root)


def read_rows(path: Path) -> list[Row]:
    """Return the top-level rows of the file at `path`."""
    return parse_rows(path, read_yaml_text(path))


def format_rows(rows: Iterable[Row]) -> str:
    """Return `rows` as the text of a patch."""
    output = StringIO()
    YAML(typ="safe", pure=True).serialize(_to_sequence(rows), output)
    return output.getvalue()


def _list_rows(node: Node | None) -> list[Row]:
    return [Row(item) for item in node.value] if isinstance(node, SequenceNode) else []


def _to_sequence(rows: Iterable[Row]) -> Node:
    return SequenceNode(f"{_TAG_PREFIX}seq", [row.node for row in rows])


def _to_node(value: Node | str | bool) -> Node:
    if isinstance(value, bool):
        return ScalarNode(f"{_TAG_PREFIX}bool", str(value).lower())
    return ScalarNode(f"{_TAG_PREFIX}str", value, style='"') if isinstance(value, str) else value
