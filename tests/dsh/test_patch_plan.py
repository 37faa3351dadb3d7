"""Which plugin a row of a patch changes, and which rows cannot affect a trial."""

from pathlib import Path

import pytest

from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.dsh.host import PluginStatus
from agent_lab_sidecar.dsh.patch_plan import PatchPlan
from agent_lab_sidecar.dsh.patch_verification import require_running_plugins
from agent_lab_sidecar.dsh.rows import parse_rows, walk_rows
from agent_lab_sidecar.records.keys import Variant

CONFIG = """
- {id: tool-web, name: web, disabled: true}
- {id: tool-unused, name: unused, disabled: true}
- {id: shell, name: shell}
- {id: pwsh, name: pwsh, disabled: !!js "process.platform !== 'win32'"}
- {id: system-prompt, name: system-prompt}
- {id: agent-default-model, name: default-model}
- {id: llm-deepseek, name: llm}
- {id: sandbox-policy, name: sandbox-policy}
- id: preset-standard
  name: '@deepseek-ai/dsh-agent-preset'
  config:
    id: standard
    plugins:
      - {id: persona, name: '@deepseek-ai/dsh-persona', config: {prefix: Original.}}
      - {id: shell, name: another-shell}
      - {id: manager, name: manager, disabled: true}
      - {id: tools, name: 'cordis:group', group: true, config: [{id: tool-web, name: web, config: {fetch: true}}]}
- {id: preset-minimal, name: '@deepseek-ai/dsh-agent-preset', config: {id: minimal, plugins: []}}
"""


@pytest.fixture
def plan_patch(tmp_path):
    def create_plan(text, preset="standard", warning="", config=CONFIG, can_use_other_presets=False):
        (patch := tmp_path / "patch.yml").write_text(text)
        plan = PatchPlan([patch], preset, parse_rows(Path("config"), config))
        plan.require_matched_rows(warning and f"dsh: [{patch}] {warning}")
        plan.require_effect(
            Variant("deepseek-official", "small", "high", preset), can_use_other_presets=can_use_other_presets
        )
        return plan

    return create_plan


def read_overlay(plan):
    return {row.id: row for row in parse_rows(Path("overlay"), plan.format_overlay())}


def test_row_moves_into_the_preset_with_its_expressions_and_scalars(plan_patch):
    plan = plan_patch("- {id: tool-web, disabled: false, config: {a: !!js 1 + 1, b: '007', c: 1.10, d: 中文}}")
    overlay = read_overlay(plan)
    rows = {row.id: row for row in walk_rows(overlay["preset-standard"].config.list_rows("plugins"))}
    settings = {key: (node.tag.rpartition(":")[2], node.value) for key, node in rows["tool-web"].config.entries.items()}
    assert settings == {"a": ("js", "1 + 1"), "b": ("str", "007"), "c": ("float", "1.10"), "d": ("str", "中文")}
    assert rows["persona"].config.get_text("prefix") == "Original."
    assert (rows["tool-web"].is_true("disabled"), overlay["tool-web"].is_true("disabled")) == (False, True)


@pytest.mark.parametrize(
    ("text", "preset"),
    [
        ("- {id: shell, config: {a: 1}}", "standard"),
        ("- {id: agent-default-model, config: {provider: deepseek-official, model: small}}", "standard"),
        ("- {id: system-prompt, config: {personaPrefix: Original., includeHarnessIdentity: false}}", "standard"),
        ("- {id: system-prompt, config: {personaPrefix: New.}}", "minimal"),
        ("[{id: preset-minimal, config: {id: minimal}}, {id: preset-standard, config: {id: standard}}]", "minimal"),
    ],
    ids=["same-id-other-plugin", "same-model", "same-persona", "no-persona", "two-presets"],
)
def test_row_that_works_in_the_profile_needs_no_overlay(plan_patch, text, preset):
    assert read_overlay(plan_patch(text, preset)) == {}


def test_row_missing_from_the_preset_can_be_enabled_in_the_profile(plan_patch):
    patched_config = CONFIG.replace("name: web, disabled: true", "name: web, disabled: false")
    assert read_overlay(plan_patch("- {id: tool-web, disabled: false}", "minimal", config=patched_config)) == {}


@pytest.mark.parametrize(
    ("text", "preset", "expected_code"),
    [
        ("- {id: tool-web, disabled: true}", "minimal", "row-not-in-preset"),
        ("- {id: persona, config: {prefix: New.}}", "minimal", "row-not-in-preset"),
        ("- {id: tool-unused, config: {a: 1}}", "standard", "row-disabled"),
        ("- {id: manager, config: {a: 1}}", "standard", "row-disabled"),
        ("- {id: tool-web, disable: true}", "standard", "unknown-row-key"),
        ("- insert: [{name: x, fetch: false}]", "standard", "unknown-row-key"),
        ("- insert: [{id: tool-web, name: web}]", "standard", "row-shadowed"),
        ("- {id: preset-minimal, config: {id: minimal, plugins: []}}", "standard", "preset-not-used"),
        ("- insert: [{name: '@deepseek-ai/dsh-agent-preset', config: {id: mine}}]", "standard", "preset-not-used"),
        ("- {id: agent-default-model, config: {model: large}}", "standard", "setting-overridden"),
        ("- {id: llm-deepseek, config: {reasoningEffort: low}}", "standard", "setting-overridden"),
        ("- {id: sandbox-policy, config: {mode: read-only}}", "standard", "setting-overridden"),
        ("- {id: system-prompt, config: {personaPrefix: New.}}", "standard", "setting-overridden"),
    ],
)
def test_row_without_effect_is_rejected(plan_patch, text, preset, expected_code):
    with pytest.raises(InvalidInputError) as exception_info:
        plan_patch(text, preset)
    assert (exception_info.value.message.code, exception_info.value.setting) == (f"patches.{expected_code}", "patches")


def test_other_preset_may_be_patched_for_an_agent_that_runs_experiments(plan_patch):
    plan = plan_patch("- {id: preset-minimal, config: {id: minimal}}", can_use_other_presets=True)
    assert [item.row.id for item in plan.rows] == ["preset-minimal"]


def test_unmatched_row_is_accepted_only_if_the_preset_has_it(plan_patch):
    plan = plan_patch("- {id: persona, disabled: true}", warning='patch: entry "persona" not found')
    assert list(read_overlay(plan)) == ["preset-standard"]
    with pytest.raises(InvalidInputError, match='entry "nope" not found'):
        plan_patch("- {id: nope, disabled: true}", warning='patch: entry "nope" not found')


def test_row_for_another_platform_is_accepted_only_beside_an_effective_one(plan_patch):
    plugins = [PluginStatus("shell", "shell", None), PluginStatus("pwsh", "pwsh", "disabled")]
    require_running_plugins(plan_patch("[{id: shell, config: {a: 1}}, {id: pwsh, config: {a: 1}}]"), plugins)
    with pytest.raises(InvalidInputError, match=r"pwsh of the patch patch\.yml is not running: disabled"):
        require_running_plugins(plan_patch("[{id: pwsh, config: {a: 1}}]"), plugins)


def test_disabled_group_disables_the_plugins_that_the_patch_inserts_with_it(plan_patch):
    plan = plan_patch("- insert: [{id: g, name: 'cordis:group', group: true, disabled: true, config: [{name: x}]}]")
    require_running_plugins(plan, [PluginStatus("g", "cordis:group", None), PluginStatus("1", "x", "disabled")])
    assert [item.row.id for item in plan.rows] == [None, "g"]
