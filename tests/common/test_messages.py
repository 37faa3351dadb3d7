import copy
import json
import pickle

import msgspec
import pytest

from agent_lab_sidecar.common import messages
from agent_lab_sidecar.common.codec import (
    decode_json,
    decode_message,
    encode_json,
    encode_json_with_codes,
    encode_localized,
    encode_msgpack,
)
from agent_lab_sidecar.common.errors import InvalidInputError, NotFoundError
from agent_lab_sidecar.common.messages import NO_MESSAGE, TEXT_CODE, Message, join_messages
from agent_lab_sidecar.common.text import add_label, format_list

SECRET = "sk-" + "0123456789abcdef" * 2
NOT_FOUND = Message("records.task-not-found", task_key="task-a")
NESTED = join_messages(add_label("a", NOT_FOUND), format_list([NOT_FOUND, "b", "c"], 2))


def mask_secret(text):
    return text.replace(SECRET, "[secret]")


def test_message_is_its_english_text_and_renders_chinese():
    assert NOT_FOUND == NOT_FOUND.render("en") == "Task task-a does not exist."
    assert (NOT_FOUND.code, NOT_FOUND.parameters) == ("records.task-not-found", {"task_key": "task-a"})
    assert NOT_FOUND.render("zh") == messages.load_catalog("records", "zh")[NOT_FOUND.code].format(task_key="task-a")


@pytest.mark.parametrize(("count", "expected"), [(0, "0 trials"), (1, "1 trial"), (1200, "1,200 trials")])
def test_plural_form_follows_the_count(monkeypatch, count, expected):
    monkeypatch.setattr(messages, "load_catalog", lambda *_: {"common.count": "{count:,} {count:trial|trials}"})

    assert Message("common.count", count=count) == expected


def test_list_parameter_uses_the_separator_of_the_language():
    assert (format_list(["a", "b"]), format_list(["a", "b"]).render("zh")) == ("a, b", "a、b")
    assert format_list(["a"] * 1002, 1) == "a and 1,001 more"


def test_nested_messages_are_translated():
    assert NESTED == "a: Task task-a does not exist. Task task-a does not exist., b and 1 more"
    assert NESTED.render("zh").count(NOT_FOUND.render("zh")) == 2


def test_join_messages_skips_empty_messages():
    assert join_messages(None, NO_MESSAGE) is NO_MESSAGE
    assert join_messages(NO_MESSAGE, NOT_FOUND, None) is NOT_FOUND
    assert join_messages(NOT_FOUND, NOT_FOUND).render("zh") == NOT_FOUND.render("zh") * 2


def test_error_takes_its_remedy_from_the_catalog():
    assert str(NotFoundError(NOT_FOUND)) == "Task task-a does not exist. See `agent-lab matrix`."
    assert NotFoundError(NOT_FOUND, NO_MESSAGE).to_message() is NOT_FOUND
    assert NESTED.get_remedy() is NO_MESSAGE


ROUND_TRIPS = {
    "pickle": lambda message: pickle.loads(pickle.dumps(message)),
    "deepcopy": copy.deepcopy,
    "json": lambda message: decode_json(encode_json_with_codes(message), Message, "input"),
    "msgpack": lambda message: msgspec.msgpack.decode(encode_msgpack(message), type=Message, dec_hook=decode_message),
    "pickled-error": lambda message: pickle.loads(pickle.dumps(NotFoundError(message))).message,
}


@pytest.mark.parametrize("round_trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
@pytest.mark.parametrize(
    "message", [NESTED, Message.from_text("External."), NO_MESSAGE], ids=["nested", "text", "empty"]
)
def test_round_trip_keeps_code_and_parameters(round_trip, message):
    restored = round_trip(message)

    assert restored.to_json() == message.to_json()
    assert restored.render("zh") == message.render("zh")


def test_public_json_contains_only_the_text():
    assert json.loads(encode_json([NESTED])) == [NESTED]
    assert json.loads(encode_localized([NESTED], "zh")) == [NESTED.render("zh")]
    assert decode_json(encode_json(NESTED), Message, "input").code == TEXT_CODE


def test_map_text_masks_nested_parameters_and_keeps_the_code():
    masked = add_label(SECRET, format_list([SECRET, "b"])).map_text(mask_secret)

    assert (masked, masked.code) == ("[secret]: [secret], b", "common.labelled")
    assert masked.parameters["message"].code == "common.list"
    assert SECRET not in masked.render("zh") + encode_json_with_codes(masked).decode()
    assert NESTED.map_text(mask_secret) is NESTED


def test_map_text_masks_a_parameter_that_the_text_omits():
    masked = Message("records.task-not-found", task_key="a", unused=SECRET).map_text(mask_secret)

    assert (masked.code, masked.parameters["unused"]) == ("records.task-not-found", "[secret]")


def test_map_text_drops_the_parameters_if_a_secret_spans_them():
    masked = add_label("password", Message.from_text("hunter2")).map_text(
        lambda text: text.replace("password: hunter2", "password: [secret]")
    )

    assert masked.to_json() == {"text": "password: [secret]", "code": TEXT_CODE, "parameters": {}}


@pytest.mark.parametrize("text", ["{task_key}", "{0.__class__}", "{", "}}", "{count:a|b}"])
def test_braces_in_parameters_are_not_interpreted(text):
    message = add_label(text, format_list([text]))

    assert message == f"{text}: {text}"
    assert message.render("zh").count(text) == 2


def test_surrogates_are_escaped():
    message = add_label("a\udcff", Message.from_text("b\ud800"))

    assert json.loads(encode_json_with_codes(message))["text"] == r"a\udcff: b\ud800"


@pytest.mark.parametrize(
    ("code", "parameters"),
    [
        ("../../../pyproject.x", {}),
        ("/etc/x", {}),
        ("common.absent", {}),
        ("", {}),
        ("a\0b", {}),
        ("common.newer-format", {}),
        ("records.task-not-found", {}),
        ("records.invalid-variant-key", {"code": "x"}),
        ("common.truncated-list", {"items": None, "omitted_count": "many"}),
        ("common.truncated-list", {"items": [], "omitted_count": 10**400}),
        ("sequence", {}),
        ("sequence", {"parts": 1}),
    ],
)
def test_stored_message_with_invalid_code_or_parameters_stays_english(code, parameters):
    message = Message.from_json({"text": f"Stored {SECRET}.", "code": code, "parameters": parameters})

    assert message.render("zh") == f"Stored {SECRET}."
    assert message.map_text(mask_secret) == "Stored [secret]."
    assert NotFoundError(message).message is message
    assert encode_msgpack(message)


def test_stored_message_without_a_parameter_of_its_remedy_has_no_remedy():
    assert Message.restore("Stored.", "store.misnamed-run-file", {}).get_remedy() is NO_MESSAGE


@pytest.mark.parametrize(
    "value",
    [1, {"text": "a"}, {"text": "a", "code": "b", "parameters": {"c": json.loads("[" * 100 + "]" * 100)}}],
    ids=["number", "no-code", "nested"],
)
def test_malformed_stored_message_is_invalid_input(value):
    with pytest.raises(InvalidInputError):
        decode_json(json.dumps(value).encode(), Message, "input")


def test_map_text_masks_a_parameter_that_the_template_escapes():
    secret = "a\\b'c\"d"
    message = Message("suite-jobs.no-match", pattern=secret).map_text(lambda text: text.replace(secret, "[secret]"))

    assert (message, message.code) == ("Nothing matches '[secret]'.", "suite-jobs.no-match")
