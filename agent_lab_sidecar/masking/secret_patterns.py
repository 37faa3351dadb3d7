"""Regular expressions that detect secrets by their format or their context."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

lazy import re2  # Most commands that load this module mask nothing.

# Default and example values, which are common in ordinary text.
DUMMY_VALUE = (
    r"(?i:(?:my|your)?[_-]?(?:pass|passwd|password|secret|token)|admin|changeme|default|development|disabled|example"
    r"|guest|minioadmin|mysql|optional|placeholder|postgres|production|redacted|required|root|test|undefined|user)"
)
# A token starts at a word boundary, or after a JSON, URL or ANSI escape sequence.
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=[\[;]\dm)|(?<=[\[;]\d\dm))"
# Sequences of digits and letters that are unusual in identifiers.
_MIXED_ALPHANUMERICS = r"\d[A-Za-z]{1,30}\d{1,30}[A-Za-z]{1,30}\d|[A-Za-z]-?\d{6}|\d{6}[A-Za-z]|\d[A-Z]{2,9}/"
_RANDOM_LOOKAHEAD = rf"(?=[\w+/.~-]{{0,40}}?(?:{_MIXED_ALPHANUMERICS}))"
_URL_LOGIN = rf"://[\w.%+-]{{0,64}}:(?![$%*]|{DUMMY_VALUE}@)([\w.~%!$&*+=^-]{{6,200}})@"
# A value whose context identifies it as a secret need not look random. It must not be a NAME_IN_CAPITALS.
_CREDENTIAL_VALUE = r"(?![A-Z]++_[A-Z_]++\b|(?i:your)[_-])([\w.~+/-]{15,}[\w~+/-]=*)"
_QUERY_PARAMETER = r"[?&](?i:api[_-]?key|access_token|token)="
_QUOTES = r"""[\\"' ]"""
_LINE_BREAK = r"""(?>(?:\s|\\+[rn]|\d{1,6}:|["',+]){1,200})"""
_KEY_END = "-----END [A-Z ]{11,40}-----"
_KEY_LINE = (
    rf"{_LINE_BREAK}(?:[A-Za-z0-9+/=]{{16,}}+|[A-Za-z0-9+/=]{{4,}}+(?={_LINE_BREAK}{_KEY_END})"
    r"|(?:Proc-Type|DEK-Info|Version|Comment): [\w,.-]+)"
)
_SECRET_ASSIGNMENT = (
    rf"(?i:(?:api|access|secret|private|app|auth)[_-]?key|[?&]key|(?<!key)token|secret|password){_QUOTES}{{0,4}}[=:]"
    rf"{_QUOTES}{{0,5}}{_RANDOM_LOOKAHEAD}([\w+/~-]{{16,4096}}+(?>(?:\.[\w-]{{12,}}+)*)=*+)(?![(\[]|\.\w)"
)
UNKEYED_PLACEHOLDER = r"\[secret:[0-9a-f]{12}\]"
_MAX_SEPARATE_SEARCHES = 6
_AUTHORIZATION = rf"(?i:authorization){_QUOTES}*:"

# Pairs of a prefilter and a pattern whose only group is the secret. RE2 searches for all prefilters in one pass, but
# has no lookaround. A prefilter must match every text that its pattern matches, and that text's JSON encoding.
_SECRET_PATTERNS = (
    (
        r"sk-[\w-]{16}",
        _WORD_START + r"(sk-(?=[\w-]{0,80}?(?:[A-Za-z0-9]{16}|\d[A-Za-z0-9]{7}|\d{4}|[A-Z]{3}))[\w-]{16,})",
    ),
    ("--(?:api-key|token|password) ", rf"--(?:api-key|token|password) {_RANDOM_LOOKAHEAD}{_CREDENTIAL_VALUE}"),
    (
        r"(?:xai|glpat|pypi|xox[abeprs])-[\w-]{11}",
        _WORD_START + r"(xai-[A-Za-z0-9]{30,}|glpat-[\w-]{20,}|pypi-AgE[\w-]{40,}|xox[abeprs]-\d[A-Za-z0-9-]{10,})",
    ),
    (
        "(?:gh[pousr]|hf|npm|gsk|github_pat)_[A-Za-z0-9]{16}",
        _WORD_START + r"((?:gh[pousr]|hf|npm|gsk)_[A-Za-z0-9]{30,}|github_pat_[A-Za-z0-9]{16}\w{20,})",
    ),
    ("k_(?:live|test)_", _WORD_START + r"([sr]k_(?:live|test)_[A-Za-z0-9]{16,})"),
    ("whsec_", _WORD_START + r"(whsec_[A-Za-z0-9+/]{24,}=*)"),
    (UNKEYED_PLACEHOLDER, f"({UNKEYED_PLACEHOLDER})"),
    ("AKIA|ASIA|LTAI|AIza", _WORD_START + r"((?:AKIA|ASIA)[A-Z0-9]{16}\b|LTAI[A-Za-z0-9]{12,20}\b|AIza[\w-]{35,})"),
    (
        "PRIVATE KEY",
        rf"(-----BEGIN [A-Z ]{{0,20}}PRIVATE KEY[A-Z ]{{0,6}}-----(?>(?:{_KEY_LINE})+)(?:[^-]{{0,80}}{_KEY_END})?)",
    ),
    (r"\.eyJ", _WORD_START + r"(eyJ[\w-]{8,999}+\.eyJ[\w-]{8,}+\.[\w-]{8,})"),
    (r"Bearer [\w.~+/-]{16}", rf"Bearer {_RANDOM_LOOKAHEAD}{_CREDENTIAL_VALUE}"),
    (r"://[\w.%+-]*:[\w.~%!$&*+=^-]+@", _URL_LOGIN),
    (
        rf"(?i:key|token|secret|password){_QUOTES}*[=:]{_QUOTES}*[\w+/.~-]*(?:{_MIXED_ALPHANUMERICS})",
        _SECRET_ASSIGNMENT,
    ),
    (_QUERY_PARAMETER, _QUERY_PARAMETER + _CREDENTIAL_VALUE),
    (_AUTHORIZATION, rf"{_AUTHORIZATION}{_QUOTES}*Basic ([A-Za-z0-9+/]{{12,}}=*)"),
    (_AUTHORIZATION, rf"{_AUTHORIZATION}{_QUOTES}*+(?:[Bb]earer|[Tt]oken|Basic) {_CREDENTIAL_VALUE}"),
)


def select_candidate_patterns(text: bytes) -> list[re.Pattern[str]]:
    """Return the patterns that may match `text`, or a string that is JSON-encoded in `text`. Usually there are none."""
    return [_compile_pattern(index) for index in sorted(_compile_prefilters().Match(text) or ())]


@cache
def _compile_pattern(index: int) -> re.Pattern[str]:
    return re.compile(_SECRET_PATTERNS[index][1], re.ASCII)


@lru_cache(maxsize=256)
def compile_assignment(name: str, value: str) -> re.Pattern[str]:
    """Return a pattern whose one group is `value` where it is assigned to `name`."""
    separator = rf"(?:{_QUOTES}*[=:]| ){_QUOTES}*" if name == "password" else rf"{_QUOTES}*[=:]{_QUOTES}*"
    return re.compile(rf"{_WORD_START}{re.escape(name)}{separator}({re.escape(value)})(?![\w-])")


@lru_cache(maxsize=16)
def compile_literal_search(literals: tuple[bytes, ...]) -> Callable[[bytes], bool]:
    """Return a function that tests whether a text contains any of `literals`. It may report false positives."""
    if len(literals) <= _MAX_SEPARATE_SEARCHES:
        return lambda text: any(literal in text for literal in literals)
    # A prefix is enough for a filter, and keeps the automaton small.
    pattern = re2.compile(b"|".join(re2.escape(literal[:32]) for literal in literals), _create_re2_options())
    return lambda text: pattern.search(text) is not None


def _create_re2_options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.max_mem = 256 << 20
    return options


@cache
def _compile_prefilters() -> Any:
    prefilters = re2.Set.SearchSet(_create_re2_options())
    for prefilter, _ in _SECRET_PATTERNS:
        prefilters.Add(prefilter)
    prefilters.Compile()
    return prefilters
