"""Benchmarks the real DSH with the plugin against the same DSH without it. The model is scripted."""

import time

import psutil

from agent_lab_sidecar.snapshots.database import get_database_path
from agent_lab_sidecar.store.store import Store
from benchmarks.inputs import populate_workspace
from benchmarks.measurement import Measurement, Target, measure_max_latency, measure_memory, time_call
from benchmarks.processes import wait_until_idle
from tests.support.dsh_environment import (
    FIX_PROMPT,
    FIXED_CHECK,
    create_environment,
    fixing_script,
    respond_with_bash,
    script_responses,
)

# Like a trial, each session is given a title, which skips the model call that generates one.
_RUN_SESSIONS_SCRIPT = """
const directories = [...args.directories]
await Promise.all(Array.from({ length: args.concurrency }, async () => {
  for (let cwd; (cwd = directories.pop()); ) {
    const handle = await ctx.agents.create({
      sessionId: `session-${crypto.randomUUID()}`,
      meta: { cwd, agentPreset: 'standard' },
      agentOptions: { provider: 'deepseek-official', model: 'deepseek-flash' },
      setup: async (agentCtx, agent) => {
        await ctx.get('agentPresets').mount(agentCtx, 'standard')
        agent.session.append('sandbox/mode', { mode: 'workspace-write' })
        agent.session.append('approval/policy', { policy: 'never' })
      },
    })
    const { agent } = handle
    await ctx.get('sessionTitle').rename(agent.session, 'Reference')
    const content = [{ type: 'text', text: args.text }]
    agent.followup({ id: crypto.randomUUID(), role: 'user', content, source: { kind: 'user' } })
    await agent.whenIdle()
    await ctx.sessions.flush(agent.session)
    await handle.dispose()
  }
}))"""


def run_benchmarks(context):
    """Yield the measurements of this group."""
    with create_environment() as plugin_host, create_environment() as reference_host:
        plugin_host.start().wait_for_sidecar()
        reference_host.start({"id": "agent-lab", "disabled": True})
        sidecar = plugin_host.get_sidecar_process()
        wait_until_idle(sidecar)
        yield measure_memory("Memory, idle sidecar of DSH", sidecar, 80)
        yield _measure_trials(context, plugin_host, reference_host)
        yield _measure_experiment_tool(context, plugin_host, reference_host)
        for shape in context.shapes:
            yield from _measure_turns(context, plugin_host, reference_host, shape)
        assert not reference_host.store.exists()


def _time_reference_sessions(host, session_count, concurrency):
    projects = [host.create_project() for _ in range(session_count)]
    arguments = {"directories": list(map(str, projects)), "concurrency": concurrency, "text": FIX_PROMPT}
    duration_ms = time_call(lambda: host.evaluate_in_host(_RUN_SESSIONS_SCRIPT, **arguments))
    assert all(FIXED_CHECK["text"] in (project / FIXED_CHECK["path"]).read_text() for project in projects)
    host.requests.clear()
    return duration_ms


def _measure_trials(context, plugin_host, reference_host):
    trial_count = max(context.scale_count(40), 4)
    baseline = plugin_host.record_baseline(FIX_PROMPT)
    plugin_host.set_checks(baseline, FIXED_CHECK)

    def run_job(repeats):
        job_id = plugin_host.start_job(baseline, repeats=repeats, concurrency=4)
        with plugin_host.browser.open(f"{plugin_host.origin}/agent-lab/api/events?job={job_id}") as events:
            events.read()
        assert [trial["state"] for trial in plugin_host.call_api(f"jobs/{job_id}")["trials"]] == ["passed"] * repeats
        plugin_host.requests.clear()

    # Warm up both hosts.
    run_job(4)
    _time_reference_sessions(reference_host, 5, 4)
    job_ms, reference_ms = context.measure_medians(
        lambda: time_call(run_job, trial_count), lambda: _time_reference_sessions(reference_host, trial_count, 4)
    )
    name = f"{trial_count} short trials, concurrency 4"
    return Measurement(name, job_ms, reference_ms, Target(1.3, 1.1), is_overhead=True)


def _measure_experiment_tool(context, plugin_host, reference_host):
    task = f"Child: {FIX_PROMPT}"
    args = {"baseline_preset": "standard", "candidate_preset": "standard", "task": task}
    parent_script = script_responses(("agent_experiment_compare", args), "Noted.")
    plugin_host.script = lambda request: (fixing_script if request.user_texts[0] == task else parent_script)(request)

    def time_tool_call():
        (call,) = plugin_host.record_baseline()["trace"]
        assert call["outcome"] == "ok", call
        return call["durationMs"]

    call_ms, reference_ms = context.measure_medians(
        time_tool_call, lambda: _time_reference_sessions(reference_host, 2, 1)
    )
    return Measurement("A model's `agent_experiment_compare` call", call_ms, reference_ms, is_overhead=True)


def _measure_turns(context, plugin_host, reference_host, shape):
    workspace = context.directory / shape

    def respond_with_delay(request):
        time.sleep(1)
        return script_responses(respond_with_bash("echo done > note.txt"), "Noted.")(request)

    def wait_for_idle_hosts():
        wait_until_idle(plugin_host.get_sidecar_process())
        for host in (plugin_host, reference_host):
            wait_until_idle(psutil.Process(host.process.pid))

    def time_turn(host):
        return time_call(host.send_prompt, host.create_session(workspace), "Leave a note.")

    def time_turn_from_idle(host):
        wait_for_idle_hosts()
        return time_turn(host)

    def delete_snapshots():
        wait_for_idle_hosts()
        get_database_path(Store(plugin_host.store)).unlink()

    def time_first_turn():
        delete_snapshots()
        return time_turn(plugin_host)

    plugin_host.script = reference_host.script = respond_with_delay
    populate_workspace(context, workspace, shape)
    label = f"{context.scale_count(20_000):,} files, {shape}"
    time_turn(reference_host)  # Warm up.
    first_ms, later_ms, reference_ms = context.measure_medians(
        time_first_turn, lambda: time_turn_from_idle(plugin_host), lambda: time_turn_from_idle(reference_host)
    )
    target = Target(1.05, 1.01)
    yield Measurement(f"Turn in {label}", later_ms, reference_ms, target, is_overhead=True)
    yield Measurement(f"Turn in {label}: no earlier snapshot", first_ms, reference_ms, target, is_overhead=True)
    # This needs a separate turn, because its requests also add load to DSH.
    delete_snapshots()
    yield measure_max_latency(
        f"a first snapshot, {shape}", lambda: plugin_host.call_api("runs", limit=1), lambda: time_turn(plugin_host)
    )
