"""Retries are no part of a task, and commands are."""

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.keys import compute_task_key, join_prompts
from agent_lab_sidecar.records.run import Command
from agent_lab_sidecar.records.user_inputs import list_user_inputs
from agent_lab_sidecar.runs.exporter import export_run
from agent_lab_sidecar.runs.importer import import_bytes, store_run
from agent_lab_sidecar.store.store import Store
from tests.support.logs import LogBuilder

PROMPT = "Fix add()."
KEY = compute_task_key(PROMPT)


def fail_turn(log):
    return log.end_turn("error", error={"code": "SERVER", "message": "Overloaded"})


def add_command(log, name, args=""):
    log.add_event("command/run", commandId="command", name=name, args=args)
    return log.add_event("command/done", commandId="command", kind="success")


def list_inputs(run):
    return [prompt.text for prompt in list_user_inputs(run.prompts, run.commands)]


@pytest.mark.parametrize(
    "text",
    [
        "continue",
        "Continue.",
        "please go on!",
        "retry",
        "try again",
        "ok, keep going",
        "继续",
        "请继续。",
        "再试一次",
        "重试",
        f" {PROMPT}\r\n",
        "Continue from where you left off",
    ],
)
def test_retry_after_a_provider_error_is_the_same_task(text):
    run = fail_turn(fail_turn(LogBuilder()).add_prompt(text)).add_prompt(text).add_final_reply().build_run()
    assert (run.task_key, run.prompt, list_inputs(run)) == (KEY, PROMPT, [PROMPT])
    assert [prompt.retry for prompt in run.prompts] == [False, True, True]


@pytest.mark.parametrize(
    "text", ["continue, but use pytest", "继续，但是不要改测试", "please", "do it in Go", "try.py 2"]
)
def test_new_request_after_a_provider_error_is_another_task(text):
    run = fail_turn(LogBuilder()).add_prompt(text).add_final_reply().build_run()
    assert list_inputs(run) == [PROMPT, text]
    assert run.task_key == compute_task_key(join_prompts([PROMPT, text]))


def test_continue_after_a_completed_turn_is_a_prompt():
    run = LogBuilder().add_final_reply().add_prompt("continue").add_final_reply().build_run()
    assert list_inputs(run) == [PROMPT, "continue"]


def test_command_after_a_retry_keeps_its_position():
    log = fail_turn(LogBuilder()).add_prompt("continue").add_final_reply()
    run = add_command(log, "plan").add_prompt("Next.").add_final_reply().build_run()
    assert list_inputs(run) == [PROMPT, "/plan", "Next."]


def test_commands_before_a_turn_are_part_of_the_task():
    planned = add_command(LogBuilder(prompt=None), "plan").add_prompt(PROMPT).add_final_reply().build_run()
    trailing = add_command(LogBuilder().add_final_reply(), "plan").build_run()
    assert (planned.prompt, trailing.task_key) == (PROMPT, KEY)
    assert planned.task_key != KEY


def build_goal_log(objective, session_id="session-1"):
    log = add_command(LogBuilder(session_id, prompt=None), "goal", objective)
    return log.start_turn().add_user_message("Work on the goal.", kind="goal")


def test_goal_gives_the_prompt_text_and_the_key():
    run = build_goal_log(PROMPT).add_final_reply().build_run()
    resumed_log = add_command(fail_turn(build_goal_log(PROMPT, "session-2")), "goal", "resume")
    resumed = resumed_log.start_turn().add_final_reply().build_run()
    assert (run.prompt, resumed.task_key, list_inputs(resumed)) == (PROMPT, run.task_key, [f"/goal {PROMPT}"])
    assert run.task_key not in (KEY, build_goal_log("Other.").add_final_reply().build_run().task_key)


def test_key_of_a_goal_confirms_no_secret():
    runs = [
        build_goal_log(f"Log in with {secret}").add_final_reply().build_run(secrets=[secret])
        for secret in ("maple-otter-42", "sunshine2019")
    ]
    assert runs[0].task_key == runs[1].task_key
    assert "[secret:" in runs[0].prompt


def test_retries_survive_an_atif_export(store, tmp_path):
    run = store_run(store, fail_turn(LogBuilder()).add_prompt("continue").add_final_reply().build_captured_run())
    target = Store(tmp_path / "target")
    import_bytes(target, "run.json", export_run(store, run.id), Masker())
    assert target.read_run(run.id).prompts == run.prompts


def test_importing_the_log_again_fills_in_a_released_run(store):
    log = fail_turn(add_command(LogBuilder(prompt=None), "plan").add_prompt(PROMPT)).add_prompt("continue")
    log.start_calls(("call", "bash", {})).add_event("approval/asked", id="approval", callId="call")
    log.add_event("approval/decided", id="approval", outcome="allowed-once").add_result("call", "ok").add_final_reply()
    captured = log.build_captured_run()
    released = replace(
        captured.run,
        task_key="task-released",
        prompt=join_prompts([PROMPT, "continue"]),
        prompts=tuple(replace(prompt, retry=False) for prompt in captured.run.prompts),
        commands=(),
        approved_calls=(),
        fingerprint=replace(captured.run.fingerprint, instructions=None),
    )
    store.write_run(released)
    store_run(store, captured)
    run = store.read_run(released.id)
    assert (run.commands, run.approved_calls) == ((Command("/plan", 1, 0),), ("call",))
    assert run == replace(captured.run, task_key="task-released")


def test_gate_accepts_the_released_key_of_a_session_with_a_command(cli, store, tmp_path):
    run = store_run(
        store, add_command(LogBuilder(prompt=None), "plan").add_prompt(PROMPT).add_final_reply().build_captured_run()
    )
    (tmp_path / f"{KEY}.json").write_text('[{"type": "final-contains", "text": "absent"}]')
    for selector in (("--task", KEY, "--variant", run.variant), ("--run", run.id)):
        assert cli("check", *selector, "--checks-dir", tmp_path).exit_code == 1


def test_session_with_a_command_joins_the_committed_task_of_a_released_store(cli, store, tmp_path):
    committed = Store(tmp_path / "lab")
    committed.write_run(LogBuilder("committed", cwd="/developer/proj").add_final_reply().build_run())
    assert cli("import", committed.root).exit_code == 0
    log = add_command(LogBuilder(prompt=None), "plan").add_prompt(PROMPT).add_call("read", {})
    run = store_run(store, log.end_turn("max-tokens").build_captured_run())
    result = cli("check", "--task", KEY, "--variant", run.variant, "--json")
    assert (result.exit_code, result.json["runId"]) == (1, run.id)
