"""The message about the difference in pass rate, which verdicts and reports share."""

from ..common.messages import Message
from .gate_types import RateDifference


def describe_difference(difference: RateDifference) -> Message:
    """Return both pass rates of `difference`, and its estimate and confidence interval in percentage points."""
    return Message(
        "analysis.rate-difference",
        baseline_rate=difference.baseline_rate,
        candidate_rate=difference.rate,
        points=difference.estimate * 100,
        low_points=difference.low * 100,
        high_points=difference.high * 100,
    )
