"""Isolates the agent of one trial, and detects afterwards where the isolation affected its result."""

from collections.abc import Sequence
from typing import NamedTuple

from anyio import to_thread

from ..common.messages import Message
from ..dsh.host import AgentView, McpServer
from ..isolation.exposure import find_touched_path
from ..isolation.mcp_servers import confine_server
from ..isolation.sandbox import CopySandbox
from ..isolation.view import CopyView
from ..records.replay import IsolationLevel
from ..records.run import Call
from .escalations import SANDBOX_DENIAL
from .spec import TrialSpec
from .tool_policy import ToolPolicy


class TrialIsolation(NamedTuple):
    """What the shim applies to a trial's agents."""

    level: IsolationLevel
    copy_view: CopyView
    agent_view: AgentView
    mcp_servers: tuple[McpServer, ...]

    def find_problem(self, calls: Sequence[Call], policy: ToolPolicy) -> Message | None:
        """Return why a trial that made `calls` under `policy` could not run, if it is because of its isolation."""
        if self.level != "full" and (path := find_touched_path(self.copy_view, calls)):
            return Message("isolation.path-touched", path=path)
        for call in calls:
            if call.outcome == "error" and policy.has_own_server(call.name) and SANDBOX_DENIAL.search(call.result):
                return Message("isolation.server-write-denied", tool_name=call.name)
        return None


async def isolate_trial(sandbox: CopySandbox, trial: TrialSpec, policy: ToolPolicy, start_ms: float) -> TrialIsolation:
    """Return the isolation of `trial` with `policy` in `sandbox`. Its start state is from `start_ms`."""
    mode = trial.lineage.sandbox_mode if trial.lineage else "workspace-write"
    is_writable = mode != "read-only"

    def build_views() -> tuple[CopyView, AgentView]:
        view = sandbox.build_view()
        return view, sandbox.describe_agent_view(view, is_writable=is_writable, start_ms=start_ms)

    view, agent_view = await to_thread.run_sync(build_views)
    servers = [await confine_server(sandbox, view, server, is_writable=is_writable) for server in policy.mcp_servers]
    # In this mode, which an experiment can inherit, DSH runs shells without its sandbox.
    level = "file-tools" if mode == "danger-full-access" else sandbox.level
    return TrialIsolation(level, view, agent_view, tuple(servers))
