"""Decides each delegation and places its child. The child's run is all the state that there is."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from coterie import access
from coterie.directory import Directory
from coterie.internal.v1 import delegation_pb2 as pb
from coterie.internal.v1.hosts_pb2 import CancelChildRequest, StartChildRequest
from coterie.rpc.routing import HostRouter, finished


class DelegationService:
    def __init__(self, directory: Directory, router: HostRouter) -> None:
        self._directory = directory
        self._router = router

    async def Delegate(self, request: pb.DelegateRequest) -> AsyncIterator[pb.DelegateResponse]:
        task = request.task
        self._directory.require_fresh()
        user = self._directory.users_by_id[task.user_id]
        decision = access.decide_delegation(self._directory, user, task.chain, task.to)
        # A refusal goes to the host too: after a restart the child may exist, and must not be left behind.
        start = StartChildRequest(task=task, refusal="" if decision else decision.reason)
        updates = self._router.follow(task.run, lambda link, _: link.start_child(start))
        async with aclosing(updates):
            async for update in updates:
                last = update.events[-1]
                yield pb.DelegateResponse(run=last.finished if finished(update) else last.accepted)

    async def Recall(self, request: pb.RecallRequest) -> pb.RecallResponse:
        cancel = CancelChildRequest(run=request.run)
        answer = await self._router.call(
            request.run, lambda link: link.host.CancelChild(cancel, metadata=self._router.credentials)
        )
        return pb.RecallResponse(run=answer.run if answer.HasField("run") else None)
