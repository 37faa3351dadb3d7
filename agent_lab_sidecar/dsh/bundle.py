"""Locates the files that DSH loads: the shim, the client, and `plugin.json`, which the shim and the sidecar share."""

from functools import cache
from pathlib import Path
from typing import Any

import msgspec

PACKAGE_NAME = "agent-lab"
_PACKAGE_PARENT = Path(__file__).resolve().parents[2]
# A checkout is the bundle itself, and a wheel contains a copy of it.
BUNDLE_ROOT = _PACKAGE_PARENT if (_PACKAGE_PARENT / "plugin.json").exists() else _PACKAGE_PARENT / "agent_lab_bundle"


@cache
def read_contract() -> dict[str, Any]:
    """Return the parsed `plugin.json`."""
    return msgspec.json.decode((BUNDLE_ROOT / "plugin.json").read_bytes(), type=dict[str, Any])


def list_tool_names(config: dict[str, Any]) -> tuple[str, ...]:
    """Return the names that the plugin configuration `config` gives the experiment tools, except invalid ones."""
    names = (config[tool["nameSetting"]] for tool in read_contract()["tools"].values())
    return tuple(name for name in names if isinstance(name, str) and name)


def list_default_tool_names() -> tuple[str, ...]:
    """Return the names of the experiment tools in the default configuration."""
    return list_tool_names(read_contract()["config"])
