"""The records' database, SQLite or PostgreSQL. SQLAlchemy Core runs on threads, a transaction a call."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy import URL, ColumnElement, Connection, Engine, Table, and_, create_engine, event, exc, make_url, text
from sqlalchemy.dialects import postgresql, sqlite

from coterie.errors import invalid, unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

_READERS = 4
_POSTGRES_WRITERS = 4
# A frozen host must not keep its locks for longer than it takes to notice it.
_POSTGRES_SESSION = (
    "SET idle_in_transaction_session_timeout = '6s'; SET lock_timeout = '8s'; SET statement_timeout = '60s'"
)
_POSTGRES_CONNECTION = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
    "application_name": "coterie",
}
# That timeout misses a client that stopped in the middle of a pipeline, which PostgreSQL counts as active.
_END_STALLED = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE application_name = current_setting('application_name') AND usename = current_user"
    " AND datname = current_database() AND state = 'active' AND wait_event = 'ClientRead'"
    " AND xact_start IS NOT NULL AND state_change < now() - interval '6 seconds'"
)
_IN_LIST = 5000


def _sqlite(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": 15, "isolation_level": None}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def prepare(connection: sqlite3.Connection, _: object) -> None:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -16000")

    return engine


def _postgres(url: URL) -> Engine:
    url = url.set(drivername="postgresql+psycopg", query={**_POSTGRES_CONNECTION, **url.query})
    engine = create_engine(url, pool_size=_READERS + _POSTGRES_WRITERS, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def prepare(connection: Any, _: object) -> None:
        connection.execute(_POSTGRES_SESSION)
        connection.commit()

    return engine


class Database:
    def __init__(self, address: str) -> None:
        """`address` is a postgresql:// or sqlite:/// URL, or the absolute path of an SQLite file."""
        try:
            url = URL.create("sqlite", database=address) if address.startswith("/") else make_url(address)
        except (exc.ArgumentError, ValueError):
            url = URL.create("unreadable")
        backend = url.get_backend_name()
        if backend not in ("sqlite", "postgresql", "postgres"):
            raise invalid("the database URL must look like postgresql://USER:PASSWORD@HOST:5432/NAME")
        self._embedded = backend == "sqlite"
        self._engine = _sqlite(url) if self._embedded else _postgres(url)
        self._readers = ThreadPoolExecutor(_READERS, "db-read")
        self._writers = ThreadPoolExecutor(1 if self._embedded else _POSTGRES_WRITERS, "db-write")
        self.failure = "it has not been used yet"
        """Why the last call could not reach the database, or nothing if it did."""

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An INSERT that has the `on_conflict` methods."""
        return sqlite.insert(table) if self._embedded else postgresql.insert(table)

    async def read(self, query: Callable[[Connection], T]) -> T:
        return await self._submit(self._readers, self._read, query)

    async def write(self, change: Callable[[Connection], T]) -> T:
        """Runs `change` in one transaction. After UNAVAILABLE it may or may not have committed."""
        return await self._submit(self._writers, self._write, change)

    async def end_stalled_transactions(self) -> None:
        """Frees the locks of Coterie's processes that are frozen or cut off."""
        if not self._embedded:
            await self.read(lambda connection: connection.execute(_END_STALLED).all())

    def _read(self, query: Callable[[Connection], T]) -> T:
        try:
            with self._engine.connect() as connection:
                return query(connection)
        except exc.DBAPIError as error:
            # The first use of a pooled connection after the server restarted.
            if not error.connection_invalidated:
                raise
        with self._engine.connect() as connection:
            return query(connection)

    def _write(self, change: Callable[[Connection], T]) -> T:
        with self._engine.begin() as connection:
            if self._embedded:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            return change(connection)

    async def _submit(
        self,
        threads: ThreadPoolExecutor,
        run: Callable[[Callable[[Connection], T]], T],
        work: Callable[[Connection], T],
    ) -> T:
        try:
            result = await asyncio.get_running_loop().run_in_executor(threads, run, work)
        except exc.DBAPIError as error:
            if not (error.connection_invalidated or isinstance(error, exc.OperationalError | exc.InternalError)):
                raise
            failure = str(error.orig).partition("\n")[0]
            if not self.failure:
                log.warning("The database failed: %s", failure)
            self.failure = failure
            raise unavailable("the database is not available; try again soon") from None
        self.failure = ""
        return result

    async def close(self) -> None:
        for threads in (self._readers, self._writers):
            threads.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._engine.dispose)


def in_lists(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Cuts values into runs that are short enough for an IN clause."""
    return (values[start : start + _IN_LIST] for start in range(0, len(values), _IN_LIST))


def starts_with(column: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    """A range, which an index can serve on both databases. `prefix` ends in an ASCII character."""
    return and_(column >= prefix, column < prefix[:-1] + chr(ord(prefix[-1]) + 1))
