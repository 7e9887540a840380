"""The one error type that crosses service boundaries."""

from enum import StrEnum


class Code(StrEnum):
    """gRPC's status codes, as the Connect protocol spells them."""

    CANCELLED = "canceled"
    UNKNOWN = "unknown"
    INVALID_ARGUMENT = "invalid_argument"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    NOT_FOUND = "not_found"
    ALREADY_EXISTS = "already_exists"
    PERMISSION_DENIED = "permission_denied"
    RESOURCE_EXHAUSTED = "resource_exhausted"
    FAILED_PRECONDITION = "failed_precondition"
    ABORTED = "aborted"
    OUT_OF_RANGE = "out_of_range"
    UNIMPLEMENTED = "unimplemented"
    INTERNAL = "internal"
    UNAVAILABLE = "unavailable"
    DATA_LOSS = "data_loss"
    UNAUTHENTICATED = "unauthenticated"


class CoterieError(Exception):
    """A refusal or a failure, with a message fit to show to the caller."""

    def __init__(self, code: Code, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_after = retry_after


def invalid(message: str) -> CoterieError:
    return CoterieError(Code.INVALID_ARGUMENT, message)


def not_found(message: str) -> CoterieError:
    return CoterieError(Code.NOT_FOUND, message)


def denied(message: str) -> CoterieError:
    return CoterieError(Code.PERMISSION_DENIED, message)


def unavailable(message: str) -> CoterieError:
    """The same call may work if it is made again."""
    return CoterieError(Code.UNAVAILABLE, message)
