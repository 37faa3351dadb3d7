"""Replaces a masked run's identifiers that hash unmasked text, because they could confirm a guessed secret."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from ..common.hashing import compute_hex_digest
from ..masking.masker import Masker
from ..records.keys import compute_task_key
from ..records.placeholders import erase_placeholders, has_placeholder
from ..records.project import list_project_keys
from ..records.run import Run
from ..records.task_identity import get_task_identity


def get_keyed_run_id(run_id: str, masker: Masker) -> str:
    """Return the content id `run_id` keyed with the key of `masker`. Any other id is returned unchanged."""
    return f"run-{masker.compute_digest(run_id)[:18]}" if re.fullmatch(r"run-[0-9a-f]{16}", run_id) else run_id


def select_hashed_content(run: Run, texts: Mapping[str, str]) -> tuple[Run, list[str | None]]:
    """Return the parts of `run` and its `texts` in which a secret makes the run's id keyed."""
    fingerprint = replace(run.fingerprint, instructions=None)
    prompt = run.prompt if run.prompts or not run.commands else ""
    content = replace(run, fingerprint=fingerprint, prompt=prompt, commands=(), project=None, definition=None)
    return content, [texts.get(text_hash) for text_hash in fingerprint.list_hashes()]


def get_public_task_key(run: Run) -> str:
    """Return a task key for the masked `run` that depends on no secret. A suite's keys do not hash the prompt."""
    identity = get_task_identity(run)
    if not has_placeholder(identity) or (run.replay and run.replay.kind == "suite"):
        return run.task_key
    working_copy = run.replay.copy if run.replay else None
    prompt_key = compute_task_key(
        erase_placeholders(identity.replace(working_copy.path, working_copy.origin or "") if working_copy else identity)
    )
    return run.task_key if run.task_key in list_project_keys(prompt_key, run.project) else prompt_key


def get_public_variant(run: Run) -> str:
    """Return the variant key of a `run` whose labels were computed before its secrets were known."""
    variant = run.variant
    for label, text in (("prompt", run.prompt), ("system", run.replay.system_prompt if run.replay else None)):
        if text and has_placeholder(text):
            variant = re.sub(
                rf"(?<=\+{label}-)[0-9a-f]{{6}}", compute_hex_digest(erase_placeholders(text))[:6], variant
            )
    return variant


def rehash_texts(run: Run, texts: Mapping[str, str]) -> tuple[Run, dict[str, str]]:
    """Return `run` and its masked `texts`, with a secret-independent hash for each text that has a placeholder."""
    new_hashes = {
        text_hash: compute_hex_digest(erase_placeholders(text))
        for text_hash, text in texts.items()
        if has_placeholder(text)
    }
    tools_hash, prompt_hash = run.fingerprint.tools_hash, run.fingerprint.system_prompt_hash
    instructions = run.fingerprint.instructions
    fingerprint = replace(
        run.fingerprint,
        tools_hash=new_hashes.get(tools_hash or "", tools_hash),
        system_prompt_hash=new_hashes.get(prompt_hash or "", prompt_hash),
        instructions=instructions
        and tuple(replace(item, text_hash=new_hashes.get(item.text_hash, item.text_hash)) for item in instructions),
    )
    return replace(run, fingerprint=fingerprint), {
        new_hashes.get(text_hash, text_hash): text for text_hash, text in texts.items()
    }
