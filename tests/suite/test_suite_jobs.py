"""`agent-lab run` on the real DSH: verdicts, reports, baselines, budgets and cancellation."""

import io
import json
import re
import signal
import threading
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agent_lab_sidecar.dsh.patches import read_patches
from agent_lab_sidecar.testing.scripted_model import ModelResponse
from tests.suite.helpers import (
    FIXED_CHECK,
    FLASH,
    PRO,
    TASK,
    commit_all,
    list_outcomes,
    list_processes,
    read_tree,
    run_git,
    script_example_agent,
    start_suite_process,
    write_files,
    write_suite,
)
from tests.support import dsh_environment as environments
from tests.support.dsh_environment import (
    API_KEY,
    BROKEN_PROJECT,
    fixing_script,
    idle_script,
    respond_with_bash,
    script_responses,
    wait_until,
)

EXAMPLE_SUITE = Path(__file__).parents[2] / "examples" / "suite.yml"
PLUGIN_FILES = {
    "patch/advice.yml": "- insert:\n    - {id: advice, name: ./plugin/index.mjs}\n",
    "patch/plugin/index.mjs": """import { text } from './text.mjs'
export const inject = ['systemPrompt']
export const apply = (ctx) => { ctx.systemPrompt.section({ name: 'advice', order: 9000, text }) }
""",
    "patch/plugin/text.mjs": "export const text = 'Leave the code alone.'\n",
}
PRESET_PATCH = """
- id: preset-minimal
  config:
    id: minimal
    plugins:
      - {id: persona, name: '@deepseek-ai/dsh-persona', config: {prefix: You are a patched persona.}}
      - {id: tool-fs, name: '@deepseek-ai/dsh-tool-fs'}
"""


def get_session_ids(dsh_environment):
    return {request.session_id for request in dsh_environment.requests}


def list_files_containing(directory, text):
    entries = read_tree(directory).items()
    return [name for name, entry in entries if isinstance(entry, tuple) and text.encode() in entry[0]]


def read_profile(dsh_environment):
    return read_tree(dsh_environment.home / "profiles"), (dsh_environment.home / ".credentials.yaml").read_bytes()


def test_example_suite_passes_recorded_without_api_key_and_live(dsh_environment):
    recorded = dsh_environment.run_cli("run", EXAMPLE_SUITE, "--recorded-model", "--json", DEEPSEEK_API_KEY="")
    assert (recorded.returncode, recorded.json["verdict"], len(recorded.json["trials"])) == (0, "passed", 4)
    assert (recorded.json["baseline"], dsh_environment.requests) == (None, [])
    assert "does not test the model, effort or preset of: next." in recorded.json["notes"][0]

    original_profile = read_profile(dsh_environment)
    dsh_environment.script = script_example_agent
    live = dsh_environment.run_cli("run", EXAMPLE_SUITE, "--repeats", 1, "--json")
    assert (live.returncode, live.json["verdict"], live.json["spentTokens"]) == (0, "passed", 4 * 440)
    assert live.json["variantKeys"]["next"] == "deepseek-official/deepseek-v4-pro@off"
    assert read_profile(dsh_environment) == original_profile
    assert (list_processes(dsh_environment), list(dsh_environment.store.glob("replays/suite-*"))) == ([], [])
    matrix = dsh_environment.run_cli("matrix", "--json").json
    assert {row["name"]: [cell["passed"] for cell in row["cells"].values()] for row in matrix["tasks"]} == {
        "fix-add": [1] * 4,
        "count-lines": [1] * 4,
    }


