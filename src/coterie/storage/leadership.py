"""Duties that one replica does at a time, elected through a lease."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress

from coterie.errors import Code, CoterieError
from coterie.storage.kv import KeyValueStore

_LEASE_SECONDS = 3


class Term:
    """A replica's time as leader. Its writes fail once another has taken over, whether it knows that or not."""

    def __init__(self, store: KeyValueStore, key: str, revision: int) -> None:
        self.store = store
        self._fence = {key: revision}

    async def write(self, values: Mapping[str, bytes | None], *, if_present: bool = False) -> None:
        """With `if_present`, it fails too if one of the keys is missing."""
        expect = dict(self._fence)
        for key in values if if_present else ():
            item = await self.store.get(key)
            expect[key] = item.revision if item else -1
        if -1 in expect.values() or await self.store.swap(expect, values) is None:
            raise CoterieError(Code.ABORTED, "another replica leads now, or the record is gone")


Duty = Callable[[Term], Coroutine[None, None, None]]


async def lead(store: KeyValueStore, duty: str, work: Duty) -> None:
    """Runs `work` whenever this replica leads, and cancels it when it no longer does."""
    key = f"leaders/{duty}"
    while True:
        with suppress(CoterieError):
            if await store.get(key) is None:
                await _campaign(store, key, work)
        await asyncio.sleep(0.3)


async def _campaign(store: KeyValueStore, key: str, work: Duty) -> None:
    lease = await store.grant(_LEASE_SECONDS)
    try:
        if (revision := await store.swap({key: 0}, {key: b""}, lease=lease)) is not None:
            async with asyncio.TaskGroup() as tasks:
                working = tasks.create_task(work(Term(store, key, revision)))
                await _hold(store, lease)
                working.cancel()
    finally:
        with suppress(CoterieError, TimeoutError):
            await asyncio.wait_for(store.revoke(lease), 1)


async def _hold(store: KeyValueStore, lease: int) -> None:
    """Returns when the lease has ended. An outage of the store does not end it: the fence covers that time."""
    while True:
        await asyncio.sleep(_LEASE_SECONDS / 4)
        with suppress(CoterieError):
            if not await store.renew(lease):
                return
