"""Resolves one trial's calls that ask to leave the sandbox. None does: a call gets at most the entire copy."""

import re
from collections.abc import Callable

from ..common.messages import Message
from ..dsh.rpc import ToolResultError
from ..records.run import Run
from .external_tools import RecordedToolResult, ToolRequest, reconstruct_value
from .recorded_tools import RecordedTools, get_result_text, is_escalation

SANDBOX_DENIAL = re.compile(r"file access denied under |\bEROFS\b|[Rr]ead-only file system")


class EscalatedResult(ToolRequest, frozen=True):
    """A call that asked to leave the sandbox, with the `text` of its result inside the sandbox."""

    text: str = ""


class Escalations:
    """Repeats the user's decisions in `recording`. `stop_trial` gets the reason why the trial could not run."""

    def __init__(self, recording: Run, recorded_tools: RecordedTools, stop_trial: Callable[[Message], None]) -> None:
        self._recorded_tools, self._stop_trial = recorded_tools, stop_trial
        self._approved_ids = {call.call_id for call in recording.trace if is_escalation(call)}
        self._approved_ids &= set(recording.approved_calls)
        self.answered_tools: set[str] = set()

    def require_approval(self, request: ToolRequest) -> None:
        """Raise ToolResultError if the user rejected the call in `request`, or approved no escalation at all."""
        call = self._recorded_tools.peek_call(request.name, request.args)
        if call and call.outcome == "denied" and call.call_id not in self._approved_ids:
            self._recorded_tools.take_call(request.name, request.args)
            raise ToolResultError(call.result.removeprefix("Error: "))
        if not self._approved_ids:
            raise ToolResultError("the user rejected escalating this call; it stays denied")

    def resolve_result(self, result: EscalatedResult) -> RecordedToolResult | None:
        """Return None if the sandbox allowed all that the call of `result` did, and otherwise its recorded result."""
        call = self._recorded_tools.take_call(result.name, result.args)
        if not SANDBOX_DENIAL.search(result.text):
            return None
        if call and (value := reconstruct_value(text := get_result_text(call), result.output_schema)) is not None:
            self.answered_tools.add(result.name)
            return RecordedToolResult(text, value)
        self._stop_trial(Message("isolation.escalation-not-recorded", tool_name=result.name))
        raise ToolResultError(f"Agent Lab blocked {result.name}, which would write outside the copy.")
