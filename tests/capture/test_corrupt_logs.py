"""Truncated, corrupt and oversized input files."""

import io
import json
import re
import tracemalloc

import pytest
import zstandard as zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_lab_sidecar.capture.atif_export import encode_atif
from agent_lab_sidecar.capture.dsh_session import capture_session, count_event_tokens, list_child_ids
from agent_lab_sidecar.capture.log_reader import read_lines
from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.common.errors import InvalidInputError, LimitExceededError
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.faults import get_run_fault
from agent_lab_sidecar.runs.importer import import_bytes
from agent_lab_sidecar.runs.json_files import capture_document, detect_file_kind
from agent_lab_sidecar.store.run_format import decode_run
from tests.capture.test_v04_run import build_v04_document
from tests.support.logs import LogBuilder

NESTED_CALL = {"parentCallId": "c", "subCallId": "c:1", "name": "bash", "arguments": {"command": "ls"}}
LOG = (
    LogBuilder()
    .add_call("bash", {"command": "ls"}, "a\n[exit code: 1]", job_status="exit code: 1")
    .add_call("subagent", {}, child="k")
)
LOG.start_calls(("c", "run_code", {})).add_event("tool/ptc-dispatch", **NESTED_CALL).add_result(
    "c", ""
).add_final_reply()
CHILD = LOG.create_child("k").add_call("read", {}).add_final_reply()


def parse_log(data):
    return capture_session(read_lines(io.BytesIO(data), "log"), "log", Masker(), {"k": CHILD.encode_lines()}.get).run


@pytest.mark.parametrize("chunks", [LOG.encode_lines(), LOG.encode_zstd_frames()], ids=["uncompressed", "zstd"])
def test_truncated_last_line_preserves_the_preceding_events(chunks):
    for size in range(1, len(chunks[-1]) - 1):
        run = parse_log(b"".join(chunks[:-1]) + chunks[-1][:size])
        assert (run.log_truncated, len(run.trace), run.final_text) == (True, 5, "Done.")
        assert get_run_fault(run)


def test_truncation_inside_a_utf8_character_is_detected():
    assert parse_log(LOG.encode_jsonl() + '{"type":"session/title","data":{"title":"中'.encode()[:-1]).log_truncated


@pytest.mark.parametrize(
    ("replacement_lines", "expected_message"),
    [
        ([b'{"type":"tool/ca\n'], "Line 7: The log is corrupt"),
        ([], "Line 7: The log is corrupt: expected an event with `seq` 5, but got 6"),
        ([b"\0" * 50 + b"\n"], "Line 7: The log is corrupt"),
        ([b'{"type":"tool/call","seq":5,"data":{}}\n'], "Line 7: The log is corrupt.*callId"),
        (LOG.encode_lines()[:1], "Line 7: The file contains a second session header"),
    ],
)
def test_corrupt_line_is_rejected_with_its_line_number(replacement_lines, expected_message):
    lines = LOG.encode_lines()
    with pytest.raises(InvalidInputError, match=expected_message):
        parse_log(b"".join([*lines[:6], *replacement_lines, *lines[7:]]))


def test_corrupt_frame_never_yields_a_different_run():
    frames, expected_run = LOG.encode_zstd_frames(), parse_log(LOG.encode_jsonl())
    error_messages = []
    for index in range(len(frames[8])):
        frame = bytearray(frames[8])
        frame[index] ^= 0x55
        try:
            assert parse_log(b"".join([*frames[:8], frame, *frames[9:]])) == expected_run
        except InvalidInputError as error:
            error_messages.append(error.message)
    assert f"log: The zstd frame at byte {sum(map(len, frames[:8]))} is corrupt." in error_messages


def test_v0_log_with_missing_rows_is_marked_as_truncated():
    lines = LogBuilder(version=0).add_final_reply().add_event("x").add_prompt("More.").add_final_reply().encode_lines()
    run = parse_log(b"".join(line for line in lines if b'"x"' not in line))
    assert (run.log_truncated, run.notes) == (
        True,
        ("Events are missing from the log. The first gap is before line 10.",),
    )


@pytest.mark.parametrize(
    "reencode",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b" \n\n"),
        bytes.strip,
        zstd.compress,
    ],
)
def test_reencoded_log_yields_the_same_run(reencode):
    assert parse_log(reencode(LOG.encode_jsonl())) == parse_log(LOG.encode_jsonl())


def test_utf16_log_is_rejected_with_its_encoding():
    with pytest.raises(InvalidInputError, match="UTF-16"):
        parse_log(LOG.encode_jsonl().decode().encode("utf-16"))


