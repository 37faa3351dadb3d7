"""Selects a DSH profile, and installs the plugin into it and uninstalls it, without a package manager."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
lazy import _winapi

import msgspec

from ..common.codec import Record, decode_json, encode_json
from ..common.errors import ConflictError, InvalidInputError
from ..common.filesystem import write_atomically
from ..common.messages import Message
from ..store.store import require_safe_name
from .bundle import BUNDLE_ROOT, PACKAGE_NAME, read_contract
from .executable import Executable

DEFAULT_PROFILE = "web"
REPLACED_PLUGINS = ("dsh-agent-lab", "dsh-agent-evolution")
_WEB_APP_BUNDLE = "@deepseek-ai/dsh-web-app"
_HEADLESS_APP_BUNDLE = "@deepseek-ai/dsh-headless"


class _InstallRecord(Record, frozen=True):
    """The file that `install` writes into the profile. The shim reads it too."""

    python: str
    """The shim starts the sidecar with this interpreter."""
    original_manifest: str = msgspec.field(name="manifestBefore")
    """The text of `package.json` before the first installation."""


class Profile:
    """The profile `name` in the DSH home directory `home`."""

    def __init__(self, home: Path, name: str = DEFAULT_PROFILE) -> None:
        self.home, self.name = home, require_safe_name(name, "profile name")
        self.directory = home / "profiles" / name
        self.patch_path = self.directory / "cordis.patch.yml"
        self._manifest_path = self.directory / "package.json"
        self._record_path: Path = self.directory / read_contract()["launch"]["profileFile"]
        self._link_path = self.directory / "node_modules" / PACKAGE_NAME

    def exists(self) -> bool:
        """Return whether DSH can start the profile. It creates the default one on demand."""
        return self.name == DEFAULT_PROFILE or self._manifest_path.exists()

    def has_web_app(self) -> bool:
        """Return whether the profile runs DSH's web app, which provides the presets and the model catalog."""
        bundles = self.list_bundles()
        return self.name == DEFAULT_PROFILE or (_WEB_APP_BUNDLE in bundles and _HEADLESS_APP_BUNDLE not in bundles)

    def get_host_profile(self) -> Profile:
        """Return the profile that is launched in order to run trials: this one if it can, else the default one."""
        return self if self.has_web_app() else Profile(self.home)

    def list_bundles(self) -> list[str]:
        """Return the package names of the profile's bundles."""
        return _get_bundles(self._read_manifest()) if self._manifest_path.exists() else []

    def has_plugin(self) -> bool:
        """Return whether the plugin is listed in the manifest and its package exists."""
        return PACKAGE_NAME in self.list_bundles() and (self._link_path / "package.json").exists()

    def read_python_path(self) -> str | None:
        """Return the interpreter that `install` recorded, or None if it was not run."""
        return self._read_record().python if self._record_path.exists() else None

    def install(self, dsh: Executable | None) -> None:
        """Link the plugin into the profile and add it to the manifest. `dsh` creates a profile that does not exist."""
        if not self._manifest_path.exists():
            self._create_profile(dsh)
        if plugin := next((name for name in REPLACED_PLUGINS if name in self.list_bundles()), None):
            raise ConflictError(Message("dsh.conflicting-plugin", profile=self.name, plugin=plugin))
        self._reject_pnpm_installation()
        original_manifest = (
            self._read_record().original_manifest
            if self._record_path.exists()
            else self._manifest_path.read_bytes().decode()
        )
        write_atomically(self._record_path, encode_json(_InstallRecord(sys.executable, original_manifest)))
        self._link_path.unlink(missing_ok=True)
        self._link_path.parent.mkdir(exist_ok=True)
        _link_directory(BUNDLE_ROOT, self._link_path)
        manifest = self._read_manifest()
        manifest.setdefault("dependencies", {})[PACKAGE_NAME] = f"link:{BUNDLE_ROOT}"
        if PACKAGE_NAME not in _get_bundles(manifest):
            _get_bundles(manifest).append(PACKAGE_NAME)
        write_atomically(self._manifest_path, _encode_manifest(manifest))

    def uninstall(self) -> bool:
        """Undo `install`. Return False if the plugin was not installed."""
        self._reject_pnpm_installation()
        if not self._record_path.exists():
            return False
        original_manifest = self._read_record().original_manifest.encode()
        manifest = _remove_plugin(self._read_manifest())
        is_unmodified = manifest == _remove_plugin(
            decode_json(original_manifest, dict[str, Any], str(self._record_path))
        )
        write_atomically(self._manifest_path, original_manifest if is_unmodified else _encode_manifest(manifest))
        self._link_path.unlink(missing_ok=True)
        with suppress(OSError):
            self._link_path.parent.rmdir()
        self._record_path.unlink()
        return True

    def _create_profile(self, dsh: Executable | None) -> None:
        if dsh:
            argv = [*dsh.argv, "--profile", self.name, "--dump-config"]
            subprocess.run(argv, env=dsh.build_environment(self.home), capture_output=True, check=False)
        if not self._manifest_path.exists():
            raise InvalidInputError(Message("dsh.not-a-profile", path=self.directory))

    def _reject_pnpm_installation(self) -> None:
        if self.has_plugin() and not self._record_path.exists():
            raise ConflictError(Message("dsh.installed-by-package-manager", profile=self.name, plugin=PACKAGE_NAME))

    def _read_manifest(self) -> dict[str, Any]:
        return decode_json(self._manifest_path.read_bytes(), dict[str, Any], str(self._manifest_path))

    def _read_record(self) -> _InstallRecord:
        return decode_json(self._record_path.read_bytes(), _InstallRecord, str(self._record_path))


