"""The Connect protocol, which carries the gRPC API over plain HTTP: its framing and its errors."""

import json
import struct
from collections.abc import AsyncGenerator, Generator, Iterable
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from coterie.errors import Code, CoterieError

M = TypeVar("M", bound=Message)

# Before each message of a stream: flags, then the length.
HEADER = struct.Struct(">BI")
COMPRESSED = 1
END = 2

# The streams of runs and meetings get an empty message this often. Three missed ones mean a frozen gateway.
HEARTBEAT_SECONDS = 5


def patience(path: str) -> float:
    """How long a client waits for the next bytes of an answer."""
    if path.endswith(("/StartRun", "/WatchRun", "/WatchMeeting")):
        return 3 * HEARTBEAT_SECONDS
    return 600 if path.endswith("/Apply") else 45


HTTP_STATUS = {
    Code.CANCELLED: 499,
    Code.UNKNOWN: 500,
    Code.INVALID_ARGUMENT: 400,
    Code.DEADLINE_EXCEEDED: 504,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.PERMISSION_DENIED: 403,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.FAILED_PRECONDITION: 400,
    Code.ABORTED: 409,
    Code.OUT_OF_RANGE: 400,
    Code.UNIMPLEMENTED: 501,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
    Code.DATA_LOSS: 500,
    Code.UNAUTHENTICATED: 401,
}


class Transport(Protocol):
    def unary(self, path: str, request: Message, kind: type[M]) -> M: ...

    def stream(self, path: str, request: Message, kind: type[M]) -> Generator[M, None, None]: ...

    def upload(self, path: str, requests: Iterable[Message], kind: type[M]) -> M: ...


class AsyncTransport(Protocol):
    async def unary(self, path: str, request: Message, kind: type[M]) -> M: ...

    def stream(self, path: str, request: Message, kind: type[M]) -> AsyncGenerator[M, None]: ...

    async def upload(self, path: str, requests: Iterable[Message], kind: type[M]) -> M: ...


def envelope(data: bytes, flags: int = 0) -> bytes:
    return HEADER.pack(flags, len(data)) + data


def error_json(error: CoterieError) -> dict[str, str]:
    return {"code": error.code, "message": error.message}


def end_of_stream(error: CoterieError | None) -> bytes:
    end: dict[str, object] = {"error": error_json(error)} if error else {}
    if error and error.retry_after:
        end["metadata"] = {"retry-after": [f"{error.retry_after:g}"]}
    return envelope(json.dumps(end).encode(), END)


def check_end(data: bytes) -> None:
    """Raises the error that a stream ended with, if any."""
    end = json.loads(data)
    if error := end.get("error"):
        waits = end.get("metadata", {}).get("retry-after")
        raise CoterieError(Code(error["code"]), error["message"], retry_after=float(waits[0]) if waits else None)


def refusal(url: str, status: int, body: bytes, retry_after: str | None) -> CoterieError:
    """The error in an HTTP response that is not a success."""
    try:
        error = json.loads(body)
        return CoterieError(Code(error["code"]), error["message"], retry_after=float(retry_after or 0) or None)
    except (ValueError, KeyError, TypeError):
        code = Code.UNAVAILABLE if status in (502, 503, 504) else Code.UNKNOWN
        return CoterieError(code, f"{url} gave HTTP {status}, which is not Coterie's answer; check COTERIE_URL")


def unreachable(url: str, cause: Exception) -> CoterieError:
    why = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    if not why.isprintable():
        why = "it does not speak HTTP/1.1; gRPC is on the port after the gateway's"
    return CoterieError(
        Code.UNAVAILABLE, f"cannot reach Coterie at {url} ({why}); run `coterie up`, or set COTERIE_URL"
    )