def test_promoted_session_runs_from_clone_in_another_dsh_home(dsh_environment):
    project = dsh_environment.create_project({"check.sh": BROKEN_PROJECT["check.sh"]})
    commit_all(project)
    write_files(project, BROKEN_PROJECT)
    edit = {"file_path": f"{project}/calc.py", "old_string": "a - b", "new_string": "a + b"}
    dsh_environment.script = script_responses(
        ("read", {"file_path": f"{project}/calc.py"}), ("edit", edit), respond_with_bash("sh check.sh"), "Fixed."
    )
    dsh_environment.start().wait_for_sidecar()
    run = dsh_environment.record_baseline(f"Fix {project}/calc.py.", project=project)
    with dsh_environment.browser.open(
        f"{dsh_environment.origin}/agent-lab/api/tasks/{run['taskKey']}/suite"
    ) as download:
        assert "suite.yml" in zipfile.ZipFile(io.BytesIO(download.read())).namelist()
    dsh_environment.stop()
    assert dsh_environment.run_cli("promote", run["id"], "--suite", project / "evals/suite.yml").returncode == 0
    commit_all(project)
    run_git(dsh_environment.directory, "clone", "-q", project, "clone")
    project.rename(dsh_environment.directory / "moved")
    dsh_environment.requests.clear()

    other_env = {"DSH_HOME": str(dsh_environment.directory / "other"), "DEEPSEEK_API_KEY": ""}
    recorded = dsh_environment.run_cli("run", "clone/evals/suite.yml", "--recorded-model", "--json", **other_env)
    assert (recorded.returncode, dsh_environment.requests) == (0, [])
    dsh_environment.script = idle_script
    failed = dsh_environment.run_cli("run", "clone/evals/suite.yml", "--repeats", 1, "--json")
    assert (failed.returncode, failed.json["verdict"]) == (1, "failed")
    assert any(
        text.startswith(f"Fix {dsh_environment.store}/replays/") for text in dsh_environment.requests[0].user_texts
    )


def test_patched_variant_regresses_and_identical_variant_does_not(dsh_environment):
    markup_text = "<img src=x> ]]> \x1b[31m @everyone"
    variants = {"current": FLASH, "same": FLASH, "a|*b*": FLASH | {"patches": ["patch/advice.yml"]}}
    task = TASK | {"checks": [{"type": "final-contains", "text": "Fixed"}]}
    suite = write_suite(
        write_files(dsh_environment.directory / "s", PLUGIN_FILES),
        baseline="current",
        variants=variants,
        tasks={"t": task},
    )
    dsh_environment.script = lambda request: ModelResponse(
        markup_text if "Leave the code" in json.dumps(request.body) else "Fixed."
    )

    output_options = ["--out", "out", "--junit", "r.xml", "--markdown", "r.md", "--html", "r.html"]
    result = dsh_environment.run_cli("run", suite, "--repeats", 3, *output_options, "--json")

    report = result.json
    assert (result.returncode, report["verdict"]) == (1, "regressed")
    assert [(task["variant"], task["finding"]) for task in report["tasks"]] == [
        ("same", "passing"),
        ("a|*b*", "regressed"),
    ]
    assert len(get_session_ids(dsh_environment)) == len(set(list_outcomes(report))) == len(report["trials"]) > 9
    assert set(re.findall(r"\] passed: (\S+)  t", result.stderr)) == {"current", "same"}
    assert report["variantKeys"]["a|*b*"].startswith(f"{environments.FLASH}+patch-")
    assert json.loads((dsh_environment.directory / "out/verdict.json").read_text()) == report
    junit = ElementTree.parse(dsh_environment.directory / "r.xml").getroot()
    assert [test_suite.get("failures") for test_suite in junit] == ["0", "2"]
    markdown = (dsh_environment.directory / "r.md").read_text()
    assert "| Task | Finding | current | a\\|\\*b\\* |" in markdown
    assert all("<img" not in unquoted_text for unquoted_text in markdown.split("`")[::2])
    html = (dsh_environment.directory / "r.html").read_text()
    assert "<img src=x>" not in html
    assert next(trial["runId"] for trial in report["trials"] if trial["outcome"] == "failed") in html
    imported = dsh_environment.run_cli("import", "out", "--json", DSH_HOME=str(dsh_environment.directory / "other"))
    assert (imported.returncode, len(imported.json["runs"])) == (0, len(report["trials"]))
    assert list_files_containing(dsh_environment.directory / "out", API_KEY) == []


