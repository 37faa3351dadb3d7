"""Lists presets, runs one, or compares two.

Child trials bypass the scheduler, because a replayed caller that occupies its only slot would starve them.
"""

import os
from pathlib import Path
from typing import Any, Literal

import anyio
from anyio import to_thread
from msgspec import field

from ..common.codec import Record, StrictRecord
from ..common.concurrency import call_on_event
from ..common.errors import InvalidInputError, LabError
from ..common.messages import Message
from ..common.text import make_excerpt
from ..common.validation import convert_value
from ..dsh.host import Catalog, ModelRoute
from ..dsh.sandbox import require_sandbox
from ..records.constraints import NonBlankString
from ..records.faults import get_run_fault
from ..records.files import FileChange
from ..records.keys import Variant, compute_task_key, join_prompts
from ..records.run import Run, Stats
from ..snapshots.store import SnapshotStore
from ..trials.preflight import require_preset, require_route
from ..trials.runner import TrialRunner
from ..trials.secret_recovery import mask_literal_secrets
from ..trials.spec import Attempt, Lineage, TrialSpec
from ..workspace.task_assignment import TaskAssigner
from .config import PluginConfig, TokenLimit
lazy from ..compare.comparison import build_comparison
lazy from ..compare.summary import summarize_differences

ChildStopReason = Literal["completed", "max-tokens", "aborted", "refusal", "error"]

MAX_CHANGED_FILES = 50
_STOP_REASONS_BY_END_REASON: frozendict[str | None, ChildStopReason] = frozendict(
    {
        "completed": "completed",
        "max-tokens": "max-tokens",
        "blocked": "refusal",
        **dict.fromkeys(("aborted", "cancelled", "timeout", "budget"), "aborted"),
    }
)


class _Caller(Record, frozen=True):
    session_id: str
    depth: int
    route: ModelRoute
    cwd: str | None = None
    preset: str | None = None
    sandbox_mode: str = "read-only"
    trial: str | None = None
    """The root session id of the trial that contains the caller."""


class ToolCall(Record, frozen=True):
    """The parameters of `experiment.call`. DSH does not validate `args`."""

    id: str
    tool: Literal["list", "run", "compare"]
    caller: _Caller
    args: Any = None


class _TaskArgs(StrictRecord, frozen=True, kw_only=True, rename=None):
    task: NonBlankString
    provider: NonBlankString | None = None
    model: NonBlankString | None = None
    max_tokens: TokenLimit | None = None

    def __post_init__(self) -> None:
        if (self.provider is None) != (self.model is None):
            raise ValueError(Message("experiments.incomplete-route"))


class _RunArgs(_TaskArgs, frozen=True):
    preset: NonBlankString


class _CompareArgs(_TaskArgs, frozen=True):
    baseline_preset: NonBlankString
    candidate_preset: NonBlankString


class ChildRecord(Record, frozen=True, omit_defaults=True):
    """The result of one child trial, as the calling model receives it."""

    preset: str
    session_id: str
    stop_reason: ChildStopReason
    duration_ms: int
    output: str
    persisted: bool
    run_id: str | None
    usage: Stats
    workspace: str
    changed_files: tuple[FileChange, ...] | None
    omitted_file_count: int = field(default=0, name="moreChangedFiles")
    error: str | None = None


