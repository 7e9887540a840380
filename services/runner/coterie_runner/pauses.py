"""A provider's Retry-After holds for every session that uses the same key, on every host."""

import asyncio
import random
import time

from coterie.bus.interface import Bus
from coterie.internal.v1.hosts_pb2 import ProviderPause

_SUBJECT = "provider_pauses"
# So that one wild header cannot shut a key out until the hosts restart.
_LONGEST_SECONDS = 3600


class Pauses:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._until: dict[str, float] = {}

    async def listen(self) -> None:
        async with self._bus.subscribe(_SUBJECT) as messages:
            async for data in messages:
                self._keep(ProviderPause.FromString(data))

    def _keep(self, pause: ProviderPause) -> None:
        until = time.monotonic() + min(pause.seconds, _LONGEST_SECONDS)
        self._until[pause.key_id] = max(until, self._until.get(pause.key_id, 0))

    async def announce(self, key_id: str, seconds: float) -> None:
        pause = ProviderPause(key_id=key_id, seconds=seconds)
        self._keep(pause)
        await self._bus.publish(_SUBJECT, pause.SerializeToString())

    def remaining(self, key_id: str) -> float:
        return self._until.get(key_id, 0) - time.monotonic()

    async def wait(self, key_id: str) -> None:
        while (seconds := self.remaining(key_id)) > 0:
            await asyncio.sleep(seconds + random.uniform(0, 0.1))
