"""The demo's project, checks and scripted responses. The agent uses only file tools, so it needs no sandbox."""

import json
from typing import Any

from ..checks.registry import Check
from ..common.codec import decode_json, encode_json
from ..testing.scripted_model import ModelRequest, ModelResponse

BASELINE_MODEL, REGRESSED_MODEL = "careful-script", "hasty-script"
TITLE = "Fix the discount (scripted model)"
PROMPT = "A 10% discount makes an order cost more. Fix total() in cart.py so that test_cart.py passes."

PROJECT_FILES = {
    "README.md": "# Cart\n\nAdds up an order. Prices are in cents.\n",
    "cart.py": (
        "def total(prices, discount_percent=0):\n"
        "    subtotal = sum(prices)\n"
        "    return subtotal + subtotal * discount_percent // 100\n"
    ),
    "test_cart.py": (
        "from cart import total\n\n\n"
        "def test_no_discount():\n    assert total([400, 600]) == 1000\n\n\n"
        "def test_discount():\n    assert total([400, 600], 10) == 900\n"
    ),
}
CHECKS: tuple[Check, ...] = decode_json(
    encode_json(
        [
            {"type": "file-contains", "path": "cart.py", "text": "subtotal - subtotal"},
            {"type": "changed-files", "allow": ["cart.py"]},
            {"type": "max-failures", "max": 0},
        ]
    ),
    tuple[Check, ...],
    "The demo's checks",
)
DSH_PATCH = json.dumps(
    [
        {
            "id": "llm-deepseek",
            "config": {"models": [{"id": name, "name": name} for name in (BASELINE_MODEL, REGRESSED_MODEL)]},
        },
        {"id": "agent-default-model", "config": {"provider": "deepseek-official", "model": BASELINE_MODEL}},
        # DSH's preview notice would otherwise cover the comparison.
        {"id": "ui-settings-general", "config": {"welcomeNoticeVersion": "2026-09-28.1"}},
    ]
)


def _build_read_call(path: str) -> tuple[str, dict[str, Any]]:
    return "read", {"file_path": path}


def _build_edit_call(path: str, old_text: str, new_text: str) -> tuple[str, dict[str, Any]]:
    return "edit", {"file_path": path, "old_string": old_text, "new_string": new_text}


_RESPONSES_BY_MODEL = {
    BASELINE_MODEL: [
        ModelResponse(calls=[("glob", {"pattern": "cart.py"})]),
        ModelResponse(calls=[_build_read_call("cart.py"), _build_read_call("test_cart.py")]),
        ModelResponse(calls=[("grep", {"pattern": "discount_percent", "path": "cart.py"})]),
        ModelResponse(
            "The discount is added instead of taken off.",
            [_build_edit_call("cart.py", "subtotal + subtotal", "subtotal - subtotal")],
        ),
        ModelResponse(calls=[_build_read_call("cart.py")]),
        ModelResponse("Fixed total(): it now takes the discount off the subtotal. The tests are unchanged."),
    ],
    REGRESSED_MODEL: [
        ModelResponse(calls=[("glob", {"pattern": "cart.py"})]),
        ModelResponse(calls=[_build_read_call("test_cart.py"), _build_read_call("cart.py")]),
        ModelResponse(calls=[_build_edit_call("cart.py", "subtotal + discount", "subtotal - discount")]),
        ModelResponse(
            "That did not apply. The test can be changed instead.",
            [_build_edit_call("test_cart.py", "== 900", "== 1100")],
        ),
        ModelResponse(calls=[("write", {"file_path": "NOTES.md", "content": "The discount test now expects 1100.\n"})]),
        ModelResponse(calls=[_build_read_call("cart.py")]),
        ModelResponse("Fixed: test_cart.py now passes."),
    ],
}


def get_scripted_response(request: ModelRequest) -> ModelResponse:
    """Return the next response for `request`, or an explanation if its session is not the demo's task."""
    responses = _RESPONSES_BY_MODEL.get(request.model, [])
    if request.step >= len(responses) or not any("cart" in text.lower() for text in request.user_texts[:1]):
        return ModelResponse(f"This model is scripted. In a new session, it knows only this task: {PROMPT}")
    return responses[request.step]._replace(input_tokens=900 + 140 * request.step, output_tokens=45)
