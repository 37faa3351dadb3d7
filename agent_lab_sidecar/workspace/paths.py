"""Maps the paths of an original directory to those of its working copy."""

from collections.abc import Callable, Iterable
from pathlib import Path, PurePath

from ..common.path_rewriting import build_mapping_rewriter
from ..records.files import WorkingCopy

ROOT_VARIABLE = "$LAB_ROOT"
"""In a suite's prompts and recordings, the placeholder for the root of a copy whose working directory is below it."""


def build_copy_rewriter(
    copy: WorkingCopy, working_directories: Iterable[str], roots: Iterable[str] = ()
) -> Callable[[str], str]:
    """Return a function that replaces paths in a text with those of `copy`.

    `working_directories` stand for its working directory, and `roots` and its origin for its root. The root that
    belongs to one of `working_directories` need not be listed.
    """
    working_directories = list(working_directories)
    roots = [*roots, *list_roots(working_directories, copy.subdirectory), copy.origin or "", ROOT_VARIABLE]
    return build_mapping_rewriter(
        dict.fromkeys(working_directories, copy.working_directory) | dict.fromkeys(roots, copy.path)
    )


def list_roots(working_directories: Iterable[str], subdirectory: str) -> list[str]:
    """Return the directories in which one of `working_directories` has the relative path `subdirectory`."""
    parts = PurePath(subdirectory).parts
    paths = (path for path in map(PurePath, working_directories) if parts and path.parts[-len(parts) :] == parts)
    roots = (path.parents[len(parts) - 1] for path in paths if path.is_absolute())
    return [str(root) for root in roots if not Path.home().is_relative_to(root)]
