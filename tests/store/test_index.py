import errno
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.checks.tools import NoTool
from agent_lab_sidecar.common.errors import StoreError
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.tasks.matrix import build_matrix
from agent_lab_sidecar.tasks.operations import read_task_checks, save_checks
from tests.support.builders import build_call, build_run

WRITER_SCRIPT = """
import sys
from msgspec.structs import replace
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.tasks.matrix import build_matrix

store = Store()
template = store.read_run(sys.argv[1])
for number in range(30):
    name = f"run-{sys.argv[2]}-{number}"
    store.write_run(replace(template, id=name, session=replace(template.session, id=name)))
    assert not build_matrix(RunIndex(store)).problems
"""


def write_runs(store, *runs):
    """Write `runs`, then wait until their file signatures are stable."""
    for run in runs:
        store.write_run(run)
    time.sleep(0.03)
    return runs


def list_run_ids(index):
    return [run.id for run in index.list_summaries()]


@pytest.fixture
def read_run_ids(monkeypatch):
    run_ids, read_run = [], Store.read_run
    monkeypatch.setattr(Store, "read_run", lambda self, run_id: run_ids.append(run_id) or read_run(self, run_id))
    return run_ids


def test_index_creates_no_files_in_an_empty_store(store):
    assert build_matrix(RunIndex(store)).tasks == []
    assert not store.root.exists()


def test_index_detects_external_edits_and_removals(store):
    first, second = write_runs(store, build_run(title="aaa"), build_run())
    index, path = RunIndex(store), store.get_run_path(first.id)
    assert list_run_ids(index) == [second.id, first.id]
    original_status = path.stat()
    path.write_text(path.read_text().replace("aaa", "bbb"))
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    store.remove_run(second.id)
    for listing in (RunIndex(store).get_task_listing(first.task_key), index.get_listing()):
        assert [summary.title for summary in listing.runs] == ["bbb"]


def test_index_detects_edits_within_one_clock_tick(store):
    (run,) = write_runs(store, build_run(title="t000"))
    index, path = RunIndex(store), store.get_run_path(run.id)
    text = path.read_text()
    for number in range(50):
        path.write_text(text.replace("t000", f"t{number:03}"))
        assert index.list_summaries()[0].title == f"t{number:03}"


def test_new_index_reads_only_changed_files(store, read_run_ids):
    task_run, _ = write_runs(store, build_run(), build_run(prompt="Other."))
    RunIndex(store).list_summaries()
    read_run_ids.clear()
    assert [run.id for run in RunIndex(store).get_task_listing(task_run.task_key).runs] == [task_run.id]
    (new_run,) = write_runs(store, build_run())
    assert RunIndex(store).get_task_listing(task_run.task_key).by_task[task_run.task_key][0].id == new_run.id
    assert read_run_ids == [new_run.id]


def test_run_is_superseded_only_while_its_continuation_exists(store):
    earlier = build_run(build_call("read"), reason=None)
    continuation = build_run(*earlier.trace, build_call("edit"), session=earlier.session, task_key="task-other")
    same_id_run = build_run(build_call("bash"), session=earlier.session)
    index = RunIndex(store)

    def get_superseded_ids():
        superseded_ids = {run.id for run in index.list_summaries() if run.superseded}
        assert superseded_ids == {
            run.id for run in RunIndex(store).get_task_listing(earlier.task_key).runs if run.superseded
        }
        return superseded_ids

    write_runs(store, earlier, same_id_run)
    assert get_superseded_ids() == set()
    write_runs(store, continuation)
    assert get_superseded_ids() == {earlier.id}
    store.remove_run(continuation.id)
    assert get_superseded_ids() == set()


def test_unreadable_files_are_problems_until_repaired(store):
    valid, conflicted, newer = write_runs(store, build_run(), build_run(), build_run(format=2))
    text = store.get_run_path(conflicted.id).read_text()
    store.get_run_path(conflicted.id).write_text(text.replace(' "title"', '<<<<<<< HEAD\n "title"'))
    shutil.copy(store.get_run_path(valid.id), store.runs_directory / "run-copy.json")
    shutil.copy(store.get_run_path(valid.id), store.runs_directory / "副本 (1).json")
    (store.runs_directory / "directory.json").mkdir()
    (store.runs_directory / "link.json").symlink_to("missing")
    for ignored in ("._run-1.json", "README.md", f"{valid.id}.json.orig"):
        (store.runs_directory / ignored).write_text("x")
    index = RunIndex(store)
    problems = {os.path.basename(problem.path)[:-5]: problem for problem in index.get_listing().problems}
    assert list_run_ids(index) == [valid.id]
    assert set(problems) == {conflicted.id, newer.id, "run-copy", "副本 (1)", "directory", "link"}
    assert problems[newer.id].remedy == "Upgrade Agent Lab."
    assert [name for name, problem in problems.items() if problem.message.count(problem.path) != 1] == []
    assert problems["run-copy"].message.code == "store.misnamed-run-file"
    assert problems[conflicted.id].task_key == conflicted.task_key
    store.get_run_path(conflicted.id).write_text(text)
    assert list_run_ids(index) == [conflicted.id, valid.id]
    assert len(index.get_listing().problems) == 5


