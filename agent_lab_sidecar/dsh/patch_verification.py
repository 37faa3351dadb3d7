"""Verifies that the plugins of a variant's patches run in a host.

DSH starts even if a plugin fails or ignores its settings, so trials would otherwise run unpatched.
"""

from collections.abc import Sequence

from ..common.messages import Message
from ..common.text import suggest_choice
from .host import PluginStatus
from .patch_plan import PatchPlan, PatchRow, build_patch_error, resolve_module

_DISABLED = "disabled"
_SECTION_EFFECT = "systemPrompt.section()"


def require_running_plugins(plan: PatchPlan, plugins: Sequence[PluginStatus]) -> None:
    """Raise InvalidInputError unless the rows of `plan` have an effect in the host that has `plugins`."""
    matches = [(item, plugin) for item in plan.rows for plugin in plugins if _matches_plugin(item, plugin)]
    switched_ids = {item.row.id for item in plan.rows if "disabled" in item.row.entries} - {None}
    # A patch can configure a plugin for each platform, of which only one runs.
    effective_patches = {item.patch for item, plugin in matches if not plugin.problem or plugin.id in switched_ids}
    for item, plugin in matches:
        if plugin.problem == _DISABLED:
            is_intended = "disabled" in item.row.entries or plugin.id in switched_ids
            # DSH disables an inserted plugin that targets another DSH version.
            if is_intended or (not item.is_inserted and item.patch in effective_patches):
                continue
        if plugin.problem:
            raise build_patch_error(
                Message("patches.plugin-not-running", plugin=plugin.id, patch=item.patch.name, reason=plugin.problem)
            )
        _require_declared_settings(item, plugin)
        if item.is_inserted and set(plugin.effects) == {_SECTION_EFFECT} and plan.has_complete_persona():
            message = Message("patches.section-dropped", plugin=plugin.id, patch=item.patch.name, preset=plan.preset)
            raise build_patch_error(message)


def _matches_plugin(item: PatchRow, plugin: PluginStatus) -> bool:
    patch, row, preset, _ = item
    if plugin.preset != preset:
        return False
    if row.id:
        return row.id == plugin.id
    return row.name is not None and plugin.name in (row.name, resolve_module(patch, row.name))


def _require_declared_settings(item: PatchRow, plugin: PluginStatus) -> None:
    """Only DSH's own plugins are known to read no more than their schemas declare."""
    if plugin.config_keys is None or not plugin.name.startswith("@deepseek-ai/"):
        return
    for key in item.row.config.entries:
        if key not in plugin.config_keys:
            message = Message("patches.unknown-setting", plugin=plugin.id, patch=item.patch.name, key=key)
            raise build_patch_error(message, suggest_choice(key, plugin.config_keys))
