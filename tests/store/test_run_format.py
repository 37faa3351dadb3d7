import json

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.common.codec import encode_msgpack
from agent_lab_sidecar.common.errors import StoreError
from agent_lab_sidecar.common.messages import TEXT_CODE, Message, join_messages
from agent_lab_sidecar.common.text import add_label, format_list
from agent_lab_sidecar.records.faults import SHARED_DIRECTORY
from agent_lab_sidecar.records.files import RunFiles, WorkingCopy
from agent_lab_sidecar.records.replay import Replay
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.store.run_format import decode_run, encode_run
from tests.support.builders import build_call, build_run

NOTE = Message("records.task-not-found", task_key="task-a")
RUN = build_run(
    build_call("read"),
    notes=(Message.from_text("External."), add_label("child", NOTE)),
    files=RunFiles(problem=join_messages(NOTE, NOTE.get_remedy())),
    replay=Replay("replay", "job-1", WorkingCopy("/copy", notes=(format_list(["a", "b"], 1),)), "completed"),
)
DATA = b"".join(encode_run(RUN))
HEAD = DATA.partition(b'"messages": ')[0] + b'"messages": '


def list_messages(run):
    return [*run.notes, run.files.problem, *run.replay.copy.notes]


def encode_entry(code, parameters):
    return json.dumps([{"text": RUN.files.problem, "code": code, "parameters": parameters}]).encode()


@pytest.mark.parametrize("replies", [True, False])
@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"], ids=["no-bom", "bom"])
def test_messages_keep_their_codes_and_parameters(prefix, replies):
    run = decode_run(prefix + DATA, "run", replies=replies)

    assert run == RUN
    assert [message.to_json() for message in list_messages(run)] == [
        message.to_json() for message in list_messages(RUN)
    ]
    assert b"".join(encode_run(run)) == DATA


def test_released_keys_hold_english_text():
    fields = json.loads(DATA)

    assert fields["notes"] == ["External.", "child: Task task-a does not exist."]
    assert fields["files"]["problem"] == "Task task-a does not exist. See `agent-lab matrix`."
    assert fields["replay"]["copy"]["notes"] == ["a and 1 more"]


def test_run_without_codes_has_no_messages_key():
    assert "messages" not in json.loads(b"".join(encode_run(build_run(notes=(Message.from_text("External."),)))))


def test_edited_text_loses_only_its_own_code():
    run = decode_run(DATA.replace(b"child: Task", b"Edited", 1), "run")

    assert (run.notes[1], run.notes[1].code) == ("Edited task-a does not exist.", TEXT_CODE)
    assert run.files.problem.code == RUN.files.problem.code


def test_uncoded_snapshot_problem_is_migrated():
    text = "Another session worked in the same folder meanwhile, so the files do not show what this one did."
    data = b"".join(encode_run(replace(RUN, files=RunFiles(problem=Message.from_text(text)))))
    problem = decode_run(data, "run").files.problem

    assert (problem, problem.code) == (text, SHARED_DIRECTORY.cause.code)


DAMAGED_VALUES = {
    "null": b"null",
    "object": b'{"a": 1}',
    "wrong-entries": b'[1, "a", [], {"text": 1}]',
    "syntax-error": b"[{,",
    "invalid-utf8": b'["\xff"]',
    "out-of-range": b"[1e999]",
    "nested-document": b"[" * 500_000 + b"]" * 500_000,
    "nested-parameter": encode_entry("common.list", {"items": json.loads("[" * 500 + "]" * 500)}),
    "path-in-code": encode_entry("../../x.y", {}),
    "missing-parameter": encode_entry("common.newer-format", {}),
    "large-integer": encode_entry("common.truncated-list", {"items": None, "omitted_count": 10**40}),
    "invalid-sequence": encode_entry("sequence", {"parts": 1}),
}


@pytest.mark.parametrize("value", DAMAGED_VALUES.values(), ids=DAMAGED_VALUES)
def test_damaged_messages_fall_back_to_the_text(value):
    run = decode_run(HEAD + value + b"\n}\n", "run")

    assert run == RUN
    assert [message.render("zh") for message in list_messages(run)] == list_messages(RUN)
    assert encode_msgpack(run)


def test_fields_after_damaged_messages_are_not_dropped():
    with pytest.raises(StoreError):
        decode_run(HEAD + b'[{,\n "title": "x"\n}\n', "run")


def test_damaged_run_with_messages_is_attributed_to_its_task(store):
    store.write_run(RUN)
    store.get_run_path(RUN.id).write_bytes(DATA.replace(b' "title"', b'<<<<<<< HEAD\n "title"'))

    assert [problem.task_key for problem in RunIndex(store).get_listing().problems] == [RUN.task_key]
