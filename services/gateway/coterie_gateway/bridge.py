"""The gRPC API as Connect, in JSON or binary, made from the descriptors. It has no handler of its own."""

import asyncio
import math
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

import grpc
from aiohttp import web
from google.protobuf import json_format
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from coterie import connect, limits
from coterie.directory import Directory
from coterie.errors import Code, CoterieError, invalid
from coterie.rpc.calling import Metadata, bearer, token_of, translated
from coterie.rpc.rules import RULES, Rule
from coterie_gateway.heartbeat import Heartbeat

_GZIP = 16 + zlib.MAX_WBITS
_BAD_ENCODING = "the body is not encoded as its headers say"
_WITHOUT_TOKEN_BYTES = 64 * limits.KB


def error_headers(error: CoterieError) -> dict[str, str]:
    headers = {"Retry-After": str(math.ceil(error.retry_after))} if error.retry_after else {}
    return headers | ({"WWW-Authenticate": "Bearer"} if error.code is Code.UNAUTHENTICATED else {})


def error_response(error: CoterieError, status: int | None = None) -> web.Response:
    status = status or connect.HTTP_STATUS[error.code]
    return web.json_response(connect.error_json(error), status=status, headers=error_headers(error))


def too_large(most: int) -> CoterieError:
    return invalid(f"the request is larger than {limits.size(most)}")


async def read_body(request: web.Request, most: int = limits.REQUEST_BYTES) -> bytes:
    if (request.content_length or 0) > most:
        raise too_large(most)
    try:
        return await (request if most == request.client_max_size else request.clone(client_max_size=most)).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large(most) from None
    except web.RequestPayloadError:
        raise invalid(_BAD_ENCODING) from None


class Bridge:
    """One method."""

    def __init__(
        self, method: MethodDescriptor, channel: grpc.aio.Channel, directory: Directory, heartbeat: Heartbeat
    ) -> None:
        self.path = f"/{method.containing_service.full_name}/{method.name}"
        self._method = method
        shape = "_".join("stream" if s else "unary" for s in (method.client_streaming, method.server_streaming))
        # Without serializers, it takes and gives bytes.
        self._call = getattr(channel, shape)(self.path)
        self._directory = directory
        self._request = GetMessageClass(method.input_type)
        self._response = GetMessageClass(method.output_type)
        self._streams = method.client_streaming or method.server_streaming
        self._heartbeat = heartbeat
        self._beats = "update" in method.output_type.fields_by_name
        self._open = RULES[method.full_name] is Rule.OPEN

    async def handle(self, request: web.Request) -> web.StreamResponse:
        family = "application/connect+" if self._streams else "application/"
        codec = request.content_type.removeprefix(family)
        if codec not in ("json", "proto"):
            return error_response(invalid(f"the Content-Type must be {family}json or {family}proto"), 415)
        if self._streams:
            return await self._stream(request, codec == "json")
        try:
            credentials = self._credentials(request)
            body = await read_body(request, _WITHOUT_TOKEN_BYTES if self._open else limits.REQUEST_BYTES)
            with translated():
                answer = await self._call(self._decode(body, codec == "json"), metadata=credentials)
        except CoterieError as error:
            return error_response(error)
        return web.Response(body=self._encode(answer, codec == "json"), content_type=request.content_type)

    def _credentials(self, request: web.Request) -> Metadata:
        """The service checks the token again. Checking it here spares reading a stranger's body."""
        if self._open:
            return ()
        token = token_of(request.headers.get("Authorization", ""))
        self._directory.authenticate(token)
        return bearer(token)

    def _decode(self, data: bytes, is_json: bool) -> bytes:
        if not is_json:
            return data
        try:
            return json_format.Parse(data.decode("utf-8-sig") or "{}", self._request()).SerializeToString()
        except (json_format.ParseError, ValueError, TypeError, RecursionError) as error:
            cause = " ".join(str(error).split())[:400]
            raise invalid(f"the request is not a valid {self._method.input_type.name}: {cause}") from None

    def _encode(self, data: bytes, is_json: bool) -> bytes:
        return json_format.MessageToJson(self._response.FromString(data), indent=None).encode() if is_json else data

    async def _stream(self, request: web.Request, is_json: bool) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": request.content_type, "X-Accel-Buffering": "no"})
        failure = None
        with suppress(ConnectionError):
            try:
                if self._beats:
                    await response.prepare(request)
                with self._heartbeat.on(response, connect.envelope(self._encode(b"", is_json)) if self._beats else b""):
                    async with aclosing(self._answers(request, is_json)) as answers:
                        async for answer in answers:
                            await response.prepare(request)
                            await response.write(connect.envelope(self._encode(answer, is_json)))
            except CoterieError as error:
                failure = error
            await response.prepare(request)
            await response.write_eof(connect.end_of_stream(failure))
        return response

    async def _answers(self, request: web.Request, is_json: bool) -> AsyncGenerator[bytes, None]:
        credentials = self._credentials(request)
        messages = (self._decode(data, is_json) async for data in _envelopes(request))
        if self._method.client_streaming:
            yield await self._upload(messages, credentials)
            return
        if (first := await anext(messages, None)) is None:
            raise invalid("the request has no message")
        call = self._call(first, metadata=credentials)
        try:
            with translated():
                async for answer in call:
                    yield answer
        finally:
            call.cancel()

    async def _upload(self, messages: AsyncIterator[bytes], credentials: Metadata) -> bytes:
        call = self._call(metadata=credentials)
        try:
            with translated():
                # The service may answer before it has read everything. Awaiting the call gives its reason.
                with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                    async for message in messages:
                        await call.write(message)
                    await call.done_writing()
                answer: bytes = await call
                return answer
        finally:
            call.cancel()


async def _envelopes(request: web.Request) -> AsyncIterator[bytes]:
    content = request.content
    try:
        while first := await content.read(1):
            flags, length = connect.HEADER.unpack(first + await content.readexactly(connect.HEADER.size - 1))
            if flags not in (0, connect.COMPRESSED):
                raise invalid("each message of a stream needs Connect's five-byte header before it")
            if length > limits.REQUEST_BYTES:
                raise too_large(limits.REQUEST_BYTES)
            data = await content.readexactly(length)
            if flags:
                data = zlib.decompressobj(_GZIP).decompress(data, limits.REQUEST_BYTES + 1)
            if len(data) > limits.REQUEST_BYTES:
                raise too_large(limits.REQUEST_BYTES)
            yield data
    except zlib.error:
        raise CoterieError(Code.UNIMPLEMENTED, "a compressed message must be gzip") from None
    except web.RequestPayloadError:
        raise invalid(_BAD_ENCODING) from None
    except asyncio.IncompleteReadError:
        raise invalid("the request ended in the middle of a message") from None
