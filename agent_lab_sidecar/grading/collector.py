"""The interface of a collector, which produces the evidence for one type of request."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ..checks.base import EvidenceEntry, EvidenceRequest
from ..dsh.host import Host
from ..dsh.sandbox import require_sandbox
from ..masking.masker import Masker
from ..records.run import Run
from ..store.store import Store


@dataclass
class CollectionContext:
    """What the collectors of one run share."""

    store: Store
    host: Host
    masker: Masker
    """Knows the secrets that `run` could have read."""
    run: Run
    _has_sandbox: bool = field(default=False, init=False)

    async def require_sandbox(self) -> None:
        """Raise UnavailableError unless the host's sandbox works. It is probed once."""
        if not self._has_sandbox:
            await require_sandbox(self.host)
            self._has_sandbox = True


type Collector[R: EvidenceRequest] = Callable[[CollectionContext, R], Awaitable[EvidenceEntry]]
"""Its result is masked and cached. It raises a LabError for a failure that is not the agent's, which is not cached."""
