"""Finds the paths that could give the trials of a suite the solution."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path

from ..common.errors import LabError
from ..common.filesystem import find_repository
from ..records.replay import IsolationScope
from ..records.run import Run
from ..snapshots.git import GitError, run_git
from ..store.store import Store
from .format import GitWorkspace, Suite, SuiteTask
from .start_state import MANIFEST_NAME, is_url, walk_files

_MAX_SAMPLE_FILES = 200
_MANIFEST_PATHSPECS = ("*/pyproject.toml", "*/setup.py", "*/package.json", "*/Cargo.toml", "*/go.mod")


def find_task_scopes(
    store: Store, suite: Suite, recordings: Mapping[str, Run | None], output_paths: Collection[Path]
) -> dict[str, IsolationScope]:
    """Return the scope of each task of `suite` in `recordings`. It also hides `output_paths`."""
    suite_directory = suite.source.path.resolve().parent
    repository = find_repository(suite_directory)
    hidden = {*suite.list_private_paths(), *(path.resolve() for path in output_paths)}
    if suite_directory != repository:
        hidden.add(suite_directory)
    for task in suite.content.tasks.values():
        # One task's start state can contain the solution of another.
        hidden.update(_list_sources(suite, task))
    list_projects = cache(partial(_list_projects, suite, repository))
    originals_by_workspace: dict[str | GitWorkspace | None, tuple[str, ...]] = {}
    scopes = {}
    for name, recording in recordings.items():
        task = suite.content.tasks[name]
        if task.workspace not in originals_by_workspace:
            originals_by_workspace[task.workspace] = _list_originals(suite, task, repository, list_projects)
        task_hidden = sorted(map(str, {*hidden, *_list_recorded_directories(store, recording)}))
        scopes[name] = IsolationScope(originals_by_workspace[task.workspace], tuple(task_hidden), is_suite=True)
    return scopes


def _list_sources(suite: Suite, task: SuiteTask) -> list[Path]:
    """Return the local directories that the start state of `task` is built from, the base first."""
    if not isinstance(workspace := task.workspace, GitWorkspace):
        return [suite.resolve_path(workspace)] if workspace else []
    overlays = [suite.resolve_path(workspace.overlay)] if workspace.overlay else []
    if is_url(location := workspace.git.removeprefix("file://")):
        return overlays
    path = suite.resolve_path(location)
    return [find_repository(path) or path, *overlays]


def _list_originals(
    suite: Suite, task: SuiteTask, repository: Path | None, list_projects: Callable[[], list[Path]]
) -> tuple[str, ...]:
    """Return the base of the start state of `task`, and the version of it in the suite's `repository`."""
    workspace = task.workspace
    if isinstance(workspace, GitWorkspace):
        is_local = not is_url(workspace.git.removeprefix("file://"))
        originals = _list_sources(suite, task)[:1] if is_local else []
        if repository and _is_clone(repository, workspace):
            originals.insert(0, repository)
    elif originals := _list_sources(suite, task):
        projects = [path for path in list_projects() if path != originals[0]]
        originals = [*_find_same_layout(originals[0], projects), *originals]
    return tuple(map(str, dict.fromkeys(originals)))


def _is_clone(repository: Path, workspace: GitWorkspace) -> bool:
    """A shallow clone may lack the commit, and then only its remotes identify it."""
    with suppress(GitError):
        remotes = run_git(repository, "config", "--get-regexp", r"^remote\..*\.url$", allow_no_match=True)
        names = {_get_repository_name(line) for line in os.fsdecode(remotes).splitlines()}
        if is_url(workspace.git) and _get_repository_name(workspace.git) in names:
            return True
        is_commit_id = re.fullmatch("[0-9a-f]{7,}", workspace.commit)
        return bool(
            is_commit_id and run_git(repository, "rev-parse", "-q", "--verify", f"{workspace.commit}^{{commit}}")
        )
    return False


def _get_repository_name(url: str) -> str:
    """Forks, mirrors and the SSH and HTTPS addresses of a repository share the last part of their URLs."""
    return re.split(r"[/:]", url.rstrip("/"))[-1].removesuffix(".git").lower()


def _list_projects(suite: Suite, repository: Path | None) -> list[Path]:
    """Return the directories around `suite` and the packages of its `repository`, except those that it stores."""
    directory = suite.source.path.resolve().parent
    if not repository:
        return [directory, directory.parent]
    projects = [path for path in (directory, *directory.parents) if path.is_relative_to(repository)]
    with suppress(GitError):
        manifests = os.fsdecode(run_git(repository, "ls-files", "-z", "--", *_MANIFEST_PATHSPECS)).split("\0")[:-1]
        projects += ((repository / manifest).parent for manifest in manifests)
    sources = [
        path for task in suite.content.tasks.values() for path in _list_sources(suite, task) if path != repository
    ]
    return [path for path in dict.fromkeys(projects) if not any(map(path.is_relative_to, sources))]


def _find_same_layout(workspace: Path, projects: list[Path]) -> list[Path]:
    """Return the one of `projects` that has the most files of `workspace`, if it has more than half of them."""
    files = (path for path, entry in walk_files(workspace) if entry.is_file() and path != MANIFEST_NAME)
    paths = [path.removesuffix(".stored") for path in islice(files, _MAX_SAMPLE_FILES)]
    counts = {project: sum(os.path.lexists(project / path) for path in paths) for project in projects}
    best_match = max(counts, key=counts.__getitem__, default=None)
    return [best_match] if best_match and 2 * counts[best_match] > len(paths) else []


def _list_recorded_directories(store: Store, recording: Run | None) -> list[Path]:
    """Return the project in which `recording` was made, if that was on this machine."""
    with suppress(LabError):
        if recording and (cwd := store.read_run(recording.id, replies=False).session.cwd) and os.path.isabs(cwd):
            return [Path(cwd), *filter(None, [find_repository(Path(cwd))])]
    return []
