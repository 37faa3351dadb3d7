"""Merges the transcripts of an agent and its subagents into one run, computes its id, and masks it."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from msgspec import to_builtins
from msgspec.structs import astuple, replace

from ..common.codec import encode_json
from ..common.hashing import compute_hex_digest
from ..common.messages import Message
from ..masking.masker import Masker
from ..records.keys import Variant, compute_task_key
from ..records.run import FAILURE_OUTCOMES, Call, Fingerprint, Reply, Run, Stats, Subagent, Turn
from ..records.task_identity import build_prompt_text, drop_retry_commands, get_task_identity, mark_retries
from .identifiers import get_keyed_run_id, get_public_task_key, rehash_texts, select_hashed_content
from .instructions import add_instructions
from .tool_outcomes import CRASH_ERROR_CODES
from .transcript import AgentConfig, CallIdAllocator, SubagentStart, Transcript

_HASH_BATCH_SIZE = 64
"""Hashing in batches avoids a second copy of the trace in memory. Changing the size changes every run id."""


class CapturedRun(NamedTuple):
    """A run, and the texts that are stored separately from it."""

    run: Run
    texts: dict[str, str]
    """The system prompt, the tool definitions and the instructions, keyed by the fingerprint's hashes."""
    alternative_id: str | None = None
    """The content id if `run.id` is keyed, and the reverse: the id of an import that knew other secrets."""


class _ChildSession(NamedTuple):
    session_id: str
    parent_call_id: str | None
    transcript: Transcript | None


def assemble_run(
    root: Transcript, load_child: Callable[[str], Transcript | None], delegating_tools: Collection[str] = ()
) -> CapturedRun:
    """Return the run of `root` and its subagents, unmasked and without an id. `finalize_run` completes it.

    `load_child` returns a subagent's transcript by its session id, or None. Every successful call to one of
    `delegating_tools` is assumed to have started a subagent.
    """
    transcripts, subagents = [root], []
    child_calls_by_parent: dict[str | None, list[list[Call]]] = defaultdict(list)
    notes = list(root.notes)
    visited_ids = {root.session.id}
    stack = _load_children(root, load_child, visited_ids, delegating_tools)[::-1]
    id_allocator = CallIdAllocator()
    for call in root.calls if stack else ():
        id_allocator.allocate_id(call.call_id)
    while stack:
        session_id, parent_call_id, child = stack.pop()
        if child is None:
            subagents.append(Subagent(session_id, parent_call_id, missing=True))
            notes.append(
                Message("capture.missing-subagent-log", session_id=session_id)
                if session_id
                else Message("capture.missing-subagent-log-of-call", call_id=parent_call_id)
            )
            continue
        last_turn = next(reversed(child.turns.values()), Turn(0, None))
        prompt = child.prompts[0].text if child.prompts else ""
        subagents.append(
            Subagent(session_id, parent_call_id, prompt, child.final_text, last_turn.reason, last_turn.error_code)
        )
        _rebase_child(child, len(subagents), parent_call_id, id_allocator)
        transcripts.append(child)
        child_calls_by_parent[parent_call_id].append(child.calls)
        notes += [Message("capture.subagent-note", session_id=session_id, note=note) for note in child.notes]
        stack += _load_children(child, load_child, visited_ids, delegating_tools)[::-1]

    trace = tuple(_interleave_calls(root.calls, child_calls_by_parent) if child_calls_by_parent else root.calls)
    fingerprint, texts = _compute_fingerprint(root.configs[0])
    variants = list(
        dict.fromkeys(Variant(config.provider, config.model, config.effort, config.preset) for config in root.configs)
    )
    variant, variant_keys = variants[0], [variant.key for variant in variants]
    if len(set(variant_keys)) > 1:
        notes.append(Message("capture.variant-changed", variants=variant_keys))
        variant = replace(variant, label="mixed")
    prompts, commands = mark_retries(root.prompts, root.turns), drop_retry_commands(root.commands, root.turns)
    run = Run(
        id="",
        task_key="",
        variant=variant.key,
        title=root.title,
        session=root.session,
        fingerprint=fingerprint,
        stats=_compute_stats(transcripts, trace),
        log_truncated=any(transcript.log_truncated for transcript in transcripts),
        nested_unknown=any(child.missing for child in subagents),
        notes=tuple(notes),
        prompt=build_prompt_text(prompts, commands),
        prompts=prompts,
        commands=commands,
        approved_calls=tuple(chain.from_iterable(transcript.approved_calls for transcript in transcripts)),
        final_text=root.final_text,
        turns=tuple(root.turns.values()),
        subagents=tuple(subagents),
        trace=trace,
        replies=tuple(chain.from_iterable(transcript.replies for transcript in transcripts)),
    )
    if root.instructions:
        root.instructions.add_loaded_skills(trace)
        run, texts = add_instructions(run, texts, root.instructions.texts)
    return CapturedRun(replace(run, task_key=compute_task_key(get_task_identity(run) or root.session.id)), texts)


