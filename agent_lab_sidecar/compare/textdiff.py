"""Line and word diffs, in bounded time and size."""

import re
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from operator import itemgetter
from typing import Literal

lazy from rapidfuzz.distance import LCSseq

from .anchors import chain_unique_matches
from .results import DiffLine, DiffSection, TextDiff

CONTEXT_LINES = 3
MAX_SECTION_LINES = 5000
MAX_LINES = 20_000
MAX_WORD_DIFF_CHARS = 400_000
_MAX_LCS_CELLS = 25_000_000

_TOKEN_PATTERN = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[ \t]+|.", re.DOTALL)

type _MatchingBlock = tuple[int, int, int]
"""A start index in A, a start index in B, and the number of equal elements from there."""


def diff_texts(a: str, b: str) -> TextDiff:
    """Return the line diff from `a` to `b`, with the changed words marked. Lines beyond the limits are only counted."""
    left, right = (text.split("\n") if text else [] for text in (a, b))
    # A trailing newline starts an empty line only if that is needed to show that the other text has none.
    if not any(left[-1:] + right[-1:]):
        left, right = left[:-1], right[:-1]
    sections: list[DiffSection] = []
    remaining_lines, remaining_chars = MAX_LINES, MAX_WORD_DIFF_CHARS

    def add_unchanged_section(i: int, j: int, length: int, *, folded: bool = False) -> None:
        nonlocal remaining_lines
        # Folded lines may use only half of `MAX_LINES`, so that they cannot displace the changes.
        line_count = min(length, MAX_SECTION_LINES, remaining_lines - folded * MAX_LINES // 2)
        lines = tuple(DiffLine("same", i + n + 1, j + n + 1, (left[i + n],)) for n in range(line_count))
        remaining_lines -= len(lines)
        if length:
            sections.append(DiffSection(folded, length, lines))

    offset_a = offset_b = 0
    for i, j, length in [*_find_matching_blocks(left, right), (len(left), len(right), 0)]:
        if changed_count := i - offset_a + j - offset_b:
            if remaining_lines <= 0:
                sections.append(DiffSection(False, len(left) - offset_a + len(right) - offset_b, ()))
                break
            removed, added = left[offset_a:i][:MAX_SECTION_LINES], right[offset_b:j][:MAX_SECTION_LINES]
            remaining_chars -= sum(map(len, removed + added)) if removed and added else 0
            removed_parts, added_parts = (
                _diff_words(removed, added) if removed and added and remaining_chars > 0 else (None, None)
            )
            lines = (
                *_iter_changed_lines("removed", offset_a, removed, removed_parts),
                *_iter_changed_lines("added", offset_b, added, added_parts),
            )
            sections.append(DiffSection(False, changed_count, lines))
            remaining_lines -= len(lines)
        offset_a, offset_b = i + length, j + length
        head_length = CONTEXT_LINES if i or j else 0
        tail_length = CONTEXT_LINES if offset_a < len(left) or offset_b < len(right) else 0
        if length > head_length + tail_length + CONTEXT_LINES:
            add_unchanged_section(i, j, head_length)
            add_unchanged_section(i + head_length, j + head_length, length - head_length - tail_length, folded=True)
            add_unchanged_section(offset_a - tail_length, offset_b - tail_length, tail_length)
        else:
            add_unchanged_section(i, j, length)
    return TextDiff(a == b, tuple(sections))


def _iter_changed_lines(
    kind: Literal["removed", "added"], offset: int, lines: list[str], parts_by_line: list[tuple[str, ...]] | None
) -> Iterator[DiffLine]:
    for number, parts in enumerate(parts_by_line or [(line,) for line in lines], offset + 1):
        yield DiffLine(kind, number, None, parts) if kind == "removed" else DiffLine(kind, None, number, parts)


def _diff_words(removed: list[str], added: list[str]) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    left, right = _TOKEN_PATTERN.findall("\n".join(removed)), _TOKEN_PATTERN.findall("\n".join(added))
    unchanged_left, unchanged_right = bytearray(len(left)), bytearray(len(right))
    for i, j, length in _find_matching_blocks(left, right):
        unchanged_left[i : i + length] = unchanged_right[j : j + length] = b"\1" * length
    return _group_tokens(left, unchanged_left), _group_tokens(right, unchanged_right)


def _group_tokens(tokens: list[str], unchanged_flags: bytearray) -> list[tuple[str, ...]]:
    """Return the `DiffLine.parts` of each line in `tokens`."""
    lines: list[list[str]] = [[""]]
    for is_unchanged, group in groupby(zip(tokens, unchanged_flags, strict=True), key=itemgetter(1)):
        for index, part in enumerate("".join(token for token, _ in group).split("\n")):
            if index:
                lines.append([""])
            if len(lines[-1]) % 2 == is_unchanged:
                lines[-1][-1] += part
            elif part:
                lines[-1].append(part)
    return [tuple(parts) for parts in lines]


def _find_matching_blocks(a: Sequence[str], b: Sequence[str]) -> list[_MatchingBlock]:
    needs_split = a != b and len(a) * len(b) > _MAX_LCS_CELLS
    split_points = chain_unique_matches(zip(a, count()), zip(b, count())) if needs_split else []
    blocks: list[_MatchingBlock] = []
    start_a = start_b = 0
    for end_a, end_b in [*split_points, (len(a), len(b))]:
        for i, j, length in _match_segment(a[start_a:end_a], b[start_b:end_b]):
            i, j = i + start_a, j + start_b
            if blocks and (blocks[-1][0] + blocks[-1][2], blocks[-1][1] + blocks[-1][2]) == (i, j):
                blocks[-1] = (*blocks[-1][:2], blocks[-1][2] + length)
            elif length:
                blocks.append((i, j, length))
        start_a, start_b = end_a, end_b
    return blocks


def _match_segment(a: Sequence[str], b: Sequence[str]) -> list[_MatchingBlock]:
    """Return the common prefix and suffix and, up to `_MAX_LCS_CELLS`, the longest common subsequence between them."""
    if a == b:
        return [(0, 0, len(a))]
    min_length = min(len(a), len(b))
    prefix_length = next((n for n in range(min_length) if a[n] != b[n]), min_length)
    max_suffix_length = min_length - prefix_length
    suffix_length = next((n for n in range(max_suffix_length) if a[-1 - n] != b[-1 - n]), max_suffix_length)
    end_a, end_b = len(a) - suffix_length, len(b) - suffix_length
    left, right = a[prefix_length:end_a], b[prefix_length:end_b]
    middle_blocks = []
    if 1 < len(left) * len(right) <= _MAX_LCS_CELLS:
        codes: dict[str, int] = {}
        left_codes, right_codes = ([codes.setdefault(value, len(codes)) for value in side] for side in (left, right))
        middle_blocks = [
            (prefix_length + block.a, prefix_length + block.b, block.size)
            for block in LCSseq.editops(left_codes, right_codes).as_matching_blocks()
        ]
    return [(0, 0, prefix_length), *middle_blocks, (end_a, end_b, suffix_length)]
