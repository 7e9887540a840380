"""A host's line to the delegation service."""

from collections.abc import AsyncGenerator

import grpc

from coterie.internal.v1.delegation_pb2 import DelegateRequest, DelegateResponse, RecallRequest
from coterie.internal.v1.delegation_pb2_grpc import DelegationServiceStub
from coterie.internal.v1.hosts_pb2 import Task
from coterie.rpc.calling import bearer, translated
from coterie.rpc.multiplex import Multiplexer
from coterie.v1.runs_pb2 import Run


class Delegator:
    def __init__(self, channel: grpc.aio.Channel, service_token: str) -> None:
        self._streams = Multiplexer(channel, service_token)
        self._stub = DelegationServiceStub(channel)
        self._credentials = bearer(service_token)

    def delegate(self, task: Task) -> AsyncGenerator[DelegateResponse, None]:
        method = "coterie.internal.v1.DelegationService.Delegate"
        return self._streams.stream(method, DelegateRequest(task=task), DelegateResponse)

    async def recall(self, child: str) -> Run | None:
        """The child once it has ended, or None if it never started."""
        with translated():
            answer = await self._stub.Recall(RecallRequest(run=child), metadata=self._credentials)
        return answer.run if answer.HasField("run") else None
