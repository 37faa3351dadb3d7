"""Finds the calls and file changes that distinguish the failing runs of a matrix cell from its passing runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Literal

from ..records.run import FAILURE_OUTCOMES, Run
from ..records.settings import CompareSettings
from .normalized_calls import NormalizedCall, NormalizedTrace
from .results import FailureFeature, FailureFeatures

MIN_FREQUENCY_DIFFERENCE = 0.5
"""The minimum difference between the fractions of passing and of failing runs that have a feature."""
MAX_FEATURES = 20

type _FeatureKind = Literal["file", "failed-call", "tool", "call"]
type _Feature = tuple[_FeatureKind, str, bytes | str]
"""The kind, the tool name or path, and the call identity or change kind."""
_KIND_ORDER: tuple[_FeatureKind, ...] = ("file", "failed-call", "tool", "call")


def find_failure_features(passing: Sequence[Run], failing: Sequence[Run], settings: CompareSettings) -> FailureFeatures:
    """Return the features whose frequency differs most between the runs in `passing` and those in `failing`."""
    calls_by_identity: dict[bytes, NormalizedCall] = {}
    groups = (passing, failing)
    passing_counts, failing_counts = (
        Counter(feature for run in runs for feature in set(_iter_features(run, settings, calls_by_identity)))
        for runs in groups
    )
    totals_with_files = [sum(run.files.changes is not None for run in runs) for runs in groups]
    ranked = []
    for feature in passing_counts.keys() | failing_counts.keys():
        kind, name, value = feature
        passing_total, failing_total = totals_with_files if kind == "file" else (len(passing), len(failing))
        if not (passing_total and failing_total):
            continue
        passing_count, failing_count = passing_counts[feature], failing_counts[feature]
        difference = abs(passing_count / passing_total - failing_count / failing_total)
        if difference >= MIN_FREQUENCY_DIFFERENCE - 1e-9:
            detail = calls_by_identity[value].format_preview() if isinstance(value, bytes) else value
            sort_key = (-round(difference, 9), _KIND_ORDER.index(kind), name, detail, passing_count)
            result = FailureFeature(kind, name, detail, passing_count, failing_count, passing_total, failing_total)
            ranked.append((sort_key, result))
    ranked.sort(key=itemgetter(0))
    return FailureFeatures(len(passing), len(failing), tuple(result for _, result in ranked[:MAX_FEATURES]))


def _iter_features(
    run: Run, settings: CompareSettings, calls_by_identity: dict[bytes, NormalizedCall]
) -> Iterator[_Feature]:
    """Yield the features of `run`, and add the first call with each identity to `calls_by_identity`."""
    for change in run.files.changes or ():
        yield "file", change.path, change.kind
    for item in NormalizedTrace(run, settings).normalize_calls():
        calls_by_identity.setdefault(item.identity, item)
        yield "tool", item.call.name, ""
        yield "call", item.call.name, item.identity
        if item.call.outcome in FAILURE_OUTCOMES:
            yield "failed-call", item.call.name, item.identity
