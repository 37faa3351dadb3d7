"""Aligns sibling calls. Their order within a step is significant only if their accesses conflict."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

from ..records.dsh_tools import get_tool_access, has_access_conflict
from .align import MAX_EXACT_CALLS, align_calls
from .anchors import count_shared_ngrams
from .normalized_calls import NormalizedCall
from .scoring import compute_pair_score

type CallPair = tuple[NormalizedCall | None, NormalizedCall | None]
type _Matching = dict[NormalizedCall, NormalizedCall]
"""For each paired call of either run, its counterpart in the other run."""

_REMATCH_RADIUS = 50
_MAX_REMATCH_CELLS = 10_000


def align_siblings(a: Sequence[NormalizedCall], b: Sequence[NormalizedCall]) -> list[CallPair]:
    """Return every call of `a` and `b` once, paired with its counterpart or with None."""
    if not (a and b):
        return [(x, None) for x in a] + [(None, y) for y in b]
    if [x.equivalence_class for x in a] == [y.equivalence_class for y in b]:
        return list(zip(a, b, strict=True))
    # Ordering the two sides makes tie-breaking independent of which run is A.
    if _sorts_before(a, b):
        left, right, matching = _find_best_matching(a, b)
    else:
        right, left, matching = _find_best_matching(b, a)

    pairs: list[CallPair] = []
    remaining = iter(right)
    for x in left:
        if (counterpart := matching.get(x)) is not None:
            while (y := next(remaining)) is not counterpart:
                pairs.append((None, y))
        pairs.append((x, counterpart))
    return pairs + [(None, y) for y in remaining]


def _sorts_before(a: Sequence[NormalizedCall], b: Sequence[NormalizedCall]) -> bool:
    if len(a) != len(b):
        return len(a) < len(b)
    x, y = next((x, y) for x, y in zip(a, b, strict=True) if x.equivalence_class != y.equivalence_class)
    return (x.identity, x.call.outcome, x.call.result) < (y.identity, y.call.outcome, y.call.result)


def _find_best_matching(
    a: Sequence[NormalizedCall], b: Sequence[NormalizedCall]
) -> tuple[list[NormalizedCall], list[NormalizedCall], _Matching]:
    """Return `a` and `b`, possibly reordered within their steps, and the matching between them."""
    steps_a, steps_b = list(_iter_multi_call_steps(a)), list(_iter_multi_call_steps(b))
    orderings = [(list(a), list(b))]
    if steps_a or steps_b:
        # Sorting undoes any permutation within steps, but misaligns runs that group the same calls differently.
        orderings.insert(0, (_sort_steps(a, steps_a), _sort_steps(b, steps_b)))
        if max(len(a), len(b)) > MAX_EXACT_CALLS:
            orderings = [max(orderings, key=lambda sides: _estimate_overlap(*sides))]
    results = [(left, right, _build_matching(left, right, steps_a, steps_b)) for left, right in orderings]
    if len(results) == 1:
        return results[0]
    return max(results, key=lambda result: sum(starmap(compute_pair_score, result[2].items())))


def _sort_steps(items: Sequence[NormalizedCall], steps: list[slice]) -> list[NormalizedCall]:
    ordered = list(items)
    for step in steps:
        ordered[step] = _sort_canonically(ordered[step])
    return ordered


def _estimate_overlap(a: list[NormalizedCall], b: list[NormalizedCall]) -> int:
    return count_shared_ngrams([x.equivalence_class for x in a], [y.equivalence_class for y in b], 6)


def _iter_multi_call_steps(items: Sequence[NormalizedCall]) -> Iterator[slice]:
    """Yield the slice of `items` for each step that has several calls. Step 0 means that the step is unknown."""
    start = end = 0
    for index, (x, y) in enumerate(pairwise([item.call for item in items])):
        if x.step == y.step != 0 and x.turn == y.turn and x.agent == y.agent:
            if index >= end:
                if end:
                    yield slice(start, end)
                start = index
            end = index + 2
    if end:
        yield slice(start, end)


def _build_matching(
    left: list[NormalizedCall], right: list[NormalizedCall], steps_a: list[slice], steps_b: list[slice]
) -> _Matching:
    """Match `left` with `right`, and reorder their steps in place so that paired calls have the same order."""
    matching: _Matching = {}
    for i, j in align_calls(left, right):
        matching[left[i]], matching[right[j]] = right[j], left[i]
    # The order of a step may be suboptimal for calls that changed, or that the other run made sequentially.
    for side, steps, other_side in ((left, steps_a, right), (right, steps_b, left)):
        if steps and _rematch_steps(side, steps, other_side, matching):
            # A step may have released a call that an earlier step can use.
            _rematch_steps(side, steps[::-1], other_side, matching)
    return matching


def _rematch_steps(
    side: list[NormalizedCall], steps: list[slice], other_side: list[NormalizedCall], matching: _Matching
) -> bool:
    """Rematch each of `steps` with the calls between its neighbors' counterparts. Return whether any changed."""
    indexes = {item: index for index, item in enumerate(other_side)}
    matched_indexes = [indexes[matching[item]] for item in side if item in matching]
    changed = False
    for step in steps:
        step_indexes = [indexes[matching[item]] for item in side[step] if item in matching]
        if not step_indexes or all(
            item in matching and matching[item].equivalence_class == item.equivalence_class for item in side[step]
        ):
            continue
        lower = bisect_left(matched_indexes, step_indexes[0])
        upper = lower + len(step_indexes)
        start = max(matched_indexes[lower - 1] + 1 if lower else 0, step_indexes[0] - _REMATCH_RADIUS)
        next_matched_index = matched_indexes[upper] if upper < len(matched_indexes) else len(other_side)
        end = min(next_matched_index, step_indexes[-1] + _REMATCH_RADIUS)
        is_within_limit = len(side[step]) * (end - start) <= _MAX_REMATCH_CELLS
        if is_within_limit and (reordered := _rematch_step(side[step], other_side[start:end], matching, indexes)):
            side[step], changed = reordered, True
            matched_indexes[lower:upper] = [indexes[matching[item]] for item in reordered if item in matching]
    return changed


