"""Writable caches for package managers, whose usual ones are read-only in the sandbox."""

import os
from contextlib import suppress
from pathlib import Path

from ..common.filesystem import remove_tree
from ..common.hashing import compute_hex_digest
from ..store.store import Store

_CACHE_VARIABLES = frozendict(
    {
        "npm_config_cache": "npm",
        "npm_package_config_node_gyp_devdir": "node-gyp",
        "pnpm_config_store_dir": "pnpm-store",
        "pnpm_config_cache_dir": "pnpm",
        "YARN_CACHE_FOLDER": "yarn",
        "BUN_INSTALL_CACHE_DIR": "bun",
        "UV_CACHE_DIR": "uv",
        "UV_TOOL_DIR": "uv-tools",
        "PIP_CACHE_DIR": "pip",
        "POETRY_CACHE_DIR": "poetry",
        "PDM_CACHE_DIR": "pdm",
        "COMPOSER_CACHE_DIR": "composer",
        "GOCACHE": "go-build",
    }
)


def get_caches_directory(store: Store) -> Path:
    """Return the real path of the directory in `store` that contains all caches."""
    return store.root.resolve() / "caches"


def get_setup_cache(store: Store, project: str) -> Path:
    """Return the directory in `store` that only the setup commands of `project` can read and write."""
    return get_caches_directory(store) / compute_hex_digest(os.fsencode(project))[:16]


def get_interpreter_directory(store: Store) -> Path:
    """Return the directory in `store` for the Pythons that uv downloads during a setup. Every trial can read it."""
    return get_caches_directory(store) / "uv-python"


def build_cache_variables(directory: str) -> dict[str, str]:
    """Return the environment variables that move the caches of package managers into `directory`."""
    variables = {name: os.path.join(directory, subdirectory) for name, subdirectory in _CACHE_VARIABLES.items()}
    # npm ignores the case of its variables. A hard link would let a write in the copy change the cache.
    return variables | {"NPM_CONFIG_CACHE": variables["npm_config_cache"], "UV_LINK_MODE": "copy"}


def has_managed_pythons(environment: dict[str, str]) -> bool:
    """Return whether uv already has a directory of Pythons under `environment`, which a setup should go on using."""
    data_directory = environment.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.path.isdir(environment.get("UV_PYTHON_INSTALL_DIR") or os.path.join(data_directory, "uv", "python"))


def remove_expired_caches(store: Store, expiry_ns: int) -> None:
    """Remove the setup caches in `store` that were last used before `expiry_ns`. Copies may link to the Pythons."""
    for cache in get_caches_directory(store).glob("*"):
        with suppress(OSError):
            if cache != get_interpreter_directory(store) and cache.stat().st_mtime_ns < expiry_ns:
                # Renamed first, so that a setup that starts now gets an empty cache rather than a partial one.
                remove_tree(os.fsencode(cache.rename(cache.with_suffix(".removing"))))
