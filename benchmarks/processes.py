"""Runs the measured processes: the CLI, the server and the reference implementation."""

import http.client
import json
import os
import subprocess
import sysconfig
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks.measurement import Measurement, measure_max_latency, time_call

AGENT_LAB = Path(sysconfig.get_path("scripts"), "agent-lab")
REFERENCE_SCRIPT = Path(__file__).with_name("reference_implementation.mjs")


def build_environment(store):
    """Return the environment variables of a process that uses `store`."""
    # An installed package has cached bytecode.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {"DSH_HOME": str(store.root.parent), "DEEPSEEK_API_KEY": "a-key-to-be-masked-4711"}


def time_process(*argv, env=None):
    """Return the duration of the process `argv` in milliseconds."""
    return time_call(lambda: subprocess.run(argv, env=env, check=True, stdout=subprocess.DEVNULL))


def time_cli(store, *args):
    """Return the duration of `agent-lab` with `args` in milliseconds."""
    return time_process(AGENT_LAB, *args, env=build_environment(store))


def time_reference(*args):
    """Return the milliseconds that the reference implementation reports for `args`."""
    return json.loads(subprocess.check_output(["node", "--max-old-space-size=12000", REFERENCE_SCRIPT, *args]))["ms"]


def measure_cli_peak_memory(name, store, *args):
    """Measure the peak resident set size of `agent-lab` with `args`."""
    peak_bytes = 0
    with psutil.Popen([AGENT_LAB, *args], env=build_environment(store), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.005)
    assert process.returncode == 0
    return Measurement(name, peak_bytes / 1e6, unit="MB")


def wait_until_idle(process):
    """Wait until the CPU time of `process` stops increasing."""
    cpu_times = None
    while cpu_times != (cpu_times := process.cpu_times()[:2]):
        time.sleep(0.3)


class Server:
    """A running `agent-lab serve`."""

    def __init__(self, url, pid):
        self.url, self.process = url, psutil.Process(pid)

    def send_request(self, path, body=None):
        """Return the response body of the API route `path`. With a `body`, the method is POST."""
        address = urlsplit(self.url)
        headers = {"Authorization": "Bearer " + address.query.removeprefix("token=")}
        with closing(http.client.HTTPConnection(address.netloc)) as connection:
            connection.request("GET" if body is None else "POST", f"/agent-lab/api/{path}", body, headers)
            response = connection.getresponse()
            response_body = response.read()
        assert response.status == 200, response_body
        return response_body

    def time_request(self, path):
        """Return the duration of a request to `path` in milliseconds."""
        return time_call(self.send_request, path)

    def measure_max_latency(self, workload_name, path, body=None):
        """Measure the maximum latency of small requests during a request to `path`."""
        return measure_max_latency(
            workload_name, lambda: self.send_request("runs?limit=1"), lambda: self.send_request(path, body)
        )


@contextmanager
def start_server(store, *, wait_for_idle=True):
    """Run a new `agent-lab serve`. With `wait_for_idle`, its start-up work finishes first."""
    env = build_environment(store)
    with subprocess.Popen([AGENT_LAB, "serve"], env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process.stdout.readline().strip(), process.pid)
            if wait_for_idle:
                wait_until_idle(server.process)
            yield server
        finally:
            process.terminate()
