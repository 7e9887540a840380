"""Follows the store, feeds the watchers, and makes each write wait until they have it."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, suppress

from coterie import ids, limits
from coterie.background import Signal
from coterie.directory import PREFIX, Directory
from coterie.errors import CoterieError, unavailable
from coterie.internal.v1.registry_pb2 import Record, WatchRequest, WatchResponse
from coterie.storage.kv import Changes, KeyValueStore

log = logging.getLogger(__name__)

# Each replica keeps here the revision that all of its watchers have.
_PROGRESS = "progress/"
_LEASE_SECONDS = 5
_HEARTBEAT_SECONDS = 2.0
# A watcher that takes longer than this to acknowledge a write is cut off.
_SETTLE_SECONDS = 3.0


class _Watcher:
    def __init__(self, values: Mapping[str, bytes]) -> None:
        self.pending: dict[str, bytes | None] = dict(values)
        self.snapshot = True
        self.acknowledged = 0
        self.wake = asyncio.Event()


class Hub:
    def __init__(self, store: KeyValueStore, directory: Directory) -> None:
        self.store = store
        self.directory = directory
        self._values: dict[str, bytes] = {}
        self._watchers: set[_Watcher] = set()
        self._progress_key = _PROGRESS + ids.fresh()
        self._peers: dict[str, int] = {}
        self._progressed = Signal()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in (self._follow_store(), self._follow_peers(), self._report_progress()):
                tasks.create_task(work)

    async def settle(self, revision: int) -> None:
        """Waits until every live watcher has a revision that changed the directory."""
        try:
            async with asyncio.timeout(_SETTLE_SECONDS):
                while min([self._reached(), *self._peers.values()]) < revision:
                    await self._progressed.wait()
        except TimeoutError:
            self._cut_off(revision)

    def _reached(self) -> int:
        return min([self.directory.revision, *(watcher.acknowledged for watcher in self._watchers)])

    def _cut_off(self, revision: int) -> None:
        for watcher in [w for w in self._watchers if w.acknowledged < min(revision, self.directory.revision)]:
            log.warning("A watcher fell behind and was cut off.")
            self._watchers.remove(watcher)
            watcher.wake.set()
        self._progressed.fire()

    async def _follow_store(self) -> None:
        async with aclosing(self.store.watch(PREFIX)) as watch:
            async for changes in watch:
                self._apply(changes)

    def _apply(self, changes: Changes) -> None:
        values = {**dict.fromkeys(self._values), **changes.values} if changes.snapshot else changes.values
        for key, value in values.items():
            if value is None:
                self._values.pop(key, None)
            else:
                self._values[key] = value
        self.directory.apply(changes)
        # While the store is down nothing can be revoked, so this copy stays good.
        self.directory.trusted_until = math.inf
        for watcher in self._watchers:
            watcher.pending.update(values)
            watcher.wake.set()
        self._progressed.fire()

    async def _follow_peers(self) -> None:
        async with aclosing(self.store.watch(_PROGRESS)) as watch:
            async for changes in watch:
                known = {} if changes.snapshot else self._peers
                merged = {**known, **{key: value and int(value) for key, value in changes.values.items()}}
                self._peers = {k: v for k, v in merged.items() if isinstance(v, int) and k != self._progress_key}
                self._progressed.fire()

    async def _report_progress(self) -> None:
        await self.directory.loaded.wait()
        while True:
            try:
                lease = await self.store.grant(_LEASE_SECONDS)
                await self._report_under(lease)
            except CoterieError:
                await asyncio.sleep(0.5)

    async def _report_under(self, lease: int) -> None:
        reported = -1
        try:
            while await self.store.renew(lease):
                seen = self.directory.revision
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LEASE_SECONDS / 3):
                        while True:
                            # Without peers nobody reads it, so a lone replica writes it only once.
                            if (reached := self._reached()) != reported and (self._peers or reported < 0):
                                await self.store.swap({}, {self._progress_key: b"%d" % reached}, lease=lease)
                                reported = reached
                            else:
                                await self._progressed.wait()
                self._stalled(seen)
        except asyncio.CancelledError:
            with suppress(CoterieError, TimeoutError):
                await asyncio.wait_for(self.store.revoke(lease), 1)
            raise

    def _stalled(self, revision: int) -> None:
        """Cuts off, in a while, the watchers that still lack a revision which another replica may have written."""
        if self._reached() < revision:
            asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._cut_off, revision)

    async def watch(self, acknowledgements: AsyncIterator[WatchRequest]) -> AsyncIterator[WatchResponse]:
        watcher = _Watcher(self._values)

        async def listen() -> None:
            async for request in acknowledgements:
                watcher.acknowledged = request.revision
                self._progressed.fire()

        self._watchers.add(watcher)
        listener = asyncio.create_task(listen())
        sent = -1
        try:
            while watcher in self._watchers:
                watcher.wake.clear()
                if watcher.pending or sent != self.directory.revision:
                    values, watcher.pending, sent = watcher.pending, {}, self.directory.revision
                    for response in _batch(values, sent, watcher.snapshot):
                        yield response
                    watcher.snapshot = False
                try:
                    await asyncio.wait_for(watcher.wake.wait(), _HEARTBEAT_SECONDS)
                except TimeoutError:
                    yield WatchResponse()
            raise unavailable("this watcher fell behind")
        finally:
            listener.cancel()
            self._watchers.discard(watcher)
            self._progressed.fire()


def _batch(values: Mapping[str, bytes | None], revision: int, snapshot: bool) -> Iterator[WatchResponse]:
    records: list[Record] = []
    size = 0
    for key, value in values.items():
        records.append(Record(key=key, value=value))
        size += len(key) + len(value or b"")
        if size > limits.MB:
            yield WatchResponse(records=records)
            records, size = [], 0
    yield WatchResponse(records=records, revision=revision, snapshot=snapshot)
