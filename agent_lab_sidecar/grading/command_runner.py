"""The collector for `command` checks."""

import os

from anyio import CancelScope, to_thread
from msgspec.structs import replace

from ..checks.base import EvidenceEntry
from ..checks.files import CommandRequest
from ..common.errors import UnavailableError
from ..common.messages import Message
from ..isolation.sandbox import open_copy_sandbox
from ..isolation.scope import resolve_scope
from ..records.files import WorkingCopy
from ..records.replay import IsolationScope
from ..records.run import Run
from ..workspace.copies import create_copy, remove_copy, restore_paths
from .collector import CollectionContext


async def collect_command_result(context: CollectionContext, request: CommandRequest) -> EvidenceEntry:
    """Run the command of `request` in the host's sandbox, in a temporary copy of the end state of `context.run`."""
    await context.require_sandbox()  # A sandbox that fails to start must not be cached as the command's failure.
    store, run, command = context.store, context.run, request.command
    assert run.files.end, "a command request is pending only if the run has an end snapshot"
    directory = store.replays_directory / f"check-{os.urandom(5).hex()}" / "workspace"
    try:
        copy = await to_thread.run_sync(create_copy, store, run.files.end, directory)
        if run.files.start and request.protected_paths:
            await to_thread.run_sync(
                restore_paths, store, run.files.start, directory, request.protected_paths, run.files.user_edits
            )
        masker = await to_thread.run_sync(context.masker.with_workspaces, str(directory))
        async with open_copy_sandbox(store, context.host, copy, _resolve_run_scope(run, copy)) as sandbox:
            exit_code, output, duration_ms = await sandbox.run_command(command, request.timeout_seconds)
    finally:
        with CancelScope(shield=True):
            await to_thread.run_sync(remove_copy, directory)
    # Caches and logs change constantly, so a modified ignored file counts only if the command or its output names it.
    missing_paths = [*copy.missing, *(path for path in copy.omitted_paths if path in command or path in output)]
    if exit_code != 0 and missing_paths:
        raise UnavailableError(Message("grading.ignored-files-missing", command=command, path=missing_paths[0]))
    # Only this masker knows the secrets in the copy's key files.
    return EvidenceEntry(exit_code, exit_code is None, await to_thread.run_sync(masker.mask, output), duration_ms)


def _resolve_run_scope(run: Run, copy: WorkingCopy) -> IsolationScope:
    scope = IsolationScope()
    if replay := run.replay:
        scope = replace(replay.scope, originals=(*replay.scope.originals, replay.copy.origin or ""))
    return resolve_scope(scope, copy, [run.session.cwd or ""])
