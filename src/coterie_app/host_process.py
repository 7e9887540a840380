"""Wires a host inside its Ray actor, on an event loop of its own."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress

import msgspec
import uvloop

from coterie.bus.relay import RelayBus
from coterie.directory import Directory
from coterie.internal.v1 import hosts_pb2
from coterie.storage.spend import Spend
from coterie.v1 import runs_pb2
from coterie_app.process import Process, prepare_process, settle_memory
from coterie_app.settings import LOOPBACK, Settings, host_port, is_loopback
from coterie_runner import wakeups
from coterie_runner.admission import Admission
from coterie_runner.decisions import Decisions
from coterie_runner.delegator import Delegator
from coterie_runner.endpoints import Endpoints
from coterie_runner.host import Host
from coterie_runner.host_service import RUNNER_METHODS, HostService
from coterie_runner.ledger import Ledger
from coterie_runner.metrics import HostMetrics
from coterie_runner.pauses import Pauses
from coterie_runner.prompt import Prompts
from coterie_runner.records import Records
from coterie_runner.supervisor import DRAIN_SECONDS
from coterie_runner.turn import Equipment

log = logging.getLogger(__name__)

# A host that no supervisor has listed by then was abandoned half way.
_UNLISTED_SECONDS = 60
# For the last commits, after the grace of a drain.
_HANDOVER_SECONDS = 3


class HostProcess:
    def __init__(self, settings: str, host_id: str, isolated: bool, node_address: str) -> None:
        self._settings = msgspec.json.decode(settings, type=Settings)
        self._id = host_id
        self._isolated = isolated
        # Whoever reaches the registry on loopback is on this machine, and so needs no more than loopback.
        self._bind = LOOPBACK if is_loopback(self._settings.address("registry")) else node_address
        self._address: Future[str] = Future()
        self._grace: Future[float] = Future()

    def start(self) -> str:
        """Returns the host's address once it serves. The process exits when the host ends."""
        prepare_process()
        threading.Thread(target=self._main, name="host", daemon=True).start()
        return self._address.result()

    def terminate(self, grace: float = DRAIN_SECONDS) -> None:
        if not self._grace.done():
            self._grace.set_result(grace)

    def _main(self) -> None:
        try:
            uvloop.run(self._run())
        except Exception as error:
            if not self._address.done():
                return self._address.set_exception(RuntimeError(str(error)))
            log.exception("The host failed")
        os._exit(1)

    async def _run(self) -> None:
        settings = self._settings
        settings.require_safe(self._bind, settings.tls)
        process = Process(settings, AsyncExitStack())
        tasks, directory = process.tasks, process.directory
        await process.follow_registry()
        bus = await process.open_nats() if settings.nats else RelayBus(process.channel("registry"), process.credentials)
        equipment = Equipment(
            directory=directory,
            prompts=Prompts(process.blobs),
            endpoints=Endpoints(directory, process.keys),
            pauses=Pauses(bus),
            workspace=process.workspace,
            delegator=Delegator(process.channel("delegation"), process.channel("meetings"), process.keys.service_token),
            metrics=HostMetrics(),
            ledger=Ledger(self._id, directory, Spend(process.database), process.audit),
            decisions=Decisions(process.workspace.proposals),
            audit=process.audit,
            records=Records(process.database),
        )
        admission = Admission(settings.host_capacity, settings.host_queue)
        host = Host(self._id, self._isolated, equipment, admission, tasks)
        address = host_port(self._bind, process.server.listen(host_port(self._bind, 0), settings.tls))
        service = HostService(host, equipment, address, self.terminate)
        process.server.add(runs_pb2.DESCRIPTOR.services_by_name["RunnerService"], service, only=RUNNER_METHODS)
        process.server.add(hosts_pb2.DESCRIPTOR.services_by_name["HostService"], service)
        process.audit_refusals()
        await process.server.start()
        for chore in (equipment.pauses.listen(), equipment.ledger.run(), equipment.decisions.run()):
            tasks.spawn(chore)
        settle_memory()
        self._address.set_result(address)
        equipment.endpoints.preload()
        directory.providers.listeners.append(equipment.endpoints.preload)

        async def serve_while_listed() -> None:
            await asyncio.wait_for(_listed(directory, self._id, True), _UNLISTED_SECONDS)
            if not self._isolated:
                tasks.spawn(wakeups.take_wakeups(host, bus))
            await _listed(directory, self._id, False)

        async def drain() -> None:
            grace = await asyncio.wrap_future(self._grace)
            with suppress(TimeoutError):
                await asyncio.wait_for(host.drain(grace), grace + _HANDOVER_SECONDS)
            await process.server.stop()

        ends = [tasks.spawn(end) for end in (serve_while_listed(), drain(), tasks.broken.wait())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        # What is left in memory must not be written, so nothing is wound down.
        os._exit(0)


async def _listed(directory: Directory, host_id: str, wanted: bool) -> None:
    while (host_id in directory.hosts) != wanted:
        await directory.hosts.changed.wait()
