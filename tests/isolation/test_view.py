import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_lab_sidecar.dsh.host import HostRuntime
from agent_lab_sidecar.isolation.exposure import find_touched_path
from agent_lab_sidecar.isolation.mounts import is_within, list_outermost_paths
from agent_lab_sidecar.isolation.scope import resolve_scope
from agent_lab_sidecar.isolation.view import CopyView
from agent_lab_sidecar.records.files import WorkingCopy
from agent_lab_sidecar.records.replay import IsolationScope
from agent_lab_sidecar.records.run import Call
from agent_lab_sidecar.suite.format import load_suite
from agent_lab_sidecar.suite.scopes import find_task_scopes
from tests.suite.helpers import write_suite
from tests.support.directories import commit_files, posix_only, run_git, write_files

pytestmark = posix_only


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return write_files(tmp_path / "my project", {"calc.py": "solved", ".venv/pyvenv.cfg": "", ".venv/bin/python": ""})


@pytest.fixture
def build_view(store, project):
    root = write_files(store.replays_directory / "trial" / "workspace", {"calc.py": "unsolved"})
    write_files(store.replays_directory / "sibling" / "workspace", {"calc.py": "solved"})

    def build(scope=None, *, origin=project, environment=None, skills=(), can_mount=True):
        copy = WorkingCopy(str(root), origin and str(origin))
        scope = resolve_scope(scope or IsolationScope(), copy, ())
        return CopyView(store, copy, scope, HostRuntime((), skills, ()), environment or {}, can_mount=can_mount)

    return build


@given(st.lists(st.lists(st.sampled_from(["a", "a-b", "a b", "ab"]), min_size=1, max_size=3), max_size=8))
def test_outermost_paths_cover_every_path_exactly_once(part_lists):
    paths = ["/" + "/".join(parts) for parts in part_lists]
    outermost = list_outermost_paths(paths)
    assert all(sum(is_within(path, directory) for directory in outermost) == 1 for path in paths)


def test_dsh_home_shows_only_what_agents_need(build_view, home, tmp_path):
    visible = ["AGENTS.md", "skills/a/SKILL.md", "attachments/v1/a", "profiles/web/package.json"]
    hidden = ["sessions/a", "storages/a", ".credentials.yaml", ".env", ".agent-lab-host-1/a", "agent-lab/runs/a"]
    write_files(home, dict.fromkeys(visible + hidden, ""))
    logs = write_files(tmp_path / "logs", {"a": ""})
    (home / "cache").symlink_to(logs)
    view = build_view()
    assert [name for name in visible + hidden if view.find_concealed_root(str(home / name))] == hidden
    assert view.find_concealed_root(str(logs / "a"))


@pytest.mark.parametrize("path", ["/", "/usr", "/tmp", "~", "relative", "/a\0b"])
def test_scope_of_an_imported_run_cannot_conceal_the_system_or_the_home(build_view, project, path):
    path = os.path.expanduser(path)
    view = build_view(IsolationScope((path,), (path,)), environment={"PATH": "/usr/bin", "HOME": str(project.parent)})
    assert view.originals == [str(project)]
    assert not any(map(view.find_concealed_root, ["/usr/bin/sh", str(project.parent / ".bashrc")]))
    assert (view.environment["PATH"], view.environment["HOME"]) == ("/usr/bin", str(project.parent))


def test_environment_of_an_original_is_shared_until_the_copy_has_its_own(build_view, project):
    environment, scope = (
        {"PATH": f"{project}/.venv/bin:{project}/target/debug"},
        IsolationScope((str(project),), is_suite=True),
    )
    view = build_view(scope, origin=None, environment=environment)
    assert view.environment["PATH"] == f"{project}/.venv/bin:{view.copy.path}/target/debug"
    assert view.list_mount_points() == [f"{view.copy.path}/.venv"]

    write_files(type(project)(view.copy.path), {".venv/pyvenv.cfg": ""})
    view = build_view(scope, origin=None, environment=environment)
    assert view.environment["PATH"].startswith(f"{view.copy.path}/.venv/bin:")


@pytest.mark.parametrize("origin_name", ["my project", "copy-that-a-check-is-made-from"])
def test_environment_of_a_replays_original_is_never_shared(build_view, project, origin_name):
    scope, origin = IsolationScope((str(project),)), project.with_name(origin_name)
    view = build_view(scope, origin=origin, environment={"PATH": f"{project}/.venv/bin"})
    assert view.find_concealed_root(f"{project}/.venv/bin/python") == str(project)


