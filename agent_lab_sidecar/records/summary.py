"""Run summaries: the fields that lists and the matrix need, without the trace."""

from collections.abc import Iterable
from typing import Literal

from msgspec import to_builtins
from msgspec.structs import replace

from ..common.codec import Record, encode_json
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
from ..common.text import make_excerpt
from .faults import Fault, get_run_fault
from .files import UserEdit
from .project import Project
from .replay import ReplayMode
from .run import Instruction, Run, Stats
from .task_identity import list_prompt_keys


class ReplaySummary(Record, frozen=True, gc=False):
    """The fields of a Replay that lists need."""

    kind: Literal["replay", "suite", "experiment"]
    mode: ReplayMode
    job: str
    baseline_id: str | None
    copy_path: str
    has_start_directory: bool = False
    """Whether it started from a directory that the user chose instead of its baseline's start state."""


class RunSummary(Record, frozen=True, gc=False):
    """A run without its trace and its long texts."""

    id: str
    task_key: str
    variant: str
    title: str
    prompt: str
    """The start of the prompt, on one line."""
    session_id: str
    cwd: str | None
    created_at: int
    updated_at: int
    stats: Stats
    end_reason: str | None
    fault: Fault | None
    start_snapshot: str | None
    end_snapshot: str | None
    replay: ReplaySummary | None
    fingerprint: str
    """A hash of the fingerprint without `approval`, since a replay never asks for approval."""
    superseded: bool = False
    """Whether another run is a continuation of this one."""
    intermediate_snapshots: tuple[str, ...] = ()
    project: Project | None = None
    prompt_keys: tuple[str, ...] = ()
    """The task key that the prompts alone give, then the one that releases up to 0.6 gave, if it differs.

    Empty unless the run has a project and its task key derives from them.
    """
    definition: str | None = None
    """The digest of the suite task's definition."""
    user_edit_ids: tuple[str, ...] = ()
    """The prompt index and the snapshots of each of the user's edits."""
    settings_digest: str = ""
    """Like `fingerprint`, without the instructions."""
    instructions_digest: str | None = None
    """Covers the instructions that the model always gets. None if they are unknown."""
    on_demand_digests: str = ""
    """A space-separated `NAME:TEXT` pair of digests for each skill body and nested file that is known."""


class FileProblem(Record, frozen=True):
    """A file in the store that cannot be used."""

    path: str
    message: Message
    remedy: Message
    task_key: str | None = None
    """The task that the file belongs to, if that can be determined."""


def summarize_run(run: Run) -> RunSummary:
    """Return the summary of `run`."""
    replay_summary = None
    if replay := run.replay:
        replay_summary = ReplaySummary(
            replay.kind, replay.mode, replay.job, replay.baseline_id, replay.copy.path, bool(replay.start_directory)
        )
    settings = to_builtins(replace(run.fingerprint, approval=None, instructions=None))
    del settings["instructions"]
    settings_digest, instructions = _hash_value(settings), run.fingerprint.instructions
    return RunSummary(
        id=run.id,
        task_key=run.task_key,
        variant=run.variant,
        title=make_excerpt(run.title),
        prompt=make_excerpt(run.prompt),
        session_id=run.session.id,
        cwd=run.session.cwd,
        created_at=run.session.created_at,
        updated_at=run.session.updated_at,
        stats=run.stats,
        end_reason=run.end_reason,
        fault=get_run_fault(run),
        start_snapshot=run.files.start,
        end_snapshot=run.files.end,
        replay=replay_summary,
        fingerprint=_hash_value((settings, instructions)) if instructions else settings_digest,
        intermediate_snapshots=run.files.list_intermediate_snapshots(),
        project=run.project,
        prompt_keys=list_prompt_keys(run),
        definition=run.definition.digest if run.definition else None,
        user_edit_ids=tuple(map(format_edit_id, run.files.user_edits)),
        settings_digest=settings_digest,
        instructions_digest=(
            None if instructions is None else _hash_value([item for item in instructions if not item.is_on_demand])
        ),
        on_demand_digests=_format_digests(item for item in instructions or () if item.is_on_demand),
    )


def format_edit_id(edit: UserEdit) -> str:
    """Return an id of `edit` that a baseline and its trials share."""
    return f"{edit.prompt_index}:{edit.before}:{edit.after}"


def _hash_value(value: object) -> str:
    return compute_hex_digest(encode_json(value))[:12]


def _format_digests(instructions: Iterable[Instruction]) -> str:
    return " ".join(f"{_hash_value((item.kind, item.name))[:8]}:{item.text_hash[:8]}" for item in instructions)
