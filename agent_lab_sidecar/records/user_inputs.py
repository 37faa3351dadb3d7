"""What the user typed in a session: prompts, and the commands that change the agent's mode or goal."""

import re
from collections.abc import Sequence

from .run import Command, Prompt

_REPEATED_COMMAND = re.compile(r"/(?:plan|goal)(?:\s|$)")
"""Other commands do not affect the agent, or, like /permission, would widen the sandbox."""


def is_command(text: str) -> bool:
    """Return whether a trial executes the input `text` as a slash command instead of sending it to the model."""
    return bool(_REPEATED_COMMAND.match(text))


def list_user_inputs(prompts: Sequence[Prompt], commands: Sequence[Command]) -> list[Prompt]:
    """Return a run's `prompts` and `commands` in the order in which they were sent, without retries."""
    inputs = list(prompts)
    for command in reversed(commands):
        inputs.insert(min(command.prompt_count, len(prompts)), Prompt(command.text, command.turn))
    return [prompt for prompt in inputs if not prompt.retry]
