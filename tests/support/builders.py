"""Builds records with default values for tests."""

import itertools

from agent_lab_sidecar.records.keys import compute_task_key
from agent_lab_sidecar.records.run import FAILURE_OUTCOMES, Call, Fingerprint, Prompt, Run, Session, Stats, Turn

_serial_numbers = itertools.count(1)


def build_call(name, args=None, result="", outcome="ok", **fields):
    serial = next(_serial_numbers)
    fields = {"call_id": f"call-{serial}", "turn": 1, "step": serial} | fields
    return Call(name=name, args={} if args is None else args, result=result, outcome=outcome, **fields)


def build_run(*trace, prompt="Fix add().", reason="completed", tokens=1000, cwd="/a/proj", **fields):
    serial = next(_serial_numbers)
    failures = sum(call.outcome in FAILURE_OUTCOMES for call in trace)
    defaults = {
        "id": f"run-{serial:012x}",
        "task_key": compute_task_key(prompt),
        "variant": "acme/small@high",
        "session": Session(f"session-{serial}", cwd=cwd, created_at=serial * 1000, updated_at=serial * 1000 + 500),
        "fingerprint": Fingerprint("acme", "small", "high", "standard"),
        "stats": Stats(len(trace), failures, len(trace) + 1, input_tokens=tokens, total_tokens=tokens),
        "prompts": (Prompt(prompt, 1),),
        "turns": (Turn(1, reason),),
    }
    return Run(prompt=prompt, trace=trace, **defaults | fields)
