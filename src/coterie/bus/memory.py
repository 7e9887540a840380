"""The bus inside one process."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from coterie.bus.interface import Job
from coterie.bus.rules import MAX_JOBS, Backlog, check
from coterie.errors import unavailable


@dataclass(eq=False, slots=True)
class _Entry:
    data: bytes
    redelivery: asyncio.TimerHandle | None = None


class _WorkQueue:
    def __init__(self, redeliver_after: float) -> None:
        self._redeliver_after = redeliver_after
        self._unacknowledged: dict[str, _Entry] = {}
        self._ready: OrderedDict[str, _Entry] = OrderedDict()
        self._filled = asyncio.Event()

    def add(self, job_id: str, data: bytes) -> None:
        if job_id in self._unacknowledged:
            return
        if len(self._unacknowledged) >= MAX_JOBS:
            raise unavailable("the bus is full")
        self._unacknowledged[job_id] = _Entry(data)
        self._offer(job_id)

    async def take(self) -> Job:
        while not self._ready:
            self._filled.clear()
            await self._filled.wait()
        # Nothing below waits, so a cancelled caller never holds a job.
        job_id, entry = self._ready.popitem(last=False)
        entry.redelivery = asyncio.get_running_loop().call_later(self._redeliver_after, self._offer, job_id)

        async def acknowledge() -> None:
            # A late acknowledgement must not remove a newer job that has the same id.
            if self._unacknowledged.get(job_id) is entry and entry.redelivery:
                entry.redelivery.cancel()
                del self._unacknowledged[job_id]
                self._ready.pop(job_id, None)

        return Job(entry.data, acknowledge)

    def stop_redelivery(self) -> None:
        for entry in self._unacknowledged.values():
            if entry.redelivery:
                entry.redelivery.cancel()

    def _offer(self, job_id: str) -> None:
        self._ready[job_id] = self._unacknowledged[job_id]
        self._filled.set()


class MemoryBus:
    """A Bus for the embedded set-up. Its jobs end with the process."""

    def __init__(self, redeliver_after: float = 30) -> None:
        self._readers: dict[str, set[Backlog]] = {}
        self._queues: defaultdict[str, _WorkQueue] = defaultdict(lambda: _WorkQueue(redeliver_after))

    async def publish(self, subject: str, data: bytes) -> None:
        check(subject, data)
        for backlog in self._readers.get(subject, ()):
            backlog.offer(data)

    @asynccontextmanager
    async def subscribe(self, subject: str) -> AsyncIterator[AsyncIterator[bytes]]:
        check(subject)
        backlog = Backlog()
        readers = self._readers.setdefault(subject, set())
        readers.add(backlog)
        try:
            yield backlog
        finally:
            readers.remove(backlog)
            if not readers:
                del self._readers[subject]

    async def enqueue(self, queue: str, job_id: str, data: bytes) -> None:
        check(queue, data)
        self._queues[queue].add(job_id, data)

    async def take(self, queue: str) -> Job:
        check(queue)
        return await self._queues[queue].take()

    async def close(self) -> None:
        for queue in self._queues.values():
            queue.stop_redelivery()
