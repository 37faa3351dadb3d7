"""On every exit path, a command leaves no process, and therefore no open port, and no temporary directory."""

import signal
import subprocess
import uuid
from contextlib import suppress

import psutil
import pytest

from tests.support.dsh_environment import (
    create_environment,
    fix_with_flash_only,
    has_exited,
    respond_with_bash,
    script_responses,
    wait_until,
)

pytestmark = pytest.mark.dsh

# DSH's cache of native code, and the long tool results that its sessions refer to. DSH itself expires the latter.
DSH_TEMPORARY_PREFIXES = ("node-addon-", "dsh-spill-")


@pytest.fixture(scope="module")
def stopped_environment():
    with create_environment() as dsh_environment:
        dsh_environment.start()
        dsh_environment.baseline = dsh_environment.record_baseline()
        dsh_environment.stop()
        (dsh_environment.directory / "tmp").mkdir()
        dsh_environment.env |= {"TMPDIR": str(dsh_environment.directory / "tmp"), "STARTED_BY_TEST": uuid.uuid4().hex}
        (dsh_environment.directory / "slow.json").write_text('[{"type": "command", "run": "sleep 987"}]')
        yield dsh_environment
        for process in list_processes(dsh_environment):
            process.kill()


def list_processes(dsh_environment):
    """Match by an environment variable, because an orphan is no longer a descendant of its command."""
    marker, matches = dsh_environment.env["STARTED_BY_TEST"], []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("STARTED_BY_TEST") == marker and not has_exited(process):
                matches.append(process)
    return matches


def has_process_with_argument(dsh_environment, argument):
    with suppress(psutil.Error):
        return any(argument in process.cmdline() for process in list_processes(dsh_environment))


def list_temporary_paths(dsh_environment):
    patterns = ["tmp/*", ".agent-lab*", "dsh/.agent-lab*", "dsh/agent-lab/sidecar*", "dsh/agent-lab/tokens/*"]
    patterns.append("dsh/agent-lab/replays/check-*")
    paths = [path for pattern in patterns for path in dsh_environment.directory.glob(pattern)]
    return [path for path in paths if not path.name.startswith(DSH_TEMPORARY_PREFIXES)]


def start_command(dsh_environment, *arguments):
    arguments = [argument.replace("RUN", dsh_environment.baseline["id"]) for argument in arguments]
    return subprocess.Popen(
        [*dsh_environment.command, *arguments],
        env=dsh_environment.env,
        cwd=dsh_environment.directory,
        stdout=subprocess.PIPE,
        text=True,
    )


PHASE_WAITERS = {
    "booting": lambda dsh_environment, _: wait_until(lambda: has_process_with_argument(dsh_environment, "--profile")),
    "executing": lambda dsh_environment, _: wait_until(lambda: has_process_with_argument(dsh_environment, "987")),
    "serving": lambda _, process: process.stdout.readline(),
}


@pytest.mark.parametrize(
    ("command_line", "phase", "signal_number", "exit_code"),
    [
        ("doctor", None, None, 0),
        ("replay RUN --recorded-model", None, None, 0),
        ("replay RUN --variant no/such", None, None, 2),
        ("doctor", "booting", signal.SIGTERM, 2),
        ("replay RUN", "booting", signal.SIGINT, 2),
        ("replay RUN", "executing", signal.SIGHUP, 2),
        ("replay RUN", "executing", signal.SIGKILL, -9),
        ("check --run RUN --checks slow.json", "executing", signal.SIGTERM, 2),
        ("serve", "serving", signal.SIGHUP, 0),
        ("web --no-open --port 0", "serving", signal.SIGTERM, None),
        ("demo --no-open", "booting", signal.SIGTERM, 0),
        ("demo --no-open", "serving", signal.SIGHUP, 0),
    ],
)
def test_command_leaves_no_process_or_temporary_file(
    stopped_environment, command_line, phase, signal_number, exit_code
):
    stopped_environment.script = (
        script_responses(respond_with_bash("sleep 987")) if phase == "executing" else fix_with_flash_only
    )
    for path in list_temporary_paths(stopped_environment):
        subprocess.run(["rm", "-r", path], check=True)
    with start_command(stopped_environment, *command_line.split()) as process:
        if phase:
            PHASE_WAITERS[phase](stopped_environment, process)
            process.send_signal(signal_number)
        assert process.wait(60) == exit_code or exit_code is None
    wait_until(lambda: not list_processes(stopped_environment), 30)
    assert list_temporary_paths(stopped_environment) == []


def test_sigint_during_planning_in_a_running_dsh_cancels_the_job(dsh_environment):
    dsh_environment.start().wait_for_sidecar()
    dsh_environment.baseline = dsh_environment.record_baseline()
    dsh_environment.script = script_responses(respond_with_bash("sleep 987"))
    # The estimate makes the first call of `presets.list`. Block the second, which the job's planning makes.
    dsh_environment.evaluate_in_host("""const presets = ctx.get('agentPresets'), list = presets.list.bind(presets)
        let callCount = 0
        presets.list = async () => {
          if (++callCount === 2) await new Promise((resolve) => { state.unblock = resolve })
          return list()
        }""")
    with start_command(dsh_environment, "replay", "RUN") as process:
        wait_until(lambda: dsh_environment.evaluate_in_host("return !!state.unblock"))
        process.send_signal(signal.SIGINT)
        dsh_environment.evaluate_in_host("state.unblock()")
        assert process.wait(60) == 2
    assert [job["state"] for job in dsh_environment.call_api("jobs")["jobs"]] == ["cancelled"]
