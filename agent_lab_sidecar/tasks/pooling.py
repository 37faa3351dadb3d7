"""The pools of every task in a store, cached until a run, a checks file or a start state changes."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from weakref import WeakKeyDictionary

from ..analysis.matrix import VariantTotal, compute_pooled_totals
from ..analysis.pools import Pool, TaskConditions, split_into_pools
from ..common.errors import LabError
from ..grading.status_cache import StatusTable, get_status_table
from ..records.summary import RunSummary
from ..store.check_files import read_checks
from ..store.file_signatures import UNSTABLE, get_stable_signature
from ..store.index import RunIndex
from ..workspace.start_states import StartStates


class PoolTable:
    """The pools of the runs in `statuses`, which belong to `index`. Each task's are computed at their first use."""

    def __init__(self, index: RunIndex, statuses: StatusTable) -> None:
        self.statuses = statuses
        self._store, self._start_states = index.store, StartStates(index)
        self._pools: dict[str, dict[str, list[Pool]]] = {}
        self._baselines: dict[str, RunSummary] = {}
        self._lock = threading.Lock()

    def get_pools(self, task_key: str) -> dict[str, list[Pool]]:
        """Return the pools of `task_key` by variant, sorted by variant."""
        with self._lock:
            if task_key not in self._pools:
                runs = self.statuses.listing.by_task.get(task_key, [])
                start_states, start_state = self._start_states.identify_states(runs)
                conditions = TaskConditions(start_state, self._find_definition(task_key, runs), start_states)
                groups = defaultdict(list)
                for run in runs:
                    groups[run.variant].append(run)
                self._pools[task_key] = {key: split_into_pools(groups[key], conditions) for key in sorted(groups)}
            return self._pools[task_key]

    def get_baseline(self, task_key: str) -> RunSummary:
        """Return the run that replays of `task_key` start from."""
        with self._lock:
            if task_key not in self._baselines:
                self._baselines[task_key] = self._start_states.select_baseline(self.statuses.listing.by_task[task_key])
            return self._baselines[task_key]

    def compute_totals(self, task_keys: Iterable[str]) -> list[VariantTotal]:
        """Return each variant's total over the current pools of `task_keys`."""
        return compute_pooled_totals(map(self.get_pools, task_keys), self.statuses.statuses)

    @cached_property
    def totals(self) -> list[VariantTotal]:
        """Each variant's total over all tasks."""
        return self.compute_totals(self.statuses.listing.by_task)

    def _find_definition(self, task_key: str, runs: list[RunSummary]) -> str | None:
        """Return the definition that the checks file has, if a run has it too, and otherwise the newest run's."""
        definitions = list(dict.fromkeys(run.definition for run in runs if run.definition))
        try:
            preferred = read_checks(self._store, task_key).definition if definitions[1:] else None
        except LabError:
            preferred = None
        return preferred if preferred in definitions else next(iter(definitions), None)


_tables: WeakKeyDictionary[RunIndex, tuple[int, PoolTable]] = WeakKeyDictionary()


def get_pool_table(index: RunIndex) -> PoolTable:
    """Return the current pools and statuses of the runs in `index`."""
    # Start states are written by renaming, which changes the signature of their directory.
    signature, statuses = get_stable_signature(index.store.start_states_directory), get_status_table(index)
    cached = _tables.get(index)
    if not cached or signature == UNSTABLE or cached[0] != signature or cached[1].statuses is not statuses:
        cached = _tables[index] = signature, PoolTable(index, statuses)
    return cached[1]
