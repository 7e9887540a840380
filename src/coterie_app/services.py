"""Wires services into a process. `coterie up` has all of them, and `coterie serve` one."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType

from aiohttp import web
from google.protobuf.descriptor import ServiceDescriptor

from coterie.bus.interface import Bus
from coterie.bus.memory import MemoryBus
from coterie.bus.relay import RelayService
from coterie.errors import Code, CoterieError, unavailable
from coterie.internal.v1 import accounts_pb2, convening_pb2, delegation_pb2, registry_pb2, relay_pb2
from coterie.internal.v1.hosts_pb2 import DrainRequest
from coterie.private_files import write_private
from coterie.rpc.routing import HostRouter
from coterie.storage.kv import KeyValueStore
from coterie.storage.kv_sqlite import SqliteStore
from coterie.storage.leadership import Term, lead
from coterie.storage.migrate import migrate
from coterie.storage.spend import Spend
from coterie.v1 import (
    access_pb2,
    agents_pb2,
    budgets_pb2,
    files_pb2,
    meetings_pb2,
    memory_pb2,
    organization_pb2,
    people_pb2,
    proposals_pb2,
    providers_pb2,
    runs_pb2,
    teams_pb2,
)
from coterie_app.launcher import RayLauncher
from coterie_app.process import Process, prepare_process, settle_memory
from coterie_app.settings import ADDRESS_FILE, Settings, host_port
from coterie_delegation.service import DelegationService
from coterie_delegation.teams import TeamService
from coterie_gateway.app import OpenRequests, make_app
from coterie_gateway.health import Health
from coterie_gateway.heartbeat import Heartbeat
from coterie_meetings.driver import Driver
from coterie_meetings.records import MeetingRecords
from coterie_meetings.service import MeetingService
from coterie_registry import first_start
from coterie_registry.access_service import AccessService
from coterie_registry.agents import AgentService, DirectoryService
from coterie_registry.budgets import BudgetService
from coterie_registry.follow_ups import FollowUps
from coterie_registry.hub import Hub
from coterie_registry.oidc import SsoSettings
from coterie_registry.organization import OrganizationService
from coterie_registry.people import new_token, sweep_tokens
from coterie_registry.people_service import PeopleService
from coterie_registry.providers import ProviderService
from coterie_registry.recovery import RecoveryService
from coterie_runner.front import RunnerFront, scale
from coterie_runner.prompt import Prompts
from coterie_runner.records import Records
from coterie_runner.supervisor import DRAIN_SECONDS, Supervisor
from coterie_workspace.definitions import Definitions
from coterie_workspace.file_service import FileService
from coterie_workspace.memory_service import MemoryService
from coterie_workspace.proposal_service import ProposalService

log = logging.getLogger(__name__)

DEFAULT_HOSTS = 2
# Runs that need longer to finish their step go on at the next start.
_UP_DRAIN_SECONDS = 3


def _service(module: ModuleType) -> ServiceDescriptor:
    (service,) = module.DESCRIPTOR.services_by_name.values()
    assert isinstance(service, ServiceDescriptor)
    return service


PUBLIC_SERVICES = {
    **{
        _service(module): "registry"
        for module in (access_pb2, agents_pb2, budgets_pb2, organization_pb2, people_pb2, providers_pb2)
    },
    _service(runs_pb2): "runner",
    _service(teams_pb2): "delegation",
    _service(meetings_pb2): "meetings",
    **{_service(module): "workspace" for module in (files_pb2, memory_pb2, proposals_pb2)},
}


class Wiring(Process):
    health: Health
    _store: KeyValueStore
    _bus: Bus
    _http: web.AppRunner | None = None
    _requests: OpenRequests
    _supervising: asyncio.Task[None] | None = None
    is_new = False
    """This start made the organization."""

    @cached_property
    def _router(self) -> HostRouter:
        router = HostRouter(self.directory, self.settings.tls, self.keys.service_token)
        self.exits.push_async_callback(router.close)
        return router

    async def start(self, services: Collection[str], launcher: RayLauncher | None) -> None:
        settings = self.settings
        if {"registry", "runner"} & set(services):
            await self._open_store()
        if {"registry", "runner", "meetings", "workspace"} & set(services):
            await self._migrate()
            self.audit_refusals()
        await (self._add_registry() if "registry" in services else self.follow_registry())
        if launcher:
            await self._add_runner(launcher)
        if "delegation" in services:
            self.server.add(_service(delegation_pb2), DelegationService(self.directory, self._router))
            self.server.add(_service(teams_pb2), TeamService(self.directory))
        if "meetings" in services:
            self._add_meetings()
        if "workspace" in services:
            self._add_workspace()
        if settings.grpc_port:
            self.server.listen(host_port(settings.bind, settings.grpc_port), settings.tls)
            await self.server.start()
            self.exits.push_async_callback(self.server.stop)
        if "gateway" in services:
            await self._add_gateway()

    async def _open_store(self) -> None:
        if self.settings.etcd:
            from coterie.storage.kv_etcd import EtcdStore

            self._store = await EtcdStore.open(self.settings.etcd.split(","), self.settings.etcd_tls)
        else:
            self._store = await SqliteStore.open(Path(self.settings.data) / "registry.db")
        self.exits.push_async_callback(self._store.close)

    async def _migrate(self) -> None:
        try:
            await self.database.write(migrate)
        except CoterieError as error:
            if error.code is not Code.UNAVAILABLE:
                raise
            raise unavailable(f"cannot open the database: {self.database.failure}") from None

    def _admin_token(self) -> str:
        token = new_token()
        write_private(Path(self.settings.admin_token_file), token + "\n")
        return token

    async def _add_registry(self) -> None:
        sso = SsoSettings.read(os.environ)
        hub = Hub(self._store, self.directory)
        self.tasks.spawn(hub.run())
        await self.directory.loaded.wait()
        providers, agents = ProviderService(hub, self.keys), AgentService(hub, self.blobs, self.workspace.rows)
        self.is_new = await first_start.open_organization(hub, self.keys, self._admin_token)
        if self.is_new:
            await first_start.adopt_keys(providers, os.environ)
        follow_ups = FollowUps(self._store, self.database, self.audit)
        self.tasks.spawn(follow_ups.run())
        self.server.add(_service(access_pb2), AccessService(self.directory, self.audit, follow_ups))
        self.server.add(_service(budgets_pb2), BudgetService(hub, Spend(self.database)))
        self.server.add(_service(agents_pb2), agents)
        self.server.add(_service(providers_pb2), providers)
        self.server.add(_service(people_pb2), PeopleService(hub, self.keys, self.audit, sso))
        self.server.add(_service(accounts_pb2), RecoveryService(hub))
        self.tasks.spawn(sweep_tokens(hub))
        if self.settings.data:
            write_private(Path(self.settings.data) / ADDRESS_FILE, self.settings.address("registry"))
        self.server.add(_service(organization_pb2), OrganizationService(hub, self.blobs, self.workspace.rows))
        self.server.add(_service(registry_pb2), DirectoryService(hub, agents))

    async def _add_runner(self, launcher: RayLauncher) -> None:
        settings, directory, records = self.settings, self.directory, Records(self.database)
        if settings.nats:
            self._bus = await self.open_nats()
        else:
            self._bus = MemoryBus()
            self.server.add(_service(relay_pb2), RelayService(self._bus))
        if settings.data and settings.hosts:
            await scale(self._store, directory, settings.hosts)
        front = RunnerFront(
            directory, self._store, records, Prompts(self.blobs), self.workspace.notes, self._router, self.audit
        )
        self.server.add(_service(runs_pb2), front)

        async def supervise(term: Term) -> None:
            hosts = settings.hosts or DEFAULT_HOSTS
            await Supervisor(term, directory, records, self._bus, self._router, launcher, hosts).run()

        self._supervising = self.tasks.spawn(lead(self._store, "supervisor", supervise))

    def _add_meetings(self) -> None:
        records = MeetingRecords(self.database)
        driver = Driver(self.directory, records, self._router, self.tasks)
        self.tasks.spawn(driver.adopt_forever())
        meetings = MeetingService(self.directory, records, driver)
        for module in (meetings_pb2, convening_pb2):
            self.server.add(_service(module), meetings)

    def _add_workspace(self) -> None:
        directory, workspace = self.directory, self.workspace
        definitions = Definitions(self.channel("registry"), self.credentials, self.blobs)
        self.server.add(_service(files_pb2), FileService(directory, workspace, definitions))
        self.server.add(_service(memory_pb2), MemoryService(directory, workspace))
        self.server.add(_service(proposals_pb2), ProposalService(directory, workspace, definitions, self._router))

    async def _add_gateway(self) -> None:
        settings = self.settings
        channels = {service: self.channel(name) for service, name in PUBLIC_SERVICES.items()}
        heartbeat = Heartbeat()
        self.tasks.spawn(heartbeat.run())
        self.health = Health(self.directory, self._router, set(channels.values()))
        app = make_app(self.directory, self._router, heartbeat, self.health, channels)
        self._requests = OpenRequests(app)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        self.exits.push_async_callback(runner.cleanup)
        self._http = runner
        context = settings.http_tls.server_context() if settings.http_tls.cert else None
        await web.TCPSite(runner, settings.bind, settings.http_port, ssl_context=context, backlog=4096).start()

    async def close_gateway(self, grace: float) -> None:
        """Lets requests finish, as an OpenAI client cannot attach again."""
        if self._http and (server := self._http.server):
            for site in self._http.sites:
                await site.stop()
            server.pre_shutdown()
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    while self._requests.count:
                        await asyncio.sleep(0.05)
            for connection in server.connections:
                connection.force_close()

    async def drain_hosts(self) -> None:
        if self._supervising:
            self._supervising.cancel()
        drain = DrainRequest(grace_seconds=_UP_DRAIN_SECONDS)
        await self._router.ask_all(lambda link: link.host.Drain(drain, metadata=self.credentials, timeout=1))
        with suppress(TimeoutError):
            async with asyncio.timeout(_UP_DRAIN_SECONDS + 2):
                while any(host.sessions for host in (await self._router.ping(timeout=1)).values()):
                    await asyncio.sleep(0.05)


async def run_services(
    settings: Settings,
    services: Collection[str],
    launcher: RayLauncher | None,
    announce: Callable[[Wiring], Awaitable[None]],
) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP."""
    prepare_process()
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as exits:
        wiring = Wiring(settings, exits)

        async def serve() -> None:
            await wiring.start(services, launcher)
            settle_memory()
            await announce(wiring)
            await wiring.tasks.broken.wait()
            raise CoterieError(Code.INTERNAL, "a service failed; the log above says why")

        serving, stopping = asyncio.create_task(serve()), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            if settings.data:
                await wiring.drain_hosts()
            await wiring.close_gateway(0.2 if settings.data else DRAIN_SECONDS)
        finally:
            serving.cancel()
            stopping.cancel()
            await wiring.tasks.close()
