"""Encodes and decodes run files.

A message is stored as its English text. The optional last key, `messages`, lists the code and the parameters of each
text that has them. Earlier releases ignore that key, and a run is complete without it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple, replace

from ..common.codec import decode_json, decode_message, encode_item_per_line, encode_json_with_codes
from ..common.errors import InvalidInputError, StoreError
from ..common.messages import TEXT_CODE, Message
from ..records.run import FORMAT_VERSION, Reply, Run
from ..records.v05_messages import migrate_snapshot_problem
lazy from ..capture.v04_run import read_v04_run


class _Versions(msgspec.Struct):
    format: int | None = None
    legacy_schema: int | None = msgspec.field(default=None, name="schemaVersion")


class _RunFile(Run, frozen=True, kw_only=True):
    messages: msgspec.Raw = msgspec.Raw()


class _RunFileWithoutReplies(_RunFile, frozen=True, kw_only=True):
    replies: tuple[Reply, ...] = msgspec.field(default=(), name="no such key")


def encode_run(run: Run) -> Iterator[bytes]:
    """Return the run file for `run`, in chunks."""
    fields = dict(zip(Run.__struct_encode_fields__, astuple(run), strict=True))
    texts = (*run.notes, run.files.problem, *((*run.replay.copy.notes, run.replay.problem) if run.replay else ()))
    if messages := dict.fromkeys(text for text in texts if isinstance(text, Message) and text.code != TEXT_CODE):
        fields["messages"] = msgspec.Raw(b"[\n  %b\n ]" % b",\n  ".join(map(encode_json_with_codes, messages)))
    return encode_item_per_line(fields)


def decode_run(data: bytes, source: str, *, replies: bool = True) -> Run:
    """Return the run in `data`, a run file of any release. `source` names the file in the StoreError.

    Without `replies`, the model's replies may be omitted, which is faster.
    """
    file_type = _RunFile if replies else _RunFileWithoutReplies
    # Reading the format first would take a second pass over every valid file.
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        run_file = msgspec.json.decode(data, type=file_type, dec_hook=decode_message)
        if run_file.format == FORMAT_VERSION:
            return _restore_messages(run_file)
    try:
        try:
            return _decode_any_format(data, source)
        except InvalidInputError:
            if not (stripped := _strip_messages(data)):
                raise
            return _decode_any_format(stripped, source)
    except InvalidInputError as error:
        raise StoreError(error.message, Message("store.restore-run-file")) from None


def _decode_any_format(data: bytes, source: str) -> Run:
    versions: _Versions = decode_json(data, _Versions, source)
    if versions.format is not None and versions.format > FORMAT_VERSION:
        raise StoreError(Message("common.newer-format", path=source, format_version=versions.format))
    if versions.format is None and versions.legacy_schema is not None:
        return read_v04_run(data, source)
    return _restore_messages(decode_json(data, _RunFile, source))


def _strip_messages(data: bytes) -> bytes | None:
    """Return `data` without `messages`, whose value may not even be JSON. Return None if that could lose a field."""
    head, _, tail = data.rpartition(b',\n "messages": ')
    return head + b"}" if b'\n "replies": ' in head and b'\n "' not in tail else None


def _restore_messages(run_file: _RunFile) -> Run:
    """Return the run in `run_file` with its codes. They are matched by text, so an edited text loses its code."""
    fields = asdict(run_file)
    messages = _decode_messages(fields.pop("messages"))
    if problem := run_file.files.problem:
        fields["files"] = replace(run_file.files, problem=messages.get(problem) or migrate_snapshot_problem(problem))
    if messages:
        fields["notes"] = tuple(messages.get(note, note) for note in run_file.notes)
        if replay := run_file.replay:
            notes = tuple(messages.get(note, note) for note in replay.copy.notes)
            problem = replay.problem and messages.get(replay.problem, replay.problem)
            fields["replay"] = replace(replay, copy=replace(replay.copy, notes=notes), problem=problem)
    return Run(**fields)


def _decode_messages(data: msgspec.Raw) -> dict[str, Message]:
    """Return the valid entries of `data` by their text."""
    messages: dict[str, Message] = {}
    if data:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            for entry in msgspec.json.decode(data, type=list[Any]):
                with suppress(TypeError, ValueError):
                    if (message := Message.from_json(entry)).code != TEXT_CODE:
                        messages[message] = message
    return messages
