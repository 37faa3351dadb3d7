"""Decides which tools a trial may run. An external tool acts outside DSH's sandbox, as an MCP server's tools do."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from anyio import to_thread

from ..common.codec import Record
from ..common.globs import matches_wildcard
from ..common.messages import Message
from ..common.text import format_list
from ..dsh.host import Host, McpServer, PresetTools
from ..dsh.rpc import HostError
from ..records.faults import ALLOW_LIVE_TOOL
from ..records.keys import DEFAULT_PRESET
from ..records.run import Run
from ..store.store import Store
from .recording import read_recording
from .spec import TrialSpec
from .user_responses import has_user_responses

Handling = Literal["live", "recorded", "blocked"]

# DSH's tools that are confined, only read, or change only their own session. Another plugin can register one of these
# names, so a name counts only while its package is loaded.
_CONFINED_TOOLS_BY_PACKAGE = frozendict(
    {
        "tools": "run_code",
        "tool-bash": "bash",
        "tool-bash-persistent": "bash",
        "tool-pwsh": "pwsh",
        "tool-pwsh-persistent": "pwsh",
        "tool-fs": "read read_image write edit",
        "tool-fs-search": "glob grep",
        "tool-str-replace-editor": "str_replace_editor",
        "tool-working-directory": "working_directory",
        "tool-jobs": "job_list job_output job_kill",
        "tool-schedule": "schedule_create schedule_list schedule_update schedule_delete",
        "tool-goal": "create_goal get_goal update_goal",
        "tool-todo": "todo_write",
        "tool-skill": "skill",
        "tool-ask-user": "ask_user_question",
        "tool-present": "present",
        "tool-web": "web_fetch web_search",
        "tool-workflow": "workflow",
        "tool-subagent": "subagent subagent_fork list_subagent_models",
        "tool-subagent-control": "send_message interrupt_agent",
        "tool-subagent-control/list-agents": "list_agents",
        "tool-cordis": "cordis_inspect_list cordis_inspect_query",
        "subagent": "structured_output",
        "plan-mode": "exit_plan_mode",
    }
)
_PROFILE_EDITING_TOOLS = frozenset({"plugin_manager", "plugin_market"})
"""Choosing the `cordis` preset does not authorize changes to the user's profile."""
_RESOURCE_TOOLS = ("list_mcp_resource", "read_mcp_resource")
"""The prefixes of the tools that can address any server."""
_MAX_LISTED_TOOLS = 12
_NOTE_CODES: frozendict[Handling, str] = frozendict(
    {"live": "trials.live-tools", "recorded": "trials.recorded-tools", "blocked": "trials.blocked-tools"}
)


class ExternalTool(Record, frozen=True):
    """A tool that acts outside the sandbox, and how a trial handles its calls."""

    name: str
    handling: Handling


class ToolPolicy(NamedTuple):
    """Which tools of one trial run in the sandbox, run live, or need a recorded result."""

    confined_tools: frozenset[str]
    live_patterns: tuple[str, ...]
    """The request's patterns, and the names of the tools that the variant adds."""
    external_tools: tuple[str, ...]
    """The external tools that the preset has now. An MCP server can register more during the trial."""
    recording: Run | None
    """None unless the trial plays it or can take a tool result or a response of the user from it."""
    mcp_servers: tuple[McpServer, ...]
    """The stdio servers with a live tool. The trial runs its own instance of each."""

    def is_live(self, name: str) -> bool:
        """Return whether the external tool `name` may run."""
        return any(matches_wildcard(name, pattern) for pattern in self.live_patterns)

    def has_own_server(self, name: str) -> bool:
        """Return whether the tool `name` belongs to one of `mcp_servers`."""
        return any(name.startswith(f"mcp__{server.server_name}__") for server in self.mcp_servers)

    def list_external_tools(self) -> list[ExternalTool]:
        """Return the preset's external tools with their handling."""
        called_tools = _get_called_tools(self.recording)
        return [
            ExternalTool(name, "live" if self.is_live(name) else "recorded" if name in called_tools else "blocked")
            for name in self.external_tools
        ]


