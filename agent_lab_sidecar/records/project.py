"""The identity of the project that a session ran in, and the task keys that depend on it."""

from typing import Literal

from ..common.codec import Record
from .keys import compute_task_key

ProjectRelation = Literal["same", "different", "unknown"]


class Project(Record, frozen=True, omit_defaults=True, gc=False):
    """A working directory, independent of where its repository is checked out."""

    name: str = ""
    """The directory's base name."""
    remote: str | None = None
    """A digest of the host and the path of the repository's remote."""
    root_commit: str | None = None
    """None without a repository, or in a shallow clone."""
    subdirectory: str = ""
    """The directory's path in its repository."""
    store_id: str | None = None
    locations: tuple[str, ...] = ()
    """Digests of local paths. They are comparable only if `store_id` is equal."""

    @property
    def has_repository(self) -> bool:
        """Whether the project can be recognized on another machine."""
        return bool(self.remote or self.root_commit)


def compare_projects(a: Project, b: Project) -> ProjectRelation:
    """Return whether `a` and `b` are one project. Without a repository, that is known only within one store."""
    is_local = a.store_id is not None and a.store_id == b.store_id
    if a.has_repository and b.has_repository:
        if a.subdirectory != b.subdirectory:
            return "different"
        if (a.remote and a.remote == b.remote) or (a.root_commit and a.root_commit == b.root_commit):
            return "same"
        if a.remote and b.remote:
            return "different"
    if is_local and not set(a.locations).isdisjoint(b.locations):
        return "same"
    return "different" if is_local or (a.root_commit and b.root_commit) else "unknown"


def list_project_keys(prompt_key: str, project: Project | None) -> list[str]:
    """Return the keys that the task of `prompt_key` can have in `project`, the most portable first."""
    if not project:
        return []
    names = (project.remote, project.root_commit) if project.has_repository else (project.name,)
    return [
        compute_task_key(f"project\0{prompt_key}\0{name}\0{project.subdirectory}")
        for name in (*names, *project.locations[:1])
        if name
    ]
