"""File signatures, which detect that a file has changed without reading it."""

import os
import time
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path

from ..common.errors import StoreError
from ..common.messages import Message

ABSENT = 0
UNSTABLE = -1
"""Python's hash is never -1, so a file cached with this signature is always read again."""

_get_signature_fields = attrgetter("st_mtime_ns", "st_ctime_ns", "st_size")


def get_signature(path: str | Path) -> int:
    """Return a hash of the times and the size of the file at `path`, or `ABSENT`."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return ABSENT
    return hash(_get_signature_fields(status))


def get_stable_signature(path: str | Path) -> int:
    """Return the signature of `path` to cache. Call this before reading the file.

    File times advance in ticks, so a file that was just written could change again and keep its signature.
    The result for such a file is `UNSTABLE`.
    """
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return ABSENT
    tick_ns = 20_000_000 if status.st_mtime_ns % 10_000_000 else 2_000_000_000
    now_ns = time.time_ns()
    if abs(now_ns - status.st_ctime_ns) < tick_ns or abs(now_ns - status.st_mtime_ns) < tick_ns:
        return UNSTABLE
    return hash(_get_signature_fields(status))


def is_indexed_name(name: str) -> bool:
    """Return whether `name` is the name of a JSON file that is not hidden."""
    return name[-5:] in (".json", ".JSON") and name[0] != "."


def scan_signatures(directory: Path) -> dict[str, int]:
    """Return the signatures of the JSON files in `directory`, by name.

    The directory's own times are no shortcut, since editing a file in place does not change them.
    """
    signatures = {}
    try:
        with ExitStack() as stack:
            handle: Path | int = directory
            if os.scandir in os.supports_fd:  # Avoids resolving the full path for each file.
                handle = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, handle)
            for entry in stack.enter_context(os.scandir(handle)):
                name = entry.name
                if is_indexed_name(name):
                    try:
                        signatures[name] = hash(_get_signature_fields(entry.stat()))
                    except OSError:
                        signatures[name] = ABSENT
    except FileNotFoundError:
        pass
    except OSError as error:
        message = Message("common.read-failed", path=directory, reason=error.strerror)
        raise StoreError(message, Message("store.check-directory")) from None
    return signatures
