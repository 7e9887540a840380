"""The key-value store in etcd."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from itertools import groupby
from typing import Any, Self

import grpc
from aetcd import rpc  # type: ignore[import-untyped]

from coterie.errors import Code, CoterieError, unavailable
from coterie.storage.etcd_members import Member, Members
from coterie.storage.kv import Changes, Item, check_size
from coterie.tls import TlsFiles

log = logging.getLogger(__name__)

_FIRST_PAGE_KEYS = 32
_MAX_PAGE_KEYS = 2048
_PAGE_BYTES = 8_000_000
_QUIET_SECONDS = 1.0


class _HistoryLost(Exception):
    """etcd no longer has the changes since a watcher's revision."""


class EtcdStore:
    """A KeyValueStore that keeps its keys under `prefix` in an etcd cluster."""

    def __init__(self, members: Members, prefix: bytes) -> None:
        self._members = members
        self._prefix = prefix

    @classmethod
    async def open(cls, urls: list[str], tls: TlsFiles, *, prefix: str = "/coterie/") -> Self:
        """Raises FAILED_PRECONDITION for bad credentials or certificates, and UNAVAILABLE if no member works."""
        members = Members(urls, tls, prefix.encode())
        await members.open()
        return cls(members, prefix.encode())

    async def get(self, key: str) -> Item | None:
        request = rpc.RangeRequest(key=self._full(key))
        response = await self._members.ask(lambda member, options: member.kv.Range(request, **options))
        return self._item(response.kvs[0]) if response.kvs else None

    async def range(self, prefix: str, *, after: str = "", limit: int = 0) -> list[Item]:
        items, _ = await self._read(prefix, after, limit)
        return items

    async def swap(self, expect: Mapping[str, int], write: Mapping[str, bytes | None], *, lease: int = 0) -> int | None:
        check_size(expect, write)
        request = rpc.TxnRequest()
        for key, revision in expect.items():
            request.compare.add(key=self._full(key), target="MOD", result="EQUAL", mod_revision=revision)
        for key, value in write.items():
            if value is None:
                request.success.add(request_delete_range={"key": self._full(key)})
            else:
                request.success.add(request_put={"key": self._full(key), "value": value, "lease": lease})
        response = await self._members.tell(lambda member, options: member.kv.Txn(request, **options))
        return response.header.revision if response.succeeded else None

    async def watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        revision = 0
        warned = False
        while not self._members.closed:
            try:
                if not revision:
                    items, revision = await self._read(prefix)
                    yield Changes({item.key: item.value for item in items}, revision, snapshot=True)
                member, newest = await self._members.find_working()
                warned = False
                if newest < revision:
                    # The cluster was restored from a backup.
                    raise _HistoryLost
                async with aclosing(self._follow(member, prefix, revision)) as stream:
                    async for changes in stream:
                        revision = changes.revision
                        yield changes
            except _HistoryLost:
                revision = 0
            except (CoterieError, grpc.aio.AioRpcError) as error:
                if not warned and not self._members.closed:
                    reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
                    log.warning("the watch on %r is interrupted: %s", prefix, reason)
                warned = True
                await asyncio.sleep(0.2)

    async def grant(self, seconds: int) -> int:
        # A repeat leaves at worst a lease without keys, which expires.
        request = rpc.LeaseGrantRequest(TTL=seconds)
        response = await self._members.ask(lambda member, options: member.leases.LeaseGrant(request, **options))
        return int(response.ID)

    async def renew(self, lease: int) -> bool:
        async def keep_alive(member: Member, options: dict[str, Any]) -> bool:
            call = member.leases.LeaseKeepAlive(iter([rpc.LeaseKeepAliveRequest(ID=lease)]), **options)
            responses = [response async for response in call]
            if not responses:
                raise TimeoutError
            return bool(responses[0].TTL > 0)

        return await self._members.ask(keep_alive)

    async def revoke(self, lease: int) -> None:
        request = rpc.LeaseRevokeRequest(ID=lease)
        try:
            await self._members.ask(lambda member, options: member.leases.LeaseRevoke(request, **options))
        except CoterieError as error:
            if error.code != Code.NOT_FOUND:
                raise

    async def close(self) -> None:
        await self._members.close()

    def _full(self, key: str) -> bytes:
        return self._prefix + key.encode()

    def _end(self, prefix: str) -> bytes:
        # UTF-8 never holds the byte 0xff.
        return self._full(prefix) + b"\xff"

    def _item(self, pair: Any) -> Item:
        return Item(pair.key.removeprefix(self._prefix).decode(), pair.value, pair.mod_revision)

    async def _read(self, prefix: str, after: str = "", limit: int = 0) -> tuple[list[Item], int]:
        start = max(self._full(prefix), self._full(after) + b"\0" if after else b"")
        for _ in range(3):
            try:
                return await self._read_pages(start, self._end(prefix), limit)
            except CoterieError as error:
                if error.code != Code.OUT_OF_RANGE:
                    raise
        raise unavailable("etcd keeps compacting its history in the middle of a read")

    async def _read_pages(self, start: bytes, end: bytes, limit: int) -> tuple[list[Item], int]:
        """Every page is read at the revision of the first."""
        items: list[Item] = []
        revision = 0
        page_keys = _FIRST_PAGE_KEYS

        async def read_page(member: Member, options: dict[str, Any]) -> Any:
            nonlocal page_keys
            count = min(page_keys, limit - len(items)) if limit else page_keys
            # etcd limits a page by keys, not bytes. If this one is too heavy to arrive in time, the retry is lighter.
            page_keys = max(1, page_keys // 8)
            request = rpc.RangeRequest(key=start, range_end=end, limit=count, revision=revision)
            return await member.kv.Range(request, **options)

        while True:
            page = await self._members.ask(read_page)
            revision = revision or page.header.revision
            fresh = [self._item(pair) for pair in page.kvs]
            items += fresh
            if not page.more or len(items) == limit:
                return items, revision
            start = page.kvs[-1].key + b"\0"
            largest = max(len(item.key) + len(item.value) for item in fresh)
            page_keys = max(1, min(_MAX_PAGE_KEYS, 4 * len(fresh), _PAGE_BYTES // (largest + 1)))

    async def _follow(self, member: Member, prefix: str, revision: int) -> AsyncGenerator[Changes, None]:
        """The changes after `revision`, for as long as this member works."""
        # Starting one revision early matters: before 3.5.16, a watch that starts exactly at a compaction
        # silently misses that revision's deletions.
        create = {"key": self._full(prefix), "range_end": self._end(prefix), "start_revision": revision}
        call = member.watches.Watch(iter([rpc.WatchRequest(create_request=create)]), metadata=member.metadata)
        try:
            while True:
                response = await self._next_response(member, call)
                if response.compact_revision:
                    raise _HistoryLost
                if response.canceled:
                    raise unavailable(response.cancel_reason)
                # A response may hold several revisions, but never part of one.
                for written, events in groupby(response.events, lambda event: event.kv.mod_revision):
                    if written > revision:
                        values = {
                            self._item(event.kv).key: None if event.type == rpc.Event.DELETE else event.kv.value
                            for event in events
                        }
                        yield Changes(values, written)
        finally:
            call.cancel()

    async def _next_response(self, member: Member, call: Any) -> Any:
        reading = asyncio.ensure_future(call.read())
        try:
            # A quiet prefix and a frozen or cut-off member sound alike; a read through the quorum tells them apart.
            while not (await asyncio.wait([reading], timeout=_QUIET_SECONDS))[0]:
                if self._members.closed or not await self._members.still_works(member):
                    raise unavailable(f"{member.address} stopped answering")
            if reading.cancelled() or reading.result() is grpc.aio.EOF:
                raise unavailable(f"{member.address} ended the stream")
            return reading.result()
        finally:
            if not reading.cancel() and not reading.cancelled():
                # The read may have failed during the probe; asyncio would log a failure that nobody collected.
                reading.exception()
