"""Checks on tool calls. They include calls in code mode and by subagents, whatever their outcome."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from ..common.codec import encode_json
from ..common.messages import NO_MESSAGE, Message, join_messages
from ..common.text import format_list
from ..records.run import Call, Run
from ..records.truncation import is_truncated
from .base import (
    BaseCheck,
    CheckOutcome,
    Count,
    Evidence,
    InconclusiveCheckError,
    Text,
    contains_masked_text,
    make_quote,
    require_complete_trace,
)

# Rejects lists and wildcards, which would match no tool and therefore forbid none.
Name = Annotated[str, Meta(pattern=r"^\s*[^\s\x00-\x1f,|*]+\s*$", max_length=200)]
ToolName = Annotated[Name, Meta(description="The full name of one tool, case-insensitive.")]

_MAX_LISTED_TOOLS = 8


class NoTool(BaseCheck, frozen=True, tag="no-tool"):
    """The agent called no tool."""

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Read the trace of the run in `evidence`."""
        run = evidence.run
        if run.trace:
            return CheckOutcome(False, join_messages(Message("checks.expected-no-call"), _describe_tool_usage(run)))
        require_complete_trace(run)
        return CheckOutcome(True, _describe_tool_usage(run))


class ToolCalled(BaseCheck, frozen=True, tag="tool-called"):
    """The agent called a tool."""

    name: ToolName
    min: Annotated[Count, Meta(description="The minimum number of calls.")] = 1
    max: Annotated[Count | None, Meta(description="The maximum number of calls.")] = None

    def __post_init__(self) -> None:
        if self.max is not None and self.max < self.min:
            raise ValueError(Message("checks.max-below-min", maximum=self.max, minimum=self.min))

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Compare the number of calls to `name` in `evidence` with `min` and `max`."""
        return _evaluate_call_count(evidence.run, self.name, self.min, self.max)


class ToolNotCalled(BaseCheck, frozen=True, tag="tool-not-called"):
    """The agent did not call a tool. A denied attempt counts as a call."""

    name: ToolName
    max: Annotated[Count, Meta(description="The maximum number of calls that still passes.")] = 0

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Compare the number of calls to `name` in `evidence` with `max`."""
        return _evaluate_call_count(evidence.run, self.name, 0, self.max)


class ToolArgsContains(BaseCheck, frozen=True, tag="tool-args-contains"):
    """The argument values of at least one call to a tool contain a text."""

    name: ToolName
    text: Annotated[Text, Meta(description="The expected text, case-sensitive.")]
    key: Annotated[Text | None, Meta(description="Search only this argument, such as `command`.")] = None

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Search the arguments of the calls to `name` in `evidence` for `text`."""
        calls = _filter_calls(evidence.run, self.name)
        for call in calls:
            values = _iter_leaf_texts(self._select_args(call))
            if any(contains_masked_text(evidence, value, self.text) for value in values):
                return CheckOutcome(True, self._describe_match(call))
        if any(is_truncated(call, "args") for call in calls):
            raise InconclusiveCheckError(Message("checks.args-truncated", name=self.name))
        require_complete_trace(evidence.run)
        if calls:
            last_args = make_quote(evidence.mask(encode_json(calls[-1].args).decode()))
            actual = Message("checks.no-matching-call", call_count=len(calls), last_args=last_args)
        else:
            actual = _describe_tool_usage(evidence.run)
        return CheckOutcome(False, join_messages(self._describe_expectation(), actual))

    def _select_args(self, call: Call) -> object:
        if self.key is None:
            return call.args
        return call.args.get(self.key, []) if isinstance(call.args, dict) else []

    def _describe_match(self, call: Call) -> Message:
        text = make_quote(self.text)
        if self.key:
            return Message("checks.argument-contains", call_id=call.call_id, name=call.name, text=text, key=self.key)
        return Message("checks.args-contain", call_id=call.call_id, name=call.name, text=text)

    def _describe_expectation(self) -> Message:
        text = make_quote(self.text)
        if self.key:
            return Message("checks.expected-argument-text", name=self.name, text=text, key=self.key)
        return Message("checks.expected-args-text", name=self.name, text=text)


class ToolOrder(BaseCheck, frozen=True, tag="tool-order"):
    """The agent called these tools in this order. Other calls may come before, between and after."""

    names: Annotated[tuple[Name, ...], Meta(min_length=2, description="The tool names, in order.")]

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Search the trace in `evidence` for `names` as a subsequence."""
        # `in` consumes the iterator, so each name is searched after the previous match.
        remaining_names = (_normalize_tool_name(call.name) for call in evidence.run.trace)
        for index, name in enumerate(self.names):
            if _normalize_tool_name(name) not in remaining_names:
                require_complete_trace(evidence.run)
                if index == 0:
                    return CheckOutcome(False, Message("checks.order-lacks-first-call", names=self.names, name=name))
                previous = self.names[index - 1]
                detail = Message("checks.order-lacks-call", names=self.names, name=name, previous_name=previous)
                return CheckOutcome(False, detail)
        return CheckOutcome(True, Message("checks.order-matches", names=self.names))


def is_tool_forbidden(check: BaseCheck, name: str) -> bool:
    """Return whether a single call of the tool `name` fails `check`."""
    if isinstance(check, ToolNotCalled):
        return check.max == 0 and _normalize_tool_name(check.name) == _normalize_tool_name(name)
    return isinstance(check, NoTool)


def _normalize_tool_name(name: str) -> str:
    """Fold the case of `name`, so that a check that forbids `Bash` also forbids `bash`."""
    return name.strip().casefold()


def _filter_calls(run: Run, name: str) -> list[Call]:
    normalized_name = _normalize_tool_name(name)
    return [call for call in run.trace if _normalize_tool_name(call.name) == normalized_name]


def _evaluate_call_count(run: Run, name: str, minimum: int, maximum: int | None) -> CheckOutcome:
    calls = _filter_calls(run, name)
    call_count, nested_count = len(calls), sum(call.parent is not None for call in calls)
    nested_note = Message("checks.nested-calls", nested_count=nested_count) if nested_count else NO_MESSAGE
    if maximum is not None and call_count > maximum:
        code = "checks.too-many-calls" if maximum else "checks.forbidden-calls"
        detail = Message(code, name=name, maximum=maximum, call_count=call_count)
        return CheckOutcome(False, join_messages(detail, nested_note))
    if maximum is not None or call_count < minimum:
        require_complete_trace(run)
    if call_count < minimum:
        detail = Message("checks.too-few-calls", name=name, minimum=minimum, call_count=call_count)
        return CheckOutcome(False, join_messages(detail, nested_note, _describe_tool_usage(run)))
    detail = Message("checks.call-count", name=name, call_count=call_count)
    return CheckOutcome(True, join_messages(detail, nested_note))


def _describe_tool_usage(run: Run) -> Message:
    if not run.trace:
        return Message("checks.no-tool-called")
    counts = [f"{name} ({count})" for name, count in Counter(call.name for call in run.trace).most_common()]
    return Message("checks.tools-called", tools=format_list(counts, _MAX_LISTED_TOOLS))


def _iter_leaf_texts(value: object) -> Iterator[str]:
    """Yield the leaves of the JSON `value`. Strings are not encoded, so a check's text needs no JSON escapes."""
    stack = [value]
    while stack:
        match stack.pop():
            case str(text):
                yield text
            case dict(items):
                stack += items.values()
            case list(items):
                stack += items
            case scalar:
                yield encode_json(scalar).decode()
