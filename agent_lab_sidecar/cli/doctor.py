"""The `doctor` command."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import anyio
import click

from ..common.codec import Record
from ..common.errors import LabError
from ..common.filesystem import make_private_directory
from ..common.messages import NO_MESSAGE, Message, join_messages
from ..dsh.executable import find_dsh
from ..dsh.profile import REPLACED_PLUGINS
from ..records.faults import NO_API_KEY, Fault
from ..store.index import RunIndex
from ..store.store import Store, get_dsh_home
from .connection import connect_to_lab, select_command_profile
from .options import profile_option
from .output import json_option, print_json, print_text

_SUPPORTED_DSH_VERSION = r"0\.2\.(1(-rc\.([2-9]|\d\d+))?|[2-9].*|\d\d.*)"


class Diagnosis(Record, frozen=True):
    """The result of one diagnostic check."""

    name: str
    ok: bool
    detail: Message
    remedy: Message = NO_MESSAGE


@click.command("doctor")
@profile_option
@json_option
@click.pass_context
def doctor_command(ctx: click.Context, as_json: bool) -> None:
    """Check the host, profile, store, sandbox, isolation, API key and model tools. Exits 2 if any check fails."""
    diagnoses = [
        _run_check("host", _check_host),
        _run_check("profile", _check_profile),
        _run_check("store", _check_store),
    ]
    try:
        diagnoses += anyio.run(_check_running_host)
    except LabError as error:
        detail = join_messages(Message("cli.host-checks-skipped"), error.message)
        diagnoses.append(Diagnosis("plugin", False, detail, error.remedy))
    ok = all(diagnosis.ok for diagnosis in diagnoses)
    if as_json:
        print_json({"ok": ok, "checks": diagnoses})
    else:
        print_text("\n".join(map(_format_diagnosis, diagnoses)))
    ctx.exit(0 if ok else 2)


def _format_diagnosis(diagnosis: Diagnosis) -> str:
    line = f"{'ok  ' if diagnosis.ok else 'FAIL'}  {diagnosis.name:9} {diagnosis.detail}"
    return f"{line}\n{'':16}{diagnosis.remedy}" if diagnosis.remedy else line


def _run_check(name: str, check: Callable[[], Message]) -> Diagnosis:
    """Run `check`, which returns the detail of a success or raises a LabError."""
    try:
        return Diagnosis(name, True, check())
    except LabError as error:
        return Diagnosis(name, False, error.message, error.remedy)


def _check_host() -> Message:
    dsh = find_dsh()
    version = dsh.read_version(get_dsh_home())
    if not re.fullmatch(_SUPPORTED_DSH_VERSION, version):
        raise LabError(
            Message("cli.unsupported-dsh" if version else "cli.unknown-dsh-version", path=dsh.argv[0], version=version),
            Message("cli.use-supported-dsh"),
        )
    return Message("cli.embedded-dsh" if dsh.embedded else "cli.installed-dsh", version=version, path=dsh.argv[0])


def _check_profile() -> Message:
    profile = select_command_profile(Store())
    if conflicting_plugins := [name for name in REPLACED_PLUGINS if name in profile.list_bundles()]:
        raise LabError(Message("cli.conflicting-plugin", plugin=conflicting_plugins[0], profile=profile.name))
    python_path = profile.read_python_path()
    if python_path and not (Path(python_path).exists() and profile.has_plugin()):
        raise LabError(Message("cli.installation-moved", directory=profile.directory, profile=profile.name))
    note = None if profile.has_web_app() else Message("cli.web-profile-substituted", profile=profile.name)
    if profile.has_plugin():
        return join_messages(Message("cli.profile-ok", directory=profile.directory, launcher=python_path or "uv"), note)
    if not find_dsh().embedded:
        raise LabError(Message("cli.not-installed", directory=profile.directory, profile=profile.name))
    return join_messages(Message("cli.installation-not-required"), note)


def _check_store() -> Message:
    store = Store()
    try:
        make_private_directory(store.root)
        tempfile.TemporaryFile(dir=store.root).close()
    except OSError as error:
        raise LabError(Message("cli.store-not-writable", directory=store.root, reason=error.strerror)) from None
    if store.root.resolve().is_relative_to(Path(tempfile.gettempdir()).resolve()):
        raise LabError(Message("cli.store-in-temp-directory", directory=store.root))
    store.read_settings()
    listing = RunIndex(store).get_listing()
    if listing.problems:
        first_problem = listing.problems[0]
        summary = Message("cli.unreadable-run-files", file_count=len(listing.problems))
        raise LabError(join_messages(summary, first_problem.message), first_problem.remedy)
    return Message("cli.store-ok", directory=store.root, run_count=len(listing.runs))


async def _check_running_host() -> list[Diagnosis]:
    async with connect_to_lab(Store()) as client:
        health, catalog = await client.check_health(), await client.get_catalog()
    providers = [group.id for group in catalog.groups]
    key_fault = None if providers else Fault(Message("cli.no-api-key"), NO_API_KEY.remedy)
    isolation = Message("cli.isolation-full" if health.isolation == "full" else "cli.isolation-file-tools")
    return [
        Diagnosis(name, False, fault.cause, fault.remedy) if fault else Diagnosis(name, True, detail)
        for name, fault, detail in (
            ("sandbox", health.sandbox, Message("cli.sandbox-ok")),
            ("isolation", None, isolation),
            ("key", key_fault, Message("cli.api-key-ok", providers=providers)),
            ("tools", health.experiment_tools, Message("cli.tools-ok")),
        )
    ]
