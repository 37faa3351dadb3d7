"""Installs what a command needs and runs it, given only Python 3.15 or later. All but the demo need Node 26.

python3 scripts/run.py demo [ARGS]   the demo; needs no root or key
python3 scripts/run.py unit [ARGS]   the tests that need neither DSH nor a browser, with ARGS for pytest
python3 scripts/run.py test [ARGS]   all tests, with ARGS for pytest
python3 scripts/run.py lint          linters, type checkers, and whether generated files are up to date
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import urllib.request
from ctypes.util import find_library
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".tools"
UV, PNPM = "uv==0.14.1", "pnpm@12.31.0"
# Debian's Python comes without pip. pip runs from its own wheel, and installs uv.
PIP_WHEEL = (
    "https://files.pythonhosted.org/packages/81/58/267b69da183283de67d6f1567dca30b7725f556a5a96451a096e426097e4"
    "/pip-26.3.1-py3-none-any.whl"
)
PIP_SHA256 = "5a08f47025d7d2502ca1434017098ba9ad26ab253cbfde8065aa4accc0d22afb"
NODE_MAJOR_VERSION = 26
TEST_PACKAGES = {"chromium": "chromium", "curl": "curl", "git": "git"}
LINUX_TEST_PACKAGES = {"bwrap": "bubblewrap", "libatomic": "libatomic1"}  # For DSH's sandbox and Playwright's driver.


def run_command(*argv: str | Path, cwd: Path = ROOT) -> None:
    """Run `argv` in `cwd`, and exit with its exit code if it fails."""
    arguments = [str(argument) for argument in argv]
    print(f"+ {shlex.join(arguments)}", file=sys.stderr, flush=True)
    if exit_code := subprocess.call([shutil.which(arguments[0]) or arguments[0], *arguments[1:]], cwd=cwd):
        sys.exit(exit_code)


def exec_command(*argv: str) -> NoReturn:
    """Replace this process with `argv`, so that signals reach it directly."""
    program = shutil.which(argv[0]) or argv[0]
    if sys.platform == "win32":
        sys.exit(subprocess.call([program, *argv[1:]]))
    os.execv(program, argv)


def install_python_packages(*uv_options: str) -> None:
    """Install uv, and with it and `uv_options` the locked packages."""
    if not (TOOLS / f"{UV.replace('==', '-')}.dist-info").exists():
        with urllib.request.urlopen(PIP_WHEEL) as response:
            wheel = response.read()
        if hashlib.sha256(wheel).hexdigest() != PIP_SHA256:
            sys.exit(f"{PIP_WHEEL} does not have the expected SHA-256 digest.")
        TOOLS.mkdir(exist_ok=True)
        (TOOLS / "pip.whl").write_bytes(wheel)
        run_command(
            sys.executable,
            TOOLS / "pip.whl" / "pip",
            "install",
            "--quiet",
            "--root-user-action=ignore",
            "--upgrade",
            "--target",
            TOOLS,
            UV,
        )
    run_command("uv", "sync", "--frozen", "--inexact", "--python", sys.executable, *uv_options)


def is_installed(name: str) -> bool:
    """Return whether the program or library `name` exists."""
    return bool(find_library(name.removeprefix("lib")) if name.startswith("lib") else shutil.which(name))


def install_system_packages(packages_by_name: dict[str, str]) -> None:
    """Install the Debian packages in `packages_by_name` whose key, a program or a library, is missing."""
    missing = [package for name, package in packages_by_name.items() if not is_installed(name)]
    if not missing:
        return
    if not shutil.which("apt-get"):
        sys.exit(f"Install these, then run this again: {' '.join(missing)}")
    commands = ["apt-get", "update"], ["apt-get", "install", "-y", "--no-install-recommends", *missing]
    sudo_prefix = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if sudo_prefix and (not shutil.which("sudo") or subprocess.call([*sudo_prefix, "true"], stderr=subprocess.DEVNULL)):
        sys.exit(f"Run this first: {' && '.join(shlex.join(['sudo', *command]) for command in commands)}")
    for command in commands:
        run_command(*sudo_prefix, "env", "DEBIAN_FRONTEND=noninteractive", *command)


def require_node() -> None:
    """Exit unless a supported Node.js is on PATH."""
    node = shutil.which("node")
    version = subprocess.check_output([node, "--version"], text=True).strip() if node else "none"
    if not node or int(version.removeprefix("v").partition(".")[0]) < NODE_MAJOR_VERSION:
        sys.exit(f"Expected Node.js {NODE_MAJOR_VERSION} or later on PATH, found {version}. See https://nodejs.org.")


def run_demo(args: list[str]) -> None:
    """Run `agent-lab demo` with `args`."""
    install_python_packages("--no-dev", "--extra", "dsh")
    exec_command("agent-lab", "demo", *args)


def run_unit_tests(args: list[str]) -> None:
    """Run the tests that need neither DSH nor a browser, with `args` for pytest."""
    require_node()
    install_system_packages({"git": "git"})
    install_python_packages("--all-extras")
    run_test_runners("-m", "not dsh and not browser", *args)


def run_all_tests(args: list[str]) -> None:
    """Run all tests, with `args` for pytest."""
    require_node()
    install_system_packages(TEST_PACKAGES | (LINUX_TEST_PACKAGES if sys.platform == "linux" else {}))
    install_python_packages("--all-extras")
    if not shutil.which("pnpm"):  # `dsh plugin add` needs it.
        run_command("npm", "install", "--silent", "--no-save", "--prefix", TOOLS, PNPM)
    run_test_runners(*args)


def run_test_runners(*pytest_args: str) -> NoReturn:
    """Run Node's tests, and then pytest with `pytest_args` on every core."""
    if not (ROOT / "client" / "node_modules").exists():
        run_command("npm", "ci", "--silent", cwd=ROOT / "client")
    run_command("npm", "test", "--silent", cwd=ROOT / "client")
    exec_command("pytest", "--numprocesses=logical", *pytest_args)


