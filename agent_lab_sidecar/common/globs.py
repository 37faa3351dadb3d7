"""Matches paths against .gitignore rules and workspace globs, one directory level at a time.

The syntax is git's, except that `?` and `[...]` match one character instead of one byte. An invalid pattern matches
nothing. pathspec is not used because it disagrees with git, so snapshots would store the wrong files: `?` followed by
`!/a*` must ignore the directory a/b, and `[[:alpha:]]` must be a character class.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple

from .hashing import compute_digest

type _Matcher = Callable[[str], object]

_ANY_DIRECTORIES = "**"
_ANY_TEXT = ".*"
_METACHARACTER = re.compile(r"[*?[\\]")
_POSIX_CLASS = re.compile(r"\[:([^]]*):]")
# As in git, the classes are ASCII only, and `space` excludes the vertical tab and the form feed.
_POSIX_CLASS_RANGES = frozendict(
    alnum="a-zA-Z0-9",
    alpha="a-zA-Z",
    blank=r" \t",
    cntrl=r"\x00-\x1f\x7f",
    digit="0-9",
    graph=r"\x21-\x7e",
    lower="a-z",
    print=r"\x20-\x7e",
    punct=r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
    space=r" \t\n\r",
    upper="A-Z",
    xdigit="0-9a-fA-F",
)


class GlobRule(NamedTuple):
    """A parsed pattern, relative to the directory of its GlobSet."""

    segments: tuple[str, ...]
    """One glob per path component. `**` is never the last, and never follows another `**`."""
    is_negated: bool = False
    is_directory_only: bool = False
    matches_literally: bool = False
    """Each segment also matches the name that is equal to it."""

    def __str__(self) -> str:
        return "!" * self.is_negated + "/" + "/".join(self.segments) + "/" * self.is_directory_only

    @property
    def is_recursive(self) -> bool:
        """Whether the rule applies at every depth."""
        return self.segments[0] == _ANY_DIRECTORIES

    @property
    def anchored_segments(self) -> tuple[str, ...]:
        """The segments that remain if a leading `**` matches no directory."""
        return self.segments[1:] if self.is_recursive else self.segments

    @property
    def literal_name(self) -> str | None:
        """The first anchored segment, if it matches the name that is equal to it without a regular expression."""
        segment = self.anchored_segments[0]
        return segment if self.matches_literally or not _METACHARACTER.search(segment) else None


class GlobSet:
    """The `rules` that apply in one directory. The last rule that matches decides."""

    def __init__(self, rules: Iterable[GlobRule] = ()) -> None:
        # Of equal rules only the last has an effect. Dropping the others keeps repeated `**` from multiplying them.
        self.rules = tuple(dict.fromkeys(reversed(tuple(rules))))[::-1]
        self._children: dict[tuple[str | None, tuple[str, ...]], GlobSet] = {}

    def extend(self, text: bytes) -> GlobSet:
        """Return a new set with these rules followed by those of the .gitignore file `text`."""
        lines = os.fsdecode(text).removeprefix("\ufeff").split("\n")
        return GlobSet((*self.rules, *filter(None, map(_parse_ignore_rule, lines))))

    def to_bytes(self) -> bytes:
        """Return the rules as a .gitignore file. Only rules that were parsed from one can be represented."""
        # Parsing strips one carriage return from each line, so a rule that ends in one needs a second.
        return os.fsencode("".join(line + ("\r\n" if line[-1] == "\r" else "\n") for line in map(str, self.rules)))

    @cached_property
    def digest(self) -> bytes:
        """A short hash of the rules."""
        return compute_digest(self.to_bytes())[:12]

    def matches(self, name: str, is_directory: bool) -> bool:
        """Return whether the entry `name` of this set's directory matches."""
        for names, matcher, is_negated, is_directory_only in self._leaf_groups:
            if (is_directory or not is_directory_only) and (name in names or matcher(name)):
                return not is_negated
        return False

    def matches_path(self, path: str, is_directory: bool = False) -> bool:
        """Return whether the relative POSIX `path`, or a directory that contains it, matches."""
        *parents, name = path.split("/")
        globs = self
        for parent in parents:
            if globs.matches(parent, True):
                return True
            globs = globs.descend(parent)
        return globs.matches(name, is_directory)

    def descend(self, name: str) -> GlobSet:
        """Return the rules that apply inside the subdirectory `name`."""
        matched_segments = tuple(segment for segment, matcher in self._parent_matchers.items() if matcher(name))
        key = (name if name in self._parent_names else None, matched_segments)
        if key not in self._children:
            rules = tuple(self._iter_child_rules(name, frozenset(matched_segments)))
            self._children[key] = self if rules == self.rules else GlobSet(rules)
        return self._children[key]

    def _iter_child_rules(self, name: str, matched_segments: frozenset[str]) -> Iterator[GlobRule]:
        for rule in self.rules:
            if rule.is_recursive:
                yield rule
            segments = rule.anchored_segments
            if len(segments) > 1 and (segments[0] in matched_segments or segments[0] == name == rule.literal_name):
                yield rule._replace(segments=segments[1:])

    @cached_property
    def _parent_names(self) -> set[str | None]:
        """The literal names of the subdirectories that rules continue in."""
        return {rule.literal_name for rule in self.rules if len(rule.anchored_segments) > 1}

    @cached_property
    def _parent_matchers(self) -> dict[str, _Matcher]:
        """By segment, the matchers of the subdirectories that rules continue in."""
        segments = {rule.anchored_segments[0] for rule in self.rules if len(rule.anchored_segments) > 1}
        return {segment: _compile_segments([segment]) for segment in segments if _METACHARACTER.search(segment)}

    @cached_property
    def _leaf_groups(self) -> list[tuple[set[str | None], _Matcher, bool, bool]]:
        """The rules that end in this directory, last first. Adjacent rules with the same effect share one matcher."""
        groups = []
        leaf_rules = [rule for rule in reversed(self.rules) if len(rule.anchored_segments) == 1]
        for is_negated, group in groupby(leaf_rules, lambda rule: rule.is_negated):
            adjacent_rules = list(group)
            for is_directory_only in (False, True):
                if rules := [rule for rule in adjacent_rules if rule.is_directory_only == is_directory_only]:
                    matcher = _compile_segments(rule.anchored_segments[0] for rule in rules)
                    groups.append(({rule.literal_name for rule in rules}, matcher, is_negated, is_directory_only))
        return groups


