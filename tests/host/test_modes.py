"""Replays that take replies or results from the recording."""

import json
import shutil

import pytest

from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.support.dsh_environment import (
    FIXED_CHECK,
    FLASH,
    PRO,
    ApiError,
    fixing_script,
    respond_with_bash,
    script_delegation,
    script_responses,
)
from tests.support.playback import list_differences, replay_recording, wait_until_idle


def test_recorded_model_runs_real_tools_in_the_working_copy(dsh):
    project = dsh.create_project()
    path = {"file_path": f"{project}/calc.py"}
    dsh.script = script_responses(
        ("read", path), ("edit", {**path, "old_string": "a - b", "new_string": "a + b"}), "Done."
    )
    baseline = dsh.record_baseline(project=project)
    replay = replay_recording(dsh, baseline)

    assert replay["variant"] == f"{FLASH}+recorded-model"
    assert replay["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]
    assert list_differences(dsh, baseline, replay) == []
    assert dsh.call_api("compare", a=baseline["id"], b=replay["id"])["score"] == 100
    (row,) = dsh.call_api("matrix", search=baseline["taskKey"])["tasks"]
    assert {key: cell["total"] for key, cell in row["cells"].items()} == {FLASH: 1, f"{FLASH}+recorded-model": 1}


def test_recorded_model_detects_a_plugin_that_breaks_a_tool(dsh):
    baseline = dsh.record_baseline()
    dsh.evaluate_in_host(
        "state.removeGuard = ctx.tools.guard((exec) => (exec.name === 'edit' ? 'No edits.' : undefined))"
    )
    replay = replay_recording(dsh, baseline)
    dsh.evaluate_in_host("state.removeGuard()")
    assert list_differences(dsh, baseline, replay) == [("edit", "flip"), ("bash", "flip")]


def test_recorded_model_needs_no_api_key_session_log_or_running_host(dsh, dsh_environment):
    baseline = dsh.record_baseline()
    (dsh_environment.store / "runs").mkdir(parents=True)
    shutil.copy(dsh.store / "runs" / f"{baseline['id']}.json", dsh_environment.store / "runs")
    del dsh_environment.env["DEEPSEEK_API_KEY"]
    arguments = ("replay", baseline["id"], "--workspace", dsh_environment.create_project())

    live_result = dsh_environment.run_cli(*arguments)
    assert (live_result.returncode, "has no API key" in live_result.stderr) == (2, True)
    (run,) = dsh_environment.run_cli(*arguments, "--recorded-model", "--json").json["runs"]
    (dsh_environment.directory / "checks.json").write_text(json.dumps([FIXED_CHECK]))
    assert dsh_environment.run_cli("check", "--run", run["id"], "--checks", "checks.json").returncode == 0
    assert not dsh_environment.requests


@pytest.mark.parametrize("delay_seconds", ["0", "1"])
def test_recorded_model_plays_subagents_regardless_of_their_duration(dsh, delay_seconds):
    dsh.script = script_delegation(
        script_responses(respond_with_bash(f"sleep {delay_seconds}; sed -i 's/-/+/' calc.py"), "Fixed.")
    )
    baseline = wait_until_idle(dsh, dsh.create_session(dsh.create_project(), f"Delegate it, {delay_seconds}."))
    replay = replay_recording(dsh, baseline)

    assert [call["name"] for call in replay["trace"]] == ["subagent", "bash"]
    assert list_differences(dsh, baseline, replay) == []
    assert (replay["finalText"], replay["replay"]["endReason"]) == (baseline["finalText"], "completed")
    assert replay["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]


def test_recorded_job_id_is_replaced_with_the_new_job_id(dsh):
    def read_output(request):
        job_id = next(word for word in request.tool_results[0].split() if word.startswith("bash-"))
        return "job_output", {"job_id": job_id, "wait": True}

    dsh.script = script_responses(
        respond_with_bash("sleep 0.3; echo late", run_in_background=True), read_output, "Read it."
    )
    baseline = wait_until_idle(dsh, dsh.create_session(dsh.create_project(), "Work in the background."))
    replay = replay_recording(dsh, baseline)

    assert replay["trace"][1]["args"] != baseline["trace"][1]["args"]
    assert (replay["trace"][1]["outcome"], "late" in replay["trace"][1]["result"]) == ("ok", True)


def test_recorded_model_plays_code_mode_and_multiple_turns(dsh):
    code = "return await tools.bash({command: 'echo made > made', description: 'Make it'})"
    dsh.script = script_responses(("run_code", {"code": code, "description": "Make it"}), "One.", "Two.")
    baseline = dsh.record_baseline("Make it.", "And then?", preset="ptc")
    replay = replay_recording(dsh, baseline)

    assert [call["name"] for call in replay["trace"]] == ["run_code", "bash"]
    assert (list_differences(dsh, baseline, replay), replay["finalText"], len(replay["turns"])) == ([], "Two.", 2)


@pytest.mark.parametrize(
    ("last_response", "reason"),
    [(ModelResponse("Cut", stop_reason="max_tokens"), "max-tokens"), (ModelResponse("No.", status=400), "error")],
)
def test_playback_keeps_the_end_reason_of_an_incomplete_recording(dsh, last_response, reason):
    dsh.script = script_responses(respond_with_bash("true"), last_response)
    assert replay_recording(dsh, dsh.record_baseline())["replay"]["endReason"] == reason


def test_replay_rejects_an_unrecoverable_masked_argument(dsh):
    baseline = dsh.record_baseline()
    path = dsh.store / "runs" / f"{baseline['id']}.json"
    path.write_text(path.read_text().replace("sh check.sh", "TOKEN=[secret:0123456789ab] sh check.sh"))
    with pytest.raises(ApiError, match=r"recording of .* contains a masked secret"):
        dsh.start_job(baseline, recordedModel=True)


def test_from_step_plays_recorded_steps_before_calling_the_live_model(dsh):
    baseline = dsh.record_baseline()
    dsh.requests.clear()
    dsh.script = lambda request: fixing_script(request) if request.step == 1 else ModelResponse("Live now.")
    replay = dsh.run_replay(baseline, fromStep=1, variants=[PRO])

    assert [(request.model, request.step) for request in dsh.requests] == [
        ("deepseek-v4-pro", 1),
        ("deepseek-v4-pro", 2),
    ]
    assert [(call["name"], call["outcome"]) for call in replay["trace"]] == [("read", "ok"), ("edit", "ok")]
    assert (replay["variant"], replay["finalText"]) == (f"{PRO}+from-step-1", "Live now.")
    assert dsh.run_replay(baseline, fromCall=baseline["trace"][2]["callId"])["variant"] == f"{FLASH}+from-step-2"
    with pytest.raises(ApiError, match="has 4 steps"):
        dsh.start_job(baseline, fromStep=4)


def test_recorded_tools_return_results_for_matching_calls_and_fail_others(dsh):
    dsh.script = script_responses(respond_with_bash("date +%N"), ("read", {"file_path": "missing"}), "Done.")
    baseline = dsh.record_baseline()
    dsh.script = script_responses(
        respond_with_bash("date +%N", description="Other words"),
        ("read", {"file_path": "missing"}),
        respond_with_bash("touch made"),
        "Done.",
    )
    replay = dsh.run_replay(baseline, recordedTools=["bash", "read"])

    assert list_differences(dsh, baseline, replay) == [("bash", "added")]
    assert [call["outcome"] for call in replay["trace"]] == ["ok", "error", "error"]
    assert "The recording has no bash call with these arguments." in replay["trace"][2]["result"]
    assert (replay["files"]["changes"], replay["variant"]) == ([], f"{FLASH}+recorded-bash+recorded-read")
    assert replay["fingerprint"]["toolsHash"] == baseline["fingerprint"]["toolsHash"]
    with pytest.raises(ApiError, match="never called web_serch"):
        dsh.start_job(baseline, recordedTools=["web_serch"])
