import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from agent_lab_sidecar.checks.reply import FinalContains
from agent_lab_sidecar.cli.suite import run_command
from agent_lab_sidecar.common.errors import LabError
from agent_lab_sidecar.suite.format import SuiteTask, build_suite_schema, load_suite, parse_suite
from agent_lab_sidecar.suite.yaml_editor import insert_entry
from tests.suite.helpers import commit_all, run_git, write_files

ROOT = Path(__file__).parents[2]
PATH = Path("suite.yml")
SUITE = """\
repeats: 2
variants:
  current: {provider: acme, model: small, effort: off}
tasks:
  fix:
    prompt: Fix it.
    workspace: project
    checks:
      - {type: final-contains, text: done}
"""


def parse_content(text):
    return parse_suite(PATH, text).content


def test_published_schema_is_up_to_date_and_validates_the_example():
    schema = json.loads((ROOT / "schema" / "suite.schema.json").read_text("utf-8"))
    example = YAML(typ="safe").load(ROOT / "examples" / "suite.yml")

    assert schema == json.loads(json.dumps(build_suite_schema())), "run scripts/suite_schema.py"
    jsonschema.validate(example, schema)
    example["tasks"]["fix-add"]["checks"][0]["protct"] = []
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(example, schema)


@pytest.mark.parametrize("scalar", ["123", "off", "yes", "true", "1.10", "0x1F", "007", "1e3", "2024-01-02", "12:30"])
def test_scalar_decodes_as_string_when_the_field_is_a_string(scalar):
    content = parse_content(SUITE.replace("Fix it.", scalar).replace("done", scalar).replace("fix:", f"{scalar}:"))
    assert content.tasks == {scalar: SuiteTask(scalar, "project", checks=(FinalContains(scalar),))}
    assert content.variants["current"].effort == "off"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SUITE,
        SUITE.replace("\n", "\r\n"),
        f"%YAML 1.1\n---\n{SUITE}...\n",
        SUITE.replace("repeats: 2", 'repeats: "2"\nbaseline:'),
        SUITE.replace("prompt: Fix it.", "<<: {prompt: Fix it., workspace: other}"),
        json.dumps(YAML(typ="safe").load(SUITE), indent="\t"),
    ],
)
def test_equivalent_yaml_decodes_to_the_same_suite(text):
    assert parse_content(text) == parse_content(SUITE)


INVALID_EDITS = [
    ("repeats: 2", "repeat: 2", 1, "repeat: Unknown key. Did you mean repeats?"),
    ("repeats: 2", "repeats: many", 1, 'repeats: Expected an integer, found "many".'),
    ("repeats: 2", "repeats: 0", 1, "repeats: Expected the value to be at least 1, but found 0."),
    ("repeats: 2", "budget: {minutes: nan}", 1, "budget.minutes: Expected a number"),
    ("repeats: 2", "baseline: curent", 1, "baseline: Variant 'curent' does not exist. Did you mean current?"),
    ("model: small, ", "", 3, "variants.current: The required key `model` is missing."),
    ("effort: off", "patches: [none.yml]", 3, "none.yml: No such file"),
    ("    workspace:", "    prompt:", 7, "tasks.fix.prompt: Duplicate key, first defined on line 6."),
    ("Fix it.", "{a: b}", 6, "tasks.fix.prompt: Expected a string or a list, found a mapping."),
    ("Fix it.", "Fix: it.", 6, "mapping values are not allowed here"),
    ("Fix it.", "", 6, "tasks.fix.prompt: The value must not be empty."),
    ("Fix it.", "Fix issue #12.", 6, "as a comment"),
    ("Fix it.", "! grep x", 6, "leading !"),
    ("Fix it.", "a\x00b", 6, "U+0000"),
    ("    prompt", "\tprompt", 6, "indent with spaces"),
    ("workspace: project", "workspace: missing", 7, "missing is not a directory."),
    ("workspace: project", "workspace: {git: project, commit: 1234567}", 7, "Commit 1234567 does not exist in"),
    ("workspace: project", "workspace: {git: project, commit: --all}", 7, 'but found "--all".'),
    ("workspace: project", "recording: project/file", 7, "tasks.fix.recording: "),
    ("final-contains", "final-contain", 9, 'Unknown type "final-contain". Did you mean final-contains?'),
    ("final-contains, text: done", "final-regex, pattern: '('", 9, "tasks.fix.checks[0]: "),
    ("final-contains, text: done", "min-similarity, run: run-1, min: 5", 9, "Run run-1 does not exist"),
    ("text: done", "txet: done", 9, "tasks.fix.checks[0].txet: Unknown key."),
    (SUITE, "", 1, "The suite has no task."),
    (SUITE, "- a", 1, "Expected a mapping, found a list."),
]


