"""The audit log: who changed, approved or was refused what, and when."""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from sqlalchemy import Connection

from coterie import ids, times
from coterie.errors import CoterieError
from coterie.storage.database import Database
from coterie.storage.listing import newest
from coterie.storage.schema import audit
from coterie.v1.access_pb2 import AuditEvent

OPERATOR = "(operator)"
SYSTEM = "(coterie)"
_TEXT_CHARS = 1000
# Refusals are cheap to cause. Past this many a second from one person, only their number is kept.
_REFUSALS_EACH = 50


def event(
    actor: str, action: str, target: str = "", detail: str = "", *, agent: str = "", refused: bool = False
) -> AuditEvent:
    """Admins read it, so it must hold nothing personal."""
    return AuditEvent(
        id=ids.fresh(),
        time=times.now(),
        actor=actor,
        action=action,
        agent=agent,
        target=target[:_TEXT_CHARS],
        refused=refused,
        detail=detail[:_TEXT_CHARS],
    )


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._insert = database.insert(audit).on_conflict_do_nothing()
        self._noted: list[AuditEvent] = []
        self._counts: Counter[str] = Counter()
        self._wake = asyncio.Event()

    def add(self, connection: Connection, events: Sequence[AuditEvent]) -> None:
        """Within the transaction of the change itself. A repeat of an id is dropped."""
        rows = [
            {
                "id": e.id,
                "created_at": e.time.ToMicroseconds(),
                "actor": e.actor,
                "agent": e.agent,
                "refused": e.refused,
                "data": e.SerializeToString(),
            }
            for e in events
        ]
        if rows:
            connection.execute(self._insert, rows)

    def note(self, noted: AuditEvent) -> None:
        """For what changes nothing, such as a refusal. `run` stores it a moment later."""
        self._counts[noted.actor] += 1
        if self._counts[noted.actor] <= _REFUSALS_EACH:
            self._noted.append(noted)
        self._wake.set()

    async def flush(self) -> None:
        events = list(self._noted)
        if events:
            await self._database.write(lambda connection: self.add(connection, events))
            stored = {e.id for e in events}
            self._noted = [e for e in self._noted if e.id not in stored]

    async def run(self) -> None:
        began = 0.0
        while True:
            await self._wake.wait()
            self._wake.clear()
            with suppress(CoterieError):
                await self.flush()
                if (now := asyncio.get_running_loop().time()) - began >= 1:
                    counts, self._counts, began = self._counts, Counter(), now
                    over = ((actor, n - _REFUSALS_EACH) for actor, n in counts.items() if n > _REFUSALS_EACH)
                    self._noted += (
                        event(actor, "more", detail=f"{n} more refusals", refused=True) for actor, n in over
                    )
            if self._noted or self._counts:
                self._wake.set()
            await asyncio.sleep(0.1)

    async def newest(
        self, agent: str, actor: str, refused: Collection[bool], after: str, limit: int
    ) -> list[tuple[str, AuditEvent]]:
        where = [column == value for column, value in ((audit.c.agent, agent), (audit.c.actor, actor)) if value]
        where.append(audit.c.refused.in_(refused))
        return await newest(self._database, audit, AuditEvent, after, limit, where)
