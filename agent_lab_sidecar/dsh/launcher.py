"""Launches DSH with the plugin loaded, without modifying the profile."""

import secrets
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import anyio
from anyio.abc import ByteStream, Listener, Process, SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteStream

from ..common.codec import encode_json
from ..common.concurrency import cancel_on_event, open_task_group, run_shielded_task
from ..common.errors import UnavailableError
from ..common.filesystem import make_private_directory
from ..common.messages import Message
from .bundle import BUNDLE_ROOT
from .executable import Executable
from .launch_environment import read_provider_keys
from .profile import Profile
from .rpc import RpcConnection
lazy from .rows import format_rows, read_rows

START_TIMEOUT_SECONDS = 90
STOP_TIMEOUT_SECONDS = 8
_OUTPUT_TAIL_BYTES = 1500
_MAX_PASSWORD_BYTES = 1024
_PROVIDER_ROW_PREFIXES = ("llm-", "credentials")


def build_web_argv(dsh: Executable, profile: Profile, patches: Sequence[Path] = ()) -> list[str]:
    """Return the command that runs `dsh` with the host profile of `profile`, the plugin and `patches`."""
    profile = profile.get_host_profile()
    bundled_patches = [BUNDLE_ROOT / "host" / "wheel-web.yml"] if dsh.embedded else []
    if not profile.has_plugin():
        bundled_patches.append(BUNDLE_ROOT / "profile-patch.yaml")
    patch_options = (argument for patch in [*bundled_patches, *patches] for argument in ("--patch", str(patch)))
    return [*dsh.argv, "--profile", profile.name, *patch_options]


@contextmanager
def create_isolated_storage(home: Path) -> Iterator[Path]:
    """Yield a patch that gives a second host in `home` its own storage, so that it runs none of the scheduled tasks."""
    make_private_directory(home)
    # In the system's temporary directory, an agent could rewrite the patch.
    with tempfile.TemporaryDirectory(prefix=".agent-lab-host-", dir=home) as directory:
        patch = Path(directory, "storage.yml")
        patch.write_bytes(encode_json([{"id": "storage-json", "config": {"root": directory}}]))
        yield patch


def format_provider_patch(profile: Profile) -> str:
    """Return the text of a patch that gives the host profile of `profile` its providers, or an empty string."""
    if profile.has_web_app() or not profile.patch_path.exists():
        return ""
    return format_rows(
        row for row in read_rows(profile.patch_path) if (row.id or "").startswith(_PROVIDER_ROW_PREFIXES)
    )


@asynccontextmanager
async def launch_host(
    dsh: Executable, profile: Profile, directory: Path, patches: Sequence[Path], environment: Mapping[str, str]
) -> AsyncIterator[RpcConnection]:
    """Run `dsh` with `profile`, `patches` and the additional variables `environment` until the block ends.

    Its shim connects to this process instead of starting a sidecar, and exits DSH when the connection closes.
    DSH starts in `directory`, because it passes the `.env` file of its working directory on to every shell.
    """
    home = profile.home
    config_files = [profile.get_host_profile().patch_path, home / "cordis.patch.yml", *patches]
    inherited_variables = dsh.build_environment(home) | read_provider_keys(config_files) | {"PWD": str(directory)}
    inherited_variables.pop("OLDPWD", None)
    password = secrets.token_hex(32)
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        attach_address = f"{listener.extra(SocketAttribute.local_port)}:{password}"
        # In a new session, DSH does not receive Ctrl-C, so this process can close the trials first.
        process = await anyio.open_process(
            [*build_web_argv(dsh, profile, patches), "--no-open", "--port", "0"],
            cwd=directory,
            env=inherited_variables | dict(environment) | {"AGENT_LAB_ATTACH": attach_address},
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,
        )
        output, stream = _OutputTail(process), None
        async with process, run_shielded_task(output.drain):
            try:
                with anyio.move_on_after(START_TIMEOUT_SECONDS):
                    async with cancel_on_event(output.ended):
                        stream = await _accept_shim(listener, password)
                await listener.aclose()
                if not stream:
                    raise UnavailableError(Message("dsh.launch-failed", output=output.get_text()))
                yield RpcConnection(stream, stream)
            finally:
                with anyio.CancelScope(shield=True):
                    await _stop_process(process, stream)


class _OutputTail:
    """Reads a process's output, so that its pipe never fills up, and retains the end for error messages."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._tail: deque[int] = deque(maxlen=_OUTPUT_TAIL_BYTES)
        self.ended = anyio.Event()

    async def drain(self) -> None:
        assert self._process.stdout
        async for chunk in self._process.stdout:
            self._tail.extend(chunk[-_OUTPUT_TAIL_BYTES:])
        self.ended.set()

    def get_text(self) -> str:
        return bytes(self._tail).decode(errors="replace").strip()


async def _accept_shim(listener: Listener[SocketStream], password: str) -> ByteStream | None:
    """Return the first connection whose first line is `password`, and close all others."""
    shim_stream: ByteStream | None = None

    async def authenticate_client(socket_stream: SocketStream) -> None:
        nonlocal shim_stream
        stream = BufferedByteStream(socket_stream)
        try:
            with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError):
                line = await stream.receive_until(b"\n", _MAX_PASSWORD_BYTES)
                if secrets.compare_digest(line.strip(), password.encode()) and not shim_stream:
                    shim_stream = stream
                    task_group.cancel_scope.cancel()
        finally:
            if shim_stream is not stream:
                await anyio.aclose_forcefully(stream)

    async with open_task_group() as task_group:
        await listener.serve(authenticate_client, task_group)
    return shim_stream


async def _stop_process(process: Process, stream: ByteStream | None) -> None:
    """Make DSH exit by closing `stream`, or by SIGTERM if it never connected. Kill it after the timeout."""
    with suppress(ProcessLookupError):
        if stream:
            await stream.aclose()
        else:
            process.terminate()
        with anyio.move_on_after(STOP_TIMEOUT_SECONDS):
            await process.wait()
        process.kill()
    await process.wait()
