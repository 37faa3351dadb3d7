import json

import pytest

from agent_lab_sidecar.capture.dsh_session import count_event_tokens, list_child_ids
from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.records.keys import compute_task_key
from tests.support.logs import TOOLS, LogBuilder, build_text_blocks

REPLACE_OP = {"op": "replace", "startSeq": 3, "endSeq": 3}
OMISSION_NOTICE = "\n\n(Omitted 90 bytes. Full formatted result stored at: /tmp/x.txt. Use read.)"
RESET_NOTICE = "\nThe persistent bash shell was reset; the next bash call starts from the workspace."


def test_session_is_parsed_into_a_run():
    log = (
        LogBuilder(agentPreset="ptc")
        .add_event("sandbox/mode", mode="read-only")
        .add_event("approval/policy", policy="never")
    )
    run, texts, _ = log.add_call("read", {"file_path": "a"}, "text").add_final_reply().build_captured_run()
    assert (run.variant, run.task_key, run.final_text) == (
        "acme/small@high#ptc",
        compute_task_key("Fix add()."),
        "Done.",
    )
    assert (run.fingerprint.sandbox, run.fingerprint.approval, run.fingerprint.tool_count) == ("read-only", "never", 1)
    assert texts[run.fingerprint.system_prompt_hash] == "Be useful."
    assert json.loads(texts[run.fingerprint.tools_hash]) == TOOLS
    assert [(call.args, call.result, call.duration_ms) for call in run.trace] == [({"file_path": "a"}, "text", 10)]
    assert [(reply.step, reply.text, reply.calls) for reply in run.replies] == [(1, "", ("call-1",)), (2, "Done.", ())]
    assert (run.stats.steps, run.stats.duration_ms, run.stats.total_tokens) == (2, 60, 220)


def test_only_appended_user_messages_are_prompts():
    log = (
        LogBuilder(prompt=None)
        .start_turn()
        .add_user_message("Rules.", kind="plugin")
        .add_user_message(" Fix it.\r\n")
        .add_call("read", {})
    )
    log.add_user_message("Use tabs.").add_event(
        "user/message", REPLACE_OP, content=build_text_blocks("Summary."), source={"kind": "user"}
    )
    run = log.add_final_reply().build_run()
    assert run.prompt == "Fix it.\n\n---\n\nUse tabs."
    assert [prompt.steering for prompt in run.prompts] == [False, True]


def test_sessions_without_a_prompt_do_not_share_a_task():
    first, second = (
        LogBuilder(name, None).start_turn().add_user_message("Go on.", kind="goal").add_final_reply().build_run()
        for name in "ab"
    )
    assert (first.prompt, first.task_key, second.task_key) == ("", compute_task_key("a"), compute_task_key("b"))


def test_images_are_counted_and_identified_by_attachment_id():
    image = {"type": "image", "attachment": {"attachmentId": "sha256:ab"}}
    log = (
        LogBuilder(prompt=None)
        .start_turn()
        .add_event("user/message", content=[*build_text_blocks("What?"), image], source={"kind": "user"})
    )
    run = (
        log.start_calls(("c", "read_image", {}))
        .add_event("tool/result", message={"toolCallId": "c", "content": [image]})
        .build_run()
    )
    assert (run.prompt, run.prompts[0].attachments, run.trace[0].result) == ("What?", 1, "[image sha256:ab]")


def test_final_text_excludes_replies_to_earlier_prompts():
    run = LogBuilder().add_final_reply("It passes.").add_prompt("And now?").build_run()
    assert (run.final_text, [turn.reason for turn in run.turns]) == ("", ["completed", None])


def test_fork_excludes_inherited_events():
    log = (
        LogBuilder(isSeeded=True, parentSession="p")
        .add_call("subagent", {}, child="inherited")
        .start_calls(("open", "bash", {}))
    )
    log.add_event("session/end-seed", inherited=True).add_result("open", "", "TOOL_OUTCOME_UNKNOWN").add_event(
        "step/end"
    ).end_turn("forked")
    log.add_prompt("Mine.").add_final_reply().add_event("session/end-seed")
    run = log.build_run()
    assert (run.prompt, run.trace, run.subagents, run.stats.total_tokens) == ("Mine.", (), (), 110)
    assert ([turn.number for turn in run.turns], run.variant, run.session.fork) == ([2], "acme/small@high", True)
    assert list_child_ids(log.encode_lines()) == []


def test_fork_truncated_inside_its_seed_is_empty():
    run = LogBuilder(isSeeded=True).add_call("bash", {}).add_final_reply().build_run()
    assert (run.trace, run.turns, run.log_truncated) == ((), (), True)


def test_replacement_result_is_ignored():
    run = (
        LogBuilder()
        .add_call("read", {}, "the whole text")
        .add_result("call-1", "the wh", surface_op=REPLACE_OP)
        .build_run()
    )
    assert run.trace[0].result == "the whole text"


