"""The handlers of the routes about the attached host."""

from typing import Annotated

from msgspec import Meta

from ..common.codec import StrictRecord
from ..dsh.host import Catalog
from ..records.summary import summarize_run
from ..runs.importer import ImportResult
from ..service.lab import HostHealth, Lab, LabStatus, SessionList


class RecordRequest(StrictRecord, frozen=True):
    """Asks to store sessions as runs."""

    session_ids: Annotated[tuple[str, ...], Meta(min_length=1, max_length=1000)]


async def get_status(lab: Lab) -> LabStatus:
    """Return the status of `lab`."""
    return await lab.get_status()


async def check_health(lab: Lab) -> HostHealth:
    """Test the host of `lab`."""
    return await lab.check_health()


async def get_catalog(lab: Lab) -> Catalog:
    """Return the providers, models and presets of the host of `lab`."""
    return await lab.get_catalog()


async def list_sessions(lab: Lab, search: str = "", offset: int = 0, limit: int | None = None) -> SessionList:
    """Return at most `limit` sessions that match `search`, from `offset` on."""
    return await lab.list_sessions(search, offset, limit)


async def record_sessions(lab: Lab, body: RecordRequest) -> ImportResult:
    """Store the sessions in `body` as runs."""
    return ImportResult(tuple([summarize_run(await lab.record_session(session_id)) for session_id in body.session_ids]))
