"""Normalization removes noise from calls and preserves real differences."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.compare.comparison import build_comparison
from agent_lab_sidecar.compare.normalization import Normalizer, compute_call_identity
from agent_lab_sidecar.records.run import Subagent
from agent_lab_sidecar.records.settings import CompareSettings
from tests.compare.helpers import (
    DEFAULT_SETTINGS,
    build_bash_call,
    build_read_call,
    build_write_call,
    list_row_statuses,
)
from tests.support.builders import build_call, build_run

FIRST_UUID, SECOND_UUID = "cb185287-5ec9-4940-9c69-228b1246a53f", "0ec55078-2d11-48ac-89d2-30de40b83d38"


def test_results_are_compared_in_full():
    assert list_row_statuses(
        [build_bash_call("x", "a" * 3000 + "1" + "z" * 99)], [build_bash_call("x", "a" * 3000 + "2" + "z" * 99)]
    ) == ["result"]


def test_flip_row_lists_changed_keys():
    (row,) = build_comparison(
        build_run(build_bash_call("make")), build_run(build_bash_call("make all", outcome="exit")), DEFAULT_SETTINGS
    ).rows
    assert (row.status, row.changed_keys) == ("flip", ("command",))


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [("ok", outcome, "flip") for outcome in ("exit", "error", "denied", "aborted")]
    + [("ok", "pending", "result"), ("exit", "denied", "result"), ("exit", "exit", "same")],
)
def test_outcome_pair_determines_row_status(first, second, status):
    assert list_row_statuses([build_bash_call("x", outcome=first)], [build_bash_call("x", outcome=second)]) == [status]


def test_different_exit_codes_give_status_result():
    assert list_row_statuses(
        [build_bash_call("x", "", "exit", exit_code=1)], [build_bash_call("x", "", "exit", exit_code=2)]
    ) == ["result"]


@pytest.mark.parametrize(
    ("tool", "first", "second", "status"),
    [
        ("bash", {"command": "ls", "description": "List"}, {"description": "Look", "command": "ls"}, "same"),
        ("write", {"content": "x", "justification": "a"}, {"content": "x"}, "same"),
        ("subagent", {"prompt": "Go. \r\nNow", "description": "a"}, {"prompt": "Go.\nNow", "description": "b"}, "same"),
        ("workflow", {"meta": {"name": "w", "description": "a"}}, {"meta": {"name": "w", "description": "b"}}, "same"),
        ("create_issue", {"description": "a"}, {"description": "b"}, "args"),
        ("bash", {"command": "ls"}, {"command": "ls", "sandbox_permissions": "danger-full-access"}, "args"),
        ("bash", {"command": "ls"}, {"command": "ls\n", "workdir": "/a/proj", "run_in_background": False}, "same"),
        ("bash", {"command": "ls"}, {"command": "ls", "workdir": "docs"}, "args"),
        ("bash", {"command": "cat >f <<E\na \nE"}, {"command": "cat >f <<E\na\nE"}, "args"),
        ("write", {"content": "a\r\n"}, {"content": "a\n"}, "args"),
        ("edit", {"new_string": "a "}, {"new_string": "a"}, "args"),
        ("write", {"content": "1 passed in 0.1s"}, {"content": "1 passed in 0.2s"}, "args"),
        ("read", {"file_path": "calc.py"}, {"file_path": "/a/proj/calc.py"}, "same"),
        ("read", {"file_path": "./src//calc.py"}, {"file_path": "src/calc.py"}, "same"),
        ("read", {"file_path": "f"}, {"file_path": "/a/proj2/f"}, "args"),
        ("read", {"file_path": "f"}, {"file_path": "../f"}, "args"),
        ("grep", {"pattern": "x"}, {"pattern": "x", "path": "."}, "same"),
        ("other", {"n": 1}, {"n": 1.0}, "same"),
        ("other", {"n": 1}, {"n": True}, "args"),
        ("other", {"n": 1}, {"n": "1"}, "args"),
        ("other", "{not json", "{not json either", "args"),
        ("interrupt_agent", {"agent_id": FIRST_UUID}, {"agent_id": SECOND_UUID}, "same"),
        ("delete_user", {"id": FIRST_UUID}, {"id": SECOND_UUID}, "args"),
    ],
)
def test_argument_normalization_removes_only_noise(tool, first, second, status):
    assert list_row_statuses([build_call(tool, first)], [build_call(tool, second)]) == [status]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a \r\nb\t\n\n", "a\nb"),
        ("started background job bash-0123456789abcdef", "started background job bash-fedcba9876543210"),
        ("started background job bash-1", "started background job bash-2"),
        ("bash-0123456789abcdef [bash] running", "bash-fedcba9876543210 [bash] running"),
        (f"started subagent {FIRST_UUID}", f"started subagent {SECOND_UUID}"),
        (
            "result stored at: /tmp/dsh-spill-hoYu9r/session-d50e7417e4c0/3b381db0ab3c-bash.txt. Use read",
            r"result stored at: C:\Li Na\dsh-spill-Ab12Cd\session-0123456789ab\9a013081e196-bash.txt. Use read",
        ),
        (
            "[output truncated; full output: /tmp/dsh-subprocess-T3SDA8/dsh-subprocess-196-1-7640739c1751-stdout.log]",
            "[output truncated; full output: /var/dsh-subprocess-x1Y2z3/dsh-subprocess-77-12-0123456789ab-stdout.log]",
        ),
        ("3 passed in 0.42s", "3 passed in 11.07s"),
        ("====== 1 failed, 2 passed in 0.42s ======", "===== 1 failed, 2 passed in 71.20s (0:01:11) ====="),
        ("Ran 3 tests in 0.001s\n\nOK", "Ran 3 tests in 0.012s\n\nOK"),
        ("test result: ok. 2 passed; finished in 0.00s", "test result: ok. 2 passed; finished in 0.31s"),
        ("--- PASS: TestAdd (0.00s)\nok  \tcalc\t0.012s", "--- PASS: TestAdd (0.10s)\nok  \tcalc\t0.5s"),
        ("  ✓ adds (5 ms)\nTime:        1.2 s", "  ✓ adds (12 ms)\nTime:        0.9 s, estimated 2 s"),
        ("  ✓ adds (5 ms)", "  ✓ adds"),
        (
            "   Start at  10:01:02\n   Duration  310ms (setup 0ms)",
            "   Start at  11:00:00\n   Duration  1.2s (setup 3ms)",
        ),
        ("  3 passing (12ms)", "  3 passing (1s)"),
        ("ℹ duration_ms 45.1", "ℹ duration_ms 50.77"),
    ],
)
def test_result_normalization_removes_noise(first, second):
    assert list_row_statuses([build_bash_call("x", first)], [build_bash_call("x", second)]) == ["same"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("3 passed in 0.42s", "2 passed in 0.42s"),
        ("Ran 3 tests in 0.1s", "Ran 2 tests in 0.1s"),
        ("Request failed, retrying in 5s", "Request failed, retrying in 30s"),
        ("timeout = 5s", "timeout = 30s"),
        ("Duration: 30s", "Duration: 45s"),
        ("Time: 10:00", "Time: 11:00"),
        (f"order {FIRST_UUID}", f"order {SECOND_UUID}"),
        ("  a", "a"),
        ("a\n\nb", "a\nb"),
    ],
)
def test_result_normalization_preserves_real_changes(first, second):
    assert list_row_statuses([build_bash_call("x", first)], [build_bash_call("x", second)]) == ["result"]


def test_duration_in_file_content_is_preserved():
    assert list_row_statuses([build_read_call("f", "3 passed in 1s")], [build_read_call("f", "3 passed in 2s")]) == [
        "result"
    ]


def test_subagent_session_id_is_normalized_in_any_result():
    a, b = (
        build_run(build_bash_call("x", f"see {session_id}"), subagents=(Subagent(session_id, None),))
        for session_id in (FIRST_UUID, SECOND_UUID)
    )
    assert list_row_statuses(a, b) == ["same"]


def test_job_id_is_replaced_with_its_command():
    def build_job_calls(killed_command, digit):
        jobs = {"serve": f"bash-{digit * 16}", "watch": f"bash-{digit * 15}f"}
        start_calls = [build_bash_call(command, f"started background job {job}") for command, job in jobs.items()]
        return [*start_calls, build_call("job_kill", {"job_id": jobs[killed_command]})]

    assert list_row_statuses(build_job_calls("serve", "1"), build_job_calls("serve", "2")) == ["same"] * 3
    assert list_row_statuses(build_job_calls("serve", "1"), build_job_calls("watch", "2")) == ["same", "same", "args"]


@pytest.mark.parametrize(
    ("cwd", "text", "expected"),
    [
        ("/a/proj", "cd /a/proj && cat '/a/proj/f' in /a/proj.", "cd <cwd> && cat '<cwd>/f' in <cwd>."),
        ("/a/proj/", "file:///a/proj/f 请看/a/proj中的文件", "file://<cwd>/f 请看<cwd>中的文件"),
        ("/a/proj", "/a/proj2/f /a/proj.bak /a/proj-x /x/a/proj/f /a/proj副本/f /a/Proj/f", None),
        ("/a/proj", r"C:\a\proj\f C:/a/proj/f", "<cwd>/f <cwd>/f"),
        (r"C:\a\proj", r"C:\a\proj\src\f c:/A/proj/src/f C:\\a\\proj\\f", "<cwd>/src/f <cwd>/src/f <cwd>/f"),
        (r"C:\a\proj", r"D:\a\proj\f C:\a\proj2\f", None),
        ("/var/w", "/private/var/w/f", "<cwd>/f"),
        ("/a/c++ (1)", "/a/c++ (1)/f", "<cwd>/f"),
        ("/", "/etc/hosts", None),
        (None, "/etc/hosts", None),
    ],
)
def test_working_directory_is_replaced_with_placeholder(cwd, text, expected):
    assert Normalizer(DEFAULT_SETTINGS, cwd).normalize_text(text) == (expected or text)


def test_replay_in_working_copy_equals_its_baseline():
    def build_run_in_directory(cwd):
        calls = [
            build_read_call(f"{cwd}/f", f"<path>{cwd}/f</path>"),
            build_write_call("g", f"{cwd}/f"),
            build_read_call("notes", "see /a/proj/f"),
        ]
        return build_run(*calls, cwd=cwd, prompt=f"Fix {cwd}/f. \r\nNow.", final_text=f"Fixed {cwd}/f.")

    comparison = build_comparison(
        build_run_in_directory("/a/proj"), build_run_in_directory("/store/replays/1/workspace"), DEFAULT_SETTINGS
    )
    assert (comparison.score, comparison.prompt.same, comparison.final_text.same) == (100, True, True)


def test_relative_paths_resolve_against_changed_working_directory():
    change_directory = build_call("working_directory", {"cd": "docs"}, "/a/proj/docs")
    assert list_row_statuses(
        [change_directory, build_read_call("f")], [change_directory, build_read_call("/a/proj/docs/f")]
    ) == [
        "same",
        "same",
    ]
    assert list_row_statuses(
        [change_directory, build_read_call("f")], [change_directory, build_read_call("/a/proj/f")]
    ) == ["same", "args"]


def test_configured_masks_and_ignored_arguments_are_applied():
    settings = CompareSettings(masks=(r"pid \d+", "x*"), ignore_args=("nonce", "fetch.stamp"))
    a = [
        build_bash_call("kill pid 1", "pid 1"),
        build_call("fetch", {"stamp": 1, "nonce": 1}),
        build_call("store", {"stamp": 1}),
    ]
    b = [build_bash_call("kill pid 2", "pid 2"), build_call("fetch", {"stamp": 2}), build_call("store", {"stamp": 2})]
    assert list_row_statuses(a, b, settings) == ["same", "same", "args"]
    assert list_row_statuses(a, b) == ["args"] * 3


@pytest.mark.parametrize(
    ("mask", "expected_text"), [("(", "not a valid regular expression"), ("(a|aa)+$", "timed out after 0.5 s")]
)
def test_invalid_mask_error_names_the_pattern(mask, expected_text):
    with pytest.raises(InvalidInputError, match=expected_text) as error_info:
        list_row_statuses([build_bash_call("a" * 60 + "!")], [], CompareSettings(masks=(mask,)))
    assert repr(mask) in error_info.value.message


def test_identity_matches_a_live_call_to_a_recorded_one():
    recorded = compute_call_identity("read", {"file_path": "/a/proj/f", "limit": 5}, "/a/proj", DEFAULT_SETTINGS)
    assert recorded == compute_call_identity("read", {"limit": 5, "file_path": "f"}, "/copy", DEFAULT_SETTINGS)
    assert recorded != compute_call_identity("read", {"limit": 6, "file_path": "f"}, "/copy", DEFAULT_SETTINGS)


@given(st.integers(0, 120))
def test_v04_truncation_at_any_length_is_not_a_difference(length):
    def build_args_and_result(cwd):
        return {
            "file_path": f"{cwd}/f",
            "n": 12345,
            "content": f'中"😀\n{cwd}/g\\ end',
        }, f"1 \n{cwd}/f\n2 passed in 1.5s"

    args, result = build_args_and_result("/old/my proj")
    truncated_call = build_call(
        "tool", json.dumps(args)[:length], result[:length], args_truncated=True, result_truncated=True
    )
    assert list_row_statuses(
        build_run(truncated_call, cwd="/old/my proj"), build_run(build_call("tool", *build_args_and_result("/a/proj")))
    ) == ["same"]


def test_change_before_truncation_point_is_reported():
    truncated_call = build_call(
        "write", '{"file_path": "f", "content": "abc', "one\ntw", args_truncated=True, result_truncated=True
    )
    assert list_row_statuses([truncated_call], [build_write_call("f", "abXdef", result="one\ntwo")]) == ["args"]
    assert list_row_statuses([truncated_call], [build_write_call("g", "abcdef", result="one\ntwo")]) == ["args"]
    assert list_row_statuses([truncated_call], [build_write_call("f", "abcdef", result="one\nthree")]) == ["result"]
    assert list_row_statuses([truncated_call], [build_write_call("f", "abcdef", result="one")]) == ["result"]


@pytest.mark.parametrize("tool", ["read", "write", "edit", "glob", "grep", "web_fetch"])
@pytest.mark.parametrize("key", ["description", "justification"])
def test_commentary_arguments_of_built_in_tools_are_ignored(tool, key):
    assert list_row_statuses([build_call(tool, {key: "Look."})], [build_call(tool, {key: "See."})]) == ["same"]


@pytest.mark.parametrize(
    "line",
    [
        "  {count} passed ({time}s)",
        "Ran {count} tests across 1 file. [{time}ms]",
        "[INFO] Tests run: {count}, Failures: 0, Time elapsed: {time} s -- in CalcTest",
        "Passed!  - Failed: 0, Passed: {count}, Duration: {time} ms - calc.dll",
        "{count} tests in {time}s",
    ],
)
def test_runner_summary_ignores_duration_but_not_test_count(line):
    original, slower, fewer_tests = (
        [build_bash_call("t", line.format(count=count, time=time))] for count, time in ((3, 1.2), (3, 4.5), (2, 1.2))
    )
    assert (list_row_statuses(original, slower), list_row_statuses(original, fewer_tests)) == (["same"], ["result"])


def test_equal_paths_differ_if_only_one_is_in_its_working_directory():
    calls = [build_read_call("/work/one/f"), build_read_call("/work/one/f")]
    assert list_row_statuses(build_run(*calls, cwd="/work/one"), build_run(*calls, cwd="/work/two")) == ["args", "args"]
    assert list_row_statuses(build_run(*calls, cwd="/work/one"), build_run(*calls, cwd="/work/one")) == ["same", "same"]


@pytest.mark.parametrize("root", ["/home/a/repo", "/store/replays/job/workspace"])
def test_paths_in_a_sibling_package_are_relative_to_the_working_directory(root):
    normalizer = Normalizer(DEFAULT_SETTINGS, f"{root}/packages/app", subdirectory="packages/app")
    text = f"{root}/packages/app/a.js imports {root}/packages/lib/b.js, not /x{root}"
    assert normalizer.normalize_text(text) == f"<cwd>/a.js imports <cwd>/../../packages/lib/b.js, not /x{root}"
