"""The store's directory layout, its settings and its run files."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import msgspec

from ..common.errors import InvalidInputError, NotFoundError, StoreError
from ..common.filesystem import write_atomically
from ..common.messages import Message
from ..common.text import add_label
from ..records.run import Run
from ..records.settings import Settings
from ..records.summary import RunSummary, summarize_run
from .file_signatures import get_signature
from .masking_key import load_masking_key
from .run_format import decode_run, encode_run
lazy from ..common.validation import build_decode_error
lazy from ..masking.masker import Masker

_LARGE_RUN_BYTES = 4 << 20
"""So large a file cannot be rewritten within one tick of the file clock, so its signature is stable immediately."""

_INVALID_NAME_CODES = frozendict(
    {
        "run id": "store.invalid-run-id",
        "job id": "store.invalid-job-id",
        "task key": "store.invalid-task-key",
        "check key": "store.invalid-check-key",
        "profile name": "store.invalid-profile-name",
        "hash": "store.invalid-hash",
    }
)


def get_dsh_home() -> Path:
    """Return `$DSH_HOME`, or else `~/.dsh`, as an absolute path."""
    return Path(os.environ.get("DSH_HOME", "").strip() or "~/.dsh").expanduser().absolute()


def require_safe_name(name: str, name_type: str) -> str:
    """Return `name` if it is a file name that cannot escape its directory. `name_type` selects the error message."""
    if not re.fullmatch(r"\w[\w.-]{0,199}", name):
        raise InvalidInputError(Message(_INVALID_NAME_CODES.get(name_type, "store.invalid-name"), name=repr(name)))
    return name


class Store:
    """The files under `root`. `runs_directory` and `checks_directory` may be elsewhere, such as in a repository."""

    def __init__(
        self, root: Path | None = None, runs_directory: Path | None = None, checks_directory: Path | None = None
    ) -> None:
        self.root = root or get_dsh_home() / "agent-lab"
        self.runs_directory = runs_directory or self.root / "runs"
        self.checks_directory = checks_directory or self.root / "checks"
        self.texts_directory = self.root / "texts"
        self.start_states_directory = self.root / "start-states"
        self.snapshots_directory = self.root / "snapshots"
        self.replays_directory = self.root / "replays"
        self._last_large_run: tuple[int, RunSummary] | None = None

    @cached_property
    def masker(self) -> Masker:
        """The masker with this store's key. An agent can print the key's file, so the key is masked too."""
        key = load_masking_key(self.root / "masking.key")
        return Masker.for_environment(key, self.root.parent).with_secrets([key.hex()])

    def read_settings(self) -> Settings:
        """Return the settings in settings.toml, or the defaults if that file does not exist."""
        path = self.root / "settings.toml"
        value = None
        try:
            value = msgspec.toml.decode(path.read_text("utf-8-sig"))
            return msgspec.convert(value, Settings)
        except FileNotFoundError:
            return Settings()
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise build_decode_error(error, str(path), value, Settings, Message("store.correct-setting")) from None
        except ValueError:  # Python limits the digits of an integer.
            raise InvalidInputError(add_label(path, Message("store.number-too-long"))) from None

    def is_in_working_copy(self, directory: str) -> bool:
        """Return whether `directory` is in the copy of one of this store's trials."""
        return any(map(Path(directory).is_relative_to, (self.replays_directory, self.replays_directory.resolve())))

    def get_run_path(self, run_id: str) -> Path:
        """Return the path of the run file for `run_id`."""
        return self.runs_directory / f"{require_safe_name(run_id, 'run id')}.json"

    def read_run(self, run_id: str, *, replies: bool = True) -> Run:
        """Return the run `run_id`. Reading without `replies` is faster, but such a run must not be written back."""
        path = self.get_run_path(run_id)
        try:
            return decode_run(path.read_bytes(), str(path), replies=replies)
        except FileNotFoundError:
            raise self._build_not_found_error(run_id) from None
        except OSError as error:
            raise StoreError(Message("common.read-failed", path=path, reason=error.strerror)) from None

    def write_run(self, run: Run, texts: Mapping[str, str] = frozendict()) -> None:
        """Store `run`, and its `texts` by the hashes in its fingerprint."""
        for text_hash, text in texts.items():
            if not self._get_text_path(text_hash).exists():
                write_atomically(self._get_text_path(text_hash), text.encode())
        path = self.get_run_path(run.id)
        if write_atomically(path, encode_run(run)) >= _LARGE_RUN_BYTES:
            self._last_large_run = get_signature(path), summarize_run(run)

    def read_summary(self, run_id: str) -> RunSummary:
        """Return the summary of the run `run_id`.

        Decoding a large run stalls every other request, so one that was just written is not read back.
        """
        if cached := self._last_large_run:
            signature, summary = cached
            if summary.id == run_id and signature == get_signature(self.get_run_path(run_id)):
                return summary
        return summarize_run(self.read_run(run_id))

    def remove_run(self, run_id: str) -> None:
        """Delete the run file for `run_id`."""
        try:
            self.get_run_path(run_id).unlink()
        except FileNotFoundError:
            raise self._build_not_found_error(run_id) from None

    def read_text(self, text_hash: str | None) -> str | None:
        """Return the text with `text_hash`, or None if it is not stored."""
        if text_hash and (path := self._get_text_path(text_hash)).is_file():
            return path.read_bytes().decode()
        return None

    def read_texts(self, run: Run) -> dict[str, str]:
        """Return the system prompt, the tool schemas and the instructions of `run` by their hashes."""
        hashes = run.fingerprint.list_hashes()
        return {text_hash: text for text_hash in hashes if (text := self.read_text(text_hash)) is not None}

    def _get_text_path(self, text_hash: str) -> Path:
        return self.texts_directory / f"{require_safe_name(text_hash, 'hash')}.txt"

    def _build_not_found_error(self, run_id: str) -> NotFoundError:
        return NotFoundError(Message("store.run-not-found", run_id=run_id, directory=self.runs_directory))
