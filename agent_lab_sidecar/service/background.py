"""Keeps the failure of one background task from cancelling the others in its task group."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..common.errors import LabError

logger = logging.getLogger(__name__)


@contextmanager
def log_errors() -> Iterator[None]:
    """Log the exception that ends the block, and suppress it."""
    try:
        yield
    except LabError as error:
        logger.warning("%s", error)
    except Exception:
        logger.exception("A background task failed")
