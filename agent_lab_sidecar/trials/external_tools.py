"""Resolves one trial's calls of tools that act outside the sandbox."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ..checks.tools import is_tool_forbidden
from ..common.codec import Record
from ..dsh.rpc import ToolResultError
from ..records.run import Call
from .recorded_tools import RecordedTools, get_result_text
from .spec import TrialSpec
from .tool_policy import ToolPolicy
from .workspace_access import is_writing_call, list_workspace_paths, was_written_before


class ToolRequest(Record, frozen=True):
    """A tool call in the trial whose root session is `trial`."""

    trial: str
    name: str
    args: Any = None
    call_id: str = ""
    output_schema: dict[str, Any] | None = None
    """Set if a program in code mode made the call, and so needs a value of this type."""


class RecordedToolResult(Record, frozen=True):
    """The `text` that the model receives, and the `value` that a program in code mode receives."""

    text: str
    value: Any


class ExternalTools:
    """Applies `policy` to each call, and records which tools ran live, were answered or were blocked."""

    def __init__(
        self,
        policy: ToolPolicy,
        recorded_tools: RecordedTools | None,
        trial: TrialSpec,
        workspace: Path,
        stop_trial: Callable[[], None],
    ) -> None:
        self.policy = policy
        self._recorded_tools, self._trial = recorded_tools, trial
        self._workspace, self._stop_trial = workspace, stop_trial
        self._started_ns = time.time_ns()
        self._skipped_writes: set[str] = set()
        self._live_writes: list[tuple[str, dict[Path, int | None]]] = []
        self.needs_structured_content = False
        """Whether a program in code mode has mentioned that field of an MCP result."""
        self.live_tools: set[str] = set()
        self.answered_tools: set[str] = set()
        self.blocked_tools: set[str] = set()

    def resolve_call(self, request: ToolRequest) -> RecordedToolResult | None:
        """Return the recorded result for `request`, or None if the tool may run. Raise ToolResultError to fail it."""
        name, args = request.name, request.args
        paths, is_writing = list_workspace_paths(args, self._workspace), is_writing_call(name, args)
        if self.policy.is_live(name):
            self.live_tools.add(name)
            if is_writing and paths and name.startswith("mcp__") and not self.policy.has_own_server(name):
                self._live_writes.append((name, {path: _get_modification_time(path) for path in paths}))
            return None
        call = self._recorded_tools.take_call(name, args) if self._recorded_tools else None
        # A recorded reply keeps its call ids, and was made in the state that the playback has rebuilt.
        is_played = call and (self._trial.mode == "recorded-model" or call.call_id == request.call_id)
        if call and (is_played or is_writing or not any(self._is_stale(call, path) for path in paths)):
            text = get_result_text(call)
            if (value := reconstruct_value(text, request.output_schema, self.needs_structured_content)) is not None:
                self.answered_tools.add(name)
                if is_writing and paths:
                    self._skipped_writes.add(name)
                return RecordedToolResult(text, value)
        # Calling a tool that a check forbids is the agent's own failure, whatever the tool would have done.
        if not any(is_tool_forbidden(check, name) for check in self._trial.checks):
            self.blocked_tools.add(name)
            self._stop_trial()
        raise ToolResultError(f"Agent Lab blocked {name}, which runs outside the sandbox.")

    def list_skipped_writes(self) -> list[str]:
        """Return the tools whose writes did not reach the working copy. A shared MCP server has another root."""
        ineffective = {
            name
            for name, times_before in self._live_writes
            if all(_get_modification_time(path) == time_ns for path, time_ns in times_before.items())
        }
        return sorted(self._skipped_writes | ineffective)

    def _is_stale(self, call: Call, path: Path) -> bool:
        """Return whether the recorded `call` may have read another version of the file than the one at `path`."""
        if os.path.isdir(path) or not self.policy.recording:
            return False
        is_modified = (_get_modification_time(path) or 0) > self._started_ns
        if not is_modified and not was_written_before(self.policy.recording, call, path):
            return False
        with suppress(OSError):
            if os.path.isfile(path) and path.stat().st_size <= 4 * len(call.result):
                return path.read_text("utf-8", "replace").strip() != call.result.strip()
        return True


def _get_modification_time(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return None


def reconstruct_value(text: str, schema: dict[str, Any] | None, needs_structured_content: bool = False) -> Any:
    """Return the value of type `schema` that was rendered as `text`, or None if it is lost. Logs hold only the text."""
    if not schema or schema.get("type") == "string":
        return text
    properties = schema.get("properties", {})
    if properties.keys() == {"content", "structuredContent"}:
        result: dict[str, Any] = {"content": [{"type": "text", "text": text}]}
        if not needs_structured_content:
            return result
        # DSH drops an output schema that it does not support, and the value cannot be guessed without it.
        structured_schema = properties["structuredContent"]
        structured = reconstruct_value(text, structured_schema) if structured_schema else None
        return None if structured is None else result | {"structuredContent": structured}
    if [child.get("type") for child in properties.values()] == ["string"]:
        with suppress(msgspec.DecodeError, RecursionError):
            if (decoded := msgspec.json.decode(text, type=dict[str, str])).keys() == properties.keys():
                return decoded
        return dict.fromkeys(properties, text)
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    return None
