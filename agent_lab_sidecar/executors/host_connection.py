"""Makes this process the sidecar of one DSH host."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio

from ..common.codec import Record
from ..common.concurrency import cancel_on_event, open_background_group
from ..common.errors import UnavailableError
from ..common.messages import Message
from ..dsh.bundle import list_tool_names, read_contract
from ..dsh.executable import Executable, find_dsh
from ..dsh.host import Host
from ..dsh.launcher import create_isolated_storage, format_provider_patch, launch_host
from ..dsh.profile import DEFAULT_PROFILE, select_profile
from ..dsh.rpc import HostDisconnectedError, RpcConnection
from ..dsh.turn_snapshots import TurnSnapshots
from ..experiments.dispatcher import ExperimentDispatcher
from ..masking.variables import get_environment_secrets
from ..store.store import Store, get_dsh_home
from ..trials.runner import TrialRunner


class _Handshake(Record, frozen=True):
    protocol: int
    token: str
    config: dict[str, Any]
    secrets: dict[str, str]
    profile: str = DEFAULT_PROFILE


class HostConnection:
    """A connected host, with the objects that handle its shim's requests."""

    def __init__(self, store: Store, rpc: RpcConnection, handshake: _Handshake) -> None:
        self.host = Host(rpc)
        self.shim_token, self.profile_name = handshake.token, handshake.profile
        store.masker = store.masker.with_secrets(get_environment_secrets(handshake.secrets))
        self.turns = TurnSnapshots(store, rpc)
        self.runner = TrialRunner(store, self.host, list_tool_names(handshake.config))
        self.experiments = ExperimentDispatcher(self.runner, handshake.config)


@asynccontextmanager
async def attach_host(store: Store, rpc: RpcConnection, port: int = 0) -> AsyncIterator[HostConnection]:
    """Wait for the shim's handshake on `rpc`, and serve its requests from `store` until the block ends.

    The shim proxies the page's HTTP requests to `port`. Requests to the host still work after the block is cancelled.
    """
    pending_connection = anyio.Future[HostConnection]()

    def handle_handshake(handshake: _Handshake) -> dict[str, int]:
        if handshake.protocol != (expected := read_contract()["protocol"]):
            error = UnavailableError(Message("dsh.protocol-mismatch", actual=handshake.protocol, expected=expected))
            pending_connection.exception = error
            raise error
        # The other handlers must be registered before the next message is dispatched.
        pending_connection.return_value = HostConnection(store, rpc, handshake)
        return {"port": port}

    rpc.register_handler("hello", handle_handshake)
    async with rpc.serve(), open_background_group() as task_group:
        async with cancel_on_event(rpc.closed):
            await pending_connection.wait()
        if pending_connection.status is anyio.Future.Status.PENDING:
            raise HostDisconnectedError
        if pending_connection.exception:
            raise pending_connection.exception
        connection = pending_connection.return_value
        task_group.start_soon(connection.experiments.validate_config)
        yield connection


@asynccontextmanager
async def launch_headless_host(
    store: Store,
    patches: Sequence[Path] = (),
    *,
    port: int = 0,
    dsh: Executable | None = None,
    home: Path | None = None,
    profile_name: str | None = None,
    overlay: str = "",
    environment: Mapping[str, str] = frozendict(),
) -> AsyncIterator[HostConnection]:
    """Launch a host with `patches` and the additional variables `environment`, and attach it until the block ends.

    `dsh` and `home` default to the user's, and `profile_name` to the profile that the plugin is installed in. `overlay`
    is the text of a patch that follows `patches`. See `attach_host` for `store` and `port`.
    """
    profile = select_profile(home or get_dsh_home(), profile_name)
    with create_isolated_storage(profile.home) as storage_patch:
        provider_patches = _write_patch(storage_patch.with_name("providers.yml"), format_provider_patch(profile))
        overlay_patches = _write_patch(storage_patch.with_name("overlay.yml"), overlay)
        patches = [storage_patch, *provider_patches, *patches, *overlay_patches]
        environment = {**environment, "AGENT_LAB_SCRATCH": str(storage_patch.parent)}
        (directory := storage_patch.parent / "cwd").mkdir()
        async with (
            launch_host(dsh or find_dsh(), profile, directory, patches, environment) as rpc,
            attach_host(store, rpc, port) as connection,
        ):
            yield connection


def _write_patch(path: Path, text: str) -> list[Path]:
    """Write `text` to `path` and return the path, unless `text` is empty."""
    if not text:
        return []
    path.write_text(text, "utf-8")
    return [path]
