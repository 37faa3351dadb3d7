"""The HTTP server: loopback only, a token on every request, and one format for errors."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import anyio
from aiohttp import web
from aiohttp.typedefs import Handler

from ..common.codec import encode_localized
from ..common.errors import ForbiddenError, LabError, StoreError
from ..common.filesystem import describe_os_error
from ..common.messages import Message
from ..dsh.bundle import read_contract
from ..reports.html_template import render_standalone_page
from ..service.lab import Lab
from .routes import ROUTES
from .routing import LAB_KEY, get_language
from .tokens import SidecarAddress, generate_token, is_token_granted, publish_address

_RESPONSE_HEADERS = frozendict(
    {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}
)

logger = logging.getLogger(__name__)


class UnauthorizedError(LabError):
    """The request has no valid token."""

    code = "unauthorised"
    status = 401


class NoRouteError(LabError):
    """No route has the request's path, or its method."""

    code = "no-route"
    status = 404


def create_app(lab: Lab, read_token: str, write_token: str) -> web.Application:
    """Return the application that serves `lab`. `read_token` allows GET, and `write_token` every method."""
    assert lab.jobs.is_restricted, "only a Lab from open_server_lab may be served"
    base_path = read_contract()["route"]

    def authorize_request(request: web.Request) -> None:
        port = request.transport.get_extra_info("sockname")[1] if request.transport else 0
        hosts = (f"127.0.0.1:{port}", f"localhost:{port}")
        if request.host not in hosts or request.headers.get("Origin") not in (None, f"http://{request.host}"):
            raise ForbiddenError(Message("server.foreign-origin"))
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if request.path == f"{base_path}/":  # A browser cannot send a header when it opens the page.
            token = token or request.query.get("token", "")
        if _is_same_token(token, write_token) or is_token_granted(lab.store, token):
            return
        if not _is_same_token(token, read_token):
            raise UnauthorizedError(Message("server.invalid-token"))
        if request.method != "GET":
            raise ForbiddenError(Message("server.read-only-token"))

    @web.middleware
    async def guard_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            authorize_request(request)
            return await handler(request)
        except LabError as error:
            return _build_error_response(request, error)
        except web.HTTPException as error:
            path = request.rel_url.raw_path
            no_route = NoRouteError(Message("server.no-route", method=request.method, path=path, base_path=base_path))
            no_route.status = error.status
            return _build_error_response(request, no_route)
        except OSError as error:
            return _build_error_response(request, StoreError(describe_os_error(error), Message("server.check-store")))
        except Exception as error:
            logger.exception("%s %s failed", request.method, request.path)
            return _build_error_response(request, LabError(Message("common.unexpected-error", error=repr(error))))

    async def serve_page(_: web.Request) -> web.Response:
        return web.Response(text=render_standalone_page(), content_type="text/html")

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_RESPONSE_HEADERS)

    app = web.Application(middlewares=[guard_request])
    app[LAB_KEY] = lab
    app.on_response_prepare.append(add_headers)
    app.router.add_get(f"{base_path}/", serve_page)
    for route in ROUTES:
        app.router.add_route(route.method, f"{base_path}/api{route.path}", route.handle)
    return app


def open_listener(port: int = 0) -> socket.socket:
    """Listen on `port` of 127.0.0.1, or on any free one. Connections queue until `run_server` accepts them."""
    return socket.create_server(("127.0.0.1", port))


@asynccontextmanager
async def run_server(lab: Lab, listener: socket.socket, write_token: str) -> AsyncIterator[str]:
    """Serve `lab` on `listener`, publish the address in the store, and yield the origin."""
    # Beside a busy thread, a small request waits this long after each of its system calls. The default is 5 ms.
    sys.setswitchinterval(0.001)
    origin, read_token = f"http://127.0.0.1:{listener.getsockname()[1]}", generate_token()
    app = create_app(lab, read_token, write_token)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=False)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        lab.start_maintenance()
        with ExitStack() as stack:
            try:
                address = SidecarAddress(origin, read_token, os.getpid(), lab.is_attached, lab.profile_name)
                stack.enter_context(publish_address(lab.store, address))
            except (StoreError, OSError) as error:
                logger.warning("Cannot write sidecar.json, so scripts cannot find this sidecar: %s", error)
            yield origin
    finally:
        with anyio.CancelScope(shield=True):
            await lab.stop_jobs()  # First, so that a client that watches a job sees it stop.
            await runner.cleanup()


def _is_same_token(token: str, expected: str) -> bool:
    return secrets.compare_digest(token.encode(errors="replace"), expected.encode())


def _build_error_response(request: web.Request, error: LabError) -> web.Response:
    body = encode_localized({"error": error.to_dict()}, get_language(request))
    return web.Response(status=error.status, body=body, content_type="application/json")
