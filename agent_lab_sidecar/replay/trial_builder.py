"""Builds the spec of a trial that replays one baseline under one variant."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..common.errors import InvalidInputError
from ..common.hashing import compute_hex_digest
from ..common.messages import NO_MESSAGE, Message, join_messages
from ..common.path_rewriting import build_mapping_rewriter
from ..common.text import make_excerpt
from ..masking.masker import Masker
from ..records.files import list_edit_snapshots
from ..records.keys import DEFAULT_PRESET, Variant, join_prompts
from ..records.placeholders import erase_placeholders, has_placeholder
from ..records.replay import IsolationScope, ReplayMode
from ..records.run import Run
from ..records.truncation import is_truncated
from ..records.user_inputs import list_user_inputs
from ..snapshots.store import SnapshotStore
from ..store.check_files import read_run_checks
from ..store.index import RunIndex
from ..store.store import Store
from ..trials.playback_validation import require_recorded_inputs, require_recorded_route
from ..trials.secret_recovery import mask_literal_secrets
from ..trials.spec import TrialSpec
from ..workspace.paths import list_roots
from .request import ReplayRequest

_MAX_TITLE_CHARS = 80


def build_trial(
    index: RunIndex,
    masker: Masker,
    baseline: Run,
    variant_key: str | None,
    request: ReplayRequest,
    start_snapshot: str | None,
    experiment_tools: Sequence[str],
) -> TrialSpec:
    """Return the trial that `request` asks for, for `baseline` and `variant_key`.

    Without `variant_key` or `start_snapshot`, the baseline's own applies. The trial sees `experiment_tools` only if
    the baseline did.
    """
    store, baseline_replay = index.store, baseline.replay
    variant = Variant.parse(variant_key or baseline.variant)
    requested_label = variant.label if variant_key else None
    if requested_label:
        request = _apply_label(index, baseline, requested_label, request)
    elif not variant_key and baseline_replay:
        request = replace(request, system_prompt=request.system_prompt or baseline_replay.system_prompt)
    user_inputs = list_user_inputs(baseline.prompts, baseline.commands)
    baseline_prompts = tuple(prompt.text for prompt in user_inputs) or tuple(filter(None, [baseline.prompt]))
    prompts = request.prompts or baseline_prompts
    directories = list_working_directories(baseline)
    roots = dict.fromkeys(list_roots(directories, baseline.files.subdirectory), "<root>")
    normalize_paths = build_mapping_rewriter(roots | dict.fromkeys(directories, "<cwd>"))
    normalized_prompt = normalize_paths(join_prompts(prompts))
    is_edited = normalized_prompt != normalize_paths(join_prompts(baseline_prompts))
    from_step = _count_recorded_steps(baseline, request)
    mode: ReplayMode = "recorded-model" if request.recorded_model else "from-step" if from_step else "live"
    _require_replayable(baseline, request, mode, prompts)
    if mode != "recorded-model" and not is_edited:
        _require_complete_prompt(baseline)

    is_edited |= bool(baseline_replay and baseline_replay.prompt_edited)
    labels = [f"prompt-{hash_label_text(masker, normalized_prompt)}"] if is_edited else []
    labels += [f"system-{hash_label_text(masker, request.system_prompt)}"] if request.system_prompt else []
    label = "+".join(labels + list_mode_labels(mode, from_step, request.recorded_tools)) or None
    if requested_label and requested_label != label:
        raise InvalidInputError(Message("replay.label-not-reproducible", label=requested_label, run_id=baseline.id))
    # A suite's start state was built in a temporary directory, so only the state after its setup still has a history.
    inherited_setup = baseline_replay.setup if baseline_replay and baseline_replay.kind != "suite" else ()
    user_edits = [edit for edit in baseline.files.user_edits if not start_snapshot and edit.prompt_index < len(prompts)]
    trial = TrialSpec(
        kind="replay",
        task_key=baseline.task_key,
        title=make_excerpt(masker.mask(baseline.title or baseline.prompt or prompts[0]), _MAX_TITLE_CHARS),
        variant=replace(variant, preset=variant.preset or baseline.fingerprint.preset or DEFAULT_PRESET, label=label),
        prompts=prompts,
        start_snapshot=start_snapshot or _get_start_snapshot(store, baseline, before_setup=bool(inherited_setup)),
        original_directories=directories,
        setup=request.setup or inherited_setup,
        checks=read_run_checks(store, baseline),
        definition=baseline.definition,
        timeout_seconds=request.timeout_minutes * 60,
        system_prompt=request.system_prompt,
        lab_tools=_had_any_tool(store, baseline, experiment_tools),
        mode=mode,
        from_step=from_step,
        recorded_tools=request.recorded_tools,
        recording=str(store.get_run_path(baseline.id)) if mode != "live" or request.recorded_tools else None,
        baseline_id=baseline.id,
        baseline_session=baseline.session.id,
        prompt_edited=is_edited,
        start_directory=request.workspace or (baseline_replay.start_directory if baseline_replay else None),
        live_tools=request.live_tools,
        user_edits=tuple(user_edits),
        scope=baseline_replay.scope if baseline_replay else IsolationScope(),
    )
    require_recorded_inputs(trial, baseline)
    require_recorded_route(trial, baseline)
    return mask_literal_secrets(masker, trial)


def list_working_directories(run: Run) -> tuple[str, ...]:
    """Return the working directory of `run`, and for a trial also the directory that it was a copy of."""
    copy = run.replay.copy if run.replay else None
    original_directory = replace(copy, path=copy.origin).working_directory if copy and copy.origin else None
    return tuple(filter(None, (run.session.cwd, original_directory)))


def list_mode_labels(mode: ReplayMode, from_step: int | None, recorded_tools: Sequence[str]) -> list[str]:
    """Return the variant labels for `mode`, `from_step` and `recorded_tools`, which separate them from live runs."""
    labels = {"live": [], "recorded-model": ["recorded-model"], "from-step": [f"from-step-{from_step}"]}[mode]
    return labels + [f"recorded-{name}" for name in sorted(recorded_tools)]


def hash_label_text(masker: Masker, text: str) -> str:
    """Return the hash of `text` for a variant's label. It is published, so `masker` first removes its secrets."""
    return compute_hex_digest(erase_placeholders(masker.mask(text)))[:6]


