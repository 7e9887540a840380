"""Meetings in SQL. A write is a compare-and-swap, so any replica may make one."""

import time
from collections.abc import Collection

from sqlalchemy import Connection, bindparam, select, true, update

from coterie.batching import Batched
from coterie.internal.v1.convening_pb2 import Minutes
from coterie.runs import is_final
from coterie.storage.database import Database, in_lists
from coterie.storage.listing import newest
from coterie.storage.schema import meetings

_ONE = select(meetings.c.data).where(meetings.c.id == bindparam("meeting"), meetings.c.version > bindparam("seen"))
_SWAP = update(meetings).where(meetings.c.id == bindparam("meeting"), meetings.c.version == bindparam("seen"))


def _columns(minutes: Minutes) -> dict[str, object]:
    active = not is_final(minutes.meeting.status)
    return {
        "version": minutes.version,
        "active": active,
        "tended_at": int(time.time()),
        "data": minutes.SerializeToString(),
    }


class MeetingRecords:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._insert = database.insert(meetings).on_conflict_do_nothing().returning(meetings.c.id)
        self._swap = Batched(self._swap_all)

    async def create(self, minutes: Minutes) -> bool:
        """False if it exists."""
        meeting, minutes.version = minutes.meeting, 1
        row = {
            "id": meeting.id,
            "user_id": minutes.origin.user_id,
            "shared": bool(meeting.shared_with),
            "created_at": meeting.created_at.ToMicroseconds(),
            **_columns(minutes),
        }
        return bool(await self._database.write(lambda connection: connection.execute(self._insert, row).first()))

    async def get(self, meeting: str, seen: int = 0) -> Minutes | None:
        """None if it is missing, or no newer than the version `seen`."""
        data = await self._database.read(lambda connection: connection.scalar(_ONE, {"meeting": meeting, "seen": seen}))
        return Minutes.FromString(data) if data else None

    async def swap(self, minutes: Minutes) -> bool:
        """Stores the next version, unless another has been stored. Swaps that come together share a transaction."""
        seen, minutes.version = minutes.version, minutes.version + 1
        return await self._swap({"meeting": minutes.meeting.id, "seen": seen, **_columns(minutes)})

    async def _swap_all(self, rows: list[dict[str, object]]) -> list[bool]:
        return await self._database.write(
            lambda connection: [connection.execute(_SWAP, row).rowcount == 1 for row in rows]
        )

    async def tend(self, driven: Collection[str], patience: int) -> list[str]:
        """Marks these meetings as looked after, and returns those that nobody has for `patience` seconds."""
        now, own = int(time.time()), sorted(driven)

        def mark(connection: Connection) -> None:
            for some in in_lists(own):
                connection.execute(update(meetings).where(meetings.c.id.in_(some)).values(tended_at=now))

        if own:
            await self._database.write(mark)
        left = select(meetings.c.id).where(meetings.c.active == true(), meetings.c.tended_at < now - patience)
        return await self._database.read(lambda connection: list(connection.scalars(left)))

    async def newest(self, user_id: str, after: str, limit: int) -> list[tuple[str, Minutes]]:
        """A person's own, and all the shared ones."""
        own, shared = [meetings.c.user_id == user_id], [meetings.c.shared == true()]
        return await newest(self._database, meetings, Minutes, after, limit, own, shared)
