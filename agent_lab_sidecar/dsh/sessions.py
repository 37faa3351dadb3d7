"""Converts the host's sessions to runs, with the same parser as log files."""

from anyio import to_thread

from ..capture.dsh_session import assemble_session, list_child_ids
from ..capture.run_builder import CapturedRun
from ..common.errors import NotFoundError
from ..common.messages import Message
from .host import Host
from .rpc import HostError


async def read_session(host: Host, session_id: str, log: str | None = None) -> CapturedRun:
    """Return the session `session_id` of `host` with its subagents. `log` is its log, if the caller has read it.

    The run is unmasked and has no id, so pass it to `finalize_run` before storing it.
    """
    try:
        logs = {session_id: (log or await host.read_log(session_id)).encode().splitlines()}
    except HostError as error:
        raise NotFoundError(Message("dsh.session-unreadable", session_id=session_id, reason=error.message)) from None
    pending_ids = await to_thread.run_sync(list_child_ids, logs[session_id])
    while pending_ids:
        child_id = pending_ids.pop()
        if child_id not in logs:
            try:
                logs[child_id] = (await host.read_log(child_id)).encode().splitlines()
            except HostError:
                continue  # The run records that this log is missing.
            pending_ids += await to_thread.run_sync(list_child_ids, logs[child_id])
    return await to_thread.run_sync(assemble_session, logs[session_id], f"Session {session_id}", logs.get)
