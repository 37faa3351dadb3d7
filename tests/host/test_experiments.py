"""The agent_experiment_* tools, called by a scripted model."""

import json
import threading

import pytest

from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.support.dsh_environment import BROKEN_PROJECT, FLASH, respond_with_bash, script_responses, wait_until

LIST, RUN, COMPARE = "agent_experiment_list_presets", "agent_experiment_run", "agent_experiment_compare"
TASK = "Child: fix calc.py."
RUN_ARGS = {"preset": "standard", "task": TASK}
COMPARE_ARGS = {"baseline_preset": "standard", "candidate_preset": "minimal", "task": TASK}
child_fixing_script = script_responses(respond_with_bash("cat calc.py; sed -i 's/-/+/' calc.py"), "Fixed.")


def is_child(request):
    return request.user_texts[0].startswith("Child:")


def list_child_sessions(dsh_environment):
    return list(dict.fromkeys(request.session_id for request in dsh_environment.requests if is_child(request)))


def set_script(dsh_environment, tool, args, child_script=child_fixing_script):
    caller_script = script_responses((tool, args), "Noted.")
    dsh_environment.script = lambda request: (child_script if is_child(request) else caller_script)(request)


def call_tool(dsh_environment, tool, args, child_script=child_fixing_script, project=None, **options):
    """Return the decoded result of `tool`, or its error text."""
    set_script(dsh_environment, tool, args, child_script)
    dsh_environment.caller = dsh_environment.record_baseline(project=project, **options)
    (call,) = dsh_environment.caller["trace"]
    return json.loads(call["result"]) if call["outcome"] == "ok" else call["result"]


def get_offered_tools(request):
    return {tool["name"] for tool in request.body["tools"]} & {LIST, RUN, COMPARE}


def test_default_presets_exclude_the_plugin_management_preset(dsh):
    assert [preset["id"] for preset in call_tool(dsh, LIST, {})["presets"]] == ["standard", "ptc", "minimal"]


def test_child_runs_as_a_root_agent_in_a_working_copy(dsh):
    project = dsh.create_project()
    record = call_tool(dsh, RUN, RUN_ARGS | {"max_tokens": 777}, project=project)

    assert {key: record[key] for key in ("preset", "stopReason", "output", "persisted", "changedFiles")} == {
        "preset": "standard",
        "stopReason": "completed",
        "output": "Fixed.",
        "persisted": True,
        "changedFiles": [{"path": "calc.py", "kind": "changed"}],
    }
    assert (record["usage"]["totalTokens"], record["durationMs"] > 0) == (220, True)
    assert (project / "calc.py").read_text() == BROKEN_PROJECT["calc.py"]
    assert [request.body["max_tokens"] for request in dsh.requests if is_child(request)] == [777, 777]
    header = dsh.evaluate_in_host(
        "return (await ctx.get('sessionQuery').readSession(args.id)).session", id=record["sessionId"]
    )
    assert (header["parentSession"], header["delegationDepth"]) == (dsh.caller["session"]["id"], 1)
    assert (header["agentPreset"], header.get("origin"), dsh.caller["subagents"]) == ("standard", None, [])
    run = dsh.call_api(f"runs/{record['runId']}")
    assert (run["variant"], run["fingerprint"]["approval"], run["replay"]["kind"]) == (FLASH, "never", "experiment")


def test_comparison_starts_both_children_from_one_snapshot_and_does_not_rank_them(dsh):
    (dsh.store / "settings.toml").write_text("[snapshots]\nenabled = false\n")
    result = call_tool(dsh, COMPARE, COMPARE_ARGS | {"provider": "deepseek-official", "model": "deepseek-v4-pro"})
    (dsh.store / "settings.toml").unlink()

    assert set(result) == {"baseline", "candidate", "differences"}
    records = [result["baseline"], result["candidate"]]
    assert list_child_sessions(dsh) == [record["sessionId"] for record in records]
    assert [record["preset"] for record in records] == ["standard", "minimal"]
    assert all("a - b" in dsh.call_api(f"runs/{record['runId']}")["trace"][0]["result"] for record in records)
    assert {request.model for request in dsh.requests if is_child(request)} == {"deepseek-v4-pro"}
    assert 0 < len(result["differences"]) <= 2000


@pytest.mark.parametrize(
    ("response", "reason"),
    [(ModelResponse("Cut", stop_reason="max_tokens"), "max-tokens"), (ModelResponse("Bad.", status=400), "error")],
)
def test_candidate_runs_after_any_stop_reason_of_the_baseline(dsh, response, reason):
    result = call_tool(dsh, COMPARE, COMPARE_ARGS, child_script=script_responses(response))
    assert [result[side]["stopReason"] for side in ("baseline", "candidate")] == [reason, reason]


def test_blocked_turn_has_its_own_stop_reason(dsh):
    dsh.evaluate_in_host(
        """state.unblock = ctx.on('agent/pre-step', ({ agent }, next) =>
             agent.session.header.delegationDepth ? { kind: 'reject' } : next())"""
    )
    record = call_tool(dsh, RUN, RUN_ARGS)
    dsh.evaluate_in_host("state.unblock()")
    assert record["stopReason"] == "refusal"


