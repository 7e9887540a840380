"""A host's lines to the delegation and meetings services."""

from collections.abc import AsyncGenerator

import grpc

from coterie.internal.v1.convening_pb2 import AdjournRequest, ConveneRequest, ConveneResponse, Minutes
from coterie.internal.v1.convening_pb2_grpc import ConveningServiceStub
from coterie.internal.v1.delegation_pb2 import DelegateRequest, DelegateResponse, RecallRequest, ReportRequest
from coterie.internal.v1.delegation_pb2_grpc import DelegationServiceStub
from coterie.internal.v1.tasks_pb2 import Task
from coterie.rpc.calling import bearer, translated
from coterie.rpc.multiplex import Multiplexer
from coterie.v1.runs_pb2 import Run


class Delegator:
    def __init__(self, channel: grpc.aio.Channel, meetings: grpc.aio.Channel, service_token: str) -> None:
        self._streams = Multiplexer(channel, service_token)
        self._stub = DelegationServiceStub(channel)
        self._meeting_streams = Multiplexer(meetings, service_token)
        self._meetings = ConveningServiceStub(meetings)
        self._credentials = bearer(service_token)

    def delegate(self, task: Task) -> AsyncGenerator[DelegateResponse, None]:
        method = "coterie.internal.v1.DelegationService.Delegate"
        return self._streams.stream(method, DelegateRequest(task=task), DelegateResponse)

    async def recall(self, child: str, stand_in: Task | None = None) -> Run | None:
        """The child once it has ended, or None if it never started."""
        with translated():
            answer = await self._stub.Recall(RecallRequest(run=child, stand_in=stand_in), metadata=self._credentials)
        return answer.run if answer.HasField("run") else None

    async def report(self, wake: Task) -> None:
        with translated():
            await self._stub.Report(ReportRequest(task=wake), metadata=self._credentials)

    def convene(self, request: ConveneRequest) -> AsyncGenerator[ConveneResponse, None]:
        return self._meeting_streams.stream("coterie.internal.v1.ConveningService.Convene", request, ConveneResponse)

    async def adjourn(self, meeting: str) -> Minutes:
        with translated():
            return (await self._meetings.Adjourn(AdjournRequest(id=meeting), metadata=self._credentials)).minutes