MATCH_ALL = GlobSet([GlobRule((_ANY_DIRECTORIES, "*"))])


def normalize_relative_path(path: str) -> str | None:
    """Return `path` in normalized POSIX form, or None if it is absolute or outside the workspace."""
    normalized = posixpath.normpath(path.strip().replace("\\", "/"))
    return None if re.match(r"/|[A-Za-z]:|(?:\.\.|~)(?:/|$)", normalized) else normalized


def compile_workspace_globs(globs: Iterable[str]) -> GlobSet:
    """Compile the files, directories or `globs` of a check. Each starts at the workspace root.

    A name such as `[id].test.ts` also matches literally. A backslash is a path separator, and `!` and `#` are ordinary
    characters. A blank glob, or one outside the workspace, matches nothing.
    """
    paths = filter(None, (normalize_relative_path(glob) for glob in globs if glob.strip()))
    return GlobSet(
        GlobRule(_normalize_segments(["*"] if path == "." else path.split("/")), matches_literally=True)
        for path in paths
    )


def compile_literal_paths(paths: Iterable[str]) -> GlobSet:
    """Compile relative POSIX `paths` in which no character is special. The empty path is the root."""
    return GlobSet(GlobRule(tuple((_METACHARACTER.sub(r"\\\g<0>", path) or "*").split("/"))) for path in paths)


def compile_ignore_rules(rules: Iterable[str]) -> GlobSet:
    """Compile `rules`, each of which is a line in .gitignore syntax."""
    return GlobSet(filter(None, map(_parse_ignore_rule, rules)))


def matches_wildcard(name: str, pattern: str) -> bool:
    """Return whether `name`, which is not a path, equals or matches the shell wildcard `pattern`.

    Git's syntax would change what released patterns select, and with that which tools may run live: here `/` and `\\`
    are ordinary characters, and only `[!...]` negates.
    """
    return name == pattern or fnmatchcase(name, pattern)


