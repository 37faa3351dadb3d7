"""Builds the errors for invalid input files."""

from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..common.text import add_label


def build_input_error(source: str, message: Message) -> InvalidInputError:
    """Return an error with `message` labelled by `source`, and with the catalog's remedy for `message`."""
    return InvalidInputError(add_label(source, message), message.get_remedy())


def add_line_number(line_number: int, message: Message) -> Message:
    """Return `message` prefixed with the 1-based `line_number` that it refers to."""
    return Message("capture.at-line", line_number=line_number, message=message)
