"""The result types of a comparison. A is the baseline and B the candidate."""

from typing import Literal

from msgspec import field

from ..common.codec import Record
from ..common.messages import Message
from ..records.run import Call, Fingerprint, InstructionKind, Outcome, Session

RowStatus = Literal["same", "args", "result", "flip", "missing", "added"]
ChangeKind = Literal["added", "changed", "deleted"]
MetricName = Literal[
    "toolCalls", "failures", "steps", "totalTokens", "inputTokens", "outputTokens", "cacheReadTokens", "durationMs"
]
FingerprintField = Literal[
    "provider", "model", "effort", "preset", "tools", "systemPrompt", "sandbox", "approval", "instructions", "skills"
]


class DiffLine(Record, frozen=True, gc=False):
    """One line of a text diff."""

    kind: Literal["same", "removed", "added"]
    a: int | None
    b: int | None
    """The 1-based line numbers in each text."""
    parts: tuple[str, ...]
    """The segments of the line. Those at odd indexes are the changed words."""


class DiffSection(Record, frozen=True):
    """Consecutive lines of a text diff that are all changed or all unchanged."""

    folded: bool
    """Whether the lines are unchanged and outside the context of every change."""
    count: int
    lines: tuple[DiffLine, ...]
    """Fewer than `count` if lines of a very long text are omitted."""


class TextDiff(Record, frozen=True):
    """A line and word diff of two texts."""

    same: bool
    sections: tuple[DiffSection, ...]


class RowSide(Record, frozen=True, gc=False):
    """One run's call in a row."""

    index: int
    """The index of the call in its run's trace."""
    outcome: Outcome
    turn: int
    step: int
    preview: str


class Row(Record, frozen=True, omit_defaults=True, gc=False):
    """One row of the alignment: a pair of calls, or a call that only one run made."""

    status: RowStatus
    name: str
    a: RowSide | None = None
    b: RowSide | None = None
    depth: int = 0
    parent: int | None = None
    """The index of the row that this one is nested under."""
    changed_keys: tuple[str, ...] = ()
    is_baseline_variation: bool = field(default=False, name="usual")
    """The same difference also occurs between A and its repeats."""


class ArgumentDiff(Record, frozen=True):
    """The diff of one argument of a row's calls."""

    key: str
    """Empty when the arguments are not an object."""
    in_a: bool
    in_b: bool
    diff: TextDiff


class RowDetail(Record, frozen=True):
    """The full calls of one row, with the diffs of their arguments and results."""

    a: Call | None
    b: Call | None
    """The calls as recorded, noise included."""
    arguments: tuple[ArgumentDiff, ...]
    result: TextDiff


class RowCounts(Record, frozen=True):
    """The number of rows with each status."""

    same: int = 0
    args: int = 0
    result: int = 0
    flip: int = 0
    missing: int = 0
    added: int = 0


class ScoreParts(Record, frozen=True):
    """The components of the score, each from 0 to 100. Their weights are 60%, 25% and 15%."""

    trace: float
    tokens: float
    failures: float


class MetricDelta(Record, frozen=True):
    """One metric of both runs. `delta` is B minus A."""

    name: MetricName
    a: int
    b: int
    delta: int


class ToolTotals(Record, frozen=True):
    """The numbers of calls and failed calls to one tool in each run."""

    name: str
    calls_a: int
    calls_b: int
    failures_a: int
    failures_b: int


class FingerprintDifference(Record, frozen=True):
    """A configuration field whose value differs between the runs."""

    field: FingerprintField
    a: str | None
    b: str | None


class ToolChange(Record, frozen=True):
    """A tool whose definition differs between the runs."""

    name: str
    kind: ChangeKind
    description: TextDiff
    parameters: TextDiff


class InstructionChange(Record, frozen=True):
    """An instruction file, or the description or the body of a skill, that differs between the runs."""

    source: InstructionKind
    name: str
    kind: ChangeKind
    diff: TextDiff | None
    """None if a text is not in the store."""


class FileDifference(Record, frozen=True):
    """A path at which the resulting files of the runs differ."""

    path: str
    kind: ChangeKind
    """The change from A's resulting files to B's: an `added` file is only in B."""
    by_a: ChangeKind | None
    by_b: ChangeKind | None
    """The change that each run made. If both are None, the file differed before the runs started."""


class FileDiff(Record, frozen=True):
    """The content diff of one resulting file."""

    path: str
    size_a: int | None
    size_b: int | None
    """None if the file does not exist on that side."""
    diff: TextDiff | None
    problem: Literal["binary", "too-large", "not-a-file"] | None = None
    """The reason that `diff` is None."""


class ComparedRun(Record, frozen=True):
    """The metadata of one side of a comparison."""

    id: str
    task_key: str
    variant: str
    title: str
    session: Session
    fingerprint: Fingerprint
    end_reason: str | None
    prompt: str
    final_text: str
    """Both as recorded, noise included."""


class Comparison(Record, frozen=True, kw_only=True):
    """The comparison of two runs."""

    a: ComparedRun
    b: ComparedRun
    score: float
    parts: ScoreParts
    counts: RowCounts
    first_divergence: int | None
    """The index of the first row that is not `same`."""
    repeats: tuple[str, ...]
    """The ids of the runs from which the baseline variation was computed."""
    metrics: tuple[MetricDelta, ...]
    tools: tuple[ToolTotals, ...]
    fingerprint: tuple[FingerprintDifference, ...]
    system_prompt: TextDiff | None
    """Set when the two differ and both texts are known."""
    tool_changes: tuple[ToolChange, ...]
    instruction_changes: tuple[InstructionChange, ...]
    """Empty if the instructions of either run are unknown."""
    prompt: TextDiff
    final_text: TextDiff
    files: tuple[FileDifference, ...] | None
    """None when the resulting files of either run are not known."""
    notes: tuple[Message, ...]
    rows: tuple[Row, ...]


class FailureFeature(Record, frozen=True):
    """A property whose frequency differs between passing and failing runs."""

    kind: Literal["tool", "call", "failed-call", "file"]
    """The run used this tool, made this exact call, made this call and it failed, or changed this file."""
    name: str
    """The tool name, or the file's path."""
    detail: str
    """The call's preview. For a file it is a `ChangeKind`, and for a tool it is empty."""
    passing: int
    failing: int
    """The number of runs in each group that have the feature."""
    passing_total: int
    failing_total: int
    """The size of each group. For a file, only runs whose file changes are known count."""


class FailureFeatures(Record, frozen=True):
    """The numbers of passing and failing runs, and the features that distinguish them."""

    passing: int
    failing: int
    features: tuple[FailureFeature, ...]
    """Sorted by the difference in frequency, in descending order."""
