import json
import math
import subprocess
import sys
import time

import anyio
import pytest

from agent_lab_sidecar.common.concurrency import open_task_group
from agent_lab_sidecar.common.errors import UnavailableError
from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.dsh import turn_snapshots
from agent_lab_sidecar.dsh.bundle import read_contract
from agent_lab_sidecar.dsh.rpc import HostDisconnectedError, HostError, RpcConnection
from agent_lab_sidecar.executors.host_connection import attach_host

pytestmark = pytest.mark.timeout(60)

STDIO_SERVER = """
import anyio
from agent_lab_sidecar.dsh.rpc import open_stdio_connection

def get_length(text: str):
    print("This must not reach the shim.", flush=True)
    return len(text)

async def wait_forever(_: None):
    await anyio.sleep_forever()

async def main():
    rpc = open_stdio_connection()
    rpc.register_handler("getLength", get_length)
    rpc.register_handler("waitForever", wait_forever)
    async with rpc.serve():
        await rpc.closed.wait()

anyio.run(main)
"""


def encode_lines(*messages):
    return "".join(json.dumps(message) + "\n" for message in messages).encode()


class FakeShim:
    def __init__(self):
        self.output, rpc_input = anyio.create_memory_object_stream(math.inf)
        rpc_output, self.input = anyio.create_memory_object_stream(math.inf)
        self.streams = self.output, rpc_input, rpc_output, self.input
        self.rpc = RpcConnection(rpc_input, rpc_output)

    def send_messages(self, *messages):
        self.output.send_nowait(encode_lines(*messages))

    async def receive_message(self):
        return json.loads(await self.input.receive())


@pytest.fixture
async def shim():
    fake_shim = FakeShim()
    yield fake_shim
    for stream in fake_shim.streams:
        stream.close()


async def test_handlers_start_in_arrival_order_before_a_later_response(shim):
    calls = []

    async def handle_async(name: str):
        calls.append(name)
        await anyio.sleep_forever()

    def handle_sync(name: str):
        calls.append(name)

    shim.rpc.register_handler("async", handle_async)
    shim.rpc.register_handler("sync", handle_sync)
    methods = ["async", "sync", "async", "sync"]
    notifications = [{"method": method, "params": str(index)} for index, method in enumerate(methods)]
    shim.send_messages(*notifications, {"id": 1, "result": "4"})
    async with shim.rpc.serve():
        calls.append(await shim.rpc.send_request("query", {}, str))
    assert calls == ["0", "1", "2", "3", "4"]


@pytest.mark.parametrize("last_data", [b'{"id": 1, "res', b"not JSON\n"])
async def test_disconnect_fails_pending_and_later_requests(shim, last_data):
    shim.output.send_nowait(last_data)
    shim.output.close()
    async with shim.rpc.serve():
        for _ in range(2):
            with pytest.raises(HostDisconnectedError):
                await shim.rpc.send_request("query", {}, str)
        assert shim.rpc.closed.is_set()


@pytest.mark.parametrize(
    ("error_fields", "expected_code"),
    [({}, "dsh.request-failed"), ({"data": {"messageCode": "shim.unsupported-profile"}}, "dsh.unsupported-profile")],
)
async def test_error_response_raises_a_coded_error_outside_an_exception_group(shim, error_fields, expected_code):
    shim.send_messages({"id": 1, "error": {"code": -32000, "message": "failed", **error_fields}})
    with pytest.raises(HostError) as exception_info:
        async with shim.rpc.serve():
            await shim.rpc.send_request("query", {}, str)
    assert exception_info.value.message.code == expected_code


async def test_shielded_cleanup_can_send_a_request_after_cancellation(shim):
    async def echo_method():
        request = await shim.receive_message()
        shim.send_messages({"id": request["id"], "result": request["method"]})

    async with open_task_group() as task_group:
        task_group.start_soon(echo_method)
        with anyio.move_on_after(0.01):
            async with shim.rpc.serve():
                try:
                    await anyio.sleep_forever()
                finally:
                    with anyio.CancelScope(shield=True):
                        result = await shim.rpc.send_request("close", {}, str)
    assert (result, shim.rpc.closed.is_set()) == ("close", True)


async def test_protocol_mismatch_is_reported_to_both_sides(shim, store):
    params = {"protocol": read_contract()["protocol"] - 1, "token": "", "config": {}, "secrets": {}}
    shim.send_messages({"id": 1, "method": "hello", "params": params})
    with pytest.raises(UnavailableError) as exception_info:
        async with attach_host(store, shim.rpc):
            pass
    assert exception_info.value.message.code == "dsh.protocol-mismatch"
    assert (await shim.receive_message())["error"]["message"] == str(exception_info.value)


async def test_disconnect_before_the_handshake_raises(shim, store):
    shim.output.close()
    with pytest.raises(HostDisconnectedError):
        async with attach_host(store, shim.rpc):
            pass


async def test_snapshot_problem_keeps_its_code_through_the_shim(shim, store, tmp_path, monkeypatch):
    problems = []
    monkeypatch.setattr(turn_snapshots, "record_turn_snapshot", lambda *arguments: problems.append(arguments[-1]))
    snapshots = turn_snapshots.TurnSnapshots(store, shim.rpc)
    turn = {"sessionId": "session", "turn": 1, "phase": "before", "cwd": str(tmp_path / "missing")}
    async with shim.rpc.serve():
        shim.send_messages({"id": 1, "method": "turn.createSnapshot", "params": turn})
        report = turn | (await shim.receive_message())["result"] | {"timedOut": False}
        shim.send_messages({"method": "turn.recordSnapshot", "params": report}, {"id": 1, "result": None})
        await shim.rpc.send_request("readSessionLog", {}, None)
        await snapshots.wait_until_recorded()
    (problem,) = problems
    assert isinstance(problem, Message)
    assert problem.render("zh") != problem


def test_stdio_connection_reads_a_long_line_and_exits_at_end_of_file():
    length = 200_000_000
    with subprocess.Popen(
        [sys.executable, "-c", STDIO_SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(encode_lines({"method": "waitForever"}))
        process.stdin.write(b'{"id": 1, "method": "getLength", "params": "%b"}\n' % (b"x" * length))
        process.stdin.flush()
        assert json.loads(process.stdout.readline()) == {"jsonrpc": "2.0", "id": 1, "result": length}
        start_time = time.monotonic()
        process.stdin.close()
        assert process.wait(10) == 0
        assert time.monotonic() - start_time < 3