def _sort_canonically(step: list[NormalizedCall]) -> list[NormalizedCall]:
    """Return `step` in Foata normal form, where each call is as early as its conflicts allow.

    All equivalent orders of a step have the same normal form.
    """
    access_levels: dict[str | None, int] = {}
    write_levels: dict[str | None, int] = {}
    max_access_level = max_write_level = 0
    levels = {}
    for item in step:
        access = get_tool_access(item.call.name, item.args)
        writes, target = access.writes, access.target
        conflicts, max_level = (access_levels, max_access_level) if writes else (write_levels, max_write_level)
        level = 1 + (max_level if target is None else max(conflicts.get(target, 0), conflicts.get(None, 0)))
        levels[item] = level
        access_levels[target], max_access_level = max(access_levels.get(target, 0), level), max(max_access_level, level)
        if writes:
            write_levels[target], max_write_level = level, max(max_write_level, level)
    return sorted(step, key=lambda item: (levels[item], item.identity, item.equivalence_class))


def _rematch_step(
    step: list[NormalizedCall], window: list[NormalizedCall], matching: _Matching, indexes: dict[NormalizedCall, int]
) -> list[NormalizedCall] | None:
    """Greedily match `step` with the other run's calls in `window`, in any order that preserves its conflicts.

    If the score increases, update `matching` and return the reordered step. Otherwise return None.
    """
    candidates = [(score, x, y) for x in step for y in window if (score := compute_pair_score(x, y))]
    accesses = {x: get_tool_access(x.call.name, x.args) for x in step}
    selected: _Matching = {}
    used_calls = set()
    score_change = -sum(compute_pair_score(x, matching[x]) for x in step if x in matching)
    for score, x, y in sorted(candidates, key=lambda candidate: -candidate[0]):
        if x in selected or y in used_calls:
            continue
        inversions = (other for other in selected if (other.index < x.index) != (indexes[selected[other]] < indexes[y]))
        if not any(has_access_conflict(accesses[x], accesses[other]) for other in inversions):
            selected[x] = y
            used_calls.add(y)
            score_change += score
    if score_change <= 0:
        return None
    for x in step:
        if x in matching:
            del matching[matching.pop(x)]
    for x, y in selected.items():
        matching[x], matching[y] = y, x
    ordered = iter(sorted(selected, key=lambda x: indexes[selected[x]]))
    return [next(ordered) if x in selected else x for x in step]
