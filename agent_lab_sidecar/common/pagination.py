"""Pagination by offset and limit."""

from .errors import InvalidInputError
from .messages import Message


def get_page[T](items: list[T], offset: int, limit: int | None) -> list[T]:
    """Return at most `limit` of `items`, starting at index `offset`. A `limit` of None means all."""
    for name, value in (("offset", offset), ("limit", limit or 0)):
        if value < 0:
            raise InvalidInputError(Message("common.negative-parameter", name=name, value=value))
    return items[offset : None if limit is None else offset + limit]