class ToolPolicyResolver:
    """Computes tool policies from the presets of `host`."""

    def __init__(self, store: Store, host: Host, experiment_tools: Collection[str]) -> None:
        self._store, self._host, self._experiment_tools = store, host, experiment_tools
        self.get_unpatched_host: Callable[[], Awaitable[Host]] | None = None
        """Returns a host without patches. It is set if `host` has a variant's patches."""

    async def resolve(self, trial: TrialSpec) -> ToolPolicy:
        """Return the tool policy of `trial`."""
        tools = await self._host.list_preset_tools(trial.variant.preset or DEFAULT_PRESET)
        confined = frozenset((*self._experiment_tools, *_list_confined_tools(tools.modules)))
        external = set(tools.names) - confined - set(trial.recorded_tools)
        is_played = trial.mode != "live" or bool(trial.recorded_tools)
        recording = await to_thread.run_sync(read_recording, self._store, trial)
        added_tools = await self._select_added_tools(trial, recording, external) if external else ()
        if recording and not is_played and external.isdisjoint(_get_called_tools(recording)):
            recording = recording if has_user_responses(recording) else None
        policy = ToolPolicy(confined, (*trial.live_tools, *added_tools), tuple(sorted(external)), recording, ())
        if not (live_tools := list(filter(policy.is_live, external))):
            return policy
        servers = (await self._host.describe_runtime(trial.variant.preset or DEFAULT_PRESET)).mcp_servers
        live_servers = {
            server.server_name: server
            for server in servers
            if any(name.startswith((f"mcp__{server.server_name}__", *_RESOURCE_TOOLS)) for name in live_tools)
        }
        return policy._replace(mcp_servers=tuple(live_servers.values()))

    async def _select_added_tools(self, trial: TrialSpec, recording: Run | None, external: set[str]) -> list[str]:
        """Return the tools in `external` that exist only because of the variant's patches or its choice of preset."""
        host = await self.get_unpatched_host() if self.get_unpatched_host else self._host
        recorded_preset = recording.fingerprint.preset if recording else None
        added_tools = external - _PROFILE_EDITING_TOOLS
        for preset in {DEFAULT_PRESET, recorded_preset, trial.baseline_preset}:
            added_tools -= await _select_preset_tools(host, preset, added_tools)
        # The baseline may have had the tool through a preset that has been renamed since.
        return sorted(
            added_tools - await _select_preset_tools(host, trial.variant.preset, _get_called_tools(recording))
        )


def describe_external_tools(tools: Collection[ExternalTool]) -> list[Message]:
    """Return the notes of an estimate that say how each of `tools` is handled."""
    notes = []
    for handling, code in _NOTE_CODES.items():
        if names := sorted({tool.name for tool in tools if tool.handling == handling}):
            notes.append(Message(code, names=format_list(names, _MAX_LISTED_TOOLS)))
    if any(tool.handling != "live" for tool in tools):
        notes.append(ALLOW_LIVE_TOOL)
    return notes


def _list_confined_tools(modules: Iterable[str]) -> list[str]:
    packages = (module.removeprefix("@deepseek-ai/dsh-") for module in modules if module.startswith("@deepseek-ai/"))
    return [name for package in packages for name in _CONFINED_TOOLS_BY_PACKAGE.get(package, "").split()]


def _get_called_tools(recording: Run | None) -> set[str]:
    return {call.name for call in recording.trace} if recording else set()


async def _select_preset_tools(host: Host, preset: str | None, names: set[str]) -> set[str]:
    """Return the tools in `names` that `preset` has, or would have if all its MCP servers had started."""
    tools = PresetTools()
    if preset and names:
        with suppress(HostError):  # The preset no longer exists.
            tools = await host.list_preset_tools(preset)
    prefixes = tuple(f"mcp__{server}__" for server in tools.mcp_servers)
    return {name for name in names if name in tools.names or name.startswith(prefixes)}