def test_patch_redefines_preset_and_prompt_secret_reaches_only_model(dsh_environment):
    token = "ghp_" + "a1B2c3D4e5" * 4
    variants = {"mine": FLASH | {"preset": "minimal", "patches": ["preset.yml"], "systemPrompt": "Be brief."}}
    suite = write_suite(
        write_files(dsh_environment.directory / "s", {"preset.yml": PRESET_PATCH}),
        variants=variants,
        tasks={"t": {"prompt": token}},
    )
    dsh_environment.script = script_responses("Done.")

    result = dsh_environment.run_cli("run", suite, "--out", "out", "--json")

    assert result.returncode == 0, result.stderr
    assert "You are a patched persona." in json.dumps(dsh_environment.requests[0].body["system"])
    assert token in dsh_environment.requests[0].user_texts
    assert list_files_containing(dsh_environment.directory / "out", token) == []
    assert "no checks" in result.json["notes"][0]


def test_patch_digest_covers_imported_code_but_not_path_or_line_endings(tmp_path):
    def compute_digest(name, files):
        return read_patches([write_files(tmp_path / name, files) / "patch/advice.yml"]).digest

    crlf_files = {name: text.replace("\n", "\r\n") for name, text in PLUGIN_FILES.items()}
    assert (
        compute_digest("a", PLUGIN_FILES)
        == compute_digest("b", crlf_files)
        != compute_digest("c", PLUGIN_FILES | {"patch/plugin/text.mjs": "changed"})
    )


@pytest.mark.parametrize(
    ("variant", "files", "expected_message"),
    [
        ({"model": "deepseek-flsh"}, {}, "model: Provider deepseek-official has no model deepseek-flsh."),
        ({}, {"patch/advice.yml": "- {id: nope, disabled: true}"}, 'entry "nope" not found'),
        (
            {"preset": "minimal"},
            {"patch/advice.yml": PRESET_PATCH.replace("dsh-tool-fs", "missing")},
            "minimal is broken",
        ),
        ({}, {"patch/advice.yml": "id: no-list"}, "must be a top-level YAML array"),
        ({}, {"patch/advice.yml": "- insert: [{name: ./missing.mjs}]"}, "missing.mjs"),
        ({}, {"patch/plugin/index.mjs": "export function apply() { throw new Error('boom') }"}, "not running: boom"),
        ({}, {"patch/plugin/index.mjs": "export const inject = ['x'], apply = () => {}"}, "waits for the service x"),
    ],
    ids=["unknown-model", "unknown-row", "broken-preset", "not-a-list", "missing-plugin", "throws", "missing-service"],
)
def test_invalid_variant_is_rejected_before_any_model_call(dsh_environment, variant, files, expected_message):
    variants = {"next": FLASH | {"patches": ["patch/advice.yml"]} | variant}
    result = dsh_environment.run_cli(
        "run", write_suite(write_files(dsh_environment.directory / "s", PLUGIN_FILES | files), variants=variants)
    )
    assert (result.returncode, dsh_environment.requests, list_processes(dsh_environment)) == (2, [], [])
    line_number, key = re.search(r"suite\.yml:(\d+): variants\.next\.(\w+): ", result.stderr).groups()
    assert key == next(iter(variant), "patches")
    assert key in (dsh_environment.directory / "s/suite.yml").read_text().splitlines()[int(line_number) - 1]
    assert expected_message in result.stderr


def test_missing_api_key_allows_dry_run_but_not_live_run(dsh_environment):
    estimate = dsh_environment.run_cli(
        "run", EXAMPLE_SUITE, "--dry-run", "--task", "fix-*", "--json", DEEPSEEK_API_KEY=""
    )
    assert (estimate.returncode, estimate.json["trials"]["least"]) == (0, 6)
    assert estimate.json["tokens"] == estimate.json["trials"]["expected"] * 440
    assert "no API key" in estimate.json["notes"][0]
    result = dsh_environment.run_cli("run", EXAMPLE_SUITE, "--json", DEEPSEEK_API_KEY="")
    assert (result.returncode, result.json["verdict"], dsh_environment.requests) == (2, "could-not-run", [])
    assert "no API key" in result.json["problems"][0]


