"""An agent's or a command's text never becomes a command for the CI runner that reads our output."""

import json
import re
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from agent_lab_sidecar.checks.base import EvidenceEntry
from agent_lab_sidecar.checks.files import CommandPasses
from agent_lab_sidecar.cli.output import escape_for_terminal
from agent_lab_sidecar.common.ci_commands import escape_ci_commands_in_json
from agent_lab_sidecar.grading.grader import store_evidence
from agent_lab_sidecar.reports.junit import JunitCase, JunitSuite, render_junit
from agent_lab_sidecar.store.check_files import write_checks
from tests.support import builders

OUTPUT = "start\n::error::x\n\u00a0 ::stop-commands::y\r::add-mask::z\nsee ##[error]x ##vso[task.complete]\nstd::vector"
TEXTS = st.lists(st.sampled_from(["::", ":", "##", "#", "[", "vso", "\n", " ", "\u200b", "x", "\\"])).map("".join)


def find_commands(output):
    """Apply the rules of GitHub's and Azure's runners."""
    lines = re.split(r"[\r\n]", output.replace("\u200b", ""))
    return [line for line in lines if line.lstrip().startswith("::") or "##[" in line or "##vso[" in line]


def test_no_command_prints_a_ci_command(cli, store, tmp_path):
    check = CommandPasses("make")
    run = builders.build_run(builders.build_call("bash", {"command": OUTPUT}, OUTPUT), prompt=OUTPUT, final_text=OUTPUT)
    other = builders.build_run(builders.build_call("bash", {"command": "make"}))
    for stored in (run, other):
        store.write_run(stored)
    write_checks(store, run.task_key, OUTPUT, (check,))
    store_evidence(store, store.masker, run, check.request, EvidenceEntry(1, output=OUTPUT))
    commands = [
        ("check", "--run", run.id, "--junit", tmp_path / "junit.xml"),
        ("compare", run.id, other.id, "--raw"),
        ("compare", run.id, other.id, "--row", 1),
        ("show", run.id),
        ("export", run.id),
        ("list",),
        ("matrix",),
    ]
    for command in commands:
        for options in ((), ("--json",)):
            output = cli(*command, *options).output
            assert ("error::x" in output, find_commands(output)) == (True, []), (command, options)
    assert find_commands((tmp_path / "junit.xml").read_text()) == []
    assert "\n      std::vector" in cli("check", "--run", run.id).output
    assert OUTPUT in cli("check", "--run", run.id, "--json").json["results"][1]["detail"]


@given(TEXTS)
def test_escaping_removes_every_command_and_keeps_json_and_xml_values(text):
    document = escape_ci_commands_in_json(json.dumps(text).encode())
    report = render_junit([JunitSuite("suite", [JunitCase("case", "failed", f"first\n{text}")])])
    assert find_commands("\n".join([escape_for_terminal(text), document.decode(), report.decode()])) == []
    assert json.loads(document) == text
    assert ElementTree.fromstring(report).find(".//failure").text == f"first\n{text}"
