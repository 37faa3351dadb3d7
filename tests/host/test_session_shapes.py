"""Recording and replay of sessions with subagents, goals, steering, cancellation and compaction."""

import json
import re
import threading

import pytest

from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.support.dsh_environment import PRO, create_environment, respond_with_bash, script_responses, wait_until
from tests.support.playback import list_differences, replay_recording, wait_until_idle


@pytest.fixture(scope="module")
def running_environment():
    with create_environment() as dsh_environment:
        dsh_environment.start({"id": "subagent", "config": {"maxDepth": 3}}).wait_for_sidecar()
        yield dsh_environment


def route_by_prompt(parent_script, **child_scripts):
    """Return a script that uses `child_scripts[NAME]` if a prompt starts with `Child NAME`, else `parent_script`."""

    def get_response(request):
        names = re.findall(r"^Child (\w+)", "\n".join(request.user_texts), re.MULTILINE)
        return (child_scripts[names[-1]] if names else parent_script)(request)

    return get_response


def build_subagent_call(name, tool="subagent"):
    return tool, {"description": name, "prompt": f"Child {name}: do your part."}


def build_writer_script(name):
    """Return a script that writes the file `name` and, as DSH instructs, reports to the parent in its prompt."""

    def report_result(request):
        match = re.search(r'parent agent id is "([^"]+)"', "".join(request.user_texts))
        return ("send_message", {"agent_id": match[1], "message": f"Wrote {name}."}) if match else f"Wrote {name}."

    return script_responses(respond_with_bash(f"echo {name} > {name}"), report_result, f"Wrote {name}.")


def build_workflow_call(script, **arguments):
    return "workflow", {"script": script, "meta": {"name": "fan-out", "description": "Fan out"}, **arguments}


FAN_OUT_SOURCE = "return await parallel(['a', 'b'].map((name) => () => agent(`Child ${name}: do your part.`)))"
MULTI_AGENT_SCRIPTS = {
    "parallel": route_by_prompt(
        script_responses([build_subagent_call("a"), build_subagent_call("b")], "Delegated.", "All done."),
        a=build_writer_script("a"),
        b=build_writer_script("b"),
    ),
    "nested": route_by_prompt(
        script_responses(build_subagent_call("a"), "Delegated.", "All done."),
        a=script_responses(build_subagent_call("b"), respond_with_bash("echo a > a"), "Wrote a."),
        b=build_writer_script("b"),
    ),
    "workflow": route_by_prompt(
        script_responses(build_workflow_call(FAN_OUT_SOURCE), "All done."),
        a=build_writer_script("a"),
        b=build_writer_script("b"),
    ),
    "background-workflow": route_by_prompt(
        script_responses(build_workflow_call(FAN_OUT_SOURCE, run_in_background=True), "Started.", "All done."),
        a=build_writer_script("a"),
        b=build_writer_script("b"),
    ),
    "forked": route_by_prompt(
        script_responses(
            respond_with_bash("echo a > a"), build_subagent_call("b", "subagent_fork"), "Delegated.", "All done."
        ),
        b=lambda request: (
            ModelResponse("Wrote b.")
            if "wrote-b" in "".join(request.tool_results)
            else ModelResponse(calls=[WRITE_B_CALL])
        ),
    ),
}
WRITE_B_CALL = respond_with_bash("echo b > b; echo wrote-b")


def list_changed_paths(run):
    return [change["path"] for change in run["files"]["changes"]]


