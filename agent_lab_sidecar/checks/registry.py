"""The list of check types. The checks file, the suite file, the HTTP API and the page's editor derive from it."""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from ..common.messages import Message
from . import files, limits, reply, tools
from .base import BaseCheck

CHECK_TYPES: tuple[type[BaseCheck], ...] = (
    files.ChangesOnly,
    files.CommandPasses,
    files.FileContains,
    files.FileExists,
    files.FileNotExists,
    reply.FinalContains,
    reply.FinalRegex,
    limits.MaxDuration,
    limits.MaxFailures,
    limits.MaxToolCalls,
    limits.MaxTotalTokens,
    limits.MinSimilarity,
    tools.NoTool,
    tools.ToolArgsContains,
    tools.ToolCalled,
    tools.ToolNotCalled,
    tools.ToolOrder,
    reply.TurnCompleted,
)
"""Sorted by tag, which is the order of the schemas and of the manual."""

# msgspec decodes the tagged union, while code uses only the interface of the base class.
if TYPE_CHECKING:
    Check = BaseCheck
else:
    Check = reduce(or_, CHECK_TYPES)


def localize_schemas(schemas: dict[str, Any]) -> None:
    """Replace each description of a check type or of its fields by a Message of the catalog `check-types`.

    `schemas` is the dictionary of components from `msgspec.json.schema_components`, and is modified in place.
    """
    for check_type in CHECK_TYPES:
        if schema := schemas.get(check_type.__name__):
            tag = str(check_type.__struct_config__.tag)
            _localize_description(schema, tag)
            for key, field_schema in schema["properties"].items():
                if key != "type":
                    _localize_description(field_schema, key if key in BaseCheck.__struct_fields__ else f"{tag}.{key}")


def _localize_description(schema: dict[str, Any], name: str) -> None:
    code = f"check-types.{name}"
    schema["description"] = Message(code)
