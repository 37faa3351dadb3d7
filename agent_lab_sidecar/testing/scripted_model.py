"""A loopback model server whose responses come from a function. Like DeepSeek's, it implements the Messages API."""

import json
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class ModelResponse(NamedTuple):
    """A response. `calls` are (tool name, arguments) pairs. With an error `status`, `text` is the error message."""

    text: str = ""
    calls: Sequence[tuple[str, dict[str, Any]]] = ()
    input_tokens: int = 100
    output_tokens: int = 10
    stop_reason: str | None = None
    status: int = 200


class ModelRequest(NamedTuple):
    """A request that DSH sent to the model, with its decoded JSON `body`."""

    session_id: str
    body: dict[str, Any]

    @property
    def model(self) -> str:
        """The id of the requested model."""
        return str(self.body["model"])

    @property
    def step(self) -> int:
        """The number of earlier model responses in this session."""
        return sum(message["role"] == "assistant" for message in self.body["messages"])

    @property
    def user_texts(self) -> list[str]:
        """The prompts, and the context that DSH adds to them."""
        return [block["text"] for block in self._iter_user_blocks() if block["type"] == "text"]

    @property
    def tool_results(self) -> list[str]:
        """The text of each tool result in this session."""
        contents = (block["content"] for block in self._iter_user_blocks() if block["type"] == "tool_result")
        return ["".join(part.get("text", "") for part in content) for content in contents]

    def _iter_user_blocks(self) -> Iterator[dict[str, Any]]:
        for message in self.body["messages"]:
            if message["role"] == "user":
                yield from message["content"]


type Script = Callable[[ModelRequest], ModelResponse]


@contextmanager
def serve_scripted_model(script: Script) -> Iterator[str]:
    """Serve the responses of `script` on a free loopback port while the block runs, and yield the base URL."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = ModelRequest(self.headers.get("x-deepseek-harness-session-id", ""), body)
            # A request without tools is DSH's request for a session title.
            response = script(request) if body.get("tools") else ModelResponse(_generate_title(request))
            with suppress(ConnectionError):
                self.send_response(response.status)
                self.send_header("Content-Type", "text/event-stream" if response.status == 200 else "application/json")
                self.end_headers()
                if response.status == 200:
                    content = "".join(_iter_stream_events(request, response))
                else:
                    content = json.dumps({"type": "error", "error": {"message": response.text}})
                self.wfile.write(content.encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.block_on_close = False
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _generate_title(request: ModelRequest) -> str:
    return " ".join(request.user_texts[0].partition('"text":"')[2].rstrip('"}]').split()[:6]) or "Scripted session"


def _iter_stream_events(request: ModelRequest, response: ModelResponse) -> Iterator[str]:
    def format_event(event_type: str, **data: object) -> str:
        return f"event: {event_type}\ndata: {json.dumps({'type': event_type, **data})}\n\n"

    blocks: list[tuple[dict[str, Any], dict[str, Any]]] = []
    if response.text:
        blocks.append(({"type": "text", "text": ""}, {"type": "text_delta", "text": response.text}))
    for name, arguments in response.calls:
        content_block = {"type": "tool_use", "id": f"call_{uuid.uuid4().hex[:12]}", "name": name, "input": {}}
        blocks.append((content_block, {"type": "input_json_delta", "partial_json": json.dumps(arguments)}))
    usage = {"input_tokens": response.input_tokens, "output_tokens": 0}
    yield format_event(
        "message_start", message={"id": "scripted", "role": "assistant", "model": request.model, "usage": usage}
    )
    for index, (content_block, delta) in enumerate(blocks):
        yield format_event("content_block_start", index=index, content_block=content_block)
        yield format_event("content_block_delta", index=index, delta=delta)
        yield format_event("content_block_stop", index=index)
    stop_reason = response.stop_reason or ("tool_use" if response.calls else "end_turn")
    yield format_event(
        "message_delta", delta={"stop_reason": stop_reason}, usage={"output_tokens": response.output_tokens}
    )
    yield format_event("message_stop")
