"""Search, filter and age functions for lists of runs, tasks and sessions."""

import time
from collections.abc import Callable, Sequence

from ..common.errors import InvalidInputError
from ..records.keys import Variant
from ..records.summary import RunSummary


def split_search_terms(search: str) -> list[str]:
    """Return the case-folded words of `search`."""
    return search.casefold().split()


def build_matcher(search: str) -> Callable[..., bool] | None:
    """Return a case-insensitive predicate for texts that contain all terms of `search`, or None if it has none."""
    terms = split_search_terms(search)

    def contains_all_terms(*texts: str) -> bool:
        return all(map(" ".join(texts).casefold().__contains__, terms))

    return contains_all_terms if terms else None


def get_age_ms(updated_at: int) -> int | None:
    """Return the milliseconds since the Unix time `updated_at` (in milliseconds), or None if that is 0."""
    return max(0, time.time_ns() // 1_000_000 - updated_at) if updated_at else None


def filter_by_variant(runs: Sequence[RunSummary], variant: str) -> list[RunSummary]:
    """Return the `runs` of `variant`, which need not be canonical: it may include `#standard` or omit `@default`."""
    if exact_matches := [run for run in runs if run.variant == variant]:
        return exact_matches
    try:
        canonical_key = Variant.parse(variant).key
    except InvalidInputError:
        return []
    return [run for run in runs if run.variant == canonical_key]
