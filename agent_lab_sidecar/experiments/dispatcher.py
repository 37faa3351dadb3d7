"""Validates the configuration of the experiment tools, and dispatches their calls."""

import logging
from typing import Any

import anyio

from ..common.codec import Record
from ..common.errors import InvalidInputError, LabError, UnavailableError
from ..common.messages import Message, join_messages
from ..dsh.rpc import HostDisconnectedError
from ..trials.preflight import require_preset
from ..trials.runner import TrialRunner
from .config import PluginConfig, read_config
from .tools import Experiment, ToolCall

log = logging.getLogger(__name__)


class _CancelRequest(Record, frozen=True):
    id: str


class ExperimentDispatcher:
    """Handles the shim's `experiment.*` methods. Calls wait until `validate_config` has finished."""

    def __init__(self, runner: TrialRunner, raw_config: dict[str, Any]) -> None:
        self._runner, self._raw_config = runner, raw_config
        self._cancel_events: dict[str, anyio.Event] = {}
        self._validated = anyio.Event()
        self._validation_result: PluginConfig | LabError = HostDisconnectedError()
        runner.host.rpc.register_handler("experiment.call", self._handle_call)
        runner.host.rpc.register_handler("experiment.cancel", self._handle_cancel)

    async def validate_config(self) -> None:
        """Validate the configuration against the host, and unregister the tools if it is invalid."""
        try:
            self._validation_result = await self._read_config_or_unregister_tools()
        except LabError as error:
            self._validation_result = error
        except Exception as error:
            # Recording and replay work without the tools, so this must not close the connection.
            log.exception("Validation of the plugin configuration failed")
            self._validation_result = LabError(Message("common.unexpected-error", error=repr(error)))
        finally:
            self._validated.set()

    async def get_startup_error(self) -> LabError | None:
        """Wait for the validation, and return the error that disabled the tools, if any."""
        await self._validated.wait()
        return self._validation_result if isinstance(self._validation_result, LabError) else None

    async def _read_config_or_unregister_tools(self) -> PluginConfig:
        host = self._runner.host
        try:
            config = read_config(self._raw_config)
            if config.experiment_tools:
                if reason := await host.get_tool_registration_error():
                    raise InvalidInputError(Message("experiments.registration-failed", reason=reason))
                catalog = await host.get_catalog()
                for preset in config.allowed_presets:
                    require_preset(catalog, preset, Message("experiments.correct-allowed-presets"))
        except LabError as cause:
            error = UnavailableError(join_messages(Message("experiments.tools-disabled"), cause.message), cause.remedy)
            await host.unregister_tools(str(error))
            raise error from None
        return config

    async def _handle_call(self, call: ToolCall) -> object:
        cancelled = self._cancel_events[call.id] = anyio.Event()
        try:
            await self._validated.wait()
            if isinstance(self._validation_result, LabError):
                raise self._validation_result
            return await Experiment(self._runner, self._validation_result, call, cancelled).execute()
        finally:
            del self._cancel_events[call.id]

    def _handle_cancel(self, request: _CancelRequest) -> None:
        if request.id in self._cancel_events:
            self._cancel_events[request.id].set()
