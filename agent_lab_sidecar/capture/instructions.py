"""Extracts the instruction files and the skills that the model was sent, from a session's injected messages."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from ..common.hashing import compute_hex_digest
from ..records.run import Call, Instruction, InstructionKind, Run

type InstructionTexts = dict[tuple[InstructionKind, str], str]
"""Texts by kind and name."""

_SKILL_CONTENT = re.compile(
    r'<skill_content name="([^"]+)">.*?<skill_instructions>\n(.*)\n</skill_instructions>', re.DOTALL
)
_HEADING_LABELS = "Instructions from|(?:Additional|Updated) instructions from|Instructions removed"
_REMINDER_END = "\n</system-reminder>"
# DSH names a home directory by its variable unless it is the default one.
_HOME_FILE_NAMES = frozendict(
    {"~/.dsh/AGENTS.md": "$DSH_HOME/AGENTS.md", "$DSH_AGENTS_HOME/AGENTS.md": "~/.agents/AGENTS.md"}
)


class InstructionCollector:
    """Accumulates `texts`. After the first reply, only the first version of a text counts: the agent may edit it."""

    def __init__(self) -> None:
        self.texts: InstructionTexts = {}

    def add_files(self, blocks: Iterable[str], changes: Any, *, has_replied: bool) -> None:
        """Add the files in the text `blocks` of an `agent-instructions` message, whose source lists `changes`."""
        paths = [path for change in _list_objects(changes) if isinstance(path := change.get("path"), str)]
        alternatives = "|".join(map(re.escape, paths)) or r"[^\n]+"
        heading = re.compile(rf"\n\n?({_HEADING_LABELS}): ({alternatives})\n\n")
        for block in blocks:
            parts = heading.split(block.removesuffix(_REMINDER_END))
            for label, path, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
                name = _HOME_FILE_NAMES.get(path, path.replace("\\", "/"))
                # Only a section of the initial set has no introductory paragraph.
                text = body if label == "Instructions from" else body.partition("\n\n")[2]
                if label == "Instructions removed":
                    if not has_replied:
                        self.texts.pop(("file", name), None)
                elif not has_replied:
                    self.texts["file", name] = text
                elif ("file", name) not in self.texts:
                    self.texts.setdefault(("nested-file", name), text)

    def set_catalog(self, entries: Any) -> None:
        """Replace the skill descriptions with the `entries` of a `skill-catalog` message."""
        self.texts = {key: text for key, text in self.texts.items() if key[0] != "skill-description"}
        for entry in _list_objects(entries):
            self.texts["skill-description", str(entry.get("name"))] = str(entry.get("description", ""))

    def add_skill(self, text: str) -> None:
        """Add the skill body in `text`. Its base directory is omitted, because that differs in every copy."""
        if match := _SKILL_CONTENT.search(text):
            self.texts.setdefault(("skill", match[1]), match[2])

    def add_loaded_skills(self, trace: Iterable[Call]) -> None:
        """Add the skills that the calls in `trace` loaded."""
        for call in trace:
            if call.name == "skill" and call.outcome == "ok":
                self.add_skill(call.result)


def _list_objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def add_instructions(run: Run, texts: Mapping[str, str], added: InstructionTexts) -> tuple[Run, dict[str, str]]:
    """Return `run` and its `texts` with the `added` instructions, which replace those of the same kind and name."""
    instructions = {(item.kind, item.name): item for item in run.fingerprint.instructions or ()}
    all_texts = dict(texts)
    for (kind, name), raw_text in added.items():
        text = raw_text.replace("\r\n", "\n").strip()
        all_texts[text_hash := compute_hex_digest(text)] = text
        instructions[kind, name] = Instruction(kind, name, text_hash)
    fingerprint = replace(run.fingerprint, instructions=tuple(instructions[key] for key in sorted(instructions)))
    return replace(run, fingerprint=fingerprint), all_texts
