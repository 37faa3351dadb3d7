"""Converts a recorded run into a suite task that can be committed."""

import io
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import field
from msgspec.structs import replace

from ..checks.registry import Check
from ..common.codec import Record, encode_json
from ..common.errors import ConflictError, InvalidInputError
from ..common.filesystem import write_atomically
from ..common.messages import Message
from ..common.text import format_list
from ..common.yaml_reader import read_yaml_text
from ..dsh.bundle import list_default_tool_names
from ..grading.grader import grade_run
from ..masking.masker import Masker
from ..records.files import UserEdit
from ..records.keys import DEFAULT_PRESET
from ..records.placeholders import PLACEHOLDER, has_placeholder
from ..records.run import Run
from ..replay.planner import list_caveats, plan_replay
from ..replay.request import ReplayRequest
from ..snapshots.store import SnapshotStore
from ..store.check_files import read_checks
from ..store.index import RunIndex
from ..store.write_lock import lock_store
from ..tasks.suggestions import suggest_checks
from ..trials.spec import TrialSpec
from ..workspace.paths import ROOT_VARIABLE
from ..workspace.start_states import find_baseline
from .format import (
    MAX_NAME_CHARS,
    WORKSPACE_VARIABLE,
    Name,
    Suite,
    SuiteEdit,
    SuiteFile,
    SuiteTask,
    SuiteVariant,
    get_tasks_directory,
    parse_suite,
)
from .portable_text import TextRewriter, build_portable_rewriter, export_run, make_root_relative
from .setup_inference import infer_setup
from .start_state_export import FileSelection, SnapshotExporter
from .yaml_editor import format_yaml, insert_entry

# These override the repository's rules, which could ignore or convert the files of a start state.
_GIT_RULE_FILES = frozendict(
    {
        ".gitattributes": b"* -text -eol -filter -ident -working-tree-encoding -export-ignore -export-subst\n",
        ".gitignore": b"!*\n.DS_Store\n.env\n__pycache__/\n",
    }
)


class PromotionResult(Record, frozen=True):
    """The task that `promote_run` added to a suite."""

    suite: str
    task: str
    task_key: str
    """The task's key in the matrix, after the suite has run."""
    directory: str = field(name="folder")
    """The directory of the task's files, relative to the suite file."""
    notes: tuple[Message, ...]


class _Draft(NamedTuple):
    """A promotion that has not been written yet."""

    suite_text: str
    files: dict[str, bytes]
    """The contents by path, relative to the suite file."""
    result: PromotionResult


def promote_run(
    index: RunIndex,
    masker: Masker,
    run_id: str,
    path: Path,
    name: str | None,
    workspace: Path | None,
    selection: FileSelection,
    setup: Sequence[str] = (),
) -> PromotionResult:
    """Add the run `run_id` as the task `name` to the suite file at `path`. On an error, no task is written.

    `workspace` replaces the run's start state, and `selection` filters the start state's files. Without `setup`, the
    task has the run's setup commands, or else those that its lockfiles suggest.
    """
    original_text = _read_existing_text(path)
    request = ReplayRequest(
        runs=(run_id,), workspace=str(workspace.resolve()) if workspace else None, setup=tuple(setup)
    )
    draft = _build_draft(index, masker, request, path, original_text, name, selection, on_disk=True)
    task_directory = path.parent / draft.result.directory
    with lock_store(index.store):
        if original_text != _read_existing_text(path):
            raise ConflictError(Message("suite.modified-during-promotion", path=path))
        task_directory.mkdir(parents=True)
        try:
            for relative_path, data in draft.files.items():
                if not (target := path.parent / relative_path).exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(data)
                elif target.is_relative_to(task_directory):
                    raise InvalidInputError(Message("suite.file-name-collision", path=relative_path))
            mode = (task_directory.stat().st_mode & 0o666) if original_text is None else path.stat().st_mode
            write_atomically(path.resolve(), draft.suite_text.encode())
        except BaseException:
            shutil.rmtree(task_directory)
            raise
        path.chmod(mode)
    return draft.result


def build_suite_archive(index: RunIndex, masker: Masker, task_key: str) -> tuple[str, bytes]:
    """Return the name and the content of a zip file with a new suite that contains the task `task_key`."""
    path, request = Path("suite.yml"), ReplayRequest(runs=(find_baseline(index, task_key).id,))
    draft = _build_draft(index, masker, request, path, None, None, FileSelection(), on_disk=False)
    comments = "".join(f"# {re.sub(r'[^ -~]', '?', note)}\n" for note in draft.result.notes)
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for relative_path, data in {path.name: (comments + draft.suite_text).encode(), **draft.files}.items():
            archive.writestr(relative_path, data)
    return Path(draft.result.directory).name, stream.getvalue()


