"""Sessions, journals and runs in SQL. Every append is fenced by the session's epoch."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    BindParameter,
    ColumnElement,
    Connection,
    bindparam,
    case,
    false,
    func,
    or_,
    select,
    true,
    union_all,
    update,
)

from coterie import ids
from coterie.batching import Batched
from coterie.internal.v1.journal_pb2 import Entry, SessionHeader
from coterie.storage.database import Database, in_lists, starts_with
from coterie.storage.listing import newest
from coterie.storage.schema import entries, is_active, runs, sessions
from coterie.v1.runs_pb2 import Run, Session

Row = dict[str, Any]

_FENCE = (
    select(sessions.c.id, sessions.c.epoch, sessions.c.owner)
    .where(sessions.c.id.in_(bindparam("ids", expanding=True)))
    .with_for_update()
)
_STANDING = update(sessions).where(sessions.c.id == bindparam("session"))
_ROOTS: BindParameter[Any] = bindparam("roots", expanding=True)
_TREE_TOKENS = union_all(
    select(runs.c.id, runs.c.tokens).where(runs.c.id.in_(_ROOTS)),
    select(runs.c.root, func.sum(runs.c.tokens)).where(runs.c.root.in_(_ROOTS)).group_by(runs.c.root),
)
_SESSION = select(sessions).where(sessions.c.id == bindparam("id"))
_RUN = select(runs).where(runs.c.id == bindparam("id"))


@dataclass(frozen=True, slots=True)
class Standing:
    """The columns of a session that its owner keeps current."""

    owner: str | None
    active: bool
    working: bool
    strikes: int
    start_seq: int

    def row(self) -> Row:
        return {name: getattr(self, name) for name in self.__slots__}


@dataclass(slots=True)
class Append:
    session: str
    epoch: int
    # The row of a session that does not exist yet.
    create: Row | None
    entries: list[Row]
    runs: list[Row]
    # Set if it changes.
    standing: Standing | None


@dataclass(frozen=True, slots=True)
class StoredSession:
    header: SessionHeader
    delegated: bool
    epoch: int
    standing: Standing


@dataclass(frozen=True, slots=True)
class StoredRun:
    run: Run
    user_id: str
    first_seq: int
    last_seq: int


@dataclass(frozen=True, slots=True)
class Orphan:
    """A session with unfinished work and no owner."""

    id: str
    epoch: int
    strikes: int


def session_row(header: SessionHeader, delegated: bool, standing: Standing) -> Row:
    session = header.session
    return {
        **standing.row(),
        "id": session.id,
        "user_id": header.user_id,
        "agent": session.agent,
        "delegated": delegated,
        "created_at": session.created_at.ToMicroseconds(),
        "shared": session.shared_with == [session.agent],
        "data": header.SerializeToString(),
        "epoch": 1,
    }


def _stored_session(row: Any) -> StoredSession:
    standing = Standing(row.owner, row.active, row.working, row.strikes, row.start_seq)
    return StoredSession(SessionHeader.FromString(row.data), row.delegated, row.epoch, standing)


def _entries(connection: Connection, session: str, *where: ColumnElement[bool]) -> list[Entry]:
    query = select(entries.c.data).where(entries.c.session_id == session, *where).order_by(entries.c.seq)
    return [Entry.FromString(data) for data in connection.scalars(query)]


class Records:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._create = database.insert(sessions).on_conflict_do_nothing()
        # A commit whose outcome was lost is made again, and then meets its own entries.
        self._append = database.insert(entries).on_conflict_do_nothing()
        put_run = database.insert(runs)
        self._put_run = put_run.on_conflict_do_update(
            index_elements=[runs.c.id], set_={name: put_run.excluded[name] for name in ("data", "last_seq", "tokens")}
        )
        self.tree_tokens = Batched(self._tree_tokens)

    async def commit(
        self, host: str, appends: Sequence[Append], also: Callable[[Connection], None] | None = None
    ) -> set[str]:
        """Commits the appends of many sessions together. Returns the sessions that `host` no longer owns."""

        def change(connection: Connection) -> set[str]:
            if created := [append.create for append in appends if append.create]:
                connection.execute(self._create, created)
            owned = self._owned(connection, host, appends)
            for statement, rows in (
                (self._append, [row for append in owned for row in append.entries]),
                (self._put_run, [row for append in owned for row in append.runs]),
                (_STANDING, [{"session": a.session, **a.standing.row()} for a in owned if a.standing]),
            ):
                if rows:
                    connection.execute(statement, rows)
            if also:
                also(connection)
            return {append.session for append in appends} - {append.session for append in owned}

        return await self.database.write(change)

    def _owned(self, connection: Connection, host: str, appends: Sequence[Append]) -> list[Append]:
        """The fence. The rows stay locked until the commit."""
        held = {
            (session, epoch)
            for some in in_lists([append.session for append in appends])
            for session, epoch, owner in connection.execute(_FENCE, {"ids": some})
            if owner == host
        }
        return [append for append in appends if (append.session, append.epoch) in held]

    async def session(self, session: str) -> StoredSession | None:
        row = await self.database.read(lambda connection: connection.execute(_SESSION, {"id": session}).first())
        return _stored_session(row) if row else None

    async def claim(self, session: str, epoch: int, host: str) -> tuple[StoredSession, list[Entry]] | None:
        """Takes a session that is still at `epoch` and that no other host owns, and reads its journal."""
        take = (
            update(sessions)
            .where(sessions.c.id == session, sessions.c.epoch == epoch)
            .where(or_(sessions.c.owner.is_(None), sessions.c.owner == host))
            .values(owner=host, epoch=epoch + 1, active=True)
            .returning(sessions)
        )
        row = await self.database.write(lambda connection: connection.execute(take).first())
        if row is None:
            return None
        journal = await self.database.read(lambda c: _entries(c, session, entries.c.seq >= row.start_seq))
        return _stored_session(row), journal

    async def forestall(self, session: str) -> None:
        """Stores an empty session, unless it exists. A child whose session is empty can never start."""
        row = session_row(SessionHeader(session=Session(id=session)), True, Standing(None, False, False, 0, 1))
        await self.database.write(lambda connection: connection.execute(self._create, row))

    async def run(self, run: str) -> StoredRun | None:
        row = await self.database.read(lambda connection: connection.execute(_RUN, {"id": run}).first())
        return StoredRun(Run.FromString(row.data), row.user_id, row.first_seq, row.last_seq) if row else None

    async def _tree_tokens(self, roots: list[str]) -> list[int]:
        """What has been stored of each tree's spending."""

        def query(connection: Connection) -> Counter[str]:
            totals: Counter[str] = Counter()
            for some in in_lists(list(set(roots))):
                for root, used in connection.execute(_TREE_TOKENS, {"roots": some}):
                    totals[root] += int(used)
            return totals

        totals = await self.database.read(query)
        return [totals[root] for root in roots]

    async def outlines(self, root: str, limit: int) -> list[Run]:
        """The runs below the top of a tree, the oldest first, without their texts."""

        def outline(data: bytes) -> Run:
            run = Run.FromString(data)
            run.input = run.output = ""
            for proposal in run.proposals:
                proposal.diff = ""
            return Run.FromString(run.SerializeToString())  # A cleared field keeps its memory.

        query = select(runs.c.data).where(runs.c.root == root).order_by(runs.c.created_at).limit(limit)
        return await self.database.read(lambda connection: list(map(outline, connection.scalars(query))))

    async def entries_of(self, stored: StoredRun) -> list[Entry]:
        run = stored.run.id
        where = (entries.c.seq.between(stored.first_seq, stored.last_seq), entries.c.run_id == run)
        return await self.database.read(lambda connection: _entries(connection, ids.session_of(run), *where))

    async def list_runs(self, user_id: str, agent: str, after: str, limit: int, *shared: str) -> list[tuple[str, Run]]:
        """A person's own runs, and the shared history of the agents in `shared`."""
        own = [runs.c.user_id == user_id, *[runs.c.agent == agent] * bool(agent)]
        others = ([runs.c.shared == true(), runs.c.agent == name] for name in shared)
        return await newest(self.database, runs, Run, after, limit, own, *others)

    async def runs_in(self, session: str, after: str, limit: int) -> list[tuple[str, Run]]:
        return await newest(self.database, runs, Run, after, limit, [starts_with(runs.c.id, session + "-")])

    async def list_sessions(
        self, user_id: str, agent: str, after: str, limit: int, *shared: str
    ) -> list[tuple[str, Session]]:
        own = [
            sessions.c.user_id == user_id,
            sessions.c.delegated == false(),
            *[sessions.c.agent == agent] * bool(agent),
        ]
        others = ([sessions.c.shared == true(), sessions.c.agent == name] for name in shared)
        rows = await newest(self.database, sessions, SessionHeader, after, limit, own, *others)
        return [(token, header.session) for token, header in rows]

    async def owners(self) -> set[str | None]:
        """The hosts that own sessions. None is among them if there are orphans."""
        query = select(sessions.c.owner).where(is_active).distinct()
        return await self.database.read(lambda connection: set(connection.scalars(query)))

    async def release(self, dead: Collection[str]) -> None:
        """Takes their sessions from hosts that are gone, so that those can write nothing if they come back."""
        strikes = sessions.c.strikes + case((sessions.c.working, 1), else_=0)
        change = (
            update(sessions)
            .where(is_active, sessions.c.owner.in_(dead))
            .values(owner=None, epoch=sessions.c.epoch + 1, strikes=strikes)
        )
        await self.database.write(lambda connection: connection.execute(change))

    async def orphans(self) -> list[Orphan]:
        query = select(sessions.c.id, sessions.c.epoch, sessions.c.strikes).where(is_active, sessions.c.owner.is_(None))
        return [Orphan(*row) for row in await self.database.read(lambda connection: connection.execute(query).all())]

    async def raise_strikes(self, orphan: Orphan, strikes: int) -> None:
        change = update(sessions).where(sessions.c.id == orphan.id, sessions.c.epoch == orphan.epoch)
        await self.database.write(lambda connection: connection.execute(change.values(strikes=strikes)))
