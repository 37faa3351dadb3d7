import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_lab_sidecar.common.locks import acquire_shared_lock, try_exclusive_lock


def can_lock_exclusively(path):
    with try_exclusive_lock(path) as is_acquired:
        return is_acquired


def test_shared_locks_block_an_exclusive_lock_until_all_are_released_from_any_thread(tmp_path):
    path = tmp_path / "new" / "lock"
    with ThreadPoolExecutor(1) as pool:
        locks = [pool.submit(acquire_shared_lock, path).result() for _ in range(2)]

    for lock in locks:
        assert not can_lock_exclusively(path)
        lock.close()

    assert can_lock_exclusively(path)


def test_exclusive_lock_blocks_another(tmp_path):
    with try_exclusive_lock(tmp_path / "lock") as is_acquired:
        assert is_acquired
        assert not can_lock_exclusively(tmp_path / "lock")


def test_exclusive_lock_does_not_create_a_missing_directory(tmp_path):
    with pytest.raises(sqlite3.OperationalError):
        can_lock_exclusively(tmp_path / "removed" / "lock")
    assert not (tmp_path / "removed").exists()
