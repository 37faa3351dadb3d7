"""Derives a promoted task's setup commands from its lockfiles, because a clone has no installed dependencies."""

import posixpath
import shlex

from ..records.files import is_dependency_in_scope
from ..snapshots.store import SnapshotStore

_COMMANDS_BY_LOCKFILE = {
    "node_modules": {
        "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
        "yarn.lock": "yarn install --frozen-lockfile",
        "bun.lock": "bun install --frozen-lockfile",
        "package-lock.json": "npm ci",
        "npm-shrinkwrap.json": "npm ci",
    },
    ".venv": {"uv.lock": "uv sync --frozen --all-packages"},
}
"""By the name of the directory that the commands create."""


def infer_setup(snapshots: SnapshotStore, snapshot_id: str) -> tuple[str, ...]:
    """Return the commands that install the dependencies of the snapshot `snapshot_id` in `snapshots`."""
    commands = []
    for path in filter(is_dependency_in_scope, snapshots.list_ignored_paths(snapshot_id)):
        directory, name = posixpath.split(path)
        for lockfile, command in _COMMANDS_BY_LOCKFILE.get(name, {}).items():
            if snapshots.get_path_kind(snapshot_id, posixpath.join(directory, lockfile)) == "file":
                target = shlex.quote(f"./{directory}" if directory.startswith("-") else directory)
                commands.append(f"cd {target} && {command}" if directory else command)
                break
    return tuple(commands)
