"""Distinguishes the continuation of a session from another session with the same id."""

from .keys import join_prompts
from .run import Call, Run
from .truncation import is_truncated


def is_continuation(later: Run, earlier: Run) -> bool:
    """Return whether `later` contains all of `earlier`, and more. This is never true in both directions."""
    is_same_session = (later.session.id, later.session.created_at) == (earlier.session.id, earlier.session.created_at)
    if not is_same_session or _measure_completeness(later) <= _measure_completeness(earlier):
        return False
    # A trial is not superseded when a user opens its session and continues it.
    if earlier.replay and not later.replay:
        return False
    return _contains_run(later, earlier)


def has_same_behaviour(first: Run, second: Run) -> bool:
    """Return whether the runs `first` and `second` did the same, regardless of which secrets are masked in each."""
    return (
        _contains_run(first, second)
        and _contains_run(second, first)
        and _is_same_text(first.final_text, second.final_text)
    )


def _contains_run(later: Run, earlier: Run) -> bool:
    calls = {call.call_id: call for call in later.trace if not call.agent}
    return (
        all(_is_same_call(calls.get(call.call_id), call) for call in earlier.trace if not call.agent)
        and _has_prefix(_list_prompts(later), _list_prompts(earlier))
        and _has_prefix(_list_replies(later), _list_replies(earlier))
        and _has_prefix(_list_end_reasons(later), _list_end_reasons(earlier))
    )


def _measure_completeness(run: Run) -> tuple[int, ...]:
    """Return a key that sorts the runs of one session from the least to the most complete."""
    return (
        run.session.source != "dsh-agent-lab",
        len(run.trace) + len(run.replies) + len(run.prompts) + len(run.turns) + len(_list_end_reasons(run)),
        sum(call.outcome != "pending" for call in run.trace),
        sum(not subagent.missing for subagent in run.subagents),
        run.stats.steps,
        run.stats.total_tokens,
        not run.log_truncated,
        run.session.updated_at,
    )


def _is_same_call(later: Call | None, earlier: Call) -> bool:
    if later is None or later.name != earlier.name:
        return False
    if not (is_truncated(earlier, "args") or _is_same_text(str(later.args), str(earlier.args))):
        return False
    is_result_unknown = earlier.outcome == "pending" or is_truncated(earlier, "result")
    return is_result_unknown or _is_same_text(later.result, earlier.result)


def _is_same_text(later: str, earlier: str) -> bool:
    """Compare only up to the first placeholder, since two imports may have masked different secrets."""
    partitions = [text.partition("[secret:") for text in (later, earlier)]
    prefix_length = min((len(head) for head, separator, _ in partitions if separator), default=None)
    return later[:prefix_length] == earlier[:prefix_length]


def _has_prefix(later: list[str], earlier: list[str]) -> bool:
    return len(later) >= len(earlier) and all(map(_is_same_text, later, earlier, strict=False))


def _list_prompts(run: Run) -> list[str]:
    return [join_prompts([prompt.text]) for prompt in run.prompts]


def _list_replies(run: Run) -> list[str]:
    return [reply.text for reply in run.replies if not reply.agent]


def _list_end_reasons(run: Run) -> list[str]:
    """`interrupted` is omitted: the host adds it to a crashed turn when it reads the log, but the file lacks it."""
    return [turn.reason for turn in run.turns if turn.reason not in (None, "interrupted")]
