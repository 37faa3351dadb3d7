"""Digests of user edits, which are equal whenever the edits are, whatever their snapshots."""

import stat

from ..common.codec import encode_msgpack
from ..common.hashing import compute_hex_digest
from ..records.files import UserEdit
from ..snapshots.changes import iter_edited_entries
from ..snapshots.database import open_database
from ..snapshots.tree import Entry
from ..store.store import Store


def compute_edit_digest(store: Store, edit: UserEdit) -> str:
    """Return the digest of `edit`, whose snapshots are in `store`. It can confirm a guess of a file's content.

    It covers the prompt index, changed files, staged paths and installed packages, and is empty if there are none.
    """
    with open_database(store) as database:
        rows = sorted(
            (change.path, _describe_entry(change.old), _describe_entry(change.new))
            for change in iter_edited_entries(database, edit)
        )
    changes = rows, edit.staged_changes, edit.installations
    return compute_hex_digest(encode_msgpack((edit.prompt_index, changes)))[:16] if any(changes) else ""


def _describe_entry(entry: Entry | None) -> tuple[str, bytes, bool]:
    return (entry.kind, entry.content, bool(entry.mode & stat.S_IXUSR)) if entry else ("", b"", False)
