"""Detects file changes by timestamp. The file system's clock advances in ticks, so two writes can have the same one."""

import os
import sys
import time

_SECOND_NS = 1_000_000_000
TICK_NS = 20_000_000
_CLOCK_REALTIME_COARSE = 5


def get_latest_write_time(timestamp_ns: int) -> int:
    """Return the latest time of a write with `timestamp_ns`. FAT and HFS+ round down by up to two seconds."""
    return timestamp_ns if timestamp_ns % _SECOND_NS else timestamp_ns + 2 * _SECOND_NS


def get_change_time(status: os.stat_result) -> int:
    """Return the latest time at which the file with `status` can have changed.

    Unlike mtime, ctime cannot be set by a program. On Windows it is the creation time, so mtime is used too.
    """
    return get_latest_write_time(max(status.st_ctime_ns, status.st_mtime_ns) if os.name == "nt" else status.st_ctime_ns)


def compute_signature(status: os.stat_result) -> int:
    """Return a hash of `status` that changes when the file is written in a later tick."""
    return hash((status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino, status.st_mode))


def compute_stable_signature(status: os.stat_result, now_ns: int) -> int:
    """Return the signature of `status`, or 0, which matches no file, if a write after `now_ns` might not change it."""
    return compute_signature(status) if get_change_time(status) < now_ns - TICK_NS else 0


def read_stable_signature(path: bytes, now_ns: int) -> int:
    """Return the stable signature of `path` at `now_ns`, or -1 if it does not exist."""
    try:
        return compute_stable_signature(os.stat(path), now_ns)
    except OSError:
        return -1


def are_signatures_current(signatures: dict[bytes, int], now_ns: int) -> bool:
    """Return whether all `signatures`, by path, are stable and unchanged at `now_ns`."""
    return all(signature and signature == read_stable_signature(path, now_ns) for path, signature in signatures.items())


def wait_for_next_tick(time_ns: int) -> None:
    """Block until every new write gets a timestamp later than `time_ns`."""
    deadline = time.monotonic_ns() + TICK_NS
    while _get_min_write_timestamp() <= time_ns and time.monotonic_ns() < deadline:
        time.sleep(0.001)


def _get_min_write_timestamp() -> int:
    """Return a lower bound for the timestamps of future writes."""
    if sys.platform == "linux":
        return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
    return time.time_ns() - TICK_NS
