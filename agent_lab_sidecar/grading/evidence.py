"""Supplies a run's evidence from the store: its snapshot or directory, its evidence cache, and other runs."""

import os
import stat
from functools import cached_property
from pathlib import Path

from ..checks.base import CheckOutcome, EvidenceEntry, EvidenceRequest, InconclusiveCheckError, PathInfo
from ..common.errors import InvalidInputError, LabError
from ..common.messages import Message, join_messages
from ..records.faults import SHARED_DIRECTORY
from ..records.placeholders import has_placeholder
from ..records.run import Run
from ..store.check_files import get_checks_path, get_evidence_path, read_evidence, read_unapproved_keys
from ..store.file_signatures import UNSTABLE, get_stable_signature
from ..store.store import Store
lazy from ..compare.comparison import compute_similarity
lazy from ..masking.key_file_patterns import KEY_FILE_PATTERNS
lazy from ..masking.masker import Masker
lazy from ..snapshots.store import SnapshotStore
lazy from .publishing import unify_masking

MAX_FILE_BYTES = 256 * 2**20


class StoredEvidence:
    """Implements `Evidence` for `run` in `store`, and records its reads. `workspace` replaces the run's directory."""

    def __init__(self, store: Store, run: Run, workspace: Path | None = None) -> None:
        self.run = run
        self.file_signatures: dict[str, int] = {}
        """The signature of each path that was read. The grade is valid until one changes."""
        self.snapshot_presence: dict[str, bool] = {}
        """Whether the store had each requested snapshot. A snapshot's content is immutable."""
        self._store = store
        self._workspace = workspace

    def inspect_path(self, path: str, *, read_content: bool) -> PathInfo:
        """Return the state of `path` in the end snapshot, or else in the directory, with content if `read_content`."""
        snapshot_id, problem = self.run.files.end, self.run.files.problem
        if problem and problem.code == SHARED_DIRECTORY.cause.code and not self._workspace:
            raise InconclusiveCheckError(SHARED_DIRECTORY.cause, SHARED_DIRECTORY.remedy)
        if not snapshot_id:
            return self._inspect_directory(path, read_content, Message("grading.no-end-snapshot"))
        try:
            if snapshot_id not in self.snapshot_presence:
                self.snapshot_presence[snapshot_id] = self._snapshots.exists(snapshot_id)
            if self.snapshot_presence[snapshot_id]:
                info = self._inspect_snapshot(snapshot_id, path, read_content)
                return info or self._inspect_directory(path, read_content, Message("grading.path-not-covered"))
        except LabError as error:
            self.file_signatures[str(self._store.snapshots_directory)] = UNSTABLE
            raise InconclusiveCheckError(error.message, error.remedy) from None
        info = self._inspect_directory(path, read_content, Message("grading.end-snapshot-missing"))
        # The grade must equal that of a store that has the snapshot, so later changes to the directory cannot count.
        if not self._workspace and self._has_changed_since_run(path):
            reason = Message("grading.changed-since-run", path=path)
            raise InconclusiveCheckError(reason, Message("grading.pass-workspace"))
        return info

    def get_collected(self, request: EvidenceRequest) -> EvidenceEntry:
        """Return the cached evidence for `request`."""
        if result := self._read_cache(request.key):
            return result
        if not all(request.list_required_snapshots(self.run.files)):
            remedy = Message("grading.replay-for-snapshots")
        elif request.key in read_unapproved_keys(self._store, self.run.task_key):
            remedy = Message("grading.approve-checks", path=get_checks_path(self._store, self.run.task_key))
        else:
            remedy = Message("grading.run-check-command", run_id=self.run.id)
        raise InconclusiveCheckError(Message("grading.not-collected"), remedy)

    def find_stored_outcome(self, key: str) -> CheckOutcome | None:
        """Return the outcome that is cached under `key`, or None."""
        entry = self._read_cache(key)
        return entry.to_outcome() if entry else None

    def compute_similarity(self, run_id: str) -> float:
        """Return the similarity to the stored run `run_id`, from 0 to 100."""
        self._track_path(self._store.root / "settings.toml")
        try:
            self._track_path(self._store.get_run_path(run_id))
            reference, run = unify_masking(self._store, (self._store.read_run(run_id), self.run))
            return compute_similarity(reference, run, self._store.read_settings().compare)
        except LabError as error:
            reason = join_messages(Message("grading.comparison-failed"), error.message)
            raise InconclusiveCheckError(reason, error.remedy) from None

    def mask(self, text: str) -> str:
        """Return `text` without the secrets that the run could have read."""
        return self._masker.mask(text)

    def mask_like(self, text: str, reference: str) -> str:
        """Return `text` with the secrets masked that are masked in `reference`."""
        return self._store.masker.mask_like(text, reference) if has_placeholder(reference) else text

    def get_directory(self) -> str | None:
        """Return the directory that is read for paths that no snapshot covers."""
        if self._workspace:
            return str(self._workspace.absolute())
        return self.run.replay.copy.working_directory if self.run.replay else self.run.session.cwd

    @cached_property
    def _masker(self) -> Masker:
        masker = self._store.masker.with_runs(self.run)
        return masker.with_workspaces(str(self._workspace.absolute())) if self._workspace else masker

    @cached_property
    def _snapshots(self) -> SnapshotStore:
        return SnapshotStore(self._store)

    def _read_cache(self, key: str) -> EvidenceEntry | None:
        return read_evidence(self._track_path(get_evidence_path(self._store, self.run.id, key)))

    def _inspect_snapshot(self, snapshot_id: str, path: str, read_content: bool) -> PathInfo | None:
        source = Message("grading.checked-snapshot")
        try:
            kind = self._snapshots.get_path_kind(snapshot_id, path)
        except InvalidInputError:
            return _build_escaping_link_info(source)
        if kind == "uncovered":
            return None
        content = self._snapshots.read_file(snapshot_id, path) if read_content else None
        return PathInfo(kind, source, content or b"")

    def _inspect_directory(self, path: str, read_content: bool, fallback_reason: Message) -> PathInfo:
        """`fallback_reason` says why no snapshot is read."""
        directory = self.get_directory()
        if not directory or not os.path.isabs(directory) or not os.path.isdir(self._track_path(Path(directory))):
            code = "grading.directory-missing" if directory else "grading.directory-unknown"
            reason = join_messages(Message(code, path=path, directory=directory or ""), fallback_reason)
            raise InconclusiveCheckError(reason, Message("grading.pass-workspace"))
        source = join_messages(Message("grading.checked-directory", directory=directory), fallback_reason)
        root = Path(os.path.realpath(directory))
        target = Path(os.path.realpath(self._track_path(root / path)))
        if not target.is_relative_to(root):
            return _build_escaping_link_info(source)
        try:
            stat_result = target.stat()
            if not stat.S_ISREG(stat_result.st_mode):
                return PathInfo("folder" if stat.S_ISDIR(stat_result.st_mode) else "special", source)
            if not read_content:
                return PathInfo("file", source)
            if stat_result.st_size > MAX_FILE_BYTES:
                raise InconclusiveCheckError(Message("grading.file-too-large", path=path, max_mib=MAX_FILE_BYTES >> 20))
            return PathInfo("file", source, target.read_bytes(), _is_private_path(target.relative_to(root)))
        except FileNotFoundError, NotADirectoryError:
            return PathInfo("absent", source)
        except OSError as error:
            self.file_signatures[str(root / path)] = UNSTABLE
            raise InconclusiveCheckError(Message("common.read-failed", path=target, reason=error.strerror)) from None

    def _has_changed_since_run(self, path: str) -> bool:
        """If `path` does not exist, its nearest existing ancestor shows whether it was deleted after the run."""
        target = Path(self.get_directory() or "", path)
        stat_result = next(filter(os.path.exists, (target, *target.parents))).stat()
        return max(stat_result.st_ctime, stat_result.st_mtime) * 1000 > self.run.session.updated_at

    def _track_path(self, path: Path) -> Path:
        self.file_signatures.setdefault(str(path), get_stable_signature(path))
        return path


class StatusEvidence(StoredEvidence):
    """For callers that discard the checks' details, and therefore need not search the workspace for secrets."""

    def mask(self, text: str) -> str:
        """Discard `text`."""
        return ""


def _build_escaping_link_info(source: Message) -> PathInfo:
    return PathInfo("outside", join_messages(Message("grading.link-leaves-workspace"), source))


def _is_private_path(path: Path) -> bool:
    """Masking detects tokens by their pattern, and could miss an ordinary password in a .env file."""
    return any(part == ".git" or KEY_FILE_PATTERNS.matches(part.lower(), True) for part in path.parts)
