"""Scores, notes, baseline variation, failure features and the summary of a comparison."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.compare.comparison import build_comparison, compute_similarity
from agent_lab_sidecar.compare.failure_features import find_failure_features
from agent_lab_sidecar.compare.summary import summarize_differences
from agent_lab_sidecar.records.files import FileChange, RunFiles
from agent_lab_sidecar.records.run import Fingerprint, Session, Subagent
from tests.compare.helpers import (
    DEFAULT_SETTINGS,
    build_bash_call,
    build_read_call,
    build_write_call,
    list_changed_parts,
)
from tests.support.builders import build_call, build_run


def build_runs_with_every_status():
    a = build_run(
        build_read_call("f"),
        build_bash_call("ls", "1"),
        build_write_call("f", "1"),
        build_bash_call("make"),
        build_call("glob"),
        tokens=1000,
    )
    b = build_run(
        build_read_call("f"),
        build_bash_call("ls", "2"),
        build_write_call("f", "2"),
        build_bash_call("make", outcome="exit"),
        build_call("grep"),
        tokens=800,
    )
    return a, b


def test_comparison_reports_score_counts_and_totals():
    a, b = build_runs_with_every_status()
    comparison = build_comparison(a, b, DEFAULT_SETTINGS)
    assert astuple(comparison.counts) == (1, 1, 1, 1, 1, 1)
    assert astuple(comparison.parts) == (45, 80, 0)
    assert comparison.score == compute_similarity(a, b, DEFAULT_SETTINGS) == 47
    assert comparison.first_divergence == 1
    assert astuple(comparison.tools[0]) == ("bash", 2, 2, 0, 1)
    assert ("totalTokens", 1000, 800, -200) in map(astuple, comparison.metrics)


def test_only_runs_without_a_difference_score_100():
    assert compute_similarity(build_run(), build_run(), DEFAULT_SETTINGS) == 100
    calls = [build_read_call(str(number)) for number in range(500)]
    assert (
        compute_similarity(
            build_run(*calls, build_bash_call("x", "1")), build_run(*calls, build_bash_call("x", "2")), DEFAULT_SETTINGS
        )
        == 99.9
    )


def test_comparison_reports_fingerprint_differences():
    def encode_tools(**descriptions):
        return json.dumps(
            [{"name": name, "description": text, "parameters": {}} for name, text in descriptions.items()]
        )

    texts = {
        "s1": "Be brief.\nUse tools.",
        "s2": "Be brief.\nAvoid tools.",
        "t1": encode_tools(bash="Runs bash", read="Reads", old="Old"),
        "t2": encode_tools(bash="Runs zsh", read="Reads", new="New"),
    }
    a = build_run(fingerprint=Fingerprint("acme", "small", None, None, 3, "t1", "s1"))
    b = build_run(fingerprint=Fingerprint("acme", "large", None, "standard", 3, "t2", "s2"))
    comparison = build_comparison(a, b, DEFAULT_SETTINGS, texts=texts)
    assert [difference.field for difference in comparison.fingerprint] == ["model", "tools", "systemPrompt"]
    assert list_changed_parts(comparison.system_prompt)[1] == ("added", ("", "Avoid", " tools."))
    tool_changes = [(change.name, change.kind) for change in comparison.tool_changes]
    assert tool_changes == [("bash", "changed"), ("new", "added"), ("old", "deleted")]
    assert comparison.notes == ()
    codes = [note.code for note in build_comparison(a, b, DEFAULT_SETTINGS).notes]
    assert codes == ["compare.system-prompt-unknown", "compare.tool-list-unknown"]


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"log_truncated": True}, "B: The log is truncated"),
        ({"reason": None}, "B was still running"),
        ({"subagents": (Subagent("s", None, missing=True),)}, "B: A subagent's log was not found"),
        ({"final_text_truncated": True}, "B: dsh-agent-lab 0.4 truncated"),
        ({"log_truncated": True, "notes": (Message.from_text("Truncated at line 9."),)}, "B: Truncated at line 9."),
        ({"prompt": "Another task."}, "different tasks"),
    ],
)
def test_comparison_notes_incomplete_or_unrelated_runs(fields, expected_text):
    (note,) = build_comparison(build_run(), build_run(**fields), DEFAULT_SETTINGS).notes
    assert expected_text in note


def test_labelled_note_is_translated():
    (note,) = build_comparison(build_run(), build_run(log_truncated=True), DEFAULT_SETTINGS).notes
    assert Message("compare.log-truncated").render("zh") in note.render("zh")


def test_data_omitted_by_v04_is_not_a_difference():
    parent = build_call("run_code", {"code": "x"})
    v04_run = build_run(
        parent,
        final_text="All do",
        final_text_truncated=True,
        nested_unknown=True,
        session=Session("s", "dsh-agent-lab"),
    )
    current_run = build_run(parent, build_read_call("f", parent=parent.call_id), final_text="All done.")
    comparison = build_comparison(v04_run, current_run, DEFAULT_SETTINGS)
    assert ([row.status for row in comparison.rows], comparison.final_text.same) == (["same"], True)


def test_nested_calls_are_compared_despite_missing_subagent_log():
    parent = build_call("run_code", {"code": "x"})
    a, b = (
        build_run(parent, build_read_call(path, parent=parent.call_id), nested_unknown=path == "f") for path in "fg"
    )
    assert [row.status for row in build_comparison(a, b, DEFAULT_SETTINGS).rows] == ["same", "args"]


def list_variation_flags(a, b, *repeats):
    rows = build_comparison(
        build_run(*a), build_run(*b), DEFAULT_SETTINGS, repeats=[build_run(*calls) for calls in repeats]
    ).rows
    return [row.is_baseline_variation for row in rows if row.status != "same"]


def test_difference_shared_with_repeat_is_baseline_variation():
    a = [build_read_call("f"), build_bash_call("ls")]
    assert list_variation_flags(a, [build_call("glob"), *a, build_call("grep")], [*a, build_call("glob")]) == [
        True,
        False,
    ]
    assert list_variation_flags(a, a[:1], a[:1]) == [True]
    assert list_variation_flags(a, [a[0], build_bash_call("ls -l")], [a[0], build_bash_call("ls -l")]) == [True]


def test_new_difference_in_varying_call_is_not_baseline_variation():
    assert list_variation_flags(
        [build_bash_call("ls")], [build_bash_call("rm -r src")], [build_bash_call("ls -l")]
    ) == [False]
    assert list_variation_flags([build_bash_call("pytest")], [], [build_bash_call("pytest -q")]) == [False]
    assert list_variation_flags(
        [build_bash_call("ls")], [build_bash_call("ls", outcome="exit")], [build_bash_call("ls", "other")]
    ) == [False]
    assert list_variation_flags([], [build_bash_call("make", outcome="exit")], [build_bash_call("make")]) == [False]
    assert list_variation_flags(
        [], [build_read_call("f"), build_read_call("f")], [build_read_call("f")], [build_read_call("f")]
    ) == [
        True,
        False,
    ]


def test_only_numbers_that_differ_in_every_repeat_are_baseline_variation():
    def build_test_calls(pid, passed=3):
        return [build_bash_call("test", f"pid {pid}: {passed} passed")]

    assert list_variation_flags(build_test_calls(1), build_test_calls(4), build_test_calls(2), build_test_calls(3)) == [
        True
    ]
    assert list_variation_flags(
        build_test_calls(1), build_test_calls(4, passed=2), build_test_calls(2), build_test_calls(3)
    ) == [False]
    assert list_variation_flags(build_test_calls(1), build_test_calls(4), build_test_calls(2)) == [False]


def test_failure_features_distinguish_failing_from_passing_runs():
    def build_changed_files(path):
        return RunFiles(changes=(FileChange(path, "changed"),))

    passing = [
        build_run(
            build_read_call("f"),
            build_bash_call("make"),
            build_bash_call(f"ls {n}"),
            files=build_changed_files("calc.py"),
        )
        for n in range(4)
    ]
    failing = [
        build_run(
            build_read_call("/b/f"),
            build_bash_call("make", outcome="exit"),
            cwd="/b",
            files=build_changed_files("check.sh"),
        )
        for _ in range(2)
    ]
    result = find_failure_features(
        passing, [*failing, build_run(build_read_call("f"), build_bash_call("make"))], DEFAULT_SETTINGS
    )
    assert (result.passing, result.failing) == (4, 3)
    assert [astuple(feature) for feature in result.features] == [
        ("file", "calc.py", "changed", 4, 0, 4, 2),
        ("file", "check.sh", "changed", 0, 2, 4, 2),
        ("failed-call", "bash", "make", 0, 2, 4, 3),
    ]
    assert find_failure_features(passing, [], DEFAULT_SETTINGS).features == ()


def test_summary_lists_every_difference():
    lines = summarize_differences(build_comparison(*build_runs_with_every_status(), DEFAULT_SETTINGS)).splitlines()
    assert lines[1] == "Failed calls: A 0, B 1. Tokens: A 1000, B 800."
    assert '- bash, failed on one side: A "make" (ok); B "make" (exit)' in lines
    assert len(lines) == 8


@given(st.integers(0, 700))
def test_summary_does_not_exceed_max_chars(max_chars):
    a, b = build_runs_with_every_status()
    summary = summarize_differences(build_comparison(a, replace(b, trace=b.trace * 5), DEFAULT_SETTINGS), max_chars)
    assert len(summary) <= max_chars
    assert max_chars < 30 or summary.endswith("more lines omitted.)")
