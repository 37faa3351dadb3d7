"""The suite file format. Its JSON Schema is generated from these records."""

import os
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, field

from ..analysis.gate_types import MAX_REPEATS
from ..common.codec import StrictRecord
from ..common.filesystem import find_repository
from ..common.messages import Message
from ..common.text import suggest_choice
from ..common.yaml_reader import YamlFile, read_yaml_text
from ..jobs.limits import Budget, Concurrency
from ..records.constraints import NonBlankString
from ..records.keys import compute_task_key
from ..store.check_files import CheckList
from ..trials.spec import DEFAULT_TIMEOUT_MINUTES

WORKSPACE_VARIABLE = "$LAB_WORKSPACE"
"""The placeholder for the trial's working directory in prompts and recordings."""
MAX_NAME_CHARS = 200

Name = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]*[^\x00-\x20]$", max_length=MAX_NAME_CHARS)]
SingleLine = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]+$")]
Identifier = Annotated[str, Meta(pattern=r"^[^\s#+]+$")]
Minutes = Annotated[float, Meta(gt=0, le=1440)]
RelativeIncrease = Annotated[float, Meta(gt=-1)]


class GitWorkspace(StrictRecord, frozen=True, omit_defaults=True):
    """A commit with its history, and an optional overlay of files."""

    git: Annotated[SingleLine, Meta(description="The path or URL of a repository.")]
    commit: Annotated[
        str, Meta(pattern=r"^\w[\w./-]*$", description="The commit id. A URL requires the unabbreviated id.")
    ]
    overlay: Annotated[
        SingleLine | None, Meta(description="A directory whose files are added to the commit's files or replace them.")
    ] = None


class SuiteEdit(StrictRecord, frozen=True, omit_defaults=True):
    """Files that the user changes between two turns. They are merged with the agent's changes."""

    before_prompt: Annotated[int, Meta(ge=1, description="The number of the prompt that follows the edit.")]
    new: Annotated[SingleLine, Meta(description="A directory with the edited files, at their workspace paths.")]
    old: Annotated[
        SingleLine | None,
        Meta(description="The same before the edit. A file that only it has is deleted. Default: the start state's."),
    ] = None
    stage: Annotated[
        tuple[SingleLine, ...],
        Meta(description="Files to `git add` after the edit, relative to the working directory."),
    ] = ()


class SuiteVariant(StrictRecord, frozen=True, omit_defaults=True):
    """One configuration of the agent."""

    provider: Identifier
    model: Identifier
    effort: Annotated[
        Identifier | None, Meta(description="The reasoning effort, such as off or high. Default: the model's default.")
    ] = None
    preset: Annotated[Identifier | None, Meta(description="The DSH agent preset. Default: standard.")] = None
    patches: Annotated[
        tuple[SingleLine, ...], Meta(description="DSH patch files, which are applied to a separate host.")
    ] = ()
    system_prompt: Annotated[NonBlankString | None, Meta(description="Text to append to the system prompt.")] = None


class SuiteTask(StrictRecord, frozen=True, omit_defaults=True):
    """The prompts, the start state and the checks of one task."""

    prompt: Annotated[
        NonBlankString | Annotated[tuple[NonBlankString, ...], Meta(min_length=1)],
        Meta(description="A string, or a list with one string per turn."),
    ]
    workspace: Annotated[
        SingleLine | GitWorkspace | None, Meta(description="A directory or a commit. Default: an empty directory.")
    ] = None
    working_directory: Annotated[
        SingleLine | None,
        Meta(description="The subdirectory of the workspace in which the agent, setup and checks run."),
    ] = None
    setup: Annotated[
        tuple[NonBlankString, ...], Meta(description="Commands that prepare each workspace copy, in DSH's sandbox.")
    ] = ()
    user_edits: Annotated[
        tuple[SuiteEdit, ...], Meta(description="Changes to the files between turns, which are not the agent's.")
    ] = ()
    checks: CheckList = ()
    recording: Annotated[SingleLine | None, Meta(description="The run file that --recorded-model plays back.")] = None
    timeout_minutes: Annotated[Minutes | None, Meta(description="Overrides the suite's timeoutMinutes.")] = None
    lab_tools: Annotated[bool, Meta(description="Whether the agent can call the agent_experiment_* tools.")] = False

    @property
    def prompts(self) -> tuple[str, ...]:
        """The prompt of each turn."""
        return (self.prompt,) if isinstance(self.prompt, str) else self.prompt


