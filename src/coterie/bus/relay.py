"""The embedded bus as hosts reach it: gRPC in front of the one in `coterie up`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import grpc

from coterie.bus.interface import Bus, Job
from coterie.bus.rules import check
from coterie.errors import CoterieError
from coterie.ids import fresh
from coterie.internal.v1 import relay_pb2 as pb
from coterie.internal.v1.relay_pb2_grpc import RelayServiceStub
from coterie.rpc.calling import Metadata, translated

_TIMEOUT = 5
_RETRY_SECONDS = 0.2
_FORGET_SECONDS = 60


class RelayService:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._taken: dict[str, Job] = {}

    async def Publish(self, request: pb.PublishRequest) -> pb.PublishResponse:
        await self._bus.publish(request.subject, request.data)
        return pb.PublishResponse()

    async def Subscribe(self, request: pb.SubscribeRequest) -> AsyncIterator[pb.SubscribeResponse]:
        async with self._bus.subscribe(request.subject) as messages:
            yield pb.SubscribeResponse()
            async for data in messages:
                yield pb.SubscribeResponse(data=data)

    async def Enqueue(self, request: pb.EnqueueRequest) -> pb.EnqueueResponse:
        await self._bus.enqueue(request.queue, request.id, request.data)
        return pb.EnqueueResponse()

    async def Take(self, request: pb.TakeRequest) -> pb.TakeResponse:
        receipt = fresh()
        job = self._taken[receipt] = await self._bus.take(request.queue)
        asyncio.get_running_loop().call_later(_FORGET_SECONDS, self._taken.pop, receipt, None)
        return pb.TakeResponse(id=receipt, data=job.data)

    async def Acknowledge(self, request: pb.AcknowledgeRequest) -> pb.AcknowledgeResponse:
        if job := self._taken.pop(request.id, None):
            await job.acknowledge()
        return pb.AcknowledgeResponse()


class RelayBus:
    def __init__(self, channel: grpc.aio.Channel, credentials: Metadata) -> None:
        self._stub = RelayServiceStub(channel)
        self._credentials = credentials

    async def publish(self, subject: str, data: bytes) -> None:
        check(subject, data)
        request = pb.PublishRequest(subject=subject, data=data)
        with suppress(CoterieError), translated():
            await self._stub.Publish(request, metadata=self._credentials, timeout=_TIMEOUT)

    async def _responses(self, subject: str) -> AsyncGenerator[pb.SubscribeResponse, None]:
        request = pb.SubscribeRequest(subject=subject)
        while True:
            call = self._stub.Subscribe(request, metadata=self._credentials, wait_for_ready=True)
            try:
                with suppress(CoterieError), translated():
                    async for response in call:
                        yield response
            finally:
                call.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    @asynccontextmanager
    async def subscribe(self, subject: str) -> AsyncIterator[AsyncIterator[bytes]]:
        check(subject)
        async with aclosing(self._responses(subject)) as responses:
            await anext(responses)
            yield (response.data async for response in responses if response.HasField("data"))

    async def enqueue(self, queue: str, job_id: str, data: bytes) -> None:
        check(queue, data)
        request = pb.EnqueueRequest(queue=queue, id=job_id, data=data)
        with translated():
            await self._stub.Enqueue(request, metadata=self._credentials, timeout=_TIMEOUT)

    async def take(self, queue: str) -> Job:
        check(queue)
        request = pb.TakeRequest(queue=queue)
        while True:
            with suppress(CoterieError), translated():
                taken = await self._stub.Take(request, metadata=self._credentials, wait_for_ready=True)
                break
            await asyncio.sleep(_RETRY_SECONDS)

        async def acknowledge() -> None:
            with suppress(CoterieError), translated():
                receipt = pb.AcknowledgeRequest(id=taken.id)
                await self._stub.Acknowledge(receipt, metadata=self._credentials, timeout=_TIMEOUT)

        return Job(taken.data, acknowledge)

    async def close(self) -> None:
        """The channel is its owner's to close."""
