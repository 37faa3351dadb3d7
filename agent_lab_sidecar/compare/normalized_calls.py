"""The normalized calls of a run, and the classification of a pair of them."""

import re
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import msgspec

from ..common.codec import encode_json
from ..common.errors import LimitExceededError
from ..common.messages import Message
from ..records.dsh_tools import JOB_TOOLS, SHELL_TOOLS, get_main_argument
from ..records.run import FAILURE_OUTCOMES, Call, Run
from ..records.settings import CompareSettings
from ..records.truncation import is_truncated
from .normalization import CWD_PLACEHOLDER, Normalizer, encode_canonical, encode_identity
from .results import RowStatus
from .v04_truncation import parse_truncated_arguments, trim_to_known_prefix

MAX_CALLS = 100_000
MAX_WORDS = 64
MAX_PREVIEW_CHARS = 120

_PREVIEW_SCAN_CHARS = 4 * MAX_PREVIEW_CHARS
_CWD_PREFIX = f"{CWD_PLACEHOLDER}/"
_JOB_START_PATTERN = re.compile(r" background job ([\w-]+)")
_WORD_PATTERN = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_NON_WORD_TO_SPACE = bytes(code if chr(code).isalnum() or code == ord("_") else 32 for code in range(256))


def _format_compact(value: Any) -> str:
    return value if type(value) is str else encode_canonical(value).decode()


class NormalizedCall(msgspec.Struct, gc=False, eq=False):
    """A call with its normalized arguments and its `index` in the trace. Instances are compared by identity."""

    index: int
    call: Call
    args: Any
    identity: bytes
    """The tool name and the normalized arguments, as canonical JSON."""
    equivalence_class: int = 0
    """Within one comparison, equal for calls with the same identity, outcome and normalized result."""
    truncated_key: str | None = None
    """The argument whose value dsh-agent-lab 0.4 truncated."""
    cached_words: frozenset[bytes] | None = None

    def get_words(self) -> frozenset[bytes]:
        """Return up to `MAX_WORDS` distinct words from the argument values."""
        if self.cached_words is None:
            values = [self.args[key] for key in sorted(self.args)] if type(self.args) is dict else [self.args]
            # Short values come first, so that the words of a long file content cannot displace those of its path.
            texts = sorted([_format_compact(value)[:1000] for value in values], key=len)
            text = " ".join(texts).replace(CWD_PLACEHOLDER, "")
            if text.isascii():
                words = text.encode().translate(_NON_WORD_TO_SPACE).split()
            else:
                words = [word.encode() for word in _WORD_PATTERN.findall(text)]
            self.cached_words = frozenset(words if len(words) <= MAX_WORDS else list(dict.fromkeys(words))[:MAX_WORDS])
        return self.cached_words

    def format_preview(self) -> str:
        """Return the main argument, or else all arguments, on one line of at most `MAX_PREVIEW_CHARS` characters."""
        args = self.args
        key = get_main_argument(args) if type(args) is dict else None
        text = args[key] if key else _format_compact(args or "")
        if key == "pattern" and "path" in args:
            text = f"{text} in {args['path']}"
        line = " ".join(text[:_PREVIEW_SCAN_CHARS].removeprefix(_CWD_PREFIX).split())
        if len(line) <= MAX_PREVIEW_CHARS:
            return line
        return "…" + text[1 - MAX_PREVIEW_CHARS :] if key == "file_path" else line[: MAX_PREVIEW_CHARS - 1] + "…"


class NormalizedTrace:
    """One side of a comparison. It normalizes the calls and results of `run` on demand."""

    def __init__(self, run: Run, settings: CompareSettings) -> None:
        if len(run.trace) > MAX_CALLS:
            raise LimitExceededError(
                Message("compare.too-many-calls", run_id=run.id, call_count=len(run.trace), max_calls=MAX_CALLS)
            )
        self.run = run
        self.normalizer = Normalizer.from_run(run, settings)
        self._result_cache: dict[tuple[str, str], str] = {}

        self._cwd_changes: dict[int, list[tuple[int, str]]] = {}
        """For each agent, the index of every call that changed its working directory, with the new directory."""
        for index, call in enumerate(run.trace):
            if call.name == "working_directory" and call.outcome == "ok" and call.result:
                changes = self._cwd_changes.setdefault(call.agent, [(-1, CWD_PLACEHOLDER)])
                changes.append((index, self.normalize_result(call)))

    def normalize_calls(self, cache: dict[bytes, NormalizedCall] | None = None) -> list[NormalizedCall]:
        """Return all calls. Recurring arguments are normalized once, and stored in `cache`.

        Traces with an equal `normalizer.context` may share `cache`.
        """
        cache = {} if cache is None else cache
        items = []
        for index, call in enumerate(self.run.trace):
            # In these cases the normalized form depends on more than the tool name and the arguments.
            if self._cwd_changes or is_truncated(call, "args") or call.name in JOB_TOOLS:
                item = self.normalize_call(index)
            elif (cached := cache.get(cache_key := encode_json((call.name, call.args)))) is not None:
                item = NormalizedCall(index, call, cached.args, cached.identity)
            else:
                item = cache[cache_key] = self.normalize_call(index)
            items.append(item)
        return items

    def normalize_call(self, index: int) -> NormalizedCall:
        """Return the call at `index` in the trace."""
        call = self.run.trace[index]
        raw_args, truncated_key, base_directory = call.args, None, CWD_PLACEHOLDER
        if is_truncated(call, "args"):
            raw_args, truncated_key = parse_truncated_arguments(str(raw_args))
        if self._cwd_changes and (changes := self._cwd_changes.get(call.agent)):
            base_directory = changes[bisect_left(changes, (index, "")) - 1][1]
        args = self.normalizer.normalize_arguments(call.name, raw_args, base_directory)
        if call.name in JOB_TOOLS and type(args) is dict and "job_id" in args:
            args["job_id"] = self._job_placeholders.get(str(raw_args["job_id"]), args["job_id"])
        return NormalizedCall(index, call, args, encode_identity(call.name, args), 0, truncated_key)

    @cached_property
    def _job_placeholders(self) -> dict[str, str]:
        """For each job id, a placeholder that contains the job's command. The id is noise, but the command is not."""
        return {
            match[1]: f"<job: {self.normalize_call(index).format_preview()}>"
            for index, call in enumerate(self.run.trace)
            if call.name in SHELL_TOOLS and (match := _JOB_START_PATTERN.search(call.result))
        }

    def normalize_result(self, call: Call) -> str:
        """Return the normalized result of `call`."""
        key = (call.name, call.result)
        if (text := self._result_cache.get(key)) is None:
            text = self._result_cache[key] = self.normalizer.normalize_result(*key)
        return text