def _read_existing_text(path: Path) -> str | None:
    return read_yaml_text(path) if os.path.lexists(path) else None


def _build_draft(
    index: RunIndex,
    masker: Masker,
    request: ReplayRequest,
    path: Path,
    suite_text: str | None,
    name: str | None,
    selection: FileSelection,
    *,
    on_disk: bool,
) -> _Draft:
    """Without `on_disk`, `path` is a member of an archive, and the files around it are not consulted."""
    store, snapshots = index.store, SnapshotStore(index.store)
    run = store.read_run(request.runs[0])
    masker = masker.with_file_cache().with_runs(run).with_workspaces(request.workspace)
    (trial,) = plan_replay(index, masker, request, list_default_tool_names()).trials
    notes = list(list_caveats(run, trial))
    subdirectory = snapshots.get_subdirectory(trial.start_snapshot)
    if subdirectory:
        masker = masker.with_workspaces(str(snapshots.get_origin(trial.start_snapshot)))
    make_portable = build_portable_rewriter(run, masker.mask)
    title = read_checks(store, run.task_key).name or run.title or run.prompt
    if name is None:
        name = _make_slug(
            PLACEHOLDER.sub("", make_portable(title)).replace(WORKSPACE_VARIABLE, "").replace(ROOT_VARIABLE, "")
        )
    name = _validate_task_name(name)
    slug = _make_slug(name)

    if suite_text is None:
        project_name = path.resolve().parent.name if on_disk else slug
        suite_text = format_yaml({"name": f"{project_name}/{path.stem}", "repeats": 3})
    suite, tasks_directory = parse_suite(path, suite_text), get_tasks_directory(path)
    task_directory = f"{tasks_directory}/{slug}"
    if name in suite.content.tasks:
        raise ConflictError(Message("suite.task-exists", path=path, task=repr(name)))
    if on_disk and any(child.name.lower() == slug for child in (path.parent / tasks_directory).glob("*")):
        raise ConflictError(Message("suite.task-directory-exists", path=path.parent / task_directory))

    suite_directory, excluded_paths = (path.parent.resolve(), suite.list_private_paths()) if on_disk else (None, set())
    exporter = SnapshotExporter(store, masker, trial.start_snapshot, excluded_paths, selection)
    start_state = exporter.export_start_state(suite_directory)
    base = start_state.base
    start_directory = f"{task_directory}/{'overlay' if base else 'workspace'}"
    files = {f"{tasks_directory}/{file_name}": rules for file_name, rules in _GIT_RULE_FILES.items()}
    files |= {f"{start_directory}/{relative_path}": data for relative_path, data in start_state.files.items()}
    edits, edit_files = _export_edits(exporter, trial, task_directory)
    files |= edit_files
    notes += (note for edit in trial.user_edits for note in _iter_edit_notes(edit))
    setup = tuple(map(make_portable, trial.setup))
    if not setup and (setup := infer_setup(snapshots, trial.start_snapshot)):
        notes.append(Message("suite.setup-inferred", commands=format_list(setup)))

    checks, check_notes = _build_checks(index, run, trial, make_portable, subdirectory)
    published_ids = {}
    for reference_id in (reference_id for check in checks for reference_id in check.list_reference_run_ids()):
        published_id, data = export_run(store, store.read_run(reference_id), masker)
        published_ids[reference_id], files[f"{task_directory}/{published_id}.json"] = published_id, data
    recording = f"{task_directory}/recording.json" if run.replies and not run.nested_unknown else None
    if recording:
        _, files[recording] = export_run(store, run, masker)
    else:
        notes.append(Message("suite.recording-unavailable"))

    prompts = tuple(map(make_portable, trial.prompts))
    task = SuiteTask(
        prompt=prompts if prompts[1:] else prompts[0],
        workspace=replace(base, overlay=start_directory if start_state.files else None) if base else start_directory,
        working_directory=subdirectory or None,
        setup=tuple(make_root_relative(command, subdirectory).replace(WORKSPACE_VARIABLE, ".") for command in setup),
        user_edits=edits,
        checks=tuple(check.replace_reference_run_ids(published_ids) for check in checks),
        recording=recording,
        lab_tools=trial.lab_tools,
    )
    if has_placeholder(encode_json([task, masker.mask_all([call.args for call in run.trace])]).decode()):
        notes.append(Message("suite.masked-secret-in-task"))

    suite_text = _insert_task(suite, suite_text, name, task, _build_variant(trial, make_portable))
    all_notes = (*notes, *start_state.notes, *check_notes)
    return _Draft(
        suite_text, files, PromotionResult(str(path), name, suite.get_task_key(name), task_directory, all_notes)
    )


