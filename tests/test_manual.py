"""The manual's examples, run as written on the real DSH. Uppercase placeholders are replaced with real ids."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from agent_lab_sidecar.dsh.bundle import BUNDLE_ROOT
from tests.support.dsh_environment import FIX_PROMPT, FIXED_CHECK, PRO, create_environment

pytestmark = pytest.mark.dsh


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (BUNDLE_ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def manual_environment():
    """A running DSH with the manual's configuration, and the runs, the job and the files that the examples name."""
    with create_environment() as dsh_environment:
        dsh_environment.store.mkdir(parents=True)
        settings = [*read_code_blocks("docs/compare.md", "toml"), *read_code_blocks("docs/snapshots.md", "toml")]
        (dsh_environment.store / "settings.toml").write_text("\n".join(settings))
        patches = read_code_blocks("docs/install.md", "yaml") + read_code_blocks("docs/storage.md", "yaml")
        dsh_environment.start(
            *YAML(typ="safe").load("".join(patches).replace("/path/to/venv/bin/python", sys.executable))
        )
        run = dsh_environment.record_baseline(FIX_PROMPT)
        dsh_environment.set_checks(run, FIXED_CHECK)
        stopped_job = dsh_environment.wait_for_job(dsh_environment.start_job(run, budget={"tokens": 1}))
        dsh_environment.placeholder_ids = {
            "RUN": run["id"],
            "A": dsh_environment.run_replay(run)["id"],
            "B": dsh_environment.run_replay(run, variants=[PRO])["id"],
            "TASK": run["taskKey"],
            "SESSION": run["session"]["id"],
            "JOB": stopped_job["id"],
        }
        (dsh_environment.directory / ".dsh").symlink_to(dsh_environment.home)
        shutil.copytree(BUNDLE_ROOT / "examples", dsh_environment.directory / "examples")
        for name in ("lab/runs", "lab/checks", "ci-output/runs"):
            shutil.copytree(dsh_environment.store / Path(name).name, dsh_environment.directory / name)
        dsh_environment.run_cli("export", run["id"], "--output", "trajectory.json")
        yield dsh_environment


def run_commands(dsh_environment, commands):
    script = re.sub(
        r"\b(RUN|A|B|TASK|SESSION|JOB)\b", lambda match: dsh_environment.placeholder_ids[match[0]], commands
    )
    environment = dsh_environment.env | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{dsh_environment.env['PATH']}"
    }
    # `set -e` alone would ignore a failure before `&&`.
    argv = ["bash", "-ec", script.replace(" && ", "; ")]
    result = subprocess.run(argv, cwd=dsh_environment.directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", ["checks", "compare", "record", "snapshots", "http-api", "replay"])
def test_commands_of_a_page_succeed(manual_environment, page):
    for commands in read_code_blocks(f"docs/{page}.md", "sh"):
        run_commands(manual_environment, commands)


def test_commands_of_the_readmes_and_the_suites_page_succeed(manual_environment):
    english_blocks, chinese_blocks = (
        [re.sub(r" +#.*", "", block) for block in read_code_blocks(page, "sh")]
        for page in ("README.md", "README.zh.md")
    )
    assert english_blocks == chinese_blocks
    run_commands(manual_environment, english_blocks[-1])
    suite_path = manual_environment.directory / "suite.yml"
    assert "current" in suite_path.read_text()
    for commands in read_code_blocks("docs/suites.md", "sh"):
        run_commands(manual_environment, commands)


def test_privacy_patch_omits_the_session_log_from_model_requests(manual_environment):
    assert manual_environment.requests
    assert not any(
        {"dsh_session_log", "dsh_plugin_packages"} & set(request.body) for request in manual_environment.requests[:4]
    )
