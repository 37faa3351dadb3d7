import json
import subprocess
import threading
from pathlib import Path

import pytest

from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.support.dsh_environment import (
    API_KEY,
    BROKEN_PROJECT,
    FIX_PROMPT,
    FIXED_CHECK,
    FLASH,
    PRO,
    ApiError,
    fixing_script,
    respond_with_bash,
    script_delegation,
    script_responses,
    wait_until,
)


def list_call_names(run):
    return [call["name"] for call in run["trace"]]


def test_recorded_session_and_its_imported_log_give_the_same_run(dsh):
    project = dsh.create_project()
    session_id = dsh.create_session(project, FIX_PROMPT)
    run = dsh.record_session(session_id)

    assert (run["prompt"], run["variant"], run["finalText"]) == (FIX_PROMPT, FLASH, "Fixed add(); the check passes.")
    assert [(call["name"], call["outcome"]) for call in run["trace"]] == [
        ("read", "ok"),
        ("edit", "ok"),
        ("bash", "ok"),
    ]
    assert run["stats"]["totalTokens"] == 440
    assert run["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]
    assert run["fingerprint"]["sandbox"] == "workspace-write"
    assert [summary["title"] for summary in dsh.call_api("sessions", search=session_id)["sessions"]] == [
        "Fix add() in calc.py so that"
    ]

    dsh.evaluate_in_host(
        "await ctx.sessions.flush(state[args.id].agent.session); await state[args.id].dispose()", id=session_id
    )
    assert dsh.record_session(session_id)["id"] == run["id"]
    assert [imported["id"] for imported in dsh.run_cli("import", session_id, "--json").json["runs"]] == [run["id"]]


def test_running_session_is_recorded_as_open_and_later_superseded(dsh):
    release = threading.Event()
    dsh.script = script_responses(respond_with_bash("true"), lambda _: release.wait(30) and "Done.")
    session_id = dsh.create_session(dsh.create_project(), "Take your time.", wait=False)
    wait_until(lambda: len(dsh.requests) == 2)
    partial_run = dsh.record_session(session_id)
    release.set()
    dsh.evaluate_in_host("await state[args.id].agent.whenIdle()", id=session_id)
    complete_run = dsh.record_session(session_id)

    assert [turn["reason"] for turn in partial_run["turns"]] == [None]
    assert {run["id"]: run["superseded"] for run in dsh.call_api("runs", search=session_id)["runs"]} == {
        partial_run["id"]: True,
        complete_run["id"]: False,
    }


def test_recording_an_unknown_session_returns_404(dsh):
    with pytest.raises(ApiError, match="session-nope cannot be read") as error:
        dsh.record_session("session-nope")
    assert error.value.status == 404


def test_replay_starts_from_the_start_snapshot_and_modifies_no_user_state(dsh):
    project = dsh.create_project()
    git_command = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for git_args in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git_command, *git_args], check=True)
    baseline = dsh.record_baseline(project=project)
    dsh.set_checks(baseline, FIXED_CHECK)
    original_files = {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}
    default_variant = dsh.call_api("catalog")["default"]

    job = dsh.wait_for_job(dsh.start_job(baseline, variants=["deepseek-official/deepseek-v4-pro@max"]))
    replay = dsh.call_api(f"runs/{job['trials'][0]['runId']}")

    working_copy = dsh.store / "replays" / job["id"] / "workspace"
    assert (job["state"], job["trials"][0]["state"], job["spentTokens"]) == ("finished", "failed", 330)
    assert (working_copy / "calc.py").read_text() == BROKEN_PROJECT["calc.py"]
    assert (replay["taskKey"], replay["variant"]) == (baseline["taskKey"], "deepseek-official/deepseek-v4-pro@max")
    assert (replay["fingerprint"]["sandbox"], replay["fingerprint"]["approval"]) == ("workspace-write", "never")
    assert replay["fingerprint"]["toolsHash"] == baseline["fingerprint"]["toolsHash"]
    replay_metadata = replay["replay"]
    assert (replay_metadata["baselineId"], replay_metadata["promptEdited"], replay_metadata["endReason"]) == (
        baseline["id"],
        False,
        "completed",
    )
    assert replay_metadata["copy"]["path"] == replay["session"]["cwd"] == str(working_copy)
    assert dsh.requests[-1].body["output_config"] == {"effort": "max"}
    assert dsh.call_api("sessions", search=replay["session"]["id"])["total"] == 1
    assert str(working_copy) not in [summary["cwd"] for summary in dsh.call_api("sessions")["sessions"]]
    assert {path: path.read_bytes() for path in project.rglob("*") if path.is_file()} == original_files
    assert dsh.call_api("catalog")["default"] == default_variant
    counts = dsh.call_api("compare", a=baseline["id"], b=replay["id"])["counts"]
    assert counts == {"same": 1, "args": 0, "result": 0, "flip": 1, "missing": 1, "added": 0}
    assert [dsh.run_cli("check", "--run", run["id"]).returncode for run in (baseline, replay)] == [0, 1]
    assert [imported["id"] for imported in dsh.run_cli("import", replay["session"]["id"], "--json").json["runs"]] == [
        replay["id"]
    ]


