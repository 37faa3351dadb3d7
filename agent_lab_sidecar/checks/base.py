"""The base classes of checks and evidence requests, and the evidence that a check can read."""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple, Protocol, Self

import msgspec
from msgspec import UNSET, Meta, UnsetType

from ..common.codec import Record, StrictRecord, encode_json
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
from ..common.text import make_excerpt
from ..records.files import RunFiles
from ..records.run import Run
lazy from ..common.path_rewriting import map_strings

Count = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(min_length=1, max_length=10_000)]

_MAX_QUOTE_CHARS = 200


class CheckOutcome(NamedTuple):
    """The result of a conclusive check."""

    ok: bool
    detail: Message
    """The expected and the actual value."""


class InconclusiveCheckError(Exception):
    """The evidence is insufficient to evaluate the check. This is not the agent's failure."""

    def __init__(self, reason: Message, remedy: Message | None = None) -> None:
        """Without `remedy`, the catalog's remedy for `reason` is used."""
        self.reason = reason
        self.remedy = reason.get_remedy() if remedy is None else remedy
        super().__init__(self.reason, self.remedy)


class EvidenceEntry(Record, frozen=True):
    """An entry of the evidence cache.

    All evidence has the format of a process result, so export, import and transfer need not know its request type.
    """

    exit_code: int | None
    """None if the process was killed."""
    timed_out: bool = False
    output: str = ""
    duration_ms: int = 0
    message: Message | UnsetType = UNSET
    """`output` with its code, if Agent Lab wrote it. Releases up to 0.6.0 did not store it."""

    @classmethod
    def from_outcome(cls, outcome: CheckOutcome) -> Self:
        """Return the entry that stores `outcome`."""
        return cls(0 if outcome.ok else 1, output=str(outcome.detail), message=outcome.detail)

    def to_outcome(self) -> CheckOutcome:
        """Return the outcome that this entry stores."""
        if self.message is not UNSET and self.message == self.output:
            return CheckOutcome(self.exit_code == 0, self.message)
        return CheckOutcome(self.exit_code == 0, Message.from_text(self.output))


class EvidenceRequest(Record, frozen=True):
    """Evidence that a collector must produce before evaluation. `grading.collection` maps each subclass to one."""

    needs_approval: ClassVar[bool] = True
    """Whether a request from an imported directory is collected only after the user has approved it."""

    @property
    def key(self) -> str:
        """The key in a run's evidence cache. It must be stable, and differ whenever the evidence could differ."""
        raise NotImplementedError

    def list_required_snapshots(self, files: RunFiles) -> tuple[str | None, ...]:
        """Return the snapshot ids of `files` that the collector reads, with None for one that the run lacks."""
        return ()


class PathInfo(NamedTuple):
    """The state of a workspace path after the run."""

    kind: Literal["file", "folder", "special", "absent", "outside"]
    source: Message
    """Says whether the snapshot or a directory was read."""
    content: bytes = b""
    is_private: bool = False
    """Whether `content` must not be quoted."""


class Evidence(Protocol):
    """Read-only access to a run and its context. A method raises InconclusiveCheckError if its data is unavailable."""

    @property
    def run(self) -> Run:
        """The run that is graded."""

    def inspect_path(self, path: str, *, read_content: bool) -> PathInfo:
        """Return the state of the normalized relative POSIX `path`, with a file's content if `read_content`."""

    def get_collected(self, request: EvidenceRequest) -> EvidenceEntry:
        """Return the cached evidence for `request`."""

    def find_stored_outcome(self, key: str) -> CheckOutcome | None:
        """Return the outcome that was stored under `key` when the run's files were available, or None."""

    def compute_similarity(self, run_id: str) -> float:
        """Return the similarity to the run `run_id`, from 0 to 100."""

    def mask(self, text: str) -> str:
        """Return `text` without secrets, for a detail. The run may have been stored before they were known."""

    def mask_like(self, text: str, reference: str) -> str:
        """Return `text` with the secrets masked that are masked in `reference`."""


class BaseCheck(StrictRecord, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    """The base class of check types. A subclass declares what it reads, so that callers never test its class."""

    depends_on_workspace: ClassVar[bool] = False
    """Whether the outcome depends on the files that the run left in its workspace."""

    hard: Annotated[bool, Meta(description="In a suite, one failure of this check fails the whole suite.")] = False

    @property
    def type(self) -> str:
        """The value of the `type` key, such as `file-exists`."""
        return str(self.__struct_config__.tag)

    @property
    def outcome_key(self) -> str | None:
        """The cache key under which the outcome is stored for stores without the run's files, or None if it is not."""
        return None

    def list_evidence_requests(self) -> tuple[EvidenceRequest, ...]:
        """Return the requests that must be collected before `evaluate` is conclusive."""
        return ()

    def list_cache_keys(self) -> list[str]:
        """Return all keys that this check uses in a run's evidence cache."""
        keys = [request.key for request in self.list_evidence_requests()]
        return [*keys, outcome_key] if (outcome_key := self.outcome_key) else keys

    def list_workspace_paths(self) -> tuple[str, ...]:
        """Return the paths that `evaluate` passes to `Evidence.inspect_path`."""
        return ()

    def list_reference_run_ids(self) -> tuple[str, ...]:
        """Return the ids of the other runs that `evaluate` reads."""
        return ()

    def replace_reference_run_ids(self, ids: Mapping[str, str]) -> Self:
        """Return this check with each reference run id that is a key of `ids` replaced by its value."""
        return self

    def relativize_paths(self, workspace: str) -> Self:
        """Return this check with the paths that start with `workspace` relative to the workspace root."""
        return self.map_text(lambda text: text.replace(f"{workspace}/", "").replace(workspace, "."))

    def map_text(self, transform: Callable[[str], str]) -> Self:
        """Return this check with `transform` applied to every string. The result is validated."""
        return msgspec.convert(map_strings(msgspec.json.decode(encode_json(self)), transform), type(self))

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Return the outcome, or raise InconclusiveCheckError. This only reads `evidence`, and has no side effect."""
        raise NotImplementedError


def compute_cache_key(value: object) -> str:
    """Return the evidence cache key for `value`, which is a digest of its JSON."""
    return compute_hex_digest(encode_json(value))[:16]


def make_quote(text: str) -> str:
    """Return the excerpt of `text` that a detail quotes. Mask `text` first, because the excerpt may split a secret."""
    return make_excerpt(text, _MAX_QUOTE_CHARS)


def contains_text(text: str, expected: str) -> bool:
    """Return whether `text` contains `expected`. An LF in `expected` also matches CRLF in `text`."""
    return expected in text or ("\n" in expected and expected in text.replace("\r\n", "\n"))


def contains_masked_text(evidence: Evidence, text: str, expected: str) -> bool:
    """Return whether the run's `text` contained `expected` before it was masked."""
    return contains_text(text, expected) or contains_text(text, evidence.mask_like(expected, text))


def require_complete_trace(run: Run) -> None:
    """Raise InconclusiveCheckError if `run` lacks calls or tokens. Call it when those could change the outcome."""
    if missing_ids := [subagent.session_id for subagent in run.subagents if subagent.missing]:
        raise InconclusiveCheckError(Message("checks.subagent-log-missing", session_id=missing_ids[0]))
    if run.nested_unknown:
        raise InconclusiveCheckError(Message("checks.nested-calls-unknown"))
