"""The coordinator's end of the session on one Dask worker."""

import os
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import anyio

from .. import __version__
from ..common.concurrency import cancel_on_event, open_background_group
from ..common.errors import LabError, UnavailableError
from ..common.messages import Message
from . import dask_worker

_HEARTBEAT_INTERVAL_SECONDS = 2
_RESPONSE_TIMEOUT_SECONDS = 2 * dask_worker.LEASE_SECONDS
"""By the time that the coordinator gives up on a silent worker, the worker's lease has expired too."""


class WorkerLostError(UnavailableError):
    """The worker died, stopped responding, or ended the session."""

    def __init__(self) -> None:
        super().__init__(Message("executors.worker-disconnected"))


@dataclass
class _SharedCall:
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    is_done: bool = False
    result: Any = None


class WorkerConnection:
    """Calls the methods of a WorkerSession. They work only while `run_session` runs."""

    def __init__(self, client: Any, address: str, capacity: int) -> None:
        self.address, self.capacity, self.trial_count = address, capacity, 0
        self.lost = anyio.Event()
        self._client, self._key = client, os.urandom(8).hex()
        self._shared_calls: dict[Hashable, _SharedCall] = {}
        self._created, self._ended = anyio.Event(), anyio.Event()
        self._is_closing = False
        self._session_error: LabError | None = None

    async def run_session(self, profile_name: str | None) -> None:
        """Create the session on the worker with `profile_name`, and renew its lease until it ends."""
        try:
            await self._validate_installation()
            await self._run_remotely(dask_worker.create_session, self._key, profile_name)
            self._created.set()
            async with open_background_group() as task_group:
                task_group.start_soon(self._send_heartbeats)
                await self._run_remotely(dask_worker.run_session, self._key)
            self.lost.set()
        except LabError as error:
            self._session_error = error
        except Exception as error:  # noqa: BLE001
            self._session_error = UnavailableError(Message("common.unexpected-error", error=repr(error)))
        finally:
            self._created.set()
            self._ended.set()

    async def call(self, method: str, *arguments: object) -> Any:
        """Call `method` of the session with `arguments`. Raises WorkerLostError if the worker is lost."""
        await self._created.wait()
        try:
            if not self._session_error:
                return await self._run_remotely(dask_worker.call_session, self._key, method, *arguments)
        except dask_worker.LeaseExpiredError:
            with anyio.move_on_after(_RESPONSE_TIMEOUT_SECONDS):
                await self._ended.wait()  # If the session failed, its error says why.
            if not self._session_error:
                self.lost.set()
        raise self._session_error or WorkerLostError()

    async def run_once[T](self, key: Hashable, function: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `function`, which is called only until it has succeeded once for `key`."""
        shared_call = self._shared_calls.setdefault(key, _SharedCall())
        async with shared_call.lock:
            if not shared_call.is_done:
                shared_call.result, shared_call.is_done = await function(), True
        result: T = shared_call.result
        return result

    async def close(self) -> None:
        """End the session, and wait until the worker has stopped its hosts."""
        self._is_closing = True
        with suppress(LabError), anyio.move_on_after(_RESPONSE_TIMEOUT_SECONDS):
            await self.call("close")
            await self._ended.wait()
        self.lost.set()

    async def _validate_installation(self) -> None:
        """Raise UnavailableError if the worker has another version of Agent Lab, or cannot import `dask_worker`.

        Only a standard library function is sent: if a worker cannot unpickle one, Dask discards the exception's type.
        """
        version = await self._run_remotely(resolve_name, "agent_lab_sidecar:__version__")
        if version != __version__:
            raise UnavailableError(Message("executors.version-mismatch", version=version, expected_version=__version__))
        await self._run_remotely(resolve_name, f"{dask_worker.__name__}:__name__")

    async def _send_heartbeats(self) -> None:
        while True:
            await anyio.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            if self._is_closing:
                return
            try:
                with anyio.fail_after(_RESPONSE_TIMEOUT_SECONDS):
                    await self.call("renew_lease")
            except LabError, TimeoutError:
                self.lost.set()
                return

    async def _run_remotely(self, function: Callable[..., Any], *arguments: object) -> Any:
        if not self.lost.is_set() and self._client.scheduler:
            try:
                async with cancel_on_event(self.lost):
                    return (await self._client.run(function, *arguments, workers=[self.address]))[self.address]
            except ImportError as error:
                raise UnavailableError(Message("executors.worker-import-failed", reason=error)) from None
            except OSError, KeyError:
                pass
        self.lost.set()
        raise WorkerLostError
