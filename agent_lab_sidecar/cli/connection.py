"""Reaches a Lab that has a host: the sidecar of a running DSH if there is one, or else a Lab in this process."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress

import anyio
import click

from ..checks.registry import Check
from ..common.concurrency import cancel_on_event
from ..common.errors import LabError, NotFoundError
from ..common.messages import Message
from ..dsh.profile import DEFAULT_PROFILE, Profile, select_profile
from ..jobs.store import JobStore
from ..server.tokens import SidecarAddress, find_running_sidecar
from ..service.lab import Lab, LabClient, open_command_lab
from ..store.store import Store, get_dsh_home
from .options import get_profile_option
from .output import print_error, print_text
from .signals import catch_stop_signals
lazy from ..server.client import open_sidecar_client


def open_lab_client(
    store: Store, *, in_process: bool = False, scheduler_address: str | None = None, job_id: str | None = None
) -> AbstractAsyncContextManager[LabClient]:
    """Return the context of a Lab for `store`, with the profile that `select_command_profile` gives for `job_id`.

    A running DSH is used if it has that profile, except with `in_process` or `scheduler_address`.
    """
    address = None if in_process or scheduler_address else _find_running_host(store)
    if address and select_command_profile(store, job_id).name == _get_profile_name(address):
        return open_sidecar_client(store, address)
    return open_in_process_lab(store, scheduler_address, job_id)


def open_in_process_lab(
    store: Store, scheduler_address: str | None, job_id: str | None
) -> AbstractAsyncContextManager[Lab]:
    """Return the context of a Lab for `store` that launches hosts, or uses the cluster at `scheduler_address`.

    `job_id` is the job that it will resume, if any.
    """
    # A worker has its own DSH home, so it selects its profile itself unless one is requested.
    name = _get_requested_profile(store, job_id) if scheduler_address else select_command_profile(store, job_id).name
    return open_command_lab(store, scheduler_address, lambda message: print_text(message, err=True), name)


def select_command_profile(store: Store, job_id: str | None = None) -> Profile:
    """Return the profile of --profile, else that of the resumed `job_id` in `store`, else that of the plugin."""
    address = _find_running_host(store)
    running_name = _get_profile_name(address) if address else None
    return select_profile(get_dsh_home(), _get_requested_profile(store, job_id), running_name)


def _get_requested_profile(store: Store, job_id: str | None) -> str | None:
    if (name := get_profile_option()) is not None or not job_id:
        return name
    with closing(JobStore(store)) as job_store, suppress(NotFoundError):  # The resume reports an unknown job.
        return job_store.read_job(job_id).profile
    return None


def _find_running_host(store: Store) -> SidecarAddress | None:
    """Return the address of the running DSH's sidecar, if that DSH can run trials."""
    address = find_running_sidecar(store)
    is_usable = address and address.attached and Profile(get_dsh_home(), _get_profile_name(address)).has_web_app()
    return address if is_usable else None


def _get_profile_name(address: SidecarAddress) -> str:
    return address.profile or DEFAULT_PROFILE


@asynccontextmanager
async def abort_on_event(stop_requested: anyio.Event) -> AsyncIterator[None]:
    """Cancel the block and abort the command when `stop_requested` is set."""
    async with cancel_on_event(stop_requested):
        yield
    if stop_requested.is_set():
        raise click.Abort


@asynccontextmanager
async def connect_to_lab(
    store: Store, *, in_process: bool = False, scheduler_address: str | None = None
) -> AsyncIterator[LabClient]:
    """Yield what `open_lab_client` gives for `store`, `in_process` and `scheduler_address`. Ctrl-C aborts."""
    with catch_stop_signals() as stop_requested:
        context = open_lab_client(store, in_process=in_process, scheduler_address=scheduler_address)
        async with context as lab, abort_on_event(stop_requested):
            yield lab


def collect_run_evidence(store: Store, run_id: str, checks: Sequence[Check]) -> None:
    """Collect the evidence that `checks` need for `run_id` in `store`. A failure is printed, and leaves it missing."""
    default_store = Store()

    async def collect() -> None:
        # A running sidecar knows nothing of --runs-dir or --checks-dir.
        has_custom_directories = (store.runs_directory, store.checks_directory) != (
            default_store.runs_directory,
            default_store.checks_directory,
        )
        async with connect_to_lab(store, in_process=has_custom_directories) as lab:
            await lab.collect_evidence(run_id, checks)

    print_text(Message("service.collecting-evidence"), err=True)
    try:
        anyio.run(collect)
    except LabError as error:
        print_error(error.to_message())
