"""Builds the argument and result diffs of one row of a comparison."""

from typing import Any

import msgspec

from ..common.errors import InvalidInputError, NotFoundError
from ..common.messages import Message
from .normalization import encode_canonical
from .normalized_calls import (
    NormalizedCall,
    NormalizedTrace,
    convert_arguments_to_dict,
    get_comparable_arguments,
    get_comparable_results,
)
from .results import ArgumentDiff, RowDetail
from .textdiff import diff_texts


def format_indented(value: Any) -> str:
    """Return a string `value` unchanged, and any other as indented JSON with sorted keys."""
    return value if isinstance(value, str) else msgspec.json.format(encode_canonical(value), indent=2).decode()


def build_row_detail(
    trace_a: NormalizedTrace, trace_b: NormalizedTrace, a_index: int | None, b_index: int | None, raw: bool
) -> RowDetail:
    """Return the diffs of the calls at `a_index` in `trace_a` and `b_index` in `trace_b`.

    One index may be None. With `raw`, the calls are not normalized.
    """
    if a_index is None and b_index is None:
        raise InvalidInputError(Message("compare.call-index-required"))
    x, y = _get_call(trace_a, a_index), _get_call(trace_b, b_index)
    if raw:
        left, right = (convert_arguments_to_dict(item.call.args) if item else {} for item in (x, y))
        results = (x.call.result if x else "", y.call.result if y else "")
    elif x and y:
        left, right = get_comparable_arguments(x, y)
        results = get_comparable_results(trace_a, x.call, trace_b, y.call)
    else:
        left, right = (convert_arguments_to_dict(item.args) if item else {} for item in (x, y))
        results = (trace_a.normalize_result(x.call) if x else "", trace_b.normalize_result(y.call) if y else "")
    argument_diffs = tuple(_diff_argument(key, left, right) for key in left | right)
    return RowDetail(x.call if x else None, y.call if y else None, argument_diffs, diff_texts(*results))


def _get_call(trace: NormalizedTrace, index: int | None) -> NormalizedCall | None:
    if index is None:
        return None
    if not 0 <= index < len(trace.run.trace):
        raise NotFoundError(Message("compare.call-not-found", run_id=trace.run.id, index=index))
    return trace.normalize_call(index)


def _diff_argument(key: str, left: dict[str, Any], right: dict[str, Any]) -> ArgumentDiff:
    values = [side.get(key, "") for side in (left, right)]
    if key in left and key in right and isinstance(values[0], str) != isinstance(values[1], str):
        values = [encode_canonical(value).decode() for value in values]  # The quotes distinguish "5" from 5.
    return ArgumentDiff(key, key in left, key in right, diff_texts(*map(format_indented, values)))
