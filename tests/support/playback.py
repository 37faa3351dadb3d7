"""Helpers for the tests of recorded replays."""


def list_differences(dsh, baseline, replay):
    return [
        (row["name"], row["status"])
        for row in dsh.call_api("compare", a=baseline["id"], b=replay["id"])["rows"]
        if row["status"] != "same"
    ]


def replay_recording(dsh, baseline, **request):
    dsh.requests.clear()
    replay = dsh.run_replay(baseline, recordedModel=True, **request)
    assert not dsh.requests
    assert replay["stats"]["totalTokens"] == 0
    return replay


def wait_until_idle(dsh, session_id):
    """Wait for the turns that subagents and jobs start in `session_id`, and return its recorded run."""
    dsh.evaluate_in_host(
        """const { agent } = state[args.id]
        for (let idlePolls = 0; idlePolls < 5; await new Promise((resolve) => setTimeout(resolve, 50))) {
          const hasChild = ctx.agents.list().some((other) => other.session.header.parentSession === args.id)
          const hasJob = ctx.get('jobs').list(args.id).some((job) => !job.finishedAt)
          idlePolls = agent.status === 'idle' && !hasChild && !hasJob ? idlePolls + 1 : 0
        }""",
        id=session_id,
    )
    return dsh.record_session(session_id)


def list_results(run):
    return [call.get("result", "") for call in run["trace"]]


def run_trial(dsh, baseline, **request):
    (trial,) = dsh.wait_for_job(dsh.start_job(baseline, **request))["trials"]
    return trial
