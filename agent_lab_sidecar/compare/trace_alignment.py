"""Aligns two traces as trees: nested calls are aligned under their parents."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from ..records.run import Run
from .normalized_calls import NormalizedCall, NormalizedTrace, assign_equivalence_classes, classify_call_pair
from .results import RowStatus
from .step_alignment import CallPair, align_siblings

CODE_TOOL = "run_code"


class AlignedRow(msgspec.Struct, gc=False):
    """A pair of calls, or a call that only one run made. `parent` is the index of the row that it is nested under."""

    status: RowStatus
    a: NormalizedCall | None
    b: NormalizedCall | None
    depth: int
    parent: int | None
    changed_keys: tuple[str, ...]


def has_only_top_level_calls(run: Run) -> bool:
    """Return whether the format of `run` omitted its nested calls. Those of the other run would all appear added."""
    return run.nested_unknown and run.session.source == "dsh-agent-lab"


def should_flatten_code_calls(run: Run, other_run: Run) -> bool:
    """Return whether `run` made all its calls in code mode (the `ptc` preset) and `other_run` made none.

    If their calls were aligned under their parents, no two could be paired.
    """
    return (
        all(call.name == CODE_TOOL for call in run.trace if not call.parent)
        and any(call.parent for call in run.trace)
        and not any(call.name == CODE_TOOL for call in other_run.trace)
    )


def align_traces(a: NormalizedTrace, b: NormalizedTrace) -> list[AlignedRow]:
    """Return the rows of the alignment of `a` with `b`, in depth-first order."""
    cache: dict[bytes, NormalizedCall] = {}
    items_a = a.normalize_calls(cache)
    items_b = b.normalize_calls(cache if a.normalizer.context == b.normalizer.context else None)
    if has_only_top_level_calls(a.run) or has_only_top_level_calls(b.run):
        items_a, items_b = ([item for item in items if item.call.parent is None] for items in (items_a, items_b))
    assign_equivalence_classes([(a, items_a), (b, items_b)])
    roots_a, children_a = _build_call_tree(items_a, flatten_code=should_flatten_code_calls(a.run, b.run))
    roots_b, children_b = _build_call_tree(items_b, flatten_code=should_flatten_code_calls(b.run, a.run))

    rows: list[AlignedRow] = []
    stack: list[tuple[Iterator[CallPair], int | None]] = [(iter(align_siblings(roots_a, roots_b)), None)]
    while stack:
        pairs, parent_index = stack[-1]
        depth = len(stack) - 1
        for x, y in pairs:
            if x is not None and y is not None:
                status, changed_keys = classify_call_pair(a, x, b, y)
            else:
                status, changed_keys = "added" if x is None else "missing", ()
            rows.append(AlignedRow(status, x, y, depth, parent_index, changed_keys))
            if x in children_a or y in children_b:
                stack.append((iter(align_siblings(children_a.get(x, []), children_b.get(y, []))), len(rows) - 1))
                break
        else:
            stack.pop()
    return rows


def _build_call_tree(
    items: list[NormalizedCall], *, flatten_code: bool
) -> tuple[list[NormalizedCall], dict[NormalizedCall | None, list[NormalizedCall]]]:
    """Return the top-level calls, and the children of each call.

    With `flatten_code`, the calls that a `run_code` call made become its siblings.
    """
    if not any(item.call.parent for item in items):
        return items, {}
    parents_by_id: dict[str | None, NormalizedCall | None] = {}
    children: defaultdict[NormalizedCall | None, list[NormalizedCall]] = defaultdict(list)
    for item in items:
        parent = parents_by_id.get(item.call.parent)
        children[parent].append(item)
        parents_by_id[item.call.call_id] = parent if flatten_code and item.call.name == CODE_TOOL else item
    roots = children.pop(None, [])
    for siblings in children.values():
        siblings.sort(key=lambda item: item.call.agent)  # The agents of a workflow run concurrently.
    return roots, children
