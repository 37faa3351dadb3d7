"""Turns a typed function into a route. Its signature defines the path parameters, the query and the body."""

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from aiohttp import web
from anyio import to_thread

from ..common.codec import StrictRecord, decode_json, encode_localized
from ..common.errors import LimitExceededError
from ..common.messages import Language, Message
from ..common.validation import convert_value
from ..service.lab import Lab

MAX_JSON_BYTES = 4 << 20
MAX_UPLOAD_BYTES = 256 << 20
DEFAULT_PAGE_SIZE = 200
LAB_KEY = web.AppKey("lab", Lab)
LANGUAGE_HEADER = "X-Agent-Lab-Language"
"""Not Accept-Language, which browsers and some HTTP libraries send without being asked."""

_INJECTED_PARAMETERS = ("lab", "index", "masker", "request", "body")
_PAGINATION_FIELDS: dict[str, tuple[Any, Any]] = {
    "limit": (Annotated[int, msgspec.Meta(ge=1, le=100_000)], DEFAULT_PAGE_SIZE),
    "offset": (Annotated[int, msgspec.Meta(ge=0)], 0),
}


class Download(NamedTuple):
    """A response that a browser saves as a file."""

    name: str
    content_type: str
    data: bytes


class Route:
    """One operation of the API.

    The handler's parameters `lab`, `index`, `masker`, `request` and `body` are injected, those in `path` come from
    the URL, and all others are query keys. A synchronous handler runs in a thread.
    """

    def __init__(self, method: str, path: str, operation_id: str, handler: Callable[..., Any], summary: str) -> None:
        self.method, self.path, self.operation_id, self.summary = method, path, operation_id, summary
        signature = inspect.signature(handler)
        self._handler, self._parameters = handler, signature.parameters
        self.path_names = re.findall(r"\{(\w+)\}", path)
        self.body_type = self._parameters["body"].annotation if "body" in self._parameters else None
        self.result_type = signature.return_annotation
        fields = [
            _build_query_field(parameter)
            for name, parameter in self._parameters.items()
            if name not in (*_INJECTED_PARAMETERS, *self.path_names)
        ]
        self.query_type = msgspec.defstruct(
            f"{operation_id}_query", fields, bases=(StrictRecord,), frozen=True, kw_only=True
        )

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Validate `request`, call the handler, and encode its result."""
        lab, language = request.app[LAB_KEY], get_language(request)
        query: msgspec.Struct = convert_value(
            dict(request.query), self.query_type, Message("server.query"), strict=False
        )
        available = {"lab": lab, "index": lab.index, "request": request, **request.match_info}
        if "masker" in self._parameters:
            available["masker"] = lab.store.masker
        arguments = {name: value for name, value in available.items() if name in self._parameters}
        arguments |= msgspec.structs.asdict(query)
        if self.body_type is bytes:
            arguments["body"] = await _read_body(request, MAX_UPLOAD_BYTES)
        elif self.body_type:
            body = await _read_body(request, MAX_JSON_BYTES) or b"{}"
            arguments["body"] = decode_json(body, self.body_type, Message("server.body"))
        if inspect.iscoroutinefunction(self._handler):
            return _build_response(await self._handler(**arguments), language)
        return await to_thread.run_sync(
            lambda: _build_response(self._handler(**arguments), language), abandon_on_cancel=True
        )


def get_language(request: web.Request) -> Language:
    """Return the language of the messages in the response to `request`."""
    return "zh" if request.headers.get(LANGUAGE_HEADER, "").lower().startswith("zh") else "en"


def _build_query_field(parameter: inspect.Parameter) -> tuple[str, Any, Any]:
    default = msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default
    field_type, default = _PAGINATION_FIELDS.get(parameter.name, (parameter.annotation, default))
    return parameter.name, field_type, default


async def _read_body(request: web.Request, max_bytes: int) -> bytes:
    body = bytearray()
    while max(request.content_length or 0, len(body)) <= max_bytes:
        if not (chunk := await request.content.readany()):
            return bytes(body)
        body += chunk
    raise LimitExceededError(Message("server.body-too-large", max_mebibytes=max_bytes >> 20))


def _build_response(result: object, language: Language) -> web.StreamResponse:
    if isinstance(result, web.StreamResponse):
        return result
    if isinstance(result, Download):
        name = re.sub(r"[^A-Za-z0-9._-]", "_", result.name)
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return web.Response(body=result.data, content_type=result.content_type, headers=headers)
    return web.Response(body=encode_localized(result, language), content_type="application/json")