def test_200_mib_log_is_parsed_in_bounded_memory():
    lines = LOG.encode_lines()
    padding = zstd.compress(json.dumps({"type": "x", "data": {"text": "x" * 2**20}}).encode() + b"\n")
    data = zstd.compress(b"".join(lines[:-1])) + padding * 200
    tracemalloc.start()
    try:
        run = parse_log(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(run.trace) == 5
    assert peak < 20 * 2**20


@pytest.mark.parametrize("payload", [b"\n", b"x", b'{"type":"x"}\n'])
def test_uploaded_decompression_bomb_is_rejected(store, payload):
    bomb = LOG.encode_zstd_frames()[0] + zstd.compress(payload * 2**22) * 30
    with pytest.raises(LimitExceededError):
        import_bytes(store, "bomb.zstd", bomb, Masker())
    assert not store.runs_directory.exists()


EDGE_CASE_VALUES = st.sampled_from(
    [None, True, -1, 0, 1.5, 1e300, 10**30, "", "\ud83d", "c", "k", "../x", "2026-01-01", [], [[]], [{}], {}]
)


def iter_locations(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iter_locations(value[key])


def mutate_json(data, value):
    value = json.loads(json.dumps(value))
    for _ in range(data.draw(st.integers(1, 3))):
        locations = list(iter_locations(value))
        container, key = locations[data.draw(st.integers(0, len(locations) - 1))]
        if data.draw(st.booleans()):
            container[key] = json.loads(json.dumps(data.draw(EDGE_CASE_VALUES)))
        else:
            del container[key]
    return value


def assert_rejected_or_consistent(capture):
    try:
        run = capture()
    except InvalidInputError:
        return
    assert decode_run(encode_json(run), "").id == run.id
    assert json.loads(encode_atif(run, lambda _: None))["steps"]
    call_ids = {None}
    for call in run.trace:
        assert call.parent in call_ids
        assert call.call_id not in call_ids
        call_ids.add(call.call_id)
    assert {name for reply in run.replies for name in reply.calls} <= call_ids


@settings(max_examples=300)
@given(st.data())
def test_fuzzed_logs_are_rejected_or_consistent(data):
    unnumbered = [{key: value for key, value in row.items() if key != "seq"} for row in LOG.rows]
    lines = [json.dumps(row).encode() for row in mutate_json(data, unnumbered)]
    assert_rejected_or_consistent(lambda: parse_log(b"\n".join(lines)))
    assert min(map(count_event_tokens, lines)) >= 0
    assert all(isinstance(name, str) for name in list_child_ids(lines))


def strip_extras(value):
    if isinstance(value, dict):
        return {key: strip_extras(item) for key, item in value.items() if key != "extra"}
    return [strip_extras(item) for item in value] if isinstance(value, list) else value


EXPORT = json.loads(encode_atif(LOG.build_run(CHILD), lambda _: None))


@settings(max_examples=300)
@given(st.data(), st.sampled_from([EXPORT, strip_extras(EXPORT), build_v04_document()]))
def test_fuzzed_documents_are_rejected_or_consistent(data, document):
    text = json.dumps(mutate_json(data, document)).encode()
    assert_rejected_or_consistent(
        lambda: capture_document(detect_file_kind(text), text, "", Masker(), lambda _: None).run
    )


def test_result_without_a_matching_call_is_rejected():
    call_blocks = [{"type": "tool-call", "id": "c", "name": "bash", "arguments": "{}"}]
    with pytest.raises(InvalidInputError, match=r"Line 8: .*no `tool/call`"):
        LogBuilder().add_assistant_message(call_blocks).add_result("c", "removed").add_final_reply().build_run()
    with pytest.raises(InvalidInputError, match="no `toolCallId`"):
        LogBuilder().start_calls(("c", "bash", {})).add_result("", "[exit code: 1]").add_final_reply().build_run()
    assert (
        not LogBuilder()
        .add_assistant_message(call_blocks)
        .add_result("c", "", error_code="TOOL_NOT_STARTED")
        .end_turn("interrupted")
        .build_run()
        .trace
    )


def test_invalid_header_field_is_rejected_with_its_key():
    with pytest.raises(InvalidInputError, match=r"the log: Line 1: .*createdAt"):
        LogBuilder(createdAt=-1).build_run()


def test_error_in_a_subagent_log_renders_in_chinese():
    log = LogBuilder().add_call("subagent", {}, child="k")
    with pytest.raises(InvalidInputError) as exception_info:
        log.build_run(log.create_child("k").add_event("session"))

    assert re.findall(r"[A-Za-z]+", exception_info.value.to_message().render("zh")) == ["the", "log", "k"]
