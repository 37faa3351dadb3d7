"""The files of a task's checks: the checks file, the unapproved request keys, and each run's evidence cache."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any
lazy import json

import msgspec
from msgspec import Meta

from ..checks.base import EvidenceEntry
from ..checks.registry import Check
from ..common.codec import StrictRecord, decode_json, encode_indented, encode_json, encode_json_with_codes
from ..common.errors import InvalidInputError, StoreError
from ..common.filesystem import write_atomically
from ..common.messages import Message
from ..records.project import Project
from ..records.run import FORMAT_VERSION, Run, TaskDefinition
from .store import Store, require_safe_name
lazy from ..common.validation import build_decode_error

CheckList = Annotated[tuple[Check, ...], Meta(max_length=1000)]


class ChecksFile(StrictRecord, frozen=True, kw_only=True, omit_defaults=True):
    """The content of `checks/<task key>.json`."""

    format: int | None = None
    task_key: str | None = None
    name: str | None = None
    project: Project | None = None
    """The project that the checks were written for."""
    definition: str | None = None
    """The digest of the suite task that the checks belong to. Runs of another definition have their own."""
    checks: CheckList
    updated_at: float | str | None = None
    """Written by dsh-agent-lab 0.4."""


def get_checks_path(store: Store, task_key: str) -> Path:
    """Return the path of the checks file of `task_key` in `store`."""
    return store.checks_directory / f"{require_safe_name(task_key, 'task key')}.json"


def decode_checks(data: bytes, source: str) -> ChecksFile:
    """Decode `data`, which is a checks file or only its list of checks. `source` names it in errors."""
    document = _parse_strict_json(data, source)
    format_version = document.get("format") if isinstance(document, dict) else None
    if isinstance(format_version, int) and format_version > FORMAT_VERSION:
        raise StoreError(Message("common.newer-format", path=source, format_version=format_version))
    try:
        content: ChecksFile | tuple[Check, ...] = decode_json(data, ChecksFile | CheckList, source)
    except InvalidInputError as error:
        raise InvalidInputError(error.message, error.remedy or Message("checks.correct-file")) from None
    return ChecksFile(checks=content) if isinstance(content, tuple) else content


def _parse_strict_json(data: bytes, source: str) -> Any:
    """Parse with `json`: msgspec reports no line numbers, and a duplicate key from a merge would drop checks."""

    def build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if duplicates := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InvalidInputError(Message("checks.duplicate-key", source=source, key=duplicates[0]))
        return dict(pairs)

    try:
        return json.loads(data.decode("utf-8-sig"), object_pairs_hook=build_object)
    except (ValueError, RecursionError) as error:
        raise build_decode_error(error, source, remedy=Message("checks.correct-json")) from None


def read_checks_bytes(store: Store, task_key: str) -> bytes | None:
    """Return the checks file of `task_key` in `store`, or None if it does not exist.

    A file that may exist but cannot be read raises StoreError, because a task without checks passes the gate.
    """
    path = get_checks_path(store, task_key)
    try:
        return path.read_bytes()
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            if os.path.lexists(uppercase_path := path.with_suffix(".JSON")):
                raise StoreError(Message("checks.uppercase-suffix", path=uppercase_path, file_name=path.name)) from None
            if not os.path.islink(path) and not _is_broken_link(path.parent):
                return None
        message = Message("common.read-failed", path=path, reason=error.strerror)
        raise StoreError(message, Message("checks.restore-file")) from None


def read_checks(store: Store, task_key: str) -> ChecksFile:
    """Return the name and the checks of `task_key` in `store`. A task without a checks file has no checks."""
    data = read_checks_bytes(store, task_key)
    return ChecksFile(checks=()) if data is None else decode_checks(data, str(get_checks_path(store, task_key)))


def read_run_checks(store: Store, run: Run, task_key: str | None = None) -> tuple[Check, ...]:
    """Return the checks that grade `run`: those of its task in `store`, unless it ran under another definition.

    `task_key` replaces the run's.
    """
    task_key = task_key or run.task_key
    content = read_checks(store, task_key)
    if run.definition and (
        content.definition not in (None, run.definition.digest) or not get_checks_path(store, task_key).exists()
    ):
        return decode_definition_checks(run.definition, run.id)
    return content.checks


def build_definition(digest: str, checks: Iterable[Check]) -> TaskDefinition:
    """Return the definition with `digest` and `checks`."""
    return TaskDefinition(digest, tuple(msgspec.json.decode(encode_json(tuple(checks)))))


def decode_definition_checks(definition: TaskDefinition, source: str) -> tuple[Check, ...]:
    """Return the checks of `definition`. `source` names it in errors."""
    return decode_checks(encode_json(definition.checks), source).checks


def write_checks(
    store: Store,
    task_key: str,
    name: str | None,
    checks: tuple[Check, ...],
    *,
    project: Project | None = None,
    definition: str | None = None,
) -> None:
    """Replace the checks file of `task_key` in `store` by one with `name`, `checks`, `project` and `definition`."""
    content = ChecksFile(
        format=FORMAT_VERSION, task_key=task_key, name=name, project=project, definition=definition, checks=checks
    )
    write_atomically(get_checks_path(store, task_key), encode_indented(content))


def set_unapproved_checks(store: Store, task_key: str, checks: Iterable[Check]) -> None:
    """Mark the requests of `checks` that need approval as unapproved, and all others of `task_key` as approved.

    An unapproved request is not collected, but its cached evidence in `store` is still used.
    """
    path = _get_unapproved_keys_path(store, task_key)
    if keys := [
        request.key for check in checks for request in check.list_evidence_requests() if request.needs_approval
    ]:
        write_atomically(path, "\n".join(keys).encode())
    else:
        path.unlink(missing_ok=True)


def read_unapproved_keys(store: Store, task_key: str) -> list[str]:
    """Return the keys of the evidence requests of `task_key` in `store` that the user has not approved."""
    path = _get_unapproved_keys_path(store, task_key)
    return path.read_text("ascii", "replace").split() if path.exists() else []


def _get_unapproved_keys_path(store: Store, task_key: str) -> Path:
    return store.root / "held-commands" / require_safe_name(task_key, "task key")


def get_evidence_directory(store: Store, run_id: str) -> Path:
    """Return the directory of the evidence cache of `run_id` in `store`."""
    return store.checks_directory / "results" / require_safe_name(run_id, "run id")


def get_evidence_path(store: Store, run_id: str, key: str) -> Path:
    """Return the path of the entry `key` in the evidence cache of `run_id` in `store`."""
    return get_evidence_directory(store, run_id) / f"{key}.json"


def read_evidence(path: Path) -> EvidenceEntry | None:
    """Return the cache entry at `path`, or None if it is missing or corrupt, so that it is collected again."""
    try:
        return decode_json(path.read_bytes(), EvidenceEntry, str(path))
    except OSError, InvalidInputError:
        return None


def write_evidence(path: Path, result: EvidenceEntry) -> None:
    """Write `result` as the cache entry at `path`."""
    write_atomically(path, msgspec.json.format(encode_json_with_codes(result), indent=1) + b"\n")


def _is_broken_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)
