"""Turns the configuration of a stdio MCP server into that of a confined server for one copy."""

import os
import re
from pathlib import Path

from anyio import to_thread
from msgspec.structs import replace

from ..dsh.host import McpServer
from ..dsh.sandbox import confine_command
from .mounts import Mount, is_within, rebase_path
from .sandbox import CopySandbox
from .view import CopyView

_SCRIPT_NAME = re.compile(r"\.(?:py|[cm]?[jt]s|sh|rb|php|jar)$")


async def confine_server(sandbox: CopySandbox, view: CopyView, server: McpServer, *, is_writable: bool) -> McpServer:
    """Return `server` so that it runs in `sandbox` with `view`. With `is_writable`, it can write in the copy."""
    server, options = await to_thread.run_sync(_move_server, sandbox, view, server, is_writable)
    argv = [server.command, *server.args]
    argv = await confine_command(sandbox.host, argv, Path(sandbox.copy.path), options)
    return replace(server, command=argv[0], args=tuple(argv[1:]))


def _move_server(
    sandbox: CopySandbox, view: CopyView, server: McpServer, is_writable: bool
) -> tuple[McpServer, list[str]]:
    """The server's data is in the copy. Its code may be what the variant changes, so that stays the configured one."""
    code_mounts: list[Mount] = []

    def locate_code(path: str) -> str:
        root = view.find_concealed_root(path)
        if not root or view.is_in_origin(path):
            return view.rewrite_paths(path)
        if not view.can_mount:
            return path
        code_mounts.append(mount := view.relocate_directory(root))
        private_paths = (path for path in (*view.scope.hidden, os.path.join(root, ".git")) if os.path.exists(path))
        code_mounts.extend(
            Mount(rebase_path(private_path, root, mount.path), os.devnull if os.path.isfile(private_path) else None)
            for private_path in private_paths
            if is_within(private_path, root) and not is_within(path, private_path)
        )
        return rebase_path(path, root, mount.path)

    def move_argument(argument: str, *, is_program: bool) -> str:
        path = os.path.normpath(os.path.join(server.cwd, argument))
        is_code = (is_program or _SCRIPT_NAME.search(argument)) and os.path.isabs(path) and os.path.isfile(path)
        return locate_code(_resolve_parent(path)) if is_code else view.rewrite_paths(argument)

    command = move_argument(server.command, is_program=True)
    args = tuple(move_argument(argument, is_program=False) for argument in server.args)
    cwd = view.rewrite_paths(server.cwd) or view.copy.working_directory
    environment = view.environment | sandbox.cache_variables
    environment |= {name: view.rewrite_paths(value) for name, value in server.env.items()}
    if import_paths := view.list_import_paths(locate_code, includes_editable=True):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*import_paths, environment.get("PYTHONPATH")]))
    options = sandbox.build_options([*view.list_mounts(view.copy.path if is_writable else None), *code_mounts])
    return replace(server, command=command, args=args, env=environment, cwd=cwd), options


def _resolve_parent(path: str) -> str:
    """The `python` of a virtual environment is a symlink, and works only under its own path."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
