"""What the loop and the tools have at hand while they work on one run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from coterie.directory import Directory
from coterie.errors import Code, CoterieError
from coterie.internal.v1.journal_pb2 import Notice
from coterie.rpc.calling import back_off
from coterie.v1.agents_pb2 import Agent
from coterie.v1.files_pb2 import File
from coterie.v1.people_pb2 import User
from coterie.v1.runs_pb2 import Usage
from coterie_runner.admission import Seat
from coterie_runner.delegator import Delegator
from coterie_runner.endpoints import Endpoints
from coterie_runner.metrics import HostMetrics
from coterie_runner.pauses import Pauses
from coterie_runner.prompt import Prompts
from coterie_runner.session import LiveRun, LiveSession

T = TypeVar("T")


class Workspace(Protocol):
    """The workspace service, which the wiring hands to each host as an object. It checks rights itself."""

    async def find(self, user: User, agent: Agent, path: str) -> File: ...

    async def below(self, user: User, agent: Agent, path: str, after: str, limit: int) -> list[File]: ...

    async def read(self, file: File, start: int, length: int) -> bytes: ...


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


class RunFailed(Exception):
    """Ends the run. The message is its error."""


class Turn:
    def __init__(self, equipment: Equipment, session: LiveSession, live: LiveRun, seat: Seat) -> None:
        self.equipment = equipment
        self.session = session
        self.live = live
        self.state = live.state
        self.seat = seat
        self.compaction_is_futile = False

    # The person and the agent are looked up at each use, so that a change bites in the middle of a run.
    @property
    def user(self) -> User:
        return self.equipment.directory.users_by_id[self.session.user_id]

    @property
    def agent(self) -> Agent:
        return self.equipment.directory.agents[self.state.run.agent]

    def record(self, **kind: Any) -> None:
        self.session.record(self.state.id, **kind)
        if self.state.waiting:
            self.seat.release()

    async def notice(self, text: str, usage: Usage | None = None) -> None:
        self.record(notice=Notice(text=text, usage=usage))
        await self.session.durable()


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call until the store or service behind it is back. The run's time limit bounds the wait."""
    failures = 0
    while True:
        try:
            return await attempt()
        except CoterieError as error:
            if error.code is not Code.UNAVAILABLE:
                raise
        await back_off(failures)
        failures += 1
