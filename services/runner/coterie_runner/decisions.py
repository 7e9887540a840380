"""The calls on this host that wait for a person."""

import asyncio
from contextlib import suppress

from coterie.errors import CoterieError
from coterie.v1.proposals_pb2 import Proposal
from coterie_runner.workspace import Proposals

# A nudge usually comes first.
_POLL_SECONDS = 5


class Decisions:
    def __init__(self, proposals: Proposals) -> None:
        self._proposals = proposals
        self._waiting: dict[str, set[asyncio.Future[Proposal]]] = {}
        self._nudged = asyncio.Event()

    def nudge(self) -> None:
        self._nudged.set()

    async def wait(self, proposal: str) -> Proposal:
        decided: asyncio.Future[Proposal] = asyncio.get_running_loop().create_future()
        waiters = self._waiting.setdefault(proposal, set())
        waiters.add(decided)
        self.nudge()
        try:
            return await decided
        finally:
            waiters.remove(decided)
            if not waiters:
                del self._waiting[proposal]

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._nudged.wait(), _POLL_SECONDS if self._waiting else None)
            self._nudged.clear()
            with suppress(CoterieError):
                for proposal in (await self._proposals.decided(self._waiting) if self._waiting else {}).values():
                    for waiter in self._waiting.get(proposal.id, ()):
                        if not waiter.done():
                            waiter.set_result(proposal)
            await asyncio.sleep(0.05)
