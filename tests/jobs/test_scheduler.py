"""The scheduler, with a fake executor and a fake planner."""

import sqlite3
from collections import Counter
from contextlib import closing

import anyio
import pytest

from agent_lab_sidecar.common.codec import Record
from agent_lab_sidecar.common.concurrency import open_task_group
from agent_lab_sidecar.common.errors import ConflictError, NotFoundError, StoreError
from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.dsh.rpc import HostDisconnectedError
from agent_lab_sidecar.jobs import scheduler as scheduler_module
from agent_lab_sidecar.jobs.limits import Budget
from agent_lab_sidecar.jobs.protocols import JobSettings
from agent_lab_sidecar.jobs.scheduler import MAX_ATTEMPTS, JobScheduler
from agent_lab_sidecar.jobs.store import JobStore
from agent_lab_sidecar.records.faults import STOP_FAULTS, Fault
from agent_lab_sidecar.records.keys import Variant
from agent_lab_sidecar.trials.spec import TrialResult, TrialSpec

TRANSIENT_FAULT = Fault.from_message(Message("executors.host-crashed"), transient=True)
DATABASE_ERROR = StoreError(Message("jobs.database-failed", path="jobs.db", reason="disk I/O error"))


class StateReport(Record, frozen=True):
    states: list[str]


class FakePlanner:
    def __init__(self, *round_sizes, budget=None, concurrency=None):
        self.settings = JobSettings("replay", Message.from_text("Job"), budget or Budget(), concurrency)
        self.round_sizes = round_sizes

    def prepare_job(self, job_id):
        pass

    def plan_trials(self, trials):
        start = 0
        for size in self.round_sizes:
            if start == len(trials):
                return [build_spec(number) for number in range(start + 1, start + size + 1)]
            start += size
        return []

    def refresh_trial(self, trial):
        return trial

    def build_report(self, job, trials):
        return StateReport([trial.status.state for trial in trials])


class FakeExecutor:
    capacity = 2
    profile_name = None

    def __init__(self, behaviour=None):
        self.behaviour, self.attempts, self.running_count, self.max_running_count = behaviour, [], 0, 0

    async def execute_trial(self, trial, attempt):
        self.attempts.append((trial.repeat, attempt))
        self.running_count += 1
        self.max_running_count = max(self.max_running_count, self.running_count)
        try:
            await anyio.sleep(0.01)
            return (self.behaviour and await self.behaviour(trial.repeat, attempt)) or TrialResult("passed")
        finally:
            self.running_count -= 1

    def list_numbers(self):
        return [number for number, _ in self.attempts]


def build_spec(number):
    variant = Variant("acme", "large", preset="standard")
    return TrialSpec(
        kind="replay",
        task_key="task",
        title="Task",
        variant=variant,
        prompts=("Go.",),
        start_snapshot="s",
        repeat=number,
    )


async def run_until_stopped(_, attempt):
    await attempt.stopped.wait()
    return TrialResult("could-not-run", fault=STOP_FAULTS[attempt.stop_reason])


async def wait_until(condition):
    with anyio.fail_after(10):
        while not condition():
            await anyio.sleep(0.005)


def list_states(job):
    return [trial.state for trial in job.trials]


def raise_error(error):
    def raise_it(*_):
        raise error

    return raise_it


