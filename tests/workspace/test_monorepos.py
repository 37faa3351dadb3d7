"""Snapshots and copies of a session in a subdirectory of its repository."""

import os
from pathlib import Path

import pytest

from agent_lab_sidecar.records.files import WorkingCopy
from agent_lab_sidecar.snapshots.tree_builder import WriteBarrier
from agent_lab_sidecar.workspace.copies import restore_paths
from agent_lab_sidecar.workspace.paths import build_copy_rewriter
from tests.support.directories import commit_files, list_changes, posix_only, read_tree, run_git, write_files


@pytest.fixture
def app(project):
    files = {"packages/app/main.js": "bug", "packages/app/tests/t": "old", "packages/lib/index.js": "lib"}
    commit_files(project, files | {"AGENTS.md": "Rules", ".gitignore": "dist\n*.log\n", "tests/t": "old"})
    return write_files(project, {"dist/out": "built"}) / "packages/app"


def test_copy_has_the_whole_repository_and_the_working_directory(project, app, snapshots, make_copy):
    start, commit = snapshots.create(app), run_git(project, "rev-parse", "HEAD")
    root, record = make_copy(start)
    assert read_tree(root) == read_tree(project)
    assert (record.origin, record.working_directory) == (str(project), str(root / "packages/app"))
    assert (run_git(root, "rev-parse", "HEAD"), record.copied_paths, record.notes) == (commit, ("../../dist",), ())


def test_paths_are_relative_to_the_working_directory(project, app, snapshots):
    start = snapshots.create(app)
    write_files(project, {"packages/app/main.js": "fix", "packages/lib/new.js": ""})
    end = snapshots.create(app)
    assert list_changes(snapshots, start, end) == {"main.js": "changed", "../lib/new.js": "added"}
    assert (snapshots.read_file(end, "main.js"), snapshots.read_file(end, "../lib/index.js")) == (b"fix", b"lib")
    assert snapshots.get_path_kind(end, "AGENTS.md") == "absent"


def test_snapshot_of_only_the_subdirectory_is_compared_with_the_working_directory(app, snapshots):
    old = snapshots.create_exact(app)
    assert list_changes(snapshots, old, snapshots.create(write_files(app, {"main.js": "fix"}))) == {
        "main.js": "changed"
    }


@pytest.mark.parametrize("glob", ["tests", "tests/t", "**/t"])
def test_protect_starts_at_the_working_directory(app, store, snapshots, make_copy, glob):
    start = snapshots.create(app)
    root, _ = make_copy(start)
    restore_paths(store, start, write_files(root, {"tests/t": "new", "packages/app/tests/t": "new"}), [glob])
    assert [(root / path).read_text() for path in ("tests/t", "packages/app/tests/t")] == ["new", "old"]


def test_repository_at_the_home_directory_is_not_included(project, app, snapshots, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: project)
    assert snapshots.get_origin(snapshots.create(app)) == app


@pytest.mark.parametrize("is_tracked", [False, True])
def test_repository_that_ignores_the_directory_is_not_included(project, app, snapshots, is_tracked):
    if is_tracked:
        run_git(write_files(project, {"dist/work/tracked": ""}), "add", "-f", "dist/work")
    snapshot_id = snapshots.create(directory := write_files(project / "dist/work", {"a": ""}))
    assert (snapshots.get_origin(snapshot_id), snapshots.get_path_kind(snapshot_id, "a")) == (directory, "file")


def test_repository_with_an_excluded_directory_is_not_included(project, app, store, snapshots):
    write_files(store.root, {"settings.toml": f"[snapshots]\nexcludeFolders = ['{project / 'packages/lib'}']"})
    assert snapshots.get_origin(snapshots.create(app)) == app


def test_copy_in_a_store_inside_a_repository_is_its_own_root(tmp_path, project, snapshots, make_copy):
    start = snapshots.create(write_files(project, {"a": ""}))
    run_git(tmp_path, "init", "-q")
    root, _ = make_copy(start)
    assert snapshots.get_origin(snapshots.create(root)) == root


@posix_only
@pytest.mark.parametrize("limit", ["maxFiles = 9", "maxMegabytes = 1"])
def test_repository_above_a_limit_gives_the_snapshot_of_the_subdirectory(
    project, app, store, snapshots, make_copy, limit
):
    for name, target in {"rules": "../../AGENTS.md", "absolute": app / "main.js", "tests/up": "../main.js"}.items():
        (app / name).symlink_to(target)
    commit_files(app / "nested", {"n": ""})
    write_files(project, {"packages/app/x.log": "", "big.bin": bytes(1_100_000)})
    write_files(store.root, {"settings.toml": f"[snapshots]\n{limit}"})

    reduced, expected = snapshots.create(app), snapshots.create_exact(app)

    assert (snapshots.get_origin(reduced), snapshots.list_changes(reduced, expected)) == (app, ())
    (root, record), (expected_root, _) = make_copy(reduced), make_copy(expected)
    assert record.notes[0].startswith("The snapshot has only the working directory")
    write_files(root, {"dist/out": ""})
    for arguments in (("status", "-s"), ("log", "--stat"), ("-C", "nested", "log")):
        assert run_git(root, *arguments) == run_git(expected_root, *arguments)


def test_writes_after_the_barrier_is_released_are_not_in_the_snapshot(project, app, snapshots, make_copy):
    class WritingBarrier(WriteBarrier):
        def mark_stored(self):
            super().mark_stored()
            assert self.release_when_stored()
            write_files(project, dict.fromkeys(["packages/app/main.js", "packages/lib/index.js", "tests/new"], "fix"))

    root, _ = make_copy(snapshots.create(app, barrier=WritingBarrier()))

    assert [(root / "packages" / path).read_text() for path in ("app/main.js", "lib/index.js")] == ["bug", "lib"]
    assert os.listdir(root / "tests") == ["t"]
    assert snapshots.read_file(snapshots.create(app), "../lib/index.js") == b"fix"


@posix_only
def test_rewriter_maps_working_directories_and_roots():
    copy = WorkingCopy("/copy", "/repo", subdirectory="packages/app")
    rewrite = build_copy_rewriter(copy, ["/earlier/packages/app", "/link", "$LAB_WORKSPACE"])
    inside = "/repo/packages/app/f /earlier/packages/app/f /link/f $LAB_WORKSPACE/f"
    assert rewrite(inside).split() == ["/copy/packages/app/f"] * 4
    assert rewrite("/repo/f /earlier/f $LAB_ROOT/f").split() == ["/copy/f"] * 3
    assert rewrite("/repo/packages/app2") == "/copy/packages/app2"


@pytest.mark.parametrize("protected", [[], ["main.js"]])
def test_git_plumbing_sees_a_clean_copy(project, app, store, snapshots, make_copy, protected):
    commit_files(project / "nested", {"n": "1"})
    start = snapshots.create(app)
    patch = run_git(write_files(app, {"main.js": "fix"}), "diff") + "\n"
    root, _ = make_copy(start)
    if protected:
        restore_paths(store, start, root, protected)
    for directory in (root, root / "nested"):
        run_git(directory, "diff-index", "--quiet", "HEAD")
    run_git(root, "apply", "--index", write_files(project, {"fix.patch": patch}) / "fix.patch")
    assert run_git(root, "diff", "--cached", "--name-only") == "packages/app/main.js"
