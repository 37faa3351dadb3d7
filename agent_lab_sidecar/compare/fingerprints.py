"""Compares the configurations of two runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..common.codec import Record, decode_json, encode_json
from ..common.errors import InvalidInputError
from ..common.hashing import compute_hex_digest
from ..records.keys import DEFAULT_PRESET
from ..records.run import Fingerprint, Instruction, InstructionKind, Run
from .results import ChangeKind, FingerprintDifference, FingerprintField, InstructionChange, TextDiff, ToolChange
from .row_detail import format_indented
from .textdiff import diff_texts

_FIELDS_BY_KIND: Mapping[InstructionKind, FingerprintField] = frozendict(
    {"file": "instructions", "nested-file": "instructions", "skill-description": "skills", "skill": "skills"}
)


class _ToolDefinition(Record, frozen=True):
    name: str
    description: str | None = None
    parameters: Any = None


def _format_fields(fingerprint: Fingerprint) -> dict[FingerprintField, str | None]:
    tool_count, tools_hash = fingerprint.tool_count, fingerprint.tools_hash
    return {
        "provider": fingerprint.provider,
        "model": fingerprint.model,
        "effort": fingerprint.effort or "default",
        "preset": fingerprint.preset or DEFAULT_PRESET,
        "tools": f"{tool_count} ({tools_hash[:8]})" if tools_hash else str(tool_count),
        "systemPrompt": fingerprint.system_prompt_hash and fingerprint.system_prompt_hash[:8],
        "sandbox": fingerprint.sandbox,
        "approval": fingerprint.approval,
    }


def diff_fingerprints(a: Run, b: Run) -> tuple[FingerprintDifference, ...]:
    """Return the fingerprint fields that differ between `a` and `b`."""
    left, right = _format_fields(a.fingerprint), _format_fields(b.fingerprint)
    for _, (kind, _), _ in _iter_changed_instructions(a.fingerprint, b.fingerprint):
        field = _FIELDS_BY_KIND[kind]
        left[field], right[field] = (_format_instructions(run.fingerprint, field) for run in (a, b))
    return tuple(FingerprintDifference(name, left[name], right[name]) for name in left if left[name] != right[name])


def _format_instructions(fingerprint: Fingerprint, field: FingerprintField) -> str:
    items = [item for item in fingerprint.instructions or () if _FIELDS_BY_KIND[item.kind] == field]
    return f"{len({item.name for item in items})} ({compute_hex_digest(encode_json(items))[:8]})" if items else "0"


def _iter_changed_instructions(
    a: Fingerprint, b: Fingerprint
) -> Iterator[tuple[Instruction | None, tuple[InstructionKind, str], Instruction | None]]:
    """Yield each changed instruction as in `a`, its kind and name, and as in `b`. What is unknown is not a change."""
    if a.instructions is None or b.instructions is None:
        return
    left, right = ({(item.kind, item.name): item for item in items} for items in (a.instructions, b.instructions))
    for key, item in sorted((left | right).items()):
        old, new = left.get(key), right.get(key)
        if old != new and ((old and new) or not item.is_on_demand):
            yield old, key, new


def diff_instructions(a: Fingerprint, b: Fingerprint, texts: Mapping[str, str]) -> tuple[InstructionChange, ...]:
    """Return the instruction files and skills that differ between `a` and `b`. `texts` has their texts by hash."""
    changes = []
    for old, (source, name), new in _iter_changed_instructions(a, b):
        left, right = (texts.get(item.text_hash) if item else "" for item in (old, new))
        diff = None if left is None or right is None else diff_texts(left, right)
        changes.append(
            InstructionChange(source, name, "changed" if old and new else "added" if new else "deleted", diff)
        )
    return tuple(changes)


def diff_system_prompts(a: Fingerprint, b: Fingerprint, texts: Mapping[str, str]) -> TextDiff | None:
    """Return the diff of the system prompts of `a` and `b`, or None if they are equal or either is not in `texts`."""
    left, right = texts.get(a.system_prompt_hash or ""), texts.get(b.system_prompt_hash or "")
    return None if left is None or right is None or left == right else diff_texts(left, right)


def _parse_tools(text: str) -> dict[str, _ToolDefinition]:
    tools: list[_ToolDefinition] = decode_json(text.encode(), list[_ToolDefinition], "tool list")
    return {tool.name: tool for tool in tools}


def diff_tools(a: Fingerprint, b: Fingerprint, texts: Mapping[str, str]) -> tuple[ToolChange, ...] | None:
    """Return the tools that differ between `a` and `b`, or None if `texts` has no valid tool list for either."""
    if a.tools_hash == b.tools_hash:
        return ()
    try:
        left, right = _parse_tools(texts[a.tools_hash or ""]), _parse_tools(texts[b.tools_hash or ""])
    except KeyError, InvalidInputError:
        return None
    changes = []
    for name in sorted(left.keys() | right.keys()):
        if left.get(name) != right.get(name):
            kind: ChangeKind = "added" if name not in left else "deleted" if name not in right else "changed"
            old, new = left.get(name, _ToolDefinition(name)), right.get(name, _ToolDefinition(name))
            description_diff = diff_texts(old.description or "", new.description or "")
            parameters_diff = diff_texts(format_indented(old.parameters or ""), format_indented(new.parameters or ""))
            changes.append(ToolChange(name, kind, description_diff, parameters_diff))
    return tuple(changes)
