"""Runs commands, and describes agents, in the isolated view of one copy."""

import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from anyio import CancelScope, to_thread

from ..common.filesystem import make_private_directory, remove_tree
from ..dsh.host import AgentView, Host, HostRuntime, PathMapping
from ..dsh.sandbox import ProcessResult, detect_isolation_level, get_shell_environment, run_in_sandbox
from ..records.files import WorkingCopy
from ..records.replay import IsolationLevel, IsolationScope
from ..store.store import Store
from .caches import build_cache_variables, get_interpreter_directory, get_setup_cache, has_managed_pythons
from .mounts import Mount, build_bubblewrap_options, sort_mounts
from .scope import SANDBOX_TEMP_DIRECTORY
from .view import CopyView

TEMP_DIRECTORY_PREFIX = "agent-lab-trial-"


class CopySandbox:
    """The isolation of one working copy in one host. Create it with `open_copy_sandbox`."""

    def __init__(
        self,
        store: Store,
        host: Host,
        copy: WorkingCopy,
        scope: IsolationScope,
        level: IsolationLevel,
        runtime: HostRuntime,
        host_environment: dict[str, str],
    ) -> None:
        self.host, self.copy, self.scope, self.level, self.runtime = host, copy, scope, level, runtime
        self._store, self._host_environment = store, host_environment
        self._mount_points: list[str] = []
        self._links: list[str] = []
        parent = os.path.realpath(SANDBOX_TEMP_DIRECTORY if level == "full" else tempfile.gettempdir())
        self._temp_directory = os.path.join(parent, TEMP_DIRECTORY_PREFIX + os.urandom(8).hex())
        self.cache_variables = build_cache_variables(os.path.join(self._temp_directory, "caches"))
        """They name empty caches that are discarded with the copy."""

    def build_view(self, setup_command: str = "") -> CopyView:
        """Return the view for the copy's present files and `setup_command`, and create its links. This blocks."""
        self._remove_links_and_mount_points()
        can_mount = self.level == "full"
        view = CopyView(
            self._store,
            self.copy,
            self.scope,
            self.runtime,
            self._host_environment,
            can_mount=can_mount,
            setup_command=setup_command,
        )
        for name, target in view.list_sibling_links().items():
            with suppress(OSError):  # The name may be the copy's own, and Windows may not allow symlinks.
                os.symlink(target, link := os.path.join(os.path.dirname(self.copy.path), name), True)
                self._links.append(link)
        for mount_point in view.list_mount_points() if can_mount else ():
            for directory in reversed((Path(mount_point), *Path(mount_point).parents)):
                if not os.path.lexists(directory):
                    directory.mkdir()
                    self._mount_points.append(str(directory))
        return view

    def build_options(self, mounts: Sequence[Mount]) -> list[str]:
        """Return the bubblewrap options for `mounts`, or none if the host's sandbox cannot apply them."""
        return build_bubblewrap_options(sort_mounts(mounts)) if self.level == "full" else []

    async def run_command(self, command: str, timeout_seconds: float, *, is_setup: bool = False) -> ProcessResult:
        """Run `command` in the working directory for at most `timeout_seconds`. It can write in the entire copy.

        With `is_setup`, no agent has touched the copy, so the command gets a cache that later setups reuse.
        """
        environment, options = await to_thread.run_sync(partial(self._prepare_command, command, is_setup=is_setup))
        root, directory = Path(self.copy.path), Path(self.copy.working_directory)
        return await run_in_sandbox(self.host, command, root, directory, environment, options, timeout_seconds)

    def describe_agent_view(self, view: CopyView, *, is_writable: bool, start_ms: float) -> AgentView:
        """Return `view` for the shim. File tools see the files in /tmp that have not changed since `start_ms`."""
        programs = view.relocate_programs(self.runtime.programs) if self.level == "full" else []
        mounts = view.list_mounts(self.copy.working_directory if is_writable else None)
        mappings = [PathMapping(mount.path, mount.source) for mount in mounts]
        mappings += (PathMapping(path, None) for path in (*view.list_ancestor_markers(), "/proc"))
        if self.level == "full":
            # Without mounts, shells share /tmp with the file tools, so it cannot be private.
            os.makedirs(self._temp_directory, 0o700, exist_ok=True)
            cutoff_ms = 0 if self.scope.is_suite else start_ms
            mappings.append(PathMapping(os.path.dirname(self._temp_directory), self._temp_directory, cutoff_ms))
        return AgentView(
            root=self.copy.path,
            mappings=tuple(sorted(mappings, key=lambda mapping: -len(mapping.path))),
            missing_path=os.path.join(os.path.dirname(self.copy.path), ".missing"),
            relocations=tuple(PathMapping(mount.path, mount.source) for mount in programs),
            mount_options=self.build_options([*mounts, *programs]),
            search_runner=self.host.mounting_runner or [],
            escalated_mount_options=self.build_options([*view.list_mounts(self.copy.path), *programs]),
            environment={
                name: value for name, value in view.environment.items() if value != self._host_environment.get(name)
            },
            escalated_environment=self.cache_variables,
        )

    def remove_temporary_files(self) -> None:
        """Remove the private temp directory, the links, and the mount points that are still empty. This blocks."""
        with suppress(OSError):
            remove_tree(os.fsencode(self._temp_directory))
        self._remove_links_and_mount_points()

    def _remove_links_and_mount_points(self) -> None:
        while self._links:
            with suppress(OSError):
                os.unlink(self._links.pop())
        while self._mount_points:
            with suppress(OSError):
                os.rmdir(self._mount_points.pop())

    def _prepare_command(self, command: str, *, is_setup: bool) -> tuple[dict[str, str], list[str]]:
        view = self.build_view(command if is_setup else "")
        environment, mounts = view.environment | self.cache_variables, view.list_mounts(self.copy.path)
        if is_setup and self.level == "full":
            caches = [get_setup_cache(self._store, self.scope.originals[0])]
            environment |= build_cache_variables(str(caches[0]))
            if not has_managed_pythons(environment):
                caches.append(get_interpreter_directory(self._store))
                environment["UV_PYTHON_INSTALL_DIR"] = str(caches[1])
            for cache in caches:
                make_private_directory(cache)
                cache.touch()  # Garbage collection removes a cache by its age.
                mounts.append(Mount(str(cache), str(cache), writable=True))
        return environment, self.build_options(mounts)


@asynccontextmanager
async def open_copy_sandbox(
    store: Store, host: Host, copy: WorkingCopy, scope: IsolationScope, preset: str | None = None
) -> AsyncIterator[CopySandbox]:
    """Yield the sandbox of `copy` in `host`, for the resolved `scope` and for an agent with `preset`."""
    level, runtime = await detect_isolation_level(host), await host.describe_runtime(preset)
    sandbox = CopySandbox(store, host, copy, scope, level, runtime, await get_shell_environment(host))
    try:
        yield sandbox
    finally:
        with CancelScope(shield=True):
            await to_thread.run_sync(sandbox.remove_temporary_files)
