import os
import random
import shutil
import subprocess
import venv

import pytest

from agent_lab_sidecar.common.errors import ConflictError, UnavailableError
from agent_lab_sidecar.common.globs import compile_workspace_globs
from agent_lab_sidecar.workspace.copies import create_copy, remove_copy, restore_paths
from tests.support.directories import commit_files, list_changes, posix_only, read_tree, write_files


def test_copy_has_the_snapshot_state_and_does_not_modify_the_original(project, snapshots, make_copy):
    commit_files(project, {"calc.py": "a - b"})
    start = snapshots.create(project)
    commit_files(project, {"calc.py": "a + b"})
    before = read_tree(project, with_git=True)
    snapshots.create(project)
    copy, record = make_copy(start)
    assert (copy / "calc.py").read_text() == "a - b"
    write_files(copy, {"calc.py": "other"})
    assert list_changes(snapshots, start, snapshots.create(copy)) == {"calc.py": "changed"}
    assert record.origin == str(project)
    assert read_tree(project, with_git=True) == before


@pytest.mark.parametrize("file_count", [1, 150])
def test_edit_right_after_copying_is_detected_despite_equal_size_and_mtime(project, snapshots, make_copy, file_count):
    start = snapshots.create(write_files(project, {f"f{n}": "a - b" for n in range(file_count)}))
    copy, _ = make_copy(start)
    for file in copy.iterdir():
        status = file.stat()
        file.write_text("a + b")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(list_changes(snapshots, start, snapshots.create(copy))) == file_count


def test_ignored_files_changed_after_the_snapshot_are_omitted(project, snapshots, make_copy):
    commit_files(project, {".gitignore": "dist/\nnode_modules/\nout/\n*.log"})
    write_files(
        project, {"dist/app.js": "bug", "dist/logo": "", "node_modules/m/i.js": "m", "old.log": "", "deleted.log": ""}
    )
    start, status = snapshots.create(project), (project / "dist/app.js").stat()
    write_files(project, {"dist/app.js": "fix", "dist/new/map": "fix", "out/answer": "fix"})
    os.utime(project / "dist/app.js", ns=(status.st_atime_ns, status.st_mtime_ns))
    (project / "deleted.log").unlink()
    copy, record = make_copy(start)
    assert record.copied_paths == ("dist", "node_modules", "old.log")
    assert record.omitted_paths == ("dist/app.js", "dist/new/map", "out")
    assert record.missing == ("deleted.log",)
    assert os.listdir(copy / "dist") == ["logo"]
    assert not (copy / "out").exists()
    assert read_tree(copy / "node_modules") == read_tree(project / "node_modules")


def test_path_lists_are_truncated(project, snapshots, make_copy):
    start = snapshots.create(write_files(project, {".gitignore": "*.o"} | {f"old{n}.o": "" for n in range(300)}))
    write_files(project, {f"new{n}.o": "" for n in range(300)})
    copy, record = make_copy(start)
    assert (len(record.copied_paths), len(record.omitted_paths), len(os.listdir(copy))) == (100, 100, 301)
    assert [note.endswith("and 195 more.") for note in record.notes] == [True, True]
    assert [note.code for note in record.notes] == ["workspace.more-copied-paths", "workspace.more-omitted-paths"]


@posix_only
def test_hard_link_is_omitted_only_if_it_was_added_after_the_snapshot(project, snapshots, make_copy, tmp_path):
    cache = write_files(tmp_path / "cache", {"old": "", "new": ""})
    write_files(project, {".gitignore": "deps", "deps/a/x": "", "deps/b/x": ""})
    os.link(cache / "old", project / "deps/a/old")
    start = snapshots.create(project)
    os.link(cache / "old", tmp_path / "another-project")
    os.link(cache / "new", project / "deps/b/new")
    copy, record = make_copy(start)
    assert record.omitted_paths == ("deps/b/new",)
    assert (copy / "deps/a/old").stat().st_nlink == 1


@posix_only
@pytest.mark.parametrize("rules", [{".gitignore": ".venv"}, {".venv/.gitignore": "*"}, {}])
@pytest.mark.parametrize("install_type", ["path", "finder"])
def test_editable_install_imports_from_the_copy(project, snapshots, make_copy, rules, install_type):
    venv.create(project / ".venv", symlinks=True)
    (site,) = project.glob(".venv/lib/*/site-packages")
    finder = f"import sys; sys.path.append({str(project / 'src')!r})"
    write_files(
        site,
        {"calc.pth": f"{project}/src"}
        if install_type == "path"
        else {"e.pth": "import __editable___calc_finder", "__editable___calc_finder.py": finder},
    )
    script = (
        f"#!{project}/.venv/bin/python\nimport calc, sys\nprint(calc.__file__, sys.prefix, '{project}2', sep='\\n')"
    )
    write_files(project, {"src/calc.py": "", ".venv/bin/where": script} | rules)
    (project / ".venv/bin/where").chmod(0o755)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    subprocess.run([project / ".venv/bin/python", "-c", "pass"], check=True, env=env)
    start = snapshots.create(project)
    copy, _ = make_copy(start)
    end = snapshots.create(copy)
    assert snapshots.list_changes(start, end) == ()
    for directory in (copy, make_copy(end)[0]):
        lines = subprocess.check_output([directory / ".venv/bin/where"], text=True, env=env).splitlines()
        assert lines == [f"{directory}/src/calc.py", f"{directory}/.venv", f"{project}2"]


