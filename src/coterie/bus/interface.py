"""The bus: nothing on it is the only copy of anything."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

MAX_BYTES = 512 * 1024


@dataclass(frozen=True, slots=True)
class Job:
    data: bytes
    acknowledge: Callable[[], Awaitable[None]]
    """Call once the job's effect is stored. It never raises: at worst the job comes again."""


class Bus(Protocol):
    """Subjects and queues are named with lower-case letters, digits and underscores."""

    async def publish(self, subject: str, data: bytes) -> None:
        """Sends to whoever is subscribed now, at most once. Dropped without an error while the bus is down."""

    def subscribe(self, subject: str) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """Gets what is published from entry on, in order. Rides through outages; a slow reader loses messages."""

    async def enqueue(self, queue: str, job_id: str, data: bytes) -> None:
        """Adds a job for one consumer, at least once. Raises CoterieError(UNAVAILABLE) while the bus is down.

        A repeat of an id is dropped while the first is waiting and under two minutes old. Later it may not be.
        """

    async def take(self, queue: str) -> Job:
        """Waits for the next job, through outages too. One that is not acknowledged in time is handed out again."""

    async def close(self) -> None: ...
