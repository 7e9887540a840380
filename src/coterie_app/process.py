"""What every server process has: logging, limits, and its connections, each opened once."""

import asyncio
import gc
import logging
import resource
import sys
from contextlib import AsyncExitStack, suppress
from functools import cached_property
from pathlib import Path

import grpc

from coterie.background import Background
from coterie.bus.interface import Bus
from coterie.directory import Directory
from coterie.errors import Refusal
from coterie.informer import follow_registry
from coterie.keys import Keys
from coterie.rpc.calling import bearer, dial
from coterie.rpc.serving import Server
from coterie.storage.audit import AuditLog, event
from coterie.storage.blobs import Blobs
from coterie.storage.database import Database
from coterie_app.settings import Settings
from coterie_workspace.workspace import Workspace

log = logging.getLogger(__name__)


def prepare_process() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("coterie", "coterie_app", "coterie_registry", "coterie_runner"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Each live stream takes a socket or two.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 20 if most == resource.RLIM_INFINITY else most, most))
    # The thread that commits holds the database's lock, and needs the interpreter back after every row.
    sys.setswitchinterval(0.0005)


def settle_memory() -> None:
    """Spares the collector what was loaded at the start, and the short-lived objects of each request."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


class Process:
    def __init__(self, settings: Settings, exits: AsyncExitStack) -> None:
        self.settings = settings
        self.exits = exits
        self.keys = Keys.load(Path(settings.key_file))
        self.credentials = bearer(self.keys.service_token)
        self.directory = Directory()
        self.server = Server(self.directory, self.keys.service_token)
        self.tasks = Background()
        self._channels: dict[str, grpc.aio.Channel] = {}

    def channel(self, service: str) -> grpc.aio.Channel:
        address = self.settings.address(service)
        if address not in self._channels:
            self._channels[address] = dial(address, self.settings.tls)
            self.exits.push_async_callback(self._channels[address].close, None)
        return self._channels[address]

    @cached_property
    def database(self) -> Database:
        database = Database(self.settings.database)
        self.exits.push_async_callback(database.close)
        return database

    @cached_property
    def blobs(self) -> Blobs:
        return Blobs(self.database)

    @cached_property
    def audit(self) -> AuditLog:
        audit = AuditLog(self.database)
        self.tasks.spawn(audit.run())
        return audit

    def audit_refusals(self) -> None:
        def note(actor: str, method: str, refusal: Refusal) -> None:
            self.audit.note(event(actor, method, "", refusal.reason, agent=refusal.agent, refused=True))

        self.server.audit = note

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace(self.database, self.blobs, self.audit)

    async def open_nats(self) -> Bus:
        from coterie.bus.jetstream import NatsBus

        bus = await NatsBus.open(self.settings.nats.split(","), self.settings.nats_tls)
        self.exits.push_async_callback(bus.close)
        return bus

    async def follow_registry(self) -> None:
        self.tasks.spawn(follow_registry(self.directory, self.channel("registry"), self.credentials))
        try:
            await asyncio.wait_for(self.directory.loaded.wait(), 5)
        except TimeoutError:
            log.warning("Waiting for the registry at %s.", self.settings.address("registry"))
            await self.directory.loaded.wait()
