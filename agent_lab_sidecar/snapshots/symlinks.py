"""Portable symlink targets, which mean the same in the original directory and in a copy of it."""

import os
from pathlib import Path

WORKSPACE_PREFIX = b"\0"
"""The placeholder for the workspace's path. No real target can contain it."""


def read_portable_target(link: str, root: str) -> bytes:
    """Return the portable target of `link` in the workspace `root`. No parent of `link` may be a symlink."""
    return make_portable_target(os.readlink(link), link, root)


def make_portable_target(target: str, link: str, root: str) -> bytes:
    """Return the portable form of `target`, which is the target of `link` in the workspace `root`."""
    parts = Path(target).parts
    location, has_left_root = Path(link).parent, False
    for index, part in enumerate(parts):
        location = location.parent if part == ".." else location / part
        if not location.is_relative_to(root):
            has_left_root, location = True, Path(os.path.realpath(location))
        if has_left_root and location.is_relative_to(root):
            relative_target = location.relative_to(root).joinpath(*parts[index + 1 :])
            if not os.path.normpath(relative_target).startswith(os.pardir + os.sep):
                return WORKSPACE_PREFIX + os.fsencode(relative_target.as_posix())
    if has_left_root and Path(root).is_relative_to(location):
        # An ancestor of the original directory would give the copy a path into the original.
        return os.fsencode(os.path.relpath(os.path.dirname(root), os.path.dirname(link)))
    if has_left_root and not os.path.isabs(target) and os.path.exists(location):
        return os.fsencode(location)
    return os.fsencode(target)


def expand_target(target: bytes, root: bytes) -> bytes:
    """Return the real target for the portable `target` in the workspace `root`."""
    if not target.startswith(WORKSPACE_PREFIX):
        return target
    return root if target == WORKSPACE_PREFIX + b"." else os.path.join(root, target[1:])


def create_symlink(link: bytes, target: bytes, root: bytes) -> None:
    """Create the symlink `link` to the portable `target` in the workspace `root`."""
    target = expand_target(target, root)
    os.symlink(target, link, os.path.isdir(os.path.join(os.path.dirname(link), target)))
