"""Detects and reads importable JSON files: ATIF trajectories, run files, and the checks files next to them."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

import msgspec

from ..capture.log_reader import MIB
from ..capture.run_builder import CapturedRun, mask_captured_run
from ..common.codec import decode_json
from ..common.errors import InvalidInputError, LimitExceededError, StoreError
from ..common.messages import NO_MESSAGE, Message
from ..common.text import add_label
from ..masking.masker import Masker
from ..store.check_files import get_evidence_directory, get_evidence_path, read_evidence, write_evidence
from ..store.run_format import decode_run
from ..store.store import Store
lazy from ..capture.atif_import import capture_atif

_MAX_FILE_BYTES = 1024 * MIB
_LOG_START = re.compile(rb'\x28\xb5\x2f\xfd|(?:\xef\xbb\xbf)?\s*\{.{0,400}?"type"\s*:\s*"session"')
_TRAJECTORY_REFERENCE = re.compile(rb'trajectory_(?:path|ref)"\s*:\s*"([^"]+)"')


class FileKind(Enum):
    """The format of a file that is being imported."""

    LOG = auto()
    ATIF = auto()
    RUN = auto()
    CHECKS = auto()
    OTHER = auto()


_REQUIRED_KEYS = {
    FileKind.ATIF: ("schema_version", "steps"),
    FileKind.RUN: ("session", "stats", "prompt"),
    FileKind.CHECKS: ("taskKey", "checks"),
}


def read_document(path: Path) -> bytes:
    """Return the content of `path`, or raise LimitExceededError if it is too large to import."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise LimitExceededError(add_label(path, Message("runs.import-too-large", max_mib=_MAX_FILE_BYTES // MIB)))
    return path.read_bytes()


def detect_file_kind(data: bytes) -> FileKind:
    """Return the format of `data`. A corrupt file is detected by its remaining keys, so it is rejected, not skipped."""
    if _LOG_START.match(data):
        return FileKind.LOG
    try:
        fields: dict[str, Any] = decode_json(data, dict[str, msgspec.Raw], "")
    except InvalidInputError:
        return FileKind.ATIF if b'"ATIF-v' in data else FileKind.RUN if b'"toolCalls"' in data[:MIB] else FileKind.OTHER
    if "results" in fields:
        return FileKind.OTHER  # The output of `agent-lab check --json`.
    return next((kind for kind, keys in _REQUIRED_KEYS.items() if all(key in fields for key in keys)), FileKind.OTHER)


class SiblingFiles:
    """Reads the files that the file `trajectory` references, each at most once and only from its own directory."""

    def __init__(self, trajectory: Path) -> None:
        self._directory = trajectory.parent.resolve()
        self.visited_paths = {trajectory.resolve()}

    def read_file(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it is unreadable, outside the directory or already read."""
        with suppress(ValueError, OSError):
            path = (self._directory / name).resolve()
            if path.is_relative_to(self._directory) and path not in self.visited_paths and path.is_file():
                self.visited_paths.add(path)
                return read_document(path)
        return None


def find_referenced_names(trajectory: bytes) -> set[str]:
    """Return the file names that `trajectory` appears to reference, without decoding it."""
    return {Path(name.decode(errors="replace")).name for name in _TRAJECTORY_REFERENCE.findall(trajectory)}


def capture_document(
    kind: FileKind,
    data: bytes,
    source: str,
    masker: Masker,
    read_text: Callable[[str | None], str | None],
    find_file: Callable[[str], bytes | None] = lambda _: None,
) -> CapturedRun:
    """Return the run in `data`, whose format is `kind`, masked by `masker`. `source` names it in errors.

    `read_text` returns the text for a hash in a run file's fingerprint, and `find_file` a trajectory's other files.
    """
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InvalidInputError(add_label(source, Message("runs.import-utf16")), Message("runs.save-as-utf8"))
    try:
        if kind is FileKind.ATIF:
            return capture_atif(data, source, masker, find_file)
        if kind is FileKind.RUN:
            run = decode_run(data, source)
            hashes = run.fingerprint.list_hashes()
            texts = {text_hash: text for text_hash in hashes if (text := read_text(text_hash)) is not None}
            return mask_captured_run(CapturedRun(run, texts), masker)
    except StoreError as error:
        raise InvalidInputError(error.message, NO_MESSAGE) from None  # Its remedy is for a file in the store.
    except UnicodeDecodeError:
        raise InvalidInputError(add_label(source, Message("runs.import-text-not-utf8"))) from None
    except RecursionError:
        raise InvalidInputError(add_label(source, Message("runs.import-nested-too-deeply"))) from None
    raise InvalidInputError(add_label(source, Message("runs.import-unknown-format")))


def copy_evidence(
    source: Store,
    source_run_id: str,
    target: Store,
    target_run_id: str,
    masker: Masker,
    renamed_keys: Mapping[str, str] = frozendict(),
) -> None:
    """Copy the evidence cache of `source_run_id` in `source` to `target_run_id` in `target`, masked by `masker`.

    `target` cannot collect the evidence itself, because it lacks the run's files. `renamed_keys` maps old keys to new.
    """
    for path in get_evidence_directory(source, source_run_id).glob("*.json"):
        target_path = get_evidence_path(target, target_run_id, renamed_keys.get(path.stem, path.stem))
        if not target_path.exists() and (entry := read_evidence(path)):
            write_evidence(target_path, masker.mask_all(entry))
