"""Imports the run files and checks files of another store or of a suite's output directory."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ..capture.run_builder import CapturedRun
from ..masking.masker import Masker
from ..records.run import Run
from ..store.check_files import decode_checks
from ..store.store import Store
from ..workspace.task_assignment import TaskAssigner
from .checks_import import ChecksOutcome, SourceDefinitions, import_checks
from .json_files import FileKind, capture_document, copy_evidence, read_document


class StoreImporter:
    """Imports files into `store`, masked by `masker`. `add_run` stores a run, and reports it to `assigner`."""

    def __init__(
        self, store: Store, masker: Masker, assigner: TaskAssigner, add_run: Callable[[CapturedRun], Run]
    ) -> None:
        self._store, self._masker, self._assigner, self._add_run = store, masker, assigner, add_run
        self._definitions: dict[Path, SourceDefinitions] = {}

    def import_run(self, file: Path, file_kind: FileKind, data: bytes) -> None:
        """Import the run in `data`, which is the content of `file` and has `file_kind`, with its texts and evidence."""
        source = Store(file.parent.parent)
        captured = capture_document(file_kind, data, str(file), self._masker, source.read_text)
        run = captured.run
        if source.root not in self._definitions:
            self._definitions[source.root] = SourceDefinitions(source.root)
        definition = self._definitions[source.root].add_definition(run).definition
        run = replace(run, definition=self._masker.mask_all(definition))
        copy_evidence(source, run.id, self._store, self._add_run(captured._replace(run=run)).id, self._masker)

    def import_checks(self, file: Path, *, is_approved: bool) -> tuple[str, ChecksOutcome]:
        """Import the checks in `file`, and return their task's key and the outcome. `is_approved` approves them."""
        data = read_document(file)
        original = decode_checks(data, str(file))
        source_key = original.task_key or file.stem
        task_key = self._assigner.find_checks_key(source_key, original.project)
        definitions = self._definitions.get(file.parent.parent)
        definition = original.definition or (definitions.digests_by_task.get(source_key) if definitions else None)
        content = replace(original, task_key=task_key, definition=definition)
        is_unchanged = (task_key, definition) == (source_key, original.definition)
        runs = self._assigner.list_runs(task_key)
        return task_key, import_checks(
            self._store, content, data if is_unchanged else None, runs, is_approved=is_approved
        )
