"""Decides each delegation and places its child. The child's run is all the state that there is."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from coterie import edges
from coterie.access import AsAgent
from coterie.directory import Directory
from coterie.internal.v1 import delegation_pb2 as pb
from coterie.internal.v1.hosts_pb2 import CancelChildRequest, StartChildRequest, Task
from coterie.rpc.routing import HostRouter, finished


class DelegationService:
    def __init__(self, directory: Directory, router: HostRouter) -> None:
        self._directory = directory
        self._router = router

    async def Delegate(self, request: pb.DelegateRequest) -> AsyncIterator[pb.DelegateResponse]:
        task = request.task
        self._directory.require_fresh()
        # A refusal goes to the host too: after a restart the child may exist, and must not be left behind.
        start = StartChildRequest(refusal=self._place(task), task=task)
        updates = self._router.follow(task.run, lambda link, _: link.start_child(start))
        async with aclosing(updates):
            async for update in updates:
                last = update.events[-1]
                yield pb.DelegateResponse(run=last.finished if finished(update) else last.accepted)

    def _place(self, task: Task) -> str:
        """Makes the task say for whom the child acts and who may read it. Returns why it may not start, if so."""
        user = self._directory.users_by_id[task.user_id]
        who = AsAgent(user) if task.as_agent else user
        if not (decision := edges.decide_delegation(self._directory, who, task.chain, task.to)):
            return decision.reason
        if edges.goes_public(who, self._directory.agents[task.to]):
            if not (task.approved or task.test):
                return f"{task.to} has a shared history now, so this needs the person's approval; call it again"
            task.as_agent, task.personal_data = True, False
        if task.as_agent and not task.test:
            task.shared_with.append(task.to)
        return ""

    async def Recall(self, request: pb.RecallRequest) -> pb.RecallResponse:
        cancel = CancelChildRequest(run=request.run)
        answer = await self._router.call(
            request.run, lambda link: link.host.CancelChild(cancel, metadata=self._router.credentials)
        )
        return pb.RecallResponse(run=answer.run if answer.HasField("run") else None)
