"""Removes noise: the paths, ids and durations that differ between any two runs of the same task."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Literal, Self

import msgspec
lazy import regex

from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..records.dsh_tools import (
    ARGUMENT_DEFAULTS,
    ARGUMENT_ROLES,
    DESCRIPTIVE_ARGUMENTS,
    ID_TOOLS,
    VERBATIM_TOOLS,
    ArgumentRole,
)
from ..records.run import Run
from ..records.settings import CompareSettings
from .duration_patterns import normalize_durations

CWD_PLACEHOLDER = "<cwd>"
MASK_TIMEOUT_SECONDS = 0.5

_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_JOB_ID_PATTERN = re.compile(r"-(?:(?<=bash-)|(?<=pwsh-)|(?<=subagent-)|(?<=workflow-))[0-9a-f]{16}\b")
_START_NOTICE_PATTERN = re.compile(
    r"(started subagent|(?:started|moved to) background (?:job|task)) (?:[\w-]*<id>|[\w-]{0,80}[\d-]\w*)"
)
_SPILL_PATH_PATTERN = re.compile(
    r"""(?<![^\s"'(=<>])(?:(?<=stored at: )[^\n]{0,300}?|(?<=full output: )[^\n]{0,300}?|[^\s"'(=<>]{0,300}?)"""
    r"dsh-(?:spill|subprocess)-\w+[/\\]+(?:session-\w+[/\\]+)?(?:(?:dsh-subprocess-\d+-\d+-)?[0-9a-f]{12}-)?"
)
_PATH_START = r"(?:(?<![A-Za-z0-9_.~/\\-]{0})|(?<=://{0})|(?<=\\[nt]{0}))"
_PATH_END = r"(?![A-Za-z0-9_-]|\.[A-Za-z0-9]|[\w+@~]{1,80}[/\\])"
_TRAILING_WHITESPACE_PATTERN = re.compile(r"\n(?<=[ \t]\n)")
_ABSOLUTE_PATH_PATTERN = re.compile(r"[/\\~<]|[A-Za-z]:[/\\]")

encode_canonical = msgspec.json.Encoder(order="sorted").encode
"""Return a value as JSON with sorted keys."""


def _normalize_line_endings(text: str) -> str:
    """Convert line endings to LF, and remove trailing whitespace from each line and from the end of `text`."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if _TRAILING_WHITESPACE_PATTERN.search(text):
        text = "\n".join([line.rstrip(" \t") for line in text.split("\n")])
    return text.rstrip(" \t\n")


def _compile_mask(pattern: str) -> Callable[[str], str]:
    try:
        compiled = regex.compile(pattern, regex.MULTILINE)
    except regex.error as error:
        raise InvalidInputError(Message("compare.invalid-mask", pattern=pattern, reason=error)) from None

    def apply_mask(text: str) -> str:
        try:
            return compiled.sub(
                lambda match: match[0] and "<masked>", text, timeout=MASK_TIMEOUT_SECONDS, concurrent=True
            )
        except TimeoutError:
            message = Message("compare.mask-timeout", pattern=pattern, timeout_seconds=MASK_TIMEOUT_SECONDS)
            raise InvalidInputError(message) from None

    return apply_mask


class Normalizer:
    """Normalizes the texts of one run, whose working directory is `cwd` and whose subagents have `session_ids`."""

    def __init__(
        self, settings: CompareSettings, cwd: str | None, session_ids: Iterable[str] = (), subdirectory: str = ""
    ) -> None:
        """`subdirectory` is the path of `cwd` in its repository, whose root is then normalized too."""
        depth = len(subdirectory.split("/")) if subdirectory else 0
        root = re.sub(rf"(?:[/\\]+[^/\\]+){{{depth}}}[/\\]*$", "", cwd) if cwd and depth else None
        self._root_normalizer = Normalizer(CompareSettings(), root) if root else None
        self._root_placeholder = CWD_PLACEHOLDER + "/.." * depth
        self._masks = [_compile_mask(pattern) for pattern in settings.masks]
        self._ignored_arguments = settings.ignore_args
        self._roles_by_tool: dict[str, dict[str, ArgumentRole | Literal["ignored"]]] = {}
        self._session_ids = {match[0] for session_id in session_ids if (match := _UUID_PATTERN.search(session_id))}
        self.context = (settings, cwd, self._session_ids, subdirectory)
        """Normalizers with equal contexts return equal results."""
        self._is_windows = bool(cwd and re.match(r"[A-Za-z]:|\\\\", cwd))
        self._cwd = (cwd or "").rstrip("/\\")
        self._cwd_after_colon = f":{self._cwd}"
        self._cwd_segments = re.split(r"[/\\]+", re.sub("^[A-Za-z]:", "", self._cwd))
        # This is empty for a root directory, which is not replaced because it would match every path.
        self._cwd_basename = self._cwd_segments[-1].lower() if self._is_windows else self._cwd_segments[-1]
        # A shell command escapes `my project` as `my\ project`.
        parts = re.split(r"(?=[ '()&])", self._cwd)
        self._escaped_cwd_pattern = re.compile(r"(?:\\{0,2}|`)".join(map(re.escape, parts))) if parts[1:] else None

    @classmethod
    def from_run(cls, run: Run, settings: CompareSettings) -> Self:
        """Return the normalizer for the working directory and the subagents of `run`."""
        return cls(
            settings, run.session.cwd, [subagent.session_id for subagent in run.subagents], run.files.subdirectory
        )

    def normalize_text(self, text: str) -> str:
        """Replace the masks, directories and ids in `text` with placeholders. Whitespace may be data, so it stays."""
        for apply_mask in self._masks:
            text = apply_mask(text)
        if "-" in text:
            if "dsh-s" in text:
                text = "\n".join(
                    _SPILL_PATH_PATTERN.sub("<spill>/", line) if "dsh-s" in line else line for line in text.split("\n")
                )
            text = _JOB_ID_PATTERN.sub("-<id>", text)
            for session_id in self._session_ids:
                text = text.replace(session_id, "<id>")
        if self._escaped_cwd_pattern and ("\\" in text or "`" in text):
            text = self._escaped_cwd_pattern.sub(lambda _: self._cwd, text)
        if self._cwd_basename and self._cwd_basename in (text.lower() if self._is_windows else text):
            text = self._replace_cwd(text)
        if self._root_normalizer:
            parts = map(self._root_normalizer.normalize_text, text.split(CWD_PLACEHOLDER))
            text = CWD_PLACEHOLDER.join(part.replace(CWD_PLACEHOLDER, self._root_placeholder) for part in parts)
        return text

    def normalize_prose(self, text: str) -> str:
        """Normalize `text` like `normalize_text`, and also its line endings and trailing whitespace."""
        return _normalize_line_endings(self.normalize_text(text))

    def normalize_result(self, tool_name: str, text: str) -> str:
        """Normalize `text`, the result of a call to `tool_name`."""
        text = self.normalize_prose(text)
        if tool_name in VERBATIM_TOOLS:
            return text
        if "started " in text or "moved to " in text:
            text = _START_NOTICE_PATTERN.sub(r"\1 <id>", text)
        return _UUID_PATTERN.sub("<id>", text) if tool_name in ID_TOOLS else normalize_durations(text)

    def normalize_arguments(self, tool_name: str, args: Any, base_directory: str = CWD_PLACEHOLDER) -> Any:
        """Normalize the `args` of a call to `tool_name`. Relative paths start at the normalized `base_directory`."""
        if type(args) is not dict:
            return self._normalize_value(args)
        if (roles := self._roles_by_tool.get(tool_name)) is None:
            ignored_keys = [entry.removeprefix(f"{tool_name}.") for entry in self._ignored_arguments]
            ignored_keys += DESCRIPTIVE_ARGUMENTS.get(tool_name, ())
            roles = {**ARGUMENT_ROLES.get(tool_name, {}), **dict.fromkeys(ignored_keys, "ignored")}
            self._roles_by_tool[tool_name] = roles
        normalized = {}
        for key, value in args.items():
            if (role := roles.get(key)) == "ignored":
                continue
            if type(value) is not str:
                if (tool_name, key) in ARGUMENT_DEFAULTS and value is ARGUMENT_DEFAULTS[tool_name, key]:
                    continue
                value = self._normalize_value(value, "description" if role == "described" else None)
            elif role is None:
                value = self.normalize_text(value)
            elif role == "command":
                value = self.normalize_text(value).rstrip()
            elif role == "prose":
                value = self.normalize_prose(value)
            elif role == "id":
                value = "<id>"
            elif (value := self._normalize_path(value, base_directory)) == base_directory and role == "directory":
                continue
            normalized[key] = value
        return normalized

    def _normalize_value(self, value: Any, ignored_key: str | None = None) -> Any:
        if isinstance(value, str):
            return self.normalize_text(value)
        if isinstance(value, dict):
            return {key: self._normalize_value(item, ignored_key) for key, item in value.items() if key != ignored_key}
        if isinstance(value, list | tuple):
            return [self._normalize_value(item, ignored_key) for item in value]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def _normalize_path(self, path: str, base_directory: str) -> str:
        path = self.normalize_text(path)
        if self._is_windows:
            path = path.replace("\\", "/")
        if not _ABSOLUTE_PATH_PATTERN.match(path):
            path = f"{base_directory}/{path}"
        if "/." in path or "//" in path or path[-1] == "/":
            # ".." is not collapsed, because after a symlink it is the parent of the link's target.
            root, *segments = path.split("/")
            path = "/".join([root, *(segment for segment in segments if segment not in ("", "."))]) or "/"
        return path

    def _replace_cwd(self, text: str) -> str:
        # Results usually name the directory only in their first lines, and each search below would rescan the rest.
        if len(text) > 200 and not self._is_windows and (end := self._find_last_cwd_line_end(text)) > 0:
            return self._replace_cwd(text[:end]) + text[end:]
        if self._is_windows or ("\\" in text and f"\\{self._cwd_basename}" in text) or self._cwd_after_colon in text:
            return self._portable_cwd_pattern.sub(lambda match: CWD_PLACEHOLDER + re.sub(r"\\+", "/", match[1]), text)
        if "/private/" in text:  # macOS reports /var and /tmp both with and without this prefix.
            text = text.replace(f"/private{self._cwd}", self._cwd)
        return self._literal_cwd_pattern.sub(CWD_PLACEHOLDER, text)

    def _find_last_cwd_line_end(self, text: str) -> int:
        return text.find("\n", text.rfind(self._cwd_basename) + len(self._cwd_basename))

    @cached_property
    def _literal_cwd_pattern(self) -> re.Pattern[str]:
        # A literal prefix lets the regex engine skip to the next occurrence.
        escaped_cwd = re.escape(self._cwd)
        return re.compile(escaped_cwd + _PATH_START.format(escaped_cwd) + _PATH_END)

    @cached_property
    def _portable_cwd_pattern(self) -> re.Pattern[str]:
        """Matches the working directory with a drive letter and either separator. Group 1 is the path below it."""
        drive = f"/?{self._cwd[:2]}" if self._cwd[1:2] == ":" else "(?:[A-Z]:)?"
        segments = r"(?:/|\\{1,4})".join(map(re.escape, self._cwd_segments))
        subpath = r"""((?:\\{1,2}[^\s\\/"'<>|:*?]+)*)""" if self._is_windows else r"((?:\\[\w.-]+)*)"
        return re.compile(_PATH_START.format("") + drive + segments + _PATH_END + subpath, re.I * self._is_windows)


def compute_call_identity(name: str, args: Any, cwd: str | None, settings: CompareSettings) -> str:
    """Return a key for a call to the tool `name` with `args`, made in the working directory `cwd`.

    Two calls that differ only in noise have the same key.
    """
    return encode_identity(name, Normalizer(settings, cwd).normalize_arguments(name, args)).decode()


def encode_identity(tool_name: str, normalized_args: Any) -> bytes:
    """Return `tool_name` and `normalized_args` as canonical JSON."""
    return encode_canonical((tool_name, normalized_args))
