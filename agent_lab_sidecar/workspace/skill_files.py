"""Reads the bodies of the skills that a session was offered. Its log has only those that the agent loaded."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..capture.instructions import InstructionTexts, add_instructions
from ..capture.run_builder import CapturedRun
from ..common.errors import InvalidInputError, LabError
from ..records.run import Instruction, Run
from ..snapshots.database import open_database
from ..snapshots.path_resolution import resolve_path
from ..snapshots.tree import Entry, EntryKind, load_snapshot, read_entries
from ..store.store import Store

_PROJECT_ROOTS = (".dsh/skills", ".agents/skills")
_FRONTMATTER = re.compile(r"---\r?\n(.*?)^---\r?$(.*)", re.DOTALL | re.MULTILINE)
_NAME = re.compile(r"""^name:\s*["']?([\w-]+)""", re.MULTILINE)
_MAX_FILE_BYTES = 1 << 20


def complete_instructions(store: Store, captured: CapturedRun) -> CapturedRun:
    """Return `captured` with the skill bodies that it lacks, unmasked, and without instructions that its agent wrote.

    The bodies come from the run's start snapshot in `store`, and from the home directories if they have not changed
    since the session began. Without that snapshot the session may be another machine's, so none is read.
    """
    run = captured.run
    if not run.fingerprint.instructions or not run.files.start:
        return captured
    changed_paths = [f"/{change.path}" for change in run.files.changes or ()]
    instructions = tuple(item for item in run.fingerprint.instructions if not _is_changed(item, changed_paths))
    missing_names = {item.name for item in instructions if item.kind == "skill-description"}
    missing_names -= {item.name for item in instructions if item.kind == "skill"}
    bodies: InstructionTexts = {}
    with suppress(LabError):
        files = (*_iter_project_files(store, run.files.start), *_iter_home_files(store, run)) if missing_names else ()
        for data, is_unchanged in files:
            parts = _FRONTMATTER.match(data.decode("utf-8-sig", "replace"))
            if parts and (name := _NAME.search(parts[1])) and name[1] in missing_names:
                missing_names.remove(name[1])
                if is_unchanged:
                    bodies["skill", name[1]] = parts[2]
    run = replace(run, fingerprint=replace(run.fingerprint, instructions=instructions))
    run, texts = add_instructions(run, captured.texts, bodies)
    return captured._replace(run=run, texts={key: texts[key] for key in run.fingerprint.list_hashes() if key in texts})


def _is_changed(instruction: Instruction, changed_paths: list[str]) -> bool:
    """Return whether the agent may have changed `instruction` before it was loaded."""
    name = instruction.name
    suffixes = {"nested-file": (f"/{name}",), "skill": (f"/skills/{name}/SKILL.md", f"/skills/{name}.md")}
    return any(path.endswith(suffixes.get(instruction.kind, ())) for path in changed_paths)


def _iter_project_files(store: Store, snapshot_id: str) -> Iterator[tuple[bytes, bool]]:
    """Yield the skill files in the order of DSH's precedence, as `_iter_home_files` does."""
    with open_database(store) as database:
        snapshot = load_snapshot(database, snapshot_id)
        snapshot = replace(snapshot, subdirectory=b"")

        def find_entry(path: str, kind: EntryKind) -> Entry | None:
            with suppress(InvalidInputError):  # A symlink that leaves the snapshot.
                entry = resolve_path(database, snapshot, path).entry
                return entry if entry and entry.kind == kind else None
            return None

        for root in _PROJECT_ROOTS:
            directory = find_entry(root, "folder")
            for child in read_entries(database, directory.content) if directory else ():
                file = find_entry(f"{root}/{_get_skill_path(os.fsdecode(child.name))}", "file")
                if file and file.size <= _MAX_FILE_BYTES:
                    yield database.read_content(file.content), True


def _iter_home_files(store: Store, run: Run) -> Iterator[tuple[bytes, bool]]:
    """Yield the content of each skill file, and whether it is unchanged since `run` began."""
    agents_home = Path(os.environ.get("DSH_AGENTS_HOME", "").strip() or "~/.agents").expanduser()
    for root in (store.root.parent / "skills", agents_home / "skills"):
        for child in sorted(root.glob("*")):
            with suppress(OSError):
                path = root / _get_skill_path(child.name)
                if path.is_file() and (status := path.stat()).st_size <= _MAX_FILE_BYTES:
                    yield path.read_bytes(), max(status.st_mtime, status.st_ctime) * 1000 <= run.session.created_at


def _get_skill_path(entry_name: str) -> str:
    return entry_name if entry_name.endswith(".md") else f"{entry_name}/SKILL.md"
