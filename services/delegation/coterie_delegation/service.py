"""Decides each delegation and places its child. The child's run is all the state that there is."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from coterie import edges
from coterie.access import AsAgent
from coterie.directory import Directory
from coterie.internal.v1 import delegation_pb2 as pb
from coterie.internal.v1.hosts_pb2 import StartChildRequest
from coterie.internal.v1.tasks_pb2 import Task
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
                for event in update.events:
                    if event.HasField("finished") or (event.HasField("accepted") and not finished(update)):
                        yield pb.DelegateResponse(run=event.finished if finished(update) else event.accepted)

    def _place(self, task: Task) -> str:
        """Makes the task say for whom the child acts and who may read it. Returns why it may not start, if so."""
        user = self._directory.users_by_id[task.user_id]
        who = AsAgent(user) if task.as_agent else user
        if not (decision := edges.decide_delegation(self._directory, who, task.chain, task.to)):
            return decision.reason
        goes_public = edges.goes_public(who, self._directory.agents[task.to])
        if goes_public and not (task.approved or task.test):
            return f"{task.to} has a shared history now, so this needs the person's approval; call it again"
        if goes_public:
            task.as_agent, task.personal_data, task.attached.personal = True, False, False
        # A run can act as the agent and still be private: in a test, or in a private meeting. So is its child.
        if task.shared_with or (goes_public and not task.test):
            task.shared_with.append(task.to)
        return ""

    async def Recall(self, request: pb.RecallRequest) -> pb.RecallResponse:
        return pb.RecallResponse(run=await self._router.cancel_child(request.run, request.stand_in))

    async def Report(self, request: pb.ReportRequest) -> pb.ReportResponse:
        start = StartChildRequest(task=request.task)
        async with aclosing(self._router.follow(request.task.run, lambda link, _: link.start_child(start))) as updates:
            await anext(updates)
        return pb.ReportResponse()
