"""Each method of installing the plugin into DSH, from outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agent_lab_sidecar.dsh.bundle import BUNDLE_ROOT
from tests.host.test_experiments import COMPARE, COMPARE_ARGS, LIST, RUN, RUN_ARGS, child_fixing_script, is_child
from tests.support.dsh_environment import FIXED_CHECK, PRO, create_environment, script_responses

DSH_COMMAND = [str(Path(sys.executable).with_name("dsh"))]


def run_command(*argv, **options):
    result = subprocess.run([str(argument) for argument in argv], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@pytest.fixture(scope="module")
def repository():
    """A git repository with a copy of the working tree."""
    with create_environment() as dsh_environment:
        directory = dsh_environment.directory / "agent lab"
        file_list = run_command("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=BUNDLE_ROOT)
        for name in file_list.splitlines():
            if (BUNDLE_ROOT / name).exists():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(BUNDLE_ROOT / name, directory / name)
        for git_args in (["init"], ["add", "."], ["commit", "-m", "Release"]):
            run_command("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *git_args, cwd=directory)
        yield directory.rename(dsh_environment.directory / "agent-lab")


def install_package(dsh_environment, source):
    venv_directory = dsh_environment.directory / "环境 venv"
    run_command("uv", "venv", "--python", sys.executable, venv_directory)
    run_command("uv", "pip", "install", "--python", venv_directory, f"dsh-agent-lab-sidecar[dsh] @ {source}")
    dsh_environment.command = [str(venv_directory / "bin" / "agent-lab")]
    return venv_directory


def assert_record_replay_and_check_work(dsh_environment):
    dsh_environment.wait_for_sidecar()
    baseline = dsh_environment.record_baseline()
    dsh_environment.set_checks(baseline, FIXED_CHECK)
    (replay,) = dsh_environment.run_cli("replay", baseline["id"], "--variant", PRO, "--json").json["runs"]
    assert [dsh_environment.run_cli("check", "--run", run["id"]).returncode for run in (baseline, replay)] == [0, 1]


def read_profile_files(dsh_environment):
    return {path: path.is_file() and path.read_bytes() for path in (dsh_environment.home / "profiles").rglob("*")}


def test_wheel_installs_into_a_profile_and_serves_the_experiment_tools(dsh_environment, repository):
    run_command("uv", "build", "--wheel", "--out-dir", dsh_environment.directory, repository)
    venv_directory = install_package(dsh_environment, next(dsh_environment.directory.glob("*.whl")).as_uri())
    assert [dsh_environment.run_cli("install", PATH="").returncode for _ in range(2)] == [0, 0]
    dsh_environment.start(launcher=[*DSH_COMMAND, "--profile", "web"])
    assert_record_replay_and_check_work(dsh_environment)
    assert dsh_environment.get_sidecar_process().cmdline()[0].startswith(str(venv_directory))
    assert dsh_environment.run_cli("doctor").returncode == 0

    logs_at_return = []

    def copy_child_logs(request):
        for record in (json.loads(request.tool_results[1]), json.loads(request.tool_results[2])["candidate"]):
            (log,) = dsh_environment.home.glob(f"sessions/*/{record['sessionId']}/*.zstd")
            logs_at_return.append(shutil.copy(log, dsh_environment.directory / f"{record['sessionId']}.jsonl.zstd"))
        return "Done."

    parent_script = script_responses((LIST, {}), (RUN, RUN_ARGS), (COMPARE, COMPARE_ARGS), copy_child_logs)
    dsh_environment.script = lambda request: (child_fixing_script if is_child(request) else parent_script)(request)
    assert [call["outcome"] for call in dsh_environment.record_baseline()["trace"]] == ["ok"] * 3
    imported_runs = dsh_environment.run_cli(
        "import", *logs_at_return, "--json", DSH_HOME=str(dsh_environment.directory / "other-home")
    ).json["runs"]
    assert [run["endReason"] for run in imported_runs] == ["completed"] * 2


def test_git_url_installation_runs_the_embedded_dsh(dsh_environment, repository):
    install_package(dsh_environment, f"git+{repository.as_uri()}")
    assert_record_replay_and_check_work(dsh_environment.start())


def test_dsh_plugin_add_starts_python_through_uv(dsh_environment, repository):
    dsh_environment.env["UV_CACHE_DIR"] = run_command("uv", "cache", "dir")
    run_command(
        *DSH_COMMAND, "plugin", "--profile", "web", "add", f"git+{repository.as_uri()}", env=dsh_environment.env
    )
    dsh_environment.start(launcher=[*DSH_COMMAND, "--profile", "web"])
    assert_record_replay_and_check_work(dsh_environment)
    assert dsh_environment.get_sidecar_process().cmdline()[0].startswith(str(dsh_environment.home / "agent-lab-venv"))
    assert "dsh plugin --profile web remove agent-lab" in dsh_environment.run_cli("uninstall").stderr


def test_uninstall_restores_the_profile_and_preserves_later_edits(dsh_environment):
    run_command(*DSH_COMMAND, "--profile", "web", "--dump-config", env=dsh_environment.env)
    manifest = dsh_environment.home / "profiles" / "web" / "package.json"
    manifest.write_text(json.dumps({"dsh": json.loads(manifest.read_text())["dsh"]}))
    original_files = read_profile_files(dsh_environment)
    for command in ("install", "install", "uninstall", "uninstall"):
        assert dsh_environment.run_cli(command).returncode == 0
    assert read_profile_files(dsh_environment) == original_files

    dsh_environment.run_cli("install")
    manifest.write_text(manifest.read_text().replace('"agent-lab"\n', '"agent-lab", "dsh-agent-lab"\n'))
    assert "remove dsh-agent-lab" in dsh_environment.run_cli("install").stderr
    dsh_environment.run_cli("uninstall")
    assert json.loads(manifest.read_text())["dsh"]["profile"]["bundles"][2:] == ["dsh-agent-lab"]
    assert "is not a DSH profile" in dsh_environment.run_cli("install", "--profile", "nope").stderr
