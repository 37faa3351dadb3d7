"""Searches full prompts, of which a run's summary contains only a prefix."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import batched

from ..common.errors import LabError
from ..records.summary import RunSummary
from ..store.file_signatures import UNSTABLE
from ..store.index import RunIndex, RunListing
from .search import split_search_terms

_READ_BATCH_SIZE = 500


def search_full_prompts(
    index: RunIndex, listing: RunListing, runs: Iterable[RunSummary], search: str
) -> dict[str, str]:
    """Return, by run id, the terms of `search` in the full prompt of each of `runs` whose summary truncates it.

    `index` caches the prompts for the next search. Their total size may far exceed that of the summaries, so only one
    batch is in memory at a time.
    """
    if not (truncated_runs := [run for run in runs if run.prompt.endswith("…")]):
        return {}
    cache, terms = index.open_cache("prompts", tuple[int, str]), split_search_terms(search)

    def match_terms(entry: tuple[int, str]) -> tuple[int, str]:
        signature, prompt = entry
        return signature, " ".join(filter(prompt.casefold().__contains__, terms))

    cached_matches = cache.load_mapped(match_terms)
    cache.save((), removed=cached_matches.keys() - {run.id for run in listing.runs})
    matches, uncached_runs = {}, []
    for run in truncated_runs:
        signature, matched_terms = cached_matches.get(run.id, (UNSTABLE, ""))
        if signature == listing.get_signature(run.id) != UNSTABLE:
            matches[run.id] = matched_terms
        else:
            uncached_runs.append(run)
    for batch in batched(uncached_runs, _READ_BATCH_SIZE, strict=False):
        rows = []
        for run in batch:
            with suppress(LabError):  # The file changed after `listing` was built; the next listing reports it.
                signature = listing.get_signature(run.id)
                entry = signature, index.store.read_run(run.id).prompt
                _, matches[run.id] = match_terms(entry)
                rows.append((run.id, run.task_key, signature, entry))
        cache.save(rows)
    return matches
