import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_lab_sidecar.store import directory_watcher
from agent_lab_sidecar.store.directory_watcher import DirectoryWatcher
from agent_lab_sidecar.store.file_signatures import scan_signatures


def append_byte(path):
    with path.open("a") as file:
        file.write("x")


CHANGES = {
    "write": lambda path, link_target: append_byte(path),
    "remove": lambda path, link_target: path.unlink(),
    "touch": lambda path, link_target: os.utime(path, (1, 1)),
    "rename": lambda path, link_target: path.replace(path.with_name("a.json")),
    "link": lambda path, link_target: path.symlink_to(link_target),
    "hard link": lambda path, link_target: path.hardlink_to(link_target),
    "write link target": lambda path, link_target: append_byte(link_target),
    "remove directory": lambda path, link_target: shutil.rmtree(path.parent),
    "move parent": lambda path, link_target: path.parents[1].rename(link_target.with_name(os.urandom(8).hex())),
}
NAMES = st.sampled_from(["a.json", "运行 b.json", ".draft.json", "notes.txt"])


@given(st.lists(st.lists(st.tuples(st.sampled_from(list(CHANGES)), NAMES), max_size=3), min_size=4, max_size=12))
def test_watcher_always_matches_a_full_scan(rounds):
    with tempfile.TemporaryDirectory() as root:
        directory, link_target = Path(root, "store", "runs"), Path(root, "external")
        link_target.touch()
        watcher = DirectoryWatcher(directory)
        for changes in rounds:
            for change, name in changes:
                directory.mkdir(parents=True, exist_ok=True)
                with suppress(OSError):
                    CHANGES[change](directory / name, link_target)
            assert watcher.get_signatures() == scan_signatures(directory)


def test_watcher_detects_changes_after_queue_overflow(tmp_path):
    paths = [tmp_path / f"{name}.json" for name in "abc"]
    for path in paths:
        path.touch()
    watcher = DirectoryWatcher(tmp_path)
    assert watcher.get_signatures() == watcher.get_signatures()
    for _ in range(9000):
        os.utime(paths[0])
        os.utime(paths[1])
    append_byte(paths[2])
    assert watcher.get_signatures() == scan_signatures(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="inotify requires Linux")
def test_watcher_skips_rescans_only_on_local_file_systems(tmp_path, monkeypatch):
    if not directory_watcher._start_watch(tmp_path):
        pytest.skip("the temporary directory cannot be watched")
    scans = []
    monkeypatch.setattr(directory_watcher, "scan_signatures", lambda directory: scans.append(directory) or {})
    for file_systems, expected in ((directory_watcher._LOCAL_FILE_SYSTEMS, 2), (set(), 5)):
        monkeypatch.setattr(directory_watcher, "_LOCAL_FILE_SYSTEMS", file_systems)
        scans.clear()
        watcher = DirectoryWatcher(tmp_path)
        for _ in range(5):
            watcher.get_signatures()
        assert len(scans) == expected
