"""Validates a suite's plan with an executor, and points each error at its line of the suite file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..common.errors import InvalidInputError, UnavailableError
from ..common.messages import Message, join_messages
from ..dsh.patch_plan import plan_patches
from ..dsh.patches import PatchSet
from ..dsh.profile import select_profile
from ..jobs.protocols import TaskRejectedError, TrialExecutor
from ..records.keys import DEFAULT_PRESET, Variant
from ..store.store import get_dsh_home
from ..trials.playback_validation import require_recorded_inputs
from ..trials.preflight import require_patch_effect
from ..trials.routes import matches_route
from ..trials.spec import TrialSpec
from ..trials.tool_policy import ExternalTool
from .plan import SuitePlan


async def validate_variants(plan: SuitePlan, executor: TrialExecutor, *, dry_run: bool) -> tuple[ExternalTool, ...]:
    """Reject a variant of `plan` that `executor` cannot run, and return the external tools.

    With `dry_run`, no patch is started, and the plan gets a note for what remains unchecked.
    """
    if plan.mode == "recorded-model":
        _validate_recorded_trials(plan)
    tools: list[ExternalTool] = []
    for variant_name, patches in plan.patches.items():
        trials = [plan.trials[task_name, variant_name] for task_name in plan.tasks]
        try:
            if dry_run and patches.patches:
                plan.notes.append(Message("suite-jobs.patches-not-started", variant=variant_name))
                tools += await _validate_without_patches(executor, patches, trials, plan.notes)
            else:
                tools += await executor.validate_trials(trials)
        except TaskRejectedError as error:
            task_key_path = "tasks", error.trial.title, error.setting or ""
            raise plan.suite.source.build_error(task_key_path, error.message, error.remedy) from None
        except (InvalidInputError, UnavailableError) as error:
            # DSH's own output is the only evidence that a patch kept it from starting.
            names_patch = any(Path(patch).name in error.message for patch in patches.patches)
            setting = error.setting or ("patches" if names_patch else None)
            if isinstance(error, UnavailableError) and not setting:
                raise
            key_path = ("variants", variant_name, setting) if setting else ("variants", variant_name)
            raise plan.suite.source.build_error(key_path, error.message, error.remedy) from None
    return tuple(dict.fromkeys(tools))


def _validate_recorded_trials(plan: SuitePlan) -> None:
    """Reject an edited prompt. Variants with other models still test the tools, so they only get a note."""
    overridden_variants = []
    for (task_name, variant_name), trial in plan.trials.items():
        recording = plan.tasks[task_name].recording
        assert recording, "the plan rejects a task without a recording"
        try:
            require_recorded_inputs(trial, recording)
        except InvalidInputError as error:
            owner = ("tasks", task_name) if error.setting == "prompt" else ("variants", variant_name)
            raise plan.suite.source.build_error((*owner, error.setting or ""), error.message, error.remedy) from None
        has_recorded_preset = plan.suite.content.variants[variant_name].preset in (None, trial.variant.preset)
        if not has_recorded_preset or not matches_route(trial.variant, Variant.parse(recording.variant)):
            overridden_variants.append(variant_name)
    if overridden_variants:
        plan.notes.append(Message("variants.recording-decides", variants=list(dict.fromkeys(overridden_variants))))


async def _validate_patch_rows(profile_name: str | None, patches: PatchSet, trials: Sequence[TrialSpec]) -> None:
    """The coordinator of a cluster needs neither DSH nor the workers' profile. Without them, nothing is checked."""
    try:
        profile = select_profile(get_dsh_home(), profile_name)
    except InvalidInputError:
        return
    with suppress(UnavailableError):
        for preset in dict.fromkeys(trial.variant.preset for trial in trials):
            patch_plan = await plan_patches(profile, list(map(Path, patches.patches)), preset or DEFAULT_PRESET)
            require_patch_effect(patch_plan, [trial for trial in trials if trial.variant.preset == preset])


async def _validate_without_patches(
    executor: TrialExecutor, patches: PatchSet, trials: Sequence[TrialSpec], notes: list[Message]
) -> Sequence[ExternalTool]:
    """A patch is code that runs in DSH with its API keys, so the variant is validated in a host without it."""
    await _validate_patch_rows(executor.profile_name, patches, trials)
    try:
        # The files stay listed, so that an executor that would send them can check them for secrets.
        return await executor.validate_trials(
            [replace(trial, patches=PatchSet(files=patches.files)) for trial in trials]
        )
    except InvalidInputError as error:
        if not error.setting or not _may_provide(patches, error.setting, trials[0]):
            raise
        notes.append(join_messages(error.message, Message("suite-jobs.patches-must-add-it")))
        return ()


def _may_provide(patches: PatchSet, setting: str, trial: TrialSpec) -> bool:
    """An installed package can add a provider or a preset. A model or an effort would be named in a local file."""
    if setting not in ("model", "effort"):
        return setting in ("provider", "preset")
    value: str = getattr(trial.variant, setting)
    return any(value.encode() in Path(path).read_bytes() for path in patches.files)
