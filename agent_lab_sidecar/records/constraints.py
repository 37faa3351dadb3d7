"""Constrained types that several packages validate input with."""

from typing import Annotated

from msgspec import Meta

NonBlankString = Annotated[str, Meta(pattern=r"\S")]
