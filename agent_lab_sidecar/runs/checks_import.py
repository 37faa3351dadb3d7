"""Imports checks files, and keeps each suite trial with the definition of its task that it ran under."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from ..common.codec import Record, decode_json, encode_indented, encode_json
from ..common.errors import LabError
from ..common.filesystem import write_atomically
from ..common.hashing import compute_hex_digest
from ..records.placeholders import erase_placeholders, find_key_ids
from ..records.run import Run
from ..records.summary import RunSummary
from ..store.check_files import (
    ChecksFile,
    build_definition,
    decode_definition_checks,
    get_checks_path,
    read_checks,
    read_unapproved_keys,
    set_unapproved_checks,
)
from ..store.store import Store
from ..store.write_lock import lock_store

TRIALS_FILE = "trials.json"
ChecksOutcome = Literal["stored", "held", "conflict"]


class _TaskDigests(Record, frozen=True):
    """The part of an output directory's `trials.json` that identifies the tasks' definitions."""

    tasks: dict[str, str]


class SourceDefinitions:
    """Recovers the definitions of the suite tasks in a directory that a release up to 0.6 wrote."""

    def __init__(self, directory: Path) -> None:
        self._source = Store(directory)
        self._digests: dict[str, str] = {}
        with suppress(OSError, LabError):
            results: _TaskDigests = decode_json((directory / TRIALS_FILE).read_bytes(), _TaskDigests, TRIALS_FILE)
            self._digests = results.tasks
        self.digests_by_task: dict[str, str] = {}
        """The digests that `add_definition` has assigned, by task key."""

    def add_definition(self, run: Run) -> Run:
        """Return `run` with the definition that the directory has for it, if it is a suite's trial without one."""
        if run.definition or not run.replay or run.replay.kind != "suite":
            return run
        try:
            content = read_checks(self._source, run.task_key)
        except LabError:  # The import of that file reports the error.
            return run
        if content.definition or not get_checks_path(self._source, run.task_key).exists():
            return run
        # The published digest covers the unmasked texts, so it must not be copied into a run that has a secret.
        digest = None if find_key_ids((run.prompt, content.checks)) else self._digests.get(content.name or "")
        digest = self.digests_by_task.setdefault(run.task_key, digest or _hash_checks(content))
        return replace(run, definition=build_definition(digest, content.checks))


def _hash_checks(content: ChecksFile) -> str:
    return compute_hex_digest(erase_placeholders(encode_json(content.checks).decode()))[:16]


def list_trials_without_definition(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Return the suite trials among `runs` that a release up to 0.6 stored, and their replays."""
    trials: dict[str, RunSummary] = {}
    for run in sorted(runs, key=lambda run: run.created_at):
        if not run.definition and run.replay and (run.replay.kind == "suite" or run.replay.baseline_id in trials):
            trials[run.id] = run
    return list(trials.values())


def preserve_definition(store: Store, task_key: str, runs: Sequence[RunSummary]) -> str | None:
    """Copy the checks of `task_key` into its suite trials from releases up to 0.6, before the checks are replaced.

    `runs` are the task's runs in `store`, whose lock must be held. Return the definition's digest, if a trial got one.
    """
    content, digest = read_checks(store, task_key), None
    for summary in list_trials_without_definition(runs) if not content.definition else ():
        digest = _hash_checks(content)
        store.write_run(replace(store.read_run(summary.id), definition=build_definition(digest, content.checks)))
    return digest


def import_checks(
    store: Store, imported: ChecksFile, data: bytes | None, runs: Sequence[RunSummary], *, is_approved: bool
) -> ChecksOutcome:
    """Store the `imported` checks for their task, which has `runs` in `store`, and return the outcome.

    `data` is their file, if it can be copied unchanged. `is_approved` approves their requests. Existing checks are
    replaced only by those of a suite task's newer definition, and only if their runs have a copy of them.
    """
    task_key = imported.task_key or ""
    path = get_checks_path(store, task_key)
    with lock_store(store):
        existing = read_checks(store, task_key) if path.exists() or path.is_symlink() else None
        is_equal = existing is not None and existing.checks == imported.checks
        is_replaced = existing is None
        if existing and imported.definition and imported.definition != existing.definition:
            if digest := preserve_definition(store, task_key, runs):
                existing = replace(existing, definition=digest)
                runs = [store.read_summary(run.id) for run in runs]
                write_atomically(path, encode_indented(existing))
            if not is_equal and not _has_copy_in_run(store, existing, runs):
                return "conflict"
            is_replaced = _rank_definition(imported, runs) > _rank_definition(existing, runs)
            if not is_replaced and not is_equal:
                return "stored"
        elif existing and not is_equal:
            return "conflict"
        if is_approved or not is_equal:
            set_unapproved_checks(store, task_key, () if is_approved else imported.checks)
        if is_replaced:
            write_atomically(path, data or encode_indented(imported))
    return "held" if read_unapproved_keys(store, task_key) else "stored"


def _has_copy_in_run(store: Store, content: ChecksFile, runs: Sequence[RunSummary]) -> bool:
    """Return whether one of `runs` has the checks in `content`, which it does not if the user edited them."""
    summary = next((run for run in runs if run.definition and run.definition == content.definition), None)
    definition = store.read_run(summary.id, replies=False).definition if summary else None
    return definition is not None and decode_definition_checks(definition, "definition") == content.checks


def _rank_definition(content: ChecksFile, runs: Sequence[RunSummary]) -> tuple[int, str]:
    times = (run.created_at for run in runs if run.definition and run.definition == content.definition)
    return max(times, default=-1), content.definition or ""
