"""The use cases that need a host, and the lifetime of the hosts, the jobs and the background tasks."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from .. import __version__
from ..capture.run_builder import finalize_run
from ..checks.registry import Check
from ..common.codec import Record
from ..common.concurrency import open_background_group
from ..common.errors import LabError, UnavailableError
from ..common.messages import Message
from ..common.pagination import get_page
from ..dsh.host import Catalog, HostSession
from ..dsh.sandbox import detect_isolation_level, require_sandbox
from ..dsh.sessions import read_session
from ..executors.host_connection import HostConnection
from ..executors.local import AttachedExecutor, LocalExecutor, open_local_executor
from ..grading.collection import collect_evidence, needs_collection
from ..jobs.protocols import TrialExecutor
from ..records.faults import Fault
from ..records.replay import IsolationLevel
from ..records.run import Run
from ..runs.importer import store_run
from ..runs.search import build_matcher
from ..store.check_files import read_checks
from ..store.index import RunIndex
from ..store.store import Store
from ..tasks.matrix import build_matrix
from ..tasks.operations import ChecksPreview, TaskChecks, preview_checks, save_checks
from .background import log_errors
from .cleanup import clean_store
from .jobs import JobClient, JobService
lazy from ..executors.dask_cluster import open_dask_executor

FIRST_CLEANUP_DELAY_SECONDS = 120
CLEANUP_INTERVAL_SECONDS = 3600
SHUTDOWN_TIMEOUT_SECONDS = 20


class LabStatus(Record, frozen=True):
    """What this sidecar is and what it can do."""

    version: str
    store: str
    attached: bool
    """Whether there is a DSH to record from and to run trials in."""
    tool_names: tuple[str, ...]
    """The names of the experiment tools in that DSH."""


class HostHealth(Record, frozen=True):
    """The faults of a host. None means that the part works."""

    sandbox: Fault | None
    experiment_tools: Fault | None
    isolation: IsolationLevel = "file-tools"


class SessionList(Record, frozen=True):
    """One page of DSH's sessions."""

    sessions: list[HostSession]
    total: int


class LabClient(Protocol):
    """The part of Lab that a command can also reach in a running sidecar."""

    @property
    def jobs(self) -> JobClient:
        """The job pipeline."""

    async def check_health(self) -> HostHealth:
        """Test the host's sandbox and experiment tools."""

    async def get_catalog(self) -> Catalog:
        """Return the host's providers, models and presets."""

    async def collect_evidence(self, run_id: str, checks: Sequence[Check]) -> ChecksPreview:
        """Collect the evidence that `checks` still need for `run_id`, and grade the run with them."""


