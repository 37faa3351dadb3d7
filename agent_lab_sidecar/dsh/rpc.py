"""Bidirectional JSON-RPC 2.0 with the shim, one message per line."""

import inspect
import itertools
import logging
import math
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, get_type_hints

import anyio
import msgspec
from anyio import to_thread
from anyio.abc import AnyByteReceiveStream, AnyByteSendStream, ObjectReceiveStream, ObjectSendStream, TaskGroup
from anyio.streams.buffered import BufferedByteReceiveStream

from ..common.codec import Record, decode_json, decode_message, encode_json
from ..common.concurrency import run_shielded_task
from ..common.errors import InvalidInputError, LabError, UnavailableError
from ..common.messages import Message

MAX_LINE_BYTES = 1 << 30
_FLUSH_TIMEOUT_SECONDS = 1
_READ_BYTES = 1 << 20
_SERVER_ERROR_CODE = -32000

log = logging.getLogger(__name__)


class HostError(UnavailableError):
    """DSH responded to a request with an error."""


class HostDisconnectedError(UnavailableError):
    """The connection to DSH is closed."""

    def __init__(self, message: Message | None = None, remedy: Message | None = None) -> None:
        super().__init__(message or Message("dsh.disconnected"), remedy)


class ToolResultError(Exception):
    """Fails a trial's tool call. The model receives the text and runs record it, so it has no code or translation."""


class _ErrorData(Record, frozen=True):
    message_code: str | None = None


class _ErrorObject(Record, frozen=True):
    message: str
    data: _ErrorData = _ErrorData()

    def to_exception(self) -> HostError:
        """Return the error with a message that can be translated, if the shim wrote it."""
        if self.data.message_code == "shim.unsupported-profile":
            return HostError(Message("dsh.unsupported-profile"))
        return HostError(Message("dsh.request-failed", reason=self.message))


class _RpcMessage(msgspec.Struct):
    id: int | None = None
    method: str | None = None
    params: Any = None
    result: Any = None
    error: _ErrorObject | None = None


