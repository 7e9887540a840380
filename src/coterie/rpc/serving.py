"""Puts plain classes on a gRPC server, with authentication in front of every call.

A method of a public service takes (request, caller); one of an internal service takes (request).
"""

import hmac
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from coterie.directory import Directory
from coterie.errors import Code, CoterieError, denied, invalid
from coterie.rpc.calling import OURS, OWNER, RETRY_AFTER, SHARED_OPTIONS, Moved, error_of, token_of
from coterie.tls import TlsFiles
from coterie.v1.people_pb2 import User

log = logging.getLogger(__name__)

PUBLIC_PACKAGE = "coterie.v1"
# These carry their credential in the request.
WITHOUT_TOKEN = frozenset({"coterie.v1.PeopleService.RedeemInvite"})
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
        await self._server.stop(grace)

    def _identifier(self, method: MethodDescriptor) -> Callable[[str], tuple[Caller, ...]]:
        def person(token: str) -> tuple[Caller, ...]:
            return (Caller(self._directory.authenticate(token), token),)

        def service(token: str) -> tuple[Caller, ...]:
            if not hmac.compare_digest(token.encode(), self._service_token):
                raise denied("only Coterie's own services may make this call")
            return ()

        if method.full_name in WITHOUT_TOKEN:
            return lambda token: ()
        return person if method.containing_service.file.package == PUBLIC_PACKAGE else service

    def _bind(self, method: MethodDescriptor, handle: Callable[..., Any]) -> "grpc.RpcMethodHandler[Any, Any]":
        identify = self._identifier(method)
        parse = GetMessageClass(method.input_type).FromString
        streams_in = method.client_streaming

        def begin(request: Any, context: Context) -> Any:
            header = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
            caller = identify(token_of(str(header)))
            return handle((parse(data) async for data in request) if streams_in else parse(request), *caller)

        async def reply(request: Any, context: Context) -> Any:
            try:
                return (await begin(request, context)).SerializeToString()
            except Exception as error:
                await _abort(context, method, error)

        async def stream(request: Any, context: Context) -> AsyncIterator[bytes]:
            try:
                async with aclosing(begin(request, context)) as responses:
                    async for response in responses:
                        yield response.SerializeToString()
            except Exception as error:
                await _abort(context, method, error)

        if method.server_streaming:
            return (grpc.stream_stream_rpc_method_handler if streams_in else grpc.unary_stream_rpc_method_handler)(
                stream
            )
        return (grpc.stream_unary_rpc_method_handler if streams_in else grpc.unary_unary_rpc_method_handler)(reply)


async def _abort(context: Context, method: MethodDescriptor, cause: Exception) -> NoReturn:
    if isinstance(cause, CoterieError):
        error = cause
    elif isinstance(cause, grpc.aio.AioRpcError):
        error = error_of(cause)
    elif isinstance(cause, DecodeError):
        error = invalid(f"the request is not a valid {method.input_type.name}")
    else:
        log.error("%s failed", method.full_name, exc_info=cause)
        error = CoterieError(Code.INTERNAL, "the server failed; its log says why")
    trailers = [(OURS, "1")]
    if error.retry_after is not None:
        trailers.append((RETRY_AFTER, str(error.retry_after)))
    if isinstance(error, Moved):
        trailers.append((OWNER, error.owner))
    status = grpc.StatusCode[error.code.name]
    # The message travels in a header, percent-encoded.
    message = error.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(status, message, tuple(trailers))