@posix_only
@pytest.mark.parametrize("link_directory", ["links", "ignored"])
def test_no_symlink_resolves_into_the_original(project, snapshots, make_copy, tmp_path, link_directory):
    write_files(project, {"src/f": "", ".gitignore": "ignored", "../shared/g": "g"})
    (tmp_path / "alias").symlink_to(project)
    (project / link_directory).mkdir()
    internal_targets = {
        "rel": "../src/f",
        "abs": project / "src/f",
        "round": f"../../{project.name}/src/f",
        "alias": tmp_path / "alias/src/f",
    }
    for name, target in (internal_targets | {"top": project, "above": tmp_path, "beside": "../../shared/g"}).items():
        (project / link_directory / name).symlink_to(target)
    start = snapshots.create(project)
    copy, _ = make_copy(start)
    assert {(copy / link_directory / name).resolve() for name in internal_targets} == {copy / "src/f"}
    assert (copy / link_directory / "top").resolve() == copy
    assert not (copy / link_directory / "above" / project.name).exists()
    assert (copy / link_directory / "beside").read_text() == "g"
    for link in (copy / link_directory).iterdir():
        target = link.readlink()
        link.unlink()
        link.symlink_to(target)
    assert snapshots.list_changes(start, snapshots.create(copy)) == ()


def test_copy_of_an_end_snapshot_has_the_build_output_of_the_trial(project, snapshots, make_copy):
    trial, _ = make_copy(snapshots.create(write_files(project, {".gitignore": "dist", "dist/out": "old"})))
    end = snapshots.create(write_files(trial, {"dist/out": "built"}))
    assert (make_copy(end)[0] / "dist/out").read_text() == "built"


def test_copy_is_created_without_the_original_directory(project, snapshots, make_copy):
    commit_files(project, {".gitignore": "deps", "a": "1", "deps/m": ""})
    start = snapshots.create(project)
    project.rename(project.with_name("moved"))
    copy, record = make_copy(start)
    assert sorted(os.listdir(copy)) == [".git", ".gitignore", "a"]
    assert record.missing == ("deps",)
    assert record.notes[0].code == "snapshots.history-missing"


def test_non_empty_directory_is_not_overwritten(project, store, snapshots):
    snapshot_id = snapshots.create(write_files(project, {"a": "1"}))
    with pytest.raises(ConflictError, match="already exists"):
        create_copy(store, snapshot_id, project)
    assert os.listdir(project) == ["a"]


@posix_only
def test_remove_copy_does_not_follow_symlinks(project, store, snapshots, make_copy):
    copy, _ = make_copy(snapshots.create(write_files(project, {"locked/a": "1"})))
    (copy / "back").symlink_to(project)
    (copy / "locked").chmod(0)
    remove_copy(copy)
    assert os.listdir(store.replays_directory) == []
    assert (project / "locked/a").exists()


@pytest.mark.parametrize(
    "globs",
    [["check.sh", "tests", "app/[id].t"], ["./*.sh", "tests/**", "app\\[id].t"], [" check.sh", "tests/", "**/*.t"]],
)
def test_protect_restores_files_directories_and_globs(project, store, snapshots, make_copy, globs):
    start = snapshots.create(
        write_files(project, dict.fromkeys(["check.sh", "tests/a/t", "tests/u", "app/[id].t", "src/tests/x"], "old"))
    )
    copy, _ = make_copy(start)
    write_files(copy, dict.fromkeys(["check.sh", "tests/conftest.py", "tests/u", "app/[id].t", "src/tests/x"], "new"))
    shutil.rmtree(copy / "tests/a")
    restore_paths(store, start, copy, globs)
    assert list_changes(snapshots, start, snapshots.create(copy)) == {"src/tests/x": "changed"}


@posix_only
def test_protect_never_writes_through_a_link(project, store, snapshots, make_copy, tmp_path):
    start = snapshots.create(write_files(project, {"check.sh": "old", "tests/t": "old", "hard": "old"}))
    copy, _ = make_copy(start)
    outside_directory = write_files(tmp_path / "outside", {"t": "mine"})
    shutil.rmtree(copy / "tests")
    (copy / "check.sh").unlink()
    (copy / "hard").unlink()
    (copy / "tests").symlink_to(outside_directory)
    (copy / "check.sh").symlink_to(outside_directory / "t")
    os.link(outside_directory / "t", copy / "hard")
    restore_paths(store, start, copy, ["check.sh", "tests/t", "hard"])
    assert (outside_directory / "t").read_text() == "mine"
    assert read_tree(copy) == read_tree(project)


