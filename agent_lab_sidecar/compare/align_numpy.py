"""Alignment of long segments. NumPy fills the dynamic programming table in blocks of rows."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from operator import attrgetter, itemgetter

import numpy as np
from numpy.typing import NDArray

from .anchors import IndexedFeatures, IndexPair, chain_unique_matches, iter_indexed_ngrams
from .normalized_calls import NormalizedCall
from .scoring import SAME_ARGUMENTS_SCORE, SAME_RESULT_SCORE, SAME_TOOL_SCORE, compute_word_weight

MAX_FULL_SEARCH_CELLS = 64_000_000
"""A larger table is searched only in a band around each likely path."""
BAND_RADIUS = 400
MAX_SAMPLED_CALLS = 4000
ROWS_PER_BLOCK = 64

type _CodesBySide = list[NDArray[np.unsignedinteger]]


def align_with_numpy(a: Sequence[NormalizedCall], b: Sequence[NormalizedCall]) -> list[IndexPair]:
    """Return the indexes in `a` and `b` of the paired calls. The result is optimal up to `MAX_FULL_SEARCH_CELLS`."""
    scores = _ScoreMatrix(a, b)
    if len(a) * len(b) <= MAX_FULL_SEARCH_CELLS:
        return _search_band(scores, [], len(b))[1]
    # Unrelated runs align along the diagonal, runs with similar phases as their samples do, and related runs along
    # their unique matches.
    stride = max(len(a), len(b)) // MAX_SAMPLED_CALLS + 1
    sampled_path = [(i * stride, j * stride) for i, j in align_with_numpy(a[::stride], b[::stride])]
    guide_paths = [[], sampled_path, chain_unique_matches(_iter_features(a), _iter_features(b))]
    return max((_search_band(scores, path, BAND_RADIUS) for path in guide_paths), key=itemgetter(0))[1]


def _iter_features(calls: Sequence[NormalizedCall]) -> IndexedFeatures:
    return chain(
        ((word, index) for index, item in enumerate(calls) for word in item.get_words()),
        iter_indexed_ngrams([item.identity for item in calls], 8),
        iter_indexed_ngrams([item.call.name for item in calls], 24),
    )


class _ScoreMatrix:
    """The vectorized form of `compute_pair_score`, with a row per call of `a` and a column per call of `b`."""

    def __init__(self, a: Sequence[NormalizedCall], b: Sequence[NormalizedCall]) -> None:
        self.row_count, self.column_count = len(a), len(b)

        def encode_attribute(attribute: str) -> _CodesBySide:
            codes: dict[Hashable, int] = {}
            get_value = attrgetter(attribute)
            sides = [[codes.setdefault(value, len(codes)) for value in map(get_value, side)] for side in (a, b)]
            return [np.array(side, np.min_scalar_type(len(codes))) for side in sides]

        self._tool_codes = encode_attribute("call.name")
        self._identity_codes = encode_attribute("identity")
        self._class_codes = encode_attribute("equivalence_class")
        weights_a, weights_b = (np.array([compute_word_weight(item) for item in side], np.int16) for side in (a, b))
        # There are few distinct weights, and copying a row is faster than computing it.
        distinct_weights, self._weight_row_indexes = np.unique(weights_a, return_inverse=True)
        self._weights = np.minimum(distinct_weights[:, None], weights_b)

        columns_by_word: defaultdict[bytes, list[int]] = defaultdict(list)
        for column, item in enumerate(b):
            for word in item.get_words():
                columns_by_word[word].append(column)
        # For a frequent word, adding a dense row of flags is faster than incrementing its columns individually.
        self._dense_flags: dict[bytes, NDArray[np.uint8]] = {}
        self._sparse_columns: dict[bytes, NDArray[np.intp]] = {}
        for word in columns_by_word.keys() & chain.from_iterable(item.get_words() for item in a):
            if len(columns_by_word[word]) * 32 > len(b):
                self._dense_flags[word] = np.zeros(len(b), np.uint8)
                self._dense_flags[word][columns_by_word[word]] = 1
            else:
                self._sparse_columns[word] = np.array(columns_by_word[word], np.intp)
        self._a = a
        self._count_buffer = np.zeros((ROWS_PER_BLOCK, len(b)), np.uint8)

    def compute_block(self, rows: slice, columns: slice) -> NDArray[np.int16]:
        """Return the pair scores in `rows` and `columns`. `rows` spans at most `ROWS_PER_BLOCK` rows."""
        calls = self._a[rows]
        shared_word_counts = self._count_buffer[: len(calls), columns]
        shared_word_counts[:] = 0
        row_offsets, sparse_columns = [], []
        for row_index, (item, row) in enumerate(zip(calls, shared_word_counts, strict=True)):
            for word in item.get_words():
                if word in self._dense_flags:
                    row += self._dense_flags[word][columns]
                elif word in self._sparse_columns:
                    row_offsets.append(row_index * self.column_count)
                    sparse_columns.append(self._sparse_columns[word])
        if sparse_columns:
            flat_indexes = np.repeat(row_offsets, list(map(len, sparse_columns))) + np.concatenate(sparse_columns)
            np.add.at(self._count_buffer.reshape(-1), flat_indexes, np.uint8(1))

        def compare_codes(codes: _CodesBySide) -> NDArray[np.bool_]:
            return np.equal(codes[0][rows, None], codes[1][columns])

        scores: NDArray[np.int16] = self._weights[self._weight_row_indexes[rows], columns]
        scores *= shared_word_counts
        scores += SAME_TOOL_SCORE
        scores *= compare_codes(self._tool_codes)
        if (same_arguments := compare_codes(self._identity_codes)).any():
            scores += same_arguments * np.int16(SAME_ARGUMENTS_SCORE)
            scores += compare_codes(self._class_codes) * np.int16(SAME_RESULT_SCORE)
        return scores


def _search_band(scores: _ScoreMatrix, guide_path: list[IndexPair], radius: int) -> tuple[int, list[IndexPair]]:
    """Return the score and the pairs of the best path within `radius` calls of the line through `guide_path`.

    The traceback stores two bits per cell.
    """
    row_count, column_count = scores.row_count, scores.column_count
    guide_rows, guide_columns = zip((-1, -1), *guide_path, (row_count, column_count), strict=True)
    first_rows = np.arange(0, row_count, ROWS_PER_BLOCK)
    # The band has the same width along both axes.
    row_radius = radius * min(row_count / column_count, 1) if radius < column_count else row_count
    starts = np.minimum(
        np.interp(first_rows, guide_rows, guide_columns) - radius,
        np.interp(first_rows - row_radius, guide_rows, guide_columns),
    )
    ends = np.maximum(
        np.interp(first_rows + ROWS_PER_BLOCK + row_radius, guide_rows, guide_columns),
        np.interp(first_rows + ROWS_PER_BLOCK, guide_rows, guide_columns) + radius,
    )
    start_columns, end_columns = (bounds.clip(0, column_count).astype(int).tolist() for bounds in (starts, ends))

    best_scores = np.zeros(column_count + 1, np.int64)
    previous_end = 0
    traceback_blocks = []
    for first_row, start, end in zip(first_rows.tolist(), start_columns, end_columns, strict=True):
        block = scores.compute_block(slice(first_row, first_row + ROWS_PER_BLOCK), slice(start, end))
        best_scores[previous_end : end + 1] = best_scores[previous_end]
        table = np.empty((len(block) + 1, end - start + 1), np.int64)
        table[0] = best_scores[start : end + 1]
        table[:, 0] = best_scores[start]
        table[1:, 1:] = block
        for diagonal, above, row in zip(table[:-1, :-1], table[:-1, 1:], table[1:, 1:], strict=True):
            row += diagonal
            np.maximum(row, above, out=row)
            np.fmax.accumulate(row, out=row)  # On int64 this is three times as fast as maximum.accumulate.
        best_scores[start : end + 1], previous_end = table[-1], end
        cells = table[1:, 1:]
        equals_above, equals_left = (
            np.packbits(cells == neighbors, axis=1).data for neighbors in (table[:-1, 1:], table[1:, :-1])
        )
        traceback_blocks.append((start, end, equals_above, equals_left))

    pairs = []
    i, j = row_count - 1, column_count - 1
    while i >= 0 and j >= 0:
        start, end, equals_above, equals_left = traceback_blocks[i // ROWS_PER_BLOCK]
        j = min(j, end - 1)
        byte_index, bit_mask = (i % ROWS_PER_BLOCK, (j - start) >> 3), 0x80 >> ((j - start) & 7)
        if j < start or equals_above[byte_index] & bit_mask:
            i -= 1
        elif equals_left[byte_index] & bit_mask:
            j -= 1
        else:
            pairs.append((i, j))
            i, j = i - 1, j - 1
    return int(best_scores[column_count]), pairs[::-1]
