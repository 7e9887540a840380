"""Group commit: whatever all of a host's sessions recorded meanwhile goes into one transaction."""

import asyncio

from coterie.batching import Pace
from coterie.errors import CoterieError
from coterie.rpc.calling import back_off
from coterie_runner.ledger import Ledger
from coterie_runner.records import Records
from coterie_runner.session import LiveSession


class Committer:
    def __init__(self, host: str, records: Records, ledger: Ledger, live: dict[str, LiveSession]) -> None:
        self._host = host
        self._records = records
        self._ledger = ledger
        self._live = live
        self._dirty: dict[LiveSession, None] = {}
        self._wake = asyncio.Event()
        self.stalled = False
        """The database is refusing commits."""

    def schedule(self, session: LiveSession) -> None:
        self._dirty[session] = None
        self._wake.set()

    async def run(self) -> None:
        pace = Pace(0.025, busy=16)
        while True:
            await self._wake.wait()
            # A run that was just accepted gets to start, so that both entries share the commit.
            await asyncio.sleep(0)
            await pace.wait(len(self._live))
            self._wake.clear()
            sessions, self._dirty = [session for session in self._dirty if not session.closed], {}
            if sessions:
                await self._commit(sessions)

    async def _commit(self, sessions: list[LiveSession]) -> None:
        appends = [session.take_pending() for session in sessions]
        spending = self._ledger.take_pending()
        failures = 0
        while True:
            try:
                lost = await self._records.commit(self._host, appends, spending)
                break
            except CoterieError:
                # One failure may be a stale connection.
                self.stalled = failures > 0
                await back_off(failures)
                failures += 1
        self.stalled = False
        for session in sessions:
            if session.id not in lost:
                session.confirm()
            if session.id in lost or session.closing:
                del self._live[session.id]
                session.close()
