"""The typed RPC interface of a running DSH."""

from pathlib import Path
from typing import Any

from msgspec import field

from ..common.codec import Record, decode_json
from .rpc import RpcConnection


class Effort(Record, frozen=True):
    """A reasoning effort level."""

    id: str


class Reasoning(Record, frozen=True):
    """The reasoning effort levels of a model."""

    efforts: tuple[Effort, ...] = ()
    default_effort: str | None = None


class Model(Record, frozen=True):
    """A model in the catalog."""

    id: str
    name: str = ""
    reasoning: Reasoning = Reasoning()


class Provider(Record, frozen=True):
    """A model provider."""

    id: str
    name: str = ""
    models: tuple[Model, ...] = ()


class ProviderFailure(Record, frozen=True):
    """The error that a provider raised while listing its models."""

    id: str
    message: str


class Preset(Record, frozen=True):
    """An agent preset. `broken` is the reason that it cannot be used."""

    id: str
    name: str | None = None
    description: str | None = None
    broken: Any = None


class ModelRoute(Record, frozen=True, omit_defaults=True):
    """The provider, model and options of an agent's requests."""

    provider: str = ""
    model: str = ""
    reasoning_effort: str | None = None
    max_tokens: int | None = None


class Catalog(Record, frozen=True):
    """The providers, models and presets of a host."""

    default: ModelRoute
    groups: tuple[Provider, ...]
    """The providers that can be called. DSH lists no models for a provider without an API key."""
    providers: tuple[Provider, ...]
    failures: tuple[ProviderFailure, ...]
    presets: tuple[Preset, ...]
    default_preset: str
    profile: str = ""
    """The name of the host's profile."""


class PresetTools(Record, frozen=True):
    """The tools that an agent with a preset has, and their sources."""

    names: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    """The running plugins of the preset and of the profile."""
    mcp_servers: tuple[str, ...] = ()
    """The names of the configured MCP servers, including those that failed to start."""


class PluginStatus(Record, frozen=True):
    """A plugin of the host's profile or of a preset."""

    id: str
    name: str
    problem: str | None
    """The reason that the plugin is not running, such as `disabled`."""
    preset: str | None = None
    config_keys: tuple[str, ...] | None = None
    """The keys that its schema declares, or None if they are unknown."""
    effects: tuple[str, ...] = ()
    """The labels of what it has registered, such as `systemPrompt.section()`."""


class HostSession(Record, frozen=True):
    """A live or stored session in the host's session list."""

    session_id: str
    updated_at: int
    running: bool
    blank: bool
    title: str | None = None
    cwd: str | None = None
    origin: str | None = None


class AgentMeta(Record, frozen=True, omit_defaults=True):
    """The session header fields of a new agent."""

    cwd: str
    agent_preset: str
    parent_session: str | None = None
    delegation_depth: int | None = None


class McpServer(Record, frozen=True):
    """How DSH starts a stdio MCP server."""

    server_name: str
    command: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = ""


class HostRuntime(Record, frozen=True):
    """The files and the processes that DSH uses on behalf of an agent."""

    programs: tuple[str, ...]
    """DSH's executable and its entry point. Code mode and the search tools run programs from beside them."""
    skill_directories: tuple[str, ...]
    mcp_servers: tuple[McpServer, ...]


class PathMapping(Record, frozen=True):
    """An entry of an AgentView. `host/path-mapping.mjs` documents the fields."""

    path: str
    source: str | None
    cutoff_ms: float | None = None


class AgentView(Record, frozen=True, kw_only=True):
    """The file system and the variables of a trial's agents. `host/isolation.mjs` documents the fields."""

    root: str
    mappings: tuple[PathMapping, ...]
    missing_path: str
    relocations: tuple[PathMapping, ...]
    mount_options: list[str]
    search_runner: list[str]
    environment: dict[str, str]
    escalated_mount_options: list[str]
    escalated_environment: dict[str, str]


class AgentSpec(Record, frozen=True):
    """The parameters of `trial.start`. `host/trials.mjs` documents the fields."""

    session_id: str
    title: str
    meta: AgentMeta
    options: ModelRoute
    policy: tuple[tuple[str, dict[str, str]], ...]
    system_prompt: str | None
    view: AgentView
    mcp_servers: tuple[McpServer, ...]
    repeats_approvals: bool
    hidden_tools: tuple[str, ...]
    recorded_tools: tuple[str, ...]
    confined_tools: tuple[str, ...]
    """These run immediately. For any other tool, the shim calls `trial.resolveExternalToolCall` first."""
    recorded_model: bool
    events: tuple[str, ...]


