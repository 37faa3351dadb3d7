"""The sidecar process that the shim starts. It exits when its standard input closes."""

import gc
import logging
import os
import signal

import anyio

from ..dsh.rpc import open_stdio_connection
from ..executors.host_connection import attach_host
from ..service.lab import open_server_lab
from ..store.store import Store
from .app import open_listener, run_server


async def run_sidecar() -> None:
    """Serve the host that is connected to standard input and output, and then exit the process."""
    store, rpc, listener = Store(), open_stdio_connection(), open_listener()
    port = listener.getsockname()[1]
    async with attach_host(store, rpc, port) as connection, open_server_lab(store, connection) as lab:
        async with run_server(lab, listener, connection.shim_token):
            await rpc.closed.wait()
        os._exit(0)  # A snapshot in some thread must not keep the process alive. Every write is atomic.


if __name__ == "__main__":
    logging.basicConfig(format="agent-lab: %(message)s")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # DSH handles Ctrl-C in its terminal.
    gc.set_threshold(50_000)  # Scanning runs for reference cycles would be a tenth of a comparison's time.
    anyio.run(run_sidecar)
