"""The lock that keeps garbage collection from removing data that is being written or copied."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..common.locks import acquire_shared_lock
from ..store.store import Store
from .database import SnapshotDatabase, open_database


def get_gc_lock_path(store: Store) -> Path:
    """Return the file in `store` that garbage collection locks exclusively."""
    return store.snapshots_directory / "lock"


@contextmanager
def open_locked_database(store: Store) -> Iterator[SnapshotDatabase]:
    """Open or create the snapshot database of `store`. No snapshot or chunk is removed while it is open."""
    with open_database(store, create=True) as database, closing(acquire_shared_lock(get_gc_lock_path(store))):
        yield database
