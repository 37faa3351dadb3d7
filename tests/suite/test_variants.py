"""A variant reaches the model and the tools of the real DSH, or it is rejected."""

import json

import pytest

from tests.host.test_external_tools import create_server_row
from tests.suite.helpers import FLASH, write_files, write_suite
from tests.suite.test_suite_jobs import EXAMPLE_SUITE, PLUGIN_FILES
from tests.support.dsh_environment import PRO, ApiError, script_responses

TASKS = {"t": {"prompt": "Hello."}}
MISSING_SERVER = {
    "name": "@deepseek-ai/dsh-mcp-client",
    "config": {"serverName": "files", "transport": "stdio", "command": "no-such-mcp-server"},
}
PRESET_ROWS_PATCH = """
- id: tool-web
  config:
    fetch: !!js 1 > 2
- {id: tool-todo, disabled: true}
- {id: persona, config: {prefix: 'You are patched: yes.'}}
- {id: agent-instructions, disabled: false}
- id: delegation
  insert: [{name: ./plugin/index.mjs}]
"""
REPLACE_MODEL = """
state.dispose = ctx.on('agent/request', async (_, next) => ({ ...(await next()), model: 'deepseek-flash' }))"""


def write_patched_suite(dsh_environment, patch, **variant):
    files = PLUGIN_FILES | {"patch/advice.yml": patch if isinstance(patch, str) else json.dumps(patch)}
    variants = {"next": FLASH | {"patches": ["patch/advice.yml"]} | variant}
    return write_suite(write_files(dsh_environment.directory / "s", files), variants=variants, tasks=TASKS)


def create_preset_row(*plugins):
    return {"name": "@deepseek-ai/dsh-agent-preset", "config": {"id": "mine", "plugins": plugins}}


def test_patch_applies_to_the_rows_of_the_preset(dsh_environment):
    dsh_environment.script = script_responses("Done.")
    server_patch = f"- insert: [{json.dumps(create_server_row('files', dsh_environment.directory))}]"
    suite = write_patched_suite(dsh_environment, PRESET_ROWS_PATCH + server_patch)
    write_files(dsh_environment.home, {"AGENTS.md": "Answer in haiku."})

    result = dsh_environment.run_cli("run", suite)

    assert result.returncode == 0, result.stdout + result.stderr
    (request,) = dsh_environment.requests
    tool_names = {tool["name"] for tool in request.body["tools"]}
    assert tool_names & {"web_search", "web_fetch", "todo_write", "mcp__files__read_file"} == {
        "web_search",
        "mcp__files__read_file",
    }
    system_prompt = json.dumps(request.body["system"])
    assert "You are patched: yes." in system_prompt
    assert "Leave the code alone." in system_prompt
    assert "".join(request.user_texts).count("Answer in haiku.") == 1


@pytest.mark.parametrize(
    ("patch", "preset", "expected_message"),
    [
        ([{"insert": [MISSING_SERVER]}], "standard", "MCP server files is not connected (Error: spawn no-such-mcp"),
        ([{"insert": [create_preset_row(MISSING_SERVER)]}], "mine", "MCP server files is not connected (Error: spawn"),
        ([{"id": "tool-web", "config": {"fetc": False}}], "standard", "not a setting of the plugin tool-web. Did you"),
        (PLUGIN_FILES["patch/advice.yml"], "minimal", "the persona of the preset minimal is the complete prompt"),
    ],
    ids=["mcp-server", "mcp-server-in-preset", "misspelled-setting", "dropped-section"],
)
def test_patch_without_effect_in_the_host_is_rejected(dsh_environment, patch, preset, expected_message):
    result = dsh_environment.run_cli("run", write_patched_suite(dsh_environment, patch, preset=preset))
    assert (result.returncode, dsh_environment.requests) == (2, [])
    assert "variants.next.patches: " in result.stderr
    assert expected_message in result.stderr


def test_dry_run_rejects_a_row_that_the_preset_does_not_use(dsh_environment):
    suite = write_patched_suite(dsh_environment, [{"id": "tool-web", "config": {"fetch": False}}], preset="minimal")
    result = dsh_environment.run_cli("run", suite, "--dry-run")
    assert result.returncode == 2
    assert "changes tool-web, which the preset minimal does not use" in result.stderr
    assert "(standard, ptc, cordis)" in result.stderr


@pytest.mark.parametrize(
    ("variant", "prompt", "expected_message"),
    [
        ({}, "Delete calc.py.", "tasks.t.prompt: Prompt 1 differs from that of the recording"),
        ({"systemPrompt": "Be brief."}, None, "variants.next.systemPrompt: --recorded-model calls no model"),
    ],
    ids=["prompt", "system-prompt"],
)
def test_recorded_suite_rejects_an_edited_input(cli, tmp_path, variant, prompt, expected_message):
    recording = EXAMPLE_SUITE.parent / "recordings" / "fix-add.json"
    task = {"prompt": prompt or json.loads(recording.read_text())["prompt"], "recording": str(recording)}
    suite = write_suite(tmp_path / "s", variants={"next": FLASH | variant}, tasks={"t": task})
    for options in ((), ("--dry-run",)):
        result = cli("run", suite, "--recorded-model", *options)
        assert result.exit_code == 2
        assert expected_message in result.stderr


def test_system_prompt_is_appended_to_a_complete_persona(dsh):
    dsh.script = script_responses("Done.")
    baseline = dsh.record_baseline(preset="minimal")
    replay = dsh.run_replay(baseline, systemPrompt="Say {{nothing}}.")
    baseline_prompt, replay_prompt = (request.body["system"] for request in dsh.requests)
    assert replay_prompt == f"{baseline_prompt}\n\nSay {{{{nothing}}}}."
    assert not replay["replay"]["problem"]


def test_replay_rejects_a_change_that_only_the_recording_would_answer(dsh):
    baseline = dsh.record_baseline()
    for request, expected_code in (
        ({"recordedModel": True, "prompts": ["Do nothing."]}, "variants.prompt-with-recorded-model"),
        ({"recordedModel": True, "systemPrompt": "Be brief."}, "variants.system-prompt-with-recorded-model"),
        ({"recordedModel": True, "variants": [PRO]}, "variants.model-with-recorded-model"),
        ({"fromStep": 1, "prompts": ["Do nothing."]}, "variants.prompt-in-played-steps"),
    ):
        with pytest.raises(ApiError) as exception_info:
            dsh.start_job(baseline, **request)
        assert exception_info.value.message_code == expected_code


def test_trial_whose_model_a_plugin_replaces_could_not_run(dsh):
    dsh.script = script_responses("Done.")
    baseline = dsh.record_baseline()
    dsh.evaluate_in_host(REPLACE_MODEL)
    try:
        (trial,) = dsh.wait_for_job(dsh.start_job(baseline, variants=[PRO]))["trials"]
    finally:
        dsh.evaluate_in_host("state.dispose()")
    assert (trial["state"], dsh.requests[-1].model) == ("could-not-run", "deepseek-flash")
    assert f"deepseek-flash@high instead of {PRO}" in trial["result"]["fault"]["cause"]