def _iter_edit_notes(edit: UserEdit) -> Iterator[Message]:
    """Yield a note for each part of `edit` that a task cannot repeat."""
    number = edit.prompt_index + 1
    for item in edit.installations:
        yield Message("suite.installation-not-promoted", prompt_number=number, packages=format_list(item.packages))
    if paths := [change.path for change in edit.ignored_changes]:
        yield Message("suite.ignored-edit-not-promoted", prompt_number=number, paths=format_list(paths))
    if paths := [change.path for change in edit.staged_changes if change.source != "after"]:
        yield Message("suite.staging-not-promoted", prompt_number=number, paths=format_list(paths))


def _export_edits(
    exporter: SnapshotExporter, trial: TrialSpec, task_directory: str
) -> tuple[tuple[SuiteEdit, ...], dict[str, bytes]]:
    """Return the user edits of `trial`, and their files in `task_directory`."""
    edits = []
    files: dict[str, bytes] = {}
    for number, (edit, versions) in enumerate(
        zip(trial.user_edits, exporter.export_edits(trial.user_edits), strict=True), 1
    ):
        if versions:
            old, new = (f"{task_directory}/edit-{number}/{name}" for name in ("old", "new"))
            stage = tuple(change.path for change in edit.staged_changes if change.source == "after")
            edits.append(SuiteEdit(edit.prompt_index + 1, new, old, stage))
            for directory, contents in zip((old, new), versions, strict=True):
                files |= {f"{directory}/{path}": data for path, data in contents.items()}
    return tuple(edits), files


def _insert_task(suite: Suite, text: str, name: str, task: SuiteTask, default_variant: SuiteVariant) -> str:
    """Return the suite's `text` with `task` added, and with `default_variant` if the suite has no variant."""
    path, content = suite.source.path, suite.content
    if not content.variants:
        text = insert_entry(path, text, "variants", "current", default_variant)
        content = replace(content, variants={"current": default_variant})
    text = insert_entry(path, text, "tasks", name, task)
    if not _decodes_as(path, text, replace(content, tasks=content.tasks | {name: task})):
        raise InvalidInputError(Message("suite.unsupported-layout", path=path))
    return text


def _decodes_as(path: Path, text: str, expected: SuiteFile) -> bool:
    try:
        return parse_suite(path, text).content == expected
    except InvalidInputError:
        return False


def _build_variant(trial: TrialSpec, make_portable: TextRewriter) -> SuiteVariant:
    variant = trial.variant
    preset = None if variant.preset == DEFAULT_PRESET else variant.preset
    system_prompt = trial.system_prompt and make_portable(trial.system_prompt)
    return SuiteVariant(variant.provider, variant.model, variant.effort, preset, system_prompt=system_prompt)


def _build_checks(
    index: RunIndex, run: Run, trial: TrialSpec, make_portable: TextRewriter, subdirectory: str
) -> tuple[list[Check], list[Message]]:
    """Return the task's checks, or else the suggested ones, with relative paths, and the notes about them."""
    checks, notes = trial.checks, []
    if not checks:
        checks = tuple(suggestion.check for suggestion in suggest_checks(index, run.id).suggestions)
        notes.append(Message("suite.suggested-checks-added"))
    elif grade_run(index.store, run, checks).status == "failed":
        notes.append(Message("suite.promoted-run-fails-checks"))
    checks = tuple(
        check.map_text(lambda text: make_root_relative(make_portable(text), subdirectory)) for check in checks
    )
    return [check.relativize_paths(WORKSPACE_VARIABLE) for check in checks], notes


def _make_slug(text: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", text.lower())[:6])[:40].strip("-") or "task"


def _validate_task_name(name: str) -> str:
    try:
        return msgspec.convert(name.strip(), Name)
    except msgspec.ValidationError:
        raise InvalidInputError(Message("suite.invalid-task-name", name=repr(name), max_chars=MAX_NAME_CHARS)) from None
