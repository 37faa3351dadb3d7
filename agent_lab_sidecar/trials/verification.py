"""Verifies from a finished trial's requests that its variant reached the model."""

from collections.abc import Callable

from ..capture.run_builder import CapturedRun
from ..common.messages import Message
from ..records.keys import DEFAULT_PRESET, Variant
from ..records.run import Run
from ..records.user_inputs import is_command
from .routes import format_route, matches_route
from .spec import TrialSpec


def find_unapplied_change(
    trial: TrialSpec, captured: CapturedRun, rewrite_paths: Callable[[str], str]
) -> Message | None:
    """Return what the model was not sent of the variant of `trial`, according to the unmasked run in `captured`.

    `rewrite_paths` is the function that gave the trial's texts the paths of its copy.
    """
    run = captured.run
    if not run.replies:
        return None  # The run's own error is the cause.
    variants = _list_used_variants(run)
    if all((variant.preset or DEFAULT_PRESET) != trial.variant.preset for variant in variants):
        return Message("variants.preset-replaced", requested=trial.variant.preset, actual=run.fingerprint.preset)
    if trial.mode == "recorded-model":
        return None
    # A plugin may route some steps to another model.
    if not any(matches_route(trial.variant, variant) for variant in variants):
        routes = {"requested": format_route(trial.variant), "actual": format_route(variants[0])}
        return Message("variants.route-replaced", **routes)
    system_prompt = trial.system_prompt and rewrite_paths(trial.system_prompt)
    if system_prompt and system_prompt not in captured.texts.get(run.fingerprint.system_prompt_hash or "", ""):
        return Message("variants.system-prompt-not-sent")
    if trial.prompt_edited and (number := _find_unsent_prompt(trial, run, rewrite_paths)):
        return Message("variants.prompt-not-sent", number=number)
    return None


def _list_used_variants(run: Run) -> list[Variant]:
    """The fingerprint describes only the first request. A note lists the variants if they changed after it."""
    fingerprint = run.fingerprint
    variants = [Variant(fingerprint.provider, fingerprint.model, fingerprint.effort, fingerprint.preset)]
    for note in run.notes:
        if note.code == "capture.variant-changed" and isinstance(keys := note.parameters["variants"], tuple):
            variants += (Variant.parse(str(key)) for key in keys)
    return variants


def _find_unsent_prompt(trial: TrialSpec, run: Run, rewrite_paths: Callable[[str], str]) -> int | None:
    """Return the number of the first prompt of `trial` whose text `run` lacks."""
    prompts = [(number, text) for number, text in enumerate(trial.prompts, 1) if not is_command(text)]
    sent_text = "\n".join(prompt.text for prompt in run.prompts)
    # A trial that stopped early has not sent the later prompts.
    for number, text in prompts[: max(len(run.prompts), 1)]:
        if rewrite_paths(text).strip() not in sent_text:
            return number
    return None
