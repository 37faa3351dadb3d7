"""The agent-lab command. A subcommand's module is imported only when it runs, to keep start-up fast."""

import atexit
import sys
from gc import freeze, set_threshold
from importlib import import_module

import click

from .. import __version__
from ..common.errors import LabError
from ..common.messages import Message
from .output import exit_with_error
lazy from ..common.filesystem import describe_os_error

# The garbage collection at exit is redundant, and takes a tenth of the time of `agent-lab check`.
atexit.register(freeze)
# Runs consist of many small objects without cycles, which the default threshold would scan repeatedly.
set_threshold(50_000)

# Each module defines the command `NAME` as the function `NAME_command`.
_MODULES_BY_COMMAND = {
    "demo": "demo",
    "web": "install",
    "install": "install",
    "uninstall": "install",
    "doctor": "doctor",
    "token": "serve",
    "serve": "serve",
    "import": "import_export",
    "export": "import_export",
    "list": "runs",
    "show": "runs",
    "rm": "runs",
    "compare": "compare",
    "replay": "replay",
    "jobs": "jobs",
    "check": "check",
    "promote": "promote",
    "run": "suite",
    "matrix": "matrix",
    "set-start": "matrix",
    "gc": "gc",
}


class _LazyGroup(click.Group):
    """Imports subcommands on demand, and converts their exceptions to error output."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names in the order of the help text."""
        return list(_MODULES_BY_COMMAND)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        """Import and return the command `name`, or return None if it does not exist."""
        if name not in _MODULES_BY_COMMAND:
            return None
        module = import_module(f".{_MODULES_BY_COMMAND[name]}", __name__)
        command: click.Command = getattr(module, f"{name.replace('-', '_')}_command")
        return command

    def invoke(self, ctx: click.Context) -> object:
        """Run the subcommand. Any exception exits with code 2, because code 1 is reserved for a failed check."""
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit:
            raise
        except LabError as error:
            exit_with_error(ctx, error)
        except KeyboardInterrupt, click.Abort:
            exit_with_error(ctx, LabError(Message("cli.interrupted")))
        except BrokenPipeError:
            sys.stdout = None  # Prevents a second error when Python flushes stdout at exit.
            ctx.exit(2)
        except OSError as error:
            exit_with_error(ctx, LabError(describe_os_error(error)))
        except Exception as error:  # noqa: BLE001
            sys.excepthook(type(error), error, error.__traceback__)
            exit_with_error(ctx, LabError(Message("common.unexpected-error", error=repr(error))))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="agent-lab")
def main() -> None:
    """Record, replay, compare and gate DeepSeek Harness sessions.

    Exit codes: 0 success, 1 a check or the gate failed, 2 usage error, store error or could-not-run.
    """
