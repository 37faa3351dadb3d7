"""Divides the runs of a matrix cell into pools, whose runs may add up to one rate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..common.hashing import compute_hex_digest
from ..records.summary import RunSummary

Condition = Literal["start-state", "definition", "instructions", "settings"]


class TaskConditions(NamedTuple):
    """The start state and the definition that a task currently has."""

    start_state: str | None = None
    definition: str | None = None
    start_states: Mapping[str, str] = frozendict()
    """The start state of each run that has a known one, by run id."""


class Pool(NamedTuple):
    """Runs of one task and variant that ran under the same conditions, newest first."""

    key: str
    runs: list[RunSummary]
    differences: tuple[Condition, ...]
    """How the conditions differ from the task's current ones. Only a pool without differences is the cell's rate."""


@dataclass
class _InstructionGroup:
    digest: str | None = None
    on_demand: dict[str, str] = field(default_factory=dict)
    runs: list[RunSummary] = field(default_factory=list)


def split_into_pools(runs: Sequence[RunSummary], task: TaskConditions) -> list[Pool]:
    """Return the pools of `runs`, which are one variant's runs of `task`, newest first. The current pool is first.

    A run with an unknown start state or definition counts as having the task's.
    """
    groups: dict[tuple[str | None, str | None], list[RunSummary]] = {}
    for run in runs:
        conditions = task.start_states.get(run.id, task.start_state), run.definition or task.definition
        groups.setdefault(conditions, []).append(run)
    pools: list[Pool] = []
    reference: _InstructionGroup | None = None
    current_conditions = task.start_state, task.definition
    for start_state, definition in sorted(groups, key=lambda conditions: conditions != current_conditions):
        for group in _group_by_instructions(groups[start_state, definition]):
            reference = reference or group
            differs: dict[Condition, bool] = {
                "start-state": start_state != task.start_state,
                "definition": definition != task.definition,
                "instructions": not _is_compatible(reference, group.digest, group.on_demand),
            }
            differences = tuple(condition for condition, is_different in differs.items() if is_different)
            pools.append(Pool(_build_key(group.runs, pools), group.runs, differences))
    return pools


def split_by_settings(pools: Sequence[Pool]) -> list[Pool]:
    """Return `pools`, each divided further by tools, system prompt and sandbox."""
    parts: list[Pool] = []
    for pool in pools:
        groups: dict[str, list[RunSummary]] = {}
        for run in pool.runs:
            groups.setdefault(run.settings_digest, []).append(run)
        for index, runs in enumerate(groups.values()):
            differences = (*pool.differences, "settings") if index else pool.differences
            parts.append(Pool(_build_key(runs, parts), runs, differences))
    return parts


def have_same_configuration(a: RunSummary, b: RunSummary) -> bool:
    """Return whether `a` and `b` have the same settings, and no known difference in definition or instructions."""
    if a.settings_digest != b.settings_digest or (a.definition and b.definition and a.definition != b.definition):
        return False
    return len(_group_by_instructions([a, b])) == 1


def _build_key(runs: Sequence[RunSummary], other_pools: Sequence[Pool]) -> str:
    """Return the newest fingerprint in `runs`, with a suffix if that is already the key of one of `other_pools`."""
    key = runs[0].fingerprint
    return f"{key}-{compute_hex_digest(runs[-1].id)[:6]}" if any(pool.key == key for pool in other_pools) else key


def _group_by_instructions(runs: Sequence[RunSummary]) -> list[_InstructionGroup]:
    """Return the groups of `runs` whose instructions do not contradict each other, the most recently used first.

    Unknown instructions contradict nothing. A run that fits several groups joins that of the latest run before it.
    """
    if len({(run.instructions_digest, run.on_demand_digests) for run in runs}) == 1:
        return [_InstructionGroup(runs[0].instructions_digest, _parse_digests(runs[0]), list(runs))]
    groups: list[_InstructionGroup] = []
    for run in reversed(runs):
        digest, on_demand = run.instructions_digest, _parse_digests(run)
        index = next((index for index, group in enumerate(groups) if _is_compatible(group, digest, on_demand)), None)
        groups.insert(0, group := _InstructionGroup() if index is None else groups.pop(index))
        group.digest = group.digest or digest
        group.on_demand |= on_demand
        group.runs.append(run)
    for group in groups:
        group.runs.reverse()
    return groups


def _parse_digests(run: RunSummary) -> dict[str, str]:
    return dict(pair.partition(":")[::2] for pair in run.on_demand_digests.split())


def _is_compatible(group: _InstructionGroup, digest: str | None, on_demand: Mapping[str, str]) -> bool:
    if group.digest and digest and group.digest != digest:
        return False
    return all(group.on_demand.get(name, text_digest) == text_digest for name, text_digest in on_demand.items())
