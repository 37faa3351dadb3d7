"""Comparison of stored runs, and the `compare` command."""

import os
import sys

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.common.errors import InvalidInputError, NotFoundError
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.records.run import Fingerprint
from agent_lab_sidecar.runs.comparison import MAX_FILE_BYTES, MAX_REPEATS, compare_runs, get_file_diff, get_row_detail
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.index import RunIndex
from tests.compare.helpers import build_bash_call, build_read_call, get_diff_side, list_changed_parts
from tests.support.builders import build_call, build_run


@pytest.fixture
def index(store):
    return RunIndex(store)


@pytest.fixture
def save_run(store):
    def write_run(*calls, texts=None, **fields):
        run = build_run(*calls, **fields)
        store.write_run(run, texts or {})
        return run.id

    return write_run


@pytest.fixture
def save_run_with_files(store, save_run, tmp_path):
    """Store a run that started in an empty directory and ended with `files` and `links`."""

    def create_run(name, files, links=()):
        directory = tmp_path / name
        directory.mkdir()
        snapshots = SnapshotStore(store)
        start = snapshots.create(directory)
        for path, content in files.items():
            (directory / path).write_bytes(content)
        for path in links:
            os.symlink("../outside", directory / path)
        end = snapshots.create(directory)
        return save_run(files=RunFiles(start, end, snapshots.list_changes(start, end)))

    return create_run


def test_row_detail_contains_diffs_and_original_calls(index, save_run):
    a = save_run(build_call("bash", {"command": "pytest -q", "description": "Test"}, "3 passed in 0.4s"))
    b = save_run(
        build_read_call("f", "text"),
        build_call("bash", {"command": "pytest -x", "description": "Try"}, "2 passed in 0.9s"),
    )
    detail = get_row_detail(index, a, b, 0, 1)
    assert [argument.key for argument in detail.arguments] == ["command"]
    assert list_changed_parts(detail.result)[1] == ("added", ("", "2", " passed in <time>"))
    assert detail.b.result == "2 passed in 0.9s"

    raw = get_row_detail(index, a, b, 0, 1, raw=True)
    assert [argument.key for argument in raw.arguments] == ["command", "description"]
    assert get_diff_side(raw.result, "added") == "2 passed in 0.9s"

    one_sided = get_row_detail(index, a, b, None, 0)
    assert (one_sided.a, list_changed_parts(one_sided.result)) == (None, [("added", ("text",))])


@pytest.mark.parametrize(
    ("indexes", "error"), [((None, None), InvalidInputError), ((1, 0), NotFoundError), ((0, -1), NotFoundError)]
)
def test_row_detail_rejects_invalid_call_indexes(index, save_run, indexes, error):
    a = save_run(build_bash_call("ls"))
    with pytest.raises(error):
        get_row_detail(index, a, a, *indexes)


def test_comparison_reads_system_prompts_from_store(index, save_run):
    a, b = (
        save_run(fingerprint=Fingerprint("acme", "small", system_prompt_hash=word), texts={word: f"Be {word}."})
        for word in ("brief", "thorough")
    )
    assert get_diff_side(compare_runs(index, a, b).system_prompt, "added") == "Be thorough."


def test_baseline_variation_uses_only_passing_repeats_with_same_configuration(index, store, save_run):
    a, b = save_run(final_text="done"), save_run(build_bash_call("ls"))
    store.checks_directory.mkdir()
    checks = store.checks_directory / f"{store.read_run(a).task_key}.json"
    checks.write_text('[{"type": "final-contains", "text": "done"}]')
    save_run(build_bash_call("ls"), final_text="gave up")
    save_run(build_bash_call("ls"), final_text="done", reason="max-tokens")
    save_run(build_bash_call("ls"), final_text="done", variant="acme/large@high")
    save_run(
        build_bash_call("ls"),
        final_text="done",
        fingerprint=Fingerprint("acme", "small", "high", system_prompt_hash="new"),
    )
    comparison = compare_runs(index, a, b)
    assert (comparison.repeats, comparison.rows[0].is_baseline_variation) == ((), False)

    repeat = save_run(build_bash_call("ls"), final_text="done")
    comparison = compare_runs(index, a, b)
    assert (comparison.repeats, comparison.rows[0].is_baseline_variation) == ((repeat,), True)
    assert compare_runs(index, a, repeat).repeats == ()

    checks.write_text("{")
    comparison = compare_runs(index, a, b)
    assert not comparison.rows[0].is_baseline_variation
    assert comparison.notes[0].code == "runs.baseline-variation-unavailable"


def test_replay_counts_as_repeat_despite_different_approval_policy(index, save_run):
    with_approval, without_approval = (Fingerprint("acme", "small", approval=policy) for policy in ("ask", "never"))
    a, b, replay = (
        save_run(fingerprint=with_approval),
        save_run(build_bash_call("ls")),
        save_run(build_bash_call("ls"), fingerprint=without_approval),
    )
    assert compare_runs(index, a, b).repeats == (replay,)


def test_preview_of_long_path_includes_file_name(index, save_run):
    a = save_run(build_call("read", {"file_path": "deep/" * 200 + "calc.py"}))
    assert compare_runs(index, a, a).rows[0].a.preview.endswith("deep/calc.py")


