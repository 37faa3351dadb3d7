"""Checks on the run's end reason and final reply."""

import math
import re
from typing import Annotated

from msgspec import Meta
lazy import regex

from ..common.messages import Message
from ..records.truncation import is_truncated
from .base import BaseCheck, CheckOutcome, Evidence, InconclusiveCheckError, Text, contains_masked_text, make_quote

COMPLETED = "completed"
_REGEX_TIMEOUT_SECONDS = 0.5
_MAX_REGEX_REPEATS = 100_000
_END_REASON_CODES = frozendict(
    {
        "aborted": "checks.end-reason-aborted",
        "budget": "checks.end-reason-budget",
        "cancelled": "checks.end-reason-cancelled",
        "diverged": "checks.end-reason-diverged",
        "error": "checks.end-reason-error",
        "interrupted": "checks.end-reason-interrupted",
        "max-tokens": "checks.end-reason-max-tokens",
        "timeout": "checks.end-reason-timeout",
    }
)


class TurnCompleted(BaseCheck, frozen=True, tag="turn-completed"):
    """The last turn completed normally. This check is always evaluated, even if it is not listed."""

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Read the end reason of the run in `evidence`."""
        run = evidence.run
        if run.end_reason == COMPLETED:
            return CheckOutcome(True, Message("checks.turn-completed"))
        if run.end_reason is None:
            return CheckOutcome(False, Message("checks.turn-open" if run.turns else "checks.no-turn"))
        reason = Message(code) if (code := _END_REASON_CODES.get(run.end_reason)) else run.end_reason
        if run.turns and (error := run.turns[-1].error_message):
            quote = make_quote(evidence.mask(error))
            return CheckOutcome(False, Message("checks.turn-ended-with-error", reason=reason, error=quote))
        return CheckOutcome(False, Message("checks.turn-ended", reason=reason))


class FinalContains(BaseCheck, frozen=True, tag="final-contains"):
    """The final reply contains a text."""

    text: Annotated[Text, Meta(description="The expected text, case-sensitive.")]

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Search the final reply in `evidence` for `text`."""
        reply, text = evidence.run.final_text, make_quote(self.text)
        if contains_masked_text(evidence, reply, self.text):
            return CheckOutcome(True, Message("checks.reply-contains", text=text))
        _require_complete_reply(evidence)
        if reply := evidence.mask(reply):
            return CheckOutcome(False, Message("checks.reply-lacks-text", text=text, reply=make_quote(reply)))
        return CheckOutcome(False, Message("checks.empty-reply-lacks-text", text=text))


class FinalRegex(BaseCheck, frozen=True, tag="final-regex"):
    """A regular expression matches somewhere in the final reply."""

    pattern: Annotated[Text, Meta(description="A regular expression in Python syntax. Flags are inline: `(?i)done`.")]

    def __post_init__(self) -> None:
        pattern = make_quote(self.pattern)
        if _estimate_repeat_count(self.pattern) > _MAX_REGEX_REPEATS:
            raise ValueError(Message("checks.too-many-repeats", pattern=pattern, max_repeats=_MAX_REGEX_REPEATS))
        try:
            regex.compile(self.pattern)
        except (regex.error, RecursionError) as error:
            raise ValueError(Message("checks.invalid-regex", pattern=pattern, reason=error)) from None

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Search the final reply in `evidence` for `pattern`."""
        _require_complete_reply(evidence)  # Even a match may depend on where a truncated reply ends.
        reply, pattern = evidence.run.final_text, make_quote(self.pattern)
        try:
            match = regex.search(self.pattern, reply, timeout=_REGEX_TIMEOUT_SECONDS, concurrent=True)
        except TimeoutError, MemoryError:
            reason = Message("checks.regex-timed-out", pattern=pattern, timeout=_REGEX_TIMEOUT_SECONDS)
            raise InconclusiveCheckError(reason) from None
        if match:
            quote = make_quote(evidence.mask(match[0]))
            return CheckOutcome(True, Message("checks.reply-matches", pattern=pattern, match=quote))
        if reply := evidence.mask(reply):
            return CheckOutcome(False, Message("checks.reply-mismatch", pattern=pattern, reply=make_quote(reply)))
        return CheckOutcome(False, Message("checks.empty-reply-mismatch", pattern=pattern))


def _require_complete_reply(evidence: Evidence) -> None:
    if is_truncated(evidence.run, "final_text"):
        raise InconclusiveCheckError(Message("checks.reply-truncated"))


def _estimate_repeat_count(pattern: str) -> int:
    """Return an upper bound. Compilation unrolls counted repeats, and the search's timeout does not cover it."""
    counts = re.findall(r"(\)?)\{(\d{1,12})[,}]", "".join(pattern.split()))
    group_repeats = math.prod(max(int(count), 1) for closes_group, count in counts if closes_group)
    return group_repeats * max((int(count) or 1 for closes_group, count in counts if not closes_group), default=1)
