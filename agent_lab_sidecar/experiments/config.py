"""The `config` of the plugin's row in a DSH profile."""

from typing import Annotated, Any

from msgspec import Meta

from ..common.codec import StrictRecord
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..common.validation import convert_value
from ..records.constraints import NonBlankString

# The tool names that model providers accept.
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
TokenLimit = Annotated[int, Meta(gt=0, lt=2**53)]


class PluginConfig(StrictRecord, frozen=True):
    """The validated configuration. The shim takes the defaults of the first four fields from `plugin.json`."""

    experiment_tools: bool
    list_tool_name: ToolName
    run_tool_name: ToolName
    compare_tool_name: ToolName
    python: str | None = None
    max_depth: Annotated[int, Meta(ge=0)] = 3
    max_tokens: TokenLimit | None = None
    allowed_presets: Annotated[tuple[NonBlankString, ...], Meta(min_length=1)] = ("standard", "ptc", "minimal")
    record_experiments: bool = True
    live_tools: tuple[NonBlankString, ...] = ()

    def __post_init__(self) -> None:
        if name := _find_duplicate((self.list_tool_name, self.run_tool_name, self.compare_tool_name)):
            raise ValueError(Message("experiments.duplicate-tool-name", name=name))
        if preset := _find_duplicate(self.allowed_presets):
            raise ValueError(Message("experiments.duplicate-preset", preset=preset))


def read_config(raw_config: dict[str, Any]) -> PluginConfig:
    """Validate `raw_config`. Raise InvalidInputError, which names the invalid key."""
    try:
        return convert_value(raw_config, PluginConfig, "config")
    except InvalidInputError as error:
        raise InvalidInputError(Message("experiments.invalid-config", reason=error.to_message())) from None


def _find_duplicate(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)
