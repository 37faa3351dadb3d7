"""The `web`, `install` and `uninstall` commands."""

import os
import subprocess
import sys
from pathlib import Path

import click

from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..dsh.executable import find_dsh, find_embedded_dsh, find_installed_dsh
from ..dsh.launcher import build_web_argv
from ..dsh.profile import DEFAULT_PROFILE, Profile, select_profile
from ..store.store import get_dsh_home
from .options import get_profile_option, profile_option
from .output import print_text


@click.command("web", context_settings={"ignore_unknown_options": True})
@click.option(
    "--patch", "patches", multiple=True, type=click.Path(exists=True, path_type=Path), help="A DSH patch file."
)
@profile_option
@click.argument("dsh_args", metavar="[DSH ARGS]", nargs=-1, type=click.UNPROCESSED)
def web_command(patches: tuple[Path, ...], dsh_args: tuple[str, ...]) -> None:
    """Start the embedded DSH with Agent Lab loaded. Other arguments, such as --port, are passed to DSH."""
    dsh, home = find_dsh(prefer_embedded=True), get_dsh_home()
    profile = select_profile(home, get_profile_option())
    if get_profile_option() and not profile.has_web_app():
        raise InvalidInputError(Message("cli.profile-without-web-app", profile=profile.name))
    argv = [*build_web_argv(dsh, profile, patches), *dsh_args]
    if sys.platform == "win32":
        sys.exit(subprocess.call(argv, env=dsh.build_environment(home)))
    os.execve(argv[0], argv, dsh.build_environment(home))


@click.command("install")
@click.option(
    "--profile", "profile_name", default=DEFAULT_PROFILE, show_default=True, metavar="NAME", help="The DSH profile."
)
def install_command(profile_name: str) -> None:
    """Install Agent Lab in a DSH profile. Requires neither Node nor pnpm, and is safe to repeat."""
    profile = Profile(get_dsh_home(), profile_name)
    profile.install(find_installed_dsh() or find_embedded_dsh())
    print_text(Message("cli.installed", directory=profile.directory))


@click.command("uninstall")
@profile_option
def uninstall_command() -> None:
    """Uninstall Agent Lab from a DSH profile. Stored runs are not removed."""
    profile = select_profile(get_dsh_home(), get_profile_option())
    was_installed = profile.uninstall()
    print_text(
        Message("cli.uninstalled", directory=profile.directory)
        if was_installed
        else Message("cli.not-installed", directory=profile.directory, profile=profile.name)
    )
