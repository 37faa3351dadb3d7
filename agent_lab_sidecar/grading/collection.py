"""Fills a run's evidence cache with the evidence that its checks request."""

from collections.abc import Sequence
from typing import Any

from anyio import to_thread

from ..checks.base import EvidenceRequest
from ..checks.files import CommandRequest
from ..checks.registry import Check
from ..dsh.host import Host
from ..masking.masker import Masker
from ..records.run import Run
from ..store.store import Store
from .collector import CollectionContext, Collector
from .command_runner import collect_command_result
from .grader import list_pending_requests, store_evidence

COLLECTORS: dict[type[EvidenceRequest], Collector[Any]] = {
    CommandRequest: collect_command_result,
}


async def collect_evidence(store: Store, host: Host, masker: Masker, run: Run, checks: Sequence[Check]) -> None:
    """Collect the pending requests of `checks` for `run` one at a time, and cache each result in `store`.

    Collectors use `host`, and `masker` masks their results. A collector's LabError ends the collection.
    """
    requests = await to_thread.run_sync(list_pending_requests, store, run, checks)
    if not requests:
        return
    context = CollectionContext(store, host, await to_thread.run_sync(masker.with_runs, run), run)
    for request in requests:
        result = await COLLECTORS[type(request)](context, request)
        await to_thread.run_sync(store_evidence, store, context.masker, run, request, result)


def needs_collection(checks: Sequence[Check]) -> bool:
    """Return whether any of `checks` requests evidence that a collector has to produce."""
    return any(check.list_evidence_requests() for check in checks)
