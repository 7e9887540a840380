"""Runs meetings: starts the run of each cue, and feeds its end to the turn-taking.

Runs have derived ids and writes are swaps, so two replicas that drive one meeting do no harm.
"""

import asyncio
import copy
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from weakref import WeakValueDictionary

from coterie.background import Background
from coterie.directory import Directory
from coterie.errors import CoterieError
from coterie.internal.v1.convening_pb2 import Minutes
from coterie.internal.v1.hosts_pb2 import StartChildRequest
from coterie.rpc.calling import patiently
from coterie.rpc.routing import HostRouter
from coterie.runs import is_final
from coterie.v1.runs_pb2 import RUN_STATUS_FAILED, Run, Usage
from coterie_meetings import cues, floor
from coterie_meetings.records import MeetingRecords

# Another replica takes over a meeting that nobody has tended for this long.
_PATIENCE_SECONDS = 3
# How soon a write by another replica is seen.
_POLL_SECONDS = 1.0


class _Latest:
    """The newest minutes that this replica knows of. They are replaced, never changed."""

    def __init__(self, minutes: Minutes) -> None:
        self.minutes = minutes
        self.changed = asyncio.Event()
        self.writing = asyncio.Lock()
        # By the number of a cue, where this replica drives: set once its run exists, or has been refused.
        self.started: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    def offer(self, minutes: Minutes | None) -> None:
        if minutes and minutes.version > self.minutes.version:
            self.minutes = minutes
            self.changed.set()
            self.changed = asyncio.Event()


class Driver:
    def __init__(self, directory: Directory, records: MeetingRecords, router: HostRouter, tasks: Background) -> None:
        self._directory = directory
        self._records = records
        self._router = router
        self._tasks = tasks
        self._latest: WeakValueDictionary[str, _Latest] = WeakValueDictionary()
        self._driven: set[str] = set()

    def _track(self, minutes: Minutes) -> _Latest:
        latest = self._latest.setdefault(minutes.meeting.id, _Latest(minutes))
        latest.offer(minutes)
        return latest

    async def change(self, minutes: Minutes, event: Callable[[Minutes], None]) -> None:
        """Applies an event to the newest minutes. It is not applied to a meeting that has ended."""
        latest = self._track(minutes)
        async with latest.writing:
            while not is_final(latest.minutes.meeting.status):
                event(changed := copy.copy(latest.minutes))
                if await self._records.swap(changed):
                    return latest.offer(changed)
                latest.offer(await self._records.get(minutes.meeting.id))
        return None

    async def follow(self, minutes: Minutes) -> AsyncGenerator[Minutes, None]:
        """Yields the minutes, and again after each change, to the end."""
        latest, seen = self._track(minutes), 0
        while True:
            if latest.minutes.version > seen:
                minutes = latest.minutes
                seen = minutes.version
                yield minutes
                if is_final(minutes.meeting.status):
                    return
                continue
            try:
                async with asyncio.timeout(_POLL_SECONDS):
                    await latest.changed.wait()
            except TimeoutError:
                with suppress(CoterieError):
                    latest.offer(await self._records.get(minutes.meeting.id, seen))

    async def wait_for_runs(self, minutes: Minutes) -> None:
        """So that a watcher is not told of a run before it can be watched."""
        if minutes.meeting.id in self._driven:
            started = self._track(minutes).started
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    for cue in minutes.cues:
                        await started[cue.number].wait()

    def drive(self, minutes: Minutes) -> None:
        if minutes.meeting.id not in self._driven and not is_final(minutes.meeting.status):
            self._driven.add(minutes.meeting.id)
            self._tasks.spawn(self._drive(minutes))

    async def _drive(self, first: Minutes) -> None:
        meeting = first.meeting
        latest, cued = self._track(first), 0
        started = latest.started
        async with asyncio.TaskGroup() as group:
            clock = group.create_task(self._keep_time(first))
            async for minutes in self.follow(first):
                for cue in minutes.cues:
                    if cue.number > cued:
                        cued = cue.number
                        task = cues.task_of(minutes, cue, self._directory.agents[cue.agent])
                        group.create_task(
                            self._hear(minutes, cue.number, StartChildRequest(task=task), started[cue.number])
                        )
                    if cue.cancelled:
                        group.create_task(self._interrupt(cues.run_of(minutes, cue), started[cue.number]))
            clock.cancel()
        self._driven.remove(meeting.id)

    async def _keep_time(self, minutes: Minutes) -> None:
        meeting = minutes.meeting
        await asyncio.sleep(meeting.created_at.ToMicroseconds() / 1e6 + meeting.max_seconds - time.time())
        event = partial(floor.end, why=f"it reached its time limit of {meeting.max_seconds} s")
        await patiently(lambda: self.change(minutes, event))

    async def _hear(self, minutes: Minutes, number: int, start: StartChildRequest, accepted: asyncio.Event) -> None:
        async def attend() -> Run:
            async with aclosing(
                self._router.follow(start.task.run, lambda link, _: link.start_child(start))
            ) as updates:
                async for update in updates:
                    accepted.set()
                    for asked in (event.proposal.id for event in update.events if event.HasField("proposal")):
                        await self.change(minutes, partial(floor.agent_asked, agent=start.task.to, proposal=asked))
                    run = update.events[-1].finished
            return run

        try:
            run = await patiently(attend)
        except CoterieError as error:
            run = Run(status=RUN_STATUS_FAILED, error=error.message, tree_usage=Usage(cost_usd=0))
        accepted.set()
        await patiently(lambda: self.change(minutes, partial(floor.agent_spoke, number=number, run=run)))

    async def _interrupt(self, run: str, accepted: asyncio.Event) -> None:
        await accepted.wait()
        with suppress(CoterieError):
            await patiently(lambda: self._router.cancel_child(run))

    async def adopt_forever(self) -> None:
        """Takes over the meetings of a replica that has died."""
        while True:
            with suppress(CoterieError):
                for meeting in await self._records.tend(self._driven, _PATIENCE_SECONDS):
                    if minutes := await self._records.get(meeting):
                        self.drive(minutes)
            await asyncio.sleep(_POLL_SECONDS)
