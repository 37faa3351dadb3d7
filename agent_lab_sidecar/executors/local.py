"""Runs trials in hosts on this machine."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from filelock import AsyncFileLock

from ..common.concurrency import open_background_group
from ..common.errors import ForbiddenError, LabError, StoreError
from ..common.filesystem import make_private_directory
from ..common.messages import Message
from ..dsh.host import Host
from ..dsh.patches import PatchSet
from ..dsh.profile import select_profile
from ..dsh.rpc import HostDisconnectedError
from ..jobs.limits import DEFAULT_CONCURRENCY
from ..records.faults import Fault
from ..records.keys import DEFAULT_PRESET
from ..store.store import Store, get_dsh_home
from ..trials.preflight import require_patch_effect
from ..trials.spec import Attempt, TrialResult, TrialSpec
from ..trials.tool_policy import ExternalTool
from .host_connection import HostConnection, launch_headless_host
lazy from ..dsh.patch_plan import PatchPlan, plan_patches
lazy from ..dsh.patch_verification import require_running_plugins

_NO_PATCHES = PatchSet()


@dataclass
class _HostLaunch:
    finished: anyio.Event = field(default_factory=anyio.Event)
    result: HostConnection | LabError | OSError = field(default_factory=HostDisconnectedError)
    patch_plan: PatchPlan | None = None

    def has_ended(self) -> bool:
        if not self.finished.is_set():
            return False
        return not isinstance(self.result, HostConnection) or self.result.host.rpc.closed.is_set()

    def get_connection(self) -> HostConnection:
        if not isinstance(self.result, HostConnection):
            raise self.result
        return self.result


class AttachedExecutor:
    """A TrialExecutor for the one host that this process is the sidecar of."""

    capacity = DEFAULT_CONCURRENCY

    def __init__(self, connection: HostConnection, *, requires_sandbox: bool) -> None:
        self._connection, self._requires_sandbox = connection, requires_sandbox
        self.profile_name = connection.profile_name

    async def get_host(self, patches: PatchSet = _NO_PATCHES) -> HostConnection:
        """Return the attached host. It cannot apply `patches`."""
        if patches.patches:
            raise ForbiddenError(Message("executors.patches-need-own-host"))
        return self._connection

    async def list_experiment_tools(self) -> tuple[str, ...]:
        """Return the names that the host's configuration gives the agent_experiment_* tools."""
        return self._connection.runner.experiment_tools

    async def validate_trials(self, trials: Sequence[TrialSpec]) -> Sequence[ExternalTool]:
        """Validate `trials` in the host, and return their external tools."""
        return await (await self.get_host(trials[0].patches)).runner.validate_trials(
            trials, sandbox=self._requires_sandbox
        )

    async def execute_trial(self, trial: TrialSpec, attempt: Attempt) -> TrialResult:
        """Run `attempt` of `trial`. A sidecar exits with its host, so a crash of the host interrupts the job."""
        return await (await self.get_host(trial.patches)).runner.execute_trial(trial, attempt)


class LocalExecutor:
    """A TrialExecutor that launches one headless host per set of patches and preset, and again after a crash."""

    capacity = DEFAULT_CONCURRENCY

    def __init__(self, store: Store, task_group: TaskGroup, profile_name: str | None) -> None:
        self._store, self._task_group, self.profile_name = store, task_group, profile_name
        self._launches: dict[tuple[str, str], _HostLaunch] = {}

    async def get_host(self) -> HostConnection:
        """Return the host without patches, launching it if it is not running."""
        return (await self._wait_for_launch(_NO_PATCHES, None)).get_connection()

    async def list_experiment_tools(self) -> tuple[str, ...]:
        """Return the names that the profile gives the agent_experiment_* tools."""
        return (await self.get_host()).runner.experiment_tools

    async def validate_trials(self, trials: Sequence[TrialSpec]) -> Sequence[ExternalTool]:
        """Validate `trials` in the host with their patches, and return their external tools."""
        trials_by_preset: dict[str | None, list[TrialSpec]] = {}
        for trial in trials:
            trials_by_preset.setdefault(trial.variant.preset if trial.patches.patches else None, []).append(trial)
        tools: list[ExternalTool] = []
        for preset, batch in trials_by_preset.items():
            launch = await self._wait_for_launch(batch[0].patches, preset)
            tools += await launch.get_connection().runner.validate_trials(batch)
            if launch.patch_plan:
                require_patch_effect(launch.patch_plan, batch)
        return tuple(dict.fromkeys(tools))

    async def execute_trial(self, trial: TrialSpec, attempt: Attempt) -> TrialResult:
        """Run `attempt` of `trial`. A crash of the host costs only this attempt."""
        try:
            launch = await self._wait_for_launch(trial.patches, trial.variant.preset)
            return await launch.get_connection().runner.execute_trial(trial, attempt)
        except HostDisconnectedError:
            fault = Fault.from_message(Message("executors.host-crashed"), transient=True)
            return TrialResult("could-not-run", fault=fault)

    async def _get_unpatched_host(self) -> Host:
        return (await self.get_host()).host

    async def _wait_for_launch(self, patches: PatchSet, preset: str | None) -> _HostLaunch:
        """Patches are applied to the rows of `preset`. The host without patches serves every preset."""
        key = patches.digest, (preset if patches.patches else None) or DEFAULT_PRESET
        launch = self._launches.get(key)
        if not launch or launch.has_ended():
            launch = self._launches[key] = _HostLaunch()
            self._task_group.start_soon(self._supervise_host, list(map(Path, patches.patches)), key[1], launch)
        await launch.finished.wait()
        return launch

    async def _supervise_host(self, patches: list[Path], preset: str, launch: _HostLaunch) -> None:
        try:
            profile = select_profile(get_dsh_home(), self.profile_name)
            async with AsyncExitStack() as stack:
                async with self._lock_profile():
                    plan = launch.patch_plan = await plan_patches(profile, patches, preset) if patches else None
                    overlay = plan.format_overlay() if plan else ""
                    connection = await stack.enter_async_context(
                        launch_headless_host(self._store, patches, profile_name=profile.name, overlay=overlay)
                    )
                    if plan:
                        require_running_plugins(plan, await connection.host.list_plugins())
                connection.runner.policies.get_unpatched_host = self._get_unpatched_host if patches else None
                launch.result = connection
                launch.finished.set()
                await connection.host.rpc.closed.wait()
        except (LabError, OSError) as error:
            launch.result = error
        finally:
            launch.finished.set()

    @asynccontextmanager
    async def _lock_profile(self) -> AsyncIterator[None]:
        """Hosts that share a DSH home write its profile as they start, so they start one at a time."""
        lock = AsyncFileLock(self._store.root / "booting.lock", mode=0o600, run_in_executor=False)
        try:
            make_private_directory(self._store.root)
            await lock.acquire()
        except OSError as error:
            raise StoreError(Message("common.write-failed", path=self._store.root, reason=error.strerror)) from None
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await lock.release()


@asynccontextmanager
async def open_local_executor(store: Store, profile_name: str | None = None) -> AsyncIterator[LocalExecutor]:
    """Yield an executor whose trials use `store`. Its hosts stop when the block ends.

    They use the profile `profile_name`, by default the one that the plugin is installed in.
    """
    async with open_background_group() as task_group:
        yield LocalExecutor(store, task_group, profile_name)
