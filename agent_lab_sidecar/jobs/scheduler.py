"""Runs the undecided trials of one job concurrently, round by round, within its budget."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import anyio
from anyio import to_thread
from msgspec.structs import replace

from ..common.codec import Record
from ..common.concurrency import open_background_group, open_task_group
from ..common.errors import LabError
from ..common.messages import Message
from ..dsh.rpc import HostDisconnectedError
from ..records.faults import Fault
from ..trials.spec import Attempt, StopReason, TrialResult, TrialSpec
from .protocols import PlannedTrial, TrialExecutor, TrialPlanner
from .state import DECIDED_STATES, Job, JobState, TrialStatus
from .store import JobStore, generate_job_id

MAX_ATTEMPTS = 3
RETRY_DELAY_SECONDS = 2.0
POLL_INTERVAL_SECONDS = 0.2
_ELAPSED_TIME_SAVE_INTERVAL_MS = 1000

logger = logging.getLogger(__name__)


class JobScheduler:
    """One process's execution of a job. `open` locks the job, and `run` ends it or leaves it resumable.

    The state is kept in memory and written to the job store in a thread, in order.
    """

    _job: Job
    _specs: list[TrialSpec]
    _statuses: dict[int, TrialStatus]

    def __init__(self, job_store: JobStore, planner: TrialPlanner[Record], executor: TrialExecutor) -> None:
        self._job_store, self._planner, self._executor = job_store, planner, executor
        self._resources = ExitStack()
        self._start_time = time.monotonic()
        self._attempts: dict[int, Attempt] = {}
        self._stop_state: JobState | None = None
        self._error: Exception | None = None
        self._unsaved_numbers: set[int] = set()
        self._has_changes = anyio.Event()
        self._save_lock = anyio.Lock()
        # Trials can occupy all of the shared threads for minutes, which must not delay a cancellation.
        self._thread_limiter = anyio.CapacityLimiter(1)

    @property
    def job(self) -> Job:
        """The current state of the job."""
        return replace(self._job, trials=tuple(self._statuses.values()))

    async def open_job(self, job_id: str | None = None) -> None:
        """Lock the stored job `job_id` and queue its undecided trials. Without `job_id`, create a job."""
        await self._call_in_thread(self._lock_and_queue, job_id)

    def cancel_job(self) -> None:
        """Stop the running trials, and start no more."""
        self._stop_job("cancelled", "cancelled")

    async def run_job(self) -> Job:
        """Run the job to its end, store its report, and release its lock.

        If the store fails, the trials are stopped and the error is raised afterwards.
        """
        with self._resources:
            async with open_background_group() as task_group:
                task_group.start_soon(self._save_changes)
                task_group.start_soon(self._poll_cancellation)
                is_complete = await self._run_rounds()
            self._job = replace(self._job, state=self._get_final_state(is_complete), spent_ms=self._get_elapsed_ms())
            await self._call_in_thread(self._save_final_state)
        if self._error:
            raise self._error
        return self.job

    def _lock_and_queue(self, job_id: str | None) -> None:
        settings, job_store = self._planner.settings, self._job_store
        with ExitStack() as resources:
            locked_id = job_id or generate_job_id()
            resources.callback(job_store.lock_job(locked_id).release)
            self._planner.prepare_job(locked_id)
            if not job_id:
                concurrency, now_ms = settings.concurrency or self._executor.capacity, time.time_ns() // 1_000_000
                job = Job(locked_id, settings.kind, settings.title, now_ms, settings.budget, concurrency)
                job_store.create_job(job, self._planner.plan_trials(()))
            job = job_store.read_job(locked_id)
            profile_name = self._executor.profile_name
            self._job = replace(job, state="running", budget=settings.budget, trials=(), profile=profile_name)
            self._specs = job_store.read_specs(locked_id)
            self._statuses = {
                status.number: status if status.state in DECIDED_STATES else replace(status, state="queued")
                for status in job.trials
            }
            self._start_time = time.monotonic() - job.spent_ms / 1000
            job_store.write_report(locked_id, None)
            job_store.save_job(self._job, list(self._statuses.values()))
            self._resources = resources.pop_all()

    def _save_final_state(self) -> None:
        # The report comes first, so that whoever sees the job end can read it.
        with self._resources:
            try:
                report = self._planner.build_report(self.job, self._list_planned_trials())
                self._job_store.write_report(self._job.id, report)
            except LabError as error:
                self._error = self._error or error
                self._job = replace(self._job, state="interrupted")
            self._job_store.save_job(self._job, list(self._statuses.values()))

    async def _run_rounds(self) -> bool:
        """Return whether the planner needs no further round."""
        while True:
            await self._run_queued_trials()
            specs = await self._call_in_thread(self._planner.plan_trials, self._list_planned_trials())
            if self._stop_state or not specs:
                return not specs
            statuses = await self._call_in_thread(self._job_store.add_trials, self._job.id, specs)
            self._specs += specs
            self._statuses |= {status.number: status for status in statuses}
            await self._apply_cancel_requests()

    async def _run_queued_trials(self) -> None:
        queue = deque(self._statuses)

        async def run_worker() -> None:
            while queue and not self._stop_state:
                number = queue.popleft()
                if self._statuses[number].state == "queued" and self._enforce_budget():
                    await self._run_trial(number)

        async with open_task_group() as task_group:
            for _ in range(self._job.concurrency):
                task_group.start_soon(run_worker)

    async def _run_trial(self, number: int) -> None:
        try:
            for attempt_number in range(1, MAX_ATTEMPTS + 1):
                attempt = self._start_attempt(number, is_last=attempt_number == MAX_ATTEMPTS)
                await self._flush()  # After a crash, the next attempt must not reuse this one's name.
                result = await self._execute_attempt(self._specs[number - 1], attempt)
                if attempt.is_last or not (result.fault and result.fault.transient):
                    break
                with anyio.move_on_after(RETRY_DELAY_SECONDS * attempt_number):
                    await attempt.stopped.wait()
                if attempt.stop_reason in ("cancelled", "budget") or self._stop_state:
                    break
            is_cancelled = result.status == "could-not-run" and attempt.stop_reason == "cancelled"
            state = "cancelled" if is_cancelled else result.status
            self._update_trial(number, state=state, result=result, run_id=result.run_id)
        except HostDisconnectedError:
            self._stop_job("interrupted", "cancelled")
            self._update_trial(number, state="cut-off")
        finally:
            self._attempts.pop(number, None)

    async def _execute_attempt(self, trial: TrialSpec, attempt: Attempt) -> TrialResult:
        try:
            return await self._executor.execute_trial(self._planner.refresh_trial(trial), attempt)
        except HostDisconnectedError:
            raise
        except LabError as error:
            fault = Fault.from_error(error)
        except Exception as error:
            logger.exception("A trial of %s failed", attempt.job_id)
            fault = Fault.from_message(Message("jobs.trial-crashed", error=repr(error)))
        return TrialResult("could-not-run", attempt.run_id, fault)

    def _start_attempt(self, number: int, *, is_last: bool) -> Attempt:
        previous, name = self._statuses[number], self._job.id
        if previous.attempts:
            name += f"-{number}-{previous.attempts + 1}"
        elif len(self._statuses) > 1:
            name += f"-{number}"

        def record_progress() -> None:
            tokens = previous.tokens + attempt.token_count
            spent_tokens = self._job.spent_tokens + tokens - self._statuses[number].tokens
            self._job = replace(self._job, spent_tokens=spent_tokens)
            self._enforce_budget()
            self._update_trial(
                number, tokens=tokens, calls=attempt.call_count, session_id=attempt.session_id, run_id=attempt.run_id
            )

        attempt = Attempt(self._job.id, name, is_last, previous.run_id, on_change=record_progress, flush=self._flush)
        self._attempts[number] = attempt
        self._update_trial(number, state="running", attempts=previous.attempts + 1, result=None)
        return attempt

    def _update_trial(self, number: int, **changes: Any) -> None:
        self._statuses[number] = replace(self._statuses[number], **changes)
        self._unsaved_numbers.add(number)
        self._has_changes.set()

    async def _save_changes(self) -> None:
        while True:
            await self._has_changes.wait()
            self._has_changes = anyio.Event()
            await self._flush()

    async def _flush(self) -> None:
        async with self._save_lock:
            numbers, self._unsaved_numbers = self._unsaved_numbers, set()
            self._job = replace(self._job, spent_ms=self._get_elapsed_ms())
            statuses = [self._statuses[number] for number in numbers]
            try:
                with anyio.CancelScope(shield=True):
                    await self._call_in_thread(self._job_store.save_job, self._job, statuses)
            except Exception as error:  # noqa: BLE001
                self._interrupt_job(error)

    async def _poll_cancellation(self) -> None:
        while True:
            await anyio.sleep(POLL_INTERVAL_SECONDS)
            await self._apply_cancel_requests()
            self._enforce_budget()
            if self._get_elapsed_ms() - self._job.spent_ms >= _ELAPSED_TIME_SAVE_INTERVAL_MS:
                self._has_changes.set()

    async def _apply_cancel_requests(self) -> None:
        try:
            numbers = await self._call_in_thread(self._job_store.list_cancel_requests, self._job.id)
        except Exception as error:  # noqa: BLE001
            self._interrupt_job(error)
            return
        if numbers and numbers >= self._statuses.keys():
            self.cancel_job()
        for number in numbers & self._statuses.keys():
            if number in self._attempts:
                self._attempts[number].stop("cancelled")
            elif self._statuses[number].state == "queued":
                self._update_trial(number, state="cancelled")

    def _enforce_budget(self) -> bool:
        """Stop the job if its budget is spent. Return whether trials may still start."""
        tokens, minutes = self._job.budget.tokens, self._job.budget.minutes
        if (tokens and self._job.spent_tokens >= tokens) or (minutes and self._get_elapsed_ms() >= minutes * 60_000):
            self._stop_job("out-of-budget", "budget")
        return not self._stop_state

    def _interrupt_job(self, error: Exception) -> None:
        """A job that cannot use the store can be neither counted nor cancelled, so it must not continue."""
        self._error = self._error or error
        self._stop_job("interrupted", "cancelled")

    def _stop_job(self, state: JobState, reason: StopReason) -> None:
        self._stop_state = self._stop_state or state
        for attempt in self._attempts.values():
            attempt.stop(reason)

    def _get_final_state(self, is_complete: bool) -> JobState:
        states = {status.state for status in self._statuses.values()}
        if is_complete and states.issubset(DECIDED_STATES):
            return "finished"
        return self._stop_state or ("cancelled" if "cancelled" in states else "could-not-run")

    def _list_planned_trials(self) -> list[PlannedTrial]:
        return list(map(PlannedTrial, self._specs, self._statuses.values(), strict=True))

    def _get_elapsed_ms(self) -> int:
        return round((time.monotonic() - self._start_time) * 1000)

    async def _call_in_thread[T, *Ts](self, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        return await to_thread.run_sync(function, *arguments, limiter=self._thread_limiter)
