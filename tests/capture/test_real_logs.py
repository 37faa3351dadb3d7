"""Session types that the sample logs do not cover, recorded with the real DSH."""

from tests.support.dsh_environment import respond_with_bash, script_responses


def list_outcomes(run):
    return [(call["outcome"], call.get("exitCode")) for call in run["trace"]]


def test_exit_codes_of_the_minimal_preset_shell_are_parsed(dsh):
    commands = ["false", 'printf "[exit code: 3]"', "seq 1 60000; (exit 4)", "exit 7"]
    dsh.script = script_responses(*(("bash", {"command": command}) for command in commands), "Done.")
    assert list_outcomes(dsh.record_baseline(preset="minimal")) == [("exit", 1), ("ok", 0), ("exit", 4), ("exit", 7)]


def test_exit_codes_of_shell_calls_in_code_mode_are_parsed(dsh):
    code = """for (const command of ["exit 3", "printf '[exit code: 3]'"])
        await tools.bash({command, description: "Run"})"""
    dsh.script = script_responses(("run_code", {"code": code, "description": "Run"}), "Done.")
    assert list_outcomes(dsh.record_baseline(preset="ptc")) == [("ok", None), ("exit", 3), ("ok", 0)]


def test_workflow_subagents_are_equal_from_host_and_files(dsh):
    script = "return await Promise.all([agent('Child A', {label: 'a'}), agent('Child B', {label: 'b'})])"
    parent = script_responses(
        ("workflow", {"script": script, "meta": {"name": "w", "description": "Two agents"}}), "Done."
    )
    child = script_responses(respond_with_bash("exit 1"), "Failed.")
    dsh.script = lambda request: (child if request.user_texts[0].startswith("Child") else parent)(request)
    run = dsh.record_baseline()
    session_id = run["session"]["id"]
    assert [call.get("parent") for call in run["trace"]] == [None, *[run["trace"][0]["callId"]] * 2]
    assert sorted(subagent["prompt"] for subagent in run["subagents"]) == ["Child A", "Child B"]
    dsh.evaluate_in_host(
        "await ctx.sessions.flush(state[args.id].agent.session); await state[args.id].dispose()", id=session_id
    )
    assert [summary["id"] for summary in dsh.run_cli("import", session_id, "--json").json["runs"]] == [run["id"]]