def _had_any_tool(store: Store, run: Run, tool_names: Sequence[str]) -> bool:
    # Code mode lists its tools in the system prompt.
    texts = store.read_texts(run).values()
    called_tools = {call.name for call in run.trace}
    return any(name in called_tools or any(name in text for text in texts) for name in tool_names)


def _apply_label(index: RunIndex, baseline: Run, label: str, request: ReplayRequest) -> ReplayRequest:
    """Return `request` with the options of an existing run that has `label`, so that it fills that matrix column."""
    labelled_runs = [run for run in index.list_summaries() if run.replay and run.variant.partition("+")[2] == label]
    labelled_runs.sort(key=lambda run: run.task_key != baseline.task_key)
    template = index.store.read_run(labelled_runs[0].id) if labelled_runs else None
    if not template or not template.replay:
        return replace(request, recorded_model=request.recorded_model or label == "recorded-model")
    replay, prompts = template.replay, None
    if replay.prompt_edited and template.task_key == baseline.task_key:
        directory = baseline.session.cwd or replay.copy.working_directory
        roots = dict(zip([replay.copy.path], list_roots([directory], replay.copy.subdirectory), strict=False))
        rewrite_paths = build_mapping_rewriter(roots | {replay.copy.working_directory: directory})
        prompts = tuple(rewrite_paths(prompt.text) for prompt in template.prompts)
        # That run may have been imported, and must not get access to the secrets in the baseline's log.
        if not request.prompts and any(map(has_placeholder, prompts)):
            raise InvalidInputError(Message("replay.masked-prompt", run_id=template.id))
    return replace(
        request,
        prompts=request.prompts or prompts,
        system_prompt=request.system_prompt or replay.system_prompt,
        recorded_model=request.recorded_model or replay.mode == "recorded-model",
        from_step=request.from_step or replay.from_step,
        recorded_tools=request.recorded_tools or replay.recorded_tools,
    )


def _count_recorded_steps(baseline: Run, request: ReplayRequest) -> int | None:
    if sum(map(bool, (request.recorded_model, request.from_step, request.from_call))) > 1:
        raise InvalidInputError(Message("replay.conflicting-modes"))
    replies = [reply for reply in baseline.replies if not reply.agent]
    if request.from_step and request.from_step >= len(replies):
        raise InvalidInputError(
            Message("replay.step-too-late", run_id=baseline.id, step_count=len(replies), from_step=request.from_step)
        )
    if not request.from_call:
        return request.from_step
    parent_ids = {call.call_id: call.parent for call in baseline.trace}
    top_level_id = request.from_call
    while parent_id := parent_ids.get(top_level_id):
        top_level_id = parent_id
    for step_count, reply in enumerate(replies):
        if top_level_id in reply.calls:
            return step_count or None
    raise InvalidInputError(Message("replay.call-not-found", run_id=baseline.id, call_id=request.from_call))


def _require_replayable(run: Run, request: ReplayRequest, mode: ReplayMode, prompts: Sequence[str]) -> None:
    if not prompts:
        raise InvalidInputError(Message("replay.no-prompt", run_id=run.id))
    if mode != "live" and (not run.replies or run.nested_unknown):
        raise InvalidInputError(Message("replay.missing-replies", run_id=run.id))
    recorded_count = len(list_user_inputs(run.prompts, run.commands))
    if mode != "live" and len(prompts) != max(recorded_count, 1):
        raise InvalidInputError(
            Message("replay.prompt-count-mismatch", recorded_count=recorded_count, prompt_count=len(prompts))
        )
    called_tools = {call.name for call in run.trace}
    if uncalled_tools := sorted(set(request.recorded_tools) - called_tools):
        remedy = Message("replay.called-tools", tools=sorted(called_tools)) if called_tools else NO_MESSAGE
        raise InvalidInputError(Message("replay.tool-not-called", run_id=run.id, tool=uncalled_tools[0]), remedy)
    if "run_code" in request.recorded_tools:
        raise InvalidInputError(Message("replay.run-code-not-recordable"))


def _require_complete_prompt(run: Run) -> None:
    remedy = Message("replay.give-complete-prompt")
    if is_truncated(run, "prompt"):
        raise InvalidInputError(Message("replay.truncated-prompt", run_id=run.id), remedy)
    if any(prompt.attachments for prompt in run.prompts):
        raise InvalidInputError(Message("replay.prompt-has-attachments", run_id=run.id), remedy)
    if run.session.fork:
        raise InvalidInputError(Message("replay.forked-prompt", run_id=run.id), remedy)


def _get_start_snapshot(store: Store, baseline: Run, *, before_setup: bool) -> str:
    snapshot_id = baseline.files.before_setup if before_setup else baseline.files.start
    snapshots = SnapshotStore(store)
    if snapshot_id and all(map(snapshots.exists, (snapshot_id, *list_edit_snapshots(baseline.files.user_edits)))):
        return snapshot_id
    message = Message("replay.no-start-state", run_id=baseline.id)
    reason = Message("replay.snapshot-not-in-store") if snapshot_id else baseline.files.problem
    raise InvalidInputError(join_messages(message, reason), message.get_remedy())
