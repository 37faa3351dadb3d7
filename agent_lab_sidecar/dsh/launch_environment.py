"""The variables that a launched host takes from the `.env` file in the current directory: provider keys only."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..masking.key_files import read_key_file

_SCRUBBED_NAME = re.compile("KEY|PASSWORD|SECRET|TOKEN", re.IGNORECASE)
"""DSH removes matching variables from the environment of every process that it starts."""
_RESERVED_PREFIXES = ("DSH_", "XDG_", "DYLD_", "BASH_FUNC_", "AGENT_LAB_")
_KEY_REFERENCE = re.compile(r"apiKeyEnv\W+(\w+)")


def read_provider_keys(config_files: Iterable[Path]) -> dict[str, str]:
    """Return the variables to add to the host's environment. `config_files` may name a provider's key variable."""
    if not (variables := read_key_file(".env", comments=False)):
        return {}
    referenced_names: set[str] = set()
    for path in config_files:
        with suppress(OSError):
            referenced_names.update(_KEY_REFERENCE.findall(path.read_text("utf-8", "replace")))
    keys = {
        name: value
        for name, value in variables
        if re.fullmatch(r"\w+", name) and name not in os.environ and not name.upper().startswith(_RESERVED_PREFIXES)
        if _SCRUBBED_NAME.search(name) or name in referenced_names
    }
    return keys | {"AGENT_LAB_PRIVATE_VARIABLES": " ".join(name for name in keys if not _SCRUBBED_NAME.search(name))}
