"""The one accessor for the texts that dsh-agent-lab 0.4 truncated."""

from typing import Literal, overload

from .run import Call, Run


@overload
def is_truncated(record: Call, field_name: Literal["args", "result"]) -> bool: ...
@overload
def is_truncated(record: Run, field_name: Literal["prompt", "final_text"]) -> bool: ...
def is_truncated(record: Call | Run, field_name: str) -> bool:
    """Return whether the field `field_name` of `record` is only a prefix of the real text, whose rest is unknown.

    Truncated `args` are the start of the arguments' JSON, as a string.
    """
    if isinstance(record, Call):
        return record.args_truncated if field_name == "args" else record.result_truncated
    return record.prompt_truncated if field_name == "prompt" else record.final_text_truncated