class Lab:
    """One store with its hosts and jobs. Create it with `open_server_lab` or `open_command_lab`."""

    def __init__(
        self,
        store: Store,
        task_group: TaskGroup,
        hosts: AttachedExecutor | LocalExecutor | None,
        executor: TrialExecutor | None,
        *,
        is_restricted: bool,
    ) -> None:
        self.store, self.index = store, RunIndex(store)
        self.jobs = JobService(self.index, executor, task_group, is_restricted=is_restricted)
        self.is_attached = isinstance(hosts, AttachedExecutor)
        self.profile_name = hosts.profile_name if hosts else None
        self._task_group, self._hosts = task_group, hosts
        self._collection_lock = anyio.Lock()

    async def get_host(self) -> HostConnection:
        """Return the host. Raises UnavailableError if there is none."""
        if not self._hosts:
            raise UnavailableError(Message("service.host-required"))
        return await self._hosts.get_host()

    async def get_status(self) -> LabStatus:
        """Return the version, the store, and whether a host is attached."""
        tool_names = await self.jobs.executor.list_experiment_tools() if self.is_attached else ()
        return LabStatus(__version__, str(self.store.root), self.is_attached, tool_names)

    async def check_health(self) -> HostHealth:
        """Test the host's sandbox and experiment tools."""
        connection, sandbox_fault = await self.get_host(), None
        try:
            await require_sandbox(connection.host)
        except LabError as error:
            sandbox_fault = Fault.from_error(error)
        tools_error = await connection.experiments.get_startup_error()
        tools_fault = Fault.from_error(tools_error) if tools_error else None
        return HostHealth(sandbox_fault, tools_fault, await detect_isolation_level(connection.host))

    async def get_catalog(self) -> Catalog:
        """Return the host's providers, models and presets."""
        return await (await self.get_host()).host.get_catalog()

    async def list_sessions(self, search: str, offset: int, limit: int | None) -> SessionList:
        """Return at most `limit` of the host's sessions that match `search`, from `offset` on."""
        matches, replays_directory = build_matcher(search), self.store.replays_directory.resolve()

        def is_listed(session: HostSession) -> bool:
            if session.blank or session.origin == "subagent":
                return False
            if matches:
                return matches(session.session_id, session.title or "", session.cwd or "")
            # Trials are runs already, and would fill the list.
            return not Path(session.cwd or "").is_relative_to(replays_directory)

        sessions = list(filter(is_listed, await (await self.get_host()).host.list_sessions()))
        return SessionList(self.store.masker.mask_all(get_page(sessions, offset, limit)), len(sessions))

    async def record_session(self, session_id: str) -> Run:
        """Store the host's session `session_id` as a run."""
        connection = await self.get_host()
        session = await read_session(connection.host, session_id)
        captured = await to_thread.run_sync(finalize_run, session, self.store.masker)
        await connection.turns.wait_until_recorded()
        run = await to_thread.run_sync(store_run, self.store, captured)
        self._schedule_evidence_collection(run.task_key)
        return run

    async def save_checks(self, task_key: str, checks: Sequence[Check], revision: str) -> TaskChecks:
        """Replace the checks of `task_key`, if they are still at `revision`, and collect evidence for the new ones."""
        saved = await to_thread.run_sync(save_checks, self.index, task_key, checks, revision)
        self._schedule_evidence_collection(task_key)
        return saved

    async def collect_evidence(self, run_id: str, checks: Sequence[Check]) -> ChecksPreview:
        """Collect the evidence that `checks` still need for `run_id`, and grade the run with them."""
        await self._collect_run_evidence(run_id, checks)
        return await to_thread.run_sync(preview_checks, self.index, run_id, checks)

    def start_maintenance(self) -> None:
        """Warm the caches that the first requests need, and then free disk space periodically."""

        def warm_caches() -> None:
            for _ in range(2):  # The second call starts the watchers of the store's directories.
                build_matrix(self.index, limit=0)
            import_module("..compare.align_numpy", __package__)  # Loading NumPy takes longer than most comparisons.

        async def maintain() -> None:
            with log_errors():
                await to_thread.run_sync(warm_caches, abandon_on_cancel=True)
            await anyio.sleep(FIRST_CLEANUP_DELAY_SECONDS)
            while True:
                with log_errors():
                    await to_thread.run_sync(partial(clean_store, self.store, dry_run=False), abandon_on_cancel=True)
                await anyio.sleep(CLEANUP_INTERVAL_SECONDS)

        self._task_group.start_soon(maintain)

    async def stop_jobs(self) -> None:
        """Cancel the jobs of this process, and wait for them. If the attached host has died, they are interrupted."""
        if not self.is_attached or not (await self.get_host()).host.rpc.closed.is_set():
            self.jobs.cancel_running_jobs()
        with anyio.move_on_after(SHUTDOWN_TIMEOUT_SECONDS):
            await self.jobs.wait_until_idle()

    async def _collect_run_evidence(self, run_id: str, checks: Sequence[Check]) -> None:
        run = await to_thread.run_sync(self.store.read_run, run_id)
        async with self._collection_lock:
            await collect_evidence(self.store, (await self.get_host()).host, self.store.masker, run, checks)

    def _schedule_evidence_collection(self, task_key: str) -> None:
        async def collect_for_task() -> None:
            with log_errors():
                checks = read_checks(self.store, task_key).checks
                if not needs_collection(checks):
                    return
                for run in (await to_thread.run_sync(self.index.get_listing)).by_task.get(task_key, []):
                    if run.start_snapshot and run.end_snapshot and checks == read_checks(self.store, task_key).checks:
                        with log_errors():
                            await self._collect_run_evidence(run.id, checks)

        if self.is_attached:
            self._task_group.start_soon(collect_for_task)


@asynccontextmanager
async def open_server_lab(
    store: Store, connection: HostConnection | None = None, *, requires_sandbox: bool = True
) -> AsyncIterator[Lab]:
    """Yield a Lab for `store` that is safe to serve over HTTP. Its trials run in the host of `connection`.

    Without `requires_sandbox`, a job starts even if the sandbox does not work, and only its shell calls fail.
    """
    executor = AttachedExecutor(connection, requires_sandbox=requires_sandbox) if connection else None
    async with _open_lab(store, executor, executor, is_restricted=True) as lab:
        yield lab


@asynccontextmanager
async def open_command_lab(
    store: Store,
    scheduler_address: str | None = None,
    notify: Callable[[Message], None] = lambda _: None,
    profile_name: str | None = None,
) -> AsyncIterator[Lab]:
    """Yield a Lab for `store` that acts with the user's own authority, and launches hosts as it needs them.

    With `scheduler_address`, trials run on that Dask cluster, and `notify` gets the messages about its workers.
    Hosts use the profile `profile_name`, by default the one that the plugin is installed in.
    """
    if scheduler_address and not find_spec("distributed"):
        raise UnavailableError(Message("service.dask-required"))
    async with AsyncExitStack() as stack:
        hosts = await stack.enter_async_context(open_local_executor(store, profile_name))
        executor: TrialExecutor = hosts
        if scheduler_address:
            cluster = open_dask_executor(store, scheduler_address, notify, profile_name)
            executor = await stack.enter_async_context(cluster)
        yield await stack.enter_async_context(_open_lab(store, hosts, executor, is_restricted=False))


@asynccontextmanager
async def _open_lab(
    store: Store, hosts: AttachedExecutor | LocalExecutor | None, executor: TrialExecutor | None, *, is_restricted: bool
) -> AsyncIterator[Lab]:
    async with open_background_group() as task_group:
        lab = Lab(store, task_group, hosts, executor, is_restricted=is_restricted)
        try:
            yield lab
        finally:
            with anyio.CancelScope(shield=True):
                await lab.stop_jobs()
                await to_thread.run_sync(lab.jobs.job_store.close)
