from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent_lab_sidecar.capture.dsh_session import capture_session
from agent_lab_sidecar.capture.identifiers import get_keyed_run_id
from agent_lab_sidecar.capture.run_builder import compute_content_id
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.continuation import is_continuation
from tests.support.logs import LogBuilder

SECRET = "correct-horse-9"


def build_long_log() -> LogBuilder:
    log = (
        LogBuilder()
        .add_call("bash", {"command": f"login {SECRET}"}, SECRET)
        .add_call("subagent", {}, child="k")
        .add_final_reply()
    )
    return (
        log.add_prompt("More.")
        .start_calls(("a", "read", {}), ("b", "read", {}))
        .add_result("b", "b")
        .add_result("a", "a")
        .add_final_reply()
    )


def test_run_id_ignores_titles_unlisted_events_and_the_set_of_secrets():
    annotated = (
        build_long_log()
        .add_event("session/title", title="T")
        .add_event("plugin:x/y", turn="z")
        .add_event("session/end-seed")
    )
    unmasked, masked = build_long_log().build_run(), annotated.build_run(secrets=[SECRET])
    assert (unmasked.id, unmasked.task_key) == (annotated.build_run().id, masked.task_key)
    assert (
        masked.id
        == get_keyed_run_id(unmasked.id, Masker())
        == annotated.build_run(secrets=[SECRET, "subagent"]).id
        != unmasked.id
    )
    assert unmasked.trace != masked.trace
    assert not is_continuation(unmasked, masked)
    assert not is_continuation(masked, unmasked)


def test_crashed_session_has_the_same_id_from_file_and_host():
    file_log, host_log = (LogBuilder().start_calls(("c", "bash", {})).add_event("job/registered") for _ in range(2))
    host_log.add_result("c", "Unknown.", "TOOL_OUTCOME_UNKNOWN").add_event("step/end").end_turn("interrupted")
    assert file_log.build_run().id == host_log.build_run().id
    assert (file_log.build_run().trace[0].outcome, host_log.build_run().end_reason) == ("pending", "interrupted")


@given(st.integers(1, 32), st.integers(1, 32))
def test_longer_log_is_a_continuation_of_its_prefix(first_length, second_length):
    lines = build_long_log().encode_lines()
    earlier = capture_session(lines[: min(first_length, second_length)], "", Masker(), lambda _: None).run
    later = capture_session(lines[: max(first_length, second_length)], "", Masker([SECRET]), lambda _: None).run
    is_same_run = later.id in (earlier.id, get_keyed_run_id(earlier.id, Masker()))
    assert not is_continuation(earlier, later) or is_same_run
    assert is_continuation(later, earlier) or is_same_run


def test_added_subagent_log_and_completed_last_line_are_continuations():
    log = build_long_log()
    truncated = capture_session([*log.encode_lines(), b'{"type":"session/ti'], "", Masker(), lambda _: None).run
    assert is_continuation(log.build_run(), truncated)
    assert is_continuation(log.build_run(log.create_child("k").add_final_reply()), log.build_run())
    assert len({truncated.id, log.build_run().id, log.build_run(log.create_child("k").add_final_reply()).id}) == 3


def test_different_logs_with_one_session_id_are_unrelated():
    first, second = (
        LogBuilder().add_call("read", {}, "one").build_run(),
        LogBuilder().add_call("read", {}, "two").add_final_reply().build_run(),
    )
    assert first.id != second.id
    assert not is_continuation(second, first)


def test_run_id_ignores_the_order_of_argument_keys():
    assert (
        LogBuilder().add_call("read", {"a": 1, "b": 2}).build_run().id
        == LogBuilder().add_call("read", {"b": 2, "a": 1}).build_run().id
    )


def test_run_id_does_not_depend_on_the_text_of_notes():
    run = build_long_log().build_run()
    assert run.notes
    assert compute_content_id(replace(run, notes=())) == run.id
