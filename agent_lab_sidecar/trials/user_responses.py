"""Responds to a trial's questions and requests for approval as the user did in the recording."""

import re
from collections import deque
from contextlib import suppress
from typing import Literal

import msgspec

from ..common.codec import Record
from ..dsh.rpc import ToolResultError
from ..records.run import Call, Run

QUESTION_TOOL, PLAN_TOOL = "ask_user_question", "exit_plan_mode"
_PLAN_APPROVED = "Plan approved"
_PLAN_REJECTED = "Error: The user chose to keep planning"
_PLAN_FEEDBACK = "their feedback: "


class _Option(Record, frozen=True):
    label: str


class _Intent(Record, frozen=True):
    approve: str


class Question(Record, frozen=True):
    """A question to the user. One with an `intent` is the review of a plan."""

    id: str
    question: str
    options: tuple[_Option, ...] = ()
    intent: _Intent | None = None


class Answer(Record, frozen=True, omit_defaults=True):
    """The labels that the user selected for the question `id`, and the text that they typed."""

    id: str
    selected: tuple[str, ...]
    custom: str | None = None


class _QuestionArguments(Record, frozen=True):
    questions: tuple[Question, ...]


class _QuestionResult(Record, frozen=True):
    answers: tuple[Answer, ...]


type _Exchange = tuple[Question, Answer | None]
"""The answer is None if the user dismissed the question."""


def has_user_responses(run: Run) -> bool:
    """Return whether the user answered a question, reviewed a plan or granted an approval in `run`."""
    return bool(run.approved_calls) or any(call.name in (QUESTION_TOOL, PLAN_TOOL) for call in run.trace)


class UserResponses:
    """The answers, plan reviews and approvals of the user in `recording`."""

    def __init__(self, recording: Run | None) -> None:
        trace = recording.trace if recording else ()
        approved_ids = set(recording.approved_calls if recording else ())
        self._exchanges = [
            exchange for call in trace if call.name == QUESTION_TOOL for exchange in _read_exchanges(call)
        ]
        self._used_indexes: set[int] = set()
        self._reviews = deque(call.result for call in trace if call.name == PLAN_TOOL and _is_review(call))
        self._rejected_ids = {call.call_id for call in trace if call.outcome == "denied"} - approved_ids
        self.approved_tools = {call.name for call in trace if call.call_id in approved_ids}

    def answer_questions(self, questions: tuple[Question, ...]) -> list[Answer] | None:
        """Return the answers to `questions`, or None to dismiss them. Raise ToolResultError if there are none."""
        if intent := questions[0].intent:
            return self._review_plan(questions[0], intent)
        answers = [self._answer_question(question) for question in questions]
        return None if None in answers else list(filter(None, answers))

    def decide_approval(self, name: str, call_id: str) -> Literal["allowed-once", "rejected"]:
        """Return the decision on the call `call_id` of the tool `name`. The tool policy still applies to it."""
        return "allowed-once" if name in self.approved_tools and call_id not in self._rejected_ids else "rejected"

    def _review_plan(self, question: Question, intent: _Intent) -> list[Answer] | None:
        """The reviews are repeated in order, and the last one for every further plan."""
        review = self._reviews.popleft() if len(self._reviews) > 1 else next(iter(self._reviews), "")
        if review.startswith(_PLAN_APPROVED):
            return [Answer(question.id, (intent.approve,))]
        if review.startswith(_PLAN_REJECTED):
            return [Answer(question.id, (), review.partition(_PLAN_FEEDBACK)[2])]
        return None

    def _answer_question(self, question: Question) -> Answer | None:
        """A similar question can ask the opposite, so only the same one gets an answer without its question."""
        text = _normalize_question(question)
        indexes = [
            index for index, (recorded, _) in enumerate(self._exchanges) if _normalize_question(recorded) == text
        ]
        if indexes:
            index = next((index for index in indexes if index not in self._used_indexes), indexes[-1])
            self._used_indexes.add(index)
            answer = self._exchanges[index][1]
            if not answer or {option.label for option in question.options}.issuperset(answer.selected):
                return answer and Answer(question.id, answer.selected, answer.custom)
        if lines := [f"{recorded.question} {_format_answer(answer)}" for recorded, answer in self._exchanges if answer]:
            return Answer(question.id, (), "\n".join(["My answers to related questions:", *lines]))
        raise ToolResultError("Nobody is here to answer. Decide for yourself and carry on.")


def _normalize_question(question: Question) -> list[str]:
    return re.findall(r"\w+", question.question.casefold())


def _format_answer(answer: Answer) -> str:
    return "; ".join(filter(None, (*answer.selected, answer.custom)))


def _is_review(call: Call) -> bool:
    return call.outcome == "ok" or call.result.startswith(_PLAN_REJECTED)


def _read_exchanges(call: Call) -> list[_Exchange]:
    with suppress(msgspec.DecodeError):
        questions = msgspec.convert(call.args, _QuestionArguments).questions
        if call.error_code == "ASK_CANCELLED":
            return [(question, None) for question in questions]
        answers = {answer.id: answer for answer in msgspec.json.decode(call.result, type=_QuestionResult).answers}
        return [(question, answers[question.id]) for question in questions if question.id in answers]
    return []
