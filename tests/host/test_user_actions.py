"""Trials repeat the user's commands, answers and approvals."""

import json

import pytest

from tests.support.dsh_environment import FIXED_CHECK, respond_with_bash, script_responses
from tests.support.playback import list_differences, list_results, replay_recording, run_trial, wait_until_idle

RUN_COMMAND = """
const { agent } = state[args.id]
await ctx.get('commands').execute(agent, args.text, [], new AbortController().signal)
await agent.whenIdle()"""
RESPOND_AS_USER = """
state[args.id].agent.ctx.on(args.event, async (request) => {
  const response = args.responses.shift()
  return typeof response === 'string' ? response : { answers: [{ id: request.questions[0].id, ...response }] }
}, { prepend: true })"""
FIX = respond_with_bash("sed -i 's/-/+/' calc.py")
PLAN = ("exit_plan_mode", {"plan": "# Fix add()"})


def ask_question(text, *labels):
    options = [{"label": label} for label in labels]
    return "ask_user_question", {"questions": [{"id": "q", "question": text, "options": options}]}


def respond_with_escalation(command):
    return respond_with_bash(command, sandbox_permissions="danger-full-access", justification="It needs access.")


def record_interaction(dsh, text, event=None, *responses, project=None, preset="standard"):
    session_id = dsh.create_session(project or dsh.create_project(), preset=preset)
    if event:
        dsh.evaluate_in_host(RESPOND_AS_USER, id=session_id, event=event, responses=responses)
    if text.startswith("/"):
        dsh.evaluate_in_host(RUN_COMMAND, id=session_id, text=text)
    else:
        dsh.send_prompt(session_id, text)
    return wait_until_idle(dsh, session_id)


def test_plan_mode_and_its_reviews_are_repeated(dsh):
    dsh.script = script_responses(PLAN, PLAN, FIX, "Done.")
    reviews = {"selected": [], "custom": "Add a test."}, {"selected": ["Approve"]}
    baseline = record_interaction(dsh, "/plan Fix add().", "user-questions/request", *reviews)
    assert [call["outcome"] for call in baseline["trace"]] == ["error", "ok", "ok"]

    for replay in (replay_recording(dsh, baseline), dsh.run_replay(baseline)):
        assert list_differences(dsh, baseline, replay) == []
        assert replay["fingerprint"]["systemPromptHash"] == baseline["fingerprint"]["systemPromptHash"]
        assert (replay["prompts"], replay["commands"]) == (baseline["prompts"], baseline["commands"])
        assert replay["replay"]["promptEdited"] is False

    suite = dsh.create_project({}) / "suite.yml"
    dsh.set_checks(baseline, FIXED_CHECK, {"type": "max-failures", "max": 1})
    assert dsh.run_cli("promote", baseline["id"], "--suite", suite).returncode == 0
    result = dsh.run_cli("run", suite, "--repeats", 1)
    assert result.returncode == 0, result.stdout + result.stderr


def test_goal_is_set_again(dsh):
    def complete_goal(request):
        goal = json.loads(request.tool_results[-1])["goal"]
        return "update_goal", {"goal_id": goal["id"], "revision": goal["revision"], "action": "complete"}

    dsh.script = script_responses("Looking.", FIX, ("get_goal", {}), complete_goal, "Done.")
    baseline = record_interaction(dsh, "/goal Make check.sh pass")
    assert ([call["outcome"] for call in baseline["trace"]], len(baseline["turns"])) == (["ok"] * 3, 2)

    for replay in (replay_recording(dsh, baseline), dsh.run_replay(baseline)):
        assert (list_differences(dsh, baseline, replay), replay["turns"]) == ([], baseline["turns"])


def test_command_that_is_missing_from_the_preset_could_not_run(dsh):
    dsh.script = script_responses("Planned.")
    baseline = record_interaction(dsh, "/plan Think.")
    trial = run_trial(dsh, baseline, variants=[f"{baseline['variant']}#minimal"])
    assert (trial["state"], "/plan" in trial["result"]["fault"]["cause"]) == ("could-not-run", True)


