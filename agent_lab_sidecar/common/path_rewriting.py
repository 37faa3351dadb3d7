"""Rewrites the directory paths in recorded text for a new working copy."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any


def build_path_rewriter(old_directories: Iterable[str], new_directory: str) -> Callable[[str], str]:
    """Return a function that replaces each of `old_directories` in a text with `new_directory`."""
    return build_mapping_rewriter(dict.fromkeys(old_directories, new_directory))


def build_mapping_rewriter(new_directories: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that replaces each key of `new_directories` in a text with its value. The longest matches."""
    spellings = {
        spelling: new_directory
        for old_directory, new_directory in new_directories.items()
        for spelling in _list_spellings(old_directory.rstrip("/\\"))
        if len(spelling) > 2
    }
    if not spellings:
        return lambda text: text
    alternatives = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    # Match complete names only: /a/proj is not in /a/proj2, /a/proj.bak or /x/a/proj, and /app is not in the
    # closing tag </app>. Chinese prose has no spaces around paths.
    pattern = re.compile(rf"(?<![\w.~-])(?!(?<=<)/\w+>)(?:{alternatives})(?![.-]*\w)(?![^\x00-\x7f]+/)", re.ASCII)
    return lambda text: pattern.sub(lambda match: spellings[match[0]], text)


def _list_spellings(directory: str) -> set[str]:
    spellings = {directory, PureWindowsPath(directory).as_posix()}
    if Path.home() in Path(directory).parents:
        relative_path = Path(directory).relative_to(Path.home()).as_posix()
        spellings |= {f"{home}/{relative_path}" for home in ("~", "$HOME", "${HOME}")}
    # The escaped and quoted forms in a shell command, and in a string literal that contains such a command.
    escapes = [(r"[ '()&]", r"\\\g<0>"), (r"[ '()&]", r"\\\\\g<0>")]
    quotes = [(r"(?<=/)[^/ ]* [^/]*", rf"{quote}\g<0>{quote}") for quote in "'\""]
    return spellings | {
        re.sub(pattern, replacement, spelling) for spelling in spellings for pattern, replacement in escapes + quotes
    }


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return the decoded JSON `value` with `transform` applied to every string except keys."""
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, dict):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return value
