"""The plugin is reconfigured, disabled or installed while DSH runs."""

import json

import psutil

from agent_lab_sidecar.dsh.bundle import BUNDLE_ROOT
from agent_lab_sidecar.dsh.executable import find_embedded_dsh
from tests.support.dsh_environment import has_exited, respond_with_bash, script_delegation, script_responses, wait_until
from tests.support.playback import wait_until_idle


def patch_profile(dsh_environment, *rows):
    (dsh_environment.home / "profiles" / "web" / "cordis.patch.yml").write_text(json.dumps(rows))


def list_sidecar_processes(dsh_environment):
    descendants = psutil.Process(dsh_environment.process.pid).children(recursive=True)
    return [
        process
        for process in descendants
        if not has_exited(process) and "agent_lab_sidecar.server.main" in process.cmdline()
    ]


def test_reload_interrupts_trials_without_calling_the_model(dsh_environment):
    assert dsh_environment.run_cli("install").returncode == 0
    dsh_environment.start()
    block_file = dsh_environment.directory / "block"
    blocking_script = script_responses(
        respond_with_bash(f"while test -e {block_file}; do sleep 0.05; done"), respond_with_bash("true"), "Done."
    )
    dsh_environment.script = script_delegation(blocking_script)
    baseline = wait_until_idle(
        dsh_environment, dsh_environment.create_session(dsh_environment.create_project(), "Delegate it.")
    )
    dsh_environment.script = blocking_script

    for change in ({"config": {"maxDepth": 2}}, {"disabled": True}):
        block_file.touch()
        dsh_environment.requests.clear()
        job_id = dsh_environment.start_job(baseline, recordedModel=True)
        wait_until(lambda: dsh_environment.call_api(f"jobs/{job_id}")["trials"][0]["calls"] == 2)  # noqa: B023
        old_sidecar = dsh_environment.get_sidecar_process()
        patch_profile(dsh_environment, {"id": "agent-lab", **change})
        wait_until(lambda: has_exited(old_sidecar))  # noqa: B023
        block_file.unlink()
        wait_until(
            lambda: (
                not dsh_environment.evaluate_in_host(
                    "return ctx.agents.list().some((agent) => agent.session.header.cwd.includes('replays'))"
                )
            )
        )
        assert not dsh_environment.requests
        dsh_environment.create_session(dsh_environment.create_project(), "The user's own turn.")
        assert (len(dsh_environment.requests), dsh_environment.requests[-1].tool_results) == (3, ["(no output)"] * 2)

        if "disabled" in change:
            patch_profile(dsh_environment)
            wait_until(lambda: list_sidecar_processes(dsh_environment))
        dsh_environment.wait_for_sidecar(other_than=old_sidecar.pid)
        assert dsh_environment.call_api(f"jobs/{job_id}")["trials"][0]["state"] == "cut-off"
        dsh_environment.call_api(f"jobs/{job_id}/resume", {})
        assert (dsh_environment.wait_for_job(job_id)["state"], len(list_sidecar_processes(dsh_environment))) == (
            "finished",
            1,
        )


def test_install_during_agent_lab_web_leaves_one_working_sidecar(dsh_environment):
    dsh_environment.start().wait_for_sidecar()
    assert dsh_environment.run_cli("install").returncode == 0
    patch_profile(dsh_environment, {"id": "session-log-deepseek", "config": {"enabled": False}})
    wait_until(
        lambda: (
            dsh_environment.create_session(dsh_environment.create_project(), "Hello.")
            and "dsh_session_log" not in dsh_environment.requests[-1].body
        )
    )
    dsh_environment.wait_for_sidecar()

    assert dsh_environment.run_replay(dsh_environment.record_baseline())["replay"]["endReason"] == "completed"
    assert (len(list_sidecar_processes(dsh_environment)), dsh_environment.call_api("health")["experimentTools"]) == (
        1,
        None,
    ), dsh_environment.log.read_text()


def test_running_dsh_loads_the_plugin_after_install(dsh_environment):
    dsh_environment.start(
        launcher=[*find_embedded_dsh().argv, "--profile", "web", "--patch", str(BUNDLE_ROOT / "host" / "wheel-web.yml")]
    )
    assert dsh_environment.run_cli("install").returncode == 0
    dsh_environment.wait_for_sidecar()
    assert dsh_environment.run_replay(dsh_environment.record_baseline(), recordedModel=True)["files"]["changes"]
