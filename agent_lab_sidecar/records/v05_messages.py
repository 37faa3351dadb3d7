"""Migrates the message that releases up to 0.6.0 stored without a code, and that grading depends on."""

from ..common.messages import Message
from .faults import SHARED_DIRECTORY

_SHARED_DIRECTORY_TEXT = (
    "Another session worked in the same folder meanwhile, so the files do not show what this one did."
)


def migrate_snapshot_problem(text: str) -> Message:
    """Return the message for `text`, a stored reason for a missing snapshot that has no code."""
    if text in (_SHARED_DIRECTORY_TEXT, SHARED_DIRECTORY.cause):
        return Message.restore(text, SHARED_DIRECTORY.cause.code, {})
    return Message.from_text(text)
