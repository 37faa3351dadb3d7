import itertools
import os
from pathlib import Path

import pytest

from agent_lab_sidecar.records.keys import Variant
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.trials.spec import TrialSpec
from agent_lab_sidecar.trials.workspace import TrialWorkspace
from agent_lab_sidecar.workspace.copies import create_copy


@pytest.fixture(autouse=True)
def isolate_git_config(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def home(tmp_path, home, monkeypatch):
    monkeypatch.setenv("DSH_HOME", str(tmp_path / "DSH 数据"))
    return tmp_path / "DSH 数据"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "我的 project").mkdir()
    return tmp_path / "我的 project"


@pytest.fixture
def snapshots(store):
    return SnapshotStore(store)


@pytest.fixture
def make_copy(store):
    """A function that creates a working copy of a snapshot, and returns its directory and its record."""
    trial_numbers = itertools.count()

    def create_trial_copy(snapshot_id):
        record = create_copy(store, snapshot_id, store.replays_directory / f"trial-{next(trial_numbers)}" / "workspace")
        return Path(record.path), record

    return create_trial_copy


@pytest.fixture
def open_trial(store):
    """A function that creates the workspace of a trial of a snapshot, and returns its root and the workspace."""
    trial_numbers = itertools.count()

    def create_workspace(snapshot_id, **fields):
        fields |= {"kind": "replay", "task_key": "task", "title": "Task", "prompts": ("One.", "Two.")}
        trial = TrialSpec(variant=Variant("acme", "small"), start_snapshot=snapshot_id, **fields)
        root = store.replays_directory / f"attempt-{next(trial_numbers)}" / "workspace"
        return root, TrialWorkspace(store, trial, root)

    return create_workspace
