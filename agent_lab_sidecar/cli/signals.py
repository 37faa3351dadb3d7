"""Lets a command shut down gracefully."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import anyio.lowlevel


@contextmanager
def catch_stop_signals() -> Iterator[anyio.Event]:
    """Yield an event that the first SIGINT, SIGTERM or SIGHUP sets.

    If that signal is repeated, the previous handler receives it: that of an enclosing block, or the default one.
    """
    # anyio's signal receiver needs a task, cannot be nested and does not work on Windows.
    event_loop: Any = anyio.lowlevel.current_token().native_token
    stop_requested = anyio.Event()
    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        previous_handlers[signal.SIGHUP] = signal.getsignal(signal.SIGHUP)

    def handle_signal(number: int, _: object) -> None:
        signal.signal(number, previous_handlers[signal.Signals(number)])
        event_loop.call_soon_threadsafe(stop_requested.set)

    for number in previous_handlers:
        signal.signal(number, handle_signal)
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
