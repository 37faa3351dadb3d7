"""Needleman-Wunsch alignment of two sequences of calls."""

from collections.abc import Sequence

from .anchors import IndexPair, find_anchors
from .normalized_calls import NormalizedCall
from .scoring import compute_pair_score
lazy from .align_numpy import align_with_numpy

MAX_EXACT_CALLS = 1000
"""Up to this many calls per side, no heuristic is used that could miss the optimal alignment."""
MAX_PYTHON_CELLS = 2500
"""Up to this table size, importing and calling NumPy costs more time than it saves."""


def align_calls(a: Sequence[NormalizedCall], b: Sequence[NormalizedCall]) -> list[IndexPair]:
    """Return the indexes in `a` and `b` of the paired calls, increasing on both sides."""
    anchors = []
    if max(len(a), len(b)) > MAX_EXACT_CALLS:
        anchors = find_anchors([x.equivalence_class for x in a], [y.equivalence_class for y in b])
    pairs = []
    start_a = start_b = 0
    for i, j in [*anchors, (len(a), len(b))]:
        if i > start_a and j > start_b:
            pairs += [(start_a + x, start_b + y) for x, y in _align_segment(a[start_a:i], b[start_b:j])]
        pairs.append((i, j))
        start_a, start_b = i + 1, j + 1
    return pairs[:-1]


def _align_segment(a: Sequence[NormalizedCall], b: Sequence[NormalizedCall]) -> list[IndexPair]:
    """Pair the common prefix and suffix directly, and search only the calls between them."""
    start, end_a, end_b = 0, len(a), len(b)
    while start < end_a and start < end_b and a[start].equivalence_class == b[start].equivalence_class:
        start += 1
    while start < end_a and start < end_b and a[end_a - 1].equivalence_class == b[end_b - 1].equivalence_class:
        end_a, end_b = end_a - 1, end_b - 1
    if (end_a - start) * (end_b - start) <= MAX_PYTHON_CELLS:
        middle_pairs = _align_in_python(a[start:end_a], b[start:end_b])
    else:
        middle_pairs = align_with_numpy(a[start:end_a], b[start:end_b])
    return [
        *zip(range(start), range(start), strict=True),
        *[(start + i, start + j) for i, j in middle_pairs],
        *zip(range(end_a, len(a)), range(end_b, len(b)), strict=True),
    ]


def _align_in_python(a: Sequence[NormalizedCall], b: Sequence[NormalizedCall]) -> list[IndexPair]:
    table = [[0] * (len(b) + 1)]
    for x in a:
        previous_row, tool_name, best_score = table[-1], x.call.name, 0
        row = [0]
        for j, y in enumerate(b):
            if previous_row[j + 1] > best_score:
                best_score = previous_row[j + 1]
            if y.call.name == tool_name and (diagonal_score := previous_row[j] + compute_pair_score(x, y)) > best_score:
                best_score = diagonal_score
            row.append(best_score)
        table.append(row)
    pairs = []
    i, j = len(a), len(b)
    while i and j:
        if table[i][j] == table[i - 1][j]:
            i -= 1
        elif table[i][j] == table[i][j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            pairs.append((i, j))
    return pairs[::-1]
