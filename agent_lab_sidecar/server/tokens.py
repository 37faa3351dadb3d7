"""API tokens and the published address. The agent under test can read the store, so no token there may write."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..common.codec import Record, decode_json, encode_indented
from ..common.errors import InvalidInputError
from ..common.filesystem import make_private_directory, write_atomically
from ..common.hashing import compute_hex_digest
from ..common.locks import is_lock_held
from ..store.store import Store

_ADDRESS_FILE_NAME = "sidecar.json"


class SidecarAddress(Record, frozen=True):
    """The content of sidecar.json."""

    url: str
    token: str
    """Read-only."""
    pid: int
    attached: bool
    """Whether the sidecar serves a DSH."""
    profile: str | None = None
    """The profile of that DSH."""


def generate_token() -> str:
    """Return a new random token."""
    return secrets.token_hex(24)


def grant_token(store: Store) -> str:
    """Return a new token that may write to `store`, which keeps only its hash."""
    token = generate_token()
    write_atomically(_get_token_path(store, token), b"")
    return token


def is_token_granted(store: Store, token: str) -> bool:
    """Return whether `token` was granted for `store`, and not revoked."""
    return _get_token_path(store, token).exists()


def revoke_tokens(store: Store) -> int:
    """Revoke every token that was granted for `store`, and return their count."""
    paths = list((store.root / "tokens").glob("*"))
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


@contextmanager
def grant_temporary_token(store: Store) -> Iterator[str]:
    """Yield a token that may write to `store` until the block ends."""
    token = grant_token(store)
    try:
        yield token
    finally:
        _get_token_path(store, token).unlink(missing_ok=True)


@contextmanager
def publish_address(store: Store, address: SidecarAddress) -> Iterator[None]:
    """Keep `address` in the sidecar.json of `store` during the block, unless that would hide an attached sidecar."""
    make_private_directory(store.root)
    lock = _create_process_lock(store, address.pid)
    try:
        with lock:
            running = find_running_sidecar(store)
            if address.attached or not (running and running.attached):
                write_atomically(store.root / _ADDRESS_FILE_NAME, encode_indented(address))
            yield
    finally:
        with suppress(OSError):
            if _read_address(store) == address:
                (store.root / _ADDRESS_FILE_NAME).unlink()
            os.unlink(lock.lock_file)


def find_running_sidecar(store: Store) -> SidecarAddress | None:
    """Return the published address of `store` if its process is alive. Any program may have taken a stale port."""
    if not (address := _read_address(store)):
        return None
    lock = _create_process_lock(store, address.pid)
    if is_lock_held(lock):
        return address
    with suppress(OSError):
        os.unlink(lock.lock_file)
    return None


def _read_address(store: Store) -> SidecarAddress | None:
    try:
        return decode_json((store.root / _ADDRESS_FILE_NAME).read_bytes(), SidecarAddress, _ADDRESS_FILE_NAME)
    except OSError, InvalidInputError:
        return None


def _create_process_lock(store: Store, pid: int) -> FileLock:
    return FileLock(store.root / f"sidecar-{pid}.lock", mode=0o600)


def _get_token_path(store: Store, token: str) -> Path:
    return store.root / "tokens" / compute_hex_digest(token.encode(errors="replace"))
