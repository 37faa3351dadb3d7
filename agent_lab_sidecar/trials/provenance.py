"""Records the conditions that decide which other runs a trial's run is pooled with."""

from contextlib import suppress

from msgspec.structs import replace

from ..capture.run_builder import CapturedRun
from ..common.errors import LabError
from ..records.run import TaskDefinition
from ..store.store import Store
from ..workspace.projects import ProjectResolver
from ..workspace.skill_files import complete_instructions


def add_provenance(store: Store, captured: CapturedRun, definition: TaskDefinition | None) -> CapturedRun:
    """Return the unmasked trial `captured` with its project, `definition` and skill bodies.

    The run must have its files and replay data. Its baseline is read from `store`.
    """
    run = replace(captured.run, definition=definition)
    if run.replay and run.replay.baseline_id:
        with suppress(LabError):
            baseline = store.read_run(run.replay.baseline_id, replies=False)
            run = replace(run, project=baseline.project)
    elif run.replay and run.replay.kind == "experiment" and (origin := run.replay.copy.origin):
        directory = replace(run.replay.copy, path=origin).working_directory
        run = replace(run, project=ProjectResolver(store).identify_project(directory))
    return complete_instructions(store, captured._replace(run=run))
