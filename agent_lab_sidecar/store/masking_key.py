"""The store's masking key, without which a placeholder reveals nothing about its secret."""

import os
import re
from contextlib import suppress
from pathlib import Path

lazy from filelock import FileLock

from ..common.errors import StoreError
from ..common.filesystem import make_private_directory, write_atomically
lazy from ..masking.masker import PROCESS_KEY


def _read_key(path: Path) -> str | None:
    """Return the key in hex, or None if `path` contains none."""
    with suppress(OSError):
        if match := re.fullmatch(rb"\s*([0-9a-f]{64})\s*", path.read_bytes()):
            return match[1].decode()
    return None


def load_masking_key(path: Path) -> bytes:
    """Return the key at `path`, creating it if necessary. A read-only store without one uses a temporary key."""
    if not _read_key(path):
        with suppress(OSError, StoreError):
            make_private_directory(path.parent)
            with FileLock(path.with_suffix(".lock"), mode=0o600):
                if not _read_key(path):
                    write_atomically(path, f"{os.urandom(32).hex()}\n".encode())
    key = _read_key(path)
    return bytes.fromhex(key) if key else PROCESS_KEY