@pytest.mark.parametrize("topology", MULTI_AGENT_SCRIPTS)
def test_multi_agent_session_replays_live_recorded_and_from_a_step(dsh, topology):
    dsh.script = MULTI_AGENT_SCRIPTS[topology]
    baseline = wait_until_idle(dsh, dsh.create_session(dsh.create_project(), f"Use a {topology} topology."))
    assert list_changed_paths(baseline) == ["a", "b"], [(call["name"], call["result"]) for call in baseline["trace"]]

    recorded_replay = replay_recording(dsh, baseline)
    assert (list_differences(dsh, baseline, recorded_replay), list_changed_paths(recorded_replay)) == ([], ["a", "b"])
    assert (recorded_replay["finalText"], recorded_replay["replay"]["endReason"]) == (
        baseline["finalText"],
        "completed",
    )

    branched_replay = dsh.run_replay(baseline, fromStep=2 if topology == "forked" else 1, variants=[PRO])
    assert (list_changed_paths(branched_replay), branched_replay["replay"]["endReason"]) == (["a", "b"], "completed")
    assert {request.session_id for request in dsh.requests} == {branched_replay["session"]["id"]}

    job = dsh.wait_for_job(dsh.start_job(baseline))
    live_replay = dsh.call_api(f"runs/{job['trials'][0]['runId']}")
    assert (list_changed_paths(live_replay), job["spentTokens"]) == (["a", "b"], live_replay["stats"]["totalTokens"])


def test_goal_is_replayed_to_completion(dsh):
    def complete_goal(request):
        goal = json.loads(request.tool_results[-1])["goal"]
        return "update_goal", {"goal_id": goal["id"], "revision": goal["revision"], "action": "complete"}

    dsh.script = script_responses(
        ("create_goal", {"objective": "Write a."}),
        "Begun.",
        respond_with_bash("echo a > a"),
        ("get_goal", {}),
        complete_goal,
        "Reached.",
    )
    session_id = dsh.create_session(dsh.create_project(), "Pursue a goal.")
    wait_until(lambda: len(dsh.requests) == 6)
    baseline = wait_until_idle(dsh, session_id)
    assert [call["outcome"] for call in baseline["trace"]] == ["ok"] * 4

    for replay in (dsh.run_replay(baseline), replay_recording(dsh, baseline)):
        assert (list_changed_paths(replay), replay["finalText"], len(replay["turns"])) == (["a"], "Reached.", 2)
        assert list_differences(dsh, baseline, replay) == []


def test_steering_message_is_replayed_within_its_turn(dsh):
    steered = threading.Event()
    dsh.script = script_responses(
        lambda _: steered.wait(30) and respond_with_bash("echo a > a"), respond_with_bash("echo b > b"), "Both."
    )
    session_id = dsh.create_session(dsh.create_project(), "Write a.", wait=False)
    wait_until(lambda: dsh.requests)
    dsh.evaluate_in_host(
        """const content = [{ type: 'text', text: 'And b.' }]
        state[args.id].agent.steer({ id: crypto.randomUUID(), role: 'user', content, source: { kind: 'user' } })""",
        id=session_id,
    )
    steered.set()
    baseline = wait_until_idle(dsh, session_id)
    assert [prompt.get("steering", False) for prompt in baseline["prompts"]] == [False, True]

    replay = replay_recording(dsh, baseline)
    assert (list_differences(dsh, baseline, replay), replay["finalText"], replay["prompt"]) == (
        [],
        "Both.",
        baseline["prompt"],
    )


def test_replay_continues_after_a_turn_that_the_user_cancelled(dsh):
    release = threading.Event()
    dsh.script = script_responses(respond_with_bash("echo a > a"), lambda _: release.wait(30) and "Too late.")
    session_id = dsh.create_session(dsh.create_project(), "Write a.", wait=False)
    wait_until(lambda: len(dsh.requests) == 2)
    dsh.evaluate_in_host(
        "const { agent } = state[args.id]; agent.cancel({ kind: 'user' }); await agent.whenIdle()", id=session_id
    )
    release.set()
    dsh.script = script_responses("", respond_with_bash("echo b > b"), "Both.")
    dsh.send_prompt(session_id, "Now b.")
    baseline = dsh.record_session(session_id)

    replay = replay_recording(dsh, baseline)
    assert (list_changed_paths(replay), replay["finalText"], replay["replay"]["endReason"]) == (
        ["a", "b"],
        "Both.",
        "completed",
    )
    branched_replay = dsh.run_replay(baseline, fromStep=1)
    assert (branched_replay["prompt"], branched_replay["replay"]["endReason"]) == (baseline["prompt"], "completed")


