"""Projects, start states, retries, instructions and definitions on the real DSH."""

import shutil
import time
import uuid

import pytest

from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.suite.helpers import TASK, write_files, write_suite
from tests.support.dsh_environment import (
    BROKEN_PROJECT,
    FIX_PROMPT,
    FIXED_CHECK,
    FLASH,
    ApiError,
    fixing_script,
    idle_script,
    script_responses,
)


def create_prompt():
    return f"{FIX_PROMPT} ({uuid.uuid4().hex[:6]})"


def get_cell(dsh, run):
    (row,) = dsh.call_api("matrix", search=run["taskKey"])["tasks"]
    return row["cells"][FLASH]


def list_changes(dsh, a, b):
    comparison = dsh.call_api("compare", a=a["id"], b=b["id"])
    return [(change["source"], change["name"]) for change in comparison["instructionChanges"]]


def format_skill(name, body):
    return f"---\nname: {name}\ndescription: Explains {name}.\n---\n\n{body}\n"


def test_recording_in_the_fixed_project_does_not_let_idle_trials_pass(dsh):
    prompt, project = create_prompt(), dsh.create_project()
    baseline = dsh.record_baseline(prompt, project=project)
    dsh.set_checks(baseline, FIXED_CHECK)
    dsh.script = idle_script
    in_fixed_project, in_other_project = dsh.record_baseline(prompt, project=project), dsh.record_baseline(prompt)
    assert in_fixed_project["taskKey"] == baseline["taskKey"] != in_other_project["taskKey"]

    def run_trial():
        (trial,) = dsh.wait_for_job(dsh.call_api("jobs", {"tasks": [baseline["taskKey"]]})["id"])["trials"]
        cell = get_cell(dsh, baseline)
        return trial["state"], cell["passed"], cell["total"]

    assert run_trial() == ("failed", 1, 2)
    path = f"tasks/{baseline['taskKey']}/start-state"
    with pytest.raises(ApiError, match="does not belong"):
        dsh.call_api(path, {"runId": in_other_project["id"]}, "PUT")
    dsh.call_api(path, {"runId": in_fixed_project["id"]}, "PUT")
    assert run_trial() == ("passed", 2, 2)


@pytest.mark.parametrize("failing_step", [0, 2])
def test_continue_after_a_provider_error_is_replayed_as_one_prompt(dsh, failing_step):
    prompt, project = create_prompt(), dsh.create_project()
    dsh.script = lambda request: (
        ModelResponse("Invalid key.", status=401) if request.step == failing_step else fixing_script(request)
    )
    session_id = dsh.create_session(project, prompt)
    failed = dsh.record_session(session_id)
    dsh.script = fixing_script
    dsh.send_prompt(session_id, "继续")
    baseline = dsh.record_session(session_id)
    assert (baseline["taskKey"], [turn["reason"] for turn in baseline["turns"]]) == (
        failed["taskKey"],
        ["error", "completed"],
    )

    dsh.requests.clear()
    for request in ({"recordedModel": True}, {}):
        replay = dsh.run_replay(baseline, **request)
        assert [item["text"] for item in replay["prompts"]] == [prompt]
        assert (replay["replay"]["endReason"], replay["finalText"]) == ("completed", baseline["finalText"])
        assert [change["path"] for change in replay["files"]["changes"]] == ["calc.py"]
        assert bool(dsh.requests) == (not request)
    assert (get_cell(dsh, baseline)["total"], get_cell(dsh, baseline)["couldNotRun"]) == (2, 0)


def test_instructions_and_skills_of_the_project_and_the_home_are_compared(dsh, request):
    request.addfinalizer(lambda: ((dsh.home / "AGENTS.md").unlink(), shutil.rmtree(dsh.home / "skills")))
    write_files(dsh.home, {"AGENTS.md": "Be brief.", "skills/review/SKILL.md": format_skill("review", "Read twice.")})
    project_files = {"AGENTS.md": "Use tabs.", ".agents/skills/deploy/SKILL.md": format_skill("deploy", "Run make.")}
    prompt, project = create_prompt(), dsh.create_project(BROKEN_PROJECT | project_files)
    time.sleep(0.05)  # A file's change time has the resolution of a clock tick.
    dsh.script = script_responses(("skill", {"name": "deploy"}), ("skill", {"name": "review"}), "Done.")
    baseline = dsh.record_baseline(prompt, project=project)
    assert [call["outcome"] for call in baseline["trace"]] == ["ok", "ok"]
    assert dsh.run_replay(baseline)["fingerprint"]["instructions"] == baseline["fingerprint"]["instructions"]
    dsh.script = script_responses("Done.")
    assert dsh.run_replay(baseline)["fingerprint"]["instructions"] == baseline["fingerprint"]["instructions"]
    assert (get_cell(dsh, baseline)["total"], get_cell(dsh, baseline)["parts"]) == (3, {})

    write_files(dsh.home, {"skills/review/SKILL.md": format_skill("review", "Read once.")})
    assert list_changes(dsh, baseline, dsh.run_replay(baseline)) == [("skill", "review")]
    assert [part["total"] for part in get_cell(dsh, baseline)["parts"].values()] == [1, 3]

    write_files(dsh.home, {"AGENTS.md": "Be thorough."})
    write_files(
        project, {"AGENTS.md": "Use spaces.", ".agents/skills/deploy/SKILL.md": format_skill("deploy", "Run just.")}
    )
    expected = [("file", "$DSH_HOME/AGENTS.md"), ("file", "AGENTS.md"), ("skill", "deploy"), ("skill", "review")]
    assert list_changes(dsh, baseline, dsh.record_baseline(prompt, project=project)) == expected


def test_suite_trials_retain_their_definition_after_the_task_is_edited(dsh, cli, tmp_path):
    def write_task(text):
        return write_suite(dsh.directory / "suite", tasks={"fix": TASK | {"checks": [FIXED_CHECK | {"text": text}]}})

    (old_trial,) = dsh.wait_for_job(dsh.call_api("suites/jobs", {"suite": str(write_task("a + b"))})["id"])["trials"]
    report = dsh.run_cli("run", write_task("a * b"), "--out", tmp_path / "out", "--json").json
    run_ids = old_trial["runId"], report["trials"][0]["runId"]
    assert [dsh.call_api("check", run=run_id)["status"] for run_id in run_ids] == ["passed", "failed"]

    assert cli("import", tmp_path / "out", dsh.store / "runs" / f"{run_ids[0]}.json").exit_code == 0
    assert [cli("check", "--run", run_id).exit_code for run_id in run_ids] == [0, 1]
    imported_cell = cli("matrix", "--json").json["tasks"][0]["cells"][FLASH]
    for cell in (imported_cell, get_cell(dsh, {"taskKey": report["taskKeys"]["fix"]})):
        parts = [(part["differences"], part["passed"], part["total"]) for part in cell["parts"].values()]
        assert parts == [([], 0, 1), (["definition"], 1, 1)]
