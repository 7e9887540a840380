"""Channels to other services, and their errors as CoterieError."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import grpc

from coterie import limits
from coterie.errors import Code, CoterieError, unavailable
from coterie.tls import TlsFiles

T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]

# Services are dialled by address, and hosts come and go, so every certificate carries this one name.
TLS_NAME = "coterie.internal"
# Marks an error that a handler raised, as opposed to one of the connection.
OURS = "coterie-error"
RETRY_AFTER = "retry-after"
OWNER = "coterie-owner"

SHARED_OPTIONS = (
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 4000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_channelz", 0),
)
_OPTIONS = (
    *SHARED_OPTIONS,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.lb_policy_name", "round_robin"),
)


class Moved(CoterieError):
    """Another host owns the session."""

    def __init__(self, owner: str) -> None:
        super().__init__(Code.UNAVAILABLE, "the session is moving between hosts; try again")
        self.owner = owner


def bearer(token: str) -> Metadata:
    return (("authorization", f"Bearer {token}"),)


def token_of(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def dial(address: str, tls: TlsFiles) -> grpc.aio.Channel:
    """`address` is HOST:PORT, where the name may stand for several replicas, or a list of IP:PORT."""
    target = f"ipv4:{address}" if "," in address else address
    if not tls.cert:
        return grpc.aio.insecure_channel(target, _OPTIONS)
    options = (*_OPTIONS, ("grpc.ssl_target_name_override", TLS_NAME))
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(tls.read()[0]), options)


def error_of(error: grpc.aio.AioRpcError) -> CoterieError:
    trailers = {key: str(value) for key, value in tuple(error.trailing_metadata() or ())}
    code = Code[error.code().name]
    if OWNER in trailers:
        return Moved(trailers[OWNER])
    if OURS not in trailers and code not in (Code.RESOURCE_EXHAUSTED, Code.UNIMPLEMENTED):
        return unavailable("a service is not answering; try again soon")
    retry_after = float(trailers[RETRY_AFTER]) if RETRY_AFTER in trailers else None
    return CoterieError(code, error.details() or code, retry_after=retry_after)


@contextmanager
def translated() -> Iterator[None]:
    """Raises gRPC's failures as CoterieError."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise error_of(error) from None
    except grpc.aio.UsageError:
        raise unavailable("a connection was closed; try again") from None
    except asyncio.CancelledError:
        # Closing a channel cancels its calls, which looks the same as this task being cancelled.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise unavailable("a connection was closed; try again") from None


async def back_off(failures: int) -> None:
    """A short, jittered wait between tries of an internal call."""
    await asyncio.sleep(min(0.05 * 2 ** min(failures, 8), 0.6) * random.uniform(0.5, 1))


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call until the store or service behind it is back."""
    failures = 0
    while True:
        try:
            return await attempt()
        except CoterieError as error:
            if error.code is not Code.UNAVAILABLE:
                raise
        await back_off(failures)
        failures += 1
