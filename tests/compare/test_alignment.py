"""The alignment of calls."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent_lab_sidecar.common.errors import LimitExceededError
from agent_lab_sidecar.compare import align, align_numpy, normalized_calls
from agent_lab_sidecar.compare.comparison import build_comparison
from agent_lab_sidecar.compare.normalized_calls import NormalizedTrace, assign_equivalence_classes
from agent_lab_sidecar.compare.scoring import compute_pair_score
from tests.compare.helpers import (
    DEFAULT_SETTINGS,
    build_bash_call,
    build_read_call,
    build_write_call,
    list_row_statuses,
)
from tests.support.builders import build_call, build_run

call_specs = st.tuples(
    st.sampled_from(["bash", "read", "write"]),
    st.lists(st.sampled_from(["ls", "a", "b", "测试"]), max_size=3).map(" ".join),
    st.sampled_from(["", "x"]),
    st.sampled_from(["ok", "ok", "exit"]),
)
trace_specs = st.lists(call_specs, max_size=14)
step_specs = st.lists(st.lists(call_specs, min_size=1, max_size=4), max_size=5)


def build_call_from_spec(spec, **fields):
    tool, text, result, outcome = spec
    return build_call(tool, {"command" if tool == "bash" else "file_path": text}, result, outcome, **fields)


def build_run_from_steps(steps):
    return build_run(
        *(build_call_from_spec(spec, step=step_number) for step_number, step in enumerate(steps, 1) for spec in step)
    )


def normalize_specs(a, b):
    sides = [
        (trace, trace.normalize_calls())
        for trace in (NormalizedTrace(build_run(*map(build_call_from_spec, side)), DEFAULT_SETTINGS) for side in (a, b))
    ]
    assign_equivalence_classes(sides)
    return sides[0][1], sides[1][1]


def compute_optimal_score(a, b):
    previous_row = [0] * (len(b) + 1)
    for x in a:
        row = [0]
        for j, y in enumerate(b):
            row.append(max(row[j], previous_row[j + 1], previous_row[j] + compute_pair_score(x, y)))
        previous_row = row
    return previous_row[-1]


def validate_and_score(a, b, pairs):
    for side in zip(*pairs, strict=True):
        assert list(side) == sorted(set(side))
    assert all(a[i].call.name == b[j].call.name for i, j in pairs)
    return sum(compute_pair_score(a[i], b[j]) for i, j in pairs)


def generate_specs(rng, call_count, vocabulary_size, tools=("bash", "bash", "read", "write")):
    return [
        (rng.choice(tools), f"run w{rng.randrange(vocabulary_size)} v{rng.randrange(3)}", rng.choice("xxxy"), "ok")
        for _ in range(call_count)
    ]


def apply_random_edits(rng, trace, vocabulary_size, rate=0.1):
    edits = (
        lambda spec: [],
        lambda spec: generate_specs(rng, 1, vocabulary_size),
        lambda spec: [spec, *generate_specs(rng, 1, vocabulary_size)],
    )
    return [result for spec in trace for result in (rng.choice(edits)(spec) if rng.random() < rate else [spec])]


def change_arguments(trace):
    return [(tool, f"{text} again", result, outcome) for tool, text, result, outcome in trace]


# The keys are random seeds.
TRANSFORMS = {
    "edits": lambda rng, a, vocabulary_size: apply_random_edits(rng, a, vocabulary_size),
    "heavy edits": lambda rng, a, vocabulary_size: apply_random_edits(rng, a, vocabulary_size, 0.3),
    "unrelated": lambda rng, a, vocabulary_size: generate_specs(rng, len(a), vocabulary_size),
    "shorter": lambda rng, a, vocabulary_size: generate_specs(rng, len(a) // 3, vocabulary_size),
    "long insertion": lambda rng, a, vocabulary_size: (
        generate_specs(rng, len(a) // 2, vocabulary_size) + apply_random_edits(rng, a, vocabulary_size)
    ),
    "rotated": lambda rng, a, vocabulary_size: apply_random_edits(
        rng, a[len(a) // 3 :] + a[: len(a) // 3], vocabulary_size
    ),
    "shifted with changed arguments": lambda rng, a, vocabulary_size: (
        change_arguments(a[len(a) // 8 :]) + generate_specs(rng, len(a) // 8, vocabulary_size)
    ),
    "moved block with changed arguments": lambda rng, a, vocabulary_size: (
        a[len(a) * 2 // 5 :] + change_arguments(a[: len(a) * 2 // 5])
    ),
}


@given(trace_specs, trace_specs)
def test_alignment_is_optimal(a, b):
    a, b = normalize_specs(a, b)
    assert validate_and_score(a, b, align.align_calls(a, b)) == compute_optimal_score(a, b)
    if a and b:
        assert validate_and_score(a, b, align_numpy.align_with_numpy(a, b)) == compute_optimal_score(a, b)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("vocabulary_size", [3, 500])
def test_alignment_is_optimal_across_row_blocks(transform, vocabulary_size):
    rng = random.Random(transform)
    specs_a = generate_specs(rng, 150, vocabulary_size)
    a, b = normalize_specs(specs_a, TRANSFORMS[transform](rng, specs_a, vocabulary_size))
    assert validate_and_score(a, b, align.align_calls(a, b)) == compute_optimal_score(a, b)


def test_alignment_is_optimal_for_1000_calls():
    rng = random.Random(1)
    specs_a = generate_specs(rng, 1000, 20)
    a, b = normalize_specs(specs_a, apply_random_edits(rng, specs_a, 20)[:1000])
    assert validate_and_score(a, b, align.align_calls(a, b)) == compute_optimal_score(a, b)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("vocabulary_size", [2, 40, 5000])
def test_heuristics_score_within_one_percent_of_optimum(transform, vocabulary_size, monkeypatch):
    rng = random.Random(f"{transform}{vocabulary_size}")
    specs_a = generate_specs(rng, 2000, vocabulary_size)
    a, b = normalize_specs(specs_a, TRANSFORMS[transform](rng, specs_a, vocabulary_size))
    optimal_score = validate_and_score(a, b, align_numpy.align_with_numpy(a, b))
    assert validate_and_score(a, b, align.align_calls(a, b)) >= 0.99 * optimal_score
    # The banded search, scaled down to this size.
    for name, value in {"MAX_FULL_SEARCH_CELLS": 300_000, "BAND_RADIUS": 100, "MAX_SAMPLED_CALLS": 500}.items():
        monkeypatch.setattr(align_numpy, name, value)
    assert validate_and_score(a, b, align_numpy.align_with_numpy(a, b)) >= 0.99 * optimal_score


@given(step_specs, step_specs)
def test_swapping_runs_swaps_missing_and_added_counts(a, b):
    a, b = build_run_from_steps(a), build_run_from_steps(b)
    forward, backward = build_comparison(a, b, DEFAULT_SETTINGS), build_comparison(b, a, DEFAULT_SETTINGS)
    assert backward.counts == replace(forward.counts, missing=forward.counts.added, added=forward.counts.missing)
    assert backward.score == forward.score
    assert sorted(row.a.index for row in forward.rows if row.a) == list(range(len(a.trace)))
    assert sorted(row.b.index for row in forward.rows if row.b) == list(range(len(b.trace)))


def test_early_insertion_in_long_run_is_one_added_row():
    commands = [build_bash_call(f"step {number % 7}") for number in range(3000)]
    rows = list_row_statuses(commands, [commands[0], build_read_call("notes"), *commands[1:]])
    assert rows == ["same", "added"] + ["same"] * 2999


def test_alignment_pairs_calls_with_most_similar_arguments():
    a = [build_bash_call("pytest tests/test_calc.py -q")]
    assert list_row_statuses(
        a, [build_bash_call("ls"), build_bash_call("pytest tests/test_calc.py -x"), build_bash_call("pwd")]
    ) == ["added", "args", "added"]


def test_calls_to_different_tools_are_not_paired():
    assert list_row_statuses([build_read_call("f")], [build_call("read_image", {"file_path": "f"})]) == [
        "missing",
        "added",
    ]


@pytest.mark.parametrize(
    ("first", "second", "commutative"),
    [
        (build_read_call("a"), build_read_call("b"), True),
        (build_write_call("a", "1"), build_write_call("b", "2"), True),
        (build_write_call("a", "1"), build_read_call("b"), True),
        (build_bash_call("git status 2>&1 | head"), build_bash_call("ls && cat a"), True),
        (build_call("mcp__web__search", {"q": 1}), build_call("mcp__web__search", {"q": 2}), True),
        (build_call("subagent", {"prompt": "x"}), build_call("subagent", {"prompt": "y"}), True),
        (build_write_call("a", "1"), build_write_call("/a/proj/a", "2"), False),
        (build_write_call("a", "1"), build_read_call("a"), False),
        (build_write_call("a", "1"), build_bash_call("cat a"), False),
        (build_bash_call("echo 1 > a"), build_bash_call("cat a"), False),
        (build_bash_call("make"), build_bash_call("make test"), False),
        (build_call("deploy"), build_call("notify"), False),
    ],
)
def test_order_within_step_is_significant_only_for_conflicting_calls(first, second, commutative):
    step_calls = [replace(call, step=1) for call in (first, second)]
    assert (list_row_statuses(step_calls, step_calls[::-1]) == ["same", "same"]) == commutative


def test_order_across_steps_is_significant():
    assert list_row_statuses(
        [build_read_call("a"), build_read_call("b")], [build_read_call("b"), build_read_call("a")]
    ) != ["same", "same"]


def test_changed_call_in_shuffled_step_is_one_row():
    a = [build_read_call("a.py", step=1), build_read_call("m", step=1), build_read_call("n", step=1)]
    b = [build_read_call("n", step=1), build_read_call("z.py", step=1), build_read_call("m", step=1)]
    assert sorted(list_row_statuses(a, b)) == ["args", "same", "same"]


@given(st.lists(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=5), max_size=6), st.randoms())
def test_reads_shuffled_within_steps_have_status_same(steps, rng):
    steps = [[("read", name, "", "ok") for name in step] for step in steps]
    shuffled = [rng.sample(step, len(step)) for step in steps]
    assert set(list_row_statuses(build_run_from_steps(steps), build_run_from_steps(shuffled))) <= {"same"}


def test_parallel_reads_match_sequential_reads():
    rng = random.Random(0)
    steps = [[("read", f"src/{step}/{n}.py", "", "ok") for n in rng.sample(range(9), 4)] for step in range(400)]
    sequential_steps = [[spec] for step in steps for spec in rng.sample(step, 4)]
    assert set(list_row_statuses(build_run_from_steps(steps), build_run_from_steps(sequential_steps))) == {"same"}


@pytest.mark.parametrize("call_count", [60, 1500])
def test_calls_match_despite_different_step_grouping(call_count):
    calls = generate_specs(random.Random(0), call_count, 5000)

    def build_three_call_steps(trace):
        return build_run_from_steps([trace[start : start + 3] for start in range(0, len(trace), 3)])

    counts = build_comparison(build_three_call_steps(calls), build_three_call_steps(calls[1:]), DEFAULT_SETTINGS).counts
    assert (counts.same, counts.missing) == (call_count - 1, 1)


def test_nested_calls_align_under_their_parents():
    def build_subagent_calls(name, *commands):
        parent = build_call("subagent", {"prompt": name})
        return [parent, *(build_bash_call(command, parent=parent.call_id) for command in commands)]

    a = build_run(
        *build_subagent_calls("build", "make"), *build_subagent_calls("test"), *build_subagent_calls("lint", "ruff")
    )
    b = build_run(*build_subagent_calls("build"), *build_subagent_calls("test", "make"))
    assert [(row.status, row.name, row.depth, row.parent) for row in build_comparison(a, b, DEFAULT_SETTINGS).rows] == [
        ("same", "subagent", 0, None),
        ("missing", "bash", 1, 0),
        ("same", "subagent", 0, None),
        ("added", "bash", 1, 2),
        ("missing", "subagent", 0, None),
        ("missing", "bash", 1, 4),
    ]


def test_nesting_depth_may_exceed_recursion_limit():
    chain = [build_call("subagent", call_id=f"c{n}", parent=f"c{n - 1}") for n in range(3000)]
    assert build_comparison(build_run(*chain), build_run(*chain), DEFAULT_SETTINGS).rows[-1].depth == 2999


def test_comparison_rejects_run_above_max_calls():
    with pytest.raises(LimitExceededError, match="limit of 100,000 per run"):
        build_comparison(
            build_run(*[build_bash_call("ls")] * (normalized_calls.MAX_CALLS + 1)), build_run(), DEFAULT_SETTINGS
        )


def test_code_mode_calls_align_with_direct_calls():
    program = build_call("run_code", {"code": "x"})
    nested_fields = {"parent": program.call_id, "step": program.step}
    code_mode_calls = [
        program,
        build_read_call("a", **nested_fields),
        build_bash_call("test", outcome="exit", **nested_fields),
    ]
    direct_calls = [build_read_call("a"), build_bash_call("test")]
    assert list_row_statuses(direct_calls, code_mode_calls) == ["added", "same", "flip"]
    assert list_row_statuses(code_mode_calls, direct_calls) == ["missing", "same", "flip"]
    assert "same" not in list_row_statuses(direct_calls, [*code_mode_calls, build_call("glob")])
