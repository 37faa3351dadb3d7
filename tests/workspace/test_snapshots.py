import errno
import os
import random
import socket
import sys
import time
from pathlib import Path

import pytest

from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.common.errors import (
    InvalidInputError,
    LimitExceededError,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from agent_lab_sidecar.snapshots.database import CHUNK_BYTES, get_database_path, open_database
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.snapshots.timestamps import TICK_NS, compute_stable_signature
from agent_lab_sidecar.snapshots.tree_builder import TreeBuilder
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.workspace.copies import create_copy
from tests.support.directories import commit_files, list_changes, posix_only, read_tree, run_git, write_files


@posix_only
def test_copy_has_the_same_contents_modes_and_symlinks(project, snapshots, make_copy):
    data = random.Random(1).randbytes(2 * CHUNK_BYTES + 5)
    write_files(
        project,
        {"crlf.txt": b"a\r\nb\r\n", "empty": b"", "中 文/a b.bin": data, "run.sh": "x", "ro/f": "y", "a\nb": ""},
    )
    (project / "empty-directory/inner").mkdir(parents=True)
    (project / "link").symlink_to("中 文/a b.bin")
    (project / "dangling").symlink_to("../nowhere")
    for name, mode in {"run.sh": 0o777, "crlf.txt": 0o400, "ro": 0o555, "empty-directory": 0o700}.items():
        (project / name).chmod(mode)
    start = snapshots.create(project)
    copy, record = make_copy(start)
    assert read_tree(copy) == read_tree(project)
    assert (copy / "run.sh").stat().st_nlink == 1
    assert record.notes == ()
    assert snapshots.read_file(start, "link") == data
    assert snapshots.list_changes(start, snapshots.create(copy)) == ()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_non_utf8_names_are_stored_and_escaped(project, snapshots, make_copy):
    commit_files(project, {".gitignore": "*.log"})
    before = snapshots.create(project)
    write_files(project, {os.fsdecode(b"\xd6\xd0/\xce\xc4.txt"): "gbk", os.fsdecode(b"\xff.log"): "log"})
    after = snapshots.create(project)
    copy, record = make_copy(after)
    assert read_tree(copy) == read_tree(project)
    (change,) = snapshots.list_changes(before, after)
    assert snapshots.read_file(after, change.path) == b"gbk"
    assert b"xff.log" in encode_json([change, record])


@posix_only
def test_list_changes_reports_added_changed_and_deleted_files(project, snapshots):
    commit_files(project, {"same": "1", "edit": "1", "removed/a": "1", "mode": "1", "swap": "1", ".gitignore": "*.pyc"})
    before = snapshots.create(project)
    run_git(project, "rm", "-rq", "removed", "swap")
    (project / "mode").chmod(0o755)
    commit_files(project, {"same": "1", "edit": "2", "swap/in": "1", "new/deep/f": "", "x.pyc": ""})
    assert list_changes(snapshots, before, snapshots.create(project)) == {
        "edit": "changed",
        "removed/a": "deleted",
        "mode": "changed",
        "new/deep/f": "added",
        "swap": "deleted",
        "swap/in": "added",
    }


def test_snapshots_match_the_directory_after_random_edits(project, snapshots):
    rng, files = random.Random(7), {}
    for _ in range(30):
        name = "/".join([*rng.choices("abc", k=rng.randrange(4)), f"f{rng.randrange(2)}"])
        if name in files and rng.random() < 0.5:
            (project / name).unlink()
            del files[name]
        else:
            files[name] = rng.randbytes(4)
            write_files(project, {name: files[name]})
        snapshot_id = snapshots.create(project)
        assert {path: snapshots.read_file(snapshot_id, path) for path in snapshots.list_paths(snapshot_id)} == files


def test_only_changed_files_are_read_or_stored_again(project, store, snapshots, make_copy, monkeypatch, tmp_path):
    files = {f"d{n % 3}/f{n}": random.Random(n).randbytes(100_000) for n in range(20)}
    write_files(project, files)
    time.sleep(2 * TICK_NS / 1e9)
    copy, _ = make_copy(snapshots.create(project))
    size, read_names, read_entry = get_database_path(store).stat().st_size, [], TreeBuilder._read_entry
    snapshots.create(write_files(tmp_path / "duplicate", files))
    monkeypatch.setattr(
        TreeBuilder, "_read_entry", lambda self, *args: read_names.append(args[1]) or read_entry(self, *args)
    )
    snapshots.create(write_files(project, {"d1/f1": "new"}))
    snapshots.create(copy)
    assert read_names == [b"f1"]
    assert get_database_path(store).stat().st_size < size + 100_000


def test_edit_with_equal_size_and_mtime_is_detected(project, snapshots):
    file = write_files(project, {"f": "a + b"}) / "f"
    time.sleep(2 * TICK_NS / 1e9)
    before, status = snapshots.create(project), file.stat()
    file.write_text("a - b")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list_changes(snapshots, before, snapshots.create(project)) == {"f": "changed"}


@pytest.mark.parametrize(
    ("timestamp_ns", "age_ns", "is_stable"),
    [(10**18 + 1, 1_000_000, False), (10**18 + 1, 10**8, True), (10**18, 10**9, False), (10**18, 3 * 10**9, True)],
)
def test_signature_is_unstable_within_a_clock_tick(timestamp_ns, age_ns, is_stable):
    status = os.stat_result(
        (0o100644, 1, 1, 1, 0, 0, 5, 0, 0, 0), {"st_mtime_ns": timestamp_ns, "st_ctime_ns": timestamp_ns}
    )
    assert bool(compute_stable_signature(status, timestamp_ns + age_ns)) == is_stable


def test_key_files_are_never_stored_even_outside_git(project, store, snapshots, make_copy):
    secret = "hunter2-very-secret"
    write_files(
        project, dict.fromkeys([".env", "api/.env.local", "tls.key", "id_rsa"], secret) | {".env.example": "KEY="}
    )
    snapshot_id = snapshots.create(project)
    assert snapshots.list_paths(snapshot_id) == (".env.example",)
    assert snapshots.list_ignored_paths(snapshot_id) == [".env", "api/.env.local", "id_rsa", "tls.key"]
    assert snapshots.get_path_kind(snapshot_id, ".env") == "uncovered"
    assert secret.encode() not in get_database_path(store).read_bytes()
    assert (make_copy(snapshot_id)[0] / "api/.env.local").read_text() == secret


def test_get_path_kind_distinguishes_absent_from_uncovered(project, snapshots):
    head = commit_files(project, {".gitignore": "dist/\n*.log", "src/a": "a"})
    snapshot_id = snapshots.create(write_files(project, {"dist/out.js": ""}))
    kinds = {"src": "folder", "./src/../src/a": "file", "src/a/b": "absent", "SRC/a": "absent", "x.log": "absent"}
    kinds |= {"dist/out.js": "uncovered", "dist/other": "uncovered", ".git/HEAD": "uncovered", ".": "folder"}
    assert {path: snapshots.get_path_kind(snapshot_id, path) for path in kinds} == kinds
    assert snapshots.read_file(snapshot_id, "dist/out.js") is None
    assert (snapshots.get_origin(snapshot_id), snapshots.get_commit(snapshot_id)) == (project, head)


def test_tracked_files_are_stored_although_a_rule_ignores_them(project, snapshots):
    commit_files(project, {".gitignore": "dist/\n*.log"})
    write_files(project, {"dist/a/tracked": "1", "dist/a/built": "1", "tracked.log": "1"})
    time.sleep(2 * TICK_NS / 1e9)
    assert snapshots.list_paths(snapshots.create(project)) == (".gitignore",)
    run_git(project, "add", "-f", "dist/a/tracked", "tracked.log")
    assert snapshots.list_paths(snapshots.create(project)) == (".gitignore", "dist/a/tracked", "tracked.log")


def test_new_ignore_rules_apply_to_unchanged_directories(project, snapshots, tmp_path):
    commit_files(project, {".gitignore": ""})
    write_files(project, {"a/b/one": "", "a/b/two": "", "a/b/three": ""})
    for rules, name in [
        (project / ".gitignore", "one"),
        (project / ".git/info/exclude", "two"),
        (tmp_path / "config/git/ignore", "three"),
    ]:
        time.sleep(2 * TICK_NS / 1e9)
        assert snapshots.get_path_kind(snapshots.create(project), f"a/b/{name}") == "file"
        write_files(rules.parent, {rules.name: name})
        assert snapshots.get_path_kind(snapshots.create(project), f"a/b/{name}") == "uncovered"


@posix_only
@pytest.mark.parametrize("path", ["../secret", "a/../../secret", "/etc/passwd", "out", "up/secret"])
def test_read_file_rejects_paths_outside_the_workspace(project, snapshots, path):
    write_files(project, {"a/f": "", "../secret": "s"})
    (project / "out").symlink_to(project.parent / "secret")
    (project / "up").symlink_to("..")
    with pytest.raises(InvalidInputError, match="leaves the workspace"):
        snapshots.read_file(snapshots.create(project), path)


@posix_only
def test_fifos_and_sockets_are_skipped_and_symlink_loops_are_absent(project, snapshots, make_copy, monkeypatch):
    monkeypatch.chdir(project)
    os.mkfifo("pipe")
    os.mkfifo(".gitignore")
    os.symlink("loop", "loop")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("sock")
    snapshot_id = snapshots.create(project)
    assert [snapshots.get_path_kind(snapshot_id, name) for name in ("pipe", "sock", "loop")] == [
        "uncovered",
        "uncovered",
        "absent",
    ]
    copy, record = make_copy(snapshot_id)
    assert os.listdir(copy) == ["loop"]
    assert record.notes == ("These sockets, FIFOs or devices were not copied: .gitignore, pipe, sock.",)


@posix_only
def test_deleted_changing_and_unreadable_files_are_not_stored(project, snapshots, monkeypatch):
    write_files(
        project, dict.fromkeys(["deleted", "once", "always", "locked", "unlistable/f", "fifo", "stable"], "old")
    )
    real_open, rewritten = os.open, []

    def open_with_faults(path, flags, *args, **kwargs):
        name = os.path.basename(path)
        if name in ("locked", "unlistable"):
            raise PermissionError(13, "Permission denied")
        if name in ("deleted", "fifo"):
            os.unlink(path)
        if name == "fifo":
            os.mkfifo(path)
        if name == "always" or (name == "once" and name not in rewritten):
            rewritten.append(name)
            Path(path).write_text("newer" * rewritten.count(name))
        return real_open(path, flags, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_with_faults)
        snapshot_id = snapshots.create(project)
    assert {path: snapshots.read_file(snapshot_id, path) for path in snapshots.list_paths(snapshot_id)} == {
        "stable": b"old",
        "once": b"newer",
    }
    assert snapshots.get_path_kind(snapshot_id, "deleted") == "absent"
    assert {snapshots.get_path_kind(snapshot_id, path) for path in ("always", "locked", "unlistable/f", "fifo")} == {
        "uncovered"
    }
    assert snapshots.list_paths(snapshots.create(project)) == ("always", "locked", "once", "stable", "unlistable/f")


def test_file_descriptor_exhaustion_fails_the_snapshot(project, snapshots, monkeypatch):
    def raise_emfile(*args):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(TreeBuilder, "_read_file", raise_emfile)
    with pytest.raises(UnavailableError, match="Too many open files"):
        snapshots.create(write_files(project, {"a": ""}))


def test_store_inside_the_project_is_not_stored(project, monkeypatch):
    for ignored in ("", "var/"):
        commit_files(project, {"a": "1", ".gitignore": ignored})
        monkeypatch.setenv("DSH_HOME", str(project / "var/dsh"))
        snapshots = SnapshotStore(store := Store())
        snapshot_id = snapshots.create(project)
        copy = store.replays_directory / f"t{len(ignored)}" / "workspace"
        create_copy(store, snapshot_id, copy)
        assert not (copy / "var/dsh").exists()
        assert snapshots.list_paths(snapshot_id) == snapshots.list_paths(snapshots.create(copy)) == (".gitignore", "a")
        run_git(project, "config", "core.excludesfile", write_files(project.parent, {"rules": "var/"}) / "rules")


def test_invalid_root_directories_are_rejected(project, store, snapshots, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: project)
    store.root.mkdir(parents=True)
    for directory, expected_text in [
        (project, "home directory"),
        (project.anchor, "root of"),
        (store.root, "data directory"),
        (project / "no", "not a directory"),
    ]:
        with pytest.raises(InvalidInputError, match=expected_text):
            snapshots.create(Path(directory))


@pytest.mark.parametrize(
    ("setting", "files"), [("maxFiles", {"a": "", "b/c": ""}), ("maxMegabytes", {"a": "x" * 1_000_001})]
)
def test_limits_are_enforced_before_any_file_is_read(project, store, snapshots, monkeypatch, setting, files):
    write_files(store.root, {"settings.toml": f"[snapshots]\n{setting} = 1"})
    monkeypatch.delattr(TreeBuilder, "_read_entry")
    with pytest.raises(LimitExceededError, match=f"raise snapshots.{setting} in"):
        snapshots.create(write_files(project, files))


def test_is_enabled_for_follows_the_settings(project, store, snapshots):
    assert snapshots.is_enabled_for(project)
    write_files(store.root, {"settings.toml": f"[snapshots]\nexcludeFolders = ['{project}/', '']"})
    assert [snapshots.is_enabled_for(directory) for directory in (project, project / "in", Path(f"{project}2"))] == [
        False,
        False,
        True,
    ]
    write_files(store.root, {"settings.toml": "[snapshots]\nenabled = false"})
    assert not snapshots.is_enabled_for(project.parent)
    write_files(store.root, {"settings.toml": "[snapshots]\nexcludeFolders = ['private']"})
    with pytest.raises(InvalidInputError, match="absolute path"):
        snapshots.is_enabled_for(project)


def test_reading_an_empty_store_creates_nothing(store, snapshots):
    assert not snapshots.exists("../x")
    assert snapshots.list_ids() == set()
    with pytest.raises(NotFoundError, match="snap-1 is not in this store"):
        snapshots.read_file("snap-1", "a")
    assert not store.root.exists()


def test_damaged_database_is_detected(project, store, snapshots, make_copy):
    snapshot_id = snapshots.create(write_files(project, {"f": "return a + b"}))
    path = get_database_path(store)
    path.write_bytes(path.read_bytes().replace(b"return a + b", b"return a - b"))
    with pytest.raises(StoreError, match="missing or damaged"):
        make_copy(snapshot_id)
    assert os.listdir(store.replays_directory) == []
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(StoreError, match="is damaged"):
        snapshots.exists(snapshot_id)


def test_list_ids_returns_every_snapshot(project, snapshots):
    expected = {snapshots.create(project), snapshots.create(project)}
    assert snapshots.list_ids() == expected


@posix_only
def test_database_and_lock_are_private_in_a_path_with_uri_characters(project, tmp_path):
    store = Store(tmp_path / "a?b#c%20")
    SnapshotStore(store).create(project)
    modes = {path.name: path.stat().st_mode & 0o777 for path in store.snapshots_directory.iterdir()}
    assert modes == {"contents": 0o600, "lock": 0o600}


def test_empty_database_file_reads_as_empty_and_is_not_modified(store, snapshots):
    path = get_database_path(store)
    write_files(path.parent, {path.name: ""})
    assert snapshots.list_ids() == set()
    assert path.stat().st_size == 0


def test_database_of_a_newer_release_is_rejected(project, store, snapshots):
    snapshots.create(project)
    with open_database(store) as database:
        database.connection.execute("PRAGMA user_version = 2")
    with pytest.raises(StoreError, match="has format 2, from a newer Agent Lab"):
        snapshots.list_ids()
