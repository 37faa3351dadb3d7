"""The schema of the store's settings.toml."""

from typing import Annotated

from msgspec import Meta, field

from ..common.codec import StrictRecord

PositiveInt = Annotated[int, Meta(gt=0)]


class CompareSettings(StrictRecord, frozen=True):
    """The `[compare]` table."""

    masks: tuple[str, ...] = ()
    """Regular expressions whose matches are ignored in comparisons."""
    ignore_args: tuple[str, ...] = ()
    """Argument keys that never count as a difference: `key`, or `tool.key`."""


class SnapshotSettings(StrictRecord, frozen=True):
    """The `[snapshots]` table."""

    enabled: bool = True
    excluded_directories: tuple[str, ...] = field(default=(), name="excludeFolders")
    max_files: PositiveInt = 250_000
    max_megabytes: PositiveInt = 2_000
    retention_days: PositiveInt = field(default=14, name="keepDays")
    quota_megabytes: PositiveInt = field(default=5_000, name="capMegabytes")


class ReplaySettings(StrictRecord, frozen=True):
    """The `[replay]` table."""

    background_seconds: Annotated[float, Meta(ge=0)] = 30
    """How long a trial waits for background jobs that its agent left running."""
    readable_paths: tuple[str, ...] = ()
    """Directories that trials can read although they are in an original or in a hidden directory."""


class Settings(StrictRecord, frozen=True):
    """The contents of settings.toml."""

    compare: CompareSettings = CompareSettings()
    snapshots: SnapshotSettings = SnapshotSettings()
    replay: ReplaySettings = ReplaySettings()