@pytest.mark.parametrize(
    ("tool", "args", "message"),
    [
        (RUN, RUN_ARGS | {"task": " \n"}, "Expected task to be"),
        (RUN, {"preset": "standard"}, "The required key task is missing"),
        (RUN, RUN_ARGS | {"model": "deepseek-flash"}, "provider and model must be given together"),
        (RUN, RUN_ARGS | {"provider": "acme", "model": "small"}, "DSH has no provider acme"),
        (RUN, RUN_ARGS | {"max_tokens": 0}, "Expected max_tokens to be at least 1"),
        (RUN, RUN_ARGS | {"max_tokens": 1.5}, "Expected max_tokens to be an integer"),
        (RUN, RUN_ARGS | {"effort": "max"}, "Unknown key effort"),
        (RUN, RUN_ARGS | {"preset": "cordis"}, "Preset cordis is not in allowedPresets"),
        (COMPARE, COMPARE_ARGS | {"candidate_preset": "cordis"}, "Preset cordis is not in allowedPresets"),
    ],
)
def test_invalid_arguments_are_rejected_before_a_child_starts(dsh, tool, args, message):
    assert message in call_tool(dsh, tool, args)
    assert list_child_sessions(dsh) == []


def test_oversized_workspace_is_rejected_with_a_remedy(dsh):
    (dsh.store / "settings.toml").write_text("[snapshots]\nmaxFiles = 1\n")
    error_text = call_tool(dsh, RUN, RUN_ARGS)
    (dsh.store / "settings.toml").unlink()
    assert ("maxFiles" in error_text, list_child_sessions(dsh)) == (True, [])


def test_child_inherits_the_read_only_sandbox_mode(dsh):
    record = call_tool(dsh, RUN, RUN_ARGS, sandbox="read-only")
    run = dsh.call_api(f"runs/{record['runId']}")
    assert (run["fingerprint"]["sandbox"], run["trace"][0]["outcome"], record["changedFiles"]) == (
        "read-only",
        "denied",
        [],
    )


def test_nested_experiments_stop_at_max_depth(dsh):
    call_tool(dsh, RUN, RUN_ARGS, child_script=script_responses((RUN, RUN_ARGS), "Back."))
    assert len(list_child_sessions(dsh)) == 3
    assert any("would be at depth 4, and maxDepth is 3" in "".join(request.tool_results) for request in dsh.requests)


FAULTS = {
    "creation": """ctx.on('agent/created', ({ agent }) => {
        if (isChild(agent.session)) throw new Error('Broken here') })""",
    "execution": """ctx.on('agent/created', ({ agent }) => {
        if (isChild(agent.session)) agent.followup = () => { throw new Error('Broken here') } })""",
    "persistence": """ctx.on('session/flush', (session) => {
        const ended = session.snapshotEvents(0).some((event) => event.type === 'turn/end')
        if (isChild(session) && ended) throw new Error('Broken here') })""",
    "cleanup": """(() => {
        const schedule = ctx.get('schedule'), stop = schedule.stopSessionTasks
        schedule.stopSessionTasks = () => { throw new Error('Broken here') }
        return () => { schedule.stopSessionTasks = stop } })()""",
}


@pytest.mark.parametrize("stage", FAULTS)
def test_host_error_ends_the_comparison_and_disposes_of_the_child(dsh, stage):
    dsh.evaluate_in_host(
        f"""const isChild = (session) => session.header.delegationDepth > 0
        state.childIds = []
        const stopWatching = ctx.on('agent/created', ({{ agent }}) => {{
          if (isChild(agent.session)) state.childIds.push(agent.id) }})
        const removeFault = {FAULTS[stage]}
        state.cleanUp = () => {{ stopWatching(); removeFault() }}"""
    )
    error_text = call_tool(dsh, COMPARE, COMPARE_ARGS)
    assert dsh.evaluate_in_host("state.cleanUp(); return state.childIds.map((id) => !!ctx.agents.get(id))") == [False]
    assert "Broken here" in error_text


def test_persisted_is_false_unless_the_host_confirms_it(dsh):
    dsh.evaluate_in_host("state.flush = ctx.sessions.flush; ctx.sessions.flush = async () => false")
    record = call_tool(dsh, RUN, RUN_ARGS)
    dsh.evaluate_in_host("ctx.sessions.flush = state.flush")
    assert (record["persisted"], record["output"]) == (False, "Fixed.")


def test_cancellation_stops_the_child_and_starts_no_other(dsh):
    set_script(dsh, COMPARE, COMPARE_ARGS, script_responses(respond_with_bash("touch started; sleep 60")))
    session = dsh.create_session(dsh.create_project(), "Compare them.", wait=False)
    wait_until(lambda: list((dsh.store / "replays").glob("*/workspace/started")))
    dsh.evaluate_in_host(
        "const { agent } = state[args.id]; agent.cancel({ kind: 'user' }); await agent.whenIdle()", id=session
    )

    (child,) = list_child_sessions(dsh)
    events = dsh.evaluate_in_host("return (await ctx.get('sessionQuery').readSession(args.id)).events", id=child)
    assert [event["data"]["reason"] for event in events if event["type"] == "turn/end"] == [
        {"kind": "aborted", "reason": {"kind": "parent"}}
    ]
    assert dsh.record_session(session)["trace"][0]["outcome"] == "aborted"


