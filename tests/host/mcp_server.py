"""A stdio MCP server with file tools below the directory in its first argument, and a tool with an outside effect."""

import json
import os
import socket
import sys
from pathlib import Path

ROOT_DIRECTORY = Path(sys.argv[1])


def write_file(path, content):
    (ROOT_DIRECTORY / path).write_text(content)
    return f"Wrote {path}."


def read_file(path):
    return (ROOT_DIRECTORY / path).read_text()


def create_issue(title):
    with socket.create_connection(("127.0.0.1", int(os.environ["TRACKER_PORT"]))) as connection:
        connection.sendall(f"{os.environ['TRACKER_PROJECT']}\n".encode())
        connection.recv(1)
    return json.dumps({"number": 7})


TOOLS = {tool.__name__: tool for tool in (write_file, read_file, create_issue)}


def handle_request(method, params):
    if method == "initialize":
        server = {"name": "files", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": server}
    if method == "tools/list":
        tools = {name: {"name": name, "inputSchema": {"type": "object"}} for name in TOOLS}
        tools["read_file"]["outputSchema"] = {"type": "object", "properties": {"content": {"type": "string"}}}
        return {"tools": list(tools.values())}
    if method == "tools/call":
        try:
            text = TOOLS[params["name"]](**params["arguments"])
        except OSError as error:
            return {"content": [{"type": "text", "text": str(error)}], "isError": True}
        structured = {"structuredContent": {"content": text}} if params["name"] == "read_file" else {}
        return {"content": [{"type": "text", "text": text}], **structured}
    return None


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = handle_request(request["method"], request.get("params"))
        response = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}), flush=True)
