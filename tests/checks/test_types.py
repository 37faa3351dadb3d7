import json
import re

import jsonschema
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent_lab_sidecar.checks.evaluation import get_unchecked_status
from agent_lab_sidecar.checks.registry import Check
from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.grading.grader import grade_run
from agent_lab_sidecar.records.files import FileChange, RunFiles, WorkingCopy
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.records.run import Reply, Session, Stats, Subagent, Turn
from agent_lab_sidecar.records.summary import summarize_run
from agent_lab_sidecar.store.check_files import decode_checks
from agent_lab_sidecar.store.store import Store
from tests.conftest import ROOT
from tests.support.builders import build_call, build_run

RUN_WITH_CALLS = build_run(
    build_call("read", {"file_path": "calc.py"}),
    build_call("run_code", {"code": "..."}, call_id="outer"),
    build_call(
        "bash", {"command": 'echo "a\nb"', "description": "pytest", "env": {"n": [42]}}, outcome="exit", parent="outer"
    ),
    build_call("read", "not json {"),
    final_text="x" * 5000 + "All 3 tests pass.\r\nDone",
    stats=Stats(4, 1, 3, 100, 20, 900, 5, 1025, 2500),
)
MISSING_SUBAGENTS = (Subagent("child", None, missing=True),)


@pytest.mark.parametrize(
    ("check_type", "passing", "failing"),
    [
        ("final-contains", {"text": "tests pass.\nDone"}, {"text": "Tests pass"}),
        ("final-regex", {"pattern": r"(?i)ALL \d+ tests"}, {"pattern": r"^All"}),
        ("tool-called", {"name": "bash"}, {"name": "edit"}),
        ("tool-called", {"name": "read", "min": 2}, {"name": "read", "min": 3}),
        ("tool-called", {"name": "read", "max": 2}, {"name": "read", "max": 1}),
        ("tool-not-called", {"name": "edit"}, {"name": " Bash"}),
        ("tool-not-called", {"name": "read", "max": 2}, {"name": "read", "max": 1}),
        ("tool-args-contains", {"name": "bash", "text": '"a\nb"'}, {"name": "bash", "text": "command"}),
        ("tool-args-contains", {"name": "bash", "text": "42"}, {"name": "read", "text": "42"}),
        ("tool-args-contains", {"name": "read", "text": "json {"}, {"name": "read", "text": "null", "key": "x"}),
        (
            "tool-args-contains",
            {"name": "bash", "text": "pytest"},
            {"name": "bash", "text": "pytest", "key": "command"},
        ),
        ("tool-order", {"names": ["read", "bash", "read"]}, {"names": ["bash", "read", "read"]}),
        ("max-tool-calls", {"max": 4}, {"max": 3}),
        ("max-failures", {"max": 1}, {"max": 0}),
        ("max-total-tokens", {"max": 120}, {"max": 119}),
        ("max-total-tokens", {"max": 1025, "includeCache": True}, {"max": 1024, "includeCache": True}),
        ("max-duration", {"seconds": 2.5}, {"seconds": 2}),
    ],
)
def test_check_passes_and_fails_at_its_boundary(evaluate_check, check_type, passing, failing):
    assert evaluate_check(RUN_WITH_CALLS, check_type, **passing).status == "passed"
    failure = evaluate_check(RUN_WITH_CALLS, check_type, **failing)
    assert (failure.status, failure.ok) == ("failed", False)
    assert "expected" in failure.detail.lower()


def test_no_tool_fails_and_lists_the_called_tools(evaluate_check):
    assert evaluate_check(build_run(), "no-tool").ok
    assert (
        evaluate_check(RUN_WITH_CALLS, "no-tool").detail
        == "Expected no tool call. The agent called read (2), run_code (1), bash (1)."
    )


def test_tool_not_called_counts_a_denied_subagent_call(evaluate_check):
    run = build_run(build_call("subagent", call_id="s"), build_call("bash", parent="s", agent=1, outcome="denied"))
    detail = "Calls to bash: expected none, found 1. Of these, 1 was in code mode or a subagent."
    assert evaluate_check(run, "tool-not-called", name="bash").detail == detail