def finalize_run(captured: CapturedRun, masker: Masker) -> CapturedRun:
    """Return `captured` with an id, masked by `masker`.

    The id is a hash of the unmasked content. If that contains a secret, the hash is keyed with the masking key.
    """
    run = replace(captured.run, id=compute_content_id(captured.run))
    masked = mask_captured_run(CapturedRun(run, captured.texts), masker)
    if (masked.run, masked.texts) == (run, captured.texts):
        return masked
    if select_hashed_content(masked.run, masked.texts) != select_hashed_content(run, captured.texts):
        masked = CapturedRun(replace(masked.run, id=get_keyed_run_id(run.id, masker)), masked.texts, run.id)
    if not run.replay or run.replay.kind == "experiment":
        masked = masked._replace(run=replace(masked.run, task_key=get_public_task_key(masked.run)))
    return CapturedRun(*rehash_texts(masked.run, masked.texts), masked.alternative_id)


def mask_captured_run(captured: CapturedRun, masker: Masker) -> CapturedRun:
    """Return `captured` with its run and texts masked by `masker`. The run id is unchanged."""
    run, masker = captured.run, masker.with_runs(captured.run)
    texts = {text_hash: masker.mask(text) for text_hash, text in captured.texts.items()}
    return CapturedRun(masker.mask_all(run), texts, get_keyed_run_id(run.id, masker))


def compute_content_id(run: Run) -> str:
    """Return the id that hashes the content of `run`. Titles, notes and instructions are not part of it.

    Neither is what DSH adds when it loads a crashed session, so that the log file and the host yield the same id.
    """
    stats, settings = run.stats, to_builtins(run.fingerprint)
    del settings["instructions"]
    content = (
        replace(run.session, updated_at=0),
        settings,
        (stats.steps, stats.input_tokens, stats.output_tokens, stats.cache_read_tokens, stats.cache_write_tokens),
        run.log_truncated,
        [replace(prompt, retry=False) for prompt in run.prompts],
        [Turn(turn.number, None) if turn.reason == "interrupted" else turn for turn in run.turns],
        [replace(child, end_reason=None) if child.end_reason == "interrupted" else child for child in run.subagents],
        run.replies,
    )
    hasher = hashlib.sha256(encode_json(content))
    calls = [_reset_to_pending(call) if call.error_code in CRASH_ERROR_CODES else call for call in run.trace]
    for start in range(0, len(calls), _HASH_BATCH_SIZE):
        hasher.update(encode_json(calls[start : start + _HASH_BATCH_SIZE], order="deterministic"))
    return "run-" + hasher.hexdigest()[:16]


def _reset_to_pending(call: Call) -> Call:
    return replace(call, outcome="pending", result="", duration_ms=0, error_code=None)


def _load_children(
    parent: Transcript,
    load_child: Callable[[str], Transcript | None],
    visited_ids: set[str],
    delegating_tools: Collection[str],
) -> list[_ChildSession]:
    children = []
    calls = {call.call_id: call for call in parent.calls} if parent.subagent_starts else {}
    matched_call_ids: set[str | None] = set()
    for start in parent.subagent_starts.values():
        if start.session_id not in visited_ids:
            visited_ids.add(start.session_id)
            child = load_child(start.session_id)
            parent_call_id = _select_parent_call(
                start, child, [calls[call_id] for call_id in start.candidate_call_ids], matched_call_ids
            )
            matched_call_ids.add(parent_call_id)
            children.append(_ChildSession(start.session_id, parent_call_id, child))
    delegating_calls = [call for call in parent.calls if call.name in delegating_tools and call.outcome == "ok"]
    return children + [
        _ChildSession("", call.call_id, None) for call in delegating_calls if call.call_id not in matched_call_ids
    ]


