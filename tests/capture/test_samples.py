"""Every sample log parses to the values in its `expected.json`."""

import json

from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.runs.importer import import_paths

COMPACTION_TOKENS = {"v0-compaction.jsonl": (20, 4), "v4-compaction-migrated.jsonl": (20, 4)}


def test_public_logs_match_expected_values(shared_data, store):
    directory = shared_data / "public-logs"
    samples = json.loads((directory / "expected.json").read_text("utf-8"))
    assert len(samples) == 31
    for name, expected in samples.items():
        imported = import_paths(store, [directory / name], Masker())
        if "prerelease" in name:
            assert "pre-release" in imported.problems[0].cause
            continue
        run = store.read_run(imported.runs[0].id)
        top_level_calls = [call for call in run.trace if not call.parent]
        compaction_input, compaction_output = COMPACTION_TOKENS.get(name, (0, 0))
        assert {
            "format_version": expected["format_version"],
            "first_human_prompt": run.prompts[0].text,
            "human_messages": len(run.prompts),
            "tool_calls": [call.name for call in top_level_calls],
            "error_results": sum(call.outcome != "ok" and not call.exit_code for call in top_level_calls),
            "input_tokens": run.stats.input_tokens - compaction_input,
            "output_tokens": run.stats.output_tokens - compaction_output,
            "cache_read_tokens": run.stats.cache_read_tokens,
            "last_turn_end_reason": run.end_reason,
            "last_turn_open": run.end_reason is None,
            "tool_results": sum(call.outcome != "pending" for call in top_level_calls),
            "nonzero_exit_results": sum(bool(call.exit_code) for call in top_level_calls),
            "nested_calls": len(run.trace) - len(top_level_calls),
            "is_fork": run.session.fork,
        } == expected, name


def test_v0_subagent_is_found_by_the_parent_id_in_its_header(shared_data, store):
    files = [shared_data / "public-logs" / f"v0-fork-{role}.jsonl" for role in ("child", "parent")]
    (summary,) = import_paths(store, files, Masker()).runs
    run = store.read_run(summary.id)
    assert [(child.parent_call, child.final_text) for child in run.subagents] == [(run.trace[0].call_id, "MARMALADE")]
    assert (run.stats.input_tokens, run.notes) == (3108 + 97, ())


def get_expected_outcome(call):
    if call.get("sandboxDenied") or call.get("approval") == "rejected":
        return "denied"
    return (
        "aborted" if call.get("cancelled") else "error" if call["isError"] else "exit" if call.get("exitCode") else "ok"
    )


def test_host_sessions_match_expected_values(shared_data, store):
    directory = shared_data / "host-sessions"
    samples = json.loads((directory / "expected.json").read_text("utf-8"))
    assert len(import_paths(store, [directory], Masker()).runs) == len(samples) - 1 == 11
    for name, expected in samples.items():
        run = store.read_run(import_paths(store, [directory / expected["file"]], Masker()).runs[0].id)
        turns, fingerprint = expected["turns"], run.fingerprint
        calls = [call for turn in turns for call in turn["toolCalls"]]
        assert [
            (call.step, call.name, call.args, call.outcome, call.exit_code) for call in run.trace if not call.parent
        ] == [
            (call["step"], call["name"], call["arguments"], get_expected_outcome(call), call.get("exitCode"))
            for call in calls
        ], name
        assert [(call.name, call.outcome == "error") for call in run.trace if call.parent and not call.agent] == [
            (nested["name"], nested["isError"]) for call in calls for nested in call.get("nested", ())
        ]
        assert [turn.reason for turn in run.turns] == [turn["endReason"] for turn in turns]
        assert [prompt.text for prompt in run.prompts] == [turn["prompt"] for turn in turns if turn["prompt"]]
        assert run.final_text == (turns[-1]["lastAssistantText"] or "")
        assert run.stats.steps == sum(turn["steps"] for turn in turns)
        assert [fingerprint.provider, fingerprint.model, fingerprint.effort, fingerprint.preset, run.session.cwd] == [
            expected[key] for key in ("provider", "model", "reasoningEffort", "preset", "cwd")
        ]
        billed_turns = turns + (samples["subagent-child"]["turns"] if name == "subagent" else [])
        compaction = sum(expected.get("compactionUsage", {}).values())
        assert run.stats.total_tokens == sum(turn["usage"]["totalTokens"] for turn in billed_turns) + compaction
