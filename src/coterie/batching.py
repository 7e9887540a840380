"""One trip to the database for all the callers that arrive together."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")


class Batched(Generic[Q, A]):
    """A caller never joins a trip that has begun, so its answer is as fresh as its question."""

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
