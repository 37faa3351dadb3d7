"""Finds the key files of a workspace, and reads their variables and DSH's saved credentials."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from io import StringIO
from pathlib import Path

lazy from dotenv.parser import parse_stream
lazy from ruamel.yaml import YAML
lazy from ruamel.yaml.error import YAMLError

from ..common.errors import InvalidInputError
from ..common.globs import compile_ignore_rules
from ..common.messages import Message
from .variables import Variable

_DOTENV_GLOBS = (".env", ".env.*", "*.env", ".envrc")
_LOGIN_GLOBS = (".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials")
_PRIVATE_KEY_GLOBS = ("*.pem", "*.key", "*.ppk", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
KEY_FILE_GLOBS = (*_DOTENV_GLOBS, *_LOGIN_GLOBS, *_PRIVATE_KEY_GLOBS, "*.p12", "*.pfx", "*.jks", "*.keystore")
KEY_DIRECTORIES = (".ssh", ".aws", ".gnupg")
TEMPLATE_FILES = (".env.example", ".env.sample", ".env.template")

MAX_DIRECTORIES = 20_000
MAX_FILE_BYTES = 1 << 20
_DEPENDENCY_DIRECTORIES = frozenset({".git", "node_modules", "site-packages", "__pycache__", ".cache"})
_COLON_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]++)["']?: *("[^"\n]*"|'[^'\n]*'|[^\s{\[]\S*)""")
# Both are matched against lower-case names.
_KEY_FILE_NAMES = compile_ignore_rules(KEY_FILE_GLOBS)
_PRIVATE_KEY_NAMES = compile_ignore_rules(_PRIVATE_KEY_GLOBS)


def is_key_file(path: str) -> bool:
    """Return whether `path` names a file that usually contains secrets. Templates such as `.env.example` do not."""
    parent, _, name = path.replace("\\", "/").rpartition("/")
    has_key_file_name = _KEY_FILE_NAMES.matches(name.lower(), False) and name not in TEMPLATE_FILES
    return has_key_file_name or parent.endswith(KEY_DIRECTORIES)


def _find_key_files(workspace: str, excluded_directory: str) -> Iterator[str]:
    """Yield the key files and their templates in and below `workspace`, and those directly in its ancestors.

    Git-ignored directories are searched too. Installed dependencies and `excluded_directory` are not.
    """
    queue = deque([(workspace, True), *((str(parent), False) for parent in Path(workspace).parents)])
    for _ in range(MAX_DIRECTORIES):
        if not queue:
            return
        directory, recursive = queue.popleft()
        is_key_directory = directory.endswith(KEY_DIRECTORIES)
        with suppress(OSError, ValueError), os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    if is_key_directory or _KEY_FILE_NAMES.matches(entry.name.lower(), False):
                        yield entry.path
                elif recursive and entry.name not in _DEPENDENCY_DIRECTORIES and entry.path != excluded_directory:
                    queue.append((entry.path, True))


def read_workspace_variables(workspace: str, excluded_directory: str) -> tuple[list[Variable], list[Variable]]:
    """Return the variables of the key files and of the templates in `workspace`, outside `excluded_directory`."""
    variables: list[Variable] = []
    defaults: list[Variable] = []
    for path in _find_key_files(workspace, excluded_directory):
        (defaults if os.path.basename(path) in TEMPLATE_FILES else variables).extend(read_key_file(path))
    return variables, defaults


def read_key_file(path: str, *, private_key_lines: bool = False, comments: bool = True) -> list[Variable]:
    """Return the variables of the key file at `path`, or none if it is not a readable regular file.

    A private key is recognized by its header. With `private_key_lines`, each line is returned, for partial output.
    With `comments`, so is each commented-out assignment, which often contains another deployment's secret.
    """
    text, name = _read_text(path), os.path.basename(path).lower()
    if _PRIVATE_KEY_NAMES.matches(name, False) or text.startswith(("-----BEGIN", "ssh-")):
        if len(tokens := text.split()) == 1:
            return [("PRIVATE_KEY", tokens[0])]
        lines = re.findall(r"(?m)^[A-Za-z0-9+/=]{16,}$", text) if private_key_lines and "PRIVATE" in text else []
        return [("PRIVATE_KEY", line) for line in lines]
    match name:
        case ".netrc" | "_netrc":
            return [("password", value.strip('"')) for value in re.findall(r'\bpassword\s+("[^"]*"|\S+)', text)]
        case ".pgpass":
            return [("password", re.sub(r"\\(.)", r"\1", line.split(":", 4)[-1])) for line in _list_entries(text)]
        case ".git-credentials":
            return [("url", line) for line in _list_entries(text)]
    variables = _parse_dotenv(text, comments)
    if name.endswith((".pypirc", ".yaml", ".yml", ".json")):
        variables += ((key, value.strip("\"'")) for key, value in _COLON_ASSIGNMENT.findall(text))
    return variables


def _parse_dotenv(text: str, comments: bool) -> list[Variable]:
    bindings = list(parse_stream(StringIO(text)))
    lines = [binding.original.string.strip().lstrip("# ") for binding in bindings if comments and not binding.key]
    bindings += [binding for line in lines for binding in parse_stream(StringIO(line))]
    return [(binding.key, binding.value) for binding in bindings if binding.key and binding.value]


def read_dsh_credentials(home: Path) -> list[Variable]:
    """Return the credentials that DSH stores in `home`: API keys from its Models page, logins, and its `.env`."""
    path = home / ".credentials.yaml"
    variables = read_key_file(str(home / ".env"))
    if text := _read_text(str(path)):
        try:
            variables += _flatten_document("", YAML(typ="base").load(text))
        except YAMLError:
            raise InvalidInputError(Message("masking.invalid-credentials-file", path=path)) from None
    return variables


def _flatten_document(name: str, node: object) -> Iterator[Variable]:
    match node:
        case str():
            yield name, node
        case dict():
            for key, child in node.items():
                is_credential = name == "refs" or key in ("key", "access", "refresh")
                yield from _flatten_document("API_KEY" if is_credential else str(key), child)
        case list():
            for child in node:
                yield from _flatten_document(name, child)


def _list_entries(text: str) -> list[str]:
    return [line for line in text.splitlines() if ":" in line and not line.startswith("#")]


def _read_text(path: str) -> str:
    # A secret manager may mount a FIFO as `.env`, and opening that would block.
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_FILE_BYTES:
            text = Path(path).read_text("utf-8-sig", "replace")
            return "" if "\0" in text else text
    return ""
