import os
import random
import time

import pytest

from agent_lab_sidecar.checks.base import EvidenceEntry
from agent_lab_sidecar.checks.files import CommandPasses, FileExists
from agent_lab_sidecar.grading.grader import store_evidence
from agent_lab_sidecar.isolation.caches import get_interpreter_directory, get_setup_cache
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import RunFiles, UserEdit
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.service.cleanup import collect_garbage
from agent_lab_sidecar.snapshots import gc
from agent_lab_sidecar.snapshots.database import get_database_path
from agent_lab_sidecar.snapshots.locks import open_locked_database
from agent_lab_sidecar.snapshots.turn_index import record_turn_snapshot
from agent_lab_sidecar.store.check_files import get_checks_path, write_checks
from agent_lab_sidecar.workspace import copy_state
from agent_lab_sidecar.workspace.copies import finalize_copy
from tests.support import builders
from tests.support.directories import commit_files, read_tree, run_git, write_files


def generate_random_bytes(seed):
    return random.Random(seed).randbytes(1_000_000)


@pytest.fixture
def collect_after_days(store, monkeypatch):
    """Runs the cleanup with the clock advanced by `days`."""

    def collect(days=15, dry_run=False, **options):
        now = time.time_ns() + int(days * 86_400e9)
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda: now)
            return collect_garbage(store, dry_run=dry_run, **options)

    monkeypatch.setattr(gc, "_sleep_between_batches", lambda: None)
    return collect


@pytest.fixture
def snapshot_ids(project, snapshots):
    write_files(project, {"shared": "in all"})
    return [snapshots.create(write_files(project, {"big": generate_random_bytes(n)})) for n in range(4)]


@pytest.fixture
def finished_trial(project, store, snapshots, make_copy):
    commit_files(project, {".gitignore": "dist", "a": "1", "dist/out": generate_random_bytes(9)})
    start = snapshots.create(project)
    copy, record = make_copy(start)
    run = builders.build_run(
        files=RunFiles(start, snapshots.create(copy), ()), replay=Replay("replay", "job", record, "completed")
    )
    finalize_copy(copy)
    store.write_run(run)
    return copy, run


def test_expired_snapshots_are_removed_unless_referenced(project, store, snapshots, snapshot_ids, collect_after_days):
    store.write_run(builders.build_run(files=RunFiles(start=snapshot_ids[0])))
    assert collect_after_days(13).snapshots_removed == 0
    before = read_tree(store.snapshots_directory)
    dry_run_report = collect_after_days(dry_run=True, pinned=[snapshot_ids[1]])
    assert read_tree(store.snapshots_directory) == before
    report = collect_after_days(pinned=[snapshot_ids[1]])
    assert [snapshots.exists(snapshot_id) for snapshot_id in snapshot_ids] == [True, True, False, False]
    assert dry_run_report.snapshots_removed == report.snapshots_removed == 2
    assert dry_run_report.freed_bytes == pytest.approx(report.freed_bytes, rel=0.05)
    assert get_database_path(store).stat().st_size == report.used_bytes < 2_300_000
    assert (snapshots.read_file(snapshot_ids[0], "big"), snapshots.read_file(snapshot_ids[1], "shared")) == (
        generate_random_bytes(0),
        b"in all",
    )
    assert snapshots.read_file(snapshots.create(project), "big") == generate_random_bytes(3)


def test_quota_removes_the_oldest_snapshots_after_the_grace_period(store, snapshots, snapshot_ids, collect_after_days):
    write_files(store.root, {"settings.toml": "[snapshots]\ncapMegabytes = 3"})
    assert collect_after_days(0).notes[0].code == "cleanup.over-quota"
    assert collect_after_days(1).used_bytes <= 3_000_000
    assert [snapshots.exists(snapshot_id) for snapshot_id in snapshot_ids] == [False, False, True, True]


def test_start_snapshot_of_an_open_turn_is_retained_over_the_quota(store, snapshots, snapshot_ids, collect_after_days):
    write_files(store.root, {"settings.toml": "[snapshots]\ncapMegabytes = 1"})
    record_turn_snapshot(store, "s", 1, "before", snapshot_ids[0])
    collect_after_days(1)
    assert [snapshots.exists(snapshot_id) for snapshot_id in snapshot_ids] == [True, False, False, False]


def test_unreadable_run_prevents_all_removal(store, snapshot_ids, finished_trial, collect_after_days):
    write_files(store.runs_directory, {"run-broken.json": "<<<<<<< HEAD"})
    report = collect_after_days()
    assert (report.snapshots_removed, report.copies[0].state) == (0, "unknown")
    assert "run-broken.json" in report.notes[0]


def test_nothing_is_removed_while_the_snapshots_are_locked(
    store, snapshots, snapshot_ids, finished_trial, collect_after_days, monkeypatch
):
    monkeypatch.setattr(gc, "_WAIT_SECONDS", 0.1)
    with open_locked_database(store):
        report = collect_after_days()
    assert (report.freed_bytes, report.snapshots_removed) == (0, 0)
    assert "stopped early" in report.notes[0]
    assert snapshots.exists(snapshot_ids[0])


