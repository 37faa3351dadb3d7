"""The real DSH, started as users start it, with a scripted model on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from agent_lab_sidecar.testing.scripted_model import ModelResponse, serve_scripted_model

DSH_FORBIDDEN_VARIABLE = "AGENT_LAB_TEST_WITHOUT_DSH"
AGENT_LAB = [sys.executable, "-m", "agent_lab_sidecar"]
API_KEY = "a-key-for-the-scripted-model-4711"
FLASH, PRO = "deepseek-official/deepseek-flash@high", "deepseek-official/deepseek-v4-pro@high"
FIX_PROMPT = "Fix add() in calc.py so that check.sh passes."
BROKEN_PROJECT = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "check.sh": "grep -q 'a + b' calc.py\n",
}
FIXED_CHECK = {"type": "file-contains", "path": "calc.py", "text": "a + b"}

_OPEN_SESSION = """
const setup = async (agentCtx, agent) => {
  await ctx.get('agentPresets').mount(agentCtx, args.preset)
  if (args.sandbox) agent.session.append('sandbox/mode', { mode: args.sandbox })
}
state[args.id] = await ctx.agents.create({
  sessionId: args.id,
  meta: { cwd: args.cwd, agentPreset: args.preset },
  agentOptions: { provider: 'deepseek-official', model: 'deepseek-flash' },
  setup,
})"""
_PROMPT = """
const { agent } = state[args.id]
const content = [{ type: 'text', text: args.text }]
agent.followup({ id: crypto.randomUUID(), role: 'user', content, source: { kind: 'user' } })
if (args.wait) await agent.whenIdle()"""


def respond_with_bash(command, **arguments):
    return "bash", {"command": command, "description": "Run a command", **arguments}


def script_responses(*responses):
    """Return a script that gives `responses` in order. Each is a text, a call, a list of calls or a ModelResponse."""

    def get_response(request):
        response = responses[min(request.step, len(responses) - 1)]
        response = response(request) if callable(response) else response
        if isinstance(response, ModelResponse):
            return response
        return (
            ModelResponse(response)
            if isinstance(response, str)
            else ModelResponse(calls=response if isinstance(response, list) else [response])
        )

    return get_response


fixing_script = script_responses(
    ("read", {"file_path": "calc.py"}),
    ("edit", {"file_path": "calc.py", "old_string": "a - b", "new_string": "a + b"}),
    respond_with_bash("sh check.sh"),
    "Fixed add(); the check passes.",
)
idle_script = script_responses(
    ("read", {"file_path": "calc.py"}), respond_with_bash("sh check.sh"), "It looks fine to me."
)


def fix_with_flash_only(request):
    return (fixing_script if request.model == "deepseek-flash" else idle_script)(request)


def script_delegation(child):
    parent = script_responses(
        ("subagent", {"description": "Mend", "prompt": "Child: mend calc.py."}), "Delegated.", "All done."
    )
    return lambda request: (child if "Child: mend" in request.user_texts[0] else parent)(request)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_seconds} s"
        time.sleep(0.05)
    return value


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class ApiError(Exception):
    def __init__(self, status, error):
        super().__init__(f"{error['message']} {error['remedy']}")
        self.status, self.code, self.message_code = status, error["code"], error.get("messageCode")


class DshEnvironment:
    """A user's machine: a home outside the temporary directory, a model, and DSH when it is started."""

    def __init__(self, directory, model_url):
        self.directory, self.home, self.store = directory, directory / "dsh", directory / "dsh" / "agent-lab"
        self.script, self.requests, self.process = fix_with_flash_only, [], None
        self.command = AGENT_LAB
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("DSH_", "DEEPSEEK_"))} | {
            "HOME": str(directory),
            "DSH_HOME": str(self.home),
            "DSH_TELEMETRY_DISABLED": "1",
            "DEEPSEEK_BASE_URL": model_url,
            "DEEPSEEK_SEARCH_BASE_URL": model_url,
            "DEEPSEEK_API_KEY": API_KEY,
        }

    def respond(self, request):
        self.requests.append(request)
        return self.script(request)

    def create_project(self, files=BROKEN_PROJECT):
        directory = self.directory / f"project-{uuid.uuid4().hex[:6]}"
        directory.mkdir()
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
        return directory

    def run_cli(self, *args, cwd=None, **env):
        argv = [*self.command, *map(str, args)]
        process = subprocess.run(
            argv, env=self.env | env, cwd=cwd or self.directory, capture_output=True, text=True, timeout=240
        )
        process.json = json.loads(process.stdout) if "--json" in args and process.stdout else None
        return process

    def start(self, *rows, config=None, launcher=None):
        """Start `agent-lab web`, or `launcher`, with additional patch rows."""
        # Inside the checkout, DSH would take the driver for a part of our package.
        driver = shutil.copy(Path(__file__).parents[1] / "host" / "driver.mjs", self.directory)
        rows = [{"insert": [{"id": "driver", "name": str(driver)}]}, *rows]
        rows += [{"id": "agent-lab", "config": config}] if config else []
        patch, self.log = self.directory / "test-patch.yml", self.directory / "dsh.log"
        patch.write_text(json.dumps(rows))
        argv = [*(launcher or [*self.command, "web"]), "--patch", str(patch), "--no-open", "--port", "0"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                argv, env=self.env, cwd=self.directory, stdout=log, stderr=log, stdin=subprocess.DEVNULL
            )

        def find_address():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"(http://127\.0\.0\.1:\d+)/\?token=[\w-]+\s", self.log.read_text())

        match = wait_until(find_address)
        self.login_url, self.origin = match[0].strip(), match[1]
        self.browser = urllib.request.build_opener(
            urllib.request.HTTPCookieProcessor(), urllib.request.ProxyHandler({})
        )
        self.browser.open(self.login_url).close()
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            descendants = psutil.Process(self.process.pid).children(recursive=True)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            self.process.kill()
            self.process.wait()
            wait_until(lambda: all(map(has_exited, descendants)), 20)

    def call_api(self, path, body=None, method=None, **query):
        """Call the API as the page does, through DSH."""
        url = f"{self.origin}/agent-lab/api/{path}?{urllib.parse.urlencode(query)}"
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), method=method)
        try:
            with self.browser.open(request, timeout=120) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise ApiError(error.code, json.load(error)["error"]) from None

    def wait_for_sidecar(self, other_than=None):
        def is_ready():
            with suppress(ApiError, json.JSONDecodeError):  # While the plugin reloads, DSH itself responds.
                return self.call_api("status") and self.get_sidecar_process().pid != other_than

        wait_until(is_ready, 200)

    def get_sidecar_process(self):
        return psutil.Process(json.loads((self.store / "sidecar.json").read_text())["pid"])

    def evaluate_in_host(self, code, **args):
        with self.browser.open(f"{self.origin}/driver", json.dumps({"code": code, "args": args}).encode()) as response:
            response = json.load(response)
        assert "error" not in response, response["error"]
        return response["value"]

    def create_session(self, project, *prompts, preset="standard", sandbox=None, wait=True):
        """Create a session as a user would, without Agent Lab."""
        session_id = f"session-{uuid.uuid4()}"
        self.evaluate_in_host(_OPEN_SESSION, id=session_id, cwd=str(project), preset=preset, sandbox=sandbox)
        for text in prompts:
            self.send_prompt(session_id, text, wait)
        return session_id

    def send_prompt(self, session_id, text, wait=True):
        self.evaluate_in_host(_PROMPT, id=session_id, text=text, wait=wait)

    def record_session(self, session_id):
        return self.call_api("runs/" + self.call_api("sessions/record", {"sessionIds": [session_id]})["runs"][0]["id"])

    def record_baseline(self, *prompts, project=None, **options):
        """Return the run of a new session. Without `prompts`, it has a task of its own."""
        prompts = prompts or [f"{FIX_PROMPT} ({uuid.uuid4().hex[:6]})"]
        return self.record_session(self.create_session(project or self.create_project(), *prompts, **options))

    def set_checks(self, run, *checks):
        path = f"tasks/{run['taskKey']}/checks"
        return self.call_api(path, {"checks": checks, "revision": self.call_api(path)["revision"]}, "PUT")

    def start_job(self, run, **request):
        return self.call_api("jobs", {"runs": [run["id"]], **request})["id"]

    def wait_for_job(self, job_id):
        return wait_until(lambda: (job := self.call_api(f"jobs/{job_id}"))["state"] != "running" and job, 120)

    def run_replay(self, run, **request):
        """Replay `run` once, and return the new run."""
        (trial,) = self.wait_for_job(self.start_job(run, **request))["trials"]
        assert trial["runId"], trial
        return self.call_api(f"runs/{trial['runId']}")


@contextmanager
def create_environment(prefix=None):
    assert not os.environ.get(DSH_FORBIDDEN_VARIABLE), "A test that uses DSH needs the mark `dsh`"
    base = Path.home() / ".cache" / "agent-lab-tests"
    base.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix=prefix, dir=base)).resolve()
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        dsh_environment = DshEnvironment(
            directory, stack.enter_context(serve_scripted_model(lambda request: dsh_environment.respond(request)))
        )
        stack.callback(dsh_environment.stop)
        yield dsh_environment
