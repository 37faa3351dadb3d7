"""Runs a shell command inside the host's sandbox, without the user's secrets."""

import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, STDOUT
from typing import NamedTuple

import anyio

from ..common.errors import UnavailableError
from ..common.messages import Message, join_messages
from ..masking.variables import get_environment_secrets
from ..records.faults import NO_SANDBOX
from ..records.replay import IsolationLevel
from .bundle import read_contract
from .host import Host
from .rpc import HostError

MAX_OUTPUT_BYTES = 64_000
_PROBE_TIMEOUT_SECONDS = 30
_SHELL = ["pwsh", "-NoProfile", "-Command"] if sys.platform == "win32" else ["bash", "-c"]


class ProcessResult(NamedTuple):
    """The result of a command. `output` is the end of its stdout and stderr."""

    exit_code: int | None
    """None if the command timed out."""
    output: str
    duration_ms: int


async def confine_command(host: Host, argv: list[str], workspace: Path, options: Sequence[str] = ()) -> list[str]:
    """Return `argv` in the sandbox of `host` for `workspace`, with the additional bubblewrap `options`."""
    try:
        confined = await host.confine_command(argv, workspace)
    except HostError:
        raise UnavailableError(NO_SANDBOX.cause, NO_SANDBOX.remedy) from None
    separator_index = len(confined) - len(argv) - 1
    return [*confined[:separator_index], *options, *confined[separator_index:]]


async def run_in_sandbox(
    host: Host,
    command: str,
    workspace: Path,
    directory: Path,
    environment: Mapping[str, str],
    options: Sequence[str],
    timeout_seconds: float,
) -> ProcessResult:
    """Run `command` in `directory` with `environment`, and kill it after `timeout_seconds`.

    See `confine_command` for `host`, `workspace` and `options`.
    """
    argv = await confine_command(host, [*_SHELL, command], workspace, options)
    start_time, output_tail, exit_code = time.monotonic(), b"", None
    process = await anyio.open_process(
        argv, cwd=directory, env=environment, stdin=DEVNULL, stderr=STDOUT, start_new_session=True
    )
    try:
        with anyio.move_on_after(timeout_seconds):
            assert process.stdout
            async for chunk in process.stdout:
                output_tail = (output_tail + chunk)[-MAX_OUTPUT_BYTES:]
            exit_code = await process.wait()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, 9)
        with anyio.CancelScope(shield=True):
            await process.aclose()
    return ProcessResult(exit_code, output_tail.decode(errors="replace"), round((time.monotonic() - start_time) * 1000))


async def get_shell_environment(host: Host) -> dict[str, str]:
    """Return the variables that an agent's shell inherits in `host`."""
    secret_pattern = read_contract()["launch"]["secretVariablePattern"]
    excluded_name = re.compile(f"{secret_pattern}|^DSH_|^AGENT_LAB_", re.IGNORECASE)
    return {
        name: value
        for name, value in (await host.get_environment()).items()
        if not excluded_name.search(name) and not get_environment_secrets({name: value})
    }


async def require_sandbox(host: Host) -> None:
    """Raise UnavailableError unless `host` can run a command in its sandbox."""
    result = await _run_probe(host, "exit 0")
    if result.exit_code != 0:
        output = Message.from_text(result.output[-300:].strip())
        raise UnavailableError(join_messages(NO_SANDBOX.cause, output), NO_SANDBOX.remedy)


async def find_mounting_runner(host: Host) -> list[str]:
    """Return the sandbox command of `host` if it applies bubblewrap's mount options, and otherwise none."""
    if host.mounting_runner is None:
        try:
            runner = await confine_command(host, [], Path(sys.prefix))
        except UnavailableError:
            return []
        # A custom runner gets bubblewrap's options too, and may ignore them.
        probe = "--ro-bind" in runner and await _run_probe(host, "test -e /dev/mounted", "--tmpfs", "/dev/mounted")
        host.mounting_runner = runner[:-1] if probe and probe.exit_code == 0 else []
    return host.mounting_runner


async def detect_isolation_level(host: Host) -> IsolationLevel:
    """Return the isolation that trials get in `host`."""
    return "full" if await find_mounting_runner(host) else "file-tools"


async def _run_probe(host: Host, command: str, *options: str) -> ProcessResult:
    directory = Path(sys.prefix)  # A probe writes nothing, so any directory works.
    environment = await get_shell_environment(host)
    return await run_in_sandbox(host, command, directory, directory, environment, options, _PROBE_TIMEOUT_SECONDS)
