"""A session that this host owns: its state, and the entries that are on their way to the records."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from coterie.background import Signal
from coterie.errors import CoterieError, unavailable
from coterie.internal.v1.journal_pb2 import Entry, SessionHeader, Stopping
from coterie.runs import tokens
from coterie.v1.runs_pb2 import RUN_STATUS_RUNNING, Cursor, Detail, Update, Usage
from coterie_runner.beat import BEAT_SECONDS, until_next_beat
from coterie_runner.records import Append, Row, Standing, StoredSession, session_row
from coterie_runner.state import RunState, SessionState
from coterie_runner.viewing import Draft, Viewer

_PROGRESS = ("reply", "tool_done", "ended")
_ENDS_DRAFT = ("reply", "notice", "ended")


class LiveRun:
    def __init__(self, state: RunState) -> None:
        self.state = state
        self.draft: Draft | None = None
        # An estimate for a model call that was cut short.
        self.interrupted: Usage | None = None
        # Set while the loop is working on it. Expiring it stops the loop.
        self.scope: asyncio.Timeout | None = None
        self.changed = Signal()
        self.text_watchers = 0
        self._worked = state.entries[-1].elapsed
        self._since: float | None = None
        self._next_wake = 0.0
        self._wake_is_due = False

    def set_clock(self, *, running: bool) -> None:
        self._worked, self._since = self.elapsed, time.monotonic() if running else None

    @property
    def elapsed(self) -> float:
        return self._worked + (0 if self._since is None else time.monotonic() - self._since)

    def begin_draft(self) -> Draft:
        self.draft, self._next_wake = Draft(), 0.0
        return self.draft

    def add_text(self, text: str) -> None:
        """Watchers get the first delta at once, and later ones by the next beat."""
        assert self.draft is not None
        self.draft.add(text)
        if self.text_watchers and not self._wake_is_due:
            if time.monotonic() >= self._next_wake:
                self._wake()
            else:
                self._wake_is_due = True
                asyncio.get_running_loop().call_later(until_next_beat(), self._wake)

    def _wake(self) -> None:
        self._wake_is_due, self._next_wake = False, time.monotonic() + BEAT_SECONDS / 2
        self.changed.fire()


class LiveSession:
    def __init__(self, stored: StoredSession, state: SessionState, on_dirty: Callable[["LiveSession"], None]) -> None:
        """With an empty state at epoch 1, the first commit creates the session."""
        self.header: SessionHeader = stored.header
        self.id = stored.header.session.id
        self.delegated = stored.delegated
        self.state = state
        self.committed = state.seq
        # A run stays here until its end has committed.
        self.runs = {run: LiveRun(run_state) for run, run_state in state.runs.items()}
        self.strikes = stored.standing.strikes
        self.driver: asyncio.Task[None] | None = None
        # Requests that are using it. It is not given up while there are any.
        self.holders = 0
        # It goes to another host, work and all.
        self.leaving = False
        # The commit that gives it up is under way.
        self.closing = False
        self.closed = False
        self.epoch = stored.epoch
        self._owner = stored.standing.owner
        self._standing = stored.standing
        self._exists = stored.epoch > 1
        self._pending: list[tuple[Entry, LiveRun]] = []
        self._in_flight: list[tuple[Entry, LiveRun]] = []
        self._on_dirty = on_dirty
        self._settled = Signal()

    def record(self, run: str, **kind: Any) -> LiveRun:
        """Adds an entry. It counts for this host at once, and for anyone else only after `durable`."""
        if self.closing:
            raise _moved()
        live = self.runs.get(run)
        elapsed = live.elapsed if live else 0
        entry = Entry(seq=self.state.seq + 1, run=run, time=time.time_ns() // 1000, elapsed=elapsed, **kind)
        state = self.state.apply(entry)
        assert state is not None, "an entry for a run that has ended"
        if live is None:
            live = self.runs[run] = LiveRun(state)
        (name,) = kind
        if name in _PROGRESS and state.started:
            self.strikes = 0
        if name in _ENDS_DRAFT and live.draft:
            live.draft.recorded = True
        self._pending.append((entry, live))
        self._on_dirty(self)
        return live

    def stop(self, live: LiveRun, stopping: Stopping) -> None:
        """Has the loop end a run without an answer."""
        if not (live.state.ended or live.state.stopping):
            self.record(live.state.id, stopping=stopping)
            if live.scope and not live.scope.expired():
                live.scope.reschedule(0)

    async def durable(self) -> None:
        """Waits until everything recorded so far has committed."""
        seq = self.state.seq
        while self.committed < seq:
            if self.closed:
                raise _moved()
            await self._settled.wait()

    async def wait_closed(self) -> None:
        while not self.closed:
            await self._settled.wait()

    def review(self) -> None:
        """Gives the session up if nothing needs it."""
        if not self.closing and self._can_go():
            self._on_dirty(self)

    def _can_go(self) -> bool:
        return not self.holders and (self.leaving or not self.state.runs)

    def take_pending(self) -> Append:
        self._in_flight, self._pending = self._pending, []
        self.closing = self._can_go()
        head = next(iter(self.state.runs.values()), None)
        standing = Standing(
            owner=None if self.closing else self._owner,
            active=head is not None or not self.closing,
            working=head is not None and head.run.status == RUN_STATUS_RUNNING,
            strikes=self.strikes,
            start_seq=self.state.start_seq,
        )
        create = None
        if not self._exists:
            # The fence needs an owner, so a session that ends in its first commit is given up after it is made.
            self._standing = Standing(self._owner, True, standing.working, 0, standing.start_seq)
            create = session_row(self.header, self.delegated, self._standing)
        changed, self._standing, self._exists = standing != self._standing, standing, True
        entries = [
            {"session_id": self.id, "seq": e.seq, "epoch": self.epoch, "run_id": e.run, "data": e.SerializeToString()}
            for e, _ in self._in_flight
        ]
        runs = [self._run_row(live.state) for live in dict.fromkeys(live for _, live in self._in_flight)]
        return Append(self.id, self.epoch, create, entries, runs, standing if changed else None)

    def _run_row(self, state: RunState) -> Row:
        return {
            "id": state.id,
            "user_id": state.user_id,
            "shared": state.run.shared_with == [state.run.agent],
            "agent": state.run.agent,
            "created_at": state.entries[0].time,
            "root": state.run.root or None,
            "tokens": tokens(state.run.usage),
            "first_seq": state.entries[0].seq,
            "last_seq": state.entries[-1].seq,
            "data": state.run.SerializeToString(),
        }

    def confirm(self) -> None:
        """What `take_pending` gave has committed."""
        for entry, live in self._in_flight:
            self.committed = entry.seq
            kind = entry.WhichOneof("kind")
            if kind in _ENDS_DRAFT and live.draft and live.draft.recorded:
                live.draft = None
            if kind == "ended":
                del self.runs[entry.run]
            live.changed.fire()
        self._in_flight = []
        self._settled.fire()

    def close(self) -> None:
        """This host no longer owns it. Watchers attach again elsewhere."""
        self.closing = self.closed = True
        if self.driver:
            self.driver.cancel()
        self._settled.fire()
        for live in self.runs.values():
            live.changed.fire()

    async def follow(self, live: LiveRun, cursor: Cursor, detail: Detail.ValueType) -> AsyncGenerator[Update, None]:
        viewer = Viewer(live.state, cursor, detail)
        live.text_watchers += viewer.wants_text
        try:
            while not viewer.done:
                if update := viewer.catch_up(self.committed, live.draft):
                    yield update
                elif self.closed:
                    raise _moved()
                else:
                    await live.changed.wait()
        finally:
            live.text_watchers -= viewer.wants_text


def _moved() -> CoterieError:
    return unavailable("the session is moving between hosts; try again")
