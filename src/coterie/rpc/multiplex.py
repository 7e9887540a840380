"""Many streaming calls on one gRPC stream.

In Python a gRPC call or message costs far more than its bytes. Here the frames that are ready at about the same
time travel together, so the cost of each falls as the load rises.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sized
from contextlib import aclosing, suppress
from itertools import count
from typing import Generic, TypeVar

import grpc
from google.protobuf.message import Message

from coterie.batching import Pace
from coterie.errors import Code, CoterieError, unavailable
from coterie.internal.v1.multiplex_pb2 import AnswerFrame, CallFrame, CarryRequest, CarryResponse, Failure
from coterie.internal.v1.multiplex_pb2_grpc import MultiplexServiceStub
from coterie.limits import MB
from coterie.rpc.calling import Moved, bearer, translated

M = TypeVar("M", bound=Message)
F = TypeVar("F", CallFrame, AnswerFrame)

# Starts a call from its method, token and request. It raises nothing but CoterieError.
Opener = Callable[[str, str, bytes], AsyncGenerator[bytes, None]]

_BATCH_BYTES = 1 * MB
# A caller who leaves this much unread is cut off, as it cannot be allowed to stall the others.
_UNREAD_BYTES = 2 * MB


class _Outbox(Generic[F]):
    def __init__(self, calls: Sized) -> None:
        self._calls = calls
        self._pace = Pace(0.008, busy=16)
        self._frames: deque[tuple[F, int]] = deque()
        self._size = 0
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()

    def put(self, frame: F, size: int = 0) -> None:
        self._frames.append((frame, size))
        self._size += size
        self._filled.set()

    async def room(self) -> None:
        while self._size > 4 * _BATCH_BYTES:
            self._emptied.clear()
            await self._emptied.wait()

    async def batch(self) -> list[F]:
        while not self._frames:
            self._filled.clear()
            await self._filled.wait()
        if self._size < _BATCH_BYTES:
            await self._pace.wait(len(self._calls))
        frames: list[F] = []
        size = 0
        while self._frames and size < _BATCH_BYTES:
            frame, added = self._frames.popleft()
            frames.append(frame)
            size += added
        self._size -= size
        self._emptied.set()
        return frames


class MultiplexService:
    def __init__(self, open_call: Opener) -> None:
        self._open = open_call

    async def Carry(self, requests: AsyncIterator[CarryRequest]) -> AsyncIterator[CarryResponse]:
        calls: dict[int, asyncio.Task[None]] = {}
        outbox: _Outbox[AnswerFrame] = _Outbox(calls)

        async def answer(call: CallFrame) -> None:
            end = AnswerFrame(id=call.id)
            try:
                async with aclosing(self._open(call.method, call.token, call.request)) as responses:
                    async for response in responses:
                        outbox.put(AnswerFrame(id=call.id, response=response), len(response))
                        await outbox.room()
            except CoterieError as error:
                owner = error.owner if isinstance(error, Moved) else None
                failure = Failure(code=error.code, message=error.message, retry_after=error.retry_after, owner=owner)
                end.failure.CopyFrom(failure)
            finally:
                calls.pop(call.id, None)
                outbox.put(end)

        async def listen() -> None:
            async for request in requests:
                for frame in request.frames:
                    if frame.method:
                        calls[frame.id] = asyncio.create_task(answer(frame))
                    elif task := calls.pop(frame.id, None):
                        task.cancel()

        listener = asyncio.create_task(listen())
        try:
            while True:
                yield CarryResponse(frames=await outbox.batch())
        finally:
            for task in (listener, *calls.values()):
                task.cancel()


class _Call:
    __slots__ = ("inbox", "unread")

    def __init__(self) -> None:
        self.inbox: asyncio.Queue[bytes | CoterieError | None] = asyncio.Queue()
        self.unread = 0


class _Line:
    """One stream, from its start until it breaks."""

    def __init__(self, channel: grpc.aio.Channel, token: str) -> None:
        self.calls: dict[int, _Call] = {}
        self.outbox: _Outbox[CallFrame] = _Outbox(self.calls)
        self.is_open = True
        self._stream = MultiplexServiceStub(channel).Carry(metadata=bearer(token))
        self._tasks = (asyncio.create_task(self._read()), asyncio.create_task(self._write()))

    async def _write(self) -> None:
        # The reader reports why the stream ended.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._stream.write(CarryRequest(frames=await self.outbox.batch()))

    async def _read(self) -> None:
        error = unavailable("a service closed its stream; try again")
        try:
            with translated():
                async for response in self._stream:
                    for frame in response.frames:
                        self._deliver(frame)
        except CoterieError as failure:
            error = failure
        finally:
            self.is_open = False
            self._tasks[1].cancel()
            self._stream.cancel()
            for call in self.calls.values():
                call.inbox.put_nowait(CoterieError(error.code, error.message))
            self.calls.clear()

    def _deliver(self, frame: AnswerFrame) -> None:
        if (call := self.calls.get(frame.id)) is None:
            return
        if not frame.HasField("response"):
            del self.calls[frame.id]
            call.inbox.put_nowait(_error_of(frame.failure) if frame.HasField("failure") else None)
        elif call.unread > _UNREAD_BYTES:
            self.hang_up(frame.id)
            call.inbox.put_nowait(unavailable("the stream was read too slowly; attach again"))
        else:
            data = frame.response
            call.unread += len(data)
            call.inbox.put_nowait(data)

    def hang_up(self, number: int) -> None:
        if self.calls.pop(number, None):
            self.outbox.put(CallFrame(id=number))


def _error_of(failure: Failure) -> CoterieError:
    if failure.HasField("owner"):
        return Moved(failure.owner)
    return CoterieError(Code(failure.code), failure.message, retry_after=failure.retry_after or None)


class Multiplexer:
    def __init__(self, channel: grpc.aio.Channel, service_token: str) -> None:
        self._channel = channel
        self._service_token = service_token
        self._numbers = count(1)
        self._line: _Line | None = None

    async def stream(self, method: str, request: Message, kind: type[M], token: str = "") -> AsyncGenerator[M, None]:
        """Calls as the person whose token is given, or else as a service. Raises CoterieError."""
        if self._line is None or not self._line.is_open:
            with translated():
                self._line = _Line(self._channel, self._service_token)
        line, number, data = self._line, next(self._numbers), request.SerializeToString()
        call = line.calls[number] = _Call()
        line.outbox.put(
            CallFrame(id=number, method=method, token=token or self._service_token, request=data), len(data)
        )
        del data
        try:
            while (item := await call.inbox.get()) is not None:
                if isinstance(item, CoterieError):
                    raise item
                call.unread -= len(item)
                yield kind.FromString(item)
        finally:
            line.hang_up(number)
