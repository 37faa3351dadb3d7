import pytest

from agent_lab_sidecar.common.path_rewriting import build_path_rewriter


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/a/proj", "/copy"),
        ("cd /a/proj && cat '/a/proj/f'.", "cd /copy && cat '/copy/f'."),
        ("Look in /a/proj.", "Look in /copy."),
        ("修复/a/proj里的错误", "修复/copy里的错误"),
        ("file:///a/proj/f", "file:///copy/f"),
        ("/a/proj2/f /a/proj.bak /a/proj-old /x/a/proj /a/proj备份/f", None),
    ],
)
def test_rewriter_replaces_only_complete_directory_names(text, expected):
    assert build_path_rewriter(["/a/proj/"], "/copy")(text) == (expected or text)


def test_rewriter_replaces_windows_and_home_relative_paths(monkeypatch):
    assert build_path_rewriter([r"C:\a\proj"], r"D:\copy")(r"C:\a\proj\f C:/a/proj/f") == r"D:\copy\f D:\copy/f"
    monkeypatch.setenv("HOME", "/home/me")
    assert build_path_rewriter(["/home/me/proj"], "/copy")("~/proj/f ~/other") == "/copy/f ~/other"


def test_rewriter_ignores_the_root_directory():
    assert build_path_rewriter(["/", ""], "/copy")("a / b") == "a / b"