def test_usage_is_counted_once():
    usage = {"inputTokens": 10, "outputTokens": 5, "cacheReadTokens": 2, "cacheWriteTokens": 3, "reasoningTokens": 2}
    stream = [{"type": "text-chunks"}, {"type": "chunk", "chunk": {"type": "usage", "usage": usage}}]
    log = LogBuilder().add_final_reply(usage=usage, stream=stream)
    assert log.build_run().stats.total_tokens == 20
    log.add_event("assistant/attempt", stream=stream).add_event("compaction/summary", usage=usage)
    assert log.build_run().stats.total_tokens == sum(map(count_event_tokens, log.encode_lines())) == 60


def test_tokens_of_a_failed_attempt_in_a_v0_log_are_counted():
    usage_chunk = {"type": "usage", "usage": {"inputTokens": 100, "outputTokens": 10}}
    log = LogBuilder(version=0).add_event("assistant/chunk", chunk=usage_chunk)
    log.add_event("assistant/chunk", chunk={"type": "finish", "reason": {"kind": "error"}}).add_event(
        "assistant/chunk", chunk=usage_chunk
    )
    assert log.add_final_reply().build_run().stats.total_tokens == 220


def test_lone_surrogate_becomes_a_replacement_character():
    text, emoji = "中文\ud83d", "😀"
    run = LogBuilder(prompt=text).add_call("bash", {"command": text}, text).add_final_reply(emoji).build_run()
    assert run.prompt == run.trace[0].result == run.trace[0].args["command"] == "中文\ufffd"
    assert json.loads(encode_json(run))["finalText"] == emoji


@pytest.mark.parametrize("raw_args", ['{"command": "ls', "1e999", "[" * 500 + "]" * 500, "[" * 99999], ids=range(4))
def test_undecodable_arguments_are_stored_as_text(raw_args):
    assert LogBuilder().add_call("bash", raw_args).build_run().trace[0].args == raw_args


def test_duplicate_call_ids_are_made_unique():
    log = (
        LogBuilder()
        .start_calls(("c", "read", {"n": 1}), ("c", "read", {"n": 2}))
        .add_result("c", "one")
        .add_result("c", "two")
    )
    run = log.start_calls(("c", "read", {"n": 3})).add_result("c", "three").build_run()
    assert [(call.args["n"], call.result) for call in run.trace] == [(1, "one"), (2, "two"), (3, "three")]
    assert [reply.calls for reply in run.replies] == [("c", "c~2"), ("c~3",)]


def test_reply_excludes_calls_that_never_started():
    run = (
        LogBuilder()
        .add_assistant_message([{"type": "tool-call", "id": "c", "name": "bash", "arguments": "{"}])
        .end_turn("max-tokens")
        .build_run()
    )
    assert run.replies[0].calls == run.trace == ()


def test_model_change_after_a_reply_labels_the_variant_mixed():
    assert (
        LogBuilder().add_final_reply().set_model("large").add_prompt("Again.").add_final_reply().build_run().variant
        == "acme/small@high+mixed"
    )
    assert (
        LogBuilder().end_turn("error").set_model("large").add_prompt("Again.").add_final_reply().build_run().variant
        == "acme/large@high"
    )


@pytest.mark.parametrize(
    ("name", "text", "call_options", "outcome", "exit_code"),
    [
        ("bash", "FAIL\n[exit code: 1]", {}, "exit", 1),
        ("bash", "[exit code: 9]\n", {}, "ok", None),
        ("bash", "x\n[exit code: 9]", {"job_status": "exit code: 0"}, "ok", 0),
        ("bash", "all well", {"job_status": "exit code: 5"}, "exit", 5),
        ("bash", "", {"job_status": "signal: SIGKILL"}, "exit", None),
        ("bash", "x\n[exit code: 5]" + OMISSION_NOTICE, {}, "exit", 5),
        ("bash", "x\n[timed out after 50ms]", {}, "exit", None),
        ("bash", "x\n[killed by signal: SIGTERM]", {}, "exit", None),
        ("bash", "[still running after 5ms; moved to background job bash-1]\nIt keeps running.", {}, "ok", None),
        ("bash", "x\n[sandbox: file access denied under read-only mode]\n[exit code: 1]", {}, "denied", 1),
        ("bash", "x\n[Command finished with exit code 2]", {}, "exit", 2),
        ("bash", "[killed by signal: X]\n[Command finished with exit code 0]", {}, "ok", 0),
        ("bash", "[shell exited: code 3]" + RESET_NOTICE, {}, "exit", 3),
        ("bash", "x\n[Command timed out or OOM]" + RESET_NOTICE, {}, "exit", None),
        ("pwsh", "x\r\n[exit code: -1073741510]", {}, "exit", -1073741510),
        ("read", "x\n[exit code: 1]", {}, "ok", None),
        ("read", "Error: no", {"error_code": "FS_NOT_FOUND"}, "error", None),
        ("write", "Error: no", {"error_code": "FS_SANDBOX_DENIED"}, "denied", None),
        ("bash", 'Error: the user rejected tool "bash"', {"is_error": True}, "denied", None),
        ("bash", "Error: aborted", {"error_code": "ABORTED_BEFORE_DISPATCH"}, "aborted", None),
    ],
)
def test_tool_result_is_classified(name, text, call_options, outcome, exit_code):
    run = LogBuilder().add_call(name, {}, text, **call_options).build_run()
    assert (run.trace[0].outcome, run.trace[0].exit_code, run.stats.failures) == (outcome, exit_code, outcome != "ok")


