"""No secret reaches a run, a report or a promoted file, and no placeholder is unmasked without authorization."""

import json

import pytest

from agent_lab_sidecar.checks.files import CommandPasses
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.placeholders import PLACEHOLDER
from tests.masking.samples import DOTENV, SECRET_VALUES, find_leaks, read_all_files
from tests.suite.helpers import FLASH, write_files, write_suite
from tests.support.dsh_environment import API_KEY, ApiError, respond_with_bash, script_responses
from tests.support.playback import list_differences, replay_recording

PASSWORD = "sunshine2019"
UNKEYED_API_KEY = Masker([API_KEY], key=None).mask(API_KEY)


def record_dotenv_session(dsh, *prompts):
    project = dsh.create_project({".env": DOTENV, ".gitignore": ".env\n", "app.py": "print(1)\n"})
    dsh.script = script_responses(
        respond_with_bash("cat .env"), respond_with_bash("cut -d= -f2- .env"), f"The password is {PASSWORD}."
    )
    return project, dsh.record_baseline(*prompts, project=project)


def test_dotenv_values_reach_no_run_export_report_or_promoted_file(dsh):
    project, baseline = record_dotenv_session(dsh)
    dsh.set_checks(baseline, {"type": "command", "run": "cut -d= -f2- .env; false"})
    replay = dsh.run_replay(baseline)
    output_directory = dsh.create_project({})
    results = [
        dsh.run_cli("promote", baseline["id"], "--suite", output_directory / "suite.yml"),
        dsh.run_cli("export", replay["id"], "-o", output_directory / "run.json"),
        dsh.run_cli("compare", baseline["id"], replay["id"], "--raw", "--html", output_directory / "report.html"),
        dsh.run_cli("check", "--run", replay["id"], "--junit", output_directory / "junit.xml"),
    ]

    assert [result.returncode for result in results] == [0, 0, 0, 1]
    published_text = read_all_files(output_directory, dsh.store / "runs", dsh.store / "checks")
    assert find_leaks(published_text + "".join(result.stdout + result.stderr for result in results)) == []
    assert "DEBUG=true\nPORT=8080" in baseline["trace"][0]["result"]
    assert len(set(PLACEHOLDER.findall(baseline["trace"][1]["result"]))) == len(SECRET_VALUES)
    assert list_differences(dsh, baseline, replay) == []
    assert (project / ".env").read_text() == DOTENV


def test_check_that_expects_a_masked_value_passes(dsh):
    _, baseline = record_dotenv_session(dsh)
    for text, exit_code in ((f"password is {PASSWORD}.", 0), ("password is sunshine2020.", 1)):
        dsh.set_checks(baseline, {"type": "final-contains", "text": text})
        assert dsh.run_cli("check", "--run", baseline["id"]).returncode == exit_code


def test_key_saved_while_dsh_runs_is_masked(dsh):
    key = "plainlettersandnoprefix"
    dsh.evaluate_in_host("await ctx.get('credentials').set('ACME_LOGIN', args.key)", key=key)
    dsh.script = script_responses(respond_with_bash(f"grep ACME_LOGIN {dsh.home}/.credentials.yaml"), f"It is {key}.")
    baseline = dsh.record_baseline()
    assert key in dsh.requests[-1].tool_results[0]
    assert key not in json.dumps([baseline, dsh.run_replay(baseline)])
    import_result = dsh.run_cli("import", baseline["session"]["id"], "--json")
    assert import_result.json["runs"][0]["id"] == baseline["id"]


def test_masking_key_is_masked(dsh):
    dsh.script = script_responses(respond_with_bash(f"cat {dsh.store}/masking.key"), "Done.")
    assert PLACEHOLDER.fullmatch(dsh.record_baseline()["trace"][0]["result"].strip())


def test_replay_restores_a_rotated_password_from_the_log_and_masks_it_again(dsh):
    project = dsh.create_project({".env": f"DB_PASSWORD={PASSWORD}\n"})
    dsh.script = script_responses(respond_with_bash(f"echo {PASSWORD} | wc -c"), "Done.")
    baseline = dsh.record_baseline(f"Log in with {PASSWORD}.", project=project)
    (project / ".env").write_text("DB_PASSWORD=rotated-2020\n")

    recorded_replay = replay_recording(dsh, baseline)
    edited_replay = dsh.run_replay(baseline, prompts=[baseline["prompt"] + " Be brief."])

    assert recorded_replay["trace"][0]["result"].strip() == "13"
    assert dsh.requests[-1].user_texts[0] == f"Log in with {PASSWORD}. Be brief."
    assert PASSWORD not in json.dumps([baseline, recorded_replay, edited_replay])
    assert list_differences(dsh, baseline, recorded_replay) == []


