import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.checks.base import EvidenceEntry
from agent_lab_sidecar.checks.files import CommandPasses
from agent_lab_sidecar.common.codec import encode_indented, encode_json
from agent_lab_sidecar.grading.grader import store_evidence
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.run import Session, Turn
from agent_lab_sidecar.tasks.gate import evaluate_gate
from tests.support.builders import build_call

DONE_CHECK = {"type": "final-contains", "text": "done"}


def check_latest_run(cli, run, *flags):
    return cli("check", "--task", run.task_key, "--variant", run.variant, *flags)


def test_gate_exit_codes_and_json_output(cli, add_run, set_checks, index):
    passed, failed, rate_limited = (
        add_run(final_text="done"),
        add_run(),
        add_run(turns=(Turn(1, "error", "RATE_LIMIT"),)),
    )
    set_checks(passed.task_key, DONE_CHECK)
    assert [cli("check", "--run", run.id).exit_code for run in (passed, failed, rate_limited)] == [0, 1, 2]
    report = cli("check", "--run", failed.id, "--json").json
    assert (report["ok"], report["runId"], report["taskKey"]) == (False, failed.id, failed.task_key)
    assert (report["variant"]["key"], report["checks"]) == (failed.variant, [DONE_CHECK])
    assert [(result["type"], result["ok"]) for result in report["results"]] == [
        ("turn-completed", True),
        ("final-contains", False),
    ]
    assert json.loads(encode_json(evaluate_gate(index, run_id=failed.id))) | {"ageMs": 0} == report | {"ageMs": 0}


def test_v04_store_keeps_its_exit_codes(cli, shared_data):
    v04_store = shared_data / "js-plugin-store"
    flags = "--runs-dir", v04_store / "runs", "--checks-dir", v04_store / "checks"
    exit_codes = {
        path.stem: cli("check", "--run", path.stem, *flags).exit_code for path in (v04_store / "runs").iterdir()
    }
    assert exit_codes == {"run-mb1k0a00-a1b2": 0, "run-mb1k0b00-c3d4": 1, "run-mb1k0c00-e5f6": 1}


@pytest.mark.parametrize(
    "content",
    [
        "",
        "{}",
        "null",
        '{"check": []}',
        '{"checks": [], "extra": 1}',
        '{"checks": null}',
        '[{"type": "nope"}]',
        '[{"type": "no-tool"}',
        '{"format": 99, "checks": []}',
        '{"checks": [{"type": "max-failures", "max": 0}], "checks": []}',
        "<<<<<<< HEAD\n[]\n=======\n[]\n>>>>>>> other\n",
        "[" * 100_000,
    ],
    ids=lambda content: content[:30],
)
def test_invalid_checks_file_exits_2(cli, add_run, set_checks, content):
    run = add_run()
    path = set_checks(run.task_key)
    path.write_text(content)
    for flags in ([], ["--checks", path]):
        result = cli("check", "--run", run.id, *flags)
        assert result.exit_code == 2
        assert path.name in result.stderr


def test_unreadable_checks_file_exits_2(cli, add_run, set_checks):
    run = add_run()
    path = set_checks(run.task_key)
    path.unlink()
    path.symlink_to("moved.json")
    assert cli("check", "--run", run.id).exit_code == 2
    assert cli("matrix", "--json").json["tasks"][0]["cells"][run.variant]["passed"] == 0


def test_checks_file_with_bom_and_crlf_is_read(cli, add_run, tmp_path):
    path = tmp_path / "my checks.json"
    path.write_bytes(b"\xef\xbb\xbf\r\n" + json.dumps([DONE_CHECK], indent=2).replace("\n", "\r\n").encode())
    assert cli("check", "--run", add_run(final_text="done").id, "--checks", path).exit_code == 0
    assert cli("check", "--run", add_run().id, "--checks", path).exit_code == 1


@pytest.mark.parametrize("flag", ["--checks", "--checks-dir", "--runs-dir", "--workspace"])
def test_nonexistent_path_option_is_rejected(cli, add_run, tmp_path, flag):
    result = cli("check", "--run", add_run().id, flag, tmp_path / "typo", "--json")
    assert result.exit_code == 2
    assert "typo" in result.json["error"]["message"]


@pytest.mark.parametrize("flag", ["--checks", "--checks-dir", "--runs-dir", "--workspace"])
def test_empty_path_option_is_rejected(cli, add_run, flag):
    assert cli("check", "--run", add_run().id, flag, "").exit_code == 2


@pytest.mark.parametrize(
    "flags", [[], ["--task", "t"], ["--run", "r", "--task", "t", "--variant", "v"], ["--run", "../x"], ["--run", "r"]]
)
def test_invalid_run_selection_exits_2(cli, flags):
    assert cli("check", *flags).exit_code == 2