def test_without_mounts_an_editable_install_is_overridden_by_the_import_path(build_view, project):
    origin = f'{{"url": "{project.as_uri()}", "dir_info": {{"editable": true}}}}'
    write_files(project, {".venv/lib/python3.15/site-packages/calc-1.dist-info/direct_url.json": origin})
    arguments = {"origin": None, "environment": {"PATH": f"{project}/.venv/bin"}}
    assert "PYTHONPATH" not in build_view(IsolationScope((str(project),), is_suite=True), **arguments).environment
    view = build_view(IsolationScope((str(project),), is_suite=True), can_mount=False, **arguments)
    assert view.environment["PYTHONPATH"] == view.copy.path


def test_configured_skills_and_readable_paths_stay_visible(build_view, project, store):
    write_files(project, {"skills/a/SKILL.md": "", "tools/uv": ""})
    write_files(store.root, {"settings.toml": '[replay]\nreadablePaths = ["~/my project/tools"]\n'})
    view = build_view(IsolationScope((str(project),), is_suite=True), origin=None, skills=(str(project / "skills"),))
    names = ["skills/a/SKILL.md", "tools/uv", "calc.py"]
    assert [name for name in names if view.find_concealed_root(str(project / name))] == ["calc.py"]


@pytest.mark.parametrize(
    ("command", "is_touched"),
    [
        ("cat ~/my\\ project/calc.py", True),
        ('cp "$HOME/my project/calc.py" .', True),
        ("cd ..; cd ..; cat sibling/workspace/calc.py", True),
        ("cat ../../*/workspace/calc.py", True),
        ("grep -rh solved ~", True),
        ("cd && find . -name calc.py", True),
        ("python -c \"print(open('../../sibling/workspace/calc.py').read())\"", True),
        ("grep -r add . && cat calc.py *.py 2>/dev/null", False),
        ("ls .. ~; /usr/bin/env python -c 'print(4 / 2 * 3)'", False),
        ("find . -name '*.py' | xargs wc -l", False),
    ],
)
def test_shell_commands_that_reach_a_concealed_path_are_detected(build_view, command, is_touched):
    call = Call("call", "bash", {"command": command}, "ok")
    assert bool(find_touched_path(build_view(can_mount=False), [call])) == is_touched


def test_suite_stands_in_for_its_repository_only_if_the_workspace_is_a_version_of_it(store, project):
    commit = commit_files(project, {"check.sh": "", "README.md": ""})
    run_git(project, "remote", "add", "origin", "https://example.com/team/calc")
    commit_files(project, {"packages/app/package.json": "", "packages/app/app.js": ""})
    write_files(project / "evals", {"fixture/other.txt": "", "package/app.js": ""})
    workspaces = {
        "commit": {"git": "..", "commit": commit},
        "url": {"git": "https://example.com/calc.git", "commit": commit},
        "shallow": {"git": "git@example.com:team/calc.git", "commit": "1" * 40},
        "other-url": {"git": "https://example.com/other.git", "commit": "0" * 40},
        "copy": "project",
        "fixture": "fixture",
        "package": "package",
    }
    tasks = {name: {"prompt": name, "workspace": workspace} for name, workspace in workspaces.items()}
    suite = load_suite(write_suite(project / "evals", tasks=tasks))
    scopes = find_task_scopes(store, suite, dict.fromkeys(tasks), [project / "results"])
    assert [name for name, scope in scopes.items() if str(project) in scope.originals] == [
        "commit",
        "url",
        "shallow",
        "copy",
    ]
    assert scopes["package"].originals[0] == str(project / "packages/app")
    assert {str(project / "evals"), str(project / "results")} <= set(scopes["fixture"].hidden)


@pytest.mark.parametrize(
    ("name", "files", "is_original"),
    [("calc", {}, True), ("calc_tools", {"pyproject.toml": 'name = "Calc-Tools"'}, True), ("tool", {}, False)],
)
def test_installed_project_is_an_original_if_the_copy_has_its_package(
    build_view, project, store, name, files, is_original
):
    write_files(store.replays_directory / "trial" / "workspace", files)
    origin = f'{{"url": "{project.as_uri()}", "dir_info": {{"editable": true}}}}'
    prefix = write_files(
        project.parent / "env", {f"lib/python3.15/site-packages/{name}-1.dist-info/direct_url.json": origin}
    )
    assert (build_view(origin=None, environment={"PATH": f"{prefix}/bin"}).originals == [str(project)]) == is_original
