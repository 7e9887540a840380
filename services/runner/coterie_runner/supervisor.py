"""Keeps the pool of hosts at size, and reassigns the sessions of dead ones. One replica leads at a time."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

import grpc

from coterie import ids
from coterie.bus.interface import Bus
from coterie.directory import ONLY, Directory
from coterie.errors import CoterieError
from coterie.internal.v1.hosts_pb2 import AdoptRequest, DrainRequest, Host, PingRequest
from coterie.rpc.calling import translated
from coterie.rpc.routing import HostLink, HostRouter
from coterie.storage.leadership import Term
from coterie.v1.runs_pb2 import HostStatus
from coterie_runner import strikes, wakeups
from coterie_runner.records import Orphan, Records

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# Pings are counted, not timed, so that a supervisor which was paused blames nobody when it wakes.
_PING_SECONDS = 1.0
_SILENT_PINGS = 8
_REFUSED_PINGS = 3
_OFFER_AGAIN_SECONDS = 1.5
_SESSIONS_PER_JOB = 25
_IDLE_ISOLATION_SECONDS = 20
# Ray takes most of a minute to give up on a lost node, and would put new hosts there meanwhile.
_AVOID_SECONDS = 90
DRAIN_SECONDS = 25.0


class Launcher(Protocol):
    async def start(self, host_id: str, isolated: bool, avoid: list[str]) -> Host:
        """Keeps off the nodes in `avoid` if there are others. Raises CoterieError if the host did not come up."""

    async def kill(self, host: Host) -> None:
        """Does what it can, and returns within about a second."""


class Supervisor:
    """One term of leadership."""

    def __init__(
        self,
        term: Term,
        directory: Directory,
        records: Records,
        bus: Bus,
        router: HostRouter,
        launcher: Launcher,
        default_hosts: int,
    ) -> None:
        self._term = term
        self._directory = directory
        self._records = records
        self._bus = bus
        self._router = router
        self._launcher = launcher
        self._credentials = router.credentials
        self._default_hosts = default_hosts
        self._statuses: dict[str, HostStatus] = {}
        self._silent_nodes: dict[str, float] = {}
        self._offered: dict[Orphan, float] = {}
        self._isolation_needed_until = 0.0
        # When the isolated host got its last group, and whether that must stay alone.
        self._last_group = (0.0, False)
        self._sweep_now = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_sweeping())
            tasks.create_task(self._keep_pool())
            tasks.create_task(self._keep_unlocking())
            guarded: dict[str, asyncio.Task[None]] = {}
            while True:
                guarded = {host: task for host, task in guarded.items() if not task.done()}
                for host in self._directory.hosts.values():
                    if host.id not in guarded:
                        guarded[host.id] = tasks.create_task(self._guard(host))
                await asyncio.sleep(0.1)

    async def _list(self, hosts: Mapping[str, Host | None]) -> None:
        table = self._directory.hosts
        await self._term.write({table.key(i): host and host.SerializeToString() for i, host in hosts.items()})
        # Decisions are made from the directory, so it must show this before the next one.
        while any(table.get(host_id) != host for host_id, host in hosts.items()):
            await asyncio.sleep(0.01)

    async def _guard(self, host: Host) -> None:
        """Pings a host until it is dead, and then buries it."""
        misses: Counter[bool] = Counter()
        while misses[True] < _SILENT_PINGS and misses[False] < _REFUSED_PINGS:
            if host.id not in self._directory.hosts:
                return
            try:
                call = self._router.link(host).host.Ping(
                    PingRequest(), metadata=self._credentials, timeout=_PING_SECONDS
                )
                status = self._statuses[host.id] = (await call).status
            except grpc.aio.AioRpcError as error:
                misses[error.code() == grpc.StatusCode.DEADLINE_EXCEEDED] += 1
                await asyncio.sleep(0.1)
            else:
                # Another host may have been given the port of a dead one.
                misses = Counter() if status.id == host.id else Counter({False: _REFUSED_PINGS})
                await asyncio.sleep(_TICK_SECONDS)
        if misses[True]:
            self._silent_nodes[host.node] = time.monotonic()
        with suppress(CoterieError):
            await self._bury(host)

    async def _bury(self, host: Host) -> None:
        await self._list({host.id: None})
        last = self._statuses.pop(host.id, None)
        if last and not last.draining:
            log.warning("The host %s (pid %d) is dead. Its sessions go to the others.", host.id, host.pid)
        # A frozen host may hold a lock in the database.
        await self._launcher.kill(host)
        self._sweep_now.set()

    async def _keep_pool(self) -> None:
        failures = 0
        while True:
            try:
                await self._resize()
                failures = 0
            except CoterieError as error:
                log.warning("The hosts could not be brought to size: %s", error.message)
                failures += 1
            await asyncio.sleep(min(0.1 + failures / 2, 5))

    async def _resize(self) -> None:
        hosts = list(self._directory.hosts.values())
        # A host that got SIGTERM drains by itself.
        for host in (h for h in hosts if not h.draining and self._statuses.get(h.id, HostStatus()).draining):
            await self._retire(host)
        asked = self._directory.pool.get(ONLY)
        wanted = {False: asked.hosts if asked else self._default_hosts}
        wanted[True] = int(time.monotonic() < self._isolation_needed_until)
        missing: list[bool] = []
        for isolated, count in wanted.items():
            serving = [h for h in self._directory.hosts.values() if h.isolated == isolated and not h.draining]
            missing += [isolated] * (count - len(serving))
            for host in sorted(serving, key=lambda h: -self._statuses.get(h.id, HostStatus()).sessions)[count:]:
                await self._retire(host)
        if missing:
            await self._launch(missing[:8])

    async def _launch(self, kinds: list[bool]) -> None:
        self._silent_nodes = {n: at for n, at in self._silent_nodes.items() if time.monotonic() - at < _AVOID_SECONDS}
        starts = (self._launcher.start(ids.fresh()[:10], isolated, list(self._silent_nodes)) for isolated in kinds)
        results = await asyncio.gather(*starts, return_exceptions=True)
        # A host that is never listed exits by itself.
        if started := {host.id: host for host in results if isinstance(host, Host)}:
            await self._list(started)
            self._sweep_now.set()
        if failure := next((result for result in results if isinstance(result, BaseException)), None):
            raise failure

    async def _retire(self, host: Host) -> None:
        with suppress(CoterieError), translated():
            drain = DrainRequest(grace_seconds=DRAIN_SECONDS)
            await self._router.link(host).host.Drain(drain, metadata=self._credentials, timeout=_PING_SECONDS)
            self._statuses[host.id] = HostStatus(id=host.id, draining=True)
            draining = Host(draining=True)
            draining.MergeFrom(host)
            await self._term.write({self._directory.hosts.key(host.id): draining.SerializeToString()}, if_present=True)
        await asyncio.sleep(0.05)

    async def _keep_unlocking(self) -> None:
        while True:
            await asyncio.sleep(1)
            with suppress(CoterieError):
                await self._records.database.end_stalled_transactions()

    async def _keep_sweeping(self) -> None:
        while True:
            self._sweep_now.clear()
            with suppress(CoterieError):
                await self._sweep()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sweep_now.wait(), _TICK_SECONDS)

    async def _sweep(self) -> None:
        owners = await self._records.owners()
        unlisted = {owner for owner in owners if owner and owner not in self._directory.hosts}
        if unlisted:
            # A host is listed before it owns anything, and never again once it is off the list. So an owner
            # that a later read of the store lacks is dead, even if this replica no longer leads.
            prefix = self._directory.hosts.prefix
            listed = {item.key.removeprefix(prefix) for item in await self._term.store.range(prefix)}
            await self._records.release(unlisted - listed)
        orphans = await self._records.orphans() if unlisted or None in owners else []
        await self._offer([orphan for orphan in orphans if not strikes.is_suspect(orphan.strikes)])
        await self._isolate([orphan for orphan in orphans if strikes.is_suspect(orphan.strikes)])

    async def _offer(self, orphans: list[Orphan]) -> None:
        now = time.monotonic()
        self._offered = {o: at for o, at in self._offered.items() if now - at < _OFFER_AGAIN_SECONDS}
        serving = [host for host in self._directory.hosts.values() if not (host.draining or host.isolated)]
        due = [orphan for orphan in orphans if orphan not in self._offered] if serving else []
        self._offered.update(dict.fromkeys(due, now))
        bus_works = True
        for index, start in enumerate(range(0, len(due), _SESSIONS_PER_JOB)):
            some = due[start : start + _SESSIONS_PER_JOB]
            request = AdoptRequest(sessions=[orphan.id for orphan in some])
            if bus_works:
                try:
                    async with asyncio.timeout(_PING_SECONDS):
                        await self._bus.enqueue(wakeups.QUEUE, ids.fresh(), request.SerializeToString())
                except (CoterieError, TimeoutError):
                    bus_works = False
            if not bus_works:
                await self._assign(self._router.link(serving[index % len(serving)]), request)

    async def _assign(self, link: HostLink, request: AdoptRequest) -> None:
        with translated():
            await link.host.Adopt(request, metadata=self._credentials, timeout=2)

    async def _isolate(self, suspects: list[Orphan]) -> None:
        host = next((host for host in self._directory.hosts.values() if host.isolated and not host.draining), None)
        if suspects or (host and self._statuses.get(host.id, HostStatus()).sessions):
            self._isolation_needed_until = time.monotonic() + _IDLE_ISOLATION_SECONDS
        if not suspects or host is None:
            return
        link = self._router.link(host)
        with translated():
            status = (await link.host.Ping(PingRequest(), metadata=self._credentials, timeout=_PING_SECONDS)).status
        fewest = min(orphan.strikes for orphan in suspects)
        peers = [orphan for orphan in suspects if orphan.strikes == fewest]
        group = peers[: strikes.group_size(fewest, len(peers))]
        since, alone = self._last_group
        if status.running and (
            alone or fewest >= strikes.ALONE or time.monotonic() - since < strikes.PROBATION_SECONDS
        ):
            return
        if len(suspects) == 1 and not status.running and fewest < strikes.ALONE:
            await self._records.raise_strikes(group[0], strikes.ALONE)
        self._last_group = (time.monotonic(), fewest >= strikes.ALONE)
        await self._assign(link, AdoptRequest(sessions=[orphan.id for orphan in group]))