def test_task_option_grades_the_latest_run_and_prints_its_id(cli, add_run):
    add_run()
    newest = add_run(reason="max-tokens")
    add_run(variant="acme/big@default")
    result = cli("check", "--task", newest.task_key, "--variant", "acme/small@high#standard")
    assert result.exit_code == 1
    assert f"Run {newest.id} " in result.stdout
    assert re.search(r"age \d+ d\n", result.stdout)
    assert cli("check", "--task", newest.task_key, "--variant", "acme/big").exit_code == 0
    unknown = cli("check", "--task", newest.task_key, "--variant", "nonsense")
    assert unknown.exit_code == 2
    assert "Its variants are acme/big@default, acme/small@high." in unknown.stderr


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[:300],
        lambda data: b"<<<<<<< HEAD\n" + data,
        lambda data: data.replace(b'"format": 1', b'"format": 2'),
        lambda data: data.replace(b'"completed"', b"7"),
    ],
)
def test_unreadable_latest_run_exits_2(cli, add_run, store, corrupt):
    add_run()
    newest = add_run()
    assert check_latest_run(cli, newest).exit_code == 0
    store.get_run_path(newest.id).write_bytes(corrupt(encode_indented(newest)))
    for result in (check_latest_run(cli, newest), check_latest_run(cli, newest), cli("check", "--run", newest.id)):
        assert result.exit_code == 2
        assert newest.id in result.stderr


def test_latest_run_is_ambiguous_if_a_run_has_no_timestamps(cli, add_run):
    undated = add_run(reason="aborted", session=Session("s", "atif"))
    assert "age unknown" in check_latest_run(cli, undated).stdout
    result = check_latest_run(cli, add_run())
    assert (result.exit_code, undated.id in result.stderr) == (2, True)


def test_unreadable_run_of_another_task_is_only_a_warning(cli, add_run, store):
    run, other = add_run(), add_run(prompt="Other.")
    store.get_run_path(other.id).write_bytes(encode_indented(other)[:300])
    result = check_latest_run(cli, run)
    assert result.exit_code == 0
    assert other.id in result.stderr


def test_runs_dir_is_isolated_from_the_store(cli, add_run, store, tmp_path):
    run = add_run()
    for name, reason in (("a", "aborted"), ("b", "completed")):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{run.id}.json").write_bytes(encode_indented(replace(run, turns=(Turn(1, reason),))))
    for _ in range(2):
        assert check_latest_run(cli, run).exit_code == 0
        assert [check_latest_run(cli, run, "--runs-dir", tmp_path / name).exit_code for name in "ab"] == [1, 0]
    assert [path.name for path in (tmp_path / "a").iterdir()] == [f"{run.id}.json"]


def test_pending_command_has_a_remedy_and_a_checkout_includes_the_result(cli, add_run, set_checks, store, tmp_path):
    run = add_run()
    set_checks(run.task_key, {"type": "command", "run": "make"})
    pending = cli("check", "--run", run.id)
    assert pending.exit_code == 2
    assert "lacks a snapshot to run it in. Replay the task" in pending.stdout
    store_evidence(store, Masker(), run, CommandPasses("make").request, EvidenceEntry(0))
    checkout = shutil.move(store.root, tmp_path / "checkout")
    assert (
        check_latest_run(cli, run, "--runs-dir", checkout / "runs", "--checks-dir", checkout / "checks").exit_code == 0
    )


def test_junit_escapes_control_characters_in_the_reply(cli, add_run, set_checks, tmp_path):
    run = add_run(final_text="\x1b[31m\0]]><b>&\ufffe 中文")
    set_checks(run.task_key, DONE_CHECK, {"type": "command", "run": "make"})
    report = tmp_path / "new directory" / "gate.xml"
    result = cli("check", "--run", run.id, "--junit", report)
    assert "\x1b" not in result.stdout
    suite = ElementTree.parse(report).find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert "\\u001b[31m\\u0000]]><b>&\\ufffe 中文" in suite.find("testcase/failure").text


def test_junit_has_an_error_case_on_exit_2(cli, add_run, tmp_path):
    report = tmp_path / "gate.xml"
    for run_id in ("run-missing", add_run(log_truncated=True).id):
        assert cli("check", "--run", add_run().id, "--junit", report).exit_code == 0
        assert cli("check", "--run", run_id, "--junit", report).exit_code == 2
        assert ElementTree.parse(report).getroot().get("errors") == "1"


def test_gate_imports_no_slow_module(add_run, set_checks):
    run = add_run(build_call("bash"), final_text="done")
    set_checks(run.task_key, DONE_CHECK, {"type": "tool-called", "name": "bash"})
    command = [sys.executable, "-X", "importtime", "-m", "agent_lab_sidecar", "check", "--run", run.id]
    trace = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "msgspec" in loaded
    assert not loaded & {"sqlite3", "numpy", "regex", "rich", "aiohttp", "hashlib", "filelock", "subprocess"}


def test_runs_dir_falls_back_to_the_sibling_checks_directory(cli, add_run, set_checks, store, tmp_path):
    run = add_run()
    set_checks(run.task_key, {"type": "final-contains", "text": "fixed"})
    checkout = store.root.rename(tmp_path / "checkout")
    assert cli("check", "--run", run.id, "--runs-dir", checkout / "runs").exit_code == 1


def test_checks_file_with_an_uppercase_suffix_is_not_ignored(cli, add_run, set_checks):
    run = add_run()
    path = set_checks(run.task_key, {"type": "final-contains", "text": "fixed"})
    path.rename(path.with_suffix(".JSON"))
    assert cli("check", "--run", run.id).exit_code != 0
    assert cli("matrix", "--json").json["tasks"][0]["cells"][run.variant]["passed"] == 0
