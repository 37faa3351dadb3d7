"""Decides which plugin each row of a variant's patches changes, and rejects a row that cannot affect a trial.

A preset mounts its own copies of tools such as `tool-web`. DSH matches a patch only against the profile's rows, where
those tools are disabled, so such a row is applied to the variant's preset here.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio import to_thread

from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..common.text import suggest_choice
from ..records.keys import Variant
from .executable import find_dsh
from .launcher import build_web_argv
from .profile import Profile
from .rows import PRESET_MODULE, Row, format_rows, parse_rows, read_rows, walk_rows

_MAX_STDERR_CHARS = 1500
_ROW_KEYS = ("id", "name", "config", "disabled", "insert", "group", "inject", "intercept", "isolate")
_PERSONA_MODULE = "@deepseek-ai/dsh-persona"


class PatchRow(NamedTuple):
    """A row of the file `patch`. `preset` is set if its plugin belongs to that preset instead of the profile."""

    patch: Path
    row: Row
    preset: str | None = None
    is_inserted: bool = False


class PatchPlan:
    """The effect of patches on the agents of one preset."""

    def __init__(self, patches: Sequence[Path], preset: str, config: Sequence[Row]) -> None:
        """Plan `patches` for `preset`. `config` is the profile's, after DSH has applied `patches` to it."""
        self.preset, self._config = preset, config
        self.rows: list[PatchRow] = []
        self._entries = {row.id: row for row in walk_rows(config) if row.id}
        enabled_rows = walk_rows(config, skip_disabled=True)
        self._presets = {row.config.id or "": row for row in enabled_rows if row.name == PRESET_MODULE}
        self._overlay: dict[str, Row] = {}
        self._patched_presets: dict[str, Path] = {}
        for patch in patches:
            for row in _read_patch(patch):
                self._add_row(patch, row)

    def format_overlay(self) -> str:
        """Return the text of the patch that carries the rows into the preset. It must follow the variant's patches."""
        return format_rows(self._overlay.values())

    def has_complete_persona(self) -> bool:
        """Return whether the preset's persona replaces all other sections of the system prompt."""
        return bool((persona := self._find_persona()) and persona.config.is_true("complete"))

    def require_matched_rows(self, warnings: str) -> None:
        """Raise InvalidInputError if a row matches no enabled plugin. `warnings` is DSH's output on the patches."""
        preset_ids = {json.dumps(row.id) for _, row, preset, _ in self.rows if preset}
        for patch in dict.fromkeys(item.patch for item in self.rows):
            for reason in re.findall(rf"\[{re.escape(str(patch))}\] (.*)", warnings):
                unmatched = re.search(r'entry (".*") not found', reason)
                if not unmatched or unmatched[1] not in preset_ids:
                    raise build_patch_error(Message("patches.row-skipped", patch=patch.name, reason=reason.strip()))
        switched_ids = {item.row.id for item in self.rows if "disabled" in item.row.entries}
        for patch, row, preset, is_inserted in self.rows:
            rows = self._list_preset_rows(preset) if preset else self._config
            enabled_ids = {entry.id for entry in walk_rows(rows, skip_disabled=True)}
            if row.id and not is_inserted and row.id not in enabled_ids | switched_ids:
                raise build_patch_error(Message("patches.row-disabled", patch=patch.name, row=row.id))

    def require_effect(self, variant: Variant, *, can_use_other_presets: bool) -> None:
        """Raise InvalidInputError if a trial of `variant` overrides or does not use what the patches change."""
        if self._patched_presets and self.preset not in self._patched_presets and not can_use_other_presets:
            unused, patch = next(iter(self._patched_presets.items()))
            message = Message("patches.preset-not-used", patch=patch.name, patched_preset=unused, preset=self.preset)
            raise build_patch_error(message)
        for row_id, key, trial_value, remedy in self._list_overridden_settings(variant):
            for patch, row, preset, _ in self.rows:
                value = row.config.get_text(key)
                if row.id == row_id and not preset and value and value != trial_value:
                    message = Message("patches.setting-overridden", patch=patch.name, row=row_id, key=key)
                    raise build_patch_error(message, remedy)

    def _list_overridden_settings(self, variant: Variant) -> Iterator[tuple[str, str, str | None, Message]]:
        """Yield the row id, the key, the value that a trial uses instead, and the remedy."""
        for row_id, key, setting in (
            ("agent-default-model", "provider", "provider"),
            ("agent-default-model", "model", "model"),
            ("agent-default-model", "reasoningEffort", "effort"),
            ("agent-preset-registry", "default", "preset"),
        ):
            yield row_id, key, getattr(variant, setting), Message("patches.set-in-variant", setting=setting)
        if variant.effort and variant.provider == "deepseek-official":
            yield "llm-deepseek", "reasoningEffort", variant.effort, Message("patches.set-in-variant", setting="effort")
        yield "sandbox-policy", "mode", "workspace-write", Message("patches.permissions-are-fixed")
        yield "approval", "policy", None, Message("patches.permissions-are-fixed")
        if persona := self._find_persona():
            for key, persona_key in (("personaPrefix", "prefix"), ("personaSuffix", "suffix")):
                remedy = Message("patches.patch-persona", row=persona.id or "persona", key=persona_key)
                yield "system-prompt", key, persona.config.get_text(persona_key), remedy

    def _add_row(self, patch: Path, row: Row) -> None:
        new_rows = row.list_rows("insert") or self._list_group_rows(row)
        inserted_rows = list(walk_rows(new_rows))
        for checked_row in (row, *inserted_rows):
            _require_known_keys(patch, checked_row)
        target = self._find_preset_row(self.preset, row)
        if target and self._presets[self.preset].id:
            self._apply_to_preset(patch, row, target)
        elif row.id and not self._is_profile_row(row):
            presets = [preset for preset in self._presets if self._find_preset_row(preset, row)]
            message = Message("patches.row-not-in-preset", patch=patch.name, row=row.id, preset=self.preset)
            raise build_patch_error(message, Message("patches.use-preset-with-row", row=row.id, presets=presets))
        preset = self.preset if target else None
        self.rows.append(PatchRow(patch, row, preset))
        self._add_inserted_rows(patch, new_rows, preset)
        for child in inserted_rows if not target else ():
            if child.name and self._find_preset_row(self.preset, child):
                message = Message("patches.row-shadowed", patch=patch.name, row=child.id, preset=self.preset)
                raise build_patch_error(message)
        for changed_row in (row, *inserted_rows):
            self._add_preset_definition(patch, changed_row)

    def _list_group_rows(self, row: Row) -> list[Row]:
        """Return the rows with which `row` replaces the content of a group."""
        entry = self._find_preset_row(self.preset, row) or self._entries.get(row.id or "", row)
        return row.list_rows("config") if entry.is_true("group") else []

    def _add_preset_definition(self, patch: Path, row: Row) -> None:
        if (row.name or self._entries.get(row.id or "", row).name) != PRESET_MODULE or not row.config.id:
            return
        self._patched_presets.setdefault(row.config.id, patch)
        if row.config.id == self.preset:
            self._add_inserted_rows(patch, _list_plugins(row), self.preset)

    def _add_inserted_rows(self, patch: Path, rows: Sequence[Row], preset: str | None) -> None:
        """Omit the rows of a group that has `disabled`: they do not run whenever it is true."""
        for row in rows:
            self.rows.append(PatchRow(patch, row, preset, is_inserted=True))
            if row.is_true("group") and "disabled" not in row.entries:
                self._add_inserted_rows(patch, row.list_rows("config"), preset)

    def _is_profile_row(self, row: Row) -> bool:
        """Return whether `row` is for DSH to match: no preset has its plugin, or the profile runs it too."""
        entry = self._entries.get(row.id or "")
        is_enabled = bool(entry and not entry.is_true("disabled"))
        return is_enabled or not any(self._find_preset_row(preset, row) for preset in self._presets)

    def _apply_to_preset(self, patch: Path, row: Row, target: Row) -> None:
        if "insert" in row.entries:
            for child in walk_rows(row.list_rows("insert")):
                if child.name and (child.name.startswith(("./", "../")) or os.path.isabs(child.name)):
                    child.set_value("name", resolve_module(patch, child.name))
            target.append_rows("config", row.list_rows("insert"))
        else:
            for key, value in row.entries.items():
                target.set_value(key, value)
        preset_row = self._presets[self.preset]
        assert preset_row.id, "only a row with an id can be patched"
        self._overlay[preset_row.id] = Row.create(id=preset_row.id, config=preset_row.config.node)
        if "disabled" in row.entries and row.id and row.id in self._entries:
            # The row must not enable the profile's copy too, or the agent would get the plugin twice.
            self._overlay[row.id] = Row.create(id=row.id, disabled=True)

    def _find_preset_row(self, preset: str, row: Row) -> Row | None:
        """Return the row of `preset` that has the id of `row`, unless that id names another plugin in the profile."""
        name = row.name or self._entries.get(row.id or "", row).name
        for candidate in walk_rows(self._list_preset_rows(preset)):
            is_compatible = name in (None, candidate.name) and (
                "insert" not in row.entries or candidate.is_true("group")
            )
            if row.id and candidate.id == row.id and is_compatible:
                return candidate
        return None

    def _list_preset_rows(self, preset: str) -> list[Row]:
        return _list_plugins(self._presets[preset]) if preset in self._presets else []

    def _find_persona(self) -> Row | None:
        rows = walk_rows(self._list_preset_rows(self.preset), skip_disabled=True)
        return next((row for row in rows if row.name == _PERSONA_MODULE), None)


