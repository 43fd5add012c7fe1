"""The exception type of the client."""

import re

# gRPC status code names, indexed by code.
STATUS_CODE_NAMES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND"),
    *("ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"),
    *("ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"),
    "UNAUTHENTICATED",
)


class Error(RuntimeError):
    """An engine or a server rejected a call or failed it, or the server was unreachable.

    Args:
        message: The cause.
        code: The name of the gRPC status code. Also an attribute.
        retry_in: The delay in seconds after which a retry may succeed, or None if the error is not
            transient. Also an attribute.
    """

    def __init__(
        self, message: str, code: str | None = None, retry_in: float | None = None
    ) -> None:
        super().__init__(message)
        if code is None:
            # A DataLoader recreates a worker's exception from its traceback, which has the note.
            code = ["UNKNOWN", *re.findall(r"^gRPC status: (\w+)$", message, re.MULTILINE)][-1]
        self.code, self.retry_in = code, retry_in
        self.__notes__ = [f"gRPC status: {code}"]

    @classmethod
    def of(cls, status: int, message: str, retry_in: float | None = None) -> "Error":
        """Creates an error with `message` and `retry_in` from the numeric gRPC code `status`."""
        code = STATUS_CODE_NAMES[status] if status < len(STATUS_CODE_NAMES) else "UNKNOWN"
        return cls(message, code, retry_in)
