"""A client of the HTTP API with the same methods as Lab, so that a command can use a running sidecar."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import aiohttp

from ..checks.registry import Check
from ..common.codec import decode_json, encode_json
from ..common.errors import LabError, UnavailableError
from ..common.messages import Message
from ..dsh.host import Catalog
from ..jobs.limits import Budget
from ..jobs.state import Job
from ..replay.request import ReplayEstimate, ReplayRequest
from ..service.lab import HostHealth
from ..store.store import Store
from ..tasks.operations import ChecksPreview
from .openapi import ErrorBody
from .tokens import SidecarAddress, grant_temporary_token

_EVENT_PREFIX = b"data: "
_MAX_EVENT_BYTES = 1 << 24


class SidecarStoppedError(UnavailableError):
    """The connection to the sidecar was lost."""


class SidecarClient:
    """A LabClient and a JobClient. See those for what the methods do."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.jobs = self

    async def check_health(self) -> HostHealth:
        """Call `GET /health`."""
        return await self._send_request("GET", "health", HostHealth)

    async def get_catalog(self) -> Catalog:
        """Call `GET /catalog`."""
        return await self._send_request("GET", "catalog", Catalog)

    async def collect_evidence(self, run_id: str, checks: Sequence[Check]) -> ChecksPreview:
        """Call `POST /runs/{run_id}/commands` with `checks`."""
        return await self._send_request("POST", f"runs/{run_id}/commands", ChecksPreview, {"checks": checks})

    async def estimate_replay(self, request: ReplayRequest) -> ReplayEstimate:
        """Call `POST /estimate` with `request`."""
        return await self._send_request("POST", "estimate", ReplayEstimate, request)

    async def start_replay(self, request: ReplayRequest) -> Job:
        """Call `POST /jobs` with `request`."""
        return await self._send_request("POST", "jobs", Job, request)

    async def resume_job(self, job_id: str, budget: Budget | None) -> Job:
        """Call `POST /jobs/{job_id}/resume` with `budget`."""
        return await self._send_request("POST", f"jobs/{job_id}/resume", Job, {"budget": budget})

    async def cancel_job(self, job_id: str, trial_number: int | None = None) -> Job:
        """Call `POST /jobs/{job_id}/cancel` with `trial_number`."""
        return await self._send_request("POST", f"jobs/{job_id}/cancel", Job, {"trial": trial_number})

    async def watch_jobs(self, job_id: str) -> AsyncGenerator[list[Job]]:
        """Yield the events of `GET /events` for `job_id`."""
        with _convert_connection_errors():
            async with self._session.get("events", params={"job": job_id}, read_bufsize=_MAX_EVENT_BYTES) as response:
                async for line in response.content:
                    if line.startswith(_EVENT_PREFIX):
                        yield [decode_json(line.removeprefix(_EVENT_PREFIX), Job, Message("server.response"))]

    async def _send_request[T](self, method: str, path: str, result_type: type[T], body: object = None) -> T:
        with _convert_connection_errors():
            async with self._session.request(method, path, data=body and encode_json(body)) as response:
                data = await response.read()
        if response.ok:
            return decode_json(data, result_type, Message("server.response"))
        error_body: ErrorBody = decode_json(data, ErrorBody, Message("server.response"))
        detail = error_body.error
        message = {"text": detail.message, "code": detail.message_code, "parameters": detail.parameters}
        error = LabError(Message.from_json(message), Message.from_text(detail.remedy))
        error.code = detail.code
        raise error


@asynccontextmanager
async def open_sidecar_client(store: Store, address: SidecarAddress) -> AsyncIterator[SidecarClient]:
    """Yield a client of the sidecar at `address`, with a temporary token that may write to `store`."""
    with grant_temporary_token(store) as token:
        base_url, headers = f"{address.url}/agent-lab/api/", {"Authorization": f"Bearer {token}"}
        async with aiohttp.ClientSession(base_url, headers=headers, timeout=aiohttp.ClientTimeout()) as session:
            yield SidecarClient(session)


@contextmanager
def _convert_connection_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientError:
        raise SidecarStoppedError(Message("server.sidecar-stopped")) from None
