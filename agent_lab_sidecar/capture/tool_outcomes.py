"""Classifies the results of DSH's tools into outcomes."""

import re
from typing import Any

from ..records.run import Outcome

type CallStatus = tuple[Outcome, str | None, int | None]
"""The outcome, the error code and the exit code."""

CRASH_ERROR_CODES = frozenset({"TOOL_OUTCOME_UNKNOWN", "TOOL_NOT_STARTED"})
"""The error codes of the results that DSH synthesizes for calls that were pending at a crash."""

_SHELL_TOOLS = frozenset({"bash", "pwsh"})
_OK: CallStatus = ("ok", None, None)
_CLEAN_EXIT: CallStatus = ("ok", None, 0)
_DENIED_CODES = frozenset({"FS_SANDBOX_DENIED", "AUTO_REVIEW_DENIED"})
_ABORTED_CODES = CRASH_ERROR_CODES | {"ABORTED_BEFORE_DISPATCH", "ASK_CANCELLED"}
_APPROVAL_ERROR = re.compile(r"Error: (?:the user rejected |.{0,120} requires approval\b)")

_MARKER = (
    r"\[(?:exit code: -?\d+|Command finished with exit code -?\d+|shell exited(?:: code -?\d+)?|sandbox: .*"
    r"|(?:shell )?killed by signal: .*|timed out after \d+ms|Command timed out or OOM|stopped: .*)\]"
)
# The host writes its markers last, with no trailing newline. Only the host's notices may follow them.
_MARKERS = re.compile(
    rf"^((?:{_MARKER}\n)*{_MARKER})(?:\nThe persistent \w+ shell was reset.*)?(?:\n+\((?:Omitted|More bytes) .*\))?\Z",
    re.MULTILINE,
)
_MARKER_SEARCH_CHARS = 2000
_EXIT_CODE = re.compile(r"(?:exit code:?|exited: code) (-?\d{1,10})\b")
_TERMINATION_MARKER = re.compile(r"signal: |killed|timed out|stopped: |shell exited\]")


def classify_tool_result(
    tool_name: str,
    args: Any,
    result: str,
    is_error: bool,
    error_code: str | None,
    job_status: str | None = None,
    approval_denied: bool = False,
) -> CallStatus:
    """Return the status of a call to `tool_name` with `args`, from its `result`, `is_error` and `error_code`.

    `job_status` is the final status of the call's job. It takes precedence over the markers in `result`, which a
    command's output can imitate. `approval_denied` means that the call required approval and did not get it.
    """
    if is_error:
        if error_code and (error_code in _ABORTED_CODES or error_code.endswith("ABORTED")):
            return "aborted", error_code, None
        denied = approval_denied or error_code in _DENIED_CODES or _APPROVAL_ERROR.match(result)
        return "denied" if denied else "error", error_code, None
    if tool_name not in _SHELL_TOOLS or (type(args) is dict and args.get("run_in_background")):
        return _OK
    if job_status == "exit code: 0":
        return _CLEAN_EXIT
    if job_status is not None:
        return _classify_shell_status(job_status, is_terminated=not job_status.startswith("exit code"))
    if result.endswith(("]", ")", ".")) and (
        match := _MARKERS.search(result, max(0, len(result) - _MARKER_SEARCH_CHARS))
    ):
        markers = match[1]
        # The minimal preset's shell ends every result with this marker, so any before it are the command's output.
        if (last_marker := markers.rpartition("\n")[2]).startswith("[Command finished"):
            markers = last_marker
        return _classify_shell_status(markers, is_terminated=bool(_TERMINATION_MARKER.search(markers)))
    return _OK


def _classify_shell_status(status: str, is_terminated: bool) -> CallStatus:
    exit_codes = _EXIT_CODE.findall(status)
    exit_code = int(exit_codes[-1]) if exit_codes else None
    if "[sandbox: the sandbox runner itself failed" in status:
        return "error", "SANDBOX_UNAVAILABLE", exit_code
    if "[sandbox: file access denied" in status:
        return "denied", None, exit_code
    return "exit" if exit_code or is_terminated else "ok", None, exit_code
