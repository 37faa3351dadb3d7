import os
import shutil
import socket
import time

import pytest

from agent_lab_sidecar.common.errors import InvalidInputError, UnavailableError
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.workspace.copies import create_copy
from tests.support.directories import commit_files, posix_only, read_tree, run_git, write_files


def read_git_state(directory):
    return [
        run_git(directory, *command.split(), check=False)
        for command in ("status -s", "log --all --format=%H%d", "diff --cached", "branch --show-current")
    ]


def assert_self_contained(copy, original):
    run_git(copy, "fsck", "--strict")
    assert run_git(copy, "rev-parse", "--show-toplevel") == copy.as_posix()
    assert run_git(copy, "remote") == ""
    assert not [
        path for path in (copy / ".git").rglob("*") if path.is_file() and os.fsencode(original) in path.read_bytes()
    ]


@pytest.mark.parametrize("is_packed", [False, True])
def test_copy_has_the_history_up_to_the_snapshot_and_nothing_later(project, snapshots, make_copy, is_packed):
    commit_files(project, {"calc.py": "a - b", "gone": "1", "crlf": b"a\r\n"})
    run_git(project, "tag", "-am", "one", "v1")
    run_git(project, "switch", "-qc", "work")
    commit_files(project, {"notes": "1"})
    run_git(project, "remote", "add", "origin", project)
    run_git(project, "config", "core.hooksPath", project / "hooks")
    run_git(write_files(project, {"notes": "staged"}), "add", "notes")
    run_git(project, "rm", "-q", "gone")
    write_files(project, {"notes": "unstaged", "untracked": ""})
    start, expected_state = snapshots.create(project), read_git_state(project)
    fix_commit = commit_files(project, {"calc.py": "a + b"}, "the fix")
    run_git(project, "tag", "v2")
    if is_packed:
        run_git(project, "gc", "-q")
    copy, record = make_copy(start)
    assert read_git_state(copy) == expected_state
    assert record.notes == ()
    objects = run_git(copy, "cat-file", "--batch-all-objects", "--batch")
    assert "a - b" in objects
    assert [
        text for text in (fix_commit, "a + b", "the fix") if text in objects + run_git(copy, "reflog", "--all")
    ] == []
    assert_self_contained(copy, project)


def test_cached_git_state_is_invalidated_by_each_change(project, snapshots, make_copy):
    commit_files(project, {"a": "1"})
    commit_files(project, {"a": "2"})
    for command in ("branch x/y", "branch -f x/y HEAD~", "reset -q --soft HEAD~", "reset -q", "switch -q --detach"):
        time.sleep(0.03)
        snapshots.create(project)
        run_git(project, *command.split())
        assert read_git_state(make_copy(snapshots.create(project))[0]) == read_git_state(project)


def test_repository_without_commits_is_copied(project, snapshots, make_copy):
    run_git(project, "init", "-q", "-b", "trunk")
    write_files(project, {".gitignore": "deps", "deps/m": ""})
    assert read_git_state(make_copy(snapshots.create(project))[0]) == read_git_state(project)
    run_git(write_files(project, {"a": "1"}), "add", "a")
    snapshot_id = snapshots.create(project)
    assert snapshots.get_commit(snapshot_id) is None
    assert read_git_state(make_copy(snapshot_id)[0]) == read_git_state(project)


@pytest.mark.parametrize("checkout_type", ["worktree", "shallow", "shared", "sparse"])
def test_each_checkout_type_becomes_self_contained(project, snapshots, make_copy, tmp_path, checkout_type):
    commit_files(project, {"a": "1", "far/b": "1"})
    commit_files(project, {"a": "2"})
    commands = {
        "worktree": ["worktree", "add", "-q"],
        "shallow": ["clone", "-q", "--depth=1", project.as_uri()],
        "shared": ["clone", "-q", "--shared", project],
        "sparse": ["clone", "-q", "--sparse", project],
    }
    run_git(project, *commands[checkout_type], checkout := tmp_path / "other")
    run_git(checkout, "remote", "set-head", "origin", "-d", check=False)
    copy, record = make_copy(snapshots.create(checkout))
    assert (read_git_state(copy), record.notes) == (read_git_state(checkout), ())
    before = read_tree(project, with_git=True), read_tree(checkout, with_git=True)
    commit_files(copy, {"a": "3"})
    assert (read_tree(project, with_git=True), read_tree(checkout, with_git=True)) == before
    assert_self_contained(copy, project)


