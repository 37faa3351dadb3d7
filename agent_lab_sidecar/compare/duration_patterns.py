"""Removes the durations that test runners and builds report. Any other, such as "retrying in 30s", is behaviour."""

import re

_DURATION = r"(?:\d{1,3}m ?)?\d[\d.]{0,12} ?(?:[mµn]?s|sec(?:ond)?s?)\b"
_END_WORDS = "passed|failed|skipped|errors?|warnings?|deselected|ran|finished|done|built|compiled|completed?|successful"
_MAX_LINE_CHARS = 500

_PREFILTER_PATTERN = re.compile(r"\d(?: ?[mµn]?s(?:ec(?:ond)?s?)?\b|:\d\d:)")
_REPLACEMENT_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # pytest pads its last line to a fixed width, so the padding varies with the time.
        (rf"^=+ (.* in ){_DURATION}(?: \([\d:]+\))? =+$", r"=== \1<time> ==="),
        # pytest -q, unittest, cargo, RSpec, Gradle, npm, bundlers
        (
            rf"(?i)(\b(?:{_END_WORDS}|packages?)\b(?:(?!retry|again|expir|time).){{0,100}}? in )"
            rf"{_DURATION}(?: \([\d:]+\))?",
            r"\1<time>",
        ),
        # One test in Jest, Mocha, Vitest, node:test or Go. Some print a time only when the test was slow.
        (rf"^(\s*(?:[✓✔✕✖√×]|--- (?:PASS|FAIL|SKIP):|PASS |FAIL |\d+ passing).*?) \(?{_DURATION}\)?$", r"\1"),
        # Their totals, Maven's, and the shell's `time`
        (rf"^((?:ok|FAIL)\s+\S+\t|(?:real|user|sys)\t|\[INFO\] Total time: +){_DURATION}", r"\1<time>"),
        # Playwright, Bun
        (rf"^(\s*\d+ passed \(|Ran \d+ tests? across .*\[|\d+ tests? in ){_DURATION}", r"\1<time>"),
        # Surefire, dotnet
        (rf"(Tests run: .*Time elapsed: |Passed: .*Duration: ){_DURATION}", r"\1<time>"),
        # Jest, Vitest and node:test totals
        (rf"^(Time:  | +Duration ) *{_DURATION}.*", r"\1<time>"),
        (r"^( +Start at +)[\d:]+$|^(.{0,8}duration_ms:? )[\d.]+$", r"\1\2<time>"),
    )
]


def _may_contain_duration(text: str) -> bool:
    return "duration_ms" in text or _PREFILTER_PATTERN.search(text) is not None


def normalize_durations(text: str) -> str:
    """Return `text` with each reported duration removed or replaced with `<time>`."""
    if not _may_contain_duration(text):
        return text
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if len(line) <= _MAX_LINE_CHARS and _may_contain_duration(line):
            for pattern, replacement in _REPLACEMENT_RULES:
                if pattern.search(line):
                    lines[index] = pattern.sub(replacement, line)
                    break
    return "\n".join(lines)
