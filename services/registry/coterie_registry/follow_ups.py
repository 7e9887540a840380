"""The registry and the records cannot commit together, so a write leaves a note of what the records still need."""

import asyncio
from contextlib import aclosing

from sqlalchemy import Connection

from coterie import ids
from coterie.errors import CoterieError
from coterie.internal.v1.registry_pb2 import FollowUp
from coterie.storage import files, kv
from coterie.storage.audit import AuditLog
from coterie.storage.database import Database

_PREFIX = "follow-ups/"


def follow_up(work: FollowUp) -> dict[str, bytes | None]:
    """The write to make together with the one that causes the work."""
    return {_PREFIX + ids.fresh(): work.SerializeToString()}


class FollowUps:
    def __init__(self, store: kv.KeyValueStore, database: Database, audit: AuditLog) -> None:
        self._store = store
        self._database = database
        self._audit = audit

    async def catch_up(self) -> None:
        """Any replica may do this at any time, as a repeat changes nothing."""
        while items := await self._store.range(_PREFIX, limit=kv.MAX_OPERATIONS):
            await self._do([FollowUp.FromString(item.value) for item in items])
            await self._store.swap({}, dict.fromkeys(item.key for item in items))

    async def _do(self, works: list[FollowUp]) -> None:
        def change(connection: Connection) -> None:
            self._audit.add(connection, [event for work in works for event in work.events])
            for owner in (owner for work in works for owner in work.forget):
                files.erase(connection, owner)

        await self._database.write(change)

    async def run(self) -> None:
        async with aclosing(self._store.watch(_PREFIX)) as watch:
            async for changes in watch:
                while any(changes.values.values()):
                    try:
                        await self.catch_up()
                        break
                    except CoterieError:
                        await asyncio.sleep(1)
