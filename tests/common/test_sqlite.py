import sqlite3
import stat
from contextlib import closing
from pathlib import PureWindowsPath

import pytest

from agent_lab_sidecar.common.sqlite import _format_uri, open_connection


def test_database_is_created_private_at_a_path_with_uri_characters(tmp_path):
    path = tmp_path / "a b?mode=ro#%41 中" / "data.db"
    with closing(open_connection(path, create=True)) as connection:
        connection.execute("CREATE TABLE t (x)")

    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_size > 0) == (0o600, True)


def test_missing_database_is_not_created_unless_requested(tmp_path):
    with pytest.raises(sqlite3.OperationalError):
        open_connection(tmp_path / "data.db", create=False)

    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("path", "expected"),
    [(r"C:\a b\x.db", "file:///C:/a%20b/x.db"), (r"\\server\share\x.db", "file:////server/share/x.db")],
)
def test_windows_uri_has_an_empty_authority(path, expected):
    assert _format_uri(PureWindowsPath(path)) == expected
