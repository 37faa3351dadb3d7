"""Task keys and variant keys."""

import re
from collections.abc import Sequence

from ..common.codec import Record
from ..common.errors import InvalidInputError
from ..common.hashing import compute_hex_digest
from ..common.messages import Message

PROMPT_SEPARATOR = "\n\n---\n\n"
DEFAULT_PRESET = "standard"
_VARIANT_KEY_PATTERN = r"([^/\s]+)/([^#+\s]+?)(?:@([^@/#+\s]+))?(?:#([^#+\s]+))?(?:\+(.+))?"


def join_prompts(prompts: Sequence[str]) -> str:
    """Return `prompts` as one text, with normalized line endings and without surrounding whitespace."""
    return PROMPT_SEPARATOR.join(text.replace("\r\n", "\n").replace("\r", "\n").strip() for text in prompts)


def compute_task_key(identity: str) -> str:
    """Return the task key for `identity`: the joined prompts, or any other text that identifies the task."""
    return "task-" + compute_hex_digest(identity)[:12]


class Variant(Record, frozen=True):
    """The model configuration that a task runs with."""

    provider: str
    model: str
    effort: str | None = None
    preset: str | None = None
    label: str | None = None

    @property
    def key(self) -> str:
        """The variant key, `provider/model@effort[#preset][+label]`."""
        preset = f"#{self.preset}" if self.preset not in (None, DEFAULT_PRESET) else ""
        label = f"+{self.label}" if self.label else ""
        return f"{self.provider}/{self.model}@{self.effort or 'default'}{preset}{label}"

    @classmethod
    def parse(cls, key: str) -> Variant:
        """Return the variant for the variant key `key`. Raises InvalidInputError if it is malformed."""
        match = re.fullmatch(_VARIANT_KEY_PATTERN, key.strip())
        if not match:
            raise InvalidInputError(Message("records.invalid-variant-key", key=repr(key)))
        provider, model, effort, preset, label = match.groups()
        return cls(provider, model, None if effort == "default" else effort, preset, label)
