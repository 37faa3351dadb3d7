"""Assigns runs to tasks, so that two projects never share one.

The first project to have a prompt gets the key of the prompt alone, as in every release. Each further project gets a
key that also hashes its repository.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from ..common.errors import LabError
from ..records.project import Project, ProjectRelation, compare_projects, list_project_keys
from ..records.run import Run
from ..records.summary import RunSummary, summarize_run
from ..records.task_identity import list_prompt_keys
from ..snapshots.store import SnapshotStore
from ..store.check_files import get_checks_path, read_checks
from ..store.index import RunIndex
from ..store.store import Store
from .projects import ProjectResolver
from .start_states import StartStates


class TaskAssigner:
    """Assigns the new runs of one operation on `store`. It lists the stored runs once, at its first use."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.projects = ProjectResolver(store)
        self._projects_by_task: dict[str, set[Project]] = {}

    def list_runs(self, task_key: str) -> list[RunSummary]:
        """Return the stored runs of `task_key`, including those that were passed to `add_run`."""
        return list(self._runs_by_task.get(task_key, {}).values())

    def assign_task(self, run: Run) -> Run:
        """Return the masked `run` with the key of its project's task. A run without a project keeps its key."""
        if not run.project or (run.replay and run.replay.kind == "suite"):
            return run
        # The prompts of a moved run or of an edited replay do not give its key, which may still be another project's.
        prompt_keys = list_prompt_keys(run)
        if not prompt_keys and not run.replay:
            return run
        for stored in self._runs_by_session.get(run.session.id, ()):
            # A release that knew no projects has already put this session in the task of its prompts.
            is_same_session = (stored.created_at, stored.cwd) == (run.session.created_at, run.session.cwd)
            if is_same_session and not stored.project and stored.task_key in prompt_keys:
                return replace(run, task_key=stored.task_key)
        if prompt_keys[1:] and self._is_committed_task(prompt_keys[1], run.project):
            return replace(run, task_key=prompt_keys[1])
        return replace(run, task_key=self._select_key(run.task_key, prompt_keys[:1], run.project))

    def retain_previous_start_states(self, run: Run) -> None:
        """Keep the start state of each task that loses a run because the new `run` continues that session."""
        for summary in self._runs_by_session.get(run.session.id, ()):
            if summary.task_key != run.task_key and not summary.replay:
                StartStates(self._index).prepare_removal(self.list_runs(summary.task_key), summary.id)

    def find_checks_key(self, task_key: str, project: Project | None) -> str:
        """Return the key in this store of the checks that another store has for `task_key` and `project`."""
        return self._select_key(task_key, (), project) if project else task_key

    def _is_committed_task(self, task_key: str, project: Project) -> bool:
        """Return whether `task_key` came from another store of a release up to 0.6, and may be that of `project`.

        Those keys ignore commands and include retries. A CI job that gates by one must find its new session there.
        """
        if self._compare_with_task(project, task_key) in (None, "different"):
            return False
        projects = self._projects_by_task[task_key]
        return not projects or any(other.store_id is None for other in projects)

    def _select_key(self, task_key: str, prompt_keys: Sequence[str], project: Project) -> str:
        prompt_key = prompt_keys[0] if prompt_keys else task_key
        project_keys = list_project_keys(prompt_key, project)
        relations = {key: self._compare_with_task(project, key) for key in (*project_keys, prompt_key)}
        candidates = (
            # A run file has the key that its own store gave it, which a CI job may refer to.
            *([task_key] if task_key in project_keys and relations[task_key] != "different" else []),
            *(key for key, relation in relations.items() if relation == "same"),
            *(key for key, relation in relations.items() if relation == "unknown"),
            *(key for key in (prompt_key, *project_keys) if relations[key] is None),
            *project_keys[-1:],
            task_key,
        )
        return candidates[0]

    def add_run(self, run: Run) -> None:
        """Take the newly stored `run` into account in later assignments."""
        summary = self._runs_by_task.setdefault(run.task_key, {})[run.id] = summarize_run(run)
        self._runs_by_session[summary.session_id].append(summary)
        if run.project and run.task_key in self._projects_by_task:
            self._projects_by_task[run.task_key].add(run.project)
        else:
            self._projects_by_task.pop(run.task_key, None)

    @cached_property
    def _index(self) -> RunIndex:
        return RunIndex(self._store)

    @cached_property
    def _runs_by_session(self) -> defaultdict[str, list[RunSummary]]:
        runs_by_session = defaultdict(list)
        for runs in self._runs_by_task.values():
            for run in runs.values():
                runs_by_session[run.session_id].append(run)
        return runs_by_session

    @cached_property
    def _runs_by_task(self) -> dict[str, dict[str, RunSummary]]:
        listing = self._index.get_listing()
        return {key: {run.id: run for run in runs} for key, runs in listing.by_task.items()}

    def _compare_with_task(self, project: Project, task_key: str) -> ProjectRelation | None:
        """Return the relation of `project` to the projects of `task_key`, or None if there is no such task."""
        if task_key not in self._runs_by_task and not get_checks_path(self._store, task_key).exists():
            return None
        if task_key not in self._projects_by_task:
            self._projects_by_task[task_key] = self.find_projects(task_key)
        relations = {compare_projects(project, other) for other in self._projects_by_task[task_key]}
        return "same" if "same" in relations else "different" if "different" in relations else "unknown"

    def find_projects(self, task_key: str) -> set[Project]:
        """Return the projects of the runs and the checks of `task_key`."""
        projects = {run.project or self._infer_project(run) for run in self.list_runs(task_key)}
        with suppress(LabError):  # The matrix and the gate report an invalid checks file.
            projects.add(read_checks(self._store, task_key).project)
        return {project for project in projects if project}

    def _infer_project(self, run: RunSummary) -> Project | None:
        """Return the project of a `run` from a release up to 0.6, as far as this machine shows it."""
        if run.replay or not run.cwd or self._store.is_in_working_copy(run.cwd):
            return None
        project = self.projects.identify_project(run.cwd, run.start_snapshot)
        is_local = run.start_snapshot in self._snapshot_ids if run.start_snapshot else os.path.isdir(run.cwd)
        return project if is_local else replace(project, store_id=None)

    @cached_property
    def _snapshot_ids(self) -> set[str]:
        return SnapshotStore(self._store).list_ids()
