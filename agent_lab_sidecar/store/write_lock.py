"""Serializes read-modify-write operations on the store across threads and processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

lazy from filelock import FileLock, Timeout

from ..common.errors import ConflictError, StoreError
from ..common.filesystem import make_private_directory
from ..common.messages import Message
from .store import Store

_TIMEOUT_SECONDS = 30


@contextmanager
def lock_store(store: Store) -> Iterator[None]:
    """Hold the write lock of `store` for the block. Raises ConflictError if waiting for it times out."""
    with ExitStack() as stack:
        try:
            make_private_directory(store.root)
            stack.enter_context(FileLock(store.root / "editing.lock", timeout=_TIMEOUT_SECONDS, mode=0o600))
        except Timeout:
            raise ConflictError(Message("store.locked", path=store.root)) from None
        except OSError as error:
            raise StoreError(Message("common.write-failed", path=store.root, reason=error.strerror)) from None
        yield
