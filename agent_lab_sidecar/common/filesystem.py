"""Reads regular files, creates private directories, writes files atomically and removes directory trees."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .errors import StoreError
from .messages import Message

MAX_INPUT_FILE_BYTES = 1 << 30


def read_regular_file(path: Path) -> bytes:
    """Return the content of `path`. Raises OSError for a FIFO, a device or a huge file, which could hang the reader."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0))) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, Message("common.not-a-regular-file"), str(path))
        if status.st_size > MAX_INPUT_FILE_BYTES:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), str(path))
        return file.read()


def make_private_directory(path: Path) -> None:
    """Create the directory `path` and its missing parents, accessible only to the user."""
    if not path.is_dir():
        make_private_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> int:
    """Replace the file at `path` with `data`, readable only by the user, and return its size in bytes."""
    temporary_path = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        make_private_directory(path.parent)
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        temporary_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            temporary_path.unlink()
        if not isinstance(error, OSError):
            raise
        raise StoreError(Message("common.write-failed", path=path, reason=error.strerror)) from None
    return size


def remove_tree(path: bytes) -> None:
    """Remove the file, symlink or directory at `path`, whatever its depth and modes. Symlinks are not followed."""
    stack, directories = [path], []
    while stack:
        path = stack.pop()
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode) and not getattr(status, "st_reparse_tag", 0):
                os.chmod(path, 0o700)
                directories.append(path)
                stack += [os.path.join(path, name) for name in os.listdir(path)]
                continue
            if os.name == "nt" and stat.S_ISREG(status.st_mode):
                os.chmod(path, 0o600)
            os.unlink(path)
        except FileNotFoundError:
            continue
    for directory in reversed(directories):
        os.rmdir(directory)


def describe_os_error(error: OSError) -> Message:
    """Return the message for an `error` that no caller expected, with its path if it has one."""
    reason = error.strerror or error
    if error.filename is None:
        return Message("common.os-error", reason=reason)
    return Message("common.access-failed", path=error.filename, reason=reason)


def find_repository(directory: Path) -> Path | None:
    """Return the root of the git repository that contains `directory`, if there is one."""
    return next((root for root in (directory, *directory.parents) if os.path.lexists(root / ".git")), None)
