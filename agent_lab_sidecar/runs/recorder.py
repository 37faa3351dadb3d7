"""Stores captured runs with what only this machine knows about them: snapshots, project and skill files."""

from contextlib import suppress

from msgspec.structs import replace

from ..capture.identifiers import rehash_texts
from ..capture.run_builder import CapturedRun
from ..common.errors import NotFoundError
from ..masking.masker import Masker
from ..records.files import RunFiles
from ..records.run import Run
from ..records.task_identity import build_prompt_text
from ..snapshots.turn_index import find_run_files
from ..store.store import Store
from ..store.write_lock import lock_store
from ..workspace.skill_files import complete_instructions
from ..workspace.start_states import retain_start_state
from ..workspace.task_assignment import TaskAssigner

_WORKING_COPY_SUFFIX = "+lab-copy"


class RunRecorder:
    """Stores the runs of one operation in `store`. `masker` masks what it adds to them."""

    def __init__(self, store: Store, masker: Masker) -> None:
        self._store, self._masker = store, masker
        self.assigner = TaskAssigner(store)

    def store_run(self, captured: CapturedRun, *, is_new_capture: bool) -> Run:
        """Store `captured`. A run that is already stored only gains the data that it is missing.

        Without `is_new_capture`, it comes from a store, so this machine's directories say nothing about it.
        """
        store, run = self._store, captured.run
        is_in_copy = run.replay is None and store.is_in_working_copy(run.session.cwd or "")
        if is_in_copy and run.session.source == "dsh":
            # Without replay data, it is unknown whether such a session was live or complete.
            run = replace(run, variant=run.variant.removesuffix(_WORKING_COPY_SUFFIX) + _WORKING_COPY_SUFFIX)
        if not (run.files.start and run.files.end):
            run = replace(run, files=_select_run_files(run.files, find_run_files(store, run)))
        texts = captured.texts
        if is_new_capture and not run.replay:
            run, texts = self._add_skill_bodies(CapturedRun(run, texts))
            if run.session.cwd:
                project = self.assigner.projects.identify_project(run.session.cwd, run.files.start)
                # The path of a copy does not tell which directory it is a copy of.
                run = replace(run, project=replace(project, store_id=None) if is_in_copy else project)
        with lock_store(store):
            stored = None
            for run_id in filter(None, (captured.alternative_id, run.id)):
                with suppress(NotFoundError):
                    stored = store.read_run(run_id)
            # An import can read a trial's log before the trial is recorded.
            if stored and (stored.replay or not run.replay):
                run = _fill_missing_data(stored, run)
            elif run.project:
                run = self.assigner.assign_task(run)
                retain_start_state(store, self.assigner.list_runs(run.task_key), run)
                self.assigner.retain_previous_start_states(run)
            texts = {text_hash: texts[text_hash] for text_hash in run.fingerprint.list_hashes() if text_hash in texts}
            if run != stored or None in map(store.read_text, texts):
                store.write_run(run, texts)
                self.assigner.add_run(run)
            if stored and stored.id != run.id:
                store.remove_run(stored.id)
        return run

    def _add_skill_bodies(self, captured: CapturedRun) -> tuple[Run, dict[str, str]]:
        run, texts, _ = complete_instructions(self._store, captured)
        if texts.keys() <= captured.texts.keys():
            return run, texts
        masker = self._masker.with_runs(run)
        return rehash_texts(run, {text_hash: masker.mask(text) for text_hash, text in texts.items()})


def _fill_missing_data(stored: Run, new: Run) -> Run:
    """Return `stored` with what an earlier release did not record. Its task and its masked texts do not change."""
    run = replace(
        stored,
        files=_select_run_files(stored.files, new.files),
        commands=stored.commands or new.commands,
        approved_calls=stored.approved_calls or new.approved_calls,
        definition=stored.definition or new.definition,
    )
    if stored.fingerprint.instructions is None:
        run = replace(run, fingerprint=replace(run.fingerprint, instructions=new.fingerprint.instructions))
    if len(stored.prompts) == len(new.prompts):
        pairs = zip(stored.prompts, new.prompts, strict=True)
        run = replace(run, prompts=tuple(replace(old, retry=old.retry or prompt.retry) for old, prompt in pairs))
    if (run.prompts, run.commands) != (stored.prompts, stored.commands):
        run = replace(run, prompt=build_prompt_text(run.prompts, run.commands))
    return run


def _select_run_files(current: RunFiles, candidate: RunFiles) -> RunFiles:
    """Return `candidate` if it adds information to `current` without contradicting it, and otherwise `current`."""
    is_consistent = current.start in (None, candidate.start) and current.end in (None, candidate.end)
    adds_information = (current.start, current.end) != (candidate.start, candidate.end) or current == RunFiles()
    return candidate if is_consistent and adds_information else current
