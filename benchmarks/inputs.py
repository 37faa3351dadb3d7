"""Seeded inputs in two shapes.

`realistic` imitates a coding session: source code as results, all of DSH's events, and several calls in some steps.
`minimal` has short arguments and results, and only the required events.
"""

import json
import re
import subprocess
import sysconfig
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from agent_lab_sidecar.capture.dsh_session import capture_session
from agent_lab_sidecar.checks.limits import MaxFailures, MaxToolCalls
from agent_lab_sidecar.checks.reply import FinalContains
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.keys import compute_task_key
from agent_lab_sidecar.store.check_files import write_checks

SHAPES = ("realistic", "minimal")
CWD = "/home/user/project"
REPLAY_CWD = "/home/user/.dsh/agent-lab/replays/job-1/1/project"
EPOCH_MS = 1_790_000_000_000
VARIANTS = [f"acme/model-{number}@high" for number in range(4)]


class StoredRun(NamedTuple):
    """A run in the store, and the session log that it was captured from."""

    id: str
    log_path: Path


@cache
def _read_stdlib_source():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text("utf-8") for file in files)


@cache
def _list_function_names():
    return sorted(set(re.findall(r"def ([a-z]\w{3,14})\(", _read_stdlib_source())))


def sample_source(random, mean_chars):
    """Return an excerpt of the standard library whose length is exponentially distributed around `mean_chars`."""
    length = int(random.expovariate(1 / mean_chars))
    start = random.randrange(len(_read_stdlib_source()) - length)
    return _read_stdlib_source()[start : start + length]


def generate_minimal_call(random):
    """Return the tool name, the arguments and the result of a short call."""
    number = random.randrange(1000)
    tool = random.choice(["bash", "read", "grep", "write"])
    args = {
        "bash": {"command": f"make target{number}"},
        "read": {"file_path": f"src/file{number}.py"},
        "grep": {"pattern": f"name{number}"},
        "write": {"file_path": f"src/file{number}.py", "content": f"x = {number}"},
    }
    return tool, args[tool], f"ok {number}"


def generate_realistic_call(random, result_chars=1000):
    """Return the tool name, the arguments and the result of a call whose result is about `result_chars` long."""
    first, second, third = random.choices(_list_function_names(), k=3)
    path = f"{CWD}/src/{first[:2]}/{second}.py"
    draw = random.random()
    if draw < 0.45:
        program = random.choice(["grep -rn", "python -m pytest -q -k", "git log --oneline -S", "rg --context 3"])
        args = {"command": f"cd {CWD} && {program} {first} src/{second}", "description": f"Look for {third}"}
        return "bash", args, sample_source(random, result_chars)
    if draw < 0.8:
        return "read", {"file_path": path}, f"<path>{path}</path>\n{sample_source(random, 1.5 * result_chars)}"
    args = {"file_path": path, "old_string": sample_source(random, 100), "new_string": sample_source(random, 200)}
    return "edit", args, f"The file {path} has been updated."


CALL_GENERATORS = {"realistic": generate_realistic_call, "minimal": generate_minimal_call}


def edit_calls(random, calls, shape):
    """Yield `calls`, with 10% of them dropped, replaced, or followed by a new call."""
    for call in calls:
        if random.random() < 0.1:
            yield from random.choice([[], [CALL_GENERATORS[shape](random)], [call, CALL_GENERATORS[shape](random)]])
        else:
            yield call


def generate_log_lines(random, calls, shape):
    """Yield the lines of a v4 session log that contains `calls`."""
    session_id, sequence = f"session-{_generate_uuid(random)}", count()
    yield _encode_line({"type": "session", "version": 4, "id": session_id, "createdAt": EPOCH_MS, "cwd": CWD})
    for event_type, data in _generate_events(random, iter(calls), shape == "realistic", session_id):
        seq = next(sequence)
        yield _encode_line({"type": event_type, "seq": seq, "time": EPOCH_MS + 40 * seq, "data": data})


def _generate_events(random, calls, is_realistic, session_id):
    yield "turn/start", {"turn": 1}
    yield "user/message", {"content": _build_text_blocks("Make the tests pass."), "source": {"kind": "user"}}
    yield "request/header", {"header": {"config": {"provider": "acme", "model": "model-0", "reasoningEffort": "high"}}}
    for step in count(1):
        position = {"turn": 1, "step": step}
        call_count = random.choice([1, 1, 1, 1, 1, 2, 3]) if is_realistic else 1
        step_calls = [
            (f"call_00_{_generate_uuid(random)[:23]}", *call) for _, call in zip(range(call_count), calls, strict=False)
        ]
        content = [
            {"type": "tool-call", "id": call_id, "name": tool, "arguments": json.dumps(args)}
            for call_id, tool, args, _ in step_calls
        ]
        if is_realistic and step_calls:
            content.insert(0, {"type": "reasoning", "text": " ".join(random.choices(_list_function_names(), k=20))})
        usage = {"inputTokens": random.randrange(2000), "outputTokens": random.randrange(300)}
        response = position | {
            "message": {"role": "assistant", "content": content or _build_text_blocks("Done.")},
            "usage": usage,
        }
        yield "step/start", position
        if is_realistic:
            yield "session-log-deepseek/delivery-accepted", {"sessionId": session_id, "sessionFormatVersion": 4}
            response["stream"] = [
                *_generate_stream(content),
                {"type": "chunk", "chunk": {"type": "usage", "usage": usage}},
            ]
        yield "assistant/message", response
        for call_id, tool, args, result in step_calls:
            yield "tool/call", position | {"callId": call_id, "name": tool, "arguments": json.dumps(args)}
            message = {"role": "tool", "toolCallId": call_id, "content": _build_text_blocks(result), "isError": False}
            if is_realistic:
                message |= {"source": {"kind": "tool", "callId": call_id}, "id": _generate_uuid(random)}
            if is_realistic and tool == "bash":
                job = {"jobId": f"bash-{random.getrandbits(64):016x}", "owner": session_id, "label": args["command"]}
                job["toolCall"] = {"callId": call_id, "rootCallId": call_id}
                yield "job/registered", job
                yield "job/settled", job | {"status": "completed", "detail": "exit code: 0"}
            yield "tool/result", position | {"message": message}
        yield "step/end", position
        if not step_calls:
            break
    yield "turn/end", {"turn": 1, "reason": {"kind": "completed"}}