@pytest.mark.parametrize("run_fields", [{"subagents": MISSING_SUBAGENTS}, {"nested_unknown": True}])
@pytest.mark.parametrize(
    ("check_type", "fields", "status"),
    [
        ("tool-not-called", {"name": "edit"}, "could-not-run"),
        ("tool-not-called", {"name": "bash"}, "failed"),
        ("tool-called", {"name": "edit"}, "could-not-run"),
        ("tool-called", {"name": "bash"}, "passed"),
        ("tool-called", {"name": "bash", "max": 1}, "could-not-run"),
        ("tool-order", {"names": ["read", "edit"]}, "could-not-run"),
        ("tool-args-contains", {"name": "bash", "text": "rm"}, "could-not-run"),
        ("max-tool-calls", {"max": 99}, "could-not-run"),
        ("max-total-tokens", {"max": 1}, "failed"),
    ],
)
def test_incomplete_trace_is_inconclusive_only_if_missing_calls_could_change_the_result(
    evaluate_check, run_fields, check_type, fields, status
):
    assert evaluate_check(replace(RUN_WITH_CALLS, **run_fields), check_type, **fields).status == status


def test_truncated_text_is_conclusive_only_if_its_prefix_matches(evaluate_check):
    run = build_run(
        build_call("bash", '{"command": "make', args_truncated=True), final_text="It is", final_text_truncated=True
    )
    assert evaluate_check(run, "final-contains", text="is").status == "passed"
    assert evaluate_check(run, "final-contains", text="done").status == "could-not-run"
    assert evaluate_check(run, "final-regex", pattern="is$").status == "could-not-run"
    assert evaluate_check(run, "tool-args-contains", name="bash", text="test").status == "could-not-run"


def test_metrics_missing_from_an_atif_file_are_inconclusive(evaluate_check):
    run = build_run(tokens=0, session=Session("s", "atif"))
    assert evaluate_check(run, "max-total-tokens", max=10).status == "could-not-run"
    assert evaluate_check(run, "max-duration", seconds=10).status == "could-not-run"


def test_backtracking_regex_finishes_or_times_out(evaluate_check):
    run = build_run(final_text="a" * 5000 + "!")
    assert not evaluate_check(run, "final-regex", pattern="(a+)+$").ok
    result = evaluate_check(run, "final-regex", pattern="(a|aa)+$")
    assert (result.status, result.remedy) == ("could-not-run", "Rewrite it without nested repeats.")


def test_min_similarity_compares_with_the_reference_run(evaluate_check, add_run):
    reference = add_run(build_call("read", {"file_path": "a"}))
    assert evaluate_check(
        build_run(build_call("read", {"file_path": "a"})), "min-similarity", run=reference.id, min=100
    ).ok
    assert evaluate_check(build_run(build_call("bash")), "min-similarity", run=reference.id, min=50).status == "failed"
    assert evaluate_check(reference, "min-similarity", run="run-missing", min=0).status == "could-not-run"


@pytest.mark.parametrize(
    ("allow", "path", "ok"),
    [
        (["calc.py"], "calc.py", True),
        (["calc.py"], "sub/calc.py", False),
        (["./src\\a.py"], "src/a.py", True),
        (["src/"], "src/deep/a.py", True),
        (["src"], "src2/a.py", False),
        (["*.py"], "src/a.py", False),
        (["**/*.py"], "a.py", True),
        (["src/**/*.py"], "src/x/y/a.py", True),
        (["app/[id].tsx"], "app/[id].tsx", True),
        (["src/**/*.py"], "src/a.py", True),
        (["src/**/*.py"], "src/x/a.txt", False),
        (["src/**/*.py"], "lib/src/a.py", False),
        (["docs"], "docs", True),
        (["docs"], "docs/a/b.md", True),
        (["docs"], "src/docs/a.md", False),
        (["docs/**"], "docs/a/b.md", True),
        (["[[:alpha:]].py"], "a.py", True),
        (["[[:alpha:]].py"], "1.py", False),
        (["app/[id]"], "app/[id]/page.tsx", True),
        ([".", "!a"], "a", True),
        (["#notes"], "#notes/a", True),
        (["."], "a/b", True),
        ([], "a", False),
    ],
)
def test_changed_files_matches_paths_against_allow(evaluate_check, allow, path, ok):
    run = build_run(files=RunFiles("a", "b", (FileChange(path, "deleted"),)))
    assert evaluate_check(run, "changed-files", allow=allow).status == ("passed" if ok else "failed")