class RpcConnection:
    """A connection to the shim. It transfers messages only inside a `serve` block."""

    def __init__(self, input_stream: AnyByteReceiveStream, output_stream: AnyByteSendStream) -> None:
        self._input, self._output = BufferedByteReceiveStream(input_stream), output_stream
        # Lines are queued, so that cancelling a request cannot truncate its line or reorder later ones.
        self._line_sender, self._line_receiver = anyio.create_memory_object_stream[bytes](math.inf)
        self._request_ids = itertools.count(1)
        self._pending_responses: dict[int, anyio.Future[_RpcMessage]] = {}
        self._handlers: dict[str, tuple[Callable[[Any], Any], Any]] = {}
        self.closed = anyio.Event()

    def register_handler(self, method: str, handler: Callable[[Any], Any]) -> None:
        """Call `handler` for each `method` message, with `params` converted to the type of its only parameter.

        Handlers start in arrival order, and a synchronous handler finishes before the next one starts.
        """
        (parameter,) = inspect.signature(handler).parameters
        self._handlers[method] = handler, get_type_hints(handler)[parameter]

    async def send_request[T](self, method: str, params: object, result_type: type[T] | Any) -> T:
        """Call `method` with `params` and return its result as `result_type`.

        Raise HostError on an error response, and HostDisconnectedError if the connection closes first.
        """
        if self.closed.is_set():
            raise HostDisconnectedError
        request_id = next(self._request_ids)
        future = self._pending_responses[request_id] = anyio.Future()
        try:
            self._send_message(id=request_id, method=method, params=params)
            await future.wait()
        finally:
            self._pending_responses.pop(request_id, None)
        if future.status is anyio.Future.Status.CANCELLED:
            raise HostDisconnectedError
        response = future.return_value
        if response.error:
            raise response.error.to_exception()
        result: T = msgspec.convert(response.result, result_type)
        return result

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        """Transfer messages while the block runs, even after it is cancelled, so that its cleanup can send requests.

        The end of the block closes the connection, cancels the running handlers and flushes the queued lines.
        """
        async with (
            run_shielded_task(self._write_lines, _FLUSH_TIMEOUT_SECONDS),
            run_shielded_task(self._read_messages),
        ):
            try:
                yield
            finally:
                self._mark_closed()

    async def _read_messages(self) -> None:
        async with anyio.create_task_group() as handler_group:
            try:
                while True:
                    line = await self._input.receive_until(b"\n", MAX_LINE_BYTES)
                    self._dispatch_message(decode_json(line, _RpcMessage, "JSON-RPC"), handler_group)
            except anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError:
                pass
            except anyio.DelimiterNotFound, InvalidInputError:
                log.exception("Closing the connection to DSH after an invalid message")
            finally:
                self._mark_closed()

    async def _write_lines(self) -> None:
        with self._line_receiver:
            async for line in self._line_receiver:
                # The reader reports the disconnect, after it has dispatched the messages that did arrive.
                with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
                    await self._output.send(line)

    def _dispatch_message(self, message: _RpcMessage, handler_group: TaskGroup) -> None:
        if message.method:
            handler_group.start_soon(self._handle_request, message.method, message)
        elif future := self._pending_responses.pop(message.id or 0, None):
            future.return_value = message

    async def _handle_request(self, method: str, message: _RpcMessage) -> None:
        try:
            handler, params_type = self._handlers[method]
            result = handler(msgspec.convert(message.params, params_type, dec_hook=decode_message))
            result = await result if inspect.isawaitable(result) else result
            if message.id is not None:
                self._send_message(id=message.id, result=result)
        except Exception as error:
            if message.id is None or not isinstance(error, LabError | ToolResultError):
                log.exception("%s failed", method)
            if message.id is not None:
                # An exception that escapes from here would close the connection, and JSON cannot encode surrogates.
                text = Message.from_text(str(error))
                self._send_message(id=message.id, error={"code": _SERVER_ERROR_CODE, "message": text})

    def _send_message(self, **fields: object) -> None:
        if not self.closed.is_set():
            self._line_sender.send_nowait(encode_json({"jsonrpc": "2.0", **fields}) + b"\n")

    def _mark_closed(self) -> None:
        self.closed.set()
        self._line_sender.close()
        while self._pending_responses:
            self._pending_responses.popitem()[1].cancel()


class _PipeStream(ObjectReceiveStream[bytes], ObjectSendStream[bytes]):
    """Reads and writes two pipes in worker threads, because Windows cannot poll them."""

    def __init__(self, input_descriptor: int, output_descriptor: int) -> None:
        self._input_descriptor, self._output_descriptor = input_descriptor, output_descriptor
        # With the default limiter, messages would wait for threads that create snapshots and copies.
        self._run_in_thread = partial(to_thread.run_sync, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(2))

    async def receive(self) -> bytes:
        if data := await self._run_in_thread(self._read_through_newline):
            return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        await self._run_in_thread(self._write_all, item)

    async def aclose(self) -> None:
        """Leave the pipes open until the process exits, because an abandoned thread may still use them."""

    def _read_through_newline(self) -> bytes:
        data = bytearray()
        while len(data) < MAX_LINE_BYTES and (chunk := os.read(self._input_descriptor, _READ_BYTES)):
            data += chunk
            if b"\n" in chunk:
                break
        return bytes(data)

    def _write_all(self, data: bytes) -> None:
        remainder = memoryview(data)
        while remainder:
            remainder = remainder[os.write(self._output_descriptor, remainder) :]


def open_stdio_connection() -> RpcConnection:
    """Return a connection over stdin and stdout, which are redirected so that no other code or process uses them."""
    stream = _PipeStream(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    return RpcConnection(stream, stream)
