from hypothesis import given
from hypothesis import strategies as st

from agent_lab_sidecar.compare.textdiff import MAX_LINES, diff_texts
from tests.compare.helpers import get_diff_side, list_changed_parts

texts = st.lists(st.text("ab 中\r😀", max_size=4), max_size=25).map("\n".join)


@given(texts, texts)
def test_diff_reconstructs_both_texts(a, b):
    diff = diff_texts(a, b)
    suffix = "\n" if all(text.endswith("\n") for text in (a, b) if text) else ""
    assert (get_diff_side(diff, "removed"), get_diff_side(diff, "added")) == (
        a.removesuffix(suffix),
        b.removesuffix(suffix),
    )
    assert diff.same == (a == b) == (not list_changed_parts(diff))
    line_numbers = [line.b for section in diff.sections for line in section.lines if line.b]
    assert line_numbers == list(range(1, len(line_numbers) + 1))


def test_trailing_newline_is_a_line_only_if_one_text_has_none():
    assert sum(section.count for section in diff_texts("a\nb\n", "a\nc\n").sections) == 3
    assert list_changed_parts(diff_texts("", "a\n")) == [("added", ("a",))]
    assert list_changed_parts(diff_texts("a", "a\n")) == [("added", ("",))]


def test_changed_words_are_at_odd_indexes():
    assert list_changed_parts(diff_texts("return a - b", "return a + b")) == [
        ("removed", ("return a ", "-", " b")),
        ("added", ("return a ", "+", " b")),
    ]
    assert list_changed_parts(diff_texts("测试通过", "测试失败"))[1] == ("added", ("测试", "失败"))


def test_unchanged_lines_outside_context_are_folded():
    lines = [f"line {number}" for number in range(100)]
    diff = diff_texts("\n".join(lines), "\n".join([*lines[:50], "new", *lines[50:]]))
    layout = [(section.folded, section.count) for section in diff.sections]
    assert layout == [(True, 47), (False, 3), (False, 1), (False, 3), (True, 47)]


def test_large_diff_includes_changes_and_omits_unchanged_lines():
    lines = [f"line {number}" for number in range(100_000)]
    changed_lines = ["first", *lines[1:60_000], *lines[60_001:], "last"]
    diff = diff_texts("\n".join(lines), "\n".join(changed_lines))
    assert ["".join(parts) for _, parts in list_changed_parts(diff)] == ["line 0", "first", "line 60000", "last"]
    assert sum(len(section.lines) for section in diff.sections) <= MAX_LINES
    assert sum(section.count for section in diff.sections) == 100_002


def test_large_rewrite_counts_omitted_lines():
    diff = diff_texts("a\nb\n" * 50_000, "c\nd\n" * 50_000)
    assert diff.sections[0].count == 200_000
    assert 0 < len(diff.sections[0].lines) <= MAX_LINES


def test_word_diff_finds_one_change_in_long_line():
    line = " ".join(map(str, range(20_000)))
    (_, old), (_, new) = list_changed_parts(diff_texts(line, line.replace(" 7777 ", " x ")))
    assert (old[1], new[1]) == ("7777", "x")
