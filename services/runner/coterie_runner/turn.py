"""What the loop and the tools have at hand while they work on one run."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from coterie import access, ids
from coterie.access import AsAgent, Principal
from coterie.background import Background
from coterie.directory import Directory
from coterie.internal.v1.changes_pb2 import Notes
from coterie.internal.v1.journal_pb2 import Notice
from coterie.storage.audit import AuditLog
from coterie.tool_rights import TOOL_RIGHTS
from coterie.v1.agents_pb2 import Agent
from coterie.v1.files_pb2 import File
from coterie.v1.people_pb2 import User
from coterie.v1.runs_pb2 import ToolCall, Usage
from coterie_runner.admission import Seat
from coterie_runner.decisions import Decisions
from coterie_runner.delegator import Delegator
from coterie_runner.endpoints import Endpoints
from coterie_runner.ledger import Ledger
from coterie_runner.metrics import HostMetrics
from coterie_runner.pauses import Pauses
from coterie_runner.prompt import Prompts
from coterie_runner.records import Records
from coterie_runner.session import LiveRun, LiveSession
from coterie_runner.workspace import Workspace


@dataclass(frozen=True)
class Equipment:
    """What all the runs on a host share."""

    directory: Directory
    prompts: Prompts
    endpoints: Endpoints
    pauses: Pauses
    workspace: Workspace
    delegator: Delegator
    metrics: HostMetrics
    ledger: Ledger
    decisions: Decisions
    audit: AuditLog
    records: Records


class RunFailed(Exception):
    """Ends the run. The message is its error, and `marks` are further fields of Stopping."""

    def __init__(self, message: str, **marks: Any) -> None:
        super().__init__(message)
        self.marks = marks


class Turn:
    def __init__(self, equipment: Equipment, session: LiveSession, live: LiveRun, seat: Seat) -> None:
        self.equipment = equipment
        self.session = session
        self.live = live
        self.state = live.state
        self.seat = seat
        self.notes: Notes | None = None
        # Not yet recorded.
        self.warnings: list[str] = []
        self.compaction_is_futile = False
        self._standing_by = 0

    # The person and the agent are looked up at each use, so that a change bites in the middle of a run.
    @property
    def user(self) -> User:
        return self.equipment.directory.users_by_id[self.state.user_id]

    @property
    def who(self) -> Principal:
        return AsAgent(self.user) if self.state.run.as_agent else self.user

    @property
    def agent(self) -> Agent:
        return self.equipment.directory.agents[self.state.run.agent]

    @cached_property
    def writing(self) -> asyncio.Lock:
        """Calls that change things take turns, in their order, so that each builds on the one before."""
        return asyncio.Lock()

    @cached_property
    def child_slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.agent.spec.max_children)

    @cached_property
    def chores(self) -> Background:
        """Tasks that end with the run."""
        return Background()

    def require_tool(self, name: str) -> None:
        access.decide_tool(self.agent, *TOOL_RIGHTS[name]).require()

    def effect_id(self, call: ToolCall) -> str:
        """The same on every host that runs the call, so that its effect happens once."""
        return ids.derived(self.state.id, str(self.state.steps), call.id)

    def record(self, **kind: Any) -> None:
        was_waiting = self.state.waiting
        self.session.record(self.state.id, **kind)
        if self.state.waiting != was_waiting:
            self.keep_time()

    def keep_time(self) -> None:
        """A run that waits holds no seat, and its time limit stands still."""
        live, waiting = self.live, self.state.waiting or self._standing_by > 0
        live.set_clock(running=not waiting)
        if waiting:
            self.seat.release()
        if live.scope and not self.state.stopping and not live.scope.expired():
            left = self.agent.spec.max_seconds - live.elapsed
            live.scope.reschedule(None if waiting else asyncio.get_running_loop().time() + left)

    @contextmanager
    def standing_by(self) -> Iterator[None]:
        """For a wait that the journal does not show."""
        self._standing_by += 1
        self.keep_time()
        try:
            yield
        finally:
            self._standing_by -= 1
            self.keep_time()

    def touch(self, file: File) -> None:
        """Notes that a tool has looked at a file. Even an error can tell something of what a personal one holds."""
        self.session.state.personal_data |= bool(file.digest) and file.path.startswith(("users/", "memory/personal/"))

    async def notice(self, text: str, usage: Usage | None = None) -> None:
        self.record(notice=Notice(text=text, usage=usage))
        await self.session.durable()
