"""The gRPC edge of a host: checks each request, and hands it to the Host."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from prometheus_client import generate_latest

from coterie import access, ids
from coterie.access import Action, AsAgent
from coterie.errors import Code, CoterieError, hidden, not_found, unavailable
from coterie.internal.v1 import hosts_pb2
from coterie.rpc.serving import Caller
from coterie.v1 import runs_pb2 as pb
from coterie.v1.people_pb2 import User
from coterie_runner import starts
from coterie_runner.host import Found, Host
from coterie_runner.turn import Equipment

# The rest of RunnerService is served by the front.
RUNNER_METHODS = ("StartRun", "WatchRun", "CancelRun")


def _anyone(found: Found) -> None:
    """For callers that are services."""


class HostService:
    def __init__(self, host: Host, equipment: Equipment, address: str, drain: Callable[[float], None]) -> None:
        self._host = host
        self._equipment = equipment
        self._directory = equipment.directory
        self._metrics = equipment.metrics
        self._drain = drain
        self.address = address
        self._metrics.sessions.set_function(lambda: len(host.sessions))
        self._metrics.running.set_function(lambda: host.admission.running)
        self._metrics.queued.set_function(lambda: host.admission.queued)

    def _reader(self, caller: Caller) -> Callable[[Found], None]:
        def check(found: Found) -> None:
            user = self._directory.users_by_id[caller.user.id]
            if not access.may_read_history(self._directory, user, found.user_id, found.run.shared_with):
                raise hidden(ids.no_run(found.run.id), "the run is someone else's", found.run.agent)

        return check

    async def _accept(self, request: pb.StartRunRequest, run: str, user: User, digest: str) -> Found:
        new = await starts.from_request(self._equipment, request, run, user)
        new.accepted.run.request_digest = digest
        if not request.session:
            return await self._host.start(new)
        starts.check_session(self._equipment, user, new.accepted.run, await self._host.header(request.session))
        return await self._host.add(new)

    async def _watch(
        self, found: Found, cursor: pb.Cursor, detail: pb.Detail.ValueType, caller: Caller
    ) -> AsyncGenerator[pb.Update, None]:
        check = self._reader(caller)
        async with aclosing(self._host.updates(found, cursor, detail)) as updates:
            async for update in updates:
                # The watcher of a shared run may lose their role meanwhile.
                check(found)
                yield update

    async def StartRun(self, request: pb.StartRunRequest, caller: Caller) -> AsyncIterator[pb.StartRunResponse]:
        run = ids.run_id(request.session, caller.user.id, request.request_id or ids.fresh())
        detail, digest = request.detail, starts.digest_of(request)
        try:
            found = await self._accept(request, run, caller.user, digest)
        except CoterieError as refusal:
            # A repeat of a request that was accepted is never refused.
            if refusal.code is Code.UNAVAILABLE:
                raise
            if (known := await self._host.find(run, self._reader(caller))) is None:
                if refusal.code is Code.ALREADY_EXISTS:
                    raise unavailable("the run is being stored; try again") from None
                raise
            found = known
        if found.run.request_digest != digest:
            raise CoterieError(Code.ALREADY_EXISTS, f"this request id was used for another message, in the run {run}")
        async with aclosing(self._watch(found, pb.Cursor(), detail, caller)) as updates:
            async for update in updates:
                yield pb.StartRunResponse(update=update)

    async def WatchRun(self, request: pb.WatchRunRequest, caller: Caller) -> AsyncIterator[pb.WatchRunResponse]:
        if (found := await self._host.find(request.id, self._reader(caller))) is None:
            raise not_found(ids.no_run(request.id))
        async with aclosing(self._watch(found, request.cursor, request.detail, caller)) as updates:
            async for update in updates:
                yield pb.WatchRunResponse(update=update)

    async def CancelRun(self, request: pb.CancelRunRequest, caller: Caller) -> pb.CancelRunResponse:
        def check(found: Found) -> None:
            self._reader(caller)(found)
            if found.user_id != caller.user.id:
                access.decide(AsAgent(caller.user), self._directory.agents[found.run.agent], Action.SEE).require()

        if (run := await self._host.cancel(request.id, check, f"cancelled by {caller.user.name}")) is None:
            raise not_found(ids.no_run(request.id))
        return pb.CancelRunResponse(run=run)

    async def _start_child(self, request: hosts_pb2.StartChildRequest) -> Found:
        task = request.task
        if not request.refusal:
            new = starts.from_task(self._equipment, task)
            if task.follows and (known := await self._host.header(new.accepted.run.session)):
                if not task.woken_by and not task.seating.meeting:
                    starts.check_follow_up(new.accepted.run, known[0])
                return await self._host.add(new)
            try:
                return await self._host.start(new)
            except CoterieError as error:
                if error.code is not Code.ALREADY_EXISTS:
                    raise
        await self._host.forestall(task.run)
        if found := await self._host.find(task.run, _anyone):
            return found
        raise CoterieError(Code.PERMISSION_DENIED, request.refusal or "this delegation was withdrawn before it started")

    async def StartChild(self, request: hosts_pb2.StartChildRequest) -> AsyncIterator[hosts_pb2.StartChildResponse]:
        found = await self._start_child(request)
        async with aclosing(self._host.updates(found, pb.Cursor(), pb.DETAIL_OUTCOME)) as updates:
            async for update in updates:
                yield hosts_pb2.StartChildResponse(update=update)

    async def CancelChild(self, request: hosts_pb2.CancelChildRequest) -> hosts_pb2.CancelChildResponse:
        if request.stand_in.run:
            # With no tokens it can do nothing, and its id makes the real task a repeat.
            await self._host.add(starts.from_task(self._equipment, request.stand_in))
        await self._host.forestall(request.run)
        return hosts_pb2.CancelChildResponse(
            run=await self._host.cancel(request.run, _anyone, "it was stopped from above", recalled=True)
        )

    async def Nudge(self, request: hosts_pb2.NudgeRequest) -> hosts_pb2.NudgeResponse:
        self._equipment.decisions.nudge()
        return hosts_pb2.NudgeResponse()

    async def Adopt(self, request: hosts_pb2.AdoptRequest) -> hosts_pb2.AdoptResponse:
        await asyncio.gather(*map(self._host.adopt, request.sessions))
        return hosts_pb2.AdoptResponse()

    async def Ping(self, request: hosts_pb2.PingRequest) -> hosts_pb2.PingResponse:
        host = self._host
        status = pb.HostStatus(
            id=host.id,
            pid=os.getpid(),
            address=self.address,
            sessions=len(host.sessions),
            running=host.admission.running,
            queued=host.admission.queued,
            draining=host.admission.closed,
            isolated=host.isolated,
        )
        return hosts_pb2.PingResponse(status=status)

    async def Drain(self, request: hosts_pb2.DrainRequest) -> hosts_pb2.DrainResponse:
        self._drain(request.grace_seconds)
        return hosts_pb2.DrainResponse()

    async def GetMetrics(self, request: hosts_pb2.GetMetricsRequest) -> hosts_pb2.GetMetricsResponse:
        return hosts_pb2.GetMetricsResponse(text=generate_latest(self._metrics.registry).decode())
