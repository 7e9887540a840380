"""A host: takes sessions, works through their runs in order, and gives them up when they are idle."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakValueDictionary

from coterie import ids, limits
from coterie.background import Background
from coterie.errors import Code, CoterieError, not_found, unavailable
from coterie.internal.v1.journal_pb2 import Accepted, Checkpoint, Message, SessionHeader, Stopping
from coterie.rpc.calling import Moved, patiently
from coterie.runs import is_final
from coterie.v1 import runs_pb2 as pb
from coterie_runner import children, loop, strikes
from coterie_runner.admission import Admission, Seat
from coterie_runner.committer import Committer
from coterie_runner.records import Standing, StoredRun, StoredSession
from coterie_runner.session import LiveRun, LiveSession
from coterie_runner.state import SessionState, replay
from coterie_runner.turn import Equipment, Turn
from coterie_runner.viewing import Viewer

T = TypeVar("T")

_TITLE_CHARS = 80
_KEEP_SECONDS = 2


@dataclass(frozen=True, slots=True)
class NewRun:
    """A run that its caller may start."""

    accepted: Accepted
    instructions: str = ""
    history: Sequence[Message] = ()
    # What follows from accepted work is never refused for lack of room: it queues.
    by_person: bool = True


@dataclass(frozen=True, slots=True)
class Found:
    """A run, live on this host or ended in the records."""

    user_id: str
    run: pb.Run
    place: tuple[LiveSession, LiveRun] | StoredRun

    @classmethod
    def live(cls, session: LiveSession, live: LiveRun) -> "Found":
        return cls(live.state.user_id, live.state.run, (session, live))


class Host:
    def __init__(
        self,
        host_id: str,
        isolated: bool,
        equipment: Equipment,
        admission: Admission,
        tasks: Background,
    ) -> None:
        self.id = host_id
        self.isolated = isolated
        self.admission = admission
        self.sessions: dict[str, LiveSession] = {}
        self._equipment = equipment
        self._records = equipment.records
        self._tasks = tasks
        self._turns: dict[str, Turn] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._doubtful: set[str] = set()
        self._committer = Committer(host_id, equipment.records, equipment.ledger, self.sessions)
        tasks.spawn(self._committer.run())

    async def start(self, new: NewRun) -> Found:
        """Starts a run in a new session. If that exists, the caller is repeating itself: raises ALREADY_EXISTS."""
        run = new.accepted.run
        if run.session not in self.sessions and run.session not in self._locks:
            self._admit(new)
            described = pb.Session(
                id=run.session, agent=run.agent, title=run.input[:_TITLE_CHARS], created_at=run.created_at
            )
            described.MergeFrom(pb.Session(as_agent=run.as_agent, shared_with=run.shared_with, test=run.test))
            header = SessionHeader(session=described, user_id=new.accepted.user_id, instructions=new.instructions)
            stored = StoredSession(header, not new.by_person, 1, Standing(self.id, True, False, 0, 1))
            session = self.sessions[run.session] = LiveSession(stored, SessionState(), self._committer.schedule)
            live = session.record(run.id, accepted=new.accepted)
            if new.history:
                session.record(run.id, checkpoint=Checkpoint(messages=new.history))
            self._drive(session)
            with suppress(CoterieError):
                await session.durable()
                return Found.live(session, live)
        raise CoterieError(Code.ALREADY_EXISTS, "the session exists")

    async def add(self, new: NewRun) -> Found:
        """Adds a run to the inbox of a session whose owner and agent the caller has checked."""
        run = new.accepted.run

        async def accept(session: LiveSession) -> Found:
            may_be_repeat = run.id in session.state.accepted or session.state.start_seq > 1
            if may_be_repeat and (found := await self._look_up(run.id)):
                return found
            if new.by_person and len(session.state.runs) >= limits.INBOX_RUNS:
                message = f"this session has {limits.INBOX_RUNS} messages waiting; try again when some are answered"
                raise CoterieError(Code.RESOURCE_EXHAUSTED, message, retry_after=5)
            self._admit(new)
            live = session.record(run.id, accepted=new.accepted)
            self._drive(session)
            return Found.live(session, live)

        return await self._holding(run.session, accept)

    async def header(self, session: str) -> tuple[SessionHeader, bool] | None:
        """A session's header, and whether delegation started it."""
        known = self.sessions.get(session)
        stored = known if known and known.committed else await self._records.session(session)
        return (stored.header, stored.delegated) if stored else None

    async def find(self, run: str, check: Callable[[Found], None], stop: Stopping | None = None) -> Found | None:
        """Takes the run's session if it has work and no owner. `check` first sees whose run it is.

        With `stop`, the run is stopped before it can do anything here, so even a suspect may be taken.
        """

        def stopped(found: Found | None) -> Found | None:
            if stop and found and not isinstance(found.place, StoredRun):
                self._stop(*found.place, stop)
            return found

        async def look_again(_: LiveSession) -> Found | None:
            return stopped(await self._look_up(run))

        if found := await self._look_up(run):
            check(found)
        if found and isinstance(found.place, StoredRun) and not is_final(found.run.status):
            return await self._holding(ids.session_of(run), look_again, stopping=stop is not None)
        return stopped(found)

    async def _look_up(self, run: str) -> Found | None:
        session = self.sessions.get(ids.session_of(run))
        if session and session.committed and (live := session.runs.get(run)):
            return Found.live(session, live)
        stored = await self._records.run(run)
        return Found(stored.user_id, stored.run, stored) if stored else None

    def updates(self, found: Found, cursor: pb.Cursor, detail: pb.Detail.ValueType) -> AsyncGenerator[pb.Update, None]:
        if isinstance(found.place, StoredRun):
            return self._replay(found.place, cursor, detail)
        session, live = found.place
        return session.follow(live, cursor, detail)

    async def _replay(
        self, stored: StoredRun, cursor: pb.Cursor, detail: pb.Detail.ValueType
    ) -> AsyncGenerator[pb.Update, None]:
        viewer = Viewer(replay(await self._records.entries_of(stored)), cursor, detail)
        while not viewer.done and (update := viewer.catch_up(stored.last_seq, None)):
            yield update

    async def cancel(
        self, run: str, check: Callable[[Found], None], reason: str, *, recalled: bool = False
    ) -> pb.Run | None:
        """Returns the run once it, and all that it started, has ended."""
        found = await self.find(run, check, Stopping(status=pb.RUN_STATUS_CANCELLED, error=reason, recalled=recalled))
        if found and not isinstance(found.place, StoredRun):
            async for _ in self.updates(found, pb.Cursor(), pb.DETAIL_OUTCOME):
                pass
        if found:
            await children.recall_background(self._equipment.delegator, found.run)
        return found.run if found else None

    async def forestall(self, run: str) -> None:
        """Makes sure that a child which has not started never will."""
        if session := self.sessions.get(ids.session_of(run)):
            await session.durable()
        else:
            await self._records.forestall(ids.session_of(run))

    async def adopt(self, session: str) -> None:
        """Goes on with a session that has no owner. Does nothing if another host has it."""

        async def nothing(_: LiveSession) -> None:
            return None

        with suppress(Moved):
            await self._holding(session, nothing, assigned=True)

    async def drain(self, grace: float) -> None:
        """Hands each session over once it is between steps, and after `grace` seconds wherever it is."""
        self.admission.closed = True
        deadline = time.monotonic() + grace
        while self.sessions:
            late = time.monotonic() > deadline
            for session in self.sessions.values():
                turn = self._turns.get(session.id)
                if not session.leaving and (late or turn is None or not turn.seat.held):
                    session.leaving = True
                    if session.driver:
                        session.driver.cancel()
                    session.review()
            await asyncio.sleep(0.02)

    def _admit(self, new: NewRun) -> None:
        self._require_open()
        if new.by_person:
            self.admission.admit(new.accepted.user_id)

    def _require_open(self) -> None:
        if self.admission.closed:
            raise unavailable("the host is shutting down; try again")
        if self._committer.stalled:
            raise unavailable("the database is not available, so nothing was accepted; try again soon")

    async def _holding(
        self,
        session_id: str,
        use: Callable[[LiveSession], Awaitable[T]],
        *,
        assigned: bool = False,
        stopping: bool = False,
    ) -> T:
        """Runs `use` while this host owns the session. Callers take turns, in the order in which they came."""

        async def held() -> T | CoterieError:
            try:
                async with self._own(session_id, assigned, stopping) as session:
                    return await use(session)
            except CoterieError as error:
                return error

        # Shielded, so that a caller who leaves half way cannot strand a session that was claimed for them.
        result = await asyncio.shield(self._tasks.spawn(held()))
        if isinstance(result, CoterieError):
            raise result
        return result

    @asynccontextmanager
    async def _own(self, session_id: str, assigned: bool, stopping: bool) -> AsyncIterator[LiveSession]:
        async with self._locks.setdefault(session_id, asyncio.Lock()):
            session = self.sessions.get(session_id)
            if session and (session.closing or session.leaving):
                await session.wait_closed()
                session = None
            session = session or await self._claim(session_id, assigned, stopping)
            session.holders += 1
            try:
                yield session
            finally:
                session.holders -= 1
                session.review()

    async def _claim(self, session_id: str, assigned: bool, stopping: bool) -> LiveSession:
        stored = await self._records.session(session_id)
        if stored is None:
            raise not_found(ids.no_session(session_id))
        owner = stored.standing.owner
        if owner not in (None, self.id):
            raise Moved(owner or "")
        if owner is None:
            self._require_open()
            if (self.isolated and not assigned) or (
                not self.isolated and not stopping and strikes.is_suspect(stored.standing.strikes)
            ):
                raise Moved("")
        try:
            claimed = await self._records.claim(session_id, stored.epoch, self.id)
        except CoterieError:
            self._tasks.spawn(self._resolve_doubt(session_id))
            raise
        if claimed is None:
            raise Moved("")
        stored, journal = claimed
        session = self.sessions[session_id] = LiveSession(stored, SessionState(journal), self._committer.schedule)
        if session.strikes >= strikes.GIVE_UP and (live := next(iter(session.runs.values()), None)):
            self._stop(session, live, Stopping(status=pb.RUN_STATUS_FAILED, error=strikes.ERROR))
        self._drive(session)
        return session

    async def _resolve_doubt(self, session: str) -> None:
        """A claim whose answer was lost may have committed, and then no other host would ever take the session."""
        if session not in self._doubtful:
            self._doubtful.add(session)
            await patiently(lambda: self.adopt(session))
            self._doubtful.remove(session)

    def _turn(self, session: LiveSession, live: LiveRun) -> Turn:
        return Turn(self._equipment, session, live, Seat(self.admission, live.state.user_id))

    def _drive(self, session: LiveSession) -> None:
        if session.driver is None and session.state.runs:
            session.driver = self._tasks.spawn(self._answer_in_order(session))

    async def _answer_in_order(self, session: LiveSession) -> None:
        try:
            while run := next(iter(session.state.runs), None):
                turn = self._turns[session.id] = self._turn(session, session.runs[run])
                await loop.run_turn(turn)
                if turn.state.run.meeting:
                    self._keep(session)
        finally:
            session.driver = None
            if (last := self._turns.get(session.id)) and last.session is session:
                del self._turns[session.id]

    def _keep(self, session: LiveSession) -> None:
        """Its next turn in a meeting is likely to come soon."""

        def let_go() -> None:
            session.holders -= 1
            session.review()

        session.holders += 1
        asyncio.get_running_loop().call_later(_KEEP_SECONDS, let_go)

    def _stop(self, session: LiveSession, live: LiveRun, stopping: Stopping) -> None:
        session.stop(live, stopping)
        # One that is waiting its turn in the inbox has no loop to end it.
        if not (live.scope or live.state.started or live.state.ended or live.state.accepted.HasField("wakes")):
            loop.end(self._turn(session, live))
