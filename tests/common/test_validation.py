import copy
import datetime
import enum
import json
import random
from typing import Annotated, Any, Literal

import msgspec
import pytest
from msgspec import Meta

from agent_lab_sidecar.checks.registry import Check
from agent_lab_sidecar.common.codec import StrictRecord, decode_json
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.common.validation import convert_value, describe_decode_error
from agent_lab_sidecar.records.constraints import NonBlankString
from agent_lab_sidecar.records.settings import Settings
from agent_lab_sidecar.replay.planner import ReplayRequest

SECRET = "sk-" + "0123456789abcdef" * 2


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Square(StrictRecord, frozen=True, tag="square"):
    side: int


class Circle(StrictRecord, frozen=True, tag="circle"):
    error: Literal["coded", "uncoded"] | None = None

    def __post_init__(self):
        if self.error:
            raise ValueError(Message("records.task-not-found", task_key="t") if self.error == "coded" else "No radius")


def add_constraints(value_type, **constraints):
    return Annotated[value_type, Meta(**constraints)]


def catch_error(decode, *arguments, **options):
    with pytest.raises(InvalidInputError) as caught:
        decode(*arguments, **options)
    return caught.value


def describe_field(field_type, value):
    target_type = msgspec.defstruct("Document", [("x", field_type)])
    converted = catch_error(convert_value, {"x": value}, target_type, "input").message.parameters["message"]
    decoded = catch_error(decode_json, json.dumps({"x": value}).encode(), target_type, "input").message
    assert decoded == f"input: {converted}"
    assert converted.parameters["key_path"].startswith("x")
    assert converted.render("zh") != converted
    return converted


@pytest.mark.parametrize(
    ("field_type", "value", "expected"),
    [
        (int, "3", 'an integer, but found "3"'),
        (int, 2.0, "an integer, but found 2.0"),
        (int, None, "an integer, but found null"),
        (int | None, True, "an integer, but found true"),
        (int | float, [], "a number, but found a list"),
        (str | list[str], 1, "a string or a list, but found 1"),
        (bool, SECRET, "a boolean, but found a string"),
        (str, {"key": SECRET}, "a string, but found an object"),
        (Message, 1, "a string, but found 1"),
        (Square, [SECRET], "an object, but found a list"),
        (add_constraints(int, gt=0), 0, "at least 1, but found 0"),
        (add_constraints(int, le=5), 10**30, "at most 5, but found an integer"),
        (add_constraints(float, gt=0), -1.5, "greater than 0, but found -1.5"),
        (add_constraints(float, lt=0.5), 1, "less than 0.5, but found 1"),
        (add_constraints(float, le=1e7), 1e8, "at most 10000000, but found 100000000"),
        (add_constraints(int, multiple_of=5), 7, "a multiple of 5, but found 7"),
        (add_constraints(float, multiple_of=0.5), 0.7, "a multiple of 0.5, but found 0.7"),
        (add_constraints(str, min_length=1), "", "a string that is not empty, but found length 0"),
        (add_constraints(str, max_length=3), SECRET, "a string with a length of at most 3, but found length 35"),
        (add_constraints(list[int], min_length=2), [1], "a list with a length of at least 2, but found length 1"),
        (add_constraints(dict, max_length=0), {"a": 1}, "an object with a length of at most 0, but found length 1"),
        (tuple[int, int], [1], "a list with a length of 2, but found length 1"),
        (NonBlankString, " \n", 'a string that is not blank, but found " \\n"'),
        (
            add_constraints(str, pattern="^a'$"),
            SECRET * 2,
            'a string that matches the regular expression ^a\'$, but found "sk-012345678…"',
        ),
        (Literal["a", "b"], "it's", 'one of a, b, but found "it\'s"'),
        (Literal[1, 2] | None, 3, "one of 1, 2, but found 3"),
        (Color, "green", 'one of red, blue, but found "green"'),
    ],
)
def test_invalid_value_is_described_with_expectation_and_actual_value(field_type, value, expected):
    assert describe_field(field_type, value) == f"Expected x to be {expected}."


@pytest.mark.parametrize(
    ("field_type", "value", "expected"),
    [
        (list[Square | Circle], [{"type": "circle"}, {"type": "oval"}], 'Unknown type "oval" for x[1].type.'),
        (Square | Circle, {"type": 1}, "Expected x.type to be a string, but found 1."),
        (Square | Circle, {}, "The required key x.type is missing."),
        (Square, {"side": 1, "sied": 1}, "Unknown key x.sied."),
        (Square, {"a` - at `b\n": 1}, 'Unknown key x."a` - at `b\\n".'),
        (dict[str, int], {"a": 1, "b c": "2"}, 'Expected x."b c" to be an integer, but found "2".'),
        (dict[str, Square], {"a": {"side": 1}, "b": {}}, "The required key x.b.side is missing."),
        (dict[str, Color], {"a": "red", "b": "tan"}, 'Expected x.b to be one of red, blue, but found "tan".'),
        (dict[str, add_constraints(int, ge=0)], {"a": 1, "b": -1}, "Expected x.* to be at least 0."),
        (dict[int, int], {"a": 1}, "A key in x has an invalid type or format."),
        (float, 10**400, "The number is out of range for x."),
        (datetime.date, "soon", "The format of x is invalid."),
        (Circle, {"error": "coded"}, "x: Task t does not exist. See `agent-lab matrix`."),
        (Circle, {"error": "uncoded"}, "x: No radius."),
    ],
)
def test_structural_error_names_the_key_path(field_type, value, expected):
    assert describe_field(field_type, value) == expected


