"""Finds the checks file that applies to a run, which may have another key than the run."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from ..common.errors import InvalidInputError, LabError
from ..common.messages import Message
from ..records.project import Project
from ..records.run import Run
from ..records.summary import RunSummary
from ..records.task_aliases import AliasMatch, list_alias_keys, match_alias
from ..records.task_identity import list_prompt_keys
from ..store.check_files import get_checks_path, read_checks, read_checks_bytes
from ..store.store import Store
lazy from ..workspace.task_assignment import TaskAssigner


class ChecksLookup:
    """Matches runs to the tasks in `stores`, which differ only in their checks directory, for one operation."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        self._projects: dict[str, Project | None] = {}

    def find_checks(self, run: Run, task_key: str | None) -> tuple[Store, str]:
        """Return the store that has the checks of `run`, and their key. `task_key` is the requested key.

        Raises InvalidInputError if there are checks that may or may not be those of `run`.
        """
        if task_key and (store := self._find_store(task_key)):
            return store, task_key
        key, prompt_keys = run.task_key, list_prompt_keys(run)
        if prompt_keys and not self._has_assigned_checks(key):
            matches = self._match_checks(prompt_keys, run.project)
            strongest = min(matches.values(), default=AliasMatch.NONE)
            keys = [key for key, match in matches.items() if match == strongest]
            has_tie = keys[1:] and strongest == AliasMatch.PROMPT and not set(keys) <= set(prompt_keys)
            if has_tie or (strongest == AliasMatch.AMBIGUOUS and keys != [key]):
                raise self.build_ambiguity_error(run.id, key, keys[-1] if keys[0] == key else keys[0])
            # Without any checks the run would pass, so those that its key names apply even if nothing matches.
            key = keys[0] if keys else key
        return self._find_store(key) or self._stores[0], key

    def match_run(self, run: RunSummary, task_key: str) -> AliasMatch:
        """Return how `run` matches `task_key`. It does not if another task's checks match it more strongly."""
        match = self._match_task(run.prompt_keys, run.project, task_key)
        if match in (AliasMatch.SAME_PROJECT, AliasMatch.NONE):
            return match
        if self._has_assigned_checks(run.task_key):
            return match if run.task_key == task_key else AliasMatch.NONE
        is_strongest = all(match <= other for other in self._match_checks(run.prompt_keys, run.project).values())
        return match if is_strongest else AliasMatch.NONE

    def build_ambiguity_error(self, run_id: str, run_task_key: str, task_key: str) -> InvalidInputError:
        """Return the error for the run `run_id` of `run_task_key`, which may also belong to `task_key`."""
        path = get_checks_path(self._find_store(task_key) or self._stores[0], task_key)
        return InvalidInputError(
            Message("tasks.project-ambiguous", run_id=run_id, run_task_key=run_task_key, task_key=task_key, path=path)
        )

    def _find_store(self, task_key: str) -> Store | None:
        return next((store for store in self._stores if read_checks_bytes(store, task_key) is not None), None)

    def _has_assigned_checks(self, task_key: str) -> bool:
        """Return whether `task_key` has checks in the store that assigned the runs' keys."""
        return _has_default_checks(self._stores[0]) and read_checks_bytes(self._stores[0], task_key) is not None

    def _match_checks(self, prompt_keys: Sequence[str], project: Project | None) -> dict[str, AliasMatch]:
        """Return the keys of the checks files that match a run with `prompt_keys` and `project`, in alias order."""
        keys = [key for key in list_alias_keys(prompt_keys, project) if self._find_store(key)]
        matches = {key: self._match_task(prompt_keys, project, key) for key in keys}
        if AliasMatch.SAME_PROJECT not in matches.values():
            matches |= {key: self._match_task(prompt_keys, project, key) for key in self._checks_keys}
        return {key: match for key, match in matches.items() if match != AliasMatch.NONE}

    def _match_task(self, prompt_keys: Sequence[str], project: Project | None, task_key: str) -> AliasMatch:
        task_project = self._read_project(task_key)
        match = match_alias(prompt_keys, project, task_key, task_project)
        store = self._stores[0]
        if task_project or match == AliasMatch.NONE or not _has_default_checks(self._find_store(task_key) or store):
            return match
        projects = self._assigner.find_projects(task_key)
        return min((match_alias(prompt_keys, project, task_key, other) for other in projects), default=match)

    def _read_project(self, task_key: str) -> Project | None:
        if task_key not in self._projects:
            self._projects[task_key] = None
            with suppress(LabError):  # Grading reports an invalid file.
                self._projects[task_key] = read_checks(self._find_store(task_key) or self._stores[0], task_key).project
        return self._projects[task_key]

    @cached_property
    def _checks_keys(self) -> list[str]:
        return sorted({path.stem for store in self._stores for path in store.checks_directory.glob("task-*.json")})

    @cached_property
    def _assigner(self) -> TaskAssigner:
        return TaskAssigner(self._stores[0])


def _has_default_checks(store: Store) -> bool:
    return store.checks_directory == store.root / "checks"
