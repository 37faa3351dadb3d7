"""Replaces the directories of this machine with placeholders in the texts and runs that a suite stores."""

import re
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..common.codec import encode_indented, encode_json
from ..common.path_rewriting import build_mapping_rewriter, build_path_rewriter, map_strings
from ..grading.publishing import prepare_for_publication
from ..masking.masker import Masker
from ..records.files import RunFiles
from ..records.run import Run
from ..replay.trial_builder import list_working_directories
from ..store.store import Store
from ..workspace.paths import ROOT_VARIABLE, list_roots
from .format import WORKSPACE_VARIABLE

type TextRewriter = Callable[[str], str]

_SPILL_PARENT = re.compile(r"""(?<![^\s"'`(=<>])(?:[A-Za-z]:)?[/\\][^\s"'`(]{0,300}?(?=dsh-(?:spill|subprocess)-)""")


def build_portable_rewriter(run: Run, mask: TextRewriter = str) -> TextRewriter:
    """Return a function that applies `mask`, and replaces the directories of `run` and the home with placeholders."""
    directories = list_working_directories(run)
    roots = list_roots(directories, run.files.subdirectory)
    replace_workspace = build_mapping_rewriter(
        dict.fromkeys(roots, ROOT_VARIABLE) | dict.fromkeys(directories, WORKSPACE_VARIABLE)
    )
    replace_home = build_path_rewriter([str(Path.home())], "~")

    def make_portable(text: str) -> str:
        if "dsh-s" in text:
            text = _SPILL_PARENT.sub("$TMPDIR/", text)
        return replace_home(replace_workspace(mask(text)))

    return make_portable


def make_root_relative(text: str, subdirectory: str) -> str:
    """Return `text` with the root's placeholder replaced by its path from the working directory `subdirectory`."""
    return text.replace(ROOT_VARIABLE, "/".join(".." for _ in Path(subdirectory).parts) or ".")


def export_run(store: Store, run: Run, masker: Masker) -> tuple[str, bytes]:
    """Return the id and the file content of `run` in `store`, masked by `masker`, in their publishable form."""
    run = prepare_for_publication(store, masker, run).run
    document = msgspec.json.decode(encode_json(replace(run, files=RunFiles(), replay=None)))
    return run.id, encode_indented(map_strings(document, build_portable_rewriter(run)))
