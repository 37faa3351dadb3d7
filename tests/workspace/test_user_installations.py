"""The packages that the user installs between turns, in a trial whose agent installed other ones."""

import json

import pytest

from agent_lab_sidecar.common.errors import UnavailableError
from agent_lab_sidecar.records.files import DependencyDirectory, UserEdit
from tests.support.directories import commit_files, posix_only, write_files
from tests.workspace.test_dependencies import (
    SITE_PACKAGES,
    install_distribution,
    install_node_packages,
    make_node_package,
    read_contents,
)


@pytest.fixture
def record_installation(project, snapshots, open_trial):
    """A function that records an installation by the baseline and one by the user, and opens a trial."""
    commit_files(project, {".gitignore": "node_modules\n.venv\n"})

    def record(path, install_as_baseline, install_as_user):
        start = snapshots.create(project)
        install_as_baseline()
        before = snapshots.create(project)
        install_as_user()
        edit = UserEdit(1, before, snapshots.create(project), installations=(DependencyDirectory(path, ("two",)),))
        return open_trial(start, user_edits=(edit,))

    return record


@pytest.fixture
def open_node_trial(project, record_installation):
    """A function that opens a trial whose baseline installed the package `one`, after which the user added `files`."""
    return lambda files: record_installation(
        "node_modules",
        lambda: install_node_packages(project, make_node_package("one")),
        lambda: install_node_packages(project, files, clean=False),
    )


@pytest.mark.parametrize("trial_files", [{}, make_node_package("alt"), make_node_package("two", 2) | {"two/old": ""}])
def test_only_the_users_node_packages_are_added(open_node_trial, trial_files):
    users_files = make_node_package("two") | make_node_package("two/node_modules/nested") | {".bin/two": "script"}
    root, workspace = open_node_trial(users_files)
    write_files(root, {f"node_modules/{path}": text for path, text in trial_files.items()})
    workspace.prepare_prompt(1)
    expected = {path: text for path, text in trial_files.items() if path.startswith("alt/")} | users_files
    assert read_contents(root / "node_modules") == expected


def test_package_that_depends_on_the_baselines_needs_it_in_the_trial(open_node_trial):
    root, workspace = open_node_trial({"two/package.json": json.dumps({"dependencies": {"one": "1"}})})
    with pytest.raises(UnavailableError, match="before prompt 2 cannot be restored: two"):
        workspace.prepare_prompt(1)
    install_node_packages(root, make_node_package("one"))
    workspace.prepare_prompt(1)
    assert (root / "node_modules/two/package.json").exists()


@posix_only
def test_package_is_not_written_through_a_symlink(open_node_trial, tmp_path):
    root, workspace = open_node_trial(make_node_package("@scope/two"))
    (root / "node_modules").mkdir()
    (root / "node_modules/@scope").symlink_to(outside := write_files(tmp_path / "outside", {"two/index.js": "old"}))
    workspace.prepare_prompt(1)
    assert read_contents(outside) == {"two/index.js": "old"}


def test_only_the_users_distributions_are_added_or_upgraded(project, record_installation):
    install_distribution(project, "two", {"two/old.py": "1"})

    def upgrade_distribution():
        (project / SITE_PACKAGES / "two/old.py").unlink()
        install_distribution(project, "two", {"two/new.py": "2"}, version=2)

    root, workspace = record_installation(
        ".venv", lambda: install_distribution(project, "one", {"one.py": ""}), upgrade_distribution
    )
    install_distribution(root, "two", {"two/old.py": "1"})
    install_distribution(root, "alt", {"alt.py": ""})
    workspace.prepare_prompt(1)
    names = {path.removesuffix("/RECORD").removesuffix("/INSTALLER") for path in read_contents(root / SITE_PACKAGES)}
    assert names == {"alt.py", "alt-1.dist-info", "two/new.py", "two-2.dist-info"}


def test_environment_that_only_the_baseline_created_is_not_copied(project, record_installation):
    root, workspace = record_installation(
        ".venv",
        lambda: install_distribution(project, "one", {"one.py": ""}),
        lambda: install_distribution(project, "two", {"two.py": ""}),
    )
    with pytest.raises(UnavailableError, match=r"installed in \.venv"):
        workspace.prepare_prompt(1)
    assert not (root / ".venv").exists()