class Experiment:
    """One call of an experiment tool. Setting `cancelled` stops the running child and starts no other."""

    def __init__(self, runner: TrialRunner, config: PluginConfig, call: ToolCall, cancelled: anyio.Event) -> None:
        self._runner, self._config, self._call, self._cancelled = runner, config, call, cancelled
        self._name = f"experiment-{os.urandom(5).hex()}"

    async def execute(self) -> object:
        """Return the tool's result."""
        if self._call.tool == "list":
            return {"presets": await self._list_presets()}
        if self._call.tool == "run":
            run_args: _RunArgs = convert_value(self._call.args, _RunArgs, "arguments")
            ((record, _),) = await self._run_children(run_args, [run_args.preset])
            return record
        args: _CompareArgs = convert_value(self._call.args, _CompareArgs, "arguments")
        (baseline, baseline_run), (candidate, candidate_run) = await self._run_children(
            args, [args.baseline_preset, args.candidate_preset]
        )
        differences = await to_thread.run_sync(self._summarize_runs, baseline_run, candidate_run)
        return {"baseline": baseline, "candidate": candidate, "differences": differences}

    async def _list_presets(self) -> list[dict[str, str]]:
        catalog = await self._runner.host.get_catalog()
        presets_by_id = {preset.id: preset for preset in catalog.presets if not preset.broken}
        return [
            {"id": preset.id, "name": preset.name or preset.id, "description": preset.description or ""}
            for preset_id in self._config.allowed_presets
            if (preset := presets_by_id.get(preset_id))
        ]

    async def _run_children(self, args: _TaskArgs, presets: list[str]) -> list[tuple[ChildRecord, Run]]:
        host, caller, max_depth = self._runner.host, self._call.caller, self._config.max_depth
        if caller.depth >= max_depth:
            raise InvalidInputError(Message("experiments.max-depth", depth=caller.depth + 1, max_depth=max_depth))
        if not caller.cwd:
            raise InvalidInputError(Message("experiments.no-workspace"))
        catalog = await host.get_catalog()
        for preset in presets:
            self._require_allowed_preset(catalog, preset)
        if args.provider and args.model:
            require_route(catalog, Variant(args.provider, args.model))
        if caller.sandbox_mode != "danger-full-access":
            await require_sandbox(host)
        snapshots = SnapshotStore(self._runner.store)
        start_snapshot = await to_thread.run_sync(snapshots.create, Path(caller.cwd), abandon_on_cancel=True)
        children = []
        for number, preset in enumerate(presets, 1):
            # A preset can be removed while the previous child runs.
            self._require_allowed_preset(await host.get_catalog(), preset)
            trial = await to_thread.run_sync(self._build_trial, args, preset, start_snapshot)
            children.append(await self._run_child(trial, number))
        return children

    def _require_allowed_preset(self, catalog: Catalog, preset: str) -> None:
        if preset not in self._config.allowed_presets:
            raise InvalidInputError(
                Message("experiments.preset-not-allowed", preset=preset),
                Message("common.choices", choices=self._config.allowed_presets),
            )
        require_preset(catalog, preset)

    def _build_trial(self, args: _TaskArgs, preset: str, start_snapshot: str) -> TrialSpec:
        caller, route = self._call.caller, self._call.caller.route
        provider, model = args.provider or route.provider, args.model or route.model
        effort = route.reasoning_effort if (provider, model) == (route.provider, route.model) else None
        masker = self._runner.store.masker.with_workspaces(caller.cwd)
        # The child of a trial gets no live tool beyond those of the trial, which its estimate has listed.
        live_tools = self._runner.get_live_tools(caller.trial) if caller.trial else self._config.live_tools
        trial = TrialSpec(
            kind="experiment",
            task_key=compute_task_key(join_prompts([args.task])),
            title=make_excerpt(masker.mask(args.task), 80),
            variant=Variant(provider, model, effort, preset),
            prompts=(args.task,),
            start_snapshot=start_snapshot,
            original_directories=(caller.cwd or "",),
            max_tokens=args.max_tokens or self._config.max_tokens or route.max_tokens,
            lab_tools=True,
            lineage=Lineage(caller.session_id, caller.depth + 1, caller.sandbox_mode),
            live_tools=live_tools,
            baseline_preset=preset if caller.trial else caller.preset,
        )
        return mask_literal_secrets(masker, trial)

    async def _run_child(self, trial: TrialSpec, number: int) -> tuple[ChildRecord, Run]:
        budget_owner = self._runner.get_attempt(self._call.caller.trial) if self._call.caller.trial else None
        attempt = Attempt(self._name, f"{self._name}-{number}", budget_owner=budget_owner)
        output = None
        if not self._cancelled.is_set():
            async with call_on_event(self._cancelled, lambda: attempt.stop("cancelled")):
                output = await self._runner.run_agent(trial, attempt)
        if not output:
            raise LabError(Message("experiments.cancelled"))
        run, texts, _ = output.captured
        if self._config.record_experiments:
            run = await to_thread.run_sync(TaskAssigner(self._runner.store).assign_task, run)
            await to_thread.run_sync(self._runner.store.write_run, run, texts)
        changes = run.files.changes
        record = ChildRecord(
            preset=trial.variant.preset or "",
            session_id=run.session.id,
            stop_reason="error" if _is_invalid(run) else _STOP_REASONS_BY_END_REASON.get(run.end_reason, "error"),
            duration_ms=run.stats.duration_ms,
            output=run.final_text,
            persisted=output.persisted,
            run_id=run.id if self._config.record_experiments else None,
            usage=run.stats,
            workspace=run.session.cwd or "",
            changed_files=changes and changes[:MAX_CHANGED_FILES],
            omitted_file_count=max(len(changes or ()) - MAX_CHANGED_FILES, 0),
            error=_describe_error(run),
        )
        return record, run

    def _summarize_runs(self, baseline: Run, candidate: Run) -> str:
        return summarize_differences(build_comparison(baseline, candidate, self._runner.store.read_settings().compare))


def _is_invalid(run: Run) -> bool:
    return bool(run.replay and (run.replay.blocked_tools or run.replay.problem))


def _describe_error(run: Run) -> str | None:
    if _is_invalid(run) and (fault := get_run_fault(run)):
        return fault.to_message()
    return run.turns[-1].error_message if run.turns else None
