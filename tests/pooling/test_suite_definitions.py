"""A suite job gives its own definition only to the stored trials that ran under it."""

import json
from contextlib import closing

import pytest

from agent_lab_sidecar.checks.reply import FinalContains
from agent_lab_sidecar.records.files import RunFiles, WorkingCopy
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.store.check_files import read_checks, write_checks
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.suite.planner import SuitePlanner
from agent_lab_sidecar.suite.request import SuiteRequest
from tests.suite.helpers import write_files
from tests.support.builders import build_run

TASK = {"prompt": "Fix add.", "workspace": "broken", "checks": [{"type": "final-contains", "text": "Done"}]}


@pytest.fixture
def create_planner(store, tmp_path):
    """Returns a function that plans a suite whose only task has `fields`."""

    def create_planner(**fields):
        variants = {"small": {"provider": "acme", "model": "small"}}
        suite = json.dumps({"name": "calc", "variants": variants, "tasks": {"add": TASK | fields}})
        files = {"suite.yml": suite, "broken/calc.py": "a - b", "fixed/calc.py": "a + b"}
        request = SuiteRequest(str(write_files(tmp_path / "suite", files) / "suite.yml"))
        return closing(SuitePlanner(RunIndex(store), request, is_restricted=False))

    return create_planner


def prepare_definition(store, planner):
    planner.prepare_job("job-1")
    return read_checks(store, planner.plan.suite.get_task_key("add")).definition


@pytest.mark.parametrize("fields", [{}, {"prompt": "Other."}, {"workspace": "fixed"}, {"setup": ["true"]}], ids=str)
def test_released_trial_gets_the_definition_only_of_an_unchanged_task(store, create_planner, fields):
    with create_planner() as planner:
        task_key, files = planner.plan.suite.get_task_key("add"), RunFiles(planner.plan.tasks["add"].start_snapshot)
    replay = Replay("suite", "job", WorkingCopy("/copy"), "completed")
    store.write_run(run := build_run(task_key=task_key, prompt=TASK["prompt"], files=files, replay=replay))
    write_checks(store, task_key, "add", (FinalContains("Done"),))
    with create_planner(**fields) as planner:
        definition = prepare_definition(store, planner)
    assert (store.read_run(run.id).definition.digest == definition) == (not fields)


def test_definition_of_a_task_with_a_secret_covers_its_other_fields(store, create_planner):
    edits = [{"userEdits": [{"beforePrompt": 2, "new": name}]} for name in ("broken", "fixed")]
    definitions = []
    for fields in ({}, {}, {"labTools": True}, {"timeoutMinutes": 3}, *edits):
        with create_planner(prompt=["Deploy with sk-" + "a1" * 16, "Verify it."], **fields) as planner:
            definitions.append(prepare_definition(store, planner))
    assert (definitions[0], len(set(definitions))) == (definitions[1], 5)
