"""Rejects a change to a model's input that a trial would answer with a recorded reply, so that it has no effect."""

import re
from pathlib import PurePath

from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..common.path_rewriting import build_mapping_rewriter
from ..records.keys import Variant, join_prompts
from ..records.placeholders import match_masked_text
from ..records.run import Run
from ..records.user_inputs import list_user_inputs
from ..workspace.paths import ROOT_VARIABLE, list_roots
from .playback import list_played_replies
from .routes import format_route, matches_route
from .spec import TrialSpec

_PORTABLE_DIRECTORY = re.compile(r"(?<![\w~])~(?![\w~])|\$TMPDIR")
"""`promote` writes these in place of directories of the machine that made the recording."""
_WILDCARD = "[secret:000000000000]"


def require_recorded_inputs(trial: TrialSpec, recording: Run) -> None:
    """Raise InvalidInputError if `trial` changes a prompt or system prompt that only `recording` would answer."""
    if trial.mode == "live":
        return
    recorded_system_prompt = recording.replay.system_prompt if recording.replay else None
    if (
        trial.mode == "recorded-model"
        and trial.system_prompt
        and not _matches_recorded_text(trial.system_prompt, recorded_system_prompt or "", trial, recording)
    ):
        raise InvalidInputError(Message("variants.system-prompt-with-recorded-model"), setting="systemPrompt")
    played_turns = [reply.turn for reply in list_played_replies(recording, trial.from_step) if not reply.agent]
    recorded_inputs = list_user_inputs(recording.prompts, recording.commands)
    for number, (text, recorded) in enumerate(zip(trial.prompts, recorded_inputs, strict=False), 1):
        if _matches_recorded_text(text, recorded.text, trial, recording):
            continue
        if trial.mode == "recorded-model":
            message = Message("variants.prompt-with-recorded-model", number=number, run_id=recording.id)
            raise InvalidInputError(message, setting="prompt")
        if any(turn >= recorded.turn for turn in played_turns):
            message = Message("variants.prompt-in-played-steps", number=number, from_step=trial.from_step)
            raise InvalidInputError(message, setting="prompt")


def require_recorded_route(trial: TrialSpec, recording: Run) -> None:
    """Raise InvalidInputError if `trial` calls no model, but names another model or effort than `recording`."""
    if trial.mode == "recorded-model" and not matches_route(trial.variant, Variant.parse(recording.variant)):
        message = Message("variants.model-with-recorded-model", route=format_route(trial.variant), run_id=recording.id)
        raise InvalidInputError(message, setting="model")


def _matches_recorded_text(text: str, recorded_text: str, trial: TrialSpec, recording: Run) -> bool:
    """Ignore line endings, masking, and where the workspace and the home directory are."""
    origin = recording.replay.copy.origin if recording.replay else None
    subdirectory = recording.files.subdirectory
    original_directory = origin and str(PurePath(origin, subdirectory))
    directories = list(filter(None, (*trial.original_directories, recording.session.cwd, original_directory)))
    roots = [*list_roots(directories, subdirectory), ROOT_VARIABLE]
    normalize_paths = build_mapping_rewriter(
        dict.fromkeys(roots, "<root>" if subdirectory else "<cwd>") | dict.fromkeys(directories, "<cwd>")
    )
    text, recorded_text = (normalize_paths(join_prompts([version])) for version in (text, recorded_text))
    return (
        match_masked_text(_PORTABLE_DIRECTORY.sub(_WILDCARD, text), recorded_text) is not None
        or match_masked_text(recorded_text, text) is not None
    )
