"""Sends the inputs of a trial to a Dask worker: no secret, and no fewer files than a local trial would have."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from anyio import to_thread
from msgspec.structs import replace

from ..common.codec import encode_json
from ..common.errors import InvalidInputError, NotFoundError
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
from ..common.text import format_list
from ..dsh.patches import PatchSet
from ..jobs.protocols import TaskRejectedError
from ..records.files import list_edit_snapshots
from ..records.run import Run
from ..snapshots.store import SnapshotStore
from ..store.check_files import read_unapproved_keys
from ..store.store import Store
from ..trials.recording import read_recording
from ..trials.spec import TrialSpec
from .dask_rpc import WorkerConnection

_CACHE_NAMES = frozenset({"__pycache__", ".DS_Store", ".mypy_cache", ".pytest_cache", ".ruff_cache"})
"""Ignored paths that no trial depends on."""


def require_transferable(store: Store, trials: Sequence[TrialSpec]) -> None:
    """Raise InvalidInputError if one of `trials` would send a secret, or lack ignored files and have no setup."""
    masker = store.masker
    for path in dict.fromkeys(path for trial in trials for path in trial.patches.files):
        if masker.mask(text := Path(path).read_bytes().decode(errors="replace")) != text:
            raise InvalidInputError(Message("executors.secret-in-file", path=path), setting="patches")
    for trial in {trial.task_key: trial for trial in trials}.values():
        task_masker = masker.with_workspaces(*filter(os.path.isabs, trial.original_directories))
        if task_masker.mask_all(trial.checks) != trial.checks:
            raise TaskRejectedError(Message("executors.secret-in-check"), trial, "checks")
        # A baseline's checks come from the store, and a worker would not know which of them await approval.
        if trial.baseline_id and read_unapproved_keys(store, trial.task_key):
            raise TaskRejectedError(Message("executors.unapproved-commands", task_key=trial.task_key), trial, "checks")
    for snapshot_id, trial in {trial.start_snapshot: trial for trial in trials if not trial.setup}.items():
        ignored_paths = SnapshotStore(store).list_ignored_paths(snapshot_id)
        if paths := [path for path in ignored_paths if Path(path).name not in _CACHE_NAMES]:
            raise TaskRejectedError(Message("executors.ignored-files", paths=format_list(paths)), trial, "workspace")


class InputSender:
    """Sends each input from `store` to `worker` once."""

    def __init__(self, store: Store, worker: WorkerConnection) -> None:
        self._store, self._worker = store, worker

    async def send_for_validation(self, trial: TrialSpec) -> TrialSpec:
        """Send the patches, the recording and the baseline of `trial`, and return it with the worker's paths."""
        if trial.baseline_id:
            await self._send_run(trial.baseline_id)
        patches = await self._send_patches(trial.patches)
        return replace(trial, patches=patches, recording=trial.recording and await self._send_recording(trial))

    async def send_for_execution(self, trial: TrialSpec) -> TrialSpec:
        """Send everything that `trial` reads, and return it with the worker's paths."""
        worker = self._worker

        async def send_snapshot() -> None:
            if not await worker.call("has_snapshot", trial.start_snapshot):
                data = await to_thread.run_sync(SnapshotStore(self._store).export_snapshots, [trial.start_snapshot])
                await worker.call("receive_snapshots", data)

        async def send_edits() -> None:
            export = SnapshotStore(self._store).export_snapshots
            data = await to_thread.run_sync(export, list_edit_snapshots(trial.user_edits), trial.start_snapshot)
            await worker.call("receive_snapshots", data)

        await worker.run_once(("snapshot", trial.start_snapshot), send_snapshot)
        if trial.user_edits:
            await worker.run_once(("edits", trial.user_edits), send_edits)
        for check in trial.checks:
            for run_id in check.list_reference_run_ids():
                await self._send_run(run_id)
        return await self.send_for_validation(trial)

    async def _send_run(self, run_id: str) -> None:
        async def send() -> None:
            with suppress(NotFoundError):  # The trial then reports it, as a local one would.
                run = await to_thread.run_sync(lambda: self._mask_run(self._store.read_run(run_id)))
                await self._worker.call("receive_run", run)

        await self._worker.run_once(("run", run_id), send)

    async def _send_recording(self, trial: TrialSpec) -> str:
        def read_files() -> dict[str, tuple[bytes, int]]:
            recording = read_recording(self._store, trial)
            assert recording, "a trial that names a recording has one"
            name = f"{compute_hex_digest(trial.recording or '')[:12]}.json"
            return {name: (encode_json(self._mask_run(recording)), 0o600)}

        async def send() -> list[str]:
            paths: list[str] = await self._worker.call("receive_files", await to_thread.run_sync(read_files))
            return paths

        return (await self._worker.run_once(("recording", trial.recording), send))[0]

    async def _send_patches(self, patches: PatchSet) -> PatchSet:
        """The files keep their relative locations."""

        def read_files() -> dict[str, tuple[bytes, int]]:
            root = os.path.commonpath([os.path.dirname(path) for path in patches.files])
            directory = compute_hex_digest(encode_json(patches.files))[:12]
            return {
                f"{directory}/{path.relative_to(root).as_posix()}": (path.read_bytes(), path.stat().st_mode & 0o777)
                for path in map(Path, patches.files)
            }

        async def send() -> PatchSet:
            paths = await self._worker.call("receive_files", await to_thread.run_sync(read_files))
            worker_paths = dict(zip(patches.files, paths, strict=True))
            return PatchSet(tuple(worker_paths[path] for path in patches.patches), digest=patches.digest)

        return await self._worker.run_once(("patches", patches), send) if patches.patches else PatchSet()

    def _mask_run(self, run: Run) -> Run:
        """More secrets may be known now than when `run` was stored."""
        return self._store.masker.with_runs(run).mask_all(run)
