import json

import pytest
from atif.v1 import Trajectory
from msgspec.structs import replace

from agent_lab_sidecar.capture.atif_export import encode_atif
from agent_lab_sidecar.capture.atif_import import capture_atif
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.runs.exporter import export_run
from agent_lab_sidecar.runs.importer import import_paths
from tests.support.logs import LogBuilder


def import_document(document):
    return capture_atif(json.dumps(document).encode(), "t.json", Masker()).run


def capture_complex_session():
    nested = {"parentCallId": "c", "subCallId": "c:1", "name": "bash", "arguments": {}, "isError": True}
    log = (
        LogBuilder()
        .add_call("bash", '{"broken', "x\n[exit code: 2]")
        .add_user_message("Steer.")
        .add_call("subagent", {}, child="lost")
    )
    log.add_call("subagent", {}, child="k").start_calls(("c", "run_code", {})).add_event(
        "tool/ptc-dispatch", **nested
    ).add_result("c", "")
    log.add_final_reply(usage={"inputTokens": 1, "cacheReadTokens": 2, "cacheWriteTokens": 3}).add_prompt(
        "More."
    ).start_calls(("p", "read", {}))
    child = log.create_child("k").add_call("subagent", {}, child="g").add_final_reply("Child.")
    return log.build_captured_run(
        child, child.create_child("g").add_call("read", {}, "r", error_code="FS_NOT_FOUND").end_turn("aborted")
    )


@pytest.mark.parametrize(
    "captured", [capture_complex_session(), LogBuilder(prompt=None).build_captured_run()], ids=["complex", "empty"]
)
def test_export_is_valid_atif_and_round_trips(captured):
    exported = encode_atif(captured.run, captured.texts.get)
    assert Trajectory.model_validate_json(exported).schema_version == "ATIF-v1.8"
    assert capture_atif(exported, "t.json", Masker()) == captured


def test_edited_export_gets_a_new_run_id():
    run, texts, _ = capture_complex_session()
    document = json.loads(encode_atif(run, texts.get))
    document["steps"][2]["tool_calls"][0]["function_name"] = "pwsh"
    edited = import_document(document)
    assert edited.id != run.id
    assert [call.name for call in edited.trace] == ["pwsh", *(call.name for call in run.trace[1:])]
    assert (edited.end_reason, edited.stats.total_tokens, edited.stats.cache_write_tokens) == (
        None,
        run.stats.total_tokens,
        3,
    )


def test_every_sample_round_trips(shared_data, store):
    runs = import_paths(store, [shared_data], Masker()).runs
    assert len(runs) > 40
    for summary in runs:
        exported = export_run(store, summary.id)
        Trajectory.model_validate_json(exported)
        assert capture_atif(exported, "t.json", Masker()).run == store.read_run(summary.id)


@pytest.mark.parametrize(
    ("pattern", "variant", "tool_names", "token_count", "reason"),
    [
        ("exmp02*", "unknown/gpt-4.1@default#calculator_agent", ["calculator__add"], 0, "completed"),
        ("openhands*", "unknown/unknown@default#openhands", ["str_replace_editor", "finish"], 300, "completed"),
        ("terminus*trajectory.json", "openai/gpt-4o@default#terminus-2", [], 2412, None),
        ("terminus*cont-1.json", "openai/gpt-4o@default#terminus-2", [], 4780, "completed"),
    ],
)
def test_trajectories_of_other_agents_are_imported(shared_data, pattern, variant, tool_names, token_count, reason):
    (path,) = (shared_data / "public-logs" / "atif").glob(pattern)
    run = import_document(json.loads(path.read_bytes()))
    assert [call.name for call in run.trace] == tool_names
    assert (run.variant, run.stats.total_tokens, run.end_reason) == (variant, token_count, reason)


def test_import_subtracts_cached_tokens_and_detects_errors():
    step = {
        "step_id": 1,
        "source": "agent",
        "message": [{"type": "text", "text": "Hi."}],
        "tool_calls": [{"tool_call_id": "c", "function_name": "sh", "arguments": {}}],
        "observation": {"results": [{"content": "no", "extra": {"is_error": True}}]},
        "metrics": {"prompt_tokens": 100, "cached_tokens": 90, "completion_tokens": 5},
    }
    document = {"schema_version": "ATIF-v1.6", "agent": {"name": "a b", "version": "1"}, "steps": [step]}
    run = import_document(document)
    assert (run.stats.input_tokens, run.stats.total_tokens, run.final_text) == (10, 105, "Hi.")
    assert (run.trace[0].outcome, run.trace[0].result) == ("error", "no")
    with pytest.raises(InvalidInputError, match="ATIF-v2"):
        import_document(document | {"schema_version": "ATIF-v2.0"})


