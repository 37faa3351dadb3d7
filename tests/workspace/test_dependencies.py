"""Copies of a project whose dependencies were installed again after the snapshot."""

import base64
import hashlib
import json
import os
import shutil
import time

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.common.errors import UnavailableError
from agent_lab_sidecar.records.files import DependencyDirectory, UserEdit
from agent_lab_sidecar.snapshots.database import open_database
from agent_lab_sidecar.snapshots.timestamps import wait_for_next_tick
from agent_lab_sidecar.snapshots.tree import load_snapshot, save_snapshot
from agent_lab_sidecar.workspace import dependencies
from tests.support.directories import commit_files, posix_only, write_files

SITE_PACKAGES = ".venv/lib/python3.15/site-packages"


def make_node_package(name, version=1, code="code"):
    return {f"{name}/package.json": json.dumps({"name": name, "version": f"{version}.0.0"}), f"{name}/index.js": code}


def install_node_packages(project, files, *, clean=True):
    if clean:
        shutil.rmtree(project / "node_modules", ignore_errors=True)
    write_files(project / "node_modules", files | {".package-lock.json": json.dumps(sorted(files))})
    wait_for_next_tick(time.time_ns())


def install_distribution(project, name, files, version=1, direct_url=None):
    for dist_info in (project / SITE_PACKAGES).glob(f"{name}-*.dist-info"):
        shutil.rmtree(dist_info)
    dist_info = f"{name}-{version}.dist-info"
    files = files | {f"{dist_info}/INSTALLER": str(time.time_ns())}
    files |= {f"{dist_info}/direct_url.json": json.dumps(direct_url)} if direct_url else {}
    digests = {path: base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()) for path, text in files.items()}
    record = "".join(f"{path},sha256={digests[path].decode().rstrip('=')},{len(files[path])}\n" for path in files)
    write_files(project / SITE_PACKAGES, files | {f"{dist_info}/RECORD": f"{record}{dist_info}/RECORD,,\n"})
    write_files(project, {".venv/pyvenv.cfg": "home = /usr/bin"})


