"""Validates a variant against the host's catalog before any model is called."""

from collections.abc import Sequence

from ..common.errors import InvalidInputError, UnavailableError
from ..common.messages import Message, join_messages
from ..dsh.host import Catalog
from ..records.faults import NO_API_KEY
from ..records.keys import Variant
from .routes import format_route
from .spec import TrialSpec
lazy from ..dsh.patch_plan import PatchPlan


def require_route(catalog: Catalog, variant: Variant) -> None:
    """Raise a LabError unless `catalog` has the provider, model and effort of `variant`, and the provider is usable."""
    provider_id, model_id, effort_id = variant.provider, variant.model, variant.effort
    provider_ids = [provider.id for provider in catalog.providers]
    profile_hint = Message("variants.profile-in-use", profile=catalog.profile) if catalog.profile else None
    if provider_id not in provider_ids:
        message = Message("trials.provider-not-found", provider=provider_id)
        remedy = join_messages(_list_choices(provider_ids), profile_hint)
        raise InvalidInputError(message, remedy, setting="provider")
    if failure := next((failure for failure in catalog.failures if failure.id == provider_id), None):
        raise UnavailableError(Message("trials.provider-failed", provider=provider_id, reason=failure.message))
    models = {model.id: model for group in catalog.groups if group.id == provider_id for model in group.models}
    if not models:
        raise UnavailableError(Message("trials.provider-unauthenticated", provider=provider_id), NO_API_KEY.remedy)
    if model_id not in models:
        message = Message("trials.model-not-found", provider=provider_id, model=model_id)
        raise InvalidInputError(message, join_messages(_list_choices(list(models)), profile_hint), setting="model")
    effort_ids = [effort.id for effort in models[model_id].reasoning.efforts]
    if effort_id and effort_id not in effort_ids:
        message = Message("trials.effort-not-found", model=model_id, effort=effort_id)
        raise InvalidInputError(message, _list_choices([*effort_ids, "default"]), setting="effort")


def require_preset(catalog: Catalog, preset_id: str | None, remedy: Message | None = None) -> None:
    """Raise InvalidInputError unless `catalog` has a working preset `preset_id`. `remedy` precedes the choices."""
    preset = next((preset for preset in catalog.presets if preset.id == preset_id), None)
    if preset and not preset.broken:
        return
    message = (
        Message("trials.preset-broken", preset=preset_id, reason=str(preset.broken))
        if preset
        else Message("trials.preset-not-found", preset=preset_id)
    )
    choices = _list_choices([preset.id for preset in catalog.presets if not preset.broken])
    raise InvalidInputError(message, join_messages(remedy, choices), setting="preset")


def require_variant(catalog: Catalog, trial: TrialSpec) -> None:
    """Raise a LabError unless `catalog` has the preset of `trial`, and its route if it calls a model."""
    remedy = Message("trials.use-default-preset", variant=f"{format_route(trial.variant)}#{catalog.default_preset}")
    require_preset(catalog, trial.variant.preset, None if trial.variant.preset == catalog.default_preset else remedy)
    if trial.mode != "recorded-model":
        require_route(catalog, trial.variant)


def require_patch_effect(plan: PatchPlan, trials: Sequence[TrialSpec]) -> None:
    """Raise InvalidInputError if `trials` override or do not use what the patches of `plan` change."""
    has_experiments = any(trial.lab_tools for trial in trials)
    for variant in {trial.variant for trial in trials}:
        plan.require_effect(variant, can_use_other_presets=has_experiments)


def _list_choices(choices: list[str]) -> Message:
    return Message("common.choices", choices=choices)
