"""Checks on the state of the workspace after the run."""

from typing import Annotated, ClassVar, Self

from msgspec import Meta
from msgspec.structs import replace

from ..common.globs import compile_workspace_globs, normalize_relative_path
from ..common.messages import Message, join_messages
from ..common.text import format_list
from ..records.files import FileChange, RunFiles, list_edit_snapshots
from .base import (
    BaseCheck,
    CheckOutcome,
    Evidence,
    EvidenceRequest,
    InconclusiveCheckError,
    PathInfo,
    Text,
    compute_cache_key,
    contains_text,
    make_quote,
)

_NOT_BLANK_NO_NUL = r"^\s*[^\s\x00][^\x00]*$"
AnyPath = Annotated[str, Meta(pattern=_NOT_BLANK_NO_NUL, max_length=4096)]

_MAX_LISTED_CHANGES = 10
_MAX_MASKED_CONTENT_CHARS = 8000
_MAX_QUOTED_OUTPUT_CHARS = 2000
_PATH_KIND_CODES = frozendict(
    {
        "file": "checks.path-is-file",
        "folder": "checks.path-is-directory",
        "special": "checks.path-is-special",
        "absent": "checks.path-is-absent",
        "outside": "checks.path-is-outside",
    }
)
_CHANGE_CODES = frozendict(added="checks.file-added", changed="checks.file-changed", deleted="checks.file-deleted")


class FileCheck(BaseCheck, frozen=True):
    """The base class of checks that inspect one workspace path."""

    depends_on_workspace: ClassVar[bool] = True

    path: Annotated[AnyPath, Meta(description="The path, relative to the workspace.")]

    @property
    def outcome_key(self) -> str:
        """A digest of the fields except `hard`, which does not affect the outcome."""
        return compute_cache_key(replace(self, hard=False))

    def list_workspace_paths(self) -> tuple[str, ...]:
        """Return the normalized `path`, unless it is outside the workspace."""
        path = normalize_relative_path(self.path)
        return (path,) if path else ()

    def _inspect_path(self, evidence: Evidence, *, read_content: bool = False) -> PathInfo:
        if path := normalize_relative_path(self.path):
            return evidence.inspect_path(path, read_content=read_content)
        return PathInfo("outside", Message("checks.relative-path-required"))

    def _build_failure(self, expectation: Message, info: PathInfo) -> CheckOutcome:
        return CheckOutcome(False, join_messages(expectation, Message(_PATH_KIND_CODES[info.kind]), info.source))


class FileContains(FileCheck, frozen=True, tag="file-contains"):
    """A file contains a text."""

    text: Annotated[Text, Meta(description="The expected text, case-sensitive. The file is read as UTF-8.")]

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Search the file in `evidence` for `text`."""
        info, text = self._inspect_path(evidence, read_content=True), make_quote(self.text)
        content = info.content.decode(errors="replace")
        if info.kind == "file" and contains_text(content, self.text):
            detail = Message("checks.file-contains", path=self.path, text=text)
            return CheckOutcome(True, join_messages(detail, info.source))
        expectation = Message("checks.expected-file-text", path=self.path, text=text)
        if info.kind != "file":
            return self._build_failure(expectation, info)
        if info.is_private or not content:
            actual = Message("checks.file-lacks-text", size=len(info.content))
        else:
            quote = make_quote(evidence.mask(content[:_MAX_MASKED_CONTENT_CHARS]))
            actual = Message("checks.file-lacks-text-quoted", size=len(info.content), content=quote)
        return CheckOutcome(False, join_messages(expectation, actual, info.source))


class FileExists(FileCheck, frozen=True, tag="file-exists"):
    """A file or directory exists."""

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Look up `path` in `evidence`."""
        info = self._inspect_path(evidence)
        if info.kind in ("absent", "outside"):
            return self._build_failure(Message("checks.expected-path", path=self.path), info)
        return CheckOutcome(True, join_messages(Message("checks.path-exists", path=self.path), info.source))


class FileNotExists(FileCheck, frozen=True, tag="file-not-exists"):
    """No file or directory exists at this path."""

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Look up `path` in `evidence`."""
        info = self._inspect_path(evidence)
        if info.kind != "absent":
            return self._build_failure(Message("checks.expected-no-path", path=self.path), info)
        return CheckOutcome(True, join_messages(Message("checks.path-does-not-exist", path=self.path), info.source))


class ChangesOnly(BaseCheck, frozen=True, tag="changed-files"):
    """The agent added, modified or deleted only these files. Files that snapshots ignore are not checked."""

    depends_on_workspace: ClassVar[bool] = True

    allow: Annotated[
        tuple[AnyPath, ...],
        Meta(
            description="Files, directories or globs, relative to the workspace root: `calc.py`, `docs`, `src/**/*.py`."
        ),
    ]

    def __post_init__(self) -> None:
        _require_workspace_paths("allow", tuple(_split_parents(path)[1] for path in self.allow))

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Match the changed files of the run in `evidence` against `allow`."""
        files = evidence.run.files
        if files.changes is None:
            reason = Message("checks.changes-unknown")
            raise InconclusiveCheckError(join_messages(reason, files.problem), reason.get_remedy())
        # Most checks list exact paths, which need no compiled glob.
        exact_paths = set(map(normalize_relative_path, self.allow))
        unexpected = [change for change in files.changes if change.path not in exact_paths]
        if unexpected:
            unexpected = _exclude_matching_changes(unexpected, self.allow)
        if not unexpected:
            return CheckOutcome(True, Message("checks.changes-allowed", change_count=len(files.changes)))
        changes = _format_changes(unexpected)
        if self.allow:
            return CheckOutcome(False, Message("checks.unexpected-changes", allow=self.allow, changes=changes))
        return CheckOutcome(False, Message("checks.expected-no-changes", changes=changes))


