"""Finds the differences between A and B that also occur between A and its own repeats."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..records.run import Call
from .normalized_calls import NormalizedCall, NormalizedTrace
from .trace_alignment import AlignedRow, align_traces

_NUMBER_PATTERN = re.compile(r"(\b[0-9a-f]*\d[0-9a-f]*\b|\d+)")


class BaselineVariation:
    """The differences between the trace `a` and its `repeats`.

    A difference counts only if a repeat has exactly the same one, so a new type of change is never hidden.
    """

    def __init__(self, a: NormalizedTrace, repeats: Sequence[NormalizedTrace]) -> None:
        self._a = a
        self._omitted_indexes: set[int] = set()
        self._replaced_indexes: set[int] = set()
        self._max_added_counts: Counter[tuple[bytes, str]] = Counter()
        self._repeated_calls: defaultdict[int, list[tuple[NormalizedTrace, Call]]] = defaultdict(list)
        for repeat in repeats:
            added_counts: Counter[tuple[bytes, str]] = Counter()
            for row in align_traces(a, repeat):
                if row.a and row.b and _has_same_arguments(row):
                    self._repeated_calls[row.a.index].append((repeat, row.b.call))
                    continue
                if row.a:
                    (self._replaced_indexes if row.b else self._omitted_indexes).add(row.a.index)
                if row.b:
                    added_counts[_get_call_key(row.b)] += 1
            self._max_added_counts |= added_counts

    def find_row_indexes(self, b: NormalizedTrace, rows: Sequence[AlignedRow]) -> set[int]:
        """Return the indexes of the `rows`, from the alignment of A with `b`, that are baseline variation."""
        remaining_counts = self._max_added_counts.copy()  # One added call in a repeat accounts for only one in B.
        row_indexes = set()
        for row_index, row in enumerate(rows):
            if row.status == "same":
                continue
            if row.a and row.b and _has_same_arguments(row):
                is_variation = self._is_result_variation(row.a, b, row.b.call)
            elif row.b:
                is_optional = not row.a or row.a.index in self._omitted_indexes or row.a.index in self._replaced_indexes
                is_variation = is_optional and remaining_counts[_get_call_key(row.b)] > 0
                remaining_counts[_get_call_key(row.b)] -= is_variation
            else:
                # A repeat that replaced a call, such as the test command, does not account for omitting it.
                is_variation = row.a is not None and row.a.index in self._omitted_indexes
            if is_variation:
                row_indexes.add(row_index)
        return row_indexes

    def _is_result_variation(self, original: NormalizedCall, b: NormalizedTrace, call: Call) -> bool:
        repeat_results = [
            trace.normalize_result(repeated_call)
            for trace, repeated_call in self._repeated_calls[original.index]
            if repeated_call.outcome == call.outcome
        ]
        result = b.normalize_result(call)
        if result in repeat_results:
            return True
        if len(repeat_results) < 2 or call.outcome != original.call.outcome:
            return False
        # Timestamps and process ids never repeat, so B may differ in a number that differs in every baseline run.
        # The numbers are the parts at odd indexes.
        parts, *baseline_splits = map(
            _NUMBER_PATTERN.split, (result, self._a.normalize_result(original.call), *repeat_results)
        )
        return all(len(split) == len(parts) for split in baseline_splits) and all(
            part in baseline_parts or (index % 2 == 1 and len(set(baseline_parts)) == len(baseline_parts))
            for index, (part, *baseline_parts) in enumerate(zip(parts, *baseline_splits, strict=True))
        )


def _has_same_arguments(row: AlignedRow) -> bool:
    return row.status != "args" and not row.changed_keys


def _get_call_key(item: NormalizedCall) -> tuple[bytes, str]:
    return item.identity, item.call.outcome
