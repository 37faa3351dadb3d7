import json

import pytest

from agent_lab_sidecar.grading.grader import grade_run
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.check_files import decode_checks
from agent_lab_sidecar.store.index import RunIndex
from tests.support.builders import build_run


@pytest.fixture
def index(store):
    return RunIndex(store)


@pytest.fixture
def parse_checks():
    return lambda *checks: decode_checks(json.dumps(checks).encode(), "checks").checks


@pytest.fixture
def evaluate_check(store, parse_checks):
    """Returns the result of one check, which is specified as in a checks file."""

    def evaluate_check(run, check_type, /, **fields):
        return grade_run(store, run, parse_checks({"type": check_type, **fields})).results[-1]

    return evaluate_check


@pytest.fixture
def add_run(store):
    def add_run(*trace, **fields):
        run = build_run(*trace, **fields)
        store.write_run(run)
        return run

    return add_run


@pytest.fixture
def set_checks(store):
    def set_checks(task_key, *checks):
        store.checks_directory.mkdir(parents=True, exist_ok=True)
        path = store.checks_directory / f"{task_key}.json"
        path.write_text(json.dumps({"taskKey": task_key, "checks": checks}))
        return path

    return set_checks


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "my 项目" / "proj"
    directory.mkdir(parents=True)
    (directory / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    (directory / "check.sh").write_text("python -c 'import calc; assert calc.add(1, 1) == 2'\n")
    (directory / ".gitignore").write_text("dist/\n")
    return directory


@pytest.fixture
def add_fix_run(store, project, add_run):
    """Stores a run that fixes calc.py, with both snapshots."""

    def add_fix_run(*trace, **fields):
        snapshots = SnapshotStore(store)
        start = snapshots.create(project)
        (project / "calc.py").write_text("def add(a, b):\n    return a + b\n")
        end = snapshots.create(project)
        return add_run(
            *trace, cwd=str(project), files=RunFiles(start, end, snapshots.list_changes(start, end)), **fields
        )

    return add_fix_run
