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


class Refusal(CoterieError):
    """The gate said no. The audit log gets `reason`, and the caller perhaps only that nothing is there."""

    def __init__(self, code: Code, message: str, reason: str, agent: str = "") -> None:
        super().__init__(code, message)
        self.reason = reason
        self.agent = agent


def invalid(message: str) -> CoterieError:
    return CoterieError(Code.INVALID_ARGUMENT, message)


def not_found(message: str) -> CoterieError:
    return CoterieError(Code.NOT_FOUND, message)


def denied(message: str, agent: str = "") -> CoterieError:
    """The message goes into the audit log too, so it must hold nothing personal."""
    return Refusal(Code.PERMISSION_DENIED, message, message, agent)


def hidden(message: str, reason: str, agent: str = "") -> CoterieError:
    """Forbidden, to someone who may not know that the thing exists."""
    return Refusal(Code.NOT_FOUND, message, reason, agent)


def unavailable(message: str) -> CoterieError:
    """The same call may work if it is made again."""
    return CoterieError(Code.UNAVAILABLE, message)