def test_snapshot_created_during_cleanup_retains_shared_chunks(
    project, snapshots, snapshot_ids, collect_after_days, monkeypatch
):
    remove_chunks, created_ids = gc.SnapshotCollector.remove_unreferenced_chunks, []
    monkeypatch.setattr(
        gc.SnapshotCollector,
        "remove_unreferenced_chunks",
        lambda self: (created_ids.append(snapshots.create(project)), remove_chunks(self)),
    )
    assert collect_after_days().snapshots_removed == 4
    assert snapshots.read_file(created_ids[0], "big") == generate_random_bytes(3)


def test_unmodified_copy_is_removed_and_its_snapshots_are_retained(
    store, snapshots, finished_trial, collect_after_days
):
    copy, run = finished_trial
    run_git(copy, "status")
    assert [collect_after_days(1).copies[0].state, collect_after_days(dry_run=True).copies[0].state] == [
        "fresh",
        "removed",
    ]
    assert copy.exists()
    write_files(store.root, {"settings.toml": "[snapshots]\ncapMegabytes = 1"})
    assert collect_after_days(1).freed_bytes > 1_000_000
    assert os.listdir(store.replays_directory) == []
    assert snapshots.read_file(run.files.end, "a") == b"1"


@pytest.mark.parametrize(
    "change",
    [
        lambda copy: write_files(copy, {"a": "2"}),
        lambda copy: write_files(copy, {"dist/notes": ""}),
        lambda copy: (copy / "dist/out").unlink(),
        lambda copy: run_git(copy, "branch", "feature"),
    ],
)
def test_modified_copy_is_retained(finished_trial, collect_after_days, change):
    change(finished_trial[0])
    assert collect_after_days(1000).copies[0].state == "changed"
    assert finished_trial[0].exists()


def test_copy_is_retained_while_a_check_needs_it(store, finished_trial, collect_after_days):
    _, run = finished_trial
    command = CommandPasses(run="true")
    for check in (FileExists(path="./dist/out"), command):
        write_checks(store, run.task_key, None, (check,))
        assert collect_after_days().copies[0].state == "checked"
    get_checks_path(store, run.task_key).write_text("{")
    assert collect_after_days().copies[0].state == "checked"
    write_checks(store, run.task_key, None, (command, FileExists(path="a")))
    store_evidence(store, Masker(), run, command.request, EvidenceEntry(0))
    assert collect_after_days(pinned=[run.files.start]).copies[0].state == "in-use"
    assert collect_after_days().copies[0].state == "removed"


def test_copy_is_retained_while_in_use_and_removed_after_a_crash(store, snapshot_ids, make_copy, collect_after_days):
    copy, _ = make_copy(snapshot_ids[0])
    write_files(store.replays_directory, {"unmanaged/workspace/notes": ""})
    assert collect_after_days(1000).copies[0].state == "in-use"
    copy_state.release_copy(copy)
    assert [collect_after_days(days).copies[0].state for days in (0, 15)] == ["fresh", "removed"]
    assert os.listdir(store.replays_directory) == ["unmanaged"]


def test_gc_command_prints_the_report(cli, finished_trial):
    report = cli("gc", "--json", "--dry-run").json
    assert (report["dryRun"], report["snapshotsKept"], report["copies"][0]["path"]) == (True, 2, str(finished_trial[0]))
    assert "Copies within the age and size limits: 1 (1.0 MB)." in cli("gc").stdout


def test_snapshots_of_user_edits_and_from_before_setup_are_retained(project, store, snapshots, collect_after_days):
    start, before, after, before_setup, _ = (snapshots.create(write_files(project, {"a": str(n)})) for n in range(5))
    files = RunFiles(start, user_edits=(UserEdit(1, before, after),), before_setup=before_setup)
    store.write_run(builders.build_run(files=files))
    collect_after_days()
    assert snapshots.list_ids() == {start, before, after, before_setup}


def test_dependency_manifest_is_retained_with_its_snapshot(project, store, snapshots, make_copy, collect_after_days):
    files = {".gitignore": "node_modules", "node_modules/a/package.json": "{}"}
    store.write_run(builders.build_run(files=RunFiles(start := snapshots.create(write_files(project, files)))))
    collect_after_days()
    write_files(project, files)
    assert (make_copy(start)[0] / "node_modules/a/package.json").exists()


def test_copy_with_a_continued_session_in_a_subdirectory_is_retained(
    project, store, snapshots, make_copy, collect_after_days
):
    copy, _ = make_copy(snapshots.create(write_files(project, {"apps/workspace/a": ""})))
    finalize_copy(copy)
    store.write_run(builders.build_run(cwd=str(copy / "apps/workspace")))
    assert [usage.state for usage in collect_after_days().copies] == ["changed"]


def test_setup_cache_is_removed_once_it_has_been_unused_for_the_retention_period(store):
    caches = [get_setup_cache(store, "old"), get_interpreter_directory(store), get_setup_cache(store, "recent")]
    for cache in caches:
        write_files(cache, {"npm/package": ""})
    for cache in caches[:2]:
        os.utime(cache, (0, 0))
    collect_garbage(store, dry_run=True)
    assert all(cache.exists() for cache in caches)
    collect_garbage(store, dry_run=False)
    assert set(caches[0].parent.iterdir()) == set(caches[1:])