class SuiteFile(StrictRecord, frozen=True, omit_defaults=True):
    """An Agent Lab suite. Paths are relative to the suite file."""

    name: Annotated[
        Name | None, Meta(description="Part of each task key. Default: the suite file's path in its repository.")
    ] = None
    repeats: Annotated[
        int, Meta(ge=1, le=MAX_REPEATS, description="The initial number of trials per task and variant.")
    ] = 3
    budget: Annotated[Budget, Meta(description="The limits for the entire suite run.")] = Budget()
    baseline: Annotated[Name | None, Meta(description="The variant that the others are compared with.")] = None
    min_pass_rate: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Meta(description="The fraction of a variant's trials that must pass. Default without a baseline: 1."),
    ] = None
    max_token_increase: Annotated[
        RelativeIncrease | None, Meta(description="Relative to the baseline: 0.2 allows 20% more tokens.")
    ] = None
    max_time_increase: Annotated[
        RelativeIncrease | None, Meta(description="Relative to the baseline: 0.2 allows 20% more time.")
    ] = None
    timeout_minutes: Annotated[Minutes, Meta(description="The timeout of each trial.")] = DEFAULT_TIMEOUT_MINUTES
    concurrency: Annotated[Concurrency | None, Meta(description="The maximum number of concurrent trials.")] = None
    live_tools: Annotated[
        tuple[NonBlankString, ...],
        Meta(description="Tools that are allowed to execute outside the sandbox. * matches any text."),
    ] = ()
    variants: dict[Name, SuiteVariant] = field(default_factory=dict)
    tasks: dict[Name, SuiteTask] = field(default_factory=dict)


class Suite(NamedTuple):
    """A decoded suite file. `source` locates errors in it."""

    name: str
    content: SuiteFile
    source: YamlFile

    def resolve_path(self, relative: str) -> Path:
        """Return the real path of `relative`, which is written as in the suite file."""
        return Path(os.path.realpath(self.source.path.parent / os.path.expanduser(relative.replace("\\", "/"))))

    def get_task_key(self, task: str) -> str:
        """Return the key under which the runs of the task named `task` are stored."""
        return compute_task_key(f"suite\0{self.name}\0{task}")

    def list_private_paths(self) -> set[Path]:
        """Return the paths to exclude from every workspace, because they reveal checks or solutions."""
        recordings = (task.recording for task in self.content.tasks.values() if task.recording)
        edits = (edit for task in self.content.tasks.values() for edit in task.user_edits)
        return {
            *(self.resolve_path(path) for edit in edits for path in (edit.old, edit.new) if path),
            self.source.path.resolve(),
            self.resolve_path(get_tasks_directory(self.source.path)),
            *map(self.resolve_path, recordings),
        }


def parse_suite(path: Path, text: str) -> Suite:
    """Decode `text` as the suite file at `path`. The suite may have no tasks or variants."""
    source = YamlFile(path, text)
    content = source.decode(SuiteFile)
    directory = path.parent.resolve()
    relative_path = (directory / path.name).relative_to(find_repository(directory) or directory)
    return Suite(content.name or relative_path.with_suffix("").as_posix(), content, source)


def load_suite(path: Path) -> Suite:
    """Read the suite file at `path`, which must define a task, a variant and the baseline that it names."""
    suite = parse_suite(path, read_yaml_text(path))
    content, source = suite.content, suite.source
    if not content.tasks:
        raise source.build_error(("tasks",), Message("suite.no-tasks"))
    if not content.variants:
        raise source.build_error(("variants",), Message("suite.no-variants"))
    if content.baseline is not None and content.baseline not in content.variants:
        cause = Message("suite.baseline-not-found", variant=repr(content.baseline))
        raise source.build_error(("baseline",), cause, suggest_choice(content.baseline, content.variants))
    return suite


def get_tasks_directory(suite_path: Path) -> str:
    """Return the name of the directory next to `suite_path` that stores the files of promoted tasks."""
    return f"{suite_path.stem}-tasks"


def build_suite_schema() -> dict[str, Any]:
    """Return the JSON Schema of suite files."""
    schema = msgspec.json.schema(SuiteFile)
    root = schema["$defs"].pop("SuiteFile") | {"title": "Agent Lab suite", "required": ["variants", "tasks"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": schema["$defs"]}