def assign_equivalence_classes(sides: Sequence[tuple[NormalizedTrace, list[NormalizedCall]]]) -> None:
    """Set `equivalence_class` on every call of `sides`.

    Results are most of a run's text, so they are normalized only where calls with one identity have different ones.
    """
    first_results: dict[bytes, str] = {}
    ambiguous_identities = {
        item.identity
        for _, items in sides
        for item in items
        if first_results.setdefault(item.identity, item.call.result) != item.call.result
    }
    class_ids: dict[Hashable, int] = {}
    for trace, items in sides:
        for item in items:
            key: Hashable = item.identity
            if key in ambiguous_identities:
                key = key, item.call.outcome, trace.normalize_result(item.call)
            elif item.call.outcome != "ok":
                key = key, item.call.outcome
            item.equivalence_class = class_ids.setdefault(key, len(class_ids))


def convert_arguments_to_dict(args: Any) -> dict[str, Any]:
    """Return a copy of `args`. A value that is not a dict is stored under the empty key."""
    return dict(args) if type(args) is dict else {"": args}


def get_comparable_arguments(a: NormalizedCall, b: NormalizedCall) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the normalized arguments of `a` and `b`, without what truncation removed from either."""
    left, right = convert_arguments_to_dict(a.args), convert_arguments_to_dict(b.args)
    if is_truncated(a.call, "args"):
        right = {key: value for key, value in right.items() if key in left}
    if is_truncated(b.call, "args"):
        left = {key: value for key, value in left.items() if key in right}
    for key in {a.truncated_key, b.truncated_key}:
        if key and type(left.get(key)) is str and type(right.get(key)) is str:
            left[key], right[key] = trim_to_known_prefix(
                left[key], key == a.truncated_key, right[key], key == b.truncated_key
            )
    return left, right


def _find_changed_keys(a: NormalizedCall, b: NormalizedCall) -> tuple[str, ...]:
    if a.identity == b.identity:
        return ()
    left, right = get_comparable_arguments(a, b)
    return tuple(
        key
        for key in sorted(left.keys() | right.keys())
        if key not in left or key not in right or encode_canonical(left[key]) != encode_canonical(right[key])
    )


def get_comparable_results(trace_a: NormalizedTrace, a: Call, trace_b: NormalizedTrace, b: Call) -> tuple[str, str]:
    """Return the normalized results of `a` and `b`, without what truncation removed from either."""
    # Equal results could differ after normalization, if they contain the working directory of only one run.
    if a.result == b.result:
        return a.result, b.result
    return trim_to_known_prefix(
        trace_a.normalize_result(a), is_truncated(a, "result"), trace_b.normalize_result(b), is_truncated(b, "result")
    )


def classify_call_pair(
    trace_a: NormalizedTrace, a: NormalizedCall, trace_b: NormalizedTrace, b: NormalizedCall
) -> tuple[RowStatus, tuple[str, ...]]:
    """Return the row status of the paired calls `a` and `b`, and the keys of the arguments that differ."""
    x, y = a.call, b.call
    if a.equivalence_class == b.equivalence_class and x.exit_code == y.exit_code:
        return "same", ()
    changed_keys = _find_changed_keys(a, b)
    if x.outcome != y.outcome and "ok" in (x.outcome, y.outcome) and {x.outcome, y.outcome} & FAILURE_OUTCOMES:
        return "flip", tuple(filter(None, changed_keys))
    if changed_keys:
        return "args", tuple(filter(None, changed_keys))
    if x.outcome != y.outcome or (x.exit_code != y.exit_code and None not in (x.exit_code, y.exit_code)):
        return "result", ()
    if a.equivalence_class == b.equivalence_class:
        return "same", ()
    left, right = get_comparable_results(trace_a, x, trace_b, y)
    return "same" if left == right else "result", ()
