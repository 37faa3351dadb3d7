"""Finds the recorded call that matches a trial's tool call."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from ..common.path_rewriting import map_strings
from ..compare.normalization import compute_call_identity
from ..dsh.rpc import ToolResultError
from ..masking.masker import Masker
from ..records.placeholders import erase_placeholders
from ..records.run import Call, Run
from ..records.settings import CompareSettings


class RecordedTools:
    """The escalated calls and the calls of the tools `names` in `run`, indexed by their normalized arguments."""

    def __init__(
        self,
        run: Run,
        names: Collection[str],
        workspace: str,
        rewrite_paths: Callable[[str], str],
        masker: Masker,
        settings: CompareSettings,
    ) -> None:
        self._workspace, self._rewrite_paths = workspace, rewrite_paths
        self._masker, self._settings = masker, settings
        self._calls_by_identity: dict[str, deque[Call]] = defaultdict(deque)
        blocked_tools = run.replay.blocked_tools if run.replay else ()
        for call in run.trace:
            is_selected = call.name in names or is_escalation(call)
            if is_selected and call.outcome not in ("pending", "aborted") and call.name not in blocked_tools:
                self._calls_by_identity[self._compute_identity(call.name, call.args)].append(call)

    def take_result(self, name: str, args: Any) -> str:
        """Return the recorded result of `name` with `args`. Raise ToolResultError if it failed or is missing."""
        if call := self.take_call(name, args):
            return get_result_text(call)
        raise ToolResultError(f"The recording has no {name} call with these arguments.")

    def peek_call(self, name: str, args: Any) -> Call | None:
        """Return the call that `take_call` would take for `name` and `args`, as it was recorded."""
        return next(iter(self._calls_by_identity.get(self._compute_identity(name, args), ())), None)

    def take_call(self, name: str, args: Any) -> Call | None:
        """Return the next recorded call of `name` with `args`, if any. The last of equal calls is reused."""
        if not (calls := self._calls_by_identity.get(self._compute_identity(name, args))):
            return None
        call = calls.popleft() if len(calls) > 1 else calls[0]
        return replace(call, result=self._rewrite_paths(call.result))

    def _compute_identity(self, name: str, args: Any) -> str:
        # The recording may have a placeholder for a secret, and an MCP server may have returned the original path.
        masked_args = self._masker.mask_all(args)
        normalized_args = map_strings(masked_args, lambda text: erase_placeholders(self._rewrite_paths(text)))
        return compute_call_identity(name, normalized_args, self._workspace, self._settings)


def get_result_text(call: Call) -> str:
    """Return the result of `call`, or raise it as a ToolResultError if the call failed."""
    # A shell reports a denial in an ordinary result.
    if call.outcome == "error" or (call.outcome == "denied" and call.result.startswith("Error: ")):
        raise ToolResultError(call.result.removeprefix("Error: "))
    return call.result


def is_escalation(call: Call) -> bool:
    """Return whether `call` asked for a wider sandbox."""
    return isinstance(call.args, dict) and bool(call.args.get("sandbox_permissions"))
