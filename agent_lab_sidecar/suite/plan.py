"""Turns a suite and a request's options into a gate policy and one trial spec per task and variant."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ..analysis.gate_types import GatePolicy, TrialSlot
from ..checks.evaluation import list_custom_checks
from ..common.codec import encode_json
from ..common.errors import InvalidInputError
from ..common.globs import matches_wildcard
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
from ..common.text import format_list, suggest_choice
from ..dsh.patches import PatchSet, read_patches
from ..jobs.limits import require_trial_count
from ..records.keys import DEFAULT_PRESET, Variant
from ..records.replay import ReplayMode
from ..records.user_inputs import list_user_inputs
from ..replay.trial_builder import hash_label_text, list_mode_labels
from ..store.store import Store
from ..trials.secret_recovery import mask_literal_secrets
from ..trials.spec import TrialSpec
from .format import WORKSPACE_VARIABLE, Suite
from .preparation import TaskPreparer, annotate_errors
from .request import SuiteOptions
from .restrictions import forbid_new_reference_runs, forbid_patches, forbid_remote_workspaces
from .results import SuiteTrial, read_results
from .scopes import find_task_scopes

_KEYS_OUTSIDE_DIGEST = frozenset(
    {"liveTools", "baselinePreset", "literalSecrets", "patches", "storesOutcomes", "userEdits", "scope", "definition"}
)
"""Stored jobs hold the digest, so a new key of TrialSpec belongs here, or they could not be resumed.

