"""Fast heuristics that find the corresponding parts of two long sequences."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from itertools import count, pairwise
from operator import itemgetter

type IndexPair = tuple[int, int]
type IndexedFeatures = Iterable[tuple[Hashable, int]]

_MIN_COVERAGE = 0.5
_MARGIN_PER_SKIPPED_VALUE = 3


def _iter_ngrams(values: Sequence[Hashable], length: int) -> Iterable[Hashable]:
    return zip(*(values[start:] for start in range(length)), strict=False)


def iter_indexed_ngrams(values: Sequence[Hashable], length: int) -> IndexedFeatures:
    """Return each n-gram of `length` consecutive `values` with its start index."""
    return zip(_iter_ngrams(values, length), count())


def count_shared_ngrams(left: Sequence[Hashable], right: Sequence[Hashable], length: int) -> int:
    """Return how many of the n-grams of `length` values in `right` also occur in `left`."""
    return sum(map(set(_iter_ngrams(left, length)).__contains__, _iter_ngrams(right, length)))


def _index_features(features: IndexedFeatures) -> dict[Hashable, int]:
    """Return the index of each feature, or -1 for a feature that occurs more than once."""
    indexes: dict[Hashable, int] = {}
    for feature, index in features:
        indexes[feature] = -1 if feature in indexes else index
    return indexes


def chain_unique_matches(left: IndexedFeatures, right: IndexedFeatures) -> list[IndexPair]:
    """Return the longest increasing chain of index pairs whose feature occurs once in `left` and once in `right`.

    The algorithm is patience sorting, as in patience diff.
    """
    right_indexes = _index_features(right)
    seeds = [
        (i, j) for feature, i in _index_features(left).items() if i >= 0 and (j := right_indexes.get(feature, -1)) >= 0
    ]
    seeds.sort(key=itemgetter(1), reverse=True)
    seeds.sort(key=itemgetter(0))
    tails: list[int] = []
    ranks = []
    for _, j in seeds:
        if not tails or j > tails[-1]:
            rank = len(tails)
            tails.append(j)
        else:
            tails[rank := bisect_left(tails, j)] = j
        ranks.append(rank)
    chain: list[IndexPair] = []
    expected_rank = len(tails) - 1
    for seed, rank in zip(reversed(seeds), reversed(ranks), strict=True):
        if rank == expected_rank:
            chain.append(seed)
            expected_rank -= 1
    return chain[::-1]


def find_anchors(left: Sequence[Hashable], right: Sequence[Hashable]) -> list[IndexPair]:
    """Return index pairs of equal values that can be fixed before the search.

    The list is empty unless `left` and `right` are mostly equal.
    """
    min_pair_count = _MIN_COVERAGE * min(len(left), len(right))
    if sum(map(set(right).__contains__, left)) < min_pair_count:
        return []
    for length in (3, 8, 20):  # The fewer distinct values there are, the longer an n-gram must be to be unique.
        pairs = [(-1, -1)]
        last_i = last_j = -1
        for i, j in chain_unique_matches(iter_indexed_ngrams(left, length), iter_indexed_ngrams(right, length)):
            for offset in range(length):
                if i + offset > last_i and j + offset > last_j:
                    last_i, last_j = pair = i + offset, j + offset
                    pairs.append(pair)
        if len(pairs) > min_pair_count:
            return _remove_pairs_near_gaps([*pairs, (len(left), len(right))])
        if length * count_shared_ngrams(left, right, length) + 1 <= min_pair_count:
            break  # Longer n-grams cannot increase the coverage.
    return []


def _remove_pairs_near_gaps(pairs: list[IndexPair]) -> list[IndexPair]:
    """Return `pairs` without its first and last element, which are sentinels, and without the pairs near a gap.

    A match that skips calls may lower the total score, so the search decides the pairs near it.
    """
    is_reliable = bytearray(b"\1") * len(pairs)
    for index, ((i, j), (next_i, next_j)) in enumerate(pairwise(pairs), 1):
        if (gap_length := abs(next_i - i - next_j + j)) > 1:
            margin = _MARGIN_PER_SKIPPED_VALUE * (gap_length - 1)
            start, end = max(index - margin, 0), min(index + margin, len(pairs))
            is_reliable[start:end] = bytes(end - start)
    return [pair for pair, reliable in zip(pairs[1:-1], is_reliable[1:-1], strict=True) if reliable]
