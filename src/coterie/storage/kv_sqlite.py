"""The key-value store in a SQLite file that one process owns."""

import asyncio
import secrets
import sqlite3
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

from filelock import FileLock, Timeout

from coterie.errors import Code, CoterieError, not_found, unavailable
from coterie.storage.kv import Changes, Item, check_size

FORMAT = 1
WATCH_BACKLOG = 1024
_RETRY_SECONDS = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE items (key BLOB PRIMARY KEY, value BLOB NOT NULL, revision INTEGER NOT NULL, lease INTEGER NOT NULL);
CREATE INDEX items_by_lease ON items (lease) WHERE lease != 0;
CREATE TABLE clock (revision INTEGER NOT NULL);
INSERT INTO clock VALUES (1);
PRAGMA user_version = {FORMAT};
COMMIT;
"""

T = TypeVar("T")


class _File:
    """The blocking half. One thread makes every call, which puts reads, commits and announcements in one order."""

    _db: sqlite3.Connection

    def __init__(self, path: Path, announce: Callable[[Changes], object]) -> None:
        self._path = path
        self._announce = announce
        self._owner = FileLock(f"{path}.lock", mode=0o600)

    def open(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._owner.acquire(blocking=False)
        except Timeout:
            raise CoterieError(Code.FAILED_PRECONDITION, f"{self._path} is in use by another process") from None
        # SQLite gives its write-ahead log the mode of the main file.
        self._path.touch(mode=0o600)
        self._path.chmod(0o600)
        self._db = sqlite3.connect(self._path, isolation_level=None)
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise CoterieError(
                Code.FAILED_PRECONDITION,
                f"{self._path} has format {found}, and this version reads up to {FORMAT}: use a newer Coterie",
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        if not found:
            self._db.executescript(_SCHEMA)
        self._delete("lease != 0")

    def close(self) -> None:
        if hasattr(self, "_db"):
            self._db.close()
        self._owner.release()

    def get(self, key: str) -> Item | None:
        row = self._db.execute("SELECT value, revision FROM items WHERE key = ?", [key.encode()]).fetchone()
        return Item(key, *row) if row else None

    def range(self, prefix: str, after: str = "", limit: int = 0) -> list[Item]:
        start = max(prefix.encode(), after.encode() + b"\0" if after else b"")
        rows = self._db.execute(
            "SELECT key, value, revision FROM items WHERE key >= ? AND key < ? ORDER BY key LIMIT ?",
            [start, prefix.encode() + b"\xff", limit or -1],  # UTF-8 never holds the byte 0xff.
        )
        return [Item(key.decode(), value, revision) for key, value, revision in rows]

    def snapshot(self, prefix: str) -> Changes:
        return Changes({item.key: item.value for item in self.range(prefix)}, self._revision(), snapshot=True)

    def swap(
        self, expect: Mapping[str, int], write: Mapping[str, bytes | None], lease: int, lease_ended: bool
    ) -> int | None:
        for key, revision in expect.items():
            item = self.get(key)
            if revision != (item.revision if item else 0):
                return None
        if lease_ended and any(value is not None for value in write.values()):
            raise not_found("the lease has ended")
        return self._commit(write, lease)

    def end_lease(self, lease: int) -> None:
        self._delete("lease != 0 AND lease = ?", lease)

    def _delete(self, condition: str, *parameters: int) -> None:
        rows = self._db.execute(f"SELECT key FROM items WHERE {condition}", parameters)
        self._commit({key.decode(): None for (key,) in rows}, 0)

    def _revision(self) -> int:
        return int(self._db.execute("SELECT revision FROM clock").fetchone()[0])

    def _commit(self, write: Mapping[str, bytes | None], lease: int) -> int:
        # As in etcd, deleting an absent key is no change, and only a change takes a revision.
        changed = {key: value for key, value in write.items() if value is not None or self.get(key)}
        if not changed:
            return self._revision()
        revision = self._revision() + 1
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.execute("UPDATE clock SET revision = ?", [revision])
            for key, value in changed.items():
                if value is None:
                    self._db.execute("DELETE FROM items WHERE key = ?", [key.encode()])
                else:
                    self._db.execute("REPLACE INTO items VALUES (?, ?, ?, ?)", [key.encode(), value, revision, lease])
        self._announce(Changes(changed, revision))
        return revision


class SqliteStore:
    """A KeyValueStore for the embedded set-up. Leases end with the process that granted them."""

    def __init__(self, path: Path) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kv-sqlite")
        # The thread announces a commit itself, so watchers hear of it even if its caller was cancelled.
        self._file = _File(path, lambda changes: self._loop.call_soon_threadsafe(self._fan_out, changes))
        # None in a queue tells its watcher to start again from a snapshot.
        self._watchers: dict[asyncio.Queue[Changes | None], str] = {}
        self._leases: dict[int, tuple[int, asyncio.TimerHandle]] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self._closed = False

    @classmethod
    async def open(cls, path: Path) -> Self:
        store = cls(path)
        try:
            await store._loop.run_in_executor(store._thread, store._file.open)
        except BaseException as error:
            await store.close()
            if isinstance(error, sqlite3.Error | OSError):
                raise unavailable(f"cannot open {path}: {error}") from error
            raise
        return store

    async def get(self, key: str) -> Item | None:
        return await self._run(lambda: self._file.get(key))

    async def range(self, prefix: str, *, after: str = "", limit: int = 0) -> list[Item]:
        return await self._run(lambda: self._file.range(prefix, after, limit))

    async def swap(self, expect: Mapping[str, int], write: Mapping[str, bytes | None], *, lease: int = 0) -> int | None:
        check_size(expect, write)
        # A lease that ends after this check queues its deletions behind this write.
        ended = bool(lease) and lease not in self._leases
        return await self._run(lambda: self._file.swap(expect, write, lease, ended))

    async def watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        while not self._closed:
            with self._listen(prefix) as backlog:
                try:
                    snapshot = await self._run(lambda: self._file.snapshot(prefix))
                except CoterieError:
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                yield snapshot
                while changes := await backlog.get():
                    if changes.revision > snapshot.revision:
                        yield changes

    async def grant(self, seconds: int) -> int:
        # Random, so that a lease from before a restart is never taken for a new one.
        lease = secrets.randbits(62) + 1
        self._start_countdown(lease, seconds)
        return lease

    async def renew(self, lease: int) -> bool:
        if lease not in self._leases:
            return False
        seconds, timer = self._leases[lease]
        timer.cancel()
        self._start_countdown(lease, seconds)
        return True

    async def revoke(self, lease: int) -> None:
        self._end(lease)
        # The deletion that _end starts outlasts a failure or a cancellation; this one reports to the caller.
        await self._run(lambda: self._file.end_lease(lease))

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for _, timer in self._leases.values():
            timer.cancel()
        self._leases.clear()
        for ending in self._endings:
            ending.cancel()
        for backlog in list(self._watchers):
            self._drop(backlog)
        closing = self._loop.run_in_executor(self._thread, self._file.close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(closing)

    def _run(self, work: Callable[[], T]) -> Awaitable[T]:
        def guarded() -> T:
            try:
                return work()
            except sqlite3.Error as error:
                raise unavailable(f"the registry's store failed: {error}") from error

        if self._closed:
            raise unavailable("the registry's store is closed")
        return self._loop.run_in_executor(self._thread, guarded)

    @contextmanager
    def _listen(self, prefix: str) -> Iterator[asyncio.Queue[Changes | None]]:
        backlog: asyncio.Queue[Changes | None] = asyncio.Queue(WATCH_BACKLOG)
        self._watchers[backlog] = prefix
        try:
            yield backlog
        finally:
            self._watchers.pop(backlog, None)

    def _fan_out(self, changes: Changes) -> None:
        for backlog, prefix in list(self._watchers.items()):
            if values := {key: value for key, value in changes.values.items() if key.startswith(prefix)}:
                try:
                    backlog.put_nowait(Changes(values, changes.revision))
                except asyncio.QueueFull:
                    self._drop(backlog)

    def _drop(self, backlog: asyncio.Queue[Changes | None]) -> None:
        del self._watchers[backlog]
        while not backlog.empty():
            backlog.get_nowait()
        backlog.put_nowait(None)

    def _start_countdown(self, lease: int, seconds: int) -> None:
        self._leases[lease] = seconds, self._loop.call_later(seconds, self._end, lease)

    def _end(self, lease: int) -> None:
        if lease in self._leases:
            _, timer = self._leases.pop(lease)
            timer.cancel()
            ending = asyncio.create_task(self._delete_leased(lease))
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)

    async def _delete_leased(self, lease: int) -> None:
        while True:
            with suppress(CoterieError):
                return await self._run(lambda: self._file.end_lease(lease))
            await asyncio.sleep(_RETRY_SECONDS)
