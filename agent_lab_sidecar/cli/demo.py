"""agent-lab demo"""

import tempfile
import threading
import webbrowser
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import click
from anyio import to_thread

from ..common.concurrency import cancel_on_event
from ..common.errors import LabError
from ..common.messages import NO_MESSAGE, Message, join_messages
from ..demo import scenario
from ..dsh.executable import find_dsh
from ..executors.host_connection import launch_headless_host
from ..records.keys import DEFAULT_PRESET, Variant, compute_task_key
from ..server.app import open_listener, run_server
from ..service.lab import Lab, open_server_lab
from ..snapshots.store import SnapshotStore
from ..store.store import Store
from ..tasks.operations import read_task_checks
from ..testing.scripted_model import serve_scripted_model
from ..trials.spec import Attempt, TrialSpec
from .output import print_text
from .signals import catch_stop_signals


@click.command("demo")
@click.option("--no-open", is_flag=True, help="Print the address without opening a browser.")
def demo_command(no_open: bool) -> None:
    """Show a regression in a real DSH with a scripted model. Needs no key, and leaves no files."""
    print_text(Message("demo.introduction"), err=True)
    # DSH's sandbox does not protect the system's temporary directory.
    with tempfile.TemporaryDirectory(prefix=".agent-lab-demo-", dir=Path.home()) as directory:
        anyio.run(_run_demo, Path(directory), no_open)


async def _run_demo(directory: Path, no_open: bool) -> None:
    home, project, patch = directory / "dsh", directory / "cart", directory / "demo.yml"
    project.mkdir()
    for name, text in scenario.PROJECT_FILES.items():
        (project / name).write_text(text)
    patch.write_text(scenario.DSH_PATCH)
    store, listener = Store(home / "agent-lab"), open_listener()
    async with AsyncExitStack() as stack:
        stop_requested = stack.enter_context(catch_stop_signals())
        environment = {
            "DEEPSEEK_BASE_URL": stack.enter_context(serve_scripted_model(scenario.get_scripted_response)),
            "DEEPSEEK_API_KEY": "not-a-real-key",
            "DSH_TELEMETRY_DISABLED": "1",
            "HOME": str(directory),
        }
        dsh, port = find_dsh(prefer_embedded=True), listener.getsockname()[1]
        connection = await stack.enter_async_context(
            launch_headless_host(store, [patch], port=port, dsh=dsh, home=home, environment=environment)
        )
        lab = await stack.enter_async_context(open_server_lab(store, connection, requires_sandbox=False))
        await stack.enter_async_context(run_server(lab, listener, connection.shim_token))
        login_url = await connection.host.get_login_url()
        baseline_id = await _run_agent(lab, project, scenario.BASELINE_MODEL, None)
        regressed_id = await _run_agent(lab, project, scenario.REGRESSED_MODEL, baseline_id)
        task_key = compute_task_key(scenario.PROMPT)
        await lab.save_checks(task_key, scenario.CHECKS, read_task_checks(lab.index, task_key).revision)

        url = f"{login_url}#agent-lab={baseline_id},{regressed_id}"
        print_text(Message("demo.baseline", model=scenario.BASELINE_MODEL, run_id=baseline_id), err=True)
        print_text(Message("demo.regression", model=scenario.REGRESSED_MODEL, run_id=regressed_id), err=True)
        print_text(Message("demo.gate-hint", home=home, run_id=regressed_id), err=True)
        print_text(Message("demo.address"), err=True)
        print_text(url)
        if not no_open:
            # With a text-mode browser, the call does not return.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        async with cancel_on_event(stop_requested):
            await connection.host.rpc.closed.wait()


async def _run_agent(lab: Lab, project: Path, model: str, baseline_id: str | None) -> str:
    trial = TrialSpec(
        kind="replay",
        task_key=compute_task_key(scenario.PROMPT),
        title=scenario.TITLE,
        variant=Variant("deepseek-official", model, preset=DEFAULT_PRESET),
        prompts=(scenario.PROMPT,),
        start_snapshot=await to_thread.run_sync(SnapshotStore(lab.store).create, project),
        lab_tools=True,
        baseline_id=baseline_id,
    )
    result = await lab.jobs.executor.execute_trial(trial, Attempt("demo", f"demo-{model}"))
    if result.fault or not result.run_id:
        raise LabError(join_messages(Message("demo.agent-failed"), result.fault.cause if result.fault else NO_MESSAGE))
    return result.run_id
