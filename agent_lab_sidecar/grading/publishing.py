"""Masks stored runs again before they are compared or leave the store. More secrets may be known by then."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..capture.identifiers import (
    get_keyed_run_id,
    get_public_task_key,
    get_public_variant,
    rehash_texts,
    select_hashed_content,
)
from ..capture.run_builder import CapturedRun, mask_captured_run
from ..common.codec import decode_json, encode_json_with_codes
from ..masking.masker import Masker
from ..records.placeholders import erase_placeholders, find_key_ids
from ..records.run import Run
from ..store.store import Store


def prepare_for_publication(store: Store, masker: Masker, run: Run) -> CapturedRun:
    """Return `run` and its texts from `store`, masked by `masker`, without hashes that confirm a guessed secret."""
    run, texts, _ = mask_captured_run(CapturedRun(run, store.read_texts(run)), masker)
    run, texts = rehash_texts(run, texts)
    if find_key_ids((select_hashed_content(run, texts), run.commands)):
        run_id = get_keyed_run_id(run.id, masker)
        variant = run.variant if run_id == run.id else get_public_variant(run)
        run = replace(run, id=run_id, task_key=get_public_task_key(run), variant=variant)
        if run.replay and run.replay.baseline_id:
            run = replace(run, replay=replace(run.replay, baseline_id=get_keyed_run_id(run.replay.baseline_id, masker)))
    return CapturedRun(run, texts)


def unify_masking(store: Store, runs: Sequence[Run], masker: Masker | None = None) -> Sequence[Run]:
    """Return the `runs` of `store` masked identically, so that masking causes no difference between them.

    Without `masker`, runs that contain no placeholder are returned as stored.
    """
    if not masker and not any(map(_find_compared_key_ids, runs)):
        return runs
    masker = (masker or store.masker).with_runs(*runs)
    runs = [masker.mask_all(run) for run in runs]
    if len(set().union(*map(_find_compared_key_ids, runs))) <= 1:
        return runs
    # Placeholders made with different keys cannot be compared, so they all count as equal.
    return [
        decode_json(erase_placeholders(encode_json_with_codes(run).decode()).encode(), type(run), run.id)
        for run in runs
    ]


def _find_compared_key_ids(run: Run) -> set[bytes]:
    """Tool results dominate the size of `run`, and a substring search of them is three times as fast as encoding."""
    results = [call.result for call in run.trace if "[secret:" in call.result]
    return find_key_ids((run.prompt, run.final_text, results, [call.args for call in run.trace]))