def test_nested_repositories_and_submodules_are_copied(project, snapshots, make_copy, tmp_path):
    commit_files(tmp_path / "lib", {"l": "1"})
    commit_files(project, {"a": "1"})
    run_git(project, "submodule", "-q", "add", tmp_path / "lib", "vendor/lib")
    commit_files(project, {})
    commit_files(project / "nested", {"n": "1"})
    write_files(project, {"nested/n": "dirty"})
    run_git(project / "vendor/lib", "remote", "set-head", "origin", "-d")
    copy, _ = make_copy(snapshots.create(project))
    assert read_tree(copy) == read_tree(project)
    assert run_git(copy, "submodule", "status") == run_git(project, "submodule", "status")
    for path in ("", "nested", "vendor/lib"):
        assert read_git_state(copy / path) == read_git_state(project / path)
        assert_self_contained(copy / path, project)


def test_worktree_in_an_ignored_directory_is_copied_without_its_git_file(project, snapshots, make_copy):
    commit_files(project, {".gitignore": "trees"})
    run_git(project, "worktree", "add", "-q", "trees/one")
    copy, _ = make_copy(snapshots.create(project))
    assert os.listdir(copy / "trees/one") == [".gitignore"]


def test_copy_of_only_a_subdirectory_has_only_its_own_history(project, snapshots, make_copy):
    commit_files(
        project, {".gitignore": "*.log\n/apps/web/dist\n/src", "apps/web/src/a": "1", "other": "outside"}, "one"
    )
    commit_files(project, {"other": "outside 2"}, "unrelated")
    commit_files(project, {"apps/web/src/a": "2"}, "two\n\n    indented")
    web = write_files(project / "apps/web", {"x.log": "", "new": ""})
    run_git(web, "add", "new")
    start = snapshots.create_exact(web)
    commit_files(project, {"apps/web/src/a": "fix"})
    before = read_tree(project, with_git=True)
    copy, record = make_copy(start)
    assert record.copied_paths == ("x.log",)
    assert run_git(copy, "log", "--format=%B") == "two\n\n    indented\n\none"
    assert run_git(write_files(copy, {"dist/out": ""}), "status", "-s") == "A  new"
    assert snapshots.list_changes(start, snapshots.create(copy)) == ()
    assert "outside" not in run_git(copy, "cat-file", "--batch-all-objects", "--batch")
    assert read_tree(project, with_git=True) == before
    assert_self_contained(copy, project)


def test_directory_ignored_by_the_enclosing_repository_has_no_git_state(project, snapshots):
    commit_files(project, {".gitignore": "*\n!.gitignore"})
    snapshot_id = snapshots.create(write_files(project / "work", {"a": ""}))
    assert (snapshots.list_paths(snapshot_id), snapshots.get_commit(snapshot_id)) == (("a",), None)


@pytest.mark.parametrize("command", ["merge", "rebase"])
def test_conflict_can_be_resolved_in_the_copy(project, snapshots, make_copy, command):
    commit_files(project, {"a": "base"})
    run_git(project, "switch", "-qc", "side")
    commit_files(project, {"a": "side"})
    run_git(project, "switch", "-q", "main")
    commit_files(project, {"a": "main"})
    run_git(project, command, "side", check=False)
    copy, _ = make_copy(snapshots.create(project))
    assert run_git(copy, "status", "-s") == "UU a"
    run_git(write_files(copy, {"a": "both"}), "add", "a")
    run_git(copy, "-c", "core.editor=true", command, "--continue")
    assert run_git(copy, "branch", "--show-current") == "main"
    run_git(copy, "merge-base", "--is-ancestor", "side", "main")


def test_pruned_commit_gives_a_copy_with_a_single_commit(project, snapshots, make_copy):
    old_commit = commit_files(project, {"a": "bug"})
    start = snapshots.create(project)
    run_git(write_files(project, {"a": "fix"}), "commit", "-qa", "--amend", "-m", "fix")
    assert run_git(make_copy(start)[0], "rev-parse", "HEAD") == old_commit
    run_git(project, "reflog", "expire", "--expire=now", "--all")
    run_git(project, "gc", "-q", "--prune=now")
    copy, record = make_copy(start)
    assert (run_git(copy, "show", "HEAD:a"), run_git(copy, "log", "--format=%s")) == ("bug", "Start state")
    assert record.notes[0].code == "snapshots.history-missing"


