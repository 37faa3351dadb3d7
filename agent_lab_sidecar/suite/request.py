"""What a user can ask of a suite job, and the part of it that is stored for a resume."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, field

from ..analysis.gate_types import MAX_REPEATS
from ..common.codec import Record, StrictRecord, decode_json, encode_indented
from ..common.errors import NotFoundError
from ..common.filesystem import write_atomically
from ..common.messages import Message
from ..jobs.limits import Budget
from ..jobs.store import get_job_file
from ..records.constraints import NonBlankString
from ..store.store import Store

MAX_CONCURRENCY = 256
_PathString = Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=4096)]
_RESUME_STATE_SUFFIX = ".suite.json"


class SuiteRequest(StrictRecord, frozen=True):
    """Asks to run a suite file."""

    suite: _PathString
    """The path of the suite file. Over HTTP, it must be absolute."""
    tasks: tuple[str, ...] = ()
    """Run only these tasks. `*` matches any text."""
    variants: tuple[str, ...] = ()
    """Run only these variants, and the baseline."""
    repeats: Annotated[int, Meta(ge=1, le=MAX_REPEATS)] | None = None
    """Overrides the suite's."""
    recorded_model: bool = False
    baseline: _PathString | None = None
    """The --out directory of an earlier job, to compare with. Over HTTP, it must be absolute."""
    baseline_variant: str | None = None
    """Which variant in `baseline` to compare with, if it has several."""
    live_tools: tuple[NonBlankString, ...] = ()
    """Tools that may run although they act outside the sandbox. `*` matches any text."""
    concurrency: Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)] | None = None
    budget: Budget = Budget()
    """Each limit that is set overrides the suite's."""

    def get_options(self) -> SuiteOptions:
        """Return the fields that decide which trials run."""
        baseline = str(Path(self.baseline).resolve()) if self.baseline else None
        return SuiteOptions(
            self.tasks, self.variants, self.repeats, self.recorded_model, baseline, self.baseline_variant
        )


class SuiteOptions(Record, frozen=True):
    """The fields of a SuiteRequest that a resume cannot change."""

    tasks: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    repeats: int | None = None
    recorded_model: bool = False
    baseline_directory: str | None = field(default=None, name="stored")
    baseline_variant: str | None = field(default=None, name="storedVariant")


class ResumeState(Record, frozen=True):
    """What is needed to plan a suite job again."""

    digest: str
    options: SuiteOptions = field(name="choices")
    budget: Budget
    """The limits that requests have overridden."""
    live_tools: tuple[str, ...] = ()
    """The patterns that requests have added."""
    suite_path: str | None = None
    """Absolute. None if a release up to 0.6.0 started the job."""
    output_paths: tuple[str, ...] = ()
    """Where reports went. No workspace may contain these."""
    is_restricted: bool = False
    """Whether the user has never named the suite file in a command, so that no resume may trust it."""


def read_resume_state(store: Store, job_id: str) -> ResumeState:
    """Return the resume state of `job_id` in `store`."""
    path = get_job_file(store, job_id, _RESUME_STATE_SUFFIX)
    if not path.exists():
        raise NotFoundError(Message("suite-jobs.not-found", job_id=job_id))
    return decode_json(path.read_bytes(), ResumeState, str(path))


def write_resume_state(store: Store, job_id: str, state: ResumeState) -> None:
    """Store `state` for `job_id` in `store`."""
    write_atomically(get_job_file(store, job_id, _RESUME_STATE_SUFFIX), encode_indented(state))