def test_changed_files_is_inconclusive_without_snapshots(evaluate_check):
    assert evaluate_check(build_run(), "changed-files", allow=[]).status == "could-not-run"


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"turns": (Turn(1, "completed"), Turn(2, None))}, "failed"),
        ({"turns": ()}, "failed"),
        ({"reason": "max-tokens"}, "failed"),
        ({"turns": (Turn(1, "error", "UNKNOWN", "crashed"),)}, "failed"),
        ({"turns": (Turn(1, "error", "RATE_LIMIT"),)}, "could-not-run"),
        ({"log_truncated": True}, "could-not-run"),
        ({"replay": Replay("replay", "job", WorkingCopy("/c"), "timeout")}, "failed"),
        ({"replay": Replay("replay", "job", WorkingCopy("/c"), "diverged")}, "failed"),
        ({"replay": Replay("replay", "job", WorkingCopy("/c"), "cancelled")}, "could-not-run"),
        ({"turns": (Turn(1, "aborted"), Turn(2, "completed"))}, "passed"),
    ],
)
def test_end_reason_determines_the_status_if_other_checks_pass(store, parse_checks, fields, status):
    run = build_run(**fields)
    assert grade_run(store, run, parse_checks({"type": "no-tool"}, {"type": "max-failures", "max": 0})).status == status
    assert grade_run(store, run, ()).status == get_unchecked_status(summarize_run(run)) == status


def test_failed_check_takes_precedence_over_an_inconclusive_one(store, parse_checks):
    pending = {"type": "command", "run": "true"}
    assert grade_run(store, RUN_WITH_CALLS, parse_checks(pending)).status == "could-not-run"
    assert grade_run(store, RUN_WITH_CALLS, parse_checks(pending, {"type": "no-tool"})).status == "failed"


def test_task_with_only_turn_completed_is_unchecked(store, parse_checks):
    grade = grade_run(store, build_run(), parse_checks({"type": "turn-completed", "hard": True}))
    assert grade.unchecked
    assert [result.check.hard for result in grade.results] == [True]


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ({"type": "final-contain", "text": "x"}, "final-contain"),
        ({"type": "no-tool", "max": 1}, "Unknown key [1].max"),
        ({"type": "final-contains", "text": ""}, "not empty"),
        ({"type": "max-failures", "max": -1}, "at least 0"),
        ({"type": "max-failures"}, "required key [1].max is missing"),
        ({"type": "final-regex", "pattern": "("}, "not a regular expression"),
        ({"type": "final-regex", "pattern": "((a{999}){999}){999}"}, "counted repeats"),
        ({"type": "tool-called", "name": "a", "max": 0}, "below `min`"),
        ({"type": "tool-not-called", "name": " "}, "name"),
        ({"type": "tool-not-called", "name": "bash, write"}, "name"),
        ({"type": "tool-not-called", "name": "mcp__*"}, "name"),
        ({"type": "command", "run": " "}, "run"),
        ({"type": "command", "run": "x", "protect": ["../a"]}, "not a path inside"),
        ({"type": "file-exists", "path": "a\0"}, "path"),
        ({"type": "file-exists", "path": " "}, "path"),
        ({"type": "min-similarity", "run": "../a", "min": 1}, "run"),
    ],
)
def test_invalid_check_is_rejected_with_its_index(parse_checks, check, cause):
    with pytest.raises(InvalidInputError) as error:
        parse_checks({"type": "no-tool"}, check)
    assert cause in error.value.message
    assert "[1]" in error.value.message


@given(
    st.fixed_dictionaries(
        {"type": st.sampled_from(["final-regex", "final-contains", "changed-files", "tool-order", "file-exists"])}
    ),
    st.text("ab/\\.*[]!#(){}1,-^ \n中", max_size=8),
)
def test_arbitrary_text_is_rejected_or_evaluated(check, text):
    string_keys = {"final-regex": "pattern", "final-contains": "text", "file-exists": "path"}
    list_keys = {"changed-files": "allow", "tool-order": "names"}
    fields = (
        {string_keys[check["type"]]: text} if check["type"] in string_keys else {list_keys[check["type"]]: [text, "b"]}
    )
    try:
        checks = decode_checks(json.dumps([check | fields]).encode(), "checks").checks
    except InvalidInputError:
        return
    assert decode_checks(encode_json(checks), "checks").checks == checks
    run = replace(RUN_WITH_CALLS, files=RunFiles(changes=(FileChange("a/b", "added"),)))
    assert grade_run(Store(), run, checks).results[1].detail


def test_manual_example_is_valid_for_the_decoder_and_the_schema():
    example = re.search(r"```json\n(.*?)```", (ROOT / "docs" / "checks.md").read_text("utf-8"), re.DOTALL)[1]
    assert len(decode_checks(example.encode(), "docs").checks) == 4
    jsonschema.validate(json.loads(example)["checks"], msgspec.json.schema(list[Check]))


def test_metrics_missing_from_a_log_are_inconclusive(evaluate_check):
    run = build_run(tokens=0, session=Session("s"), replies=(Reply(text="Done."),))
    assert evaluate_check(run, "max-total-tokens", max=10).status == "could-not-run"
    assert evaluate_check(run, "max-duration", seconds=10).status == "could-not-run"