def read_contents(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


NODE_PACKAGES = make_node_package("a") | make_node_package("@scope/b") | make_node_package("a/node_modules/c")


@pytest.fixture
def node_project(project):
    commit_files(project, {".gitignore": "node_modules\ndist\n", "app/main.js": ""})
    install_node_packages(project, NODE_PACKAGES)
    return project


@pytest.mark.parametrize("added", [{}, make_node_package("new") | make_node_package("a/node_modules/new")])
@pytest.mark.parametrize("clean", [False, True], ids=["install", "ci"])
def test_node_modules_are_restored_without_later_packages(node_project, snapshots, make_copy, added, clean):
    start, expected = snapshots.create(node_project), read_contents(node_project / "node_modules")
    install_node_packages(node_project, NODE_PACKAGES | added if clean else added, clean=clean)
    write_files(node_project, {"dist/app.js": "fix", "node_modules/.cache/app.js": "fix", "node_modules/a/.tmp/x": ""})
    root, record = make_copy(start)
    assert (read_contents(root / "node_modules"), record.missing) == (expected, ())
    assert not (root / "dist").exists()


@pytest.mark.parametrize("steps", ["patch", "ci patch", "patch install", "ci pause patch install", "upgrade", "remove"])
def test_changed_node_package_is_missing(node_project, snapshots, make_copy, monkeypatch, steps):
    start = snapshots.create(node_project / "app")
    actions = {
        "patch": lambda: write_files(node_project, {"node_modules/a/index.js": "fix"}),
        "ci": lambda: install_node_packages(node_project, NODE_PACKAGES),
        "install": lambda: install_node_packages(node_project, {}, clean=False),
        "pause": lambda: (monkeypatch.setattr(dependencies, "_MAX_EXTRACTION_PAUSE_NS", 5 * 10**8), time.sleep(0.6)),
        "upgrade": lambda: install_node_packages(node_project, NODE_PACKAGES | make_node_package("a", 2, "fix")),
        "remove": lambda: (node_project / "node_modules/a/package.json").unlink(),
    }
    for step in steps.split():
        actions[step]()
    root, record = make_copy(start)
    assert record.missing_dependencies == (DependencyDirectory("../node_modules", ("a",)),)
    assert record.missing == ("../node_modules",)
    assert "fix" not in read_contents(root / "node_modules").values()


@pytest.mark.parametrize(("code", "missing"), [("bug", ()), ("fix", ("node_modules",))])
def test_installed_copy_of_a_local_package_must_equal_its_start_state(project, snapshots, make_copy, code, missing):
    commit_files(project, {".gitignore": "node_modules"} | make_node_package("own", code="bug"))
    install_node_packages(project, make_node_package("own", code="bug"))
    start = snapshots.create(project)
    install_node_packages(project, make_node_package("own", code=code))
    root, record = make_copy(start)
    assert record.missing == missing
    assert read_contents(root / "node_modules").get("own/index.js") == (None if missing else "bug")


@posix_only
def test_symlinks_of_pnpm_and_workspaces_lead_into_the_copy(node_project, snapshots, make_copy):
    def install():
        install_node_packages(node_project, make_node_package(".pnpm/d@1/node_modules/d"))
        (node_project / "node_modules/d").symlink_to(".pnpm/d@1/node_modules/d")
        (node_project / "node_modules/app").symlink_to(node_project / "app")

    install()
    start = snapshots.create(node_project)
    install()
    root, record = make_copy(start)
    assert ((root / "node_modules/d/index.js").read_text(), record.omitted_paths) == ("code", ())
    assert (root / "node_modules/app").resolve() == root / "app"


def test_recreated_virtual_environment_is_restored_with_its_old_editable_install(project, snapshots, make_copy):
    editable = {"dir_info": {"editable": True}}
    install_distribution(project, "dep", {"dep/__init__.py": "code"})
    install_distribution(project, "own", {"own.pth": f"{project}/src"}, direct_url=editable)
    start = snapshots.create(project)
    shutil.rmtree(project / ".venv")
    install_distribution(project, "dep", {"dep/__init__.py": "code"})
    install_distribution(project, "new", {"new.py": "fix"})
    install_distribution(project, "own", {"own.pth": f"{project}/fix"}, version=2, direct_url=editable)
    root, record = make_copy(start)
    assert sorted(os.listdir(root / SITE_PACKAGES)) == ["dep", "dep-1.dist-info", "own-1.dist-info", "own.pth"]
    contents = read_contents(root / SITE_PACKAGES)
    assert (contents["dep/__init__.py"], contents["own.pth"], record.missing) == ("code", f"{root}/src", ())


@pytest.mark.parametrize("change", ["patch", "reinstall"])
def test_changed_distribution_is_missing(project, snapshots, make_copy, change):
    install_distribution(project, "own", {"own.py": "bug"})
    start = snapshots.create(project)
    if change == "patch":
        write_files(project / SITE_PACKAGES, {"own.py": "fix"})
    else:
        install_distribution(project, "own", {"own.py": "fix"})
    root, record = make_copy(start)
    assert record.missing_dependencies == (DependencyDirectory(".venv", ("own",)),)
    assert read_contents(root / SITE_PACKAGES) == {}


def test_missing_dependencies_of_a_sibling_package_are_only_noted(node_project, snapshots, make_copy):
    install_distribution(node_project / "docs", "dep", {"dep.py": ""})
    start = snapshots.create(node_project / "app")
    write_files(node_project / "docs" / SITE_PACKAGES, {"dep.py": "patched"})
    _, record = make_copy(start)
    assert (record.missing_dependencies, [note.code for note in record.notes]) == ((), ["workspace.packages-missing"])


def test_snapshot_without_manifests_detects_a_reinstallation(node_project, store, snapshots, make_copy):
    start = snapshots.create(node_project)
    with open_database(store) as database, database.open_transaction():
        save_snapshot(database, "old", replace(load_snapshot(database, start), dependencies=None))
    install_node_packages(node_project, make_node_package("new"), clean=False)
    assert make_copy("old")[1].missing_dependencies == ()
    install_node_packages(node_project, NODE_PACKAGES)
    assert make_copy("old")[1].missing_dependencies == (DependencyDirectory("node_modules"),)


def test_export_contains_no_file_of_a_dependency_directory(node_project, snapshots):
    start = snapshots.create(write_files(node_project, {"node_modules/.modules.yaml": "private registry"}))
    assert b"private registry" not in snapshots.export_snapshots([start])


def test_trial_cannot_run_until_setup_installs_the_missing_packages(node_project, snapshots, open_trial):
    start = snapshots.create(node_project)
    install_node_packages(node_project, NODE_PACKAGES | make_node_package("a", 2))
    with pytest.raises(UnavailableError, match=r"node_modules cannot be restored.*: a\. .*--setup"):
        open_trial(start)[1].finish_setup()

    root, workspace = open_trial(start, setup=("npm ci",))
    assert not (root / "node_modules").exists()
    with pytest.raises(UnavailableError, match="setup commands did not install"):
        workspace.finish_setup()
    install_node_packages(root, NODE_PACKAGES)
    workspace.finish_setup()
    assert (workspace.copy.missing, workspace.capture_files().before_setup) == ((), start)


@pytest.mark.parametrize("is_patched", [False, True])
def test_packages_that_the_user_installed_arrive_before_their_prompt(node_project, snapshots, open_trial, is_patched):
    start = snapshots.create(node_project)
    write_files(node_project, {"node_modules/a/index.js": "fix"} if is_patched else {})
    before = snapshots.create(node_project)
    install_node_packages(node_project, make_node_package("new"), clean=False)
    installations = (DependencyDirectory("node_modules", ("new",)),)
    edit = UserEdit(1, before, snapshots.create(node_project), installations=installations)
    root, workspace = open_trial(start, user_edits=(edit,))
    assert not (root / "node_modules/new").exists()
    if is_patched:
        with pytest.raises(UnavailableError, match="installed in node_modules before prompt 2 cannot be restored"):
            workspace.prepare_prompt(1)
        assert "fix" not in read_contents(root / "node_modules").values()
    else:
        workspace.prepare_prompt(1)
        assert read_contents(root / "node_modules") == read_contents(node_project / "node_modules")


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_install_script_does_not_reject_an_unchanged_user_package(node_project, snapshots, open_trial, is_rewritten):
    start = snapshots.create(write_files(node_project, {"package.json": '{"scripts": {"postinstall": "husky"}}'}))
    install_node_packages(node_project, make_node_package("new"), clean=False)
    installations = (DependencyDirectory("node_modules", ("new",)),)
    edit = UserEdit(1, start, snapshots.create(node_project), installations=installations)
    root, workspace = open_trial(start, user_edits=(edit,))
    if is_rewritten:
        install_node_packages(node_project, make_node_package("new", code="fix"), clean=False)
        with pytest.raises(UnavailableError, match="before prompt 2 cannot be restored"):
            workspace.prepare_prompt(1)
    else:
        workspace.prepare_prompt(1)
        assert (root / "node_modules/new/index.js").read_text() == "code"
