import anyio
import pytest

from agent_lab_sidecar.common.concurrency import call_on_event, cancel_on_event, open_background_group, open_task_group

pytestmark = pytest.mark.timeout(20)


async def raise_error(error):
    raise error


async def set_event(event):
    event.set()


async def record_cancellation(log):
    try:
        await anyio.sleep_forever()
    except anyio.get_cancelled_exc_class():
        log.append("cancelled")
        raise


async def test_task_group_waits_for_its_tasks():
    event = anyio.Event()
    async with open_task_group() as task_group:
        task_group.start_soon(set_event, event)

    assert event.is_set()


@pytest.mark.parametrize("open_group", [open_task_group, open_background_group])
async def test_failing_task_cancels_the_block_and_is_raised_unwrapped(open_group):
    error, log = ValueError("task"), []

    async def run_block():
        async with open_group() as task_group:
            task_group.start_soon(raise_error, error)
            await record_cancellation(log)

    with pytest.raises(ValueError, match="task") as caught:
        await run_block()

    assert (caught.value, caught.value.__context__, log) == (error, None, ["cancelled"])


@pytest.mark.parametrize("open_group", [open_task_group, open_background_group])
async def test_failing_block_cancels_the_tasks_and_keeps_its_cause(open_group):
    cause, log = OSError(), []

    async def run_block():
        async with open_group() as task_group:
            task_group.start_soon(record_cancellation, log)
            await anyio.wait_all_tasks_blocked()
            raise ValueError("block") from cause

    with pytest.raises(ValueError, match="block") as caught:
        await run_block()

    assert (caught.value.__cause__, log) == (cause, ["cancelled"])


async def test_task_group_raises_the_first_of_several_errors():
    async def run_block():
        async with open_task_group() as task_group:
            task_group.start_soon(raise_error, ValueError("first"))
            task_group.start_soon(raise_error, KeyError("second"))

    with pytest.raises(ValueError, match="first"):
        await run_block()


async def test_background_group_cancels_its_tasks_when_the_block_ends():
    log = []
    async with open_background_group() as task_group:
        task_group.start_soon(record_cancellation, log)
        await anyio.wait_all_tasks_blocked()

    assert log == ["cancelled"]


async def test_call_on_event_calls_back_once_during_the_block():
    event, log = anyio.Event(), []
    async with call_on_event(event, lambda: log.append("called")):
        await anyio.wait_all_tasks_blocked()
        assert log == []
        event.set()
        await anyio.wait_all_tasks_blocked()
        assert log == ["called"]

    assert log == ["called"]


@pytest.mark.parametrize("is_set_in_block", [True, False])
async def test_call_on_event_never_calls_back_after_the_block(is_set_in_block):
    event, log = anyio.Event(), []
    async with call_on_event(event, lambda: log.append("called")):
        await anyio.wait_all_tasks_blocked()
        if is_set_in_block:
            event.set()
    event.set()
    await anyio.wait_all_tasks_blocked()

    assert log == []


@pytest.mark.parametrize("is_set_before", [True, False])
async def test_cancel_on_event_cancels_the_block(is_set_before):
    event = anyio.Event()
    if is_set_before:
        event.set()
    async with open_task_group() as task_group, cancel_on_event(event) as scope:
        if not is_set_before:
            task_group.start_soon(set_event, event)
        await anyio.sleep_forever()

    assert scope.cancelled_caught


async def test_cancel_on_event_does_not_cancel_without_the_event():
    async with cancel_on_event(anyio.Event()) as scope:
        await anyio.wait_all_tasks_blocked()

    assert not scope.cancelled_caught


async def test_cancel_on_event_propagates_an_outer_cancellation():
    with anyio.move_on_after(0.01) as outer_scope:
        async with cancel_on_event(anyio.Event()) as scope:
            await anyio.sleep_forever()

    assert (outer_scope.cancelled_caught, scope.cancelled_caught) == (True, False)
