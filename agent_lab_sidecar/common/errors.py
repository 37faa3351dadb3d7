"""The errors that users see. Each has a category, a message that names the cause, and a remedy."""

from .messages import Message, join_messages


class LabError(Exception):
    """The base class. `code` is the category in JSON output, and `status` the HTTP status."""

    code = "error"
    status = 500

    def __init__(self, message: Message, remedy: Message | None = None, *, setting: str | None = None) -> None:
        """Without `remedy`, the catalog's remedy for `message` is used.

        `setting` names the invalid field of a variant, so that a suite can report its line.
        """
        self.message = message
        self.remedy = message.get_remedy() if remedy is None else remedy
        self.setting = setting
        super().__init__(self.message, self.remedy)

    def to_message(self) -> Message:
        """Return the message followed by the remedy."""
        return join_messages(self.message, self.remedy)

    def to_dict(self) -> dict[str, object]:
        """Return the `error` object of JSON output. Its code and parameters are those of the cause, not of a label."""
        cause, labels = self.message, []
        while cause.code in ("common.labelled", "sequence"):
            match cause.parameters:
                case {"label": label, "message": Message() as cause}:
                    labels.append(str(label))
                case {"parts": (Message() as cause, *_)}:
                    pass
                case _:
                    break
        return {
            "code": self.code,
            "message": self.message,
            "remedy": self.remedy,
            "messageCode": cause.code,
            "parameters": {**({"source": ": ".join(labels)} if labels else {}), **cause.parameters},
        }

    def __str__(self) -> str:
        return str(self.to_message())


class InvalidInputError(LabError):
    """An option, a request or a file is invalid."""

    code = "bad-input"
    status = 400


class ForbiddenError(LabError):
    """The request is valid, but this caller may not make it."""

    code = "forbidden"
    status = 403


class NotFoundError(LabError):
    """A run, task, job or file does not exist."""

    code = "not-found"
    status = 404


class ConflictError(LabError):
    """The operation conflicts with the current state or with another process."""

    code = "conflict"
    status = 409


class LimitExceededError(LabError):
    """The input exceeds a documented limit."""

    code = "too-large"
    status = 413


class StoreError(LabError):
    """A file of the store cannot be read or written."""

    code = "store"


class UnavailableError(LabError):
    """The host, an API key or the sandbox is missing. This is never the agent's failure."""

    code = "unavailable"
    status = 503