def test_answer_is_repeated_and_given_with_its_question_if_the_text_differs(dsh):
    dsh.script = script_responses(ask_question("Keep the old name?", "Yes", "No"), "Done.")
    baseline = record_interaction(dsh, "Rename it.", "user-questions/request", {"selected": ["No"]})
    assert list_differences(dsh, baseline, replay_recording(dsh, baseline)) == []

    dsh.script = script_responses(ask_question("Drop the old name?", "Yes", "No"), "Done.")
    (answer,) = json.loads(list_results(dsh.run_replay(baseline))[0])["answers"]
    assert (answer["selected"], "Keep the old name? No" in answer["custom"]) == ([], True)


def test_approved_escalation_runs_within_the_copy_and_with_writable_caches(dsh):
    command = 'mkdir -p "${npm_config_cache:-$HOME/.npm}/new" && ' + FIX[1]["command"]
    dsh.script = script_responses(respond_with_escalation(command), "Done.")
    baseline = record_interaction(dsh, "Install and fix.", "approval/request", "allowed-once")
    for replay in (replay_recording(dsh, baseline), dsh.run_replay(baseline)):
        assert (list_differences(dsh, baseline, replay), replay["replay"]["answeredTools"]) == ([], [])
        assert replay["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}]


@pytest.mark.parametrize("tool", ["bash", "write"])
def test_escalation_that_writes_outside_the_copy_is_answered_from_the_recording(dsh, tool):
    outside = dsh.create_project({}) / "out.txt"

    def build_call(path):
        access = {"sandbox_permissions": "danger-full-access", "justification": "It needs access."}
        return (
            respond_with_escalation(f"echo x > {path}")
            if tool == "bash"
            else ("write", {"file_path": str(path), "content": "x"} | access)
        )

    dsh.script = script_responses(build_call(outside), FIX, "Done.")
    baseline = record_interaction(dsh, f"Write with {tool}.", "approval/request", "allowed-once")
    outside.unlink()

    replay = replay_recording(dsh, baseline)
    assert (list_differences(dsh, baseline, replay), replay["replay"]["answeredTools"]) == ([], [tool])
    dsh.script = script_responses(build_call(outside.with_name("other.txt")), "Done.")
    assert run_trial(dsh, baseline)["state"] == "could-not-run"
    assert list(outside.parent.iterdir()) == []


def test_check_that_fails_after_an_interrupted_escalation_could_not_run(dsh):
    dsh.script = script_responses(respond_with_escalation(f"touch ~/marker && {FIX[1]['command']}"), "Done.")
    baseline = record_interaction(dsh, "Mark and fix.", "approval/request", "allowed-once")
    dsh.set_checks(baseline, FIXED_CHECK)
    assert run_trial(dsh, baseline)["state"] == "could-not-run"


def test_rejected_escalation_stays_rejected(dsh):
    dsh.script = script_responses(
        respond_with_escalation("touch first"), respond_with_escalation("touch second"), "Done."
    )
    baseline = record_interaction(dsh, "Touch both.", "approval/request", "rejected", "allowed-once")
    replay = replay_recording(dsh, baseline)
    assert list_differences(dsh, baseline, replay) == []
    assert replay["files"]["changes"] == [{"path": "second", "kind": "added"}]


def test_approval_that_a_plugin_requests_is_repeated(dsh):
    dsh.evaluate_in_host(
        "state.remove = ctx.on('tools/pre-execute', (exec, next) => exec.name === 'bash' ? { kind: 'ask' } : next())"
    )
    try:
        dsh.script = script_responses(respond_with_bash("touch first"), FIX, "Done.")
        baseline = record_interaction(dsh, "Ask for each.", "approval/request", "rejected", "allowed-once")
        replay = replay_recording(dsh, baseline)
    finally:
        dsh.evaluate_in_host("state.remove()")
    assert [call["outcome"] for call in replay["trace"]] == ["denied", "ok"]
