import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from agent_lab_sidecar.cli import main
from agent_lab_sidecar.store.store import Store
from tests.support.dsh_environment import DSH_FORBIDDEN_VARIABLE, create_environment, fix_with_flash_only

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if {"dsh_environment", "running_environment"} & set(item.fixturenames):
        item.add_marker("dsh")
    if "browser" in item.fixturenames:
        item.add_marker("browser")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Make a test without the mark `dsh` fail if it starts one, so that the unit tests stay fast."""
    os.environ[DSH_FORBIDDEN_VARIABLE] = "" if item.get_closest_marker("dsh") else "1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the developer's own DSH home or key."""
    monkeypatch.setenv("DSH_HOME", str(tmp_path / "dsh-home"))
    monkeypatch.setenv("DSH_TELEMETRY_DISABLED", "1")
    for name in [name for name in os.environ if name.startswith("DEEPSEEK_")]:
        monkeypatch.delenv(name)
    return tmp_path / "dsh-home"


@pytest.fixture
def store(home):
    return Store()


@pytest.fixture
def shared_data():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the sample logs in ../shared/data are not beside this checkout")
    return directory


@pytest.fixture
def cli():
    """Run agent-lab in this process. With --json, the result's `json` is what it printed."""

    def run_cli(*args):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        result.json = json.loads(result.stdout) if "--json" in args and result.stdout else None
        return result

    return run_cli


@pytest.fixture
def dsh_environment():
    """A separate home and model, with DSH not yet started."""
    with create_environment() as environment:
        yield environment


@pytest.fixture(scope="module")
def running_environment():
    with create_environment() as environment:
        environment.start().wait_for_sidecar()
        yield environment


@pytest.fixture
def dsh(running_environment):
    """The real DSH with the plugin, shared by one module's tests."""
    running_environment.script = fix_with_flash_only
    running_environment.requests.clear()
    return running_environment
