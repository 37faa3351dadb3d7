"""Runs the commands that prepare a trial's copy."""

from collections.abc import Sequence

from anyio import to_thread

from ..common.errors import UnavailableError
from ..common.messages import Message
from ..isolation.sandbox import CopySandbox
from ..masking.masker import Masker

SETUP_TIMEOUT_SECONDS = 900
_MAX_OUTPUT_CHARS = 600


async def run_setup(sandbox: CopySandbox, commands: Sequence[str], masker: Masker) -> None:
    """Run `commands` in `sandbox`. Raise UnavailableError, masked by `masker`, at the first that fails."""
    for command in commands:
        result = await sandbox.run_command(command, SETUP_TIMEOUT_SECONDS, is_setup=True)
        if result.exit_code != 0:
            masker = await to_thread.run_sync(masker.with_workspaces, sandbox.copy.path)
            command, output = masker.mask(command), masker.mask(result.output)[-_MAX_OUTPUT_CHARS:].strip()
            raise UnavailableError(
                Message("trials.setup-timed-out", command=command, output=output)
                if result.exit_code is None
                else Message("trials.setup-failed", command=command, exit_code=result.exit_code, output=output)
            )
