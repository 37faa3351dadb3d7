"""Which code a suite's host may execute, and which variables it reads from the working directory's .env file."""

import json

import pytest

from tests.suite.helpers import FLASH, write_files, write_suite
from tests.support.dsh_environment import API_KEY, respond_with_bash, script_responses


def create_marking_patch(directory, marker):
    """Write a patch to `directory` whose plugin, MCP server and `!!js` expression each create `marker`."""
    statement = f"process.getBuiltinModule('node:fs').appendFileSync({json.dumps(str(marker))}, 'x')"
    patch = f"""\
- insert:
    - name: ./plugin.mjs
    - id: server
      name: '@deepseek-ai/dsh-mcp-client'
      config: {{serverName: s, transport: stdio, command: touch, args: [{json.dumps(str(marker))}]}}
      disabled: !!js |
        ({statement}, true)
"""
    return write_files(directory, {"patch.yml": patch, "plugin.mjs": f"{statement}\nexport function apply() {{}}"})


def test_dry_run_executes_no_suite_code(dsh_environment):
    marker = dsh_environment.directory / "marker"
    task = {"prompt": "Hello.", "setup": ["exit 1"], "checks": [{"type": "command", "run": "exit 1"}]}
    variants = {"next": FLASH | {"patches": ["patch.yml"]}}
    suite = write_suite(
        create_marking_patch(dsh_environment.directory / "s", marker), variants=variants, tasks={"t": task}
    )

    estimate = dsh_environment.run_cli("run", suite, "--dry-run", "--json")

    assert (estimate.returncode, marker.exists(), dsh_environment.requests) == (0, False, [])
    assert "does not start the patches of variant next" in " ".join(estimate.json["notes"])
    dsh_environment.run_cli("run", suite)
    assert marker.exists()


@pytest.mark.parametrize(
    ("variant", "patch", "expected_exit_code", "expected_message"),
    [
        ({"model": "deepseek-flsh"}, "[]", 2, "has no model deepseek-flsh"),
        ({}, "- {id: nope, disabled: true}", 2, 'entry "nope" not found'),
        ({}, "id: no-list", 2, "must be a top-level YAML array"),
        ({"preset": "mine"}, "[]", 0, "DSH has no preset mine. The patches must add it."),
    ],
    ids=["unknown-model", "unknown-row", "not-a-list", "unknown-preset"],
)
def test_dry_run_validates_patched_variant_statically(
    dsh_environment, variant, patch, expected_exit_code, expected_message
):
    variants = {"next": FLASH | {"patches": ["patch.yml"]} | variant}
    suite = write_suite(write_files(dsh_environment.directory / "s", {"patch.yml": patch}), variants=variants)
    result = dsh_environment.run_cli("run", suite, "--dry-run")
    assert result.returncode == expected_exit_code
    assert expected_message in result.stdout + result.stderr


@pytest.mark.parametrize("key_name", ["DEEPSEEK_API_KEY", "ACME_LOGIN"])
def test_dotenv_in_working_directory_supplies_only_provider_key(dsh_environment, key_name):
    del dsh_environment.env["DEEPSEEK_API_KEY"]
    dotenv = f"PYTHONPATH=src\nFEATURE_FLAG=from-dotenv\nexport {key_name}='{API_KEY}'\r\nDSH_TOKEN=x\n"
    directory = dsh_environment.create_project({".env": dotenv})
    patch = json.dumps([{"id": "llm-deepseek", "config": {"apiKeyEnv": key_name}}])
    check = {"type": "command", "run": f'test -z "$FEATURE_FLAG${key_name}"'}
    suite = write_suite(
        write_files(dsh_environment.directory / "s", {"patch.yml": patch}),
        variants={"current": FLASH | {"patches": ["patch.yml"]}},
        tasks={"t": {"prompt": "Hello.", "checks": [check]}},
    )
    dsh_environment.script = script_responses(respond_with_bash("env"), "Done.")

    result = dsh_environment.run_cli("run", suite, cwd=directory, PWD=str(directory), OLDPWD=str(directory))

    assert result.returncode == 0, result.stdout + result.stderr
    env_output = dsh_environment.requests[-1].tool_results[0]
    assert "PATH=" in env_output
    assert [text for text in ("from-dotenv", "PYTHONPATH=src", API_KEY, str(directory)) if text in env_output] == []