def _generate_stream(content):
    for index, block in enumerate(content):
        start = {"type": "block-start", "index": index, "blockType": block["type"]}
        chunks = [block.get("arguments") or block["text"]]
        yield {"type": "chunk", "time": EPOCH_MS, "chunk": start}
        yield {"type": f"{block['type']}-chunks", "time0": EPOCH_MS, "index": index, "dt": [], "args": chunks}
        yield {"type": "chunk", "time": EPOCH_MS, "chunk": {"type": "block-end", "index": index, "block": block}}


def _build_text_blocks(text):
    return [{"type": "text", "text": text}]


def _generate_uuid(random):
    return str(uuid.UUID(int=random.getrandbits(128), version=4))


def _encode_line(event):
    return json.dumps(event, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


def capture_run(lines):
    """Return the run that the session log `lines` produce."""
    return capture_session(lines, "the log", Masker(), lambda _: None).run


def create_comparison_runs(context, store, shape):
    """Store and return a baseline, an edited run, the edited run in a replay's directory, and an unrelated run."""
    random, call_count = context.create_random("compare", shape), context.scale_count(5000)
    baseline, unrelated = ([CALL_GENERATORS[shape](random) for _ in range(call_count)] for _ in range(2))
    stored_runs = []
    edited = list(edit_calls(random, baseline, shape))
    for calls, cwd in ((baseline, CWD), (edited, CWD), (edited, REPLAY_CWD), (unrelated, CWD)):
        lines = [line.replace(CWD.encode(), cwd.encode()) for line in generate_log_lines(random, calls, shape)]
        store.write_run(run := capture_run(lines))
        (log_path := context.directory / f"{run.id}.jsonl").write_bytes(b"".join(lines))
        stored_runs.append(StoredRun(run.id, log_path))
    return stored_runs


def populate_store(context, store, shape):
    """Store runs of 40 calls, with 20 runs, 4 variants and 3 checks per task. Return the last run."""
    random = context.create_random("store", shape)
    traces = ([CALL_GENERATORS[shape](random) for _ in range(40)] for _ in range(min(200, context.scale_count(10_000))))
    templates = [capture_run(generate_log_lines(random, calls, shape)) for calls in traces]
    checks = (MaxToolCalls(max=50), MaxFailures(max=0), FinalContains(text="Done"))
    runs = []
    for number in range(context.scale_count(10_000)):
        template, prompt = random.choice(templates), f"Make the tests of module {number // 20} pass."
        session = replace(template.session, id=f"session-{_generate_uuid(random)}", updated_at=EPOCH_MS + 1000 * number)
        run = replace(template, id=f"run-{random.getrandbits(64):016x}", session=session, prompt=prompt)
        runs.append(replace(run, task_key=compute_task_key(prompt), variant=VARIANTS[number % 4]))
    with ThreadPoolExecutor(8) as pool:  # Each write blocks on fsync.
        list(pool.map(store.write_run, runs))
        list(pool.map(lambda run: write_checks(store, run.task_key, None, checks), runs[::20]))
    return runs[-1]


def populate_workspace(context, directory, shape):
    """Create a git repository of 4 kB source files in `directory`, or for the `minimal` shape only one-line files."""
    random = context.create_random("workspace", shape)
    for number in range(context.scale_count(20_000)):
        leaf = number // 20 if shape == "realistic" else number // 100
        path = directory / f"package{leaf // 25}" / f"module{leaf % 25}" / f"file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sample_source(random, 4000) if shape == "realistic" else f"x = {random.random()}\n", "utf-8")
    if shape == "realistic":
        (directory / ".gitignore").write_text("__pycache__/\n*.log\n/build/\n")
        _create_repository(random, directory, context.scale_count(2000))


def _create_repository(random, directory, history_length):
    """Commit the files after `history_length` generated commits, and pack the objects as in a clone."""

    def run_git(*args, stdin=None):
        settings = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid", "-c", "gc.auto=0"]
        subprocess.run(["git", *settings, *args], cwd=directory, input=stdin, check=True)

    history = bytearray()
    for number in range(history_length):
        history += b"commit refs/heads/main\ncommitter bench <bench@example.invalid> %d +0000\ndata 0\n" % number
        for _ in range(3):
            text = sample_source(random, 4000).encode()
            history += b"M 100644 inline old/%d/%d\ndata %d\n%b\n" % (*random.choices(range(30), k=2), len(text), text)
    run_git("init", "-q", "-b", "main")
    run_git("fast-import", "--quiet", stdin=history)
    run_git("-c", "core.bigFileThreshold=1", "add", "-A")  # Writes one pack instead of a loose object per file.
    run_git("commit", "-q", "-m", "Add the files")
    run_git("repack", "-adq", "--window=0")
