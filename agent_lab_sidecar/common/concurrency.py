"""Structured concurrency on top of anyio."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def open_task_group() -> AsyncIterator[TaskGroup]:
    """Open a task group that raises its first exception as it is, so that callers need no `except*`."""
    try:
        async with anyio.create_task_group() as task_group:
            yield task_group
    except BaseExceptionGroup as group:
        first_error = group.exceptions[0]
    else:
        return
    context = first_error.__context__
    try:
        raise first_error
    finally:
        first_error.__context__ = context  # Raising replaced it with the cancellation of the block.


@asynccontextmanager
async def open_background_group() -> AsyncIterator[TaskGroup]:
    """Open a task group whose tasks are cancelled when the block ends. A task that fails cancels the block."""
    async with open_task_group() as task_group:
        yield task_group
        task_group.cancel_scope.cancel()


@asynccontextmanager
async def call_on_event(event: anyio.Event, callback: Callable[[], object]) -> AsyncIterator[None]:
    """Call `callback` if `event` is set while the block runs, and never after the block."""
    is_running = True

    async def wait_and_call() -> None:
        await event.wait()
        # A task that the event has already woken resumes even if it is cancelled.
        if is_running:
            callback()

    async with open_background_group() as task_group:
        task_group.start_soon(wait_and_call)
        try:
            yield
        finally:
            is_running = False


@asynccontextmanager
async def cancel_on_event(event: anyio.Event) -> AsyncIterator[anyio.CancelScope]:
    """Cancel the block when `event` is set. The scope's `cancelled_caught` reports whether that happened.

    Every later checkpoint in the block is cancelled too, so cleanup that awaits needs a shielded scope.
    """
    scope = anyio.CancelScope()
    async with call_on_event(event, scope.cancel):
        with scope:
            yield scope


@asynccontextmanager
async def run_shielded_task(function: Callable[[], Awaitable[object]], grace_seconds: float = 0) -> AsyncIterator[None]:
    """Run `function` in a task until it returns or `grace_seconds` have passed since the end of the block.

    Cancelling the block does not cancel the task, so shielded cleanup in the block can still rely on it.
    """
    scope = anyio.CancelScope(shield=True)

    async def run_in_scope() -> None:
        with scope:
            await function()

    async with open_task_group() as task_group:
        task_group.start_soon(run_in_scope)
        try:
            yield
        finally:
            scope.deadline = anyio.current_time() + grace_seconds