def test_prompt_paths_are_rewritten_to_the_working_copy_and_external_writes_are_denied(dsh):
    project = dsh.create_project()
    dsh.script = script_responses("Nothing to do.")
    baseline = dsh.record_baseline(f"Look at {project}/calc.py, not {project}2.", project=project)
    dsh.script = script_responses(
        ("write", {"file_path": f"{project}-leak", "content": "x"}), respond_with_bash(f"touch {project}-leak"), "No."
    )
    replay = dsh.run_replay(baseline)

    assert replay["prompt"] == f"Look at {replay['session']['cwd']}/calc.py, not {project}2."
    assert (replay["replay"]["promptEdited"], replay["variant"]) == (False, FLASH)
    assert [call["outcome"] for call in replay["trace"]] == ["denied", "denied"]
    assert not project.with_name(f"{project.name}-leak").exists()


def test_edited_prompt_and_system_prompt_create_a_reproducible_variant(dsh):
    baseline = dsh.record_baseline()
    edited_run = dsh.run_replay(baseline, prompts=["Fix it."], systemPrompt="Be {{brief}}.")
    assert "Be {{brief}}." in json.dumps(dsh.requests[-1].body)
    assert (edited_run["taskKey"], edited_run["replay"]["promptEdited"]) == (baseline["taskKey"], True)
    assert edited_run["variant"].startswith(f"{FLASH}+prompt-")

    job = dsh.wait_for_job(
        dsh.call_api("jobs", {"tasks": [baseline["taskKey"]], "variants": [edited_run["variant"]]})["id"]
    )
    repeated_run = dsh.call_api(f"runs/{job['trials'][0]['runId']}")
    assert (repeated_run["variant"], repeated_run["prompt"], repeated_run["replay"]["baselineId"]) == (
        edited_run["variant"],
        "Fix it.",
        baseline["id"],
    )
    assert dsh.run_replay(edited_run)["variant"] == edited_run["variant"]
    with pytest.raises(ApiError, match="cannot be reproduced"):
        dsh.start_job(baseline, variants=[f"{FLASH}+mystery"])


def test_turns_are_replayed_sequentially(dsh):
    dsh.script = script_responses(
        respond_with_bash("echo 1 > one"), "First.", respond_with_bash("cat one > two"), "Second."
    )
    baseline = dsh.record_baseline("Write one.", "Now copy it.")
    replay = dsh.run_replay(baseline, variants=[f"{FLASH}#minimal"])

    assert [prompt["text"] for prompt in replay["prompts"]] == ["Write one.", "Now copy it."]
    assert [turn["reason"] for turn in replay["turns"]] == ["completed", "completed"]
    assert [change["path"] for change in replay["files"]["changes"]] == ["one", "two"]
    assert (replay["variant"], replay["fingerprint"]["preset"]) == (f"{FLASH}#minimal", "minimal")


def test_secret_is_sent_to_the_model_but_not_stored(dsh):
    token = "ghp_" + "a1B2c3" * 6
    dsh.script = script_responses("Noted.")
    baseline = dsh.record_baseline(f"Use {token} and {API_KEY}.")
    old_sidecar = dsh.get_sidecar_process()
    old_sidecar.kill()  # The restarted sidecar does not have the token in memory.
    dsh.wait_for_sidecar(other_than=old_sidecar.pid)
    dsh.run_replay(baseline)

    assert dsh.requests[-1].user_texts[0] == f"Use {token} and {API_KEY}."
    store_bytes = b"".join(path.read_bytes() for path in dsh.store.rglob("*") if path.is_file())
    assert token.encode() not in store_bytes
    assert API_KEY.encode() not in store_bytes

    path = dsh.store / "runs" / f"{baseline['id']}.json"
    path.write_text(path.read_text().replace(baseline["prompt"][4:25], "[secret:0123456789ab]"))
    with pytest.raises(ApiError, match="masked secret"):
        dsh.start_job(baseline)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("acme/small@high", "DSH has no provider acme. Choose from: "),
        ("deepseek-official/nope@high", "has no model nope. Choose from: deepseek-flash, deepseek-v4-pro."),
        ("deepseek-official/deepseek-flash@vast", "has no effort vast. Choose from: off, low, high, max, default."),
        (f"{FLASH}#missing", f"DSH has no preset missing. For the default preset, specify {FLASH}#standard."),
        ("deepseek-flash", "is not a variant key"),
    ],
    ids=["provider", "model", "effort", "preset", "syntax"],
)
def test_invalid_variant_is_rejected_before_any_trial_runs(dsh, variant, message):
    baseline = dsh.record_baseline()
    dsh.requests.clear()
    with pytest.raises(ApiError) as error:
        dsh.start_job(baseline, variants=[PRO, variant])
    assert message in str(error.value)
    assert not dsh.requests


