"""Restores the secrets that a trial's model or tools would otherwise get as placeholders.

A suite or an imported file can contain any placeholder, so placeholders are never looked up unconditionally. There are
two sources: a secret that the request itself contained literally, and the log of the session that is being replayed.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import msgspec
from anyio import to_thread
from msgspec.structs import replace

from ..common.codec import encode_json
from ..common.errors import InvalidInputError, NotFoundError
from ..common.messages import Message
from ..dsh.host import Host
from ..dsh.sessions import read_session
from ..masking.masker import Masker
from ..records.placeholders import PLACEHOLDER, find_key_ids, match_masked_text
from ..records.run import Run
from ..records.user_inputs import list_user_inputs
from ..store.store import Store
from .playback import list_played_replies
from .spec import TrialSpec
from .user_responses import PLAN_TOOL, QUESTION_TOOL


class TrialInput(NamedTuple):
    """A trial and its recording, with their secrets restored."""

    trial: TrialSpec
    recording: Run | None
    secrets: tuple[str, ...]
    """The restored values. The trial's own run must mask them, even if nothing else identifies them any longer."""


async def restore_secrets(store: Store, host: Host, trial: TrialSpec, recording: Run | None) -> TrialInput:
    """Return `trial` and `recording` unmasked. Raise InvalidInputError if a required secret has no source."""
    secrets = await to_thread.run_sync(_find_literal_secrets, store.masker, trial)
    trial = replace(
        trial,
        prompts=_substitute_all(trial.prompts, secrets),
        setup=_substitute_all(trial.setup, secrets),
        system_prompt=trial.system_prompt and _substitute_all([trial.system_prompt], secrets)[0],
    )
    restored = TrialInput(trial, recording, tuple(secrets.values()))
    if trial.baseline_id and trial.baseline_session and find_key_ids((trial.prompts, recording)):
        with suppress(NotFoundError):
            baseline = await to_thread.run_sync(store.read_run, trial.baseline_id)
            original = (await read_session(host, trial.baseline_session)).run
            restored = await to_thread.run_sync(_restore_from_log, restored, baseline, original)
    for error_code, texts in _list_required_texts(restored.trial, restored.recording):
        if match := PLACEHOLDER.search("\n".join(texts)):
            raise InvalidInputError(
                Message(error_code, title=repr(trial.title), placeholder=match[0]),
                Message("trials.replay-with-session-log" if trial.baseline_id else "trials.use-test-secret"),
            )
    return restored


def mask_literal_secrets(masker: Masker, trial: TrialSpec) -> TrialSpec:
    """Return `trial` with the secrets in its texts masked and listed, so that it can be stored or sent."""
    texts = trial.prompts, trial.setup, trial.system_prompt
    prompts, setup, system_prompt = masked = masker.without_key().mask_all(texts)
    before, after = (set(PLACEHOLDER.findall(encode_json(version).decode())) for version in (texts, masked))
    literal_secrets = tuple(sorted(after - before))
    return replace(trial, prompts=prompts, setup=setup, system_prompt=system_prompt, literal_secrets=literal_secrets)


def _find_literal_secrets(masker: Masker, trial: TrialSpec) -> dict[str, str]:
    """After a restart, or on a worker, only those in the environment or a key file are found."""
    return (
        masker.with_workspaces(*trial.original_directories).find_secrets(trial.literal_secrets)
        if trial.literal_secrets
        else {}
    )


def _restore_from_log(masked: TrialInput, baseline: Run, original: Run) -> TrialInput:
    """Return `masked` unchanged unless all that the trial uses of `baseline` is what the `original` session did."""
    trial, recording, _ = masked
    masked_prompts = [prompt.text for prompt in list_user_inputs(baseline.prompts, baseline.commands)]
    original_inputs = list_user_inputs(original.prompts, original.commands if baseline.commands else ())
    prompts = [prompt.text for prompt in original_inputs[: len(masked_prompts)]]
    restored_recording = recording and _copy_original_texts(recording, original)
    prompt_secrets = _match_values([(masked_prompts, prompts)])
    recording_secrets: dict[str, str] | None = {}
    if recording and restored_recording:
        masked_parts, parts = ((*run.trace, *run.replies) for run in (recording, restored_recording))
        recording_secrets = _match_values(zip(masked_parts, parts, strict=True))
    if prompt_secrets is None or recording_secrets is None or (recording and not restored_recording):
        return masked
    originals = dict(zip(masked_prompts, prompts, strict=True))
    # An edited prompt keeps the placeholders of the baseline's prompts.
    restored_prompts = (originals.get(text) or _substitute_all([text], prompt_secrets)[0] for text in trial.prompts)
    secrets = (*masked.secrets, *prompt_secrets.values(), *recording_secrets.values())
    return TrialInput(replace(trial, prompts=tuple(restored_prompts)), restored_recording, secrets)


def _copy_original_texts(recording: Run, original: Run) -> Run | None:
    """Return `recording` with the texts of `original`, or None if one of its calls or replies is missing."""
    calls = {(call.call_id, call.name): call for call in original.trace}
    get_position = attrgetter("agent", "turn", "step", "timestamp_ms")
    replies = {get_position(reply): reply for reply in original.replies}
    try:
        sources = [calls[call.call_id, call.name] for call in recording.trace]
        restored_replies = tuple(replies[get_position(reply)] for reply in recording.replies)
    except KeyError:
        return None
    trace = tuple(
        # A call that was still running when the run was recorded has no result.
        replace(call, args=source.args, result=call.result and source.result)
        for call, source in zip(recording.trace, sources, strict=True)
    )
    return replace(recording, trace=trace, replies=restored_replies)


def _match_values(pairs: Iterable[tuple[object, object]]) -> dict[str, str] | None:
    """Return the secrets by placeholder, or None unless each masked value matches its original."""
    secrets = {}
    for masked, original in pairs:
        if (escaped_secrets := match_masked_text(encode_json(masked).decode(), encode_json(original).decode())) is None:
            return None
        for placeholder, escaped in escaped_secrets.items():
            with suppress(msgspec.DecodeError):
                secrets[placeholder] = msgspec.json.decode(f'"{escaped}"', type=str)
    return secrets


def _list_required_texts(trial: TrialSpec, recording: Run | None) -> Iterator[tuple[str, Collection[str]]]:
    """Yield the texts that must not contain a placeholder, each group with the code of its error message."""
    calls_model = trial.mode != "recorded-model"
    yield "trials.secret-in-setup", trial.setup
    yield "trials.secret-in-system-prompt", [trial.system_prompt or ""]
    yield "trials.secret-in-prompt", trial.prompts if calls_model else ()
    if recording:
        replies = list_played_replies(recording, trial.from_step) if trial.mode != "live" else []
        played_call_ids = {call_id for reply in replies for call_id in reply.calls}
        played_calls = [call for call in recording.trace if call.call_id in played_call_ids]
        texts = [encode_json(call.args).decode() for call in played_calls]
        if calls_model:
            texts += [reply.text + reply.reasoning for reply in replies]
            texts += [
                call.result
                for call in recording.trace
                if call.name in (*trial.recorded_tools, QUESTION_TOOL, PLAN_TOOL)
            ]
        yield "trials.secret-in-recording", texts


def _substitute_all(texts: Iterable[str], secrets: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(PLACEHOLDER.sub(lambda match: secrets.get(match[0], match[0]), text) for text in texts)
