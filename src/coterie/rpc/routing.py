"""Finds the host of a session, and stays with a run while it moves between hosts."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from coterie import ids
from coterie.directory import Directory
from coterie.errors import Code, CoterieError, unavailable
from coterie.internal.v1.hosts_pb2 import CancelChildRequest, Host, PingRequest, StartChildRequest, StartChildResponse
from coterie.internal.v1.hosts_pb2_grpc import HostServiceStub
from coterie.internal.v1.tasks_pb2 import Task
from coterie.rpc.calling import Moved, back_off, bearer, dial, translated
from coterie.rpc.multiplex import Multiplexer
from coterie.rpc.serving import Caller
from coterie.tls import TlsFiles
from coterie.v1.runs_pb2 import (
    Cursor,
    HostStatus,
    Run,
    StartRunRequest,
    StartRunResponse,
    Update,
    WatchRunRequest,
    WatchRunResponse,
)
from coterie.v1.runs_pb2_grpc import RunnerServiceStub

# How long a call is tried before anything has come of it. It outlasts the recovery from a frozen host.
PATIENCE_SECONDS = 20.0

T = TypeVar("T")
# Responses that each have an `update`.
UpdateCall = AsyncGenerator[Any, None]


class HostLink:
    def __init__(self, host: Host, tls: TlsFiles, service_token: str) -> None:
        self.channel = dial(host.address, tls)
        self.runner = RunnerServiceStub(self.channel)
        self.host = HostServiceStub(self.channel)
        self._streams = Multiplexer(self.channel, service_token)

    def start_run(self, request: StartRunRequest, caller: Caller) -> UpdateCall:
        return self._streams.stream("coterie.v1.RunnerService.StartRun", request, StartRunResponse, caller.token)

    def watch_run(self, request: WatchRunRequest, caller: Caller) -> UpdateCall:
        return self._streams.stream("coterie.v1.RunnerService.WatchRun", request, WatchRunResponse, caller.token)

    def start_child(self, request: StartChildRequest) -> UpdateCall:
        return self._streams.stream("coterie.internal.v1.HostService.StartChild", request, StartChildResponse)


def finished(update: Update) -> bool:
    return bool(update.events) and update.events[-1].HasField("finished")


class _Search:
    """One caller's hunt for the host that will serve a session."""

    def __init__(self, directory: Directory, session: str) -> None:
        self._hosts = directory.hosts
        self._session = session
        self._owner = ""
        self._failures = 0
        self.deadline = time.monotonic() + PATIENCE_SECONDS

    def _weight(self, host: Host) -> bytes:
        return hashlib.blake2b(f"{host.id}{self._session}".encode(), digest_size=8).digest()

    def pick(self) -> Host:
        if owner := self._hosts.get(self._owner):
            return owner
        ranked = sorted((h for h in self._hosts.values() if not (h.draining or h.isolated)), key=self._weight)
        if not ranked:
            raise unavailable("no host is running; `coterie status` shows the hosts, and the server's log says why")
        return ranked[self._failures % len(ranked)]

    def succeeded(self) -> None:
        self._failures, self.deadline = 0, math.inf

    async def failed(self, error: CoterieError) -> None:
        if error.code is not Code.UNAVAILABLE or time.monotonic() > self.deadline:
            raise error
        redirected, self._owner = bool(self._owner), error.owner if isinstance(error, Moved) else ""
        if redirected or self._owner not in self._hosts:
            await back_off(self._failures)
            self._failures += 1


class HostRouter:
    def __init__(self, directory: Directory, tls: TlsFiles, service_token: str) -> None:
        self._directory = directory
        self._tls = tls
        self._service_token = service_token
        self.credentials = bearer(service_token)
        self._links: dict[str, HostLink] = {}
        self._closing: set[asyncio.Task[None]] = set()
        directory.hosts.listeners.append(self._drop_departed)

    def link(self, host: Host) -> HostLink:
        if (link := self._links.get(host.id)) is None:
            link = self._links[host.id] = HostLink(host, self._tls, self._service_token)
        return link

    def _drop_departed(self) -> None:
        # Closing the channel ends the calls that hang on a frozen host or a lost node.
        for departed in self._links.keys() - self._directory.hosts.keys():
            task = asyncio.create_task(self._links.pop(departed).channel.close(None))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(link.channel.close(None) for link in self._links.values()))

    async def ask_all(self, ask: Callable[[HostLink], Awaitable[T]]) -> dict[str, T]:
        """The answers of the hosts that give one, by host id."""
        answers: dict[str, T] = {}

        async def one(host: Host) -> None:
            try:
                with translated():
                    answers[host.id] = await ask(self.link(host))
            except CoterieError:
                return

        await asyncio.gather(*map(one, self._directory.hosts.values()))
        return dict(sorted(answers.items()))

    async def ping(self, timeout: float) -> dict[str, HostStatus]:
        answers = await self.ask_all(
            lambda link: link.host.Ping(PingRequest(), metadata=self.credentials, timeout=timeout)
        )
        return {host: answer.status for host, answer in answers.items()}

    async def call(self, run: str, ask: Callable[[HostLink], Awaitable[T]]) -> T:
        """Makes a call, which must be safe to repeat, on the host of a run."""
        search = _Search(self._directory, ids.session_of(run))
        while True:
            try:
                with translated():
                    return await ask(self.link(search.pick()))
            except CoterieError as error:
                await search.failed(error)

    async def cancel_child(self, run: str, stand_in: Task | None = None) -> Run | None:
        """Returns a run that a service started once it has ended, or None if it never started."""
        cancel = CancelChildRequest(run=run, stand_in=stand_in)
        answer = await self.call(run, lambda link: link.host.CancelChild(cancel, metadata=self.credentials))
        return answer.run if answer.HasField("run") else None

    async def follow(
        self, run: str, attach: Callable[[HostLink, Cursor | None], UpdateCall]
    ) -> AsyncGenerator[Update, None]:
        """Yields a run's updates to its end. Once the first has come, it attaches again as often as it takes."""
        search = _Search(self._directory, ids.session_of(run))
        cursor = None
        while True:
            try:
                async with aclosing(attach(self.link(search.pick()), cursor)) as responses:
                    async for response in responses:
                        update: Update = response.update
                        cursor = update.cursor
                        search.succeeded()
                        yield update
                        if finished(update):
                            return
                raise unavailable("the host closed the stream")
            except CoterieError as error:
                await search.failed(error)

    def start(self, request: StartRunRequest, caller: Caller) -> AsyncGenerator[Update, None]:
        request.request_id = request.request_id or ids.fresh()
        run = ids.run_id(request.session, caller.user.id, request.request_id)

        def attach(link: HostLink, cursor: Cursor | None) -> UpdateCall:
            if cursor is None:
                return link.start_run(request, caller)
            return link.watch_run(WatchRunRequest(id=run, cursor=cursor, detail=request.detail), caller)

        return self.follow(run, attach)

    def watch(self, request: WatchRunRequest, caller: Caller) -> AsyncGenerator[Update, None]:
        def attach(link: HostLink, cursor: Cursor | None) -> UpdateCall:
            if cursor is not None:
                request.cursor.CopyFrom(cursor)
            return link.watch_run(request, caller)

        return self.follow(request.id, attach)
