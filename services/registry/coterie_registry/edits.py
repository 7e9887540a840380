"""Read, decide, compare-and-swap: the shape of every registry write."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from google.protobuf.message import Message

from coterie.directory import PREFIX, Table
from coterie.errors import Code, CoterieError
from coterie.internal.v1.registry_pb2 import FollowUp
from coterie.rpc.calling import back_off
from coterie.v1.access_pb2 import AuditEvent
from coterie_registry.follow_ups import follow_up
from coterie_registry.hub import Hub

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_TRIES = 20


class Edit:
    """Collects writes. They commit only if nothing that was read through it has changed."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.expect: dict[str, int] = {}
        self.write: dict[str, bytes | None] = {}

    async def read_key(self, key: str, kind: type[M]) -> M | None:
        item = await self._hub.store.get(key)
        self.expect[key] = item.revision if item else 0
        return kind.FromString(item.value) if item else None

    async def read(self, table: Table[M], name: str) -> M | None:
        return await self.read_key(table.key(name), table.kind)

    def audit(self, event: AuditEvent) -> None:
        """It reaches the audit log if, and only if, this edit commits."""
        self.write |= follow_up(FollowUp(events=[event]))

    def put_key(self, key: str, value: Message | None) -> None:
        self.write[key] = None if value is None else value.SerializeToString()

    def put(self, table: Table[M], name: str, value: M | None) -> None:
        self.put_key(table.key(name), value)


async def edit(hub: Hub, decide: Callable[[Edit], Awaitable[T]]) -> T:
    """Runs `decide` again until its writes commit, and returns once the watchers have them."""
    for failures in range(_TRIES):
        change = Edit(hub)
        result = await decide(change)
        if not change.write:
            return result
        revision = await hub.store.swap(change.expect, change.write)
        if revision is not None:
            if any(key.startswith(PREFIX) for key in change.write):
                await hub.settle(revision)
            return result
        await back_off(failures - 2)
    raise CoterieError(Code.ABORTED, "others kept changing this at the same time; try again")
