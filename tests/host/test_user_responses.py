import json

import pytest

from agent_lab_sidecar.common.validation import convert_value
from agent_lab_sidecar.dsh.rpc import ToolResultError
from agent_lab_sidecar.records.run import Call
from agent_lab_sidecar.trials.user_responses import Answer, Question, UserResponses
from tests.support.builders import build_run

PLAN_REVIEW = {"id": "plan-review", "question": "Approve?", "intent": {"approve": "Approve"}}


def record_answer(question, text):
    result = json.dumps({"answers": [{"id": "q", "selected": [], "custom": text}]})
    return Call(text, "ask_user_question", {"questions": [{"id": "q", "question": question}]}, "ok", result)


def ask_question(responses, question):
    return responses.answer_questions((convert_value(question, Question, "question"),))


def test_repeated_question_gets_its_answers_in_order_and_then_the_last():
    responses = UserResponses(build_run(record_answer("Go on?", "yes"), record_answer("Go on?", "no")))
    answers = [ask_question(responses, {"id": "new", "question": "go on"}) for _ in range(3)]
    assert answers == [[Answer("new", (), text)] for text in ("yes", "no", "no")]


def test_question_without_a_recorded_answer_is_an_error():
    unanswered = Call("call", "ask_user_question", "not JSON", "error", "Error: invalid arguments")
    with pytest.raises(ToolResultError, match="Nobody is here"):
        ask_question(UserResponses(build_run(unanswered)), {"id": "q", "question": "Go on?"})


def test_dismissed_question_and_unreviewed_plan_are_dismissed():
    arguments = {"questions": [{"id": "q", "question": "Go on?"}]}
    responses = UserResponses(
        build_run(Call("call", "ask_user_question", arguments, "aborted", error_code="ASK_CANCELLED"))
    )
    assert (ask_question(responses, arguments["questions"][0]), ask_question(responses, PLAN_REVIEW)) == (None, None)