async def plan_patches(profile: Profile, patches: Sequence[Path], preset: str) -> PatchPlan:
    """Return the plan of `patches` for the agents of `preset` in `profile`. This runs none of their code.

    Raises InvalidInputError if DSH cannot read them, or a row matches no enabled plugin.
    """
    dsh = find_dsh()
    argv = [*build_web_argv(dsh, profile, patches), "--dump-config"]
    process = await anyio.run_process(argv, env=dsh.build_environment(profile.home), check=False)
    stdout, stderr = process.stdout.decode(errors="replace"), process.stderr.decode(errors="replace")
    if process.returncode:
        raise build_patch_error(Message("patches.unreadable", stderr=stderr.strip()[-_MAX_STDERR_CHARS:]))
    plan = await to_thread.run_sync(lambda: PatchPlan(patches, preset, parse_rows(profile.directory, stdout)))
    plan.require_matched_rows(stderr)
    return plan


def build_patch_error(message: Message, remedy: Message | None = None) -> InvalidInputError:
    """Return the error with `message` and `remedy` that a suite reports at a variant's `patches`."""
    return InvalidInputError(message, remedy, setting="patches")


def resolve_module(patch: Path, name: str) -> str:
    """Return the URL that DSH gives the local module `name` of `patch`."""
    return name if name.startswith("file:") else Path(os.path.abspath(patch.parent / name)).as_uri()


def _list_plugins(preset_row: Row) -> list[Row]:
    return preset_row.config.list_rows("plugins")


def _read_patch(patch: Path) -> list[Row]:
    try:
        return read_rows(patch)
    except InvalidInputError as error:
        raise build_patch_error(error.message, error.remedy) from None


def _require_known_keys(patch: Path, row: Row) -> None:
    """DSH ignores any other key, such as a setting that belongs under `config`."""
    for key in row.entries:
        if key not in _ROW_KEYS:
            message = Message("patches.unknown-row-key", patch=patch.name, row=row.id or row.name or "insert", key=key)
            raise build_patch_error(message, suggest_choice(key, _ROW_KEYS))
