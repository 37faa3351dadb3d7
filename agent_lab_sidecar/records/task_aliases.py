"""Matches runs to task keys that another store or another checkout assigned.

A key depends on which project had a prompt first, so two stores may give one session different keys.
"""

from collections.abc import Sequence
from enum import IntEnum

from .project import Project, compare_projects, list_project_keys


class AliasMatch(IntEnum):
    """The evidence that a run belongs to a task, the strongest first."""

    SAME_PROJECT = 0
    PROJECT_KEY = 1
    """The key hashes the name of the run's project."""
    PROMPT = 2
    """The prompts are equal, and the projects are from two stores and do not contradict each other."""
    AMBIGUOUS = 3
    """The prompts are equal, and only the projects' paths or names differ, as those of temporary directories do."""
    NONE = 4


def list_alias_keys(prompt_keys: Sequence[str], project: Project | None) -> list[str]:
    """Return the keys that a run with `prompt_keys` can have in `project`, the most specific first."""
    return [*list_project_keys(prompt_keys[0], project), *prompt_keys] if prompt_keys else []


def match_alias(
    prompt_keys: Sequence[str], project: Project | None, task_key: str, task_project: Project | None
) -> AliasMatch:
    """Return how a run with `prompt_keys` and `project` matches the task `task_key` of `task_project`."""
    if not prompt_keys or not project:
        return AliasMatch.NONE
    if task_key in prompt_keys[1:] and task_project and task_project.store_id:
        return AliasMatch.NONE  # Only a task from a release up to 0.6 has the key that those releases computed.
    is_own_key = task_key in list_alias_keys(prompt_keys, project)
    if not is_own_key and task_key not in list_project_keys(prompt_keys[0], task_project):
        return AliasMatch.NONE
    if task_project:
        relation = compare_projects(project, task_project)
        if relation == "same":
            return AliasMatch.SAME_PROJECT
        has_repositories = project.has_repository and task_project.has_repository
        # Different remotes prove nothing: a shallow clone has no root commit to compare with that of a fork.
        if has_repositories and (
            project.subdirectory != task_project.subdirectory or (project.root_commit and task_project.root_commit)
        ):
            return AliasMatch.NONE
        is_local = project.store_id is not None and project.store_id == task_project.store_id
        if is_local or not (is_own_key or has_repositories):
            return AliasMatch.AMBIGUOUS
    return AliasMatch.PROJECT_KEY if is_own_key and task_key not in prompt_keys else AliasMatch.PROMPT