def _parse_ignore_rule(line: str) -> GlobRule | None:
    """Return the rule in `line`, or None if it is blank, a comment or invalid."""
    line = line.removesuffix("\r")
    pattern = line.rstrip(" ")
    if pattern != line and (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        pattern += " "  # The first trailing space is escaped.
    body = pattern.removeprefix("!").removesuffix("/")
    if not body.strip("/") or pattern.startswith("#"):
        return None
    try:
        segments = _split_segments(body.removeprefix("/"))
    except LookupError:
        return None
    if "/" not in body:
        segments.insert(0, _ANY_DIRECTORIES)
    return GlobRule(_normalize_segments(segments), pattern.startswith("!"), pattern.endswith("/"))


def _split_segments(pattern: str) -> list[str]:
    """Split `pattern` at each slash that is not in a bracket expression. Raises LookupError if it is invalid."""
    if "[" not in pattern and "\\" not in pattern:
        return pattern.split("/")
    segments: list[list[str]] = [[]]
    for source, regex in _iter_tokens(pattern):
        if regex == "/":
            segments.append([])
        else:
            segments[-1].append(source)
    return ["".join(sources) for sources in segments]


def _normalize_segments(segments: list[str]) -> tuple[str, ...]:
    normalized: list[str] = []
    for segment in segments:
        if len(segment) < 2 or segment.strip("*"):
            normalized.append(segment)
        elif normalized[-1:] != [_ANY_DIRECTORIES]:
            normalized.append(_ANY_DIRECTORIES)
    return (*normalized, "*") if normalized[-1] == _ANY_DIRECTORIES else tuple(normalized)


def _compile_segments(segments: Iterable[str]) -> _Matcher:
    """Return a matcher for those of `segments` that have a metacharacter. The others are compared as strings."""
    regex = "|".join(_translate_segment(segment) for segment in segments if _METACHARACTER.search(segment))
    return re.compile(regex or "(?!)", re.DOTALL).fullmatch


@lru_cache(maxsize=4096)
def _translate_segment(segment: str) -> str:
    """Return the regular expression for `segment`. It matches nothing if `segment` is invalid."""
    runs: list[list[str]] = [[]]
    try:
        for _, regex in _iter_tokens(segment):
            if regex == _ANY_TEXT:
                runs.append([])
            else:
                runs[-1].append(regex)
    except LookupError:
        return "(?!)"
    first, *rest = map("".join, runs)
    # The earliest match of the text between two stars is always the best, so atomic groups can rule out backtracking.
    middle = "".join(f"(?>.*?{run})" for run in rest[:-1] if run)
    return first + middle + _ANY_TEXT + rest[-1] if rest else first


def _iter_tokens(pattern: str) -> Iterator[tuple[str, str]]:
    """Yield the source and the regular expression of each token in `pattern`. Raises LookupError if it is invalid."""
    start = 0
    while start < len(pattern):
        end = start + 1
        match pattern[start]:
            case "*":
                regex = _ANY_TEXT
            case "?":
                regex = "."
            case "[":
                regex, end = _translate_bracket_expression(pattern, end)
            case "\\":
                regex, end = re.escape(pattern[end]), end + 1
            case character:
                regex = re.escape(character)
        yield pattern[start:end], regex
        start = end


def _translate_bracket_expression(pattern: str, index: int) -> tuple[str, int]:
    """Return the regular expression and the end of the bracket expression whose contents start at `index`.

    Raises IndexError if it is not closed, and KeyError if it names an unknown class.
    """
    is_negated = pattern[index] in "!^"
    index += is_negated
    members: list[str] = []
    range_start = ""
    while pattern[index] != "]" or not members:
        if posix_class := _POSIX_CLASS.match(pattern, index):
            members.append(_POSIX_CLASS_RANGES[posix_class[1]])
            index, range_start = posix_class.end(), ""
            continue
        is_range = bool(range_start) and pattern[index] == "-" and pattern[index + 1] != "]"
        index += is_range
        index += pattern[index] == "\\"
        character = pattern[index]
        if not is_range:
            members.append(re.escape(character))
        elif range_start <= character:  # Of a reversed range, git matches only the first character.
            members.append(f"-{re.escape(character)}")
        index, range_start = index + 1, "" if is_range else character
    return f"[{'^' * is_negated}{''.join(members)}]", index + 1