@pytest.mark.parametrize(("phase", "child_count"), [("before", 0), ("between", 1)])
def test_cancellation_before_or_between_runs_starts_no_child(dsh, phase, child_count):
    set_script(dsh, COMPARE, COMPARE_ARGS)
    session = dsh.create_session(dsh.create_project())
    hooks = {
        "before": "ctx.on('tools/execute', (exec, next) => { setTimeout(cancel); return next() })",
        "between": "ctx.on('agent/disposed', ({ agent }) => { if (agent.session.header.parentSession) cancel() })",
    }
    dsh.evaluate_in_host(
        f"const cancel = () => state[args.id].agent.cancel({{ kind: 'user' }}); state.undo = {hooks[phase]}",
        id=session,
    )
    dsh.send_prompt(session, "Compare them.")
    dsh.evaluate_in_host("state.undo()")
    assert len(list_child_sessions(dsh)) == child_count


def test_children_bypass_the_scheduler_and_count_against_the_job_budget(dsh):
    call_tool(dsh, COMPARE, COMPARE_ARGS)
    job = dsh.wait_for_job(dsh.start_job(dsh.caller, repeats=2, concurrency=1))
    assert (job["state"], job["spentTokens"]) == ("finished", 2 * 3 * 220)

    release = threading.Event()
    set_script(
        dsh, COMPARE, COMPARE_ARGS, script_responses(respond_with_bash("true"), lambda _: release.wait(30) and "Late.")
    )
    dsh.requests.clear()
    job = dsh.wait_for_job(dsh.start_job(dsh.caller, budget={"tokens": 200}))
    release.set()
    assert (job["state"], job["spentTokens"], len(list_child_sessions(dsh))) == ("out-of-budget", 220, 1)


def test_recorded_replay_of_a_caller_starts_no_child(dsh):
    record = call_tool(dsh, RUN, RUN_ARGS)
    dsh.requests.clear()
    replay = dsh.run_replay(dsh.caller, recordedModel=True)
    assert (json.loads(replay["trace"][0]["result"]), dsh.requests) == (record, [])


def test_config_sets_tool_names_limits_and_presets(dsh_environment):
    register = "state.remove = await ctx.get('agentPresets').register({ id: 'mine', plugins: [] })"
    plugin = dsh_environment.directory / "mine.mjs"
    plugin.write_text(
        "export const inject = ['agentPresets']\n"
        f"export async function apply(ctx) {{ const state = globalThis; {register} }}"
    )
    config = {
        "runToolName": "try_it",
        "maxTokens": 555,
        "allowedPresets": ["mine", "minimal"],
        "recordExperiments": False,
    }
    dsh_environment.start({"insert": [{"id": "mine", "name": str(plugin)}]}, config=config)

    record = call_tool(dsh_environment, "try_it", RUN_ARGS | {"preset": "minimal"})
    assert (record["stopReason"], record["runId"], dsh_environment.call_api("runs")["total"]) == ("completed", None, 1)
    assert {request.body["max_tokens"] for request in dsh_environment.requests if is_child(request)} == {555}
    assert get_offered_tools(dsh_environment.requests[0]) == {LIST, COMPARE}
    assert [preset["id"] for preset in call_tool(dsh_environment, LIST, {})["presets"]] == ["mine", "minimal"]
    dsh_environment.evaluate_in_host("await globalThis.remove()")
    assert "DSH has no preset mine" in call_tool(dsh_environment, "try_it", RUN_ARGS | {"preset": "mine"})


@pytest.mark.parametrize(
    ("config", "message"),
    [({"allowedPresets": ["standard", "nope"]}, "DSH has no preset nope"), ({"runToolName": LIST}, "must differ")],
)
def test_invalid_config_disables_only_the_tools(dsh_environment, config, message):
    dsh_environment.start(config=config)
    wait_until(lambda: message in dsh_environment.log.read_text())
    baseline = dsh_environment.record_baseline()
    assert get_offered_tools(dsh_environment.requests[0]) == set()
    assert dsh_environment.run_replay(baseline)["replay"]["endReason"] == "completed"
    doctor = dsh_environment.run_cli("doctor")
    assert (doctor.returncode, message in doctor.stdout) == (2, True)


def test_replay_has_the_tools_only_if_its_baseline_had_them(dsh_environment):
    dsh_environment.start(config={"experimentTools": False})
    without_tools = dsh_environment.record_baseline()
    assert get_offered_tools(dsh_environment.requests[0]) == set()
    dsh_environment.stop()
    dsh_environment.start()
    with_tools = dsh_environment.record_baseline()
    for baseline, tools in ((without_tools, set()), (with_tools, {LIST, RUN, COMPARE})):
        assert dsh_environment.run_replay(baseline)["fingerprint"]["toolsHash"] == baseline["fingerprint"]["toolsHash"]
        assert get_offered_tools(dsh_environment.requests[-1]) == tools
