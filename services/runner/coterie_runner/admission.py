"""A host's capacity, shared fairly between people."""

import asyncio
from collections import Counter, OrderedDict

from coterie.errors import Code, CoterieError

_RETRY_SECONDS = 2


class Admission:
    def __init__(self, capacity: int, queue_limit: int) -> None:
        self._capacity = capacity
        self._queue_limit = queue_limit
        self._held: Counter[str] = Counter()
        self._arriving: Counter[str] = Counter()
        self._lines: dict[str, OrderedDict[asyncio.Future[None], None]] = {}
        self.running = 0
        self.queued = 0
        self.closed = False
        """No slot is given out any more."""

    @property
    def has_room(self) -> bool:
        return self.running < self._capacity and not self.closed

    def admit(self, person: str) -> None:
        """Refuses new work past the bound. Someone who has less than their share of a full queue still gets in.

        The run must ask for its slot in the next turn of the event loop. Until then it is counted as arriving.
        """
        over = self.running + self.queued + self._arriving.total() - self._capacity
        if over >= self._queue_limit:
            people = len(self._lines.keys() | self._arriving.keys() | {person})
            if len(self._lines.get(person, ())) + self._arriving[person] + 1 > self._queue_limit / people:
                message = "the hosts are full; try again in a few seconds"
                raise CoterieError(Code.RESOURCE_EXHAUSTED, message, retry_after=_RETRY_SECONDS)
        self._arriving[person] += 1
        asyncio.get_running_loop().call_soon(self._arrived, person)

    def _arrived(self, person: str) -> None:
        self._arriving[person] -= 1
        if not self._arriving[person]:
            del self._arriving[person]

    async def take(self, person: str, *, first: bool) -> None:
        """`first` puts work that has begun ahead of that person's new work."""
        if self.has_room:
            return self._grant(person)
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(person, OrderedDict())
        line[turn] = None
        line.move_to_end(turn, last=not first)
        self.queued += 1
        try:
            await turn
        except asyncio.CancelledError:
            if turn in line:
                self._leave_line(person, turn)
            elif not turn.cancelled():
                self.give_back(person)
            raise

    def give_back(self, person: str) -> None:
        self.running -= 1
        self._held[person] -= 1
        if not self._held[person]:
            del self._held[person]
        while self._lines and self.has_room:
            person = min(self._lines, key=self._held.__getitem__)
            turn = next(iter(self._lines[person]))
            self._leave_line(person, turn)
            if not turn.cancelled():
                self._grant(person)
                turn.set_result(None)

    def _grant(self, person: str) -> None:
        self.running += 1
        self._held[person] += 1

    def _leave_line(self, person: str, turn: asyncio.Future[None]) -> None:
        line = self._lines.pop(person)
        del line[turn]
        self.queued -= 1
        if line:
            self._lines[person] = line  # At the end again, so that ties go round.


class Seat:
    """One run's claim on the capacity."""

    def __init__(self, admission: Admission, person: str) -> None:
        self._admission = admission
        self._person = person
        self.held = False

    async def hold(self, *, first: bool = True) -> None:
        """On a draining host this never returns, which is where the run is handed over."""
        if self._admission.closed:
            self.release()
        if not self.held:
            await self._admission.take(self._person, first=first)
            # Two calls of the run may have asked at once.
            self.release()
            self.held = True

    def release(self) -> None:
        if self.held:
            self.held = False
            self._admission.give_back(self._person)
