"""The limits on a job's size, concurrency and cost."""

from typing import Annotated

from msgspec import Meta

from ..common.codec import StrictRecord
from ..common.errors import LimitExceededError
from ..common.messages import Message

MAX_TRIALS = 10_000
DEFAULT_CONCURRENCY = 4
Concurrency = Annotated[int, Meta(ge=1, le=32)]


class Budget(StrictRecord, frozen=True):
    """The tokens and the time after which a job stops."""

    tokens: Annotated[int, Meta(gt=0)] | None = None
    minutes: Annotated[float, Meta(gt=0)] | None = None

    def override(self, overrides: Budget) -> Budget:
        """Return this budget with the limits that are set in `overrides` replaced."""
        return Budget(overrides.tokens or self.tokens, overrides.minutes or self.minutes)


def require_trial_count(trial_count: int) -> None:
    """Raise LimitExceededError if `trial_count` is too large for one job."""
    if trial_count > MAX_TRIALS:
        raise LimitExceededError(Message("jobs.too-many-trials", trial_count=trial_count, max_trials=MAX_TRIALS))
