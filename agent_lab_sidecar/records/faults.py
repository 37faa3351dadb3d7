"""Distinguishes a run that could not run from one that the agent failed."""

from typing import Self

from msgspec import field

from ..common.codec import Record
from ..common.errors import LabError
from ..common.messages import Message, join_messages
from .run import Run


class Fault(Record, frozen=True):
    """Why a run could not run, and what the user can do about it."""

    cause: Message
    remedy: Message
    transient: bool = field(default=False, name="passing")
    """Whether a retry is likely to succeed."""

    @classmethod
    def from_message(cls, cause: Message, *, transient: bool = False) -> Self:
        """Return the fault with `cause` and the catalog's remedy for it."""
        return cls(cause, cause.get_remedy(), transient)

    @classmethod
    def from_error(cls, error: LabError) -> Self:
        """Return the fault with the message and the remedy of `error`."""
        return cls(error.message, error.remedy)

    def to_message(self) -> Message:
        """Return the cause followed by the remedy."""
        return join_messages(self.cause, self.remedy)


NO_SANDBOX = Fault.from_message(Message("records.no-sandbox"))
NO_API_KEY = Fault.from_message(Message("records.no-api-key"))
SHARED_DIRECTORY = Fault.from_message(Message("records.shared-directory"))
ALLOW_LIVE_TOOL = Message("records.allow-live-tool")
_INVALID_CREDENTIALS = Fault.from_message(Message("records.invalid-credentials"))
_QUOTA_EXHAUSTED = Fault.from_message(Message("records.quota-exhausted"))
_PROVIDER_FAILED = Fault.from_message(Message("records.provider-failed"), transient=True)
_UNKNOWN_ROUTE = Fault.from_message(Message("records.unknown-route"))

_FAULTS_BY_ERROR_CODE = {
    "RATE_LIMIT": Fault.from_message(Message("records.rate-limited"), transient=True),
    **dict.fromkeys(("SERVER", "TRANSPORT", "TIMEOUT", "STREAM_CLOSED", "MESSAGES_IDLE"), _PROVIDER_FAILED),
    "MISSING_CREDENTIAL": NO_API_KEY,
    **dict.fromkeys(
        ("AUTH", "INVALID_CREDENTIAL", "ACCOUNT_TOKEN_INVALID", "ACCOUNT_SIGN_IN_REQUIRED"), _INVALID_CREDENTIALS
    ),
    **dict.fromkeys(("QUOTA", "ACCOUNT_QUOTA"), _QUOTA_EXHAUSTED),
    **dict.fromkeys(("NO_ADAPTER", "UNKNOWN_MODEL", "UNSUPPORTED_REASONING_EFFORT", "HTTP_404"), _UNKNOWN_ROUTE),
}
STOP_FAULTS = {
    "cancelled": Fault.from_message(Message("records.trial-cancelled")),
    "budget": Fault.from_message(Message("records.budget-exhausted")),
    "interrupted": Fault.from_message(Message("records.turn-interrupted"), transient=True),
}
"""The faults by a run's end reason."""


def get_run_fault(run: Run) -> Fault | None:
    """Return the reason why `run` could not run, or None if its result is the agent's responsibility."""
    if run.log_truncated:
        return Fault.from_message(Message("records.log-truncated"))
    if run.replay and run.replay.problem:
        return Fault.from_message(run.replay.problem)
    if run.replay and run.replay.blocked_tools:
        return Fault(Message("records.tool-blocked", tool_names=run.replay.blocked_tools), ALLOW_LIVE_TOOL)
    if fault := STOP_FAULTS.get(run.end_reason or ""):
        return fault
    if any(call.error_code == "SANDBOX_UNAVAILABLE" for call in run.trace):
        return NO_SANDBOX
    # A user who prompted again after an error has recovered from it, so only the last turn counts.
    codes = [turn.error_code for turn in run.turns[-1:]]
    if run.replay:
        codes += [child.error_code for child in run.subagents]
    return next((_FAULTS_BY_ERROR_CODE[code] for code in codes if code in _FAULTS_BY_ERROR_CODE), None)