class TrialEvent(Record, frozen=True):
    """An event of a trial's root session or of a subagent's session. `line` is its JSON in the log."""

    trial: str
    session_id: str
    type: str
    line: str

    def decode_data(self) -> Any:
        """Return the `data` field of the event."""
        event: Any = decode_json(self.line.encode(), Any, "trial.reportEvent")
        return event["data"]


class CloseResult(Record, frozen=True):
    """The result of `trial.close`."""

    persisted: bool
    """Whether DSH confirmed that it stored the log."""
    log: str | None = None
    """The session's log, or None if the agent was already closed."""
    idle: bool = False
    """Whether the agent and its subagents were idle, so that nothing was interrupted."""


class Host:
    """A running DSH. Each method can raise HostError or HostDisconnectedError."""

    def __init__(self, rpc: RpcConnection) -> None:
        self.rpc = rpc
        self.mounting_runner: list[str] | None = None
        """The cached result of `find_mounting_runner`."""

    async def get_catalog(self) -> Catalog:
        """Return the providers, models and presets."""
        return await self.rpc.send_request("getCatalog", {}, Catalog)

    async def list_plugins(self) -> tuple[PluginStatus, ...]:
        """Return the plugins of the profile and of the presets, running or not."""
        return await self.rpc.send_request("listPlugins", {}, tuple[PluginStatus, ...])

    async def list_preset_tools(self, preset: str) -> PresetTools:
        """Return the tools that an agent with `preset` has."""
        return await self.rpc.send_request("listPresetTools", {"preset": preset}, PresetTools)

    async def list_sessions(self) -> tuple[HostSession, ...]:
        """Return the live and stored sessions."""
        return await self.rpc.send_request("listSessions", {}, tuple[HostSession, ...])

    async def read_log(self, session_id: str) -> str:
        """Return the log of the live or stored session `session_id`, in format version 4."""
        return await self.rpc.send_request("readSessionLog", {"sessionId": session_id}, str)

    async def confine_command(self, argv: list[str], workspace: Path) -> list[str]:
        """Return `argv` wrapped in the host's sandbox, so that it can write only in `workspace`."""
        return await self.rpc.send_request("confineCommand", {"argv": argv, "workspaceRoot": str(workspace)}, list[str])

    async def describe_runtime(self, preset: str | None) -> HostRuntime:
        """Return the runtime of an agent with `preset`, or without one that of the profile."""
        return await self.rpc.send_request("describeRuntime", {"preset": preset}, HostRuntime)

    async def get_environment(self) -> dict[str, str]:
        """Return the environment variables of DSH, including secrets. They differ from the sidecar's."""
        return await self.rpc.send_request("getEnvironment", {}, dict[str, str])

    async def get_login_url(self) -> str:
        """Return the URL that authenticates a browser to DSH's web server."""
        return await self.rpc.send_request("getLoginUrl", {}, str)

    async def start_agent(self, spec: AgentSpec) -> None:
        """Create the root agent that `spec` describes."""
        await self.rpc.send_request("trial.start", spec, None)

    async def send_prompt(self, session_id: str, text: str, background_seconds: float, source: str | None) -> None:
        """Send `text` to `session_id` as a message from `source`, and wait until the agent and its subagents are idle.

        Without `source`, `text` is a slash command. Background jobs are awaited for at most `background_seconds`.
        """
        params = {"text": text, "source": source and {"kind": source}, "backgroundMs": background_seconds * 1000}
        await self.rpc.send_request("trial.prompt", {"sessionId": session_id, **params}, None)

    async def close_agent(self, session_id: str, cause: str) -> CloseResult:
        """Cancel the agent `session_id` and its subagents with `cause`, and dispose of it."""
        return await self.rpc.send_request("trial.close", {"sessionId": session_id, "cause": cause}, CloseResult)

    async def get_tool_registration_error(self) -> str | None:
        """Return the error with which DSH rejected an experiment tool, if any."""
        return await self.rpc.send_request("tools.getRegistrationError", {}, str | None)

    async def unregister_tools(self, reason: str) -> None:
        """Unregister the experiment tools, and print `reason` in DSH's log."""
        await self.rpc.send_request("tools.unregister", {"reason": reason}, None)
