"""Puts plain classes on a gRPC server, with authentication in front of every call.

A method of a public service takes (request, caller); one of an internal service takes (request).
"""

import asyncio
import hmac
import logging
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from coterie import access
from coterie.directory import Directory
from coterie.errors import Code, CoterieError, Refusal, denied, invalid, unavailable
from coterie.internal.v1 import multiplex_pb2
from coterie.rpc.calling import OURS, OWNER, RETRY_AFTER, SHARED_OPTIONS, Moved, error_of, token_of
from coterie.rpc.multiplex import MultiplexService
from coterie.rpc.rules import RULES, Rule
from coterie.tls import TlsFiles
from coterie.v1.people_pb2 import User

log = logging.getLogger(__name__)

PUBLIC_PACKAGE = "coterie.v1"
_MESSAGE_BYTES = 1500
_OPTIONS = (
    *SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # Past these, gRPC cancels calls that Python has not picked up yet. Admission is the runner's job.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(slots=True)
class Caller:
    user: User
    token: str


class Server:
    def __init__(self, directory: Directory, service_token: str) -> None:
        self._directory = directory
        self._service_token = service_token.encode()
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._public: list[str] = []
        self._open_streams: set[asyncio.Timeout] = set()
        self.audit: Callable[[str, str, Refusal], None] | None = None
        """Is told who was refused which method."""
        self._streams: dict[str, Callable[[bytes, str], AsyncGenerator[bytes, None]]] = {}
        self.add(multiplex_pb2.DESCRIPTOR.services_by_name["MultiplexService"], MultiplexService(self._open))

    def listen(self, address: str, tls: TlsFiles) -> int:
        """Returns the port."""
        if not tls.cert:
            return self._server.add_insecure_port(address)
        _, key, cert = tls.read()
        assert key and cert
        return self._server.add_secure_port(address, grpc.ssl_server_credentials([(key, cert)]))

    def add(self, service: ServiceDescriptor, handler: object, only: Collection[str] = ()) -> None:
        methods = {
            m.name: self._bind(m, getattr(handler, m.name)) for m in service.methods if m.name in only or not only
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, methods)])
        if service.file.package == PUBLIC_PACKAGE:
            self._public.append(service.full_name)

    async def start(self) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([*self._public, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        for name in self._public:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self, grace: float = 0.5) -> None:
        await self._health.enter_graceful_shutdown()
        # Some streams never end by themselves. Their callers attach again elsewhere.
        for life in self._open_streams:
            if not life.expired():
                life.reschedule(asyncio.get_running_loop().time() + grace / 4)
        await self._server.stop(grace)

    def _identifier(self, method: MethodDescriptor) -> Callable[[str], tuple[Caller, ...]]:
        def service(token: str) -> tuple[Caller, ...]:
            if not hmac.compare_digest(token.encode(), self._service_token):
                raise denied("only Coterie's own services may make this call")
            return ()

        if method.containing_service.file.package != PUBLIC_PACKAGE:
            return service
        rule = RULES[method.full_name]

        def person(token: str) -> tuple[Caller, ...]:
            user = self._directory.authenticate(token)
            if rule in (Rule.ADMIN, Rule.BUILDER):
                (access.require_admin if rule is Rule.ADMIN else access.require_builder)(user, "do this")
            return (Caller(user, token),)

        return (lambda token: ()) if rule is Rule.OPEN else person

    def _explain(self, method: MethodDescriptor, token: str, cause: Exception) -> CoterieError:
        if isinstance(cause, Refusal) and self.audit:
            with suppress(CoterieError):
                actor = self._directory.authenticate(token).name
                self.audit(actor, method.name, cause)
        return _presentable(method, cause)

    def _open(self, method: str, token: str, request: bytes) -> AsyncGenerator[bytes, None]:
        if method not in self._streams:
            raise CoterieError(Code.UNIMPLEMENTED, f"this service has no stream {method}")
        return self._streams[method](request, token)

    def _bind(self, method: MethodDescriptor, handle: Callable[..., Any]) -> "grpc.RpcMethodHandler[Any, Any]":
        identify = self._identifier(method)
        parse = GetMessageClass(method.input_type).FromString
        streams_in = method.client_streaming

        def begin(request: Any, token: str) -> Any:
            caller = identify(token)
            return handle((parse(data) async for data in request) if streams_in else parse(request), *caller)

        async def responses(request: Any, token: str) -> AsyncGenerator[bytes, None]:
            try:
                checked = self._directory.revision
                async with aclosing(begin(request, token)) as messages:
                    async for message in messages:
                        # A stream ends when its token is revoked.
                        if checked != self._directory.revision:
                            checked = self._directory.revision
                            identify(token)
                        yield message.SerializeToString()
            except Exception as error:
                raise self._explain(method, token, error) from None

        async def reply(request: Any, context: Context) -> Any:
            try:
                return (await begin(request, _token(context))).SerializeToString()
            except Exception as error:
                await _abort(context, self._explain(method, _token(context), error))

        async def stream(request: Any, context: Context) -> None:
            try:
                async with asyncio.timeout(None) as life, aclosing(responses(request, _token(context))) as messages:
                    self._open_streams.add(life)
                    async for message in messages:
                        await context.write(message)
            except TimeoutError:
                await _abort(context, unavailable("the service is shutting down; try again"))
            except CoterieError as error:
                await _abort(context, error)
            finally:
                self._open_streams.discard(life)

        if not method.server_streaming:
            return (grpc.stream_unary_rpc_method_handler if streams_in else grpc.unary_unary_rpc_method_handler)(reply)
        if streams_in:
            return grpc.stream_stream_rpc_method_handler(stream)
        self._streams[method.full_name] = responses
        return grpc.unary_stream_rpc_method_handler(stream)


def _token(context: Context) -> str:
    return token_of(
        next((str(value) for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    )


def _presentable(method: MethodDescriptor, cause: Exception) -> CoterieError:
    if isinstance(cause, CoterieError):
        return cause
    if isinstance(cause, grpc.aio.AioRpcError):
        return error_of(cause)
    if isinstance(cause, DecodeError):
        return invalid(f"the request is not a valid {method.input_type.name}")
    log.error("%s failed", method.full_name, exc_info=cause)
    return CoterieError(Code.INTERNAL, "the server failed; its log says why")


async def _abort(context: Context, error: CoterieError) -> NoReturn:
    trailers = [(OURS, "1")]
    if error.retry_after is not None:
        trailers.append((RETRY_AFTER, str(error.retry_after)))
    if isinstance(error, Moved):
        trailers.append((OWNER, error.owner))
    # The message travels in a header, percent-encoded.
    message = error.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[error.code.name], message, tuple(trailers))
