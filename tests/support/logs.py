"""Builds small v4 session logs, event by event, in the format that DSH writes."""

import json
from typing import Self

from zstandard import ZstdCompressor

from agent_lab_sidecar.capture.dsh_session import capture_session
from agent_lab_sidecar.masking.masker import Masker

USAGE = {"inputTokens": 100, "outputTokens": 10}
TOOLS = [{"name": "read", "description": "Reads.", "parameters": {"type": "object"}}]


def build_text_blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


class LogBuilder:
    def __init__(self, session_id="session-1", prompt="Fix add().", **header):
        self.id = session_id
        self.rows = [{"type": "session", "version": 4, "id": session_id, "createdAt": 1000, "cwd": "/a/proj"} | header]
        self.turn = self.step = self.call_count = 0
        self.add_event("system/message", message={"content": build_text_blocks("Be useful.")})
        self.set_model("small")
        if prompt:
            self.add_prompt(prompt)

    def add_event(self, event_type, surface_op=None, /, **data) -> Self:
        seq = len(self.rows) - 1
        self.rows.append({"type": event_type, "seq": seq, "time": 2000 + 10 * seq, "data": data})
        if surface_op:
            self.rows[-1]["surfaceOp"] = surface_op
        return self

    def set_model(self, model) -> Self:
        config = {"provider": "acme", "model": model, "reasoningEffort": "high"}
        return self.add_event("request/header", header={"config": config, "tools": TOOLS})

    def start_turn(self) -> Self:
        self.turn, self.step = self.turn + 1, 0
        return self.add_event("turn/start", turn=self.turn)

    def add_user_message(self, *texts, kind="user") -> Self:
        return self.add_event("user/message", "append", content=build_text_blocks(*texts), source={"kind": kind})

    def add_prompt(self, *texts) -> Self:
        """Start a turn with a user message of `texts`."""
        return self.start_turn().add_user_message(*texts)

    def add_assistant_message(self, content, usage=USAGE, **data) -> Self:
        self.step += 1
        self.add_event("step/start", turn=self.turn, step=self.step)
        message = {"content": content}
        return self.add_event("assistant/message", turn=self.turn, step=self.step, message=message, usage=usage, **data)

    def start_calls(self, *calls) -> Self:
        """Add a reply that requests `calls`, each a tuple of id, tool name and arguments, and leave them pending."""
        blocks = [
            {"type": "tool-call", "id": call_id, "name": name, "arguments": _encode_arguments(args)}
            for call_id, name, args in calls
        ]
        self.add_assistant_message(blocks)
        for call_id, name, args in calls:
            arguments = _encode_arguments(args)
            self.add_event("tool/call", turn=self.turn, step=self.step, callId=call_id, name=name, arguments=arguments)
        return self

    def add_result(self, call_id, text, error_code=None, is_error=False, surface_op="append") -> Self:
        message = {"toolCallId": call_id, "content": build_text_blocks(text), "isError": is_error or bool(error_code)}
        error = {"error": {"code": error_code}} if error_code else {}
        return self.add_event("tool/result", surface_op, message=message, **error)

    def add_call(self, name, args, text="", job_status=None, child=None, **result_options) -> Self:
        """Add a step with one call and its result `text`. `child` is the session id of a subagent that it starts."""
        self.call_count += 1
        call_id = f"call-{self.call_count}"
        self.start_calls((call_id, name, args))
        if job_status:
            self.add_event("job/settled", toolCall={"callId": call_id}, status="completed", detail=job_status)
        if child:
            self.add_event("subagent/catalog", childId=child)
        return self.add_result(call_id, text, **result_options).add_event("step/end")

    def end_turn(self, kind="completed", **reason) -> Self:
        return self.add_event("turn/end", turn=self.turn, reason={"kind": kind, **reason})

    def add_final_reply(self, text="Done.", **data) -> Self:
        """Add a step with the reply `text`, and end the turn."""
        return self.add_assistant_message(build_text_blocks(text), **data).add_event("step/end").end_turn()

    def create_child(self, session_id, prompt="Count.") -> LogBuilder:
        depth = self.rows[0].get("delegationDepth", 0) + 1
        return LogBuilder(session_id, prompt, parentSession=self.id, origin="subagent", delegationDepth=depth)

    def encode_lines(self):
        return [json.dumps(row).encode() + b"\n" for row in self.rows]

    def encode_jsonl(self):
        return b"".join(self.encode_lines())

    def encode_zstd_frames(self):
        return list(map(ZstdCompressor(write_checksum=True).compress, self.encode_lines()))

    def write_file(self, sessions_directory, name="session.v4.jsonl.zstd", project="--a-proj--"):
        path = sessions_directory / project / self.id / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(self.encode_zstd_frames()) if name.endswith("zstd") else self.encode_jsonl())
        return path

    def build_captured_run(self, *children, secrets=()):
        lines_by_id = {child.id: child.encode_lines() for child in children}
        return capture_session(self.encode_lines(), "the log", Masker(secrets), lines_by_id.get)

    def build_run(self, *children, secrets=()):
        return self.build_captured_run(*children, secrets=secrets).run


def _encode_arguments(args):
    return args if isinstance(args, str) else json.dumps(args)