@posix_only
def test_protect_restores_the_target_of_a_protected_symlink(project, store, snapshots, make_copy):
    write_files(project, {"scripts/real.sh": "old", "lib/t/a": "old", "lib/other": "old"})
    (project / "check.sh").symlink_to("scripts/real.sh")
    (project / "tests").symlink_to("lib/t")
    start = snapshots.create(project)
    copy, _ = make_copy(start)
    write_files(copy, {"check.sh": "new", "tests/a": "new", "lib/other": "new"})
    restore_paths(store, start, copy, ["check.sh", "tests/a"])
    assert list_changes(snapshots, start, snapshots.create(copy)) == {"lib/other": "changed"}


def test_protect_restores_an_ignored_file_only_while_the_original_is_unchanged(project, store, snapshots, make_copy):
    start = snapshots.create(write_files(project, {".gitignore": "local", "local/check.sh": "old", "local/out": "old"}))
    copy, _ = make_copy(start)
    write_files(copy, {"local/check.sh": "new", "local/out": "new"})
    restore_paths(store, start, copy, ["local/check.sh"])
    assert [(copy / "local" / name).read_text() for name in ("check.sh", "out")] == ["old", "new"]
    write_files(project, {"local/check.sh": "later"})
    with pytest.raises(UnavailableError, match=r"Cannot restore local/check\.sh"):
        restore_paths(store, start, copy, ["local/check.sh"])
    shutil.rmtree(project / "local")
    with pytest.raises(UnavailableError, match="Cannot restore local"):
        restore_paths(store, start, copy, ["local/check.sh"])


def test_protect_does_not_remove_an_ignored_file_that_it_cannot_restore(project, store, snapshots, make_copy):
    start = snapshots.create(
        write_files(project, {".gitignore": "local", "local/a/t": "old", "tests/t": "old", "tests/tls.pem": "key"})
    )
    copy, _ = make_copy(start)
    write_files(copy, {"tests/t": "new", "local/a/t": "new"})
    (project / "tests/tls.pem").unlink()
    restore_paths(store, start, copy, ["tests", "local/**"])
    assert [(copy / path).read_text() for path in ("tests/t", "local/a/t", "tests/tls.pem")] == ["old", "old", "key"]


@posix_only
def test_protect_matches_a_symlink_target_literally(project, store, snapshots, make_copy):
    write_files(project, dict.fromkeys(["~/[a]*\\ ", "~/ab"], "old"))
    (project / "check.sh").symlink_to("~/[a]*\\ ")
    start = snapshots.create(project)
    copy, _ = make_copy(start)
    write_files(copy, {"check.sh": "new", "~/ab": "new"})
    restore_paths(store, start, copy, ["check.sh"])
    assert list_changes(snapshots, start, snapshots.create(copy)) == {"~/ab": "changed"}


@posix_only
@pytest.mark.parametrize("seed", range(4))
def test_protect_restores_exactly_the_paths_that_the_globs_match(project, store, snapshots, make_copy, seed):
    rng = random.Random(seed)
    directories = ["", "a/", "a/a/", "a/[b]/", "b/", "!x/b/"]
    names = ["c", "c.x", "1", "[id].x", "i.x", "#x", "[", "x\ny"]
    segments = [
        "a",
        "b",
        "[b]",
        "!x",
        "*",
        "**",
        "?",
        "*.x",
        "[[:alpha:]]",
        "[[:digit:]]*",
        "[z-a]",
        "[!a]",
        ".",
        *names,
    ]
    paths = [directory + name for directory in directories for name in names]
    original = dict.fromkeys(rng.sample(paths, 36), "old")
    start = snapshots.create(write_files(project, original))
    restored_count = 0
    for _ in range(15):
        globs = [
            rng.choice(["", "./", "**/"])
            + "/".join(rng.choices(segments, k=rng.randint(1, 2)))
            + rng.choice(["", "/", "\\"])
            for _ in range(rng.randint(1, 3))
        ]
        copy, _ = make_copy(start)
        for path in original:
            (copy / path).unlink()
        modified = dict.fromkeys(rng.sample(paths, 36), "new")

        restore_paths(store, start, write_files(copy, modified), globs)

        protected = set(filter(compile_workspace_globs(globs).matches_path, paths))
        actual = {path: (copy / path).read_text() for path in paths if (copy / path).exists()}
        assert actual == {path: text for path, text in original.items() if path in protected} | {
            path: text for path, text in modified.items() if path not in protected
        }, globs
        restored_count += len(protected)
        remove_copy(copy)
    assert 0 < restored_count < 15 * len(paths)