def _select_parent_call(
    start: SubagentStart, child: Transcript | None, calls: list[Call], matched_call_ids: set[str | None]
) -> str | None:
    """Return the id of the call in `calls` that most likely started the subagent."""
    prompt = child.prompts[0].text if child and child.prompts else None

    def rank_call(call: Call) -> tuple[bool, ...]:
        args = call.args if isinstance(call.args, dict) else {}
        is_delegating = "prompt" in args or "script" in args
        return (
            is_delegating and start.session_id in call.result,
            prompt is not None and args.get("prompt") == prompt,
            start.label is not None and args.get("description") == start.label,
            is_delegating,
            call.call_id not in matched_call_ids,
        )

    return max(calls, key=rank_call).call_id if calls else None


def _rebase_child(child: Transcript, agent: int, parent_call_id: str | None, id_allocator: CallIdAllocator) -> None:
    """Assign the calls and replies of `child` to `agent`, with call ids that are unique within the run."""
    new_ids = {call.call_id: id_allocator.allocate_id(call.call_id) for call in child.calls}
    child.calls = [
        replace(
            call,
            call_id=new_ids[call.call_id],
            parent=new_ids[call.parent] if call.parent else parent_call_id,
            agent=agent,
        )
        for call in child.calls
    ]
    child.approved_calls = [new_ids[call_id] for call_id in child.approved_calls]
    child.replies = [_rebase_reply(reply, agent, new_ids) for reply in child.replies]
    child.subagent_starts = {
        session_id: start._replace(candidate_call_ids=tuple(new_ids[call_id] for call_id in start.candidate_call_ids))
        for session_id, start in child.subagent_starts.items()
    }


def _rebase_reply(reply: Reply, agent: int, new_ids: dict[str, str]) -> Reply:
    return replace(reply, agent=agent, calls=tuple(new_ids[call_id] for call_id in reply.calls))


def _interleave_calls(
    calls: Iterable[Call], child_calls_by_parent: dict[str | None, list[list[Call]]]
) -> Iterator[Call]:
    """Yield `calls`, each followed by the calls of its subagents. Subagents without a parent call come last."""
    stack = [chain(calls, *child_calls_by_parent.get(None, ()))]
    while stack:
        if call := next(stack[-1], None):
            yield call
            if call.call_id in child_calls_by_parent:
                stack.append(chain(*child_calls_by_parent[call.call_id]))
        else:
            stack.pop()


def _compute_fingerprint(config: AgentConfig) -> tuple[Fingerprint, dict[str, str]]:
    """Return the fingerprint of `config` and its texts. The hashes equal dsh-agent-lab 0.4's, so the runs compare."""
    texts = {}
    system_hash = tools_hash = None
    if config.system_prompt:
        system_hash = compute_hex_digest(config.system_prompt)
        texts[system_hash] = config.system_prompt
    if config.tools is not None:
        tools = sorted(config.tools, key=lambda tool: tool.name)
        tools_hash = compute_hex_digest(encode_json([astuple(tool) for tool in tools]))
        texts[tools_hash] = encode_json(tools).decode()
    fingerprint = Fingerprint(
        config.provider,
        config.model,
        config.effort,
        config.preset,
        tool_count=len(config.tools or ()),
        tools_hash=tools_hash,
        system_prompt_hash=system_hash,
        sandbox=config.sandbox,
        approval=config.approval,
    )
    return fingerprint, texts


def _compute_stats(transcripts: list[Transcript], trace: tuple[Call, ...]) -> Stats:
    """Sum the tokens of all `transcripts`. Steps and duration are the root's, whose time includes its subagents'."""
    usages = [usage for transcript in transcripts for usage in transcript.usages]
    tokens = (
        sum(usage.input_tokens for usage in usages),
        sum(usage.output_tokens for usage in usages),
        sum(usage.cache_read_tokens for usage in usages),
        sum(usage.cache_write_tokens for usage in usages),
    )
    failures = sum(call.outcome in FAILURE_OUTCOMES for call in trace)
    return Stats(len(trace), failures, transcripts[0].step_count, *tokens, sum(tokens), transcripts[0].duration_ms)