def test_compacted_session_counts_all_tokens_and_replays_without_model_requests(dsh):
    dsh.script = script_responses(
        respond_with_bash("seq 5000 > a; cat a"), respond_with_bash("seq 5000 > b; cat b"), "Both.", "A summary."
    )
    session_id = dsh.create_session(dsh.create_project(), "Write a and b.")
    compact_source = (
        "return ctx.get('commands').execute(state[args.id].agent, '/compact', [], new AbortController().signal)"
    )
    assert dsh.evaluate_in_host(compact_source, id=session_id)["result"]["kind"] == "success"
    responses = iter([ModelResponse(calls=[respond_with_bash("echo c > c")]), ModelResponse("Done.")])
    dsh.script = lambda _: next(responses)
    dsh.send_prompt(session_id, "Now c.")
    baseline = dsh.record_session(session_id)
    assert baseline["stats"]["totalTokens"] == 110 * len(dsh.requests) == 660

    replay = replay_recording(dsh, baseline)
    assert (list_differences(dsh, baseline, replay), list_changed_paths(replay), replay["finalText"]) == (
        [],
        ["a", "b", "c"],
        "Done.",
    )


def test_minimal_preset_shell_supports_recorded_model_and_recorded_tools(dsh):
    dsh.script = script_responses(("bash", {"command": "echo a > a; pwd"}), ("bash", {"command": "false"}), "Done.")
    baseline = dsh.record_baseline(preset="minimal")
    assert [call["outcome"] for call in baseline["trace"]] == ["ok", "exit"]
    assert list_differences(dsh, baseline, replay_recording(dsh, baseline)) == []
    assert list_differences(dsh, baseline, replay_recording(dsh, baseline, recordedTools=["bash"])) == []


def test_recorded_tool_reproduces_failure_outcomes(dsh):
    dsh.script = script_responses(
        respond_with_bash("echo no; exit 3"), respond_with_bash(f"touch {dsh.directory}/denied"), "Done."
    )
    baseline = dsh.record_baseline()
    replay = dsh.run_replay(baseline, recordedTools=["bash"])
    assert [call["outcome"] for call in replay["trace"]] == [call["outcome"] for call in baseline["trace"]]


def test_recorded_model_sends_no_web_search_request(dsh):
    search_script = script_responses(("web_search", {"queries": ["addition"]}), "Found.")
    dsh.script = lambda request: (
        search_script(request) if request.session_id else ModelResponse("Out of order.", status=400)
    )
    baseline = dsh.record_baseline()
    assert len(dsh.requests) == 3  # The search is a model request.
    assert list_differences(dsh, baseline, replay_recording(dsh, baseline)) == []


def test_subagent_responds_live_to_a_message_from_the_live_model(dsh):
    def send_follow_up(request):
        return "send_message", {"agent_id": request.tool_results[0].split()[-1], "message": "One more."}

    parent_script = script_responses(build_subagent_call("a"), "Delegated.", send_follow_up, "Asked.", "Done.")
    parent_continued = threading.Event()

    def build_script(last_file):
        def respond_as_parent(request):
            if request.step == 1:
                parent_continued.set()
            return parent_script(request)

        first_response = lambda _: parent_continued.wait(30) and respond_with_bash("echo a > a")  # noqa: E731
        return route_by_prompt(
            respond_as_parent,
            a=script_responses(first_response, "One.", respond_with_bash(f"echo > {last_file}"), "Two."),
        )

    dsh.script = build_script("recorded")
    baseline = wait_until_idle(dsh, dsh.create_session(dsh.create_project(), "Delegate twice."))
    dsh.script = build_script("live")
    assert list_changed_paths(replay_recording(dsh, baseline)) == list_changed_paths(baseline) == ["a", "recorded"]
    assert list_changed_paths(dsh.run_replay(baseline, fromStep=2)) == ["a", "live"]


def test_estimate_notes_a_different_sandbox_mode(dsh):
    baseline = dsh.record_baseline(sandbox="read-only")
    assert "had the read-only sandbox" in dsh.call_api("estimate", {"runs": [baseline["id"]]})["notes"][0]
