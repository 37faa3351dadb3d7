"""Responds to a trial's model requests with the replies of a recorded run."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import anyio
from rapidfuzz import fuzz

from ..common.codec import encode_json
from ..common.path_rewriting import map_strings
from ..dsh.host import TrialEvent
from ..records.run import Reply, Run
from ..records.user_inputs import is_command, list_user_inputs
from .shell_quoting import quote_directory

Chunk = dict[str, Any]

REPLY_ORDER_TIMEOUT_SECONDS = 3.0
RECORDING_ENDED = "RECORDING_ENDED"
_ROOT_AGENT = 0
_MIN_PROMPT_SIMILARITY = 90
_RECORDING_ENDED_REASON: Chunk = {
    "kind": "error",
    "failure": {"code": RECORDING_ENDED, "message": "The recording ends here."},
}
_STOP_REASON: Chunk = {"kind": "stop"}
_FINISH_REASONS: frozendict[str | None, Chunk] = frozendict(
    {"completed": _STOP_REASON, "max-tokens": {"kind": "max-tokens"}}
)
# Subagent ids, job ids and spill file paths. Each session generates new ones, and the model repeats them.
_GENERATED_ID = re.compile(
    r"[^\s\"'`(]*dsh-(?:spill|subprocess)-[^\s\"'`)\]]*\w|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b(?:bash|pwsh|workflow|subagent)-[0-9a-f]+\b"
)


def list_played_replies(run: Run, step_count: int | None) -> list[Reply]:
    """Return the first `step_count` (or all) replies of the root agent of `run`, and those of the subagents started."""
    if step_count is None:
        return list(run.replies)
    root_replies = [reply for reply in run.replies if not reply.agent][:step_count]
    played_call_ids = {call_id for reply in root_replies for call_id in reply.calls}
    for call in run.trace:
        if call.parent in played_call_ids:
            played_call_ids.add(call.call_id)
    agents = {number for number, child in enumerate(run.subagents, 1) if child.parent_call in played_call_ids}
    # A subagent's replies to a message from a later step do not apply to the message that the live model will send.
    message_call_ids = {call.call_id for call in run.trace if call.name == "send_message" and not call.agent}
    unplayed_call_ids = message_call_ids - played_call_ids
    cutoff_ms = min(
        (reply.timestamp_ms for reply in run.replies if unplayed_call_ids.intersection(reply.calls)), default=math.inf
    )
    return root_replies + [reply for reply in run.replies if reply.agent in agents and reply.timestamp_ms < cutoff_ms]


class Playback:
    """Plays `run` in the trial `session_id`. With a `step_count`, the live model takes over after that many steps."""

    def __init__(
        self, run: Run, step_count: int | None, session_id: str, workspace: str, rewrite_paths: Callable[[str], str]
    ) -> None:
        self._run, self._workspace, self._rewrite_paths = run, workspace, rewrite_paths
        self._continues_live = step_count is not None
        self._calls_by_id = {call.call_id: call for call in run.trace}
        self._unplayed_replies: dict[int, deque[Reply]] = defaultdict(deque)
        for reply in list_played_replies(run, step_count):
            self._unplayed_replies[reply.agent].append(reply)
        self._last_replies: dict[int, Reply] = {}
        self._agents_by_session: dict[str, int | None] = {session_id: _ROOT_AGENT}
        self._timed_out_agents: set[int] = set()
        self._id_replacements: dict[str, str] = {}
        self._next_prompt_turn = 0.0
        self._reply_played = anyio.Event()
        self._map_generated_ids(run.session.id, session_id)  # Subagents address their results to this id.

    def begin_prompt(self, index: int) -> None:
        """Make the replies to the prompt at `index` due: all those before the turn of the next prompt."""
        inputs = list_user_inputs(self._run.prompts, self._run.commands)
        turn = inputs[index].turn if index < len(inputs) else math.inf
        later_turns = [prompt.turn for prompt in inputs[index + 1 :]]
        if turn in later_turns and is_command(inputs[index].text):
            self._next_prompt_turn = turn  # The command starts no turn.
        else:
            self._next_prompt_turn = min((later for later in later_turns if later > turn), default=math.inf)

    def has_due_reply(self) -> bool:
        """Return whether the root agent has an unplayed reply to the current prompt."""
        replies = self._unplayed_replies[_ROOT_AGENT]
        return bool(replies) and replies[0].turn < self._next_prompt_turn

    def handle_event(self, event: TrialEvent) -> None:
        """Match a new subagent, or the ids in a tool result, of `event` with those in the recording."""
        session_id = event.session_id
        if event.type == "user/message" and session_id not in self._agents_by_session:
            # DSH appends a block to the prompt that is long enough to make all prompts similar.
            prompt = _join_text_blocks(event.decode_data()["content"][:1])
            agent = self._agents_by_session[session_id] = self._match_subagent(prompt)
            if agent:
                self._map_generated_ids(self._run.subagents[agent - 1].session_id, session_id)
        elif event.type == "tool/result":
            message = event.decode_data()["message"]
            if call := self._calls_by_id.get(message["toolCallId"]):
                self._map_generated_ids(call.result, _join_text_blocks(message["content"]))

    async def take_reply(self, session_id: str, purpose: str | None) -> list[Chunk] | None:
        """Return the chunks of the next reply in `session_id`, or None to pass the request to the live model.

        `purpose` is set for a request that is not a step, such as a compaction.
        """
        agent = self._agents_by_session.get(session_id)
        is_root = agent == _ROOT_AGENT
        is_due = (
            not purpose and agent is not None and (self.has_due_reply() if is_root else self._unplayed_replies[agent])
        )
        if self._continues_live and not is_due and (not is_root or purpose or not self._unplayed_replies[_ROOT_AGENT]):
            return None
        if purpose:
            return self._build_chunks(Reply(text="The earlier steps were played from a recording."), _STOP_REASON)
        if agent is not None and is_due:
            await self._wait_for_earlier_replies(self._unplayed_replies[agent][0])
            reply = self._last_replies[agent] = self._unplayed_replies[agent].popleft()
            self._reply_played.set()
            self._reply_played = anyio.Event()
            return self._build_chunks(reply, self._get_finish_reason(reply))
        # A notification that arrives at a different time than in the recording causes one more request.
        last_reply = None if agent is None else self._last_replies.get(agent)
        if last_reply and not last_reply.calls and self._get_finish_reason(last_reply) == _STOP_REASON:
            return self._build_chunks(last_reply, _STOP_REASON)
        return [{"type": "finish", "reason": _RECORDING_ENDED_REASON}]

    def _map_generated_ids(self, recorded_text: str, current_text: str) -> None:
        pairs = zip(_GENERATED_ID.findall(recorded_text), _GENERATED_ID.findall(current_text), strict=False)
        self._id_replacements |= {old: new for old, new in pairs if old not in self._id_replacements}

    def _match_subagent(self, prompt: str) -> int | None:
        similarities = {
            number: fuzz.ratio(self._rewrite_text(subagent.prompt), prompt)
            for number, subagent in enumerate(self._run.subagents, 1)
            if self._unplayed_replies[number] and number not in self._agents_by_session.values()
        }
        best_match = max(similarities, key=similarities.__getitem__, default=None)
        # The live model can start subagents that are not in the recording.
        if best_match is not None and self._continues_live and similarities[best_match] <= _MIN_PROMPT_SIMILARITY:
            return None
        return best_match

    async def _wait_for_earlier_replies(self, reply: Reply) -> None:
        """Keep the recorded order of replies across agents, so that each agent sees the files in the recorded state."""
        while pending_agents := [
            agent
            for agent, replies in self._unplayed_replies.items()
            if replies and replies[0].timestamp_ms < reply.timestamp_ms and agent != reply.agent
            if agent not in self._timed_out_agents and (agent != _ROOT_AGENT or self.has_due_reply())
        ]:
            tool_duration_ms = max(
                sum(self._calls_by_id[call_id].duration_ms for call_id in self._last_replies.get(agent, Reply()).calls)
                for agent in pending_agents
            )
            with anyio.move_on_after(REPLY_ORDER_TIMEOUT_SECONDS + 2 * tool_duration_ms / 1000) as scope:
                await self._reply_played.wait()
            if scope.cancelled_caught:
                self._timed_out_agents.update(pending_agents)

    def _get_finish_reason(self, reply: Reply) -> Chunk:
        if reply.calls:
            return {"kind": "tool-calls"}
        later_replies = self._unplayed_replies[reply.agent]
        if later_replies[0].turn == reply.turn if later_replies else self._continues_live:
            return _STOP_REASON
        if reply.agent:
            end_reason = "completed" if later_replies else self._run.subagents[reply.agent - 1].end_reason
        else:
            end_reason = next((turn.reason for turn in self._run.turns if turn.number == reply.turn), None)
        return _FINISH_REASONS.get(end_reason, _RECORDING_ENDED_REASON)

    def _rewrite_text(self, text: str) -> str:
        return self._rewrite_paths(_GENERATED_ID.sub(lambda match: self._id_replacements.get(match[0], match[0]), text))

    def _build_chunks(self, reply: Reply, finish_reason: Chunk) -> list[Chunk]:
        texts = {"reasoning": reply.reasoning, "text": reply.text}
        blocks = [{"type": block_type, "text": self._rewrite_text(text)} for block_type, text in texts.items() if text]
        for call in map(self._calls_by_id.__getitem__, reply.calls):
            args = quote_directory(call.name, map_strings(call.args, self._rewrite_text), self._workspace)
            encoded_args = args if isinstance(args, str) else encode_json(args).decode()
            blocks.append({"type": "tool-call", "id": call.call_id, "name": call.name, "arguments": encoded_args})
        chunks: list[Chunk] = []
        for index, block in enumerate(blocks):
            chunks.append({"type": "block-start", "index": index, "blockType": block["type"]})
            chunks.append({"type": "block-end", "index": index, "block": block})
        usage = {"type": "usage", "usage": {"inputTokens": 0, "outputTokens": 0}}
        return [*chunks, usage, {"type": "finish", "reason": finish_reason}]


def _join_text_blocks(blocks: Any) -> str:
    return "\n".join(block.get("text", "") for block in blocks)
