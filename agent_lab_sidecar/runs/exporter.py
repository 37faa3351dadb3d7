"""Exports a stored run for other tools."""

from ..capture.atif_export import encode_atif
from ..grading.publishing import prepare_for_publication
from ..store.store import Store


def export_run(store: Store, run_id: str) -> bytes:
    """Return the run `run_id` as the JSON of an ATIF v1.8 trajectory."""
    run, texts, _ = prepare_for_publication(store, store.masker, store.read_run(run_id))
    return encode_atif(run, lambda text_hash: texts.get(text_hash or ""))