Allowing a tool is the remedy for the trials that it blocked, so `liveTools` may change in a resume.
"""


class SuitePlan:
    """Everything about a suite job that is known before its first trial."""

    def __init__(
        self,
        store: Store,
        suite: Suite,
        options: SuiteOptions,
        scratch_directory: Path,
        output_paths: Collection[Path],
        *,
        live_tools: Sequence[str],
        is_restricted: bool,
    ) -> None:
        """Build the start states of `suite` in `scratch_directory`, without `output_paths`.

        `live_tools` are added to the suite's. With `is_restricted`, the rules in restrictions.py apply.
        """
        self.suite, self.options, content = suite, options, suite.content
        self._masker, self._live_tools = store.masker, (*content.live_tools, *live_tools)
        self.mode: ReplayMode = "recorded-model" if options.recorded_model else "live"
        task_names = _select_names(suite, "tasks", content.tasks, options.tasks)
        variant_names = _select_names(suite, "variants", content.variants, options.variants)
        self.repeats = options.repeats or (1 if options.recorded_model else content.repeats)
        require_trial_count(len(task_names) * len(variant_names) * self.repeats)
        if is_restricted:
            forbid_remote_workspaces(suite, task_names)
        preparer = TaskPreparer(store, suite, scratch_directory, output_paths)
        self.tasks, self.notes = preparer.prepare_tasks(task_names), preparer.notes
        if is_restricted:
            forbid_new_reference_runs(store, suite, self.tasks)
        self._scopes = find_task_scopes(
            store, suite, {name: task.recording for name, task in self.tasks.items()}, output_paths
        )
        self.stored_trials: list[SuiteTrial] = []
        """The baseline's trials, if they come from an earlier job."""
        self.policy = self._build_policy(tuple(task_names), variant_names)
        baseline = None if options.baseline_directory else self.policy.baseline
        self.variant_names = (baseline, *self.policy.candidates) if baseline else self.policy.candidates
        """The variants that this job runs."""
        if is_restricted:
            forbid_patches(suite, self.variant_names)
        self.patches = {name: self._read_patches(name) for name in self.variant_names}
        self.trials = {
            (task_name, variant_name): self._build_trial(task_name, variant_name)
            for task_name in task_names
            for variant_name in self.variant_names
        }
        if unchecked := [name for name in task_names if not list_custom_checks(content.tasks[name].checks)]:
            self.notes.append(Message("suite-jobs.unchecked-tasks", tasks=format_list(unchecked)))

    def compute_digest(self) -> str:
        """Return a hash of everything that affects the verdict. The budget and the files' locations do not."""
        trials = [_select_digest_fields(trial) for trial in self.trials.values()]
        tasks = [(task.digest, task.recording if self.options.recorded_model else None) for task in self.tasks.values()]
        patch_digests = [patches.digest for patches in self.patches.values()]
        return compute_hex_digest(encode_json([self.policy, trials, tasks, patch_digests, self.stored_trials]))

    def get_trial(self, slot: TrialSlot) -> TrialSpec:
        """Return the spec for `slot`."""
        return replace(self.trials[slot.task, slot.variant], repeat=slot.repeat)

    def _build_policy(self, task_names: tuple[str, ...], variant_names: list[str]) -> GatePolicy:
        content, options = self.suite.content, self.options
        if options.baseline_variant and not options.baseline_directory:
            raise InvalidInputError(Message("suite-jobs.baseline-variant-without-baseline"))
        if options.recorded_model:
            if options.baseline_directory:
                raise InvalidInputError(Message("suite-jobs.baseline-with-recorded-model"))
            # A recording is deterministic, so it needs no statistical test.
            return GatePolicy(tasks=task_names, candidates=tuple(variant_names), repeats=self.repeats)
        candidates = [name for name in variant_names if name != content.baseline]
        baseline, stored_repeats = content.baseline if candidates else None, None
        if options.baseline_directory:
            baseline, stored_repeats = self._load_stored_baseline(Path(options.baseline_directory))
            candidates = variant_names if options.variants else candidates
        if not baseline and (content.max_token_increase, content.max_time_increase) != (None, None):
            self.notes.append(Message("suite-jobs.cost-limits-ignored"))
        return GatePolicy(
            tasks=task_names,
            candidates=tuple(candidates or variant_names),
            repeats=self.repeats,
            baseline=baseline,
            stored_repeats=stored_repeats,
            min_pass_rate=content.min_pass_rate,
            max_token_increase=content.max_token_increase if baseline else None,
            max_time_increase=content.max_time_increase if baseline else None,
        )

    def _load_stored_baseline(self, directory: Path) -> tuple[str, int]:
        """Set `stored_trials`, and return the name and the repeat count of their variant."""
        results = read_results(directory)
        names = list(dict.fromkeys(trial.variant for trial in results.trials))
        requested = self.options.baseline_variant or (names[0] if len(names) == 1 else self.suite.content.baseline)
        if results.mode != "live":
            raise InvalidInputError(Message("suite-jobs.recorded-baseline", directory=directory))
        if requested not in names:
            message = Message("suite-jobs.ambiguous-baseline", directory=directory)
            raise InvalidInputError(message, suggest_choice(requested or "", names))
        unchanged = {name for name, task in self.tasks.items() if results.tasks.get(name) == task.digest}
        if not unchanged:
            raise InvalidInputError(Message("suite-jobs.outdated-baseline", directory=directory))
        if changed := [name for name in self.tasks if name in results.tasks and name not in unchanged]:
            self.notes.append(Message("suite-jobs.tasks-changed-since-baseline", tasks=format_list(changed)))
        name = f"{requested} (stored)"
        self.stored_trials = [
            replace(trial, variant=name)
            for trial in results.trials
            if trial.variant == requested and trial.task in unchanged
        ]
        return name, results.repeats

    def _read_patches(self, variant_name: str) -> PatchSet:
        paths = self.suite.content.variants[variant_name].patches
        with annotate_errors(self.suite, "variants", variant_name, "patches"):
            return read_patches([self.suite.resolve_path(path) for path in paths])

    def _build_trial(self, task_name: str, variant_name: str) -> TrialSpec:
        suite, patches, recording = self.suite, self.patches[variant_name], self.tasks[task_name].recording
        task, variant = suite.content.tasks[task_name], suite.content.variants[variant_name]
        labels = [f"patch-{patches.digest[:8]}"] if variant.patches else []
        labels += [f"system-{hash_label_text(self._masker, variant.system_prompt)}"] if variant.system_prompt else []
        label = "+".join(labels + list_mode_labels(self.mode, None, ())) or None
        effort = None if variant.effort == "default" else variant.effort
        trial = TrialSpec(
            kind="suite",
            task_key=suite.get_task_key(task_name),
            title=task_name,
            variant=Variant(variant.provider, variant.model, effort, variant.preset or DEFAULT_PRESET, label),
            prompts=task.prompts,
            start_snapshot=self.tasks[task_name].start_snapshot,
            original_directories=(WORKSPACE_VARIABLE,),
            setup=task.setup,
            checks=task.checks,
            timeout_seconds=(task.timeout_minutes or suite.content.timeout_minutes) * 60,
            system_prompt=variant.system_prompt,
            lab_tools=task.lab_tools,
            baseline_session=recording.session.id if recording else None,
            recording=str(suite.resolve_path(task.recording)) if task.recording else None,
            arm=variant_name,
            live_tools=self._live_tools,
            baseline_preset=suite.content.variants[suite.content.baseline or variant_name].preset,
            patches=patches,
            stores_outcomes=True,
            user_edits=self.tasks[task_name].user_edits,
            scope=self._scopes[task_name],
        )
        trial = mask_literal_secrets(self._masker, trial)
        if self.mode == "live":
            return trial
        key_path = "tasks", task_name, "recording"
        if not (recording and recording.replies):
            raise suite.source.build_error(key_path, Message("suite-jobs.no-recording"))
        recorded_count = len(list_user_inputs(recording.prompts, recording.commands))
        if len(task.prompts) != max(recorded_count, 1):
            counts = {"recorded_count": recorded_count, "prompt_count": len(task.prompts)}
            raise suite.source.build_error(key_path, Message("replay.prompt-count-mismatch", **counts))
        return replace(
            trial,
            mode=self.mode,
            # The recorded calls name the tools of the preset that they were made in.
            variant=replace(trial.variant, preset=recording.fingerprint.preset or trial.variant.preset),
            original_directories=(WORKSPACE_VARIABLE, recording.session.cwd or ""),
        )


def get_slot(trial: TrialSpec) -> TrialSlot:
    """Return the task, variant and repeat that identify `trial` in its suite job."""
    return TrialSlot(trial.title, trial.arm or "", trial.repeat)


def _select_digest_fields(trial: TrialSpec) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(replace(trial, start_snapshot="", recording=None))
    return {key: value for key, value in fields.items() if key not in _KEYS_OUTSIDE_DIGEST}


def _select_names(suite: Suite, section: str, names: Collection[str], patterns: Sequence[str]) -> list[str]:
    selected: set[str] = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else [name for name in names if matches_wildcard(name, pattern)]
        if not matches:
            message = Message("suite-jobs.no-match", pattern=pattern)
            raise suite.source.build_error((section,), message, suggest_choice(pattern, names))
        selected.update(matches)
    return [name for name in names if name in selected or not patterns]
