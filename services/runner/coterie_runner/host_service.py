"""The gRPC edge of a host: checks each request, and hands it to the Host."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

from prometheus_client import generate_latest

from coterie import access, ids, limits, names, times
from coterie.access import Action
from coterie.errors import Code, CoterieError, denied, invalid, not_found, unavailable
from coterie.internal.v1 import hosts_pb2
from coterie.internal.v1.journal_pb2 import STOP_DONE, Accepted, Message, Part, Reply
from coterie.rpc.serving import Caller
from coterie.v1 import runs_pb2 as pb
from coterie.v1.people_pb2 import User
from coterie_runner.host import Found, Host, NewRun
from coterie_runner.turn import Equipment

# The rest of RunnerService is served by the front.
RUNNER_METHODS = ("StartRun", "WatchRun", "CancelRun")


def _accepted(run: str, agent: str, user: User, text: str) -> Accepted:
    nothing = pb.Usage(cost_usd=0)
    return Accepted(
        run=pb.Run(
            id=run,
            session=ids.session_of(run),
            agent=agent,
            user=user.name,
            status=pb.RUN_STATUS_QUEUED,
            input=text,
            usage=nothing,
            tree_usage=nothing,
            created_at=times.now(),
        )
    )


def _check_input(request: pb.StartRunRequest) -> None:
    if not request.text.strip():
        raise invalid("the message is empty")
    if len(request.text.encode()) > limits.INPUT_BYTES:
        raise invalid(f"a message may have {limits.size(limits.INPUT_BYTES)}; put longer text in a file")
    if len(request.history) > limits.HISTORY_MESSAGES or request.ByteSize() > limits.REQUEST_BYTES:
        most = f"{limits.HISTORY_MESSAGES} messages and {limits.size(limits.REQUEST_BYTES)}"
        raise invalid(f"a session may start from {most} at most")
    if len(request.request_id) > limits.REQUEST_ID_CHARS:
        raise invalid(f"a request id may have {limits.REQUEST_ID_CHARS} characters")
    if request.session and (request.history or request.instructions):
        raise invalid("history and instructions are for a new session")


def _history(request: pb.StartRunRequest) -> list[Message]:
    messages = [
        Message(reply=Reply(parts=[Part(text=prior.text)], stop=STOP_DONE))
        if prior.from_agent
        else Message(user=prior.text)
        for prior in request.history
        if prior.text.strip()
    ]
    # Some models take no conversation that opens with the agent's greeting.
    return [Message(user="(The conversation begins.)"), *messages] if messages and not messages[0].user else messages


def _owned_by(user_id: str, run: str) -> Callable[[str], None]:
    def check(owner: str) -> None:
        if owner != user_id:
            raise not_found(ids.no_run(run))

    return check


class HostService:
    def __init__(self, host: Host, equipment: Equipment, address: str, drain: Callable[[float], None]) -> None:
        self._host = host
        self._directory = equipment.directory
        self._metrics = equipment.metrics
        self._drain = drain
        self.address = address
        self._metrics.sessions.set_function(lambda: len(host.sessions))
        self._metrics.running.set_function(lambda: host.admission.running)
        self._metrics.queued.set_function(lambda: host.admission.queued)

    async def _find(self, run: str, caller: Caller) -> Found:
        found = await self._host.find(run, _owned_by(caller.user.id, run))
        if found is None:
            raise not_found(ids.no_run(run))
        return found

    async def _accept(self, request: pb.StartRunRequest, run: str, user: User) -> Found:
        _check_input(request)
        agent = access.agent_for(self._directory, user, request.agent, Action.CHAT).spec.name
        new = NewRun(_accepted(run, agent, user, request.text), user.id, request.instructions, _history(request))
        if request.session:
            header, delegated = await self._host.header(request.session) or (None, False)
            if header is None or header.user_id != user.id:
                raise not_found(ids.no_session(request.session))
            if header.session.agent != agent:
                raise invalid(f"the session {request.session} is with {header.session.agent}, not {agent}")
            if delegated:
                raise invalid("another agent started this session; go on in the session of its parent")
        self._host.admission.check(user.id)
        return await (self._host.add(new) if request.session else self._host.start(new))

    async def StartRun(self, request: pb.StartRunRequest, caller: Caller) -> AsyncIterator[pb.StartRunResponse]:
        run = ids.run_id(request.session, caller.user.id, request.request_id or ids.fresh())
        try:
            found = await self._accept(request, run, caller.user)
        except CoterieError as refusal:
            # A repeat of a request that was accepted is never refused.
            if refusal.code is Code.UNAVAILABLE:
                raise
            if (known := await self._host.find(run, _owned_by(caller.user.id, run))) is None:
                if refusal.code is Code.ALREADY_EXISTS:
                    raise unavailable("the run is being stored; try again") from None
                raise
            found = known
        if found.run.input != request.text or found.run.agent != names.canonical(request.agent):
            raise CoterieError(Code.ALREADY_EXISTS, f"this request id was used for another message, in the run {run}")
        async with aclosing(self._host.updates(found, pb.Cursor(), request.detail)) as updates:
            async for update in updates:
                yield pb.StartRunResponse(update=update)

    async def WatchRun(self, request: pb.WatchRunRequest, caller: Caller) -> AsyncIterator[pb.WatchRunResponse]:
        found = await self._find(request.id, caller)
        async with aclosing(self._host.updates(found, request.cursor, request.detail)) as updates:
            async for update in updates:
                yield pb.WatchRunResponse(update=update)

    async def CancelRun(self, request: pb.CancelRunRequest, caller: Caller) -> pb.CancelRunResponse:
        found = await self._find(request.id, caller)
        return pb.CancelRunResponse(run=await self._host.cancel(found, f"cancelled by {caller.user.name}"))

    async def _start_child(self, request: hosts_pb2.StartChildRequest) -> Found:
        task = request.task
        if not request.refusal:
            accepted = _accepted(task.run, task.to, self._directory.users_by_id[task.user_id], task.text)
            accepted.run.parent = task.parent
            accepted.chain.extend(task.chain)
            try:
                return await self._host.start(NewRun(accepted, task.user_id))
            except CoterieError as error:
                if error.code is not Code.ALREADY_EXISTS:
                    raise
        await self._host.forestall(task.run)
        if found := await self._host.find(task.run, _owned_by(task.user_id, task.run)):
            return found
        raise denied(request.refusal or "this delegation was withdrawn before it started")

    async def StartChild(self, request: hosts_pb2.StartChildRequest) -> AsyncIterator[hosts_pb2.StartChildResponse]:
        found = await self._start_child(request)
        async with aclosing(self._host.updates(found, pb.Cursor(), pb.DETAIL_OUTCOME)) as updates:
            async for update in updates:
                yield hosts_pb2.StartChildResponse(update=update)

    async def CancelChild(self, request: hosts_pb2.CancelChildRequest) -> hosts_pb2.CancelChildResponse:
        await self._host.forestall(request.run)
        found = await self._host.find(request.run, lambda _: None)
        return hosts_pb2.CancelChildResponse(
            run=await self._host.cancel(found, "its parent was stopped") if found else None
        )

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
