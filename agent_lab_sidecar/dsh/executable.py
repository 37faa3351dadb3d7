"""Finds DSH: the `dsh` that the user installed, or the one embedded in the [dsh] extra."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

lazy from deepseek_harness_runtime import resolve_bundled_launch_args

from ..common.errors import UnavailableError
from ..common.messages import Message


class Executable(NamedTuple):
    """The command that runs DSH. `embedded` is true for that of the [dsh] extra."""

    argv: tuple[str, ...]
    embedded: bool

    def build_environment(self, home: Path) -> dict[str, str]:
        """Return the environment variables that make DSH use `home` and this Python interpreter."""
        return {**os.environ, "DSH_HOME": str(home), "AGENT_LAB_PYTHON": sys.executable}

    def read_version(self, home: Path) -> str:
        """Return the output of `dsh --version`, run with `home`."""
        argv = [*self.argv, "--version"]
        return subprocess.run(argv, env=self.build_environment(home), capture_output=True, text=True).stdout.strip()


def find_embedded_dsh() -> Executable | None:
    """Return the DSH of the [dsh] extra, or None if the extra is not installed."""
    if not find_spec("deepseek_harness_runtime"):
        return None
    return Executable(resolve_bundled_launch_args(), embedded=True)


def find_installed_dsh() -> Executable | None:
    """Return the `dsh` on PATH, unless it is the script that the [dsh] extra installs next to `agent-lab`."""
    path = shutil.which("dsh")
    if not path or (
        find_embedded_dsh() and Path(path).resolve().parent == Path(sysconfig.get_path("scripts")).resolve()
    ):
        return None
    return Executable((os.path.abspath(path),), embedded=False)


def find_dsh(*, prefer_embedded: bool = False) -> Executable:
    """Return the installed DSH, else the embedded one. `prefer_embedded` reverses the order."""
    executable = (find_embedded_dsh() if prefer_embedded else None) or find_installed_dsh() or find_embedded_dsh()
    if not executable:
        raise UnavailableError(Message("dsh.not-found"))
    return executable
