"""Whether a variant's inputs can reach the model before a trial, and whether they did after it."""

import pytest
from msgspec.structs import replace

from agent_lab_sidecar.capture.run_builder import CapturedRun
from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.records.keys import Variant
from agent_lab_sidecar.records.run import Command, Fingerprint, Prompt, Reply
from agent_lab_sidecar.trials.playback_validation import require_recorded_inputs, require_recorded_route
from agent_lab_sidecar.trials.spec import TrialSpec
from agent_lab_sidecar.trials.verification import find_unapplied_change
from tests.support.builders import build_run

VARIANT = Variant("acme", "small", "high", "standard")
PLACEHOLDER = "[secret:abcdef:0123456789ab]"
REPLIES = (Reply(turn=1), Reply(turn=1), Reply(turn=2), Reply(turn=2))


def build_trial(*prompts, **fields):
    fields = {"variant": VARIANT, "original_directories": ("$LAB_WORKSPACE",)} | fields
    return TrialSpec(kind="replay", task_key="task", title="Task", prompts=prompts, start_snapshot="", **fields)


def get_error_code(trial, recording):
    try:
        require_recorded_inputs(trial, recording)
        require_recorded_route(trial, recording)
    except InvalidInputError as error:
        return error.message.code
    return None


@pytest.mark.parametrize(
    ("prompt", "recorded_prompt", "is_edited"),
    [
        ("Fix\nit.\n", "Fix\r\nit.", False),
        ("Fix $LAB_WORKSPACE/a.py.", "Fix /repo/app/a.py.", False),
        ("Read $LAB_ROOT/AGENTS.md.", "Read /repo/AGENTS.md.", False),
        ("Read $LAB_WORKSPACE/AGENTS.md.", "Read /repo/AGENTS.md.", True),
        ("Read ~/notes.md.", "Read /Users/someone/notes.md.", False),
        ("Log in with [secret:0123456789ab].", f"Log in with {PLACEHOLDER}.", False),
        ("Log in with hunter2.", f"Log in with {PLACEHOLDER}.", False),
        ("Fix $LAB_WORKSPACE/b.py.", "Fix /repo/app/a.py.", True),
        ("Delete ~/notes.md.", "Read /Users/someone/notes.md.", True),
        ("Fix it. Be brief.", "Fix it.", True),
    ],
)
def test_only_a_real_edit_of_a_recorded_prompt_is_rejected(prompt, recorded_prompt, is_edited):
    recording = build_run(prompt=recorded_prompt, replies=REPLIES, cwd="/repo/app", files=RunFiles(subdirectory="app"))
    code = get_error_code(build_trial(prompt, mode="recorded-model"), recording)
    assert code == ("variants.prompt-with-recorded-model" if is_edited else None)


@pytest.mark.parametrize(
    ("prompts", "from_step", "is_rejected"),
    [
        (("/plan", "One.", "Edited."), 2, False),
        (("/plan", "One.", "Edited."), 3, True),
        (("/plan", "Edited.", "Two."), 1, True),
    ],
)
def test_from_step_accepts_an_edit_only_after_the_played_steps(prompts, from_step, is_rejected):
    recording = build_run(
        prompts=(Prompt("One.", 1), Prompt("Two.", 2)), commands=(Command("/plan", 1, 0),), replies=REPLIES
    )
    variant = replace(VARIANT, model="large")
    trial = build_trial(*prompts, mode="from-step", from_step=from_step, system_prompt="Be brief.", variant=variant)
    assert get_error_code(trial, recording) == ("variants.prompt-in-played-steps" if is_rejected else None)


@pytest.mark.parametrize(
    ("changes", "is_rejected"), [({"effort": None}, False), ({"preset": "ptc"}, False), ({"effort": "off"}, True)]
)
def test_recorded_model_requires_the_recorded_route(changes, is_rejected):
    trial = build_trial("Fix add().", mode="recorded-model", variant=replace(VARIANT, **changes))
    code = get_error_code(trial, build_run(replies=REPLIES))
    assert code == ("variants.model-with-recorded-model" if is_rejected else None)


@pytest.mark.parametrize(
    ("trial_fields", "run_fields", "expected_code"),
    [
        ({}, {}, None),
        ({"variant": replace(VARIANT, effort=None)}, {}, None),
        ({"variant": replace(VARIANT, effort="off")}, {}, "route-replaced"),
        ({"variant": replace(VARIANT, model="large")}, {}, "route-replaced"),
        ({"variant": replace(VARIANT, model="large")}, {"replies": ()}, None),
        (
            {"variant": replace(VARIANT, model="large")},
            {"notes": (Message("capture.variant-changed", variants=["acme/small@high", "acme/large@high"]),)},
            None,
        ),
        ({"variant": replace(VARIANT, preset="ptc")}, {}, "preset-replaced"),
        ({"system_prompt": "Be brief."}, {}, None),
        ({"system_prompt": "Be verbose."}, {}, "system-prompt-not-sent"),
        ({"prompt_edited": True}, {}, None),
        ({"prompt_edited": True}, {"prompts": (Prompt("Fix something else.", 1),)}, "prompt-not-sent"),
    ],
)
def test_finished_trial_is_verified_from_its_requests(trial_fields, run_fields, expected_code):
    trial = build_trial("/plan", "Fix $LAB_WORKSPACE/a.py.", "Not reached.", **trial_fields)
    fingerprint = Fingerprint("acme", "small", "high", "standard", system_prompt_hash="hash")
    run = build_run(prompt="Fix /copy/a.py.", **{"fingerprint": fingerprint, "replies": REPLIES} | run_fields)
    captured = CapturedRun(run, {"hash": "Persona.\n\nBe brief."})
    problem = find_unapplied_change(trial, captured, lambda text: text.replace("$LAB_WORKSPACE", "/copy"))
    assert (problem and problem.code) == (expected_code and f"variants.{expected_code}")
