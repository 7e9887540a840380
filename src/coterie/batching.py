"""Doing for many at once what is costly to do for each."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")


class Batched(Generic[Q, A]):
    """One trip to the database for all who ask together. Nobody joins a trip that has begun, so answers are fresh."""

    def __init__(self, trip: Callable[[list[Q]], Awaitable[Sequence[A]]]) -> None:
        """`trip` answers each of the questions, in their order."""
        self._trip = trip
        self._questions: list[Q] = []
        self._next: asyncio.Task[Sequence[A]] | None = None
        self._under_way = asyncio.Lock()

    async def __call__(self, question: Q) -> A:
        index = len(self._questions)
        self._questions.append(question)
        self._next = self._next or asyncio.create_task(self._go())
        return (await asyncio.shield(self._next))[index]

    async def _go(self) -> Sequence[A]:
        async with self._under_way:
            questions, self._questions, self._next = self._questions, [], None
            return await self._trip(questions)


class Pace:
    """Spaces out work that costs far more for each batch than for each item.

    The more there is under way, the longer the gap, so a quiet server adds no delay and a busy one little.
    """

    _QUIET = 4

    def __init__(self, longest_seconds: float, busy: int) -> None:
        """The gap is longest with `busy` things under way."""
        self._longest = longest_seconds
        self._busy = busy
        self._last = 0.0

    async def wait(self, under_way: int) -> None:
        gap = self._longest * min(under_way / self._busy, 1) if under_way > self._QUIET else 0
        if (left := self._last + gap - time.monotonic()) > 0:
            await asyncio.sleep(left)
        self._last = time.monotonic()
