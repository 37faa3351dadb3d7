"""The OpenAPI document, generated from the routes and their msgspec types."""

from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web

from .. import __version__
from ..checks.registry import localize_schemas
from ..common.codec import Record, get_message_schema
from .routing import Download, Route

_MEDIA_TYPES: frozendict[Any, str] = frozendict(
    {bytes: "application/octet-stream", Download: "*/*", web.StreamResponse: "text/event-stream"}
)
"""Every other type is JSON."""


class ErrorDetail(Record, frozen=True):
    """Why a request failed, and what to do about it."""

    code: str
    """The category, which decides the HTTP status."""
    message: str
    remedy: str
    message_code: str = ""
    """Identifies the message, whatever its language and wording."""
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)
    """The values in the message, by name."""


class ErrorBody(Record, frozen=True):
    """The body of every response whose status is not 200."""

    error: ErrorDetail


def build_openapi_document(routes: Sequence[Route]) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document for `routes`."""
    types = [entry for route in routes for entry in (route.query_type, route.body_type, route.result_type)]
    json_types = [*(entry for entry in types if entry and entry not in _MEDIA_TYPES), ErrorBody]
    schemas, components = msgspec.json.schema_components(
        json_types, schema_hook=get_message_schema, ref_template="#/components/schemas/{name}"
    )
    localize_schemas(components)
    schemas_by_type = dict(zip(json_types, schemas, strict=True))

    def describe_content(content_type: Any) -> dict[str, Any]:
        if content_type in _MEDIA_TYPES:
            return {"content": {_MEDIA_TYPES[content_type]: {}}}
        return {"content": {"application/json": {"schema": schemas_by_type[content_type]}}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        query_schema = components.pop(route.query_type.__name__)
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in route.path_names
        ]
        parameters += [
            {"name": name, "in": "query", "required": name in query_schema["required"], "schema": schema}
            for name, schema in query_schema["properties"].items()
        ]
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": route.operation_id,
            "summary": route.summary,
            "parameters": parameters,
            **({"requestBody": {"required": True, **describe_content(route.body_type)}} if route.body_type else {}),
            "responses": {
                "200": {"description": "Success.", **describe_content(route.result_type)},
                "default": {"description": "Error.", **describe_content(ErrorBody)},
            },
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Agent Lab", "version": __version__},
        "servers": [{"url": "/agent-lab/api"}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