def test_export_writes_a_file_that_import_reads(cli, tmp_path):
    (run,) = cli("import", LogBuilder().add_final_reply().write_file(tmp_path), "--json").json["runs"]
    assert cli("export", run["id"], "--output", tmp_path / "out.json").exit_code == 0
    assert cli("import", tmp_path / "out.json", "--json").json["runs"] == [run]
    assert cli("export", "run-none").exit_code == 2


def build_trajectory(*steps, **fields):
    numbered = [{"step_id": step_id, "source": "agent", "message": ""} | step for step_id, step in enumerate(steps, 1)]
    return {"schema_version": "ATIF-v1.7", "agent": {"name": "a", "version": "1"}, "steps": numbered} | fields


def build_call_step(*names, results=None):
    tool_calls = [{"tool_call_id": name, "function_name": name, "arguments": {}} for name in names]
    return {"tool_calls": tool_calls} | ({"observation": {"results": results}} if results else {})


USER_STEP = {"source": "user", "message": "Fix it."}


def test_turn_with_a_pending_call_is_not_completed():
    assert import_document(build_trajectory(USER_STEP, build_call_step("bash"))).end_reason is None
    assert import_document(build_trajectory(USER_STEP, build_call_step("finish"))).end_reason == "completed"


@pytest.mark.parametrize(
    ("texts", "results"), [(["x"], ["", "x"]), (["x", "y"], ["x", "y"]), (["x", "y", "z"], ["x", "y\nz"])]
)
def test_results_without_call_id_are_assigned_in_order(texts, results):
    run = import_document(
        build_trajectory(USER_STEP, build_call_step("a", "b", results=[{"content": text} for text in texts]))
    )
    assert [(call.outcome, call.result) for call in run.trace] == [("ok", text) for text in results]


def test_final_metrics_are_used_if_steps_have_no_token_counts():
    document = build_trajectory(USER_STEP, {"metrics": {"cost_usd": 1}}, final_metrics={"total_prompt_tokens": 50})
    assert import_document(document).stats.total_tokens == 50


@pytest.mark.parametrize("import_path", ["trial", "trial/t.json"])
def test_multi_file_trajectory_is_one_run(store, tmp_path, import_path):
    refs = [{"trajectory_path": path} for path in ("child.json", "../outside.json", "t.json")]
    ok_results = [{"content": "ok"}]
    files = {
        "t.json": build_trajectory(
            USER_STEP,
            build_call_step("delegate", results=[{"subagent_trajectory_ref": refs}]),
            continued_trajectory_ref="t.cont-1.json",
        ),
        "t.cont-1.json": build_trajectory(
            USER_STEP | {"is_copied_context": True},
            USER_STEP | {"message": "Summary."},
            build_call_step("later", results=ok_results),
        ),
        "child.json": build_trajectory(USER_STEP, build_call_step("inner", results=ok_results)),
        "../outside.json": build_trajectory(USER_STEP, build_call_step("outside")),
    }
    (tmp_path / "trial").mkdir()
    for name, document in files.items():
        (tmp_path / "trial" / name).write_text(json.dumps(document))
    (summary,) = import_paths(store, [tmp_path / import_path], Masker()).runs
    run = store.read_run(summary.id)
    assert [(call.name, call.parent) for call in run.trace] == [
        ("delegate", None),
        ("inner", "delegate"),
        ("later", None),
    ]
    assert (run.prompt, run.end_reason) == ("Fix it.", "completed")


def test_invalid_timestamp_is_rejected_with_its_value():
    with pytest.raises(InvalidInputError, match=r't\.json: .*`timestamp`, but got "yesterday"'):
        import_document(build_trajectory(USER_STEP | {"timestamp": "yesterday"}))


def test_truncation_flags_keep_their_released_keys():
    run = LogBuilder().add_call("read", "{", "text").build_run()
    run = replace(run, trace=(replace(run.trace[0], args_truncated=True, result_truncated=True),))
    document = json.loads(encode_atif(run, lambda _: None))

    metadata = document["steps"][1]["tool_calls"][0]["extra"]["agent_lab"]
    assert (metadata["args_cut"], metadata["result_cut"]) == (True, True)
    assert import_document(document).trace == run.trace