def test_output_directory_serves_as_stored_baseline(dsh_environment):
    tasks = {"fix-add": TASK, "edited": TASK}
    suite = write_suite(dsh_environment.directory / "s", tasks=tasks, maxTokenIncrease=0.5)
    assert dsh_environment.run_cli("run", suite, "--out", "base").returncode == 0
    other_env = {"DSH_HOME": str(dsh_environment.directory / "other")}
    run = dsh_environment.run_cli("import", "base", "--json", **other_env).json["runs"][0]
    assert dsh_environment.run_cli("check", "--run", run["id"], **other_env).returncode == 0
    write_suite(suite.parent, tasks=tasks | {"edited": TASK | {"prompt": "Repair it."}}, maxTokenIncrease=0.5)
    dsh_environment.script = lambda request: fixing_script(request)._replace(input_tokens=210)
    dsh_environment.requests.clear()

    result = dsh_environment.run_cli(
        "run", suite, "--baseline", "base", "--json", DSH_HOME=str(dsh_environment.directory / "ci")
    )

    (candidate,) = result.json["candidates"]
    assert (result.returncode, result.json["baseline"], len(get_session_ids(dsh_environment))) == (
        1,
        "current (stored)",
        2,
    )
    assert candidate["reasons"] == ["Tokens per trial changed by +100.0%, and the limit is +50.0%."]
    assert [bool(task["baseline"]) for task in result.json["tasks"]] == [True, False]


def test_hard_check_violation_fails_regardless_of_min_pass_rate(dsh_environment):
    task = TASK | {"checks": [FIXED_CHECK | {"hard": True}], "setup": ["touch ready"]}
    suite = write_suite(dsh_environment.directory / "s", variants={"pro": PRO}, tasks={"t": task}, minPassRate=0)
    result = dsh_environment.run_cli("run", suite)
    assert result.returncode == 1
    assert 'A hard check was violated in "t".' in result.stdout
    assert len(list(dsh_environment.store.glob("replays/job-*/workspace/ready"))) == 1


def test_out_of_budget_job_resumes_only_with_unchanged_suite(dsh_environment):
    suite = write_suite(dsh_environment.directory / "s", repeats=3, concurrency=1, budget={"tokens": 600})
    stopped = dsh_environment.run_cli("run", suite, "--json")
    assert (stopped.returncode, stopped.json["verdict"], stopped.json["state"]) == (2, "could-not-run", "out-of-budget")
    resume_arguments = ["run", suite, "--resume", stopped.json["job"], "--max-tokens", 5000, "--json"]

    write_files(suite.parent, {"project/calc.py": "a + b"})
    assert "has changed since" in dsh_environment.run_cli(*resume_arguments).json["error"]["message"]
    write_files(suite.parent / "project", BROKEN_PROJECT)
    result = dsh_environment.run_cli(*resume_arguments)
    assert (result.returncode, result.json["trials"][0]) == (0, stopped.json["trials"][0])
    assert len(get_session_ids(dsh_environment)) == 4


def test_crashed_host_is_relaunched_and_sigint_cancels_job(dsh_environment):
    release = threading.Event()
    dsh_environment.script = script_responses(lambda _: release.wait(60) and "Late.")
    process = start_suite_process(
        dsh_environment, write_suite(dsh_environment.directory / "s"), "--junit", dsh_environment.directory / "r.xml"
    )
    wait_until(lambda: dsh_environment.requests)
    for host in list_processes(dsh_environment):
        host.kill()
    wait_until(lambda: len(get_session_ids(dsh_environment)) == 2)
    process.send_signal(signal.SIGINT)
    report = json.loads(process.communicate(timeout=60)[0])
    release.set()

    assert (process.returncode, report["verdict"], report["state"]) == (2, "could-not-run", "cancelled")
    assert ElementTree.parse(dsh_environment.directory / "r.xml").getroot().get("errors") == "2"
    assert list_processes(dsh_environment) == []