def test_pruned_staged_object_is_noted(project, snapshots, make_copy):
    head = commit_files(project, {"a": "1"})
    run_git(write_files(project, {"b": "staged"}), "add", "b")
    start = snapshots.create(project)
    run_git(project, "reset", "-q")
    run_git(project, "prune")
    copy, record = make_copy(start)
    assert (run_git(copy, "rev-parse", "HEAD"), (copy / "b").read_text()) == (head, "staged")
    assert record.notes[0].code == "snapshots.objects-missing"
    assert_self_contained(copy, project)


@posix_only
def test_no_program_from_the_git_config_is_run(project, snapshots, make_copy, tmp_path):
    commit_files(project, {"a": "1", ".gitattributes": "* filter=f diff=f"})
    script = write_files(tmp_path, {"script": f"#!/bin/sh\ntouch '{tmp_path}/ran'"}) / "script"
    script.chmod(0o755)
    for hook in ("post-index-change", "reference-transaction", "pre-commit"):
        shutil.copy(script, project / ".git/hooks" / hook)
    for key in ("core.fsmonitor", "filter.f.clean", "filter.f.smudge", "diff.f.textconv", "core.pager"):
        run_git(project, "config", key, script)
    start = snapshots.create(write_files(project, {"a": "2"}))
    run_git(make_copy(start)[0], "status")
    snapshots.export_snapshots([start])
    assert not (tmp_path / "ran").exists()
    run_git(project, "status")
    assert (tmp_path / "ran").exists()


def test_files_are_stored_if_the_repository_is_broken_or_git_is_missing(
    project, snapshots, make_copy, tmp_path, monkeypatch
):
    broken = write_files(tmp_path / "broken", {"a": "1", ".git": "gitdir: /nowhere"})
    commit_files(project, {"a": "1"})
    broken_id, git_id = snapshots.create(broken), snapshots.create(project)
    monkeypatch.setenv("PATH", "")
    for snapshot_id in (broken_id, snapshots.create(shutil.copytree(project, tmp_path / "duplicate"))):
        copy, record = make_copy(snapshot_id)
        assert os.listdir(copy) == ["a"]
        assert record.notes[0].parameters["parts"][0].code == "snapshots.git-state-not-recorded"
    with pytest.raises(UnavailableError, match="Check that git is installed"):
        make_copy(git_id)


def test_changed_tracked_key_file_is_checked_out_from_git(project, snapshots, make_copy):
    commit_files(project, {"fixtures/test.pem": "old", ".npmrc": "old"})
    start = snapshots.create(write_files(project, {".env": "old"}))
    write_files(project, {".env": "new", "fixtures/test.pem": "new"})
    (project / ".npmrc").unlink()
    copy, record = make_copy(start)
    assert (run_git(copy, "status", "-s"), (copy / "fixtures/test.pem").read_text()) == ("", "old")
    assert (record.omitted_paths, record.missing) == ((".env", "fixtures/test.pem"), ())


@pytest.mark.parametrize("subdirectory", ["", "sub"])
def test_exported_snapshot_includes_its_history(project, snapshots, make_copy, tmp_path, monkeypatch, subdirectory):
    commit_files(project, {"sub/a": "1", "sub/.gitignore": "deps", "sub/deps/m": ""})
    run_git(write_files(project, {"sub/b": "staged"}), "add", "sub/b")
    start = snapshots.create_exact(project / subdirectory)
    commit_files(project, {"sub/a": "fix"})
    local_copy, exported = make_copy(start)[0], snapshots.export_snapshots([start])
    monkeypatch.setattr(socket, "gethostname", lambda: "worker")
    remote_store = Store(tmp_path / "remote")
    assert (
        SnapshotStore(remote_store).import_snapshots(exported)
        == SnapshotStore(remote_store).import_snapshots(exported)
        == [start]
    )
    record = create_copy(remote_store, start, remote_copy := tmp_path / "remote-copy")
    assert read_git_state(remote_copy) == read_git_state(local_copy)
    assert (record.copied_paths, len(record.missing)) == ((), 1)
    assert SnapshotStore(remote_store).list_changes(start, SnapshotStore(remote_store).create(remote_copy)) == ()
    assert_self_contained(remote_copy, project)
    for damaged in (exported[:-5], exported.replace(b"staged", b"stoged")):
        with pytest.raises(InvalidInputError):
            SnapshotStore(Store(tmp_path / "third")).import_snapshots(damaged)