@pytest.fixture
def job_store(store, monkeypatch):
    monkeypatch.setattr(scheduler_module, "RETRY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(scheduler_module, "POLL_INTERVAL_SECONDS", 0.01)
    with closing(JobStore(store)) as opened:
        yield opened


@pytest.fixture
def open_scheduler(job_store):
    async def open_scheduler(planner, executor, job_id=None):
        scheduler = JobScheduler(job_store, planner, executor)
        await scheduler.open_job(job_id)
        return scheduler

    return open_scheduler


@pytest.mark.parametrize(("concurrency", "expected"), [(None, 2), (1, 1), (5, 5)])
async def test_trials_start_in_order_up_to_the_concurrency(open_scheduler, concurrency, expected):
    async def wait_for_all_slots(*_):
        await wait_until(lambda: executor.max_running_count >= expected)

    executor = FakeExecutor(wait_for_all_slots)
    job = await (await open_scheduler(FakePlanner(8, concurrency=concurrency), executor)).run_job()

    assert (job.state, list_states(job)) == ("finished", ["passed"] * 8)
    assert (executor.list_numbers(), executor.max_running_count) == ([*range(1, 9)], expected)


async def test_rounds_run_until_the_planner_has_none_and_the_report_is_stored(open_scheduler, job_store):
    job = await (await open_scheduler(FakePlanner(2, 3, 1), FakeExecutor())).run_job()

    assert (job.state, job_store.read_job(job.id)) == ("finished", job)
    assert [spec.repeat for spec in job_store.read_specs(job.id)] == [1, 2, 3, 4, 5, 6]
    assert job_store.read_report(job.id, StateReport) == StateReport(["passed"] * 6)


async def test_transient_fault_is_retried_under_a_new_name_and_all_tokens_count(open_scheduler):
    async def fail_transiently(number, attempt):
        attempt.add_tokens(10)
        if number == 1 or Counter(executor.list_numbers())[number] == 1:
            return TrialResult("could-not-run", fault=TRANSIENT_FAULT)
        return None

    executor = FakeExecutor(fail_transiently)
    job = await (await open_scheduler(FakePlanner(2), executor)).run_job()

    assert (job.state, job.spent_tokens) == ("could-not-run", 10 * (MAX_ATTEMPTS + 2))
    assert [(trial.state, trial.attempts) for trial in job.trials] == [("could-not-run", MAX_ATTEMPTS), ("passed", 2)]
    assert len({attempt.name for _, attempt in executor.attempts}) == MAX_ATTEMPTS + 2
    assert [attempt.is_last for number, attempt in executor.attempts if number == 1] == [False, False, True]


@pytest.mark.parametrize(
    ("error", "code"),
    [(NotFoundError(Message("jobs.not-found", job_id="x")), "jobs.not-found"), (KeyError("x"), "jobs.trial-crashed")],
)
async def test_exception_in_one_trial_is_its_fault_and_keeps_its_code(open_scheduler, job_store, error, code):
    async def fail_first(number, _):
        if number == 1:
            raise error

    job = await (await open_scheduler(FakePlanner(3), FakeExecutor(fail_first))).run_job()

    assert list_states(job) == ["could-not-run", "passed", "passed"]
    assert job_store.read_job(job.id).trials[0].result.fault.cause.code == code


async def test_token_budget_stops_running_trials_and_counts_across_a_resume(open_scheduler):
    async def spend_until_stopped(number, attempt):
        while number > 1 and not attempt.stop_reason:
            attempt.add_tokens(10)
        return await run_until_stopped(number, attempt) if attempt.stop_reason else None

    planner = FakePlanner(3, budget=Budget(tokens=50), concurrency=1)
    job = await (await open_scheduler(planner, FakeExecutor(spend_until_stopped))).run_job()
    assert (job.state, job.spent_tokens, list_states(job)) == (
        "out-of-budget",
        50,
        ["passed", "could-not-run", "queued"],
    )

    executor = FakeExecutor()
    assert (await (await open_scheduler(planner, executor, job.id)).run_job()).state == "out-of-budget"
    assert executor.attempts == []

    resumed = await (await open_scheduler(FakePlanner(3, budget=Budget(tokens=60)), executor, job.id)).run_job()
    assert (resumed.state, resumed.spent_tokens, executor.list_numbers()) == ("finished", 50, [2, 3])


async def test_time_budget_stops_a_trial_that_reports_nothing(open_scheduler):
    planner = FakePlanner(1, budget=Budget(minutes=0.002))
    job = await (await open_scheduler(planner, FakeExecutor(run_until_stopped))).run_job()

    assert (job.state, job.trials[0].result.fault) == ("out-of-budget", STOP_FAULTS["budget"])


@pytest.mark.parametrize(("round_sizes", "expected"), [((1,), "finished"), ((1, 1), "out-of-budget")])
async def test_job_that_ends_at_its_budget_is_finished_only_if_no_round_remains(open_scheduler, round_sizes, expected):
    async def spend_budget(_, attempt):
        attempt.add_tokens(10)

    planner = FakePlanner(*round_sizes, budget=Budget(tokens=10))
    job = await (await open_scheduler(planner, FakeExecutor(spend_budget))).run_job()

    assert (job.state, list_states(job)) == (expected, ["passed"])


async def test_cancel_request_stops_one_trial_or_the_whole_job(open_scheduler, job_store):
    executor = FakeExecutor(run_until_stopped)
    scheduler = await open_scheduler(FakePlanner(5), executor)
    async with open_task_group() as task_group:
        task_group.start_soon(scheduler.run_job)
        await wait_until(lambda: len(executor.attempts) == 2)
        job_store.request_cancel(scheduler.job.id, 3)
        job_store.request_cancel(scheduler.job.id, 1)
        await wait_until(lambda: len(executor.attempts) == 3)
        assert list_states(scheduler.job) == ["cancelled", "running", "cancelled", "running", "queued"]
        job_store.request_cancel(scheduler.job.id)

    assert (scheduler.job.state, list_states(job_store.read_job(scheduler.job.id))) == ("cancelled", ["cancelled"] * 5)


async def test_cancel_request_at_the_end_of_a_round_applies_to_the_next_round(open_scheduler, job_store, monkeypatch):
    monkeypatch.setattr(scheduler_module, "POLL_INTERVAL_SECONDS", 60)

    async def cancel_job(_, attempt):
        job_store.request_cancel(attempt.job_id)

    executor = FakeExecutor(cancel_job)
    job = await (await open_scheduler(FakePlanner(1, 2), executor)).run_job()

    assert (job.state, executor.list_numbers()) == ("cancelled", [1])


async def test_lost_host_interrupts_the_job_and_a_resume_runs_only_undecided_trials(open_scheduler, job_store):
    async def lose_host(number, _):
        if number == 2:
            raise HostDisconnectedError

    job = await (await open_scheduler(FakePlanner(3, concurrency=1), FakeExecutor(lose_host))).run_job()
    assert (job.state, list_states(job)) == ("interrupted", ["passed", "cut-off", "queued"])

    executor = FakeExecutor()
    scheduler = await open_scheduler(FakePlanner(3), executor, job.id)
    assert job_store.read_report(job.id, StateReport) is None
    assert ((await scheduler.run_job()).state, executor.list_numbers()) == ("finished", [2, 3])


@pytest.mark.parametrize("error", [DATABASE_ERROR, sqlite3.ProgrammingError("a bug")], ids=["store", "unexpected"])
@pytest.mark.parametrize("method", ["list_cancel_requests", "save_job"])
async def test_store_failure_stops_running_trials_and_is_raised(open_scheduler, job_store, monkeypatch, method, error):
    async def break_store(number, attempt):
        monkeypatch.setattr(job_store, method, raise_error(error))
        attempt.add_tokens(1)
        return await run_until_stopped(number, attempt)

    executor = FakeExecutor(break_store)
    scheduler = await open_scheduler(FakePlanner(3, concurrency=1), executor)
    with anyio.fail_after(10), pytest.raises(type(error)):
        await scheduler.run_job()

    assert [attempt.stop_reason for _, attempt in executor.attempts] == ["cancelled"]
    assert job_store.read_job(scheduler.job.id).state == "interrupted"


async def test_run_id_is_stored_when_flush_returns(open_scheduler, job_store):
    async def store_run_id(_, attempt):
        attempt.run_id = "run-1"
        attempt.on_change()
        await attempt.flush()
        stored_ids.append(job_store.read_job(attempt.job_id).trials[0].run_id)

    stored_ids = []
    await (await open_scheduler(FakePlanner(1), FakeExecutor(store_run_id))).run_job()

    assert stored_ids == ["run-1"]


async def test_second_scheduler_cannot_open_a_running_job(open_scheduler):
    scheduler = await open_scheduler(FakePlanner(1), FakeExecutor())
    with pytest.raises(ConflictError):
        await open_scheduler(FakePlanner(1), FakeExecutor(), scheduler.job.id)

    assert (await scheduler.run_job()).state == "finished"
