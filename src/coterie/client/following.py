"""Stays with a run through broken connections. It does no I/O, so both clients use it."""

import copy
import time

from coterie import ids
from coterie.errors import Code, CoterieError
from coterie.v1.runs_pb2 import Run, RunEvent, StartRunRequest, Update, WatchRunRequest

# Long enough for the server to be restarted.
_RECONNECT_SECONDS = 120.0
# Before a run is accepted, a server that is not there is reported soon.
_START_SECONDS = 0.6


class Patience:
    def __init__(self, seconds: float = _RECONNECT_SECONDS) -> None:
        self._seconds = seconds
        self._failing_since: float | None = None

    def renew(self) -> None:
        """Something has come."""
        self._seconds, self._failing_since = _RECONNECT_SECONDS, None

    def pause_after(self, error: CoterieError) -> float:
        """The seconds to wait before trying again. Raises the error if that is of no use."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if error.code is not Code.UNAVAILABLE or now - self._failing_since > self._seconds:
            raise error
        return 0.25


class Follower:
    def __init__(self, request: StartRunRequest | WatchRunRequest) -> None:
        self.request = copy.copy(request)
        if isinstance(self.request, StartRunRequest) and not self.request.request_id:
            self.request.request_id = ids.fresh()
        self.finished: Run | None = None
        self.patience = Patience(_START_SECONDS)

    def take(self, update: Update) -> list[RunEvent]:
        if not update.events:  # A heartbeat.
            return []
        self.patience.renew()
        request = self.request
        run = request.id if isinstance(request, WatchRunRequest) else update.events[0].accepted.id
        self.request = WatchRunRequest(id=run, cursor=update.cursor, detail=request.detail)
        last = update.events[-1]
        if last.HasField("finished") and not last.run:
            self.finished = last.finished
        return list(update.events)