class CommandRequest(EvidenceRequest, frozen=True):
    """Requests the result of a shell command in a copy of the run's end state."""

    command: str
    timeout_seconds: float
    protected_paths: tuple[str, ...]
    """Restored from the start snapshot before the command runs."""

    @property
    def key(self) -> str:
        """A digest of the fields. Stores contain these keys, so the hashed value must not change."""
        return compute_cache_key([self.command, float(self.timeout_seconds), sorted(self.protected_paths)])

    def list_required_snapshots(self, files: RunFiles) -> tuple[str | None, ...]:
        """Return the end snapshot of `files`, and also those that protected paths are restored from."""
        return (
            (files.start, files.end, *list_edit_snapshots(files.user_edits)) if self.protected_paths else (files.end,)
        )


class CommandPasses(BaseCheck, frozen=True, tag="command"):
    """A shell command exits with code 0 in a new copy of the run's end state, inside DSH's sandbox."""

    depends_on_workspace: ClassVar[bool] = True

    run: Annotated[Text, Meta(pattern=_NOT_BLANK_NO_NUL, description="The shell command.")]
    timeout: Annotated[
        float, Meta(gt=0, le=86_400, description="The timeout in seconds, after which the check fails.")
    ] = 300.0
    protect: Annotated[
        tuple[AnyPath, ...],
        Meta(description="Files, directories or globs that are first restored to their state before the run."),
    ] = ()

    def __post_init__(self) -> None:
        _require_workspace_paths("protect", self.protect)

    @property
    def request(self) -> CommandRequest:
        """The request for the command's result."""
        return CommandRequest(self.run, self.timeout, self.protect)

    def list_evidence_requests(self) -> tuple[EvidenceRequest, ...]:
        """Return the request for the command's result."""
        return (self.request,)

    def relativize_paths(self, workspace: str) -> Self:
        """Replace `workspace` by a dot, because a shell searches PATH for `check.sh` but not for `./check.sh`."""
        return self.map_text(lambda text: text.replace(workspace, "."))

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Read the command's cached result from `evidence`."""
        result, command = evidence.get_collected(self.request), make_quote(self.run)
        if result.timed_out:
            failure = Message("checks.command-timed-out", command=command, timeout=self.timeout)
        elif result.exit_code is None:
            failure = Message("checks.command-killed", command=command)
        elif result.exit_code != 0:
            failure = Message("checks.command-failed", command=command, exit_code=result.exit_code)
        else:
            return CheckOutcome(True, Message("checks.command-passed", command=command))
        if output := evidence.mask(result.output).strip()[-_MAX_QUOTED_OUTPUT_CHARS:]:
            failure = join_messages(failure, Message("checks.command-output", output=output))
        return CheckOutcome(False, failure)


def _split_parents(path: str) -> tuple[int, str]:
    """Return the number of leading `../` in `path`, and the remainder."""
    count = 0
    while path.startswith("../", 3 * count):
        count += 1
    return count, path[3 * count :]


def _exclude_matching_changes(changes: list[FileChange], globs: tuple[str, ...]) -> list[FileChange]:
    """A change outside the working directory matches only a glob that starts with as many `../`."""
    globs_by_count: dict[int, list[str]] = {}
    for count, glob in map(_split_parents, globs):
        globs_by_count.setdefault(count, []).append(glob)
    glob_sets = {count: compile_workspace_globs(items) for count, items in globs_by_count.items()}
    split_paths = (_split_parents(change.path) for change in changes)
    return [
        change
        for change, (count, path) in zip(changes, split_paths, strict=True)
        if count not in glob_sets or not glob_sets[count].matches_path(path)
    ]


def _format_changes(changes: list[FileChange]) -> Message:
    items = [
        Message(_CHANGE_CODES[change.kind], path=change.path) if index < _MAX_LISTED_CHANGES else change.path
        for index, change in enumerate(changes)
    ]
    return format_list(items, _MAX_LISTED_CHANGES)


def _require_workspace_paths(key: str, paths: tuple[str, ...]) -> None:
    for path in paths:
        if normalize_relative_path(path) is None:
            raise ValueError(Message("checks.path-outside-workspace", key=key, path=make_quote(path)))
