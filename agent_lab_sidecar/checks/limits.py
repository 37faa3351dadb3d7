"""Checks that compare a metric of the run with a limit."""

from collections.abc import Mapping
from typing import Annotated, Self

from msgspec import Meta
from msgspec.structs import replace

from ..common.messages import Message
from ..records.run import Run
from .base import BaseCheck, CheckOutcome, Count, Evidence, InconclusiveCheckError, require_complete_trace


class MaxToolCalls(BaseCheck, frozen=True, tag="max-tool-calls"):
    """The agent made at most this many tool calls, including nested ones."""

    max: Annotated[Count, Meta(description="The maximum number of calls.")]

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Compare the call count of the run in `evidence` with `max`."""
        return _evaluate_limit(evidence.run, "checks.tool-call-limit", evidence.run.stats.tool_calls, self.max)


class MaxFailures(BaseCheck, frozen=True, tag="max-failures"):
    """At most this many tool calls failed. A shell command with a non-zero exit code counts as failed."""

    max: Annotated[Count, Meta(description="The maximum number of failed calls.")]

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Compare the failure count of the run in `evidence` with `max`."""
        return _evaluate_limit(evidence.run, "checks.failure-limit", evidence.run.stats.failures, self.max)


class MaxTotalTokens(BaseCheck, frozen=True, tag="max-total-tokens"):
    """The run used at most this many tokens: uncached input plus output, or all of them with `includeCache`."""

    max: Annotated[Count, Meta(description="The maximum number of tokens.")]
    include_cache: Annotated[
        bool, Meta(description="Also count cache reads and writes, so that a warm cache does not change the total.")
    ] = False

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Compare the token count of the run in `evidence` with `max`. An omitted count must not pass as zero."""
        run, stats = evidence.run, evidence.run.stats
        # A recorded reply uses no tokens. A live one does, but the provider or the file may have omitted the count.
        has_live_replies = run.replies and not (run.replay and run.replay.mode != "live")
        if not stats.total_tokens and (has_live_replies or run.session.source == "atif"):
            raise InconclusiveCheckError(Message("checks.token-counts-missing"))
        if self.include_cache:
            return _evaluate_limit(run, "checks.total-token-limit", stats.total_tokens, self.max)
        return _evaluate_limit(run, "checks.uncached-token-limit", stats.input_tokens + stats.output_tokens, self.max)


class MaxDuration(BaseCheck, frozen=True, tag="max-duration"):
    """The run's steps took at most this long. Time spent waiting for the next prompt does not count."""

    seconds: Annotated[float, Meta(gt=0, le=10_000_000, description="The maximum duration in seconds.")]

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Compare the duration of the run in `evidence` with `seconds`. An omitted duration must not pass as zero."""
        run = evidence.run
        is_untimed = run.replies and not (run.stats.steps and run.session.updated_at)
        if not run.stats.duration_ms and (is_untimed or run.session.source == "atif"):
            raise InconclusiveCheckError(Message("checks.timestamps-missing"))
        return _evaluate_limit(run, "checks.duration-limit", run.stats.duration_ms / 1000, self.seconds)


class MinSimilarity(BaseCheck, frozen=True, tag="min-similarity"):
    """The run is at least this similar to a reference run, by the score of `agent-lab compare`."""

    run: Annotated[str, Meta(pattern=r"^\w[\w.-]*$", max_length=200, description="The id of the reference run.")]
    min: Annotated[float, Meta(ge=0, le=100, description="The minimum score, from 0 to 100.")]

    def list_reference_run_ids(self) -> tuple[str, ...]:
        """Return the id in `run`."""
        return (self.run,)

    def replace_reference_run_ids(self, ids: Mapping[str, str]) -> Self:
        """Return this check with `run` replaced by its value in `ids`, if it has one."""
        return replace(self, run=ids.get(self.run, self.run))

    def evaluate(self, evidence: Evidence) -> CheckOutcome:
        """Compare the similarity that `evidence` computes with `min`."""
        require_complete_trace(evidence.run)
        score = evidence.compute_similarity(self.run)
        detail = Message("checks.similarity", run_id=self.run, minimum=self.min, score=score)
        return CheckOutcome(score >= self.min, detail)


def _evaluate_limit(run: Run, detail_code: str, actual: float, limit: float) -> CheckOutcome:
    if actual <= limit:
        require_complete_trace(run)
    return CheckOutcome(actual <= limit, Message(detail_code, limit=limit, actual=actual))
