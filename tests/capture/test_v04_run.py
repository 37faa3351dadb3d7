import json
import shutil

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.records.continuation import is_continuation
from agent_lab_sidecar.records.truncation import is_truncated
from agent_lab_sidecar.store.run_format import decode_run

LONG_TEXT = "line of text\n" * 500


def build_v04_document(call=None, **fields):
    default_call = {"callId": "c", "name": "bash", "turn": 1, "step": 1, "args": {}, "argsRaw": "{}", "resultText": ""}
    return {
        "schemaVersion": 2,
        "id": "run-old",
        "prompt": "Fix add().",
        "finalText": "Done.",
        "session": {"sessionId": "s", "createdAt": 1},
        "config": {"provider": "acme", "model": "small"},
        "stats": {"toolCalls": 1, "inputTokens": 1, "outputTokens": 2, "cacheReadTokens": 4},
        "trace": [default_call | (call or {})],
        "turns": [{"turn": 1, "reason": "completed", "endedAt": 5}],
    } | fields


def decode_v04_run(call=None, **fields):
    return decode_run(json.dumps(build_v04_document(call, **fields)).encode(), "old.json")


@pytest.mark.parametrize("marker", ["", "…", "\n…[+4500 chars]", "... (truncated)"])
def test_truncated_text_is_a_prefix_of_the_original(marker):
    raw_args = json.dumps({"command": LONG_TEXT})
    truncated_call = {
        "resultText": LONG_TEXT[:2000] + marker,
        "resultChars": len(LONG_TEXT),
        "args": None,
        "argsRaw": raw_args[:2000] + marker,
    }
    run = decode_v04_run(truncated_call, finalText=LONG_TEXT[:4000] + marker, prompt=LONG_TEXT[:4000] + marker)
    (call,) = run.trace
    assert (
        is_truncated(call, "result"),
        is_truncated(call, "args"),
        is_truncated(run, "final_text"),
        is_truncated(run, "prompt"),
    ) == (True,) * 4
    for prefix, original in [
        (call.result, LONG_TEXT),
        (call.args, raw_args),
        (run.final_text, LONG_TEXT),
        (run.prompt, LONG_TEXT),
    ]:
        assert original.startswith(prefix)
        assert len(prefix) > 1990


def test_complete_texts_are_not_marked_as_truncated():
    run = decode_v04_run(
        {"resultText": "😀…", "resultChars": 3, "argsRaw": '{"a'}, finalText="word " * 77 + "and so on..."
    )
    assert (is_truncated(run.trace[0], "result"), is_truncated(run, "final_text"), run.notes) == (False, False, ())


def test_missing_nested_calls_and_results_are_flagged():
    assert decode_v04_run({"name": "run_code"}).nested_unknown
    unfinished = decode_v04_run({"turn": 2, "resultText": None})
    assert (unfinished.trace[0].outcome, unfinished.end_reason) == ("pending", None)


def test_moved_run_retains_its_task_key_and_is_masked():
    run = decode_v04_run({"resultText": "sk-" + "a1" * 16}, taskKey="task-moved")
    assert (run.task_key, run.trace[0].result[:8], run.stats.total_tokens) == ("task-moved", "[secret:", 7)


def test_check_grades_sample_runs_without_modifying_them(cli, shared_data, store):
    shutil.copytree(shared_data / "js-plugin-store", store.root)
    before = {path: path.read_bytes() for path in store.runs_directory.iterdir()}
    assert [cli("check", "--run", path.stem).exit_code for path in sorted(before)] == [0, 1, 1]
    assert {path: path.read_bytes() for path in before} == before


def test_sample_runs_match_their_session_logs(cli, shared_data, store):
    imported = cli("import", shared_data / "js-plugin-store", shared_data / "host-sessions", "--json").json
    runs = [store.read_run(summary["id"]) for summary in imported["runs"]]
    log_runs = {run.session.id: run for run in runs if run.session.source == "dsh"}
    v04_runs = [run for run in runs if run.session.source == "dsh-agent-lab"]
    assert (len(v04_runs), imported["checks"]) == (3, ["task-f73b7003bf5f"])
    for v04_run in v04_runs:
        log_run = log_runs[v04_run.session.id]
        assert (v04_run.task_key, v04_run.fingerprint, v04_run.stats) == (
            log_run.task_key,
            replace(log_run.fingerprint, instructions=None),  # That plugin did not record them.
            log_run.stats,
        )
        assert is_continuation(log_run, v04_run)
