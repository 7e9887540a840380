"""A service's own copy of the registry, so that the hot path never has to ask."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from coterie.background import Signal
from coterie.chart import Chart
from coterie.errors import Code, CoterieError, unavailable
from coterie.internal.v1.hosts_pb2 import Host
from coterie.internal.v1.registry_pb2 import OrgSettings, PoolSettings, StoredProvider
from coterie.keys import hashed
from coterie.storage.kv import Changes
from coterie.v1.agents_pb2 import Agent
from coterie.v1.budgets_pb2 import Budget, EmergencyStop
from coterie.v1.organization_pb2 import DepartmentSpec
from coterie.v1.people_pb2 import Token, User

PREFIX = "org/"
# How long a copy is trusted without a word from the registry.
STALE_SECONDS = 30.0
# The name of the single record in a table of settings.
ONLY = "all"
# The name of an emergency stop on every agent.
EVERYTHING = "*"

M = TypeVar("M", bound=Message)


def expired(token: Token) -> bool:
    return 0 < token.expires_at.seconds <= time.time()


class Table(dict[str, M], Generic[M]):
    """The records under one prefix, by name. Readers must not change them."""

    def __init__(self, folder: str, kind: type[M]) -> None:
        super().__init__()
        self.prefix = f"{PREFIX}{folder}/"
        self.kind = kind
        self.changed = Signal()
        self.listeners: list[Callable[[], None]] = [self.changed.fire]

    def key(self, name: str) -> str:
        return self.prefix + name


class Directory:
    def __init__(self) -> None:
        self.agents = Table("agents", Agent)
        self.users = Table("users", User)
        self.tokens = Table("tokens", Token)
        self.providers = Table("providers", StoredProvider)
        self.departments = Table("departments", DepartmentSpec)
        self.hosts = Table("hosts", Host)
        self.settings = Table("settings", OrgSettings)
        self.budgets = Table("budgets", Budget)
        self.stops = Table("stops", EmergencyStop)
        self.pool = Table("pool", PoolSettings)
        self._tables: dict[str, Table[Any]] = {t.prefix: t for t in vars(self).values()}
        self.users_by_id: dict[str, User] = {}
        self.users.listeners.append(self._index_users)
        self._redraw()
        for table in (self.agents, self.departments):
            table.listeners.append(self._redraw)
        self.revision = 0
        self.loaded = asyncio.Event()
        self.trusted_until = -math.inf

    def apply(self, changes: Changes) -> None:
        touched = dict(self._tables) if changes.snapshot else {}
        for stale in touched.values():
            stale.clear()
        for key, value in changes.values.items():
            prefix, slash, name = key.rpartition("/")
            # A newer registry may keep tables that this service does not know.
            if (table := self._tables.get(prefix + slash)) is None:
                continue
            touched[table.prefix] = table
            if value is None:
                table.pop(name, None)
            else:
                table[name] = table.kind.FromString(value)
        self.revision = changes.revision
        self.loaded.set()
        for table in touched.values():
            for listener in table.listeners:
                listener()

    def _redraw(self) -> None:
        self.chart = Chart(self.agents, self.departments)

    def _index_users(self) -> None:
        self.users_by_id = {user.id: user for user in self.users.values()}

    @property
    def default_model(self) -> str:
        settings = self.settings.get(ONLY)
        return settings.default_model if settings else ""

    def stop_on(self, agent: str) -> EmergencyStop | None:
        return self.stops.get(EVERYTHING) or self.stops.get(agent)

    @property
    def fresh(self) -> bool:
        return time.monotonic() < self.trusted_until

    def require_fresh(self) -> None:
        if not self.fresh:
            raise unavailable("the registry is out of reach, so rights cannot be checked; try again soon")

    def authenticate(self, token: str) -> User:
        self.require_fresh()
        record = self.tokens.get(hashed(token))
        if record and expired(record):
            raise CoterieError(Code.UNAUTHENTICATED, "this token has expired; run `coterie login`")
        user = self.users_by_id.get(record.user_id) if record else None
        if user and user.deactivated:
            raise CoterieError(Code.UNAUTHENTICATED, "this account is deactivated; an admin can bring it back")
        if user is None:
            problem = "this token is not valid" if token else "no token was sent"
            raise CoterieError(Code.UNAUTHENTICATED, f"{problem}; set COTERIE_TOKEN or run `coterie login`")
        return user