def run_linters(_: list[str]) -> None:
    """Run every static check."""
    require_node()
    install_python_packages("--all-extras")
    run_command("uv", "lock", "--check")
    run_command("ruff", "check")
    run_command("ruff", "format", "--check")
    run_command("mypy")
    run_command("lint-imports", "--no-cache")
    run_command("npm", "ci", "--silent", cwd=ROOT / "client")
    for script in ("types", "lint", "typecheck", "build"):
        run_command("npm", "run", "--silent", script, cwd=ROOT / "client")
    run_command("git", "diff", "--exit-code", "--stat", "--", "client")


def get_environment_directory() -> Path:
    """Return the virtual environment's path. DSH's sandbox hides /tmp, and with it a runtime installed there."""
    default_directory = ROOT / ".venv"
    if sys.platform == "linux" and ROOT.is_relative_to("/tmp") and not os.path.lexists(default_directory):
        default_directory.symlink_to(
            Path.home() / ".cache" / "agent-lab-venvs" / hashlib.sha256(bytes(ROOT)).hexdigest()[:12]
        )
    return default_directory.resolve()


def main() -> None:
    """Run the command that the first argument names."""
    commands = {"demo": run_demo, "unit": run_unit_tests, "test": run_all_tests, "lint": run_linters}
    if len(sys.argv) < 2 or sys.argv[1] not in commands or sys.hexversion < 0x030F0000:
        sys.exit(__doc__)
    environment = get_environment_directory()
    os.environ["UV_PROJECT_ENVIRONMENT"] = str(environment)
    scripts = environment / ("Scripts" if sys.platform == "win32" else "bin")
    tool_directories = [scripts, TOOLS / "bin", TOOLS / "node_modules" / ".bin"]
    os.environ["PATH"] = os.pathsep.join([*map(str, tool_directories), os.environ["PATH"]])
    os.chdir(ROOT)
    commands[sys.argv[1]](sys.argv[2:])


if __name__ == "__main__":
    main()