@pytest.mark.parametrize(("old", "new", "line", "cause"), INVALID_EDITS)
def test_invalid_suite_reports_line_and_cause_and_replaces_stale_reports(cli, tmp_path, old, new, line, cause):
    commit_all(write_files(tmp_path / "project", {"file": "text"}))
    reports = {name: tmp_path / name for name in ("junit", "markdown", "html")}
    write_files(
        tmp_path,
        {"suite.yml": SUITE.replace(old, new), "out/verdict.json": "stale-report"}
        | dict.fromkeys(reports, "stale-report"),
    )
    flags = [argument for name, path in reports.items() for argument in (f"--{name}", path)]

    result = cli("run", tmp_path / "suite.yml", "--out", tmp_path / "out", *flags)

    assert result.exit_code == 2
    assert f"suite.yml:{line}: " in result.stderr
    assert cause in result.stderr
    assert ElementTree.parse(reports["junit"]).getroot().get("errors") == "1"
    assert json.loads((tmp_path / "out/verdict.json").read_text())["verdict"] == "could-not-run"
    assert not any("stale-report" in path.read_text() for path in reports.values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--task", "other*"], "suite.yml:4: tasks: Nothing matches 'other*'."),
        (["--variant", "next"], "suite.yml:2: variants: Nothing matches 'next'."),
        (["--recorded-model"], "suite.yml:5: tasks.fix.recording: The task has no recording"),
        (["--baseline", "project"], "Pass the --out directory of an earlier suite run."),
        (["--resume", "job-1"], "Job job-1 does not exist"),
        (["--junit", "suite.yml"], "would overwrite the suite"),
        (["--out", "old", "--baseline", "old"], "would overwrite the baseline"),
    ],
)
def test_run_rejects_invalid_options(cli, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(write_files(tmp_path, {"suite.yml": SUITE, "project/file": ""}))
    result = cli("run", "suite.yml", *flags)
    assert (result.exit_code, PATH.read_text()) == (2, SUITE)
    assert cause in result.stderr


def test_error_keeps_the_code_and_remedy_of_its_cause():
    with pytest.raises(LabError) as caught:
        parse_content(SUITE.replace("Fix it.", "Fix issue #12."))

    assert caught.value.message.parameters["label"] == "suite.yml:6: tasks.fix.prompt"
    assert caught.value.message.parameters["message"].code == "yaml.unquoted-comment"
    assert caught.value.remedy.code == "yaml.unquoted-comment.remedy"


def test_exponential_and_recursive_aliases_are_rejected():
    merges = "&a0 {prompt: x}"
    for level in range(1, 30):
        merges = f"&a{level} {{<<: [{merges}, *a{level - 1}]}}"
    with pytest.raises(LabError, match="aliases"):
        parse_content(f"tasks: {{t: {merges}}}")
    with pytest.raises(LabError, match="merged into itself"):
        parse_content("tasks: &t {<<: *t}")


def test_task_key_is_equal_across_clones_and_differs_across_suites(tmp_path):
    commit_all(write_files(tmp_path / "one", {"a/suite.yml": SUITE, "b/suite.yml": SUITE}))
    run_git(tmp_path, "clone", "-q", "one", "two")
    original_key, cloned_key, other_key = (
        load_suite(tmp_path / name / "suite.yml").get_task_key("fix") for name in ("one/a", "two/a", "one/b")
    )
    assert original_key == cloned_key != other_key


LAYOUTS = [
    SUITE,
    SUITE.rstrip(),
    "\ufeff# Ours\r\n" + SUITE.replace("\n", "  # note\r\n"),
    "tasks:\n    fix:\n        prompt: |\n            Fix it.\n\n# About repeats\nrepeats: 2\n",
    "tasks: {}  # none yet\nrepeats: 2\n",
    "tasks:\nrepeats: 2\n",
    "repeats: 2\ntasks:",
    "tasks: {fix: {prompt: Fix it.}}\n",
    '{"repeats": 2}',
    "# Only a comment\n",
    f"---\n{SUITE}...\n",
]
TEXTS = st.text(st.sampled_from(" \n\t\r:#-'\"\\{}[],|>&*!?%@`ay1中\x1b\x85\u2028\ufeff😀"), min_size=1).filter(
    str.strip
)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=40)
@given(prompt=TEXTS, expected_reply=TEXTS)
def test_insert_entry_preserves_the_file_and_round_trips_any_string(layout, prompt, expected_reply):
    task = SuiteTask(prompt, checks=(FinalContains(expected_reply),))
    edited = insert_entry(PATH, layout, "tasks", "new", task)

    assert parse_content(edited).tasks == parse_content(layout).tasks | {"new": task}
    remaining = iter(edited)
    assert all(character in remaining for character in layout.replace(" {}", ""))
    assert "\r\n" not in layout or "\n" not in edited.replace("\r\n", "")


def test_documented_suite_and_workflow_are_valid():
    suite, workflow = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "suites.md").read_text("utf-8"), re.DOTALL)
    command = YAML(typ="safe").load(workflow)["jobs"]["suite"]["steps"][-2]["run"]
    arguments = shlex.split(command.replace("$MODE", "--recorded-model").partition("agent-lab run")[2])

    assert list(parse_content(suite).tasks) == ["fix-add"]
    assert run_command.make_context("run", arguments).params["out"] == Path("results")
