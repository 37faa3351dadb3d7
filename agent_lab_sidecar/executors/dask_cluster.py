"""Runs trials on the workers of a Dask cluster.

A trial is a call to one worker, never a Dask task. Dask would rerun a lost task by itself, and spend tokens that no
budget counts. Here the job's scheduler decides about another attempt.
"""

import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup
from distributed import Client

from ..common.codec import encode_json
from ..common.concurrency import open_background_group, open_task_group
from ..common.errors import InvalidInputError, LabError, UnavailableError
from ..common.messages import Message, join_messages
from ..dsh.bundle import list_default_tool_names
from ..dsh.rpc import HostDisconnectedError
from ..records.faults import STOP_FAULTS, Fault
from ..store.store import Store
from ..trials.spec import Attempt, TrialResult, TrialSpec
from ..trials.tool_policy import ExternalTool
from .dask_inputs import InputSender, require_transferable
from .dask_rpc import WorkerConnection, WorkerLostError
from .dask_worker import TrialProgress
from .run_transfer import unpack_run

CONNECT_TIMEOUT_SECONDS = 10
NO_WORKER_TIMEOUT_SECONDS = 60
_DISCOVERY_INTERVAL_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.05


class DaskExecutor:
    """A TrialExecutor for the workers of one Dask scheduler, which may join and leave during a job."""

    def __init__(
        self,
        store: Store,
        address: str,
        notify: Callable[[Message], None],
        task_group: TaskGroup,
        profile_name: str | None,
    ) -> None:
        self.profile_name = profile_name
        self._store, self._address, self._notify, self._task_group = store, address, notify, task_group
        self._client: Any = None
        self._workers: dict[str, WorkerConnection] = {}
        self._rejected_addresses: set[str] = set()
        self._validated_batches: list[Sequence[TrialSpec]] = []
        """A worker that joins later must validate these before its first trial."""
        self._last_discovery_time = self._last_available_time = 0.0

    @property
    def capacity(self) -> int:
        """The number of threads of the known workers."""
        return max(sum(worker.capacity for worker in self._workers.values()), 1)

    async def list_experiment_tools(self) -> tuple[str, ...]:
        """Return the default names of the agent_experiment_* tools. The coordinator has no host to ask."""
        return list_default_tool_names()

    async def validate_trials(self, trials: Sequence[TrialSpec]) -> Sequence[ExternalTool]:
        """Validate `trials` on every worker, and return their external tools."""
        trials = list({encode_json(trial): trial for trial in trials}.values())
        await to_thread.run_sync(require_transferable, self._store, trials)
        await self._connect()
        while not (workers := await self._list_available_workers()):  # noqa: ASYNC110
            await anyio.sleep(_POLL_INTERVAL_SECONDS)
        tools: list[ExternalTool] = []

        async def validate_on_worker(worker: WorkerConnection) -> None:
            try:
                tools.extend(await self._validate_batch(worker, trials))
            except WorkerLostError:
                pass
            except LabError as error:
                error_type = InvalidInputError if isinstance(error, InvalidInputError) else UnavailableError
                message = Message("executors.worker-error", address=worker.address, message=error.message)
                raise error_type(message, error.remedy, setting=error.setting) from None

        async with open_task_group() as task_group:
            for worker in workers:
                task_group.start_soon(validate_on_worker, worker)
        self._validated_batches.append(trials)
        return list(dict.fromkeys(tools))

    async def execute_trial(self, trial: TrialSpec, attempt: Attempt) -> TrialResult:
        """Run `attempt` of `trial` on the least loaded worker, and copy its run into the coordinator's store."""
        while not attempt.stop_reason:
            workers = [
                worker for worker in await self._list_available_workers() if worker.trial_count < worker.capacity
            ]
            if not workers:
                await anyio.sleep(_POLL_INTERVAL_SECONDS)
                continue
            worker = min(workers, key=lambda worker: worker.trial_count / worker.capacity)
            worker.trial_count += 1
            try:
                if result := await self._execute_on_worker(worker, trial, attempt):
                    return result
            finally:
                worker.trial_count -= 1
        return TrialResult("could-not-run", fault=STOP_FAULTS[attempt.stop_reason])

    async def close(self) -> None:
        """End the sessions on all workers, and disconnect."""
        async with open_task_group() as task_group:
            for worker in self._workers.values():
                task_group.start_soon(worker.close)
        if self._client:
            await self._client.close()

    async def _connect(self) -> None:
        if self._client:
            return
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            self._client = await Client(self._address, timeout=CONNECT_TIMEOUT_SECONDS, asynchronous=True)  # type: ignore[no-untyped-call]
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            message = Message("executors.scheduler-unreachable", address=self._address, reason=error)
            raise UnavailableError(message) from None
        self._last_available_time = time.monotonic()

    async def _list_available_workers(self) -> list[WorkerConnection]:
        if not self._client.scheduler:
            message = Message("executors.scheduler-stopped", address=self._address)
            raise HostDisconnectedError(message, message.get_remedy())
        if time.monotonic() - self._last_discovery_time > _DISCOVERY_INTERVAL_SECONDS:
            self._last_discovery_time = time.monotonic()
            with suppress(OSError), anyio.fail_after(CONNECT_TIMEOUT_SECONDS):
                self._update_workers(await self._client.nthreads())
        workers = [
            worker
            for worker in self._workers.values()
            if not worker.lost.is_set() and worker.address not in self._rejected_addresses
        ]
        if workers:
            self._last_available_time = time.monotonic()
        elif time.monotonic() - self._last_available_time > NO_WORKER_TIMEOUT_SECONDS:
            message = Message("executors.no-worker", address=self._address)
            raise HostDisconnectedError(message, message.get_remedy())
        return workers

    def _update_workers(self, thread_counts: dict[str, int]) -> None:
        for address in self._workers.keys() - thread_counts.keys():
            self._workers.pop(address).lost.set()
        for address in thread_counts.keys() - self._rejected_addresses:
            if address not in self._workers or self._workers[address].lost.is_set():
                worker = self._workers[address] = WorkerConnection(self._client, address, thread_counts[address])
                self._task_group.start_soon(worker.run_session, self.profile_name)

    async def _validate_batch(self, worker: WorkerConnection, trials: Sequence[TrialSpec]) -> Sequence[ExternalTool]:
        async def send_and_validate() -> Sequence[ExternalTool]:
            sender = InputSender(self._store, worker)
            remote_trials = [await sender.send_for_validation(trial) for trial in trials]
            tools: Sequence[ExternalTool] = await worker.call("validate_trials", remote_trials)
            return tools

        return await worker.run_once(("validation", encode_json(trials)), send_and_validate)

    async def _validate_worker(self, worker: WorkerConnection) -> None:
        for trials in self._validated_batches:
            await self._validate_batch(worker, trials)

    async def _execute_on_worker(
        self, worker: WorkerConnection, trial: TrialSpec, attempt: Attempt
    ) -> TrialResult | None:
        """Return None if the trial did not start, so that another worker can take it at no cost."""
        try:
            await worker.run_once("validation", partial(self._validate_worker, worker))
            trial = await InputSender(self._store, worker).send_for_execution(trial)
        except LabError as error:
            if not isinstance(error, WorkerLostError) and worker.address not in self._rejected_addresses:
                self._rejected_addresses.add(worker.address)
                rejection = Message("executors.worker-rejected", address=worker.address)
                self._notify(join_messages(rejection, error.to_message()))
            return None
        if attempt.stop_reason:
            return None
        try:
            await worker.call("start_attempt", trial, attempt.job_id, attempt.name, attempt.is_last, attempt.run_id)
            return await self._wait_for_result(worker, attempt)
        except WorkerLostError:
            self._notify(Message("executors.worker-lost-during-trial", address=worker.address, title=trial.title))
            fault = Fault.from_message(Message("executors.worker-lost"), transient=True)
            return TrialResult("could-not-run", fault=fault)

    async def _wait_for_result(self, worker: WorkerConnection, attempt: Attempt) -> TrialResult:
        async def forward_stop() -> None:
            await attempt.stopped.wait()
            with suppress(LabError):
                await worker.call("stop_attempt", attempt.name, attempt.stop_reason)

        async with open_background_group() as task_group:
            task_group.start_soon(forward_stop)
            result = None
            while not result:
                progress: TrialProgress = await worker.call("poll_attempt", attempt.name)
                attempt.call_count, attempt.session_id = progress.call_count, progress.session_id
                attempt.add_tokens(progress.token_count - attempt.token_count)
                if progress.payload:
                    await to_thread.run_sync(unpack_run, self._store, progress.payload)
                result = progress.result
        return result


@asynccontextmanager
async def open_dask_executor(
    store: Store, address: str, notify: Callable[[Message], None], profile_name: str | None = None
) -> AsyncIterator[DaskExecutor]:
    """Yield an executor for the Dask scheduler at `address`, whose runs go to `store`.

    `notify` gets a message whenever a worker is lost or rejected. The connection is made on first use.
    The workers use the profile `profile_name`, by default the one that the plugin is installed in on each.
    """
    async with open_background_group() as task_group:
        executor = DaskExecutor(store, address, notify, task_group, profile_name)
        try:
            yield executor
        finally:
            with anyio.CancelScope(shield=True):
                await executor.close()