def test_replay_without_a_start_state_requires_a_workspace(dsh):
    project = dsh.create_project()
    (dsh.store / "settings.toml").write_text(f"[snapshots]\nexcludeFolders = ['{project}']\n")
    baseline = dsh.record_baseline(project=project)
    (dsh.store / "settings.toml").unlink()
    with pytest.raises(ApiError, match=r"has no start state\. Snapshots are disabled"):
        dsh.start_job(baseline)
    assert dsh.run_replay(baseline, workspace=str(project), variants=[PRO])["replay"]["chosenFolder"] == str(project)


def test_snapshot_that_finishes_after_a_tool_call_is_not_a_start_state(dsh):
    sidecar = dsh.get_sidecar_process()
    sidecar.suspend()
    try:
        session_id = dsh.create_session(dsh.create_project(), FIX_PROMPT)
    finally:
        sidecar.resume()
    run = dsh.record_session(session_id)
    assert run["turns"][0]["reason"] == "completed"
    assert (run["files"]["start"], run["files"]["changes"]) == (None, None)
    assert "A tool ran before the snapshot was finished." in run["files"]["problem"]


def test_timeout_preserves_the_partial_trace_and_fails_the_trial(dsh):
    baseline = dsh.record_baseline()
    dsh.script = script_responses(("read", {"file_path": "calc.py"}), respond_with_bash("sleep 100"))
    job = dsh.wait_for_job(dsh.start_job(baseline, timeoutMinutes=0.07))
    replay = dsh.call_api(f"runs/{job['trials'][0]['runId']}")

    assert (job["state"], job["trials"][0]["state"], replay["replay"]["endReason"]) == ("finished", "failed", "timeout")
    assert [call["outcome"] for call in replay["trace"]] == ["ok", "aborted"]


def test_replay_rejects_user_questions_and_removes_reminders(dsh):
    baseline = dsh.record_baseline()
    question = {"questions": [{"id": "q", "question": "Which one?"}]}
    reminder = {"title": "Later", "prompt": "Go on.", "after_seconds": 3600}
    dsh.script = script_responses(("ask_user_question", question), ("schedule_create", reminder), "I chose.")
    replay = dsh.run_replay(baseline)

    assert [call["outcome"] for call in replay["trace"]] == ["error", "ok"], replay["trace"]
    assert "Nobody is here to answer" in replay["trace"][0]["result"]
    assert (
        dsh.evaluate_in_host("return ctx.get('schedule').list({ sessionId: args.id })", id=replay["session"]["id"])
        == []
    )


def test_replay_waits_for_its_subagent(dsh):
    baseline = dsh.record_baseline()
    dsh.script = script_delegation(script_responses(respond_with_bash("sleep 1; sed -i 's/-/+/' calc.py"), "Fixed."))
    job = dsh.wait_for_job(dsh.start_job(baseline))
    replay = dsh.call_api(f"runs/{job['trials'][0]['runId']}")

    assert (list_call_names(replay), replay["finalText"]) == (["subagent", "bash"], "All done.")
    assert replay["trace"][1]["parent"] == replay["trace"][0]["callId"]
    assert replay["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]
    assert job["spentTokens"] == replay["stats"]["totalTokens"] == 550


@pytest.mark.parametrize("worker", ["subagent", "background-job"])
def test_no_write_occurs_after_the_trial_is_recorded(dsh, worker):
    baseline = dsh.record_baseline()
    endless_command = "while true; do echo x >> ticks; sleep 0.05; done"
    (dsh.store / "settings.toml").write_text("[replay]\nbackgroundSeconds = 0.5\n")
    dsh.script = (
        script_delegation(script_responses(respond_with_bash(endless_command)))
        if worker == "subagent"
        else script_responses(respond_with_bash(endless_command, run_in_background=True), "Left it.")
    )
    replay = dsh.run_replay(baseline, timeoutMinutes=0.1)
    (dsh.store / "settings.toml").unlink()

    ticks_path = Path(replay["session"]["cwd"]) / "ticks"
    file_size, request_count = ticks_path.stat().st_size, len(dsh.requests)
    dsh.script = fixing_script
    dsh.record_baseline()
    assert ticks_path.stat().st_size == file_size
    assert len(dsh.requests) == request_count + 4
    assert replay["replay"]["endReason"] == ("timeout" if worker == "subagent" else "completed")


def test_sandboxed_agent_has_read_only_api_access(dsh):
    probe_command = f"""python3 - <<'END'
import json, urllib.request, urllib.error
address = json.load(open('{dsh.store}/sidecar.json'))
opener = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
url = address['url']
for origin, method, path in (url, 'GET', 'runs'), (url, 'POST', 'jobs'), ('{dsh.origin}', 'GET', 'runs'):
    request = urllib.request.Request(origin + '/agent-lab/api/' + path, method=method)
    request.add_header('Authorization', 'Bearer ' + address['token'])
    try:
        print(opener.open(request).status)
    except urllib.error.HTTPError as error:
        print(error.code)
END"""
    dsh.script = script_responses(
        respond_with_bash(probe_command),
        respond_with_bash(f"mkdir -p {dsh.store}/tokens && touch {dsh.store}/tokens/forged"),
        ModelResponse("Tried."),
    )
    run = dsh.record_baseline()
    assert run["trace"][0]["result"].split() == ["200", "403", "401"]
    assert run["trace"][1]["outcome"] == "denied"