def select_profile(home: Path, name: str | None = None, running_name: str | None = None) -> Profile:
    """Return the profile `name` of `home`, or without `name` the one that the plugin is installed in.

    Among several, those with the web app come first, then `running_name` (that of a running DSH), then the default one.
    """
    if name is not None:
        if not (profile := Profile(home, name)).exists():
            raise InvalidInputError(Message("dsh.not-a-profile", path=profile.directory))
        return profile
    installed = _list_installed_profiles(home)
    names = [profile.name for profile in installed if profile.has_web_app()] or [profile.name for profile in installed]
    for preferred_name in (running_name, DEFAULT_PROFILE):
        if preferred_name and (preferred_name in names or not names):
            return Profile(home, preferred_name)
    if len(names) > 1:
        raise InvalidInputError(Message("dsh.ambiguous-profile", profiles=names))
    return Profile(home, names[0])


def _list_installed_profiles(home: Path) -> list[Profile]:
    profiles = []
    for manifest_path in sorted(home.glob("profiles/*/package.json")):
        with suppress(InvalidInputError, OSError):  # DSH cannot start such a profile either.
            if PACKAGE_NAME in (profile := Profile(home, manifest_path.parent.name)).list_bundles():
                profiles.append(profile)
    return profiles


def _get_bundles(manifest: dict[str, Any]) -> list[str]:
    names: list[str] = manifest.setdefault("dsh", {}).setdefault("profile", {}).setdefault("bundles", [])
    return names


def _remove_plugin(manifest: dict[str, Any]) -> dict[str, Any]:
    manifest.setdefault("dependencies", {}).pop(PACKAGE_NAME, None)
    _get_bundles(manifest)[:] = [name for name in _get_bundles(manifest) if name != PACKAGE_NAME]
    return manifest


def _encode_manifest(manifest: dict[str, Any]) -> bytes:
    """Use the same formatting as DSH."""
    return msgspec.json.format(encode_json(manifest), indent=2) + b"\n"


def _link_directory(target: Path, link: Path) -> None:
    if sys.platform == "win32":
        _winapi.CreateJunction(str(target), str(link))  # Creating a symbolic link requires a privilege on Windows.
    else:
        link.symlink_to(target)
