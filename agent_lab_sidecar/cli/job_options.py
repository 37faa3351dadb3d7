"""What the commands that start a job share: the scheduler option, and the validation of their requests."""

from collections.abc import Mapping

import click
import msgspec

from ..common.codec import StrictRecord
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..common.validation import describe_decode_error

scheduler_option = click.option(
    "--scheduler", "scheduler_address", metavar="ADDRESS", help="Run the trials on the workers of this Dask scheduler."
)
_OPTIONS_BY_KEY_PATH: Mapping[str, str] = frozendict(
    {f"{prefix}{key}": f"--max-{key}" for prefix in ("", "budget.") for key in ("tokens", "minutes")}
)


def validate_request[RequestT: StrictRecord](request: RequestT) -> RequestT:
    """Return `request` if it meets the constraints that HTTP would apply. The error names the command's option."""
    fields = msgspec.to_builtins(request)
    try:
        return msgspec.convert(fields, type(request))
    except msgspec.ValidationError as error:
        message = describe_decode_error(error, fields)
    key_path = str(message.parameters.get("key_path", ""))
    names = {field.encode_name: field.name for field in msgspec.structs.fields(request)}
    options = {parameter.name: parameter.opts[0] for parameter in click.get_current_context().command.params}
    option = _OPTIONS_BY_KEY_PATH.get(key_path) or options.get(names.get(key_path.partition("[")[0], ""))
    if option:
        message = Message(message.code, **{**message.parameters, "key_path": option, "subject": option})
    raise InvalidInputError(message)
