"""Temporary directories inside the store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..store.store import Store
from . import copy_state
from .copies import remove_copy


@contextmanager
def open_scratch_directory(store: Store) -> Iterator[Path]:
    """Yield an empty directory in `store`, locked like a working copy so that garbage collection handles a crash."""
    directory = store.replays_directory.resolve() / f"suite-{os.urandom(5).hex()}" / "workspace"
    copy_state.acquire_copy(directory)
    try:
        directory.mkdir()
        yield directory
    finally:
        remove_copy(directory)