def test_rejected_approval_has_the_outcome_denied():
    log = LogBuilder().start_calls(("c", "bash", {})).add_event("approval/asked", id="a", callId="c")
    run = (
        log.add_event("approval/decided", id="a", outcome="rejected").add_result("c", "No.", is_error=True).build_run()
    )
    assert run.trace[0].outcome == "denied"


def test_subagents_are_merged_at_any_depth():
    logs = [LogBuilder()]
    for depth in range(1100):
        logs[-1].add_call("subagent", {"prompt": "Count."}, child=f"child-{depth}").add_final_reply()
        logs.append(logs[-1].create_child(f"child-{depth}"))
    logs[-1].add_call("subagent", {}, child="child-0", is_error=True).add_final_reply("Deep.")
    run = logs[0].build_run(*logs[1:])
    assert [call.parent for call in run.trace] == [None, *(call.call_id for call in run.trace[:-1])]
    assert len({call.call_id for call in run.trace}) == 1101
    assert (run.subagents[-1].final_text, run.final_text, run.stats.total_tokens) == ("Deep.", "Done.", 1101 * 220)
    assert [reply.calls for reply in run.replies if reply.agent == 7] == [(run.trace[7].call_id,), ()]


def test_parallel_subagents_are_matched_to_their_parent_calls():
    log = LogBuilder().start_calls(("a", "subagent", {"prompt": "A"}), ("b", "subagent", {"prompt": "B"}))
    log.add_event("subagent/catalog", childId="of-b").add_event("subagent/catalog", childId="of-a").add_result(
        "a", ""
    ).add_result("b", "")
    children = [
        log.create_child(f"of-{key}", None).add_prompt(key.upper(), 'Your parent agent id is "x".') for key in "ab"
    ]
    run = log.build_run(*(child.add_call("read", {"by": child.id}) for child in children))
    assert [(call.parent, call.args.get("by")) for call in run.trace[1::2]] == [("a", "of-a"), ("b", "of-b")]
    assert [child.prompt for child in run.subagents] == ["B", "A"]
    assert list_child_ids(log.encode_lines()) == ["of-b", "of-a"]


def test_workflow_call_is_the_parent_of_subagents_started_after_it_returns():
    log = (
        LogBuilder()
        .start_calls(("w", "workflow", {"script": ""}))
        .add_event("tool-workflow/run-start", runId="r")
        .add_result("w", "")
    )
    log.start_calls(("r", "read", {})).add_event("subagent/catalog", childId="k")
    log.add_event("tool-workflow/agent-start", runId="r", childId="k")
    assert [child.parent_call for child in log.build_run(log.create_child("k")).subagents] == ["w"]


def test_code_mode_call_is_the_parent_of_its_subagent():
    nested = {"parentCallId": "c", "subCallId": "c:1", "name": "subagent", "arguments": {"prompt": "Count."}}
    log = LogBuilder().start_calls(("c", "run_code", {"code": ""})).add_event("tool/ptc-dispatch-start", **nested)
    log.add_event("subagent/catalog", childId="k").add_event("tool/ptc-dispatch", **nested).add_result("c", "")
    run = log.build_run(log.create_child("k").add_call("bash", {}))
    assert [(call.name, call.parent) for call in run.trace] == [("run_code", None), ("subagent", "c"), ("bash", "c:1")]


@pytest.mark.parametrize(
    ("child", "note_code"), [("lost", "capture.missing-subagent-log"), (None, "capture.missing-subagent-log-of-call")]
)
def test_missing_subagent_log_adds_a_note(child, note_code):
    run = LogBuilder().add_call("subagent", {}, child=child).add_final_reply().build_run()
    assert run.nested_unknown
    assert [(subagent.missing, subagent.parent_call) for subagent in run.subagents] == [(True, "call-1")]
    assert [note.code for note in run.notes] == [note_code]


def test_tools_listed_only_by_name_are_counted():
    log = LogBuilder(prompt=None).add_event(
        "request/header", header={"config": {"model": "m"}, "tools": ["read", "bash"]}
    )
    assert log.add_prompt("Go.").add_final_reply().build_run().fingerprint.tool_count == 2


def test_model_is_read_from_the_reply_without_a_request_header():
    log = LogBuilder(prompt=None)
    del log.rows[-1]
    log.add_prompt("Go.").add_final_reply()
    log.rows[-3]["data"]["message"]["source"] = {"kind": "model", "provider": "acme", "model": "large"}
    assert log.build_run().variant == "acme/large@default"


def test_reply_without_a_turn_number_belongs_to_the_open_turn():
    log = LogBuilder().add_final_reply("Fixed.")
    del log.rows[-3]["data"]["turn"]
    assert log.build_run().final_text == "Fixed."
