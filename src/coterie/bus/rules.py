"""The bounds and checks that every bus adapter applies."""

import asyncio
import re
from collections.abc import AsyncIterator

from coterie.bus.interface import MAX_BYTES

MAX_BACKLOG = 4096
"""Messages held for a subscriber that is not reading."""
MAX_JOBS = 100_000
"""Unacknowledged jobs in one queue."""

_NAME = re.compile(r"[a-z0-9_]{1,128}")


def check(name: str, data: bytes = b"") -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a subject or a queue: use lower-case letters, digits and underscores")
    if len(data) > MAX_BYTES:
        raise ValueError(f"a message of {len(data)} bytes is too large")


class Backlog(AsyncIterator[bytes]):
    """One subscriber's unread messages. Unlike a generator, it can be read again after a read was cancelled."""

    def __init__(self) -> None:
        self._messages: asyncio.Queue[bytes] = asyncio.Queue(MAX_BACKLOG)

    def offer(self, data: bytes) -> None:
        if not self._messages.full():
            self._messages.put_nowait(data)

    async def __anext__(self) -> bytes:
        return await self._messages.get()
