"""Copies of a Node project whose reinstalled packages differ although their package.json files are the same."""

import json
import shutil

import pytest

from agent_lab_sidecar.common.errors import UnavailableError
from agent_lab_sidecar.records.files import DependencyDirectory
from tests.support.directories import commit_files, posix_only, write_files

PACKAGE = {"@s/a/package.json": '{"name": "@s/a"}', "@s/a/index.js": "code"}
STATE_FILES = {
    "node_modules/.package-lock.json": '{"packages": {"node_modules/@s/a": {"integrity": "SOURCE"}}}',
    "node_modules/.pnpm/lock.yaml": "packages:\n\n  '@s/a@file:a.tgz':\n    resolution: {integrity: SOURCE}\n",
    "node_modules/.yarn-integrity": '{"lockfileEntries": {"@s/a@file:a.tgz": "file:a.tgz#SOURCE"}}',
    "node_modules/.yarn-state.yml": '"@s/a@file:a.tgz::hash=SOURCE":\n  locations:\n    - "node_modules/@s/a"\n',
    "bun.lock": '{\n  "packages": {\n    "@s/a": ["@s/a@a.tgz", {}, "SOURCE"],\n  }\n}\n',
}
LIBRARY = {"lib/package.json": '{"name": "lib", "main": "dist/index.js"}'}


def install_packages(project, files=PACKAGE, links=()):
    shutil.rmtree(project / "node_modules", ignore_errors=True)
    write_files(project / "node_modules", files | {".package-lock.json": "{}"})
    for name in links:
        (project / "node_modules" / name).symlink_to(f"../{name}")


@pytest.fixture(autouse=True)
def initialize_repository(project):
    commit_files(project, {".gitignore": "node_modules\ndist\ncoverage\n", "app/package.json": "{}"})


@pytest.mark.parametrize("state_file", STATE_FILES)
@pytest.mark.parametrize("parent", [".", "app"], ids=["root", "workspace"])
@pytest.mark.parametrize("source", ["old", "new"])
def test_package_from_another_archive_is_missing(project, snapshots, make_copy, state_file, parent, source):
    def install_archive(integrity):
        write_files(project / parent / "node_modules", PACKAGE)
        write_files(project, {state_file: STATE_FILES[state_file].replace("SOURCE", integrity)})

    install_archive("old")
    start = snapshots.create(project)
    install_archive(source)
    root, record = make_copy(start)
    assert [missing.packages for missing in record.missing_dependencies] == ([] if source == "old" else [("@s/a",)])
    assert (root / parent / "node_modules/@s/a/index.js").exists() == (source == "old")


@posix_only
@pytest.mark.parametrize("directory", [".", "app"])
@pytest.mark.parametrize(
    ("scripts", "can_patch"),
    [
        ({"postinstall": "make"}, True),
        ({"prepare": "patch-package"}, True),
        ({"prepare": "npm run fix", "fix": "sh fix.sh"}, True),
        ({"prepare": "husky && npm run build", "build": "tsc", "release": "npm version patch"}, False),
    ],
)
def test_package_that_a_script_can_patch_is_missing(project, snapshots, make_copy, directory, scripts, can_patch):
    install_packages(project, links=["app"])
    start = snapshots.create(project)
    files = {"package.json": json.dumps({"scripts": scripts}), "fix.sh": "cp fix.js node_modules/@s/a/index.js"}
    write_files(project / directory, files)
    assert make_copy(start)[1].missing == ()
    install_packages(project, links=["app"])
    root, record = make_copy(start)
    assert record.missing == (("node_modules",) if can_patch else ())
    assert (root / "node_modules/@s/a/index.js").exists() != can_patch


@pytest.mark.parametrize("name", [".prisma", ".pnpm/client@1/node_modules/.prisma"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_rewritten_generated_modules_require_setup(project, snapshots, make_copy, open_trial, name, is_deleted):
    caches = {".vite/deps/a.js": "", ".cache/a.js": "", ".tool/state.json": ""}
    generated = {f"{name}/client/index.js": "code"}
    install_packages(project, PACKAGE | caches | generated)
    start = snapshots.create(project)
    write_files(project / "node_modules", caches)
    assert make_copy(start)[1].missing == ()
    install_packages(project, PACKAGE if is_deleted else PACKAGE | generated)
    root, workspace = open_trial(start, setup=("npm ci",))
    assert workspace.copy.missing_dependencies == (DependencyDirectory("node_modules", (".prisma",)),)
    install_packages(root)
    with pytest.raises(UnavailableError, match="setup commands did not install"):
        workspace.finish_setup()
    install_packages(root, PACKAGE | generated)
    workspace.finish_setup()


@posix_only
@pytest.mark.parametrize("is_deleted", [False, True])
def test_rebuilt_output_of_a_linked_library_requires_setup(project, snapshots, open_trial, is_deleted):
    write_files(project, LIBRARY | {"lib/dist/index.js": "code", "lib/dist/other.js": "code"})
    install_packages(project, links=["lib"])
    start = snapshots.create(project / "app")
    write_files(project, {"lib/dist/index.js": "code"})
    if is_deleted:
        shutil.rmtree(project / "lib/dist")
    _, workspace = open_trial(start)
    assert "../node_modules" in workspace.copy.missing
    with pytest.raises(UnavailableError, match=r"build output.*: lib/dist\. .*--setup"):
        workspace.finish_setup()

    root, workspace = open_trial(start, setup=("npm ci",))
    install_packages(root, links=["lib"])
    with pytest.raises(UnavailableError, match="setup commands did not install"):
        workspace.finish_setup()
    write_files(root, {"lib/dist/index.js": "code"})
    workspace.finish_setup()


@posix_only
def test_output_of_an_indirectly_linked_library_is_missing(project, snapshots, make_copy):
    write_files(project, LIBRARY | {"lib/dist/index.js": "code", "ui/package.json": "{}"})
    for parent, name in (("app", "ui"), ("ui", "lib")):
        (project / parent / "node_modules").mkdir()
        (project / parent / "node_modules" / name).symlink_to(f"../../{name}")
    start = snapshots.create(project / "app")
    write_files(project, {"lib/dist/index.js": "code"})
    expected = DependencyDirectory("node_modules", ("./ui/node_modules/lib/dist",))
    assert make_copy(start)[1].missing_dependencies == (expected,)


@posix_only
@pytest.mark.parametrize(
    ("working_directory", "path"),
    [(".", "lib/dist/a.js"), ("lib", "lib/dist/a.js"), ("lib", "app/dist/a.js"), ("app", "lib/coverage/a.js")],
    ids=["root", "own package", "application", "report"],
)
def test_other_output_is_omitted_without_an_error(project, snapshots, make_copy, working_directory, path):
    write_files(project, LIBRARY | {path: "bug"})
    install_packages(project, links=["app", "lib"])
    start = snapshots.create(project / working_directory)
    write_files(project, {path: "fix"})
    root, record = make_copy(start)
    assert (record.missing, (root / path).exists()) == ((), False)