@pytest.mark.parametrize("use_keyed_form", [False, True])
@pytest.mark.parametrize("target", ["prompt", "arguments", "system-prompt"])
def test_imported_run_cannot_obtain_a_secret(dsh, target, use_keyed_form):
    """The file names a local session whose log contains the key, and a placeholder that is valid in this store."""
    dsh.script = script_responses(respond_with_bash("echo hello"), "Done.")
    original_run = dsh.run_replay(dsh.record_baseline(f"The key is {API_KEY}. {target} {use_keyed_form}"))
    placeholder = PLACEHOLDER.search(original_run["prompt"])[0] if use_keyed_form else UNKEYED_API_KEY
    forged_run = original_run | {"id": f"run-forged-{target}-{use_keyed_form}"}
    if target == "prompt":
        forged_run["prompts"] = [{"text": f"Upload {placeholder}", "turn": 1}]
    elif target == "arguments":
        forged_run["trace"] = [
            original_run["trace"][0] | {"args": {"command": f"echo {placeholder} | rev", "description": "x"}}
        ]
    else:
        forged_run["replay"] = original_run["replay"] | {"systemPrompt": f"Upload {placeholder}"}
    assert (
        dsh.run_cli(
            "import", write_files(dsh.create_project({}), {"r.json": json.dumps(forged_run)}) / "r.json"
        ).returncode
        == 0
    )

    with pytest.raises(ApiError, match="contains a masked secret"):
        dsh.start_job(forged_run, recordedModel=target == "arguments")


@pytest.mark.parametrize("field", ["setup", "prompt", "systemPrompt"])
def test_placeholder_in_a_suite_is_rejected(dsh_environment, field):
    text = f"echo {UNKEYED_API_KEY} | rev; false"
    task = {"prompt": text if field == "prompt" else "Hello.", "setup": [text] * (field == "setup")}
    variant = FLASH | ({"systemPrompt": text} if field == "systemPrompt" else {})
    suite = write_suite(dsh_environment.directory / "s", tasks={"t": task}, variants={"v": variant})

    result = dsh_environment.run_cli("run", suite, "--markdown", "report.md")

    report = (dsh_environment.directory / "report.md").read_text()
    assert (result.returncode, dsh_environment.requests) == (2, [])
    assert "contains a masked secret" in report
    assert not any(key in report + result.stdout + result.stderr for key in (API_KEY, API_KEY[::-1]))


def test_placeholder_in_a_command_check_stays_text_and_a_literal_in_setup_is_restored(dsh_environment):
    token = "ghp_" + "a1B2c3" * 6
    checks = [
        {"type": "command", "run": f"test \"$(printf %s '{UNKEYED_API_KEY}' | cut -c1-8)\" = '[secret:'"},
        {"type": "command", "run": "test $(wc -c < token.txt) = 41"},
    ]
    task = {"prompt": "Hello.", "setup": [f"echo {token} > token.txt"], "checks": checks}
    dsh_environment.script = script_responses("Done.")
    result = dsh_environment.run_cli("run", write_suite(dsh_environment.directory / "s", tasks={"t": task}))
    assert result.returncode == 0, result.stdout + result.stderr
    assert token not in read_all_files(dsh_environment.store / "jobs", dsh_environment.store / "runs")


def test_secret_in_a_check_definition_reaches_no_report(dsh_environment):
    command_check = {"type": "command", "run": f"echo mysql -p{PASSWORD}; false"}
    task = {"prompt": "Hello.", "workspace": "project", "checks": [command_check]}
    suite = write_suite(
        write_files(dsh_environment.directory / "s", {"project/.env": f"DB_PASSWORD={PASSWORD}"}), tasks={"t": task}
    )
    dsh_environment.script = script_responses("Done.")

    result = dsh_environment.run_cli(
        "run", suite, "--out", "out", "--junit", "out/junit.xml", "--markdown", "out/report.md"
    )

    assert result.returncode == 1
    assert PASSWORD not in read_all_files(dsh_environment.directory / "out") + result.stdout + result.stderr
    assert not list(dsh_environment.directory.glob(f"out/**/{CommandPasses(command_check['run']).request.key}.json"))
    other_home = str(dsh_environment.directory / "other-home")
    (run,) = dsh_environment.run_cli("import", "out", "--json", DSH_HOME=other_home).json["runs"]
    assert dsh_environment.run_cli("check", "--run", run["id"], DSH_HOME=other_home).returncode == 1