def test_repeat_count_is_limited(index, save_run):
    run_ids = [save_run(build_bash_call(f"ls {number}")) for number in range(MAX_REPEATS + 4)]
    assert len(compare_runs(index, *run_ids[:2]).repeats) == MAX_REPEATS


def test_resulting_files_are_listed_diffed_and_masked(index, save_run_with_files, cli):
    large_content = b"x" * MAX_FILE_BYTES
    a = save_run_with_files(
        "a", {"same": b"1", "calc.py": b"a + b\n", "old": b"1", "image": b"\0\1", "big": large_content}
    )
    b = save_run_with_files(
        "b", {"same": b"1", "calc.py": b"a + b\r\nhunter2hunter2", "image": b"\0\2", "big": large_content + b"x"}
    )
    files = [(file.path, file.kind, file.by_b) for file in compare_runs(index, a, b).files]
    assert files == [(name, "changed", "added") for name in ("big", "calc.py", "image")] + [("old", "deleted", None)]

    masker = Masker(["hunter2hunter2"])
    added_text = get_diff_side(get_file_diff(index, a, b, "calc.py", masker).diff, "added")
    assert added_text.startswith("a + b\r\n")
    assert "hunter2" not in added_text
    assert [get_file_diff(index, a, b, name, masker).problem for name in ("image", "big")] == ["binary", "too-large"]
    assert get_file_diff(index, a, b, "old", masker).size_b is None
    with pytest.raises(NotFoundError):
        get_file_diff(index, a, b, "../a/same", masker)
    assert "+ a + b␍" in cli("compare", a, b, "--details").stdout


@pytest.mark.skipif(sys.platform == "win32", reason="creating a symlink requires privileges on Windows")
def test_symlink_outside_workspace_is_listed_but_not_followed(save_run_with_files, cli):
    result = cli("compare", save_run_with_files("a", {}), save_run_with_files("b", {}, links=["link"]), "--details")
    assert "link: only in B (added by B)\n    No diff: not-a-file" in result.stdout


def test_files_are_not_compared_without_end_snapshot(index, store, save_run, save_run_with_files):
    a = save_run_with_files("a", {"f": b"1"})
    run_with_missing_snapshot = replace(build_run(), files=RunFiles(end="0" * 32))
    store.write_run(run_with_missing_snapshot)
    for b in (save_run(), run_with_missing_snapshot.id):
        comparison = compare_runs(index, a, b)
        assert comparison.files is None
        assert comparison.notes[0].code == "runs.files-not-compared"


def test_compare_command_prints_rows_details_and_json(cli, save_run):
    a = save_run(build_read_call("calc.py"), build_bash_call("sh check.sh", "PASS in /a/proj"))
    b = save_run(
        build_read_call("calc.py"),
        build_bash_call("sh check.sh", "FAIL\x1b[2J", "exit"),
        build_bash_call("echo \x1b]0;x\x07"),
    )
    result = cli("compare", a, b)
    assert result.exit_code == 0
    assert "First divergence at row 2" in result.stdout
    assert "1 = same    read  calc.py\n  2 ! flip    bash  sh check.sh  [ok → exit]\n" in result.stdout
    assert "calc.py" not in cli("compare", a, b, "-d").stdout
    details = cli("compare", a, b, "--details").stdout
    assert "- PASS in <cwd>" in details
    assert "+ FAIL␛[2J" in details
    assert "\x1b" not in details
    assert "- PASS in /a/proj" in cli("compare", a, b, "--row", 2, "--raw").stdout

    output = cli("compare", a, b, "--json").json
    assert output["counts"] == {"same": 1, "args": 0, "result": 0, "flip": 1, "missing": 0, "added": 1}
    assert [row["status"] for row in output["rows"]] == ["same", "flip", "added"]


def test_compare_command_rejects_missing_run_and_row(cli, save_run):
    a = save_run()
    for args, cause in (((a, "run-none"), "Run run-none does not exist"), ((a, a, "--row", 1), "Row 1 does not exist")):
        result = cli("compare", *args)
        assert result.exit_code == 2
        assert cause in result.stderr


def test_compare_command_applies_masks_from_settings(cli, store, save_run):
    a, b = save_run(build_bash_call("date", "Monday")), save_run(build_bash_call("date", "Friday"))
    (store.root / "settings.toml").write_bytes(b"\xef\xbb\xbf[compare]\r\nmasks = ['\\w+day']\r\n")
    assert cli("compare", a, b, "--json").json["score"] == 100


def test_sample_recordings_of_one_session_have_no_differences(cli, shared_data):
    def import_sample(pattern):
        return cli("import", next(shared_data.glob(pattern)), "--json").json["runs"][0]["id"]

    for first, second in (
        ("public-logs/v0-workspace-edit-noseq.jsonl", "public-logs/v3-workspace-edit-migrated.jsonl.zstd"),
        ("public-logs/v0-code-mode.jsonl", "public-logs/v3-code-mode-migrated.jsonl"),
        ("js-plugin-store/runs/run-mb1k0a00-a1b2.json", "host-sessions/--srv-demo-success--"),
    ):
        rows = cli("compare", import_sample(first), import_sample(second), "--json").json["rows"]
        assert {row["status"] for row in rows} == {"same"}