def test_deleted_or_corrupt_index_does_not_change_results(store):
    runs = write_runs(store, *(build_run(*[build_call("bash")] * (n % 2), prompt=f"Task {n % 3}") for n in range(30)))
    index, path, key = RunIndex(store), store.root / "index.sqlite", runs[0].task_key
    save_checks(index, key, [NoTool()], read_task_checks(index, key).revision)
    time.sleep(0.03)
    expected, task_runs = build_matrix(index), index.get_listing().by_task[key]
    original, generator = path.read_bytes(), random.Random(1)
    damaged = [b"", b"garbage" * 999, original[: len(original) // 2], original.replace(b"failed", b"passed")]
    for offset in generator.sample(range(len(original)), 60):
        damaged.append(original[:offset] + generator.randbytes(40) + original[offset + 40 :])
    for data in damaged:
        path.write_bytes(data)
        assert RunIndex(store).get_task_listing(key).by_task[key] == task_runs
        path.write_bytes(data)
        assert build_matrix(RunIndex(store)) == expected
    path.unlink(missing_ok=True)
    (new_run,) = write_runs(store, build_run())
    assert list_run_ids(index) == list_run_ids(RunIndex(store)) == [new_run.id, *(run.id for run in reversed(runs))]


def test_corrupt_index_is_rebuilt(store, read_run_ids):
    write_runs(store, build_run())
    (store.root / "index.sqlite").write_bytes(b"garbage" * 999)
    assert list_run_ids(RunIndex(store)) == list_run_ids(RunIndex(store)) == read_run_ids
    assert os.name == "nt" or (store.root / "index.sqlite").stat().st_mode & 0o077 == 0


def test_locked_index_is_bypassed(store):
    write_runs(store, build_run())
    index = RunIndex(store)
    index.list_summaries()
    write_runs(store, build_run())
    with closing(sqlite3.connect(store.root / "index.sqlite", isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        assert len(list_run_ids(index)) == 2
    assert list_run_ids(RunIndex(store)) == list_run_ids(index)


@pytest.mark.skipif(os.name == "nt" or os.geteuid() == 0, reason="file permissions do not restrict this user")
@pytest.mark.parametrize("indexed", [False, True])
def test_read_only_store_allows_queries_and_rejects_edits(store, cli, indexed):
    write_runs(store, build_run())
    if indexed:
        RunIndex(store).list_summaries()
    (run,) = write_runs(store, build_run(reason="aborted"))
    paths = [store.root, *store.root.rglob("*")]
    for path in paths:
        path.chmod(0o500)
    try:
        assert cli("check", "--task", run.task_key, "--variant", run.variant).exit_code == 1
        assert cli("matrix", "--json").json["tasks"][0]["cells"][run.variant]["total"] == 2
        result = cli("rm", run.id)
        assert (result.exit_code, "Permission denied" in result.stderr) == (2, True)
    finally:
        for path in paths:
            path.chmod(0o700)


def test_full_disk_preserves_the_previous_checks(store, monkeypatch):
    index = RunIndex(store)
    saved = save_checks(index, "task-a", [NoTool()], read_task_checks(index, "task-a").revision)

    def raise_no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(StoreError, match="No space left"):
        save_checks(index, "task-a", [], saved.revision)
    assert read_task_checks(index, "task-a") == saved
    assert os.listdir(store.checks_directory) == ["task-a.json"]


@pytest.mark.skipif(os.name == "nt", reason="requires RLIMIT_FSIZE")
def test_gate_returns_a_verdict_when_the_index_cannot_grow(store):
    _, run = write_runs(store, build_run(), build_run(reason="aborted"))
    script = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (5000, 5000)); import agent_lab_sidecar.__main__"
    command = [sys.executable, "-B", "-c", script, "check", "--task", run.task_key, "--variant", run.variant]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert len(list_run_ids(RunIndex(store))) == 2


def test_processes_and_threads_write_and_read_concurrently(store):
    (template,) = write_runs(store, build_run())
    index = RunIndex(store)
    save_checks(index, template.task_key, [NoTool()], read_task_checks(index, template.task_key).revision)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, template.id, name]) for name in "ab"]

    def write_and_find(number):
        name = f"run-thread-{number}"
        store.write_run(replace(template, id=name, session=replace(template.session, id=name)))
        return name in list_run_ids(index) and not build_matrix(index).problems

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_find, range(60)))
    assert [writer.wait() for writer in writers] == [0, 0]
    for reader in (index, RunIndex(store)):
        assert build_matrix(reader).tasks[0].cells[template.variant].passed == 121


def test_large_run_is_read_back_only_after_its_file_changes(store, read_run_ids):
    (large,) = write_runs(store, build_run(build_call("read", result="x" * 5_000_000), title="aaa"))
    index, path = RunIndex(store), store.get_run_path(large.id)
    summaries = index.list_summaries()
    assert read_run_ids == []
    assert summaries == [Store(store.root).read_summary(large.id)]
    original_status = path.stat()
    path.write_text(path.read_text().replace("aaa", "bbb"))
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert [run.title for run in index.list_summaries()] == ["bbb"]