def test_unknown_tag_has_its_own_code_and_the_choices():
    message = describe_field(Square | Circle, {"type": "a'\"\\\n"})

    assert (message.code, message.parameters["key_path"]) == ("validation.unknown-tag", "x.type")
    assert message.parameters["choices"] == ("square", "circle")


def test_post_init_error_at_the_root_keeps_its_code_and_remedy():
    error = catch_error(convert_value, {"error": "coded"}, Circle, Message("validation.root"))

    assert error.message.parameters["message"].code == "records.task-not-found"
    assert error.remedy == "See `agent-lab matrix`."
    assert error.message.render("zh").startswith("该值")


@pytest.mark.parametrize(
    ("data", "target_type", "expected"),
    [
        (b'"1"', int, "Expected the value to be an integer, but found a string."),
        (b"0", add_constraints(int, ge=1), "Expected the value to be at least 1."),
        (b'"c"', Literal["a"], '"c" is not a valid choice for the value.'),
    ],
)
def test_error_is_described_without_the_input(data, target_type, expected):
    with pytest.raises(msgspec.ValidationError) as caught:
        msgspec.json.decode(data, type=target_type)
    message = describe_decode_error(caught.value)

    assert message == expected
    assert "key_path" not in message.parameters


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "validation.truncated"),
        (b'{"a": [1', "validation.truncated"),
        (b"{} x", "validation.trailing-characters"),
        (b"[1,]", "validation.trailing-comma"),
        (b"{a: 1}", "validation.unquoted-key"),
        (b'"\\q"', "validation.invalid-escape"),
        (b"[1 2]", "validation.invalid-json"),
        (b"<html>", "validation.invalid-json"),
        (b'"\xff"', "validation.invalid-utf8"),
        (b"1e999", "validation.out-of-range"),
        pytest.param(b"[" * 500_000, "validation.nested-too-deeply", id="nested"),
    ],
)
def test_malformed_json_has_a_code(data, code):
    assert catch_error(decode_json, data, Any, "input").message.parameters["message"].code == code


def test_standard_library_json_error_names_the_line():
    with pytest.raises(json.JSONDecodeError) as caught:
        json.loads("[\n  x]")

    assert describe_decode_error(caught.value) == "Invalid JSON at line 2, column 3."


def test_lone_surrogate_in_converted_value_is_invalid_input():
    assert catch_error(convert_value, {"\ud800": 1}, Square, "input").message == "input: The text is not valid UTF-8."


@pytest.mark.parametrize("suffix", [b'"' + b"x" * 2_000_000 + b'"}', b"[" * 500_000], ids=["large", "nested"])
def test_value_is_not_looked_up_in_a_large_or_nested_document(suffix):
    error = catch_error(decode_json, b'{"side": "1", "rest": ' + suffix, Square, "input")

    assert error.message == "input: Expected side to be an integer, but found a string."


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"[snapshots]\nkeepDays = 0", "Expected snapshots.keepDays to be at least 1, but found 0."),
        (b"[compare]\nmasks = [2026-01-01]", "Expected compare.masks[0] to be a string, but found a date or time."),
        (b"[snapshot]", "Unknown key snapshot."),
        (b"\na = ?", "Invalid TOML at line 2, column 5: Invalid value."),
        (b"# \xff", "The text is not valid UTF-8."),
    ],
)
def test_invalid_settings_file_is_described(store, data, expected):
    store.root.mkdir(parents=True)
    (path := store.root / "settings.toml").write_bytes(data)

    assert str(catch_error(store.read_settings)) == f"{path}: {expected} Correct the setting or remove it."


CHECKS = [
    {"type": "max-tool-calls", "max": 3, "hard": True},
    {"type": "max-duration", "seconds": 3},
    {"type": "tool-called", "name": "read", "min": 1, "max": 2},
    {"type": "command", "run": "make test", "timeout": 5, "protect": ["tests"]},
    {"type": "file-contains", "path": "a.txt", "text": "a"},
]
REQUEST = {"runs": ["run-1"], "prompts": ["Fix."], "systemPrompt": "Be brief.", "budget": {"tokens": 1, "minutes": 2}}
REPLACEMENTS = [None, True, -1, 0, 1.5, 10**30, 1e300, "", " ", "a b", "\0", "x" * 20_000, [], [[]], [""], {}, {"a": 1}]


def list_slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from list_slots(value[key])


def mutate_value(value, generator):
    mutated = copy.deepcopy(value)
    parent, key = generator.choice(list(list_slots(mutated)))
    match generator.randrange(8):
        case 0:
            del parent[key]
        case 1 if isinstance(parent, dict):
            parent[f"{key}x"] = parent.pop(key)
        case _:
            parent[key] = generator.choice(REPLACEMENTS)
    return mutated


@pytest.mark.parametrize(
    ("target_type", "value"),
    [(ReplayRequest, REQUEST), (tuple[Check, ...], CHECKS), (Settings, {})],
    ids=["replay-request", "checks", "settings"],
)
def test_mutated_input_never_exposes_validator_text(target_type, value):
    complete = json.loads(msgspec.json.encode(convert_value(value, target_type, "input")))
    generator, messages = random.Random(1), []
    for _ in range(1000):
        try:
            decode_json(json.dumps(mutate_value(complete, generator)).encode(), target_type, "input")
        except InvalidInputError as error:
            messages.append(error.message.parameters["message"])

    assert len(messages) > 500
    for message in messages:
        assert message.code.startswith("validation.")
        assert message.code != "validation.invalid-format"
        assert message.parameters["key_path"] in message
        assert len(message) < 300
        for text in (message, message.render("zh")):
            for fragment in ("`float`", "`int`", "`str`", "$.", "$[", "Expected `", "regular expression"):
                assert fragment not in text
