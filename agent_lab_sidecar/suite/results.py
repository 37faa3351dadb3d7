"""The results of a suite run: its report, and the output directory that a later run can use as its baseline."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from ..analysis.gate_types import GateTrial, GateVerdict
from ..checks.registry import Check
from ..common.codec import Record, decode_json, encode_indented
from ..common.errors import InvalidInputError, LabError, NotFoundError
from ..common.filesystem import read_regular_file, write_atomically
from ..common.messages import Message
from ..grading.publishing import prepare_for_publication
from ..jobs.state import JobState
from ..masking.masker import Masker
from ..records.faults import Fault
from ..records.replay import IsolationLevel, ReplayMode
from ..records.run import FORMAT_VERSION, Run
from ..runs.checks_import import TRIALS_FILE
from ..runs.json_files import copy_evidence
from ..store.check_files import build_definition, get_checks_path, get_evidence_directory, write_checks
from ..store.store import Store

VERDICT_FILE = "verdict.json"


class SuiteTrial(GateTrial, frozen=True):
    """The outcome of one trial of a suite."""

    run_id: str | None = None
    failed_checks: tuple[Message, ...] = ()
    fault: Fault | None = None
    isolation: IsolationLevel | None = None


class SuiteReport(GateVerdict, frozen=True):
    """The verdict of a suite run, with its trials."""

    suite: str
    job: str | None
    """None if the job could not start."""
    state: JobState
    mode: ReplayMode
    spent_tokens: int
    spent_ms: int
    problems: tuple[Message, ...]
    """Why trials could not run, with the remedies."""
    notes: tuple[Message, ...]
    task_keys: dict[str, str]
    variant_keys: dict[str, str]
    """Only of the variants that were run."""
    trials: tuple[SuiteTrial, ...]
    """Sorted by task, including those of a stored baseline."""

    def list_trials(self, task: str, variant: str | None, outcome: str) -> list[SuiteTrial]:
        """Return the trials of `task` and `variant` that have `outcome`."""
        start, stop = (bisect(self.trials, task, key=attrgetter("task")) for bisect in (bisect_left, bisect_right))
        return [trial for trial in self.trials[start:stop] if (trial.variant, trial.outcome) == (variant, outcome)]


class StoredResults(Record, frozen=True, kw_only=True):
    """The content of `trials.json` in an output directory."""

    format: int = FORMAT_VERSION
    mode: ReplayMode
    repeats: int
    tasks: dict[str, str]
    """The digest of each task by name, which shows whether the task has changed since."""
    task_keys: tuple[str, ...]
    trials: tuple[SuiteTrial, ...]


def read_results(output_directory: Path) -> StoredResults:
    """Return the results that `write_results` wrote to `output_directory`."""
    path = output_directory / TRIALS_FILE
    try:
        results: StoredResults = decode_json(read_regular_file(path), StoredResults, str(path))
    except OSError as error:
        message = Message("common.read-failed", path=path, reason=error.strerror)
        raise NotFoundError(message, Message("tasks.pass-output-directory")) from None
    if results.format > FORMAT_VERSION:
        raise InvalidInputError(Message("common.newer-format", path=path, format_version=results.format))
    return results


def write_results(
    store: Store,
    masker: Masker,
    output_directory: Path,
    results: StoredResults,
    checks: Mapping[str, tuple[str, Sequence[Check]]],
    digests: Mapping[str, str] = frozendict(),
) -> None:
    """Write `results`, `checks` and their runs in `store` to `output_directory`, masked by `masker`.

    `checks` maps each task key to the task's name and checks, and `digests` each name to its definition's digest.
    Only the files of an earlier suite run are replaced.
    """
    output, masker = Store(output_directory), masker.with_file_cache()
    published_ids: dict[str, str] = {}
    for task_key, (name, task_checks) in checks.items():
        digest = digests.get(name)
        run_ids = {run_id for check in task_checks for run_id in check.list_reference_run_ids()}
        run_ids |= {trial.run_id for trial in results.trials if trial.task == name and trial.run_id}
        runs = _read_existing_runs(store, run_ids)
        task_masker = masker.with_runs(*runs)
        masked_checks = task_masker.mask_all(tuple(task_checks))
        # A cache key is a digest of its check, so it would confirm a guess of a secret that is masked in the check.
        renamed_keys = dict(zip(_list_cache_keys(task_checks), _list_cache_keys(masked_checks), strict=True))
        published = {run.id: prepare_for_publication(store, task_masker, run) for run in runs}
        published_ids |= {run_id: captured.run.id for run_id, captured in published.items()}
        published_checks = tuple(check.replace_reference_run_ids(published_ids) for check in masked_checks)
        trial_run_ids = {trial.run_id for trial in results.trials if trial.task == name}
        for run_id, (run, texts, _) in published.items():
            definition = (
                build_definition(digest, published_checks) if digest and run_id in trial_run_ids else run.definition
            )
            output.write_run(replace(run, definition=definition), texts)
            copy_evidence(store, run_id, output, run.id, task_masker, renamed_keys)
        write_checks(output, task_key, name, published_checks, definition=digest)
    _remove_stale_files(output_directory, set(published_ids.values()), set(checks))
    trials = tuple(replace(trial, run_id=published_ids.get(trial.run_id or "")) for trial in results.trials)
    write_atomically(output_directory / TRIALS_FILE, encode_indented(replace(results, trials=trials)))


def _remove_stale_files(output_directory: Path, current_run_ids: set[str], current_task_keys: set[str]) -> None:
    """Remove the runs and checks that the previous `trials.json` lists and that were not written again."""
    output = Store(output_directory)
    with suppress(LabError):
        previous = read_results(output_directory)
        for run_id in {trial.run_id for trial in previous.trials if trial.run_id} - current_run_ids:
            for path in (output.get_run_path(run_id), *get_evidence_directory(output, run_id).glob("*.json")):
                path.unlink(missing_ok=True)
        for task_key in set(previous.task_keys) - current_task_keys:
            get_checks_path(output, task_key).unlink(missing_ok=True)


def _read_existing_runs(store: Store, run_ids: Iterable[str]) -> list[Run]:
    return [store.read_run(run_id) for run_id in run_ids if store.get_run_path(run_id).exists()]


def _list_cache_keys(checks: Iterable[Check]) -> list[str]:
    return [key for check in checks for key in check.list_cache_keys()]
