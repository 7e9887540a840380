"""What the runner needs of the workspace service, which the wiring hands over as objects."""

from collections.abc import Collection
from typing import Protocol

from coterie.access import Action, Principal
from coterie.errors import CoterieError
from coterie.internal.v1.changes_pb2 import Notes, StoredProposal
from coterie.v1.agents_pb2 import Agent
from coterie.v1.files_pb2 import File
from coterie.v1.memory_pb2 import MemoryScope
from coterie.v1.proposals_pb2 import Proposal


class Files(Protocol):
    """A method that takes a principal checks its rights."""

    async def current(self, who: Principal, agent: Agent, action: Action, path: str) -> File: ...

    async def find(self, who: Principal, agent: Agent, path: str) -> File: ...

    async def absence(self, who: Principal, agent: Agent, path: str) -> CoterieError: ...

    async def below(self, who: Principal, agent: Agent, path: str, after: str, limit: int) -> list[File]: ...

    async def read(self, file: File, start: int, length: int) -> bytes: ...

    async def check(self, file: File) -> None: ...

    async def store(self, path: str, content: bytes) -> File: ...


class NoteTaker(Protocol):
    async def of(self, who: Principal, agent: Agent, *, onboards: bool) -> Notes: ...

    async def keep_setup(self, agent: Agent, setup: File) -> None: ...

    async def entry(self, who: Principal, agent: Agent, scope: MemoryScope.ValueType, key: str) -> tuple[str, File]: ...


class Proposals(Protocol):
    async def get(self, proposal: str) -> StoredProposal | None: ...

    async def shown(self, stored: StoredProposal, most: int | None = None) -> Proposal: ...

    async def submit(self, stored: StoredProposal, session: str, epoch: int) -> None: ...

    async def withdraw(self, proposal: str) -> None: ...

    async def decided(self, among: Collection[str]) -> dict[str, Proposal]: ...


class Workspace(Protocol):
    @property
    def files(self) -> Files: ...

    @property
    def notes(self) -> NoteTaker: ...

    @property
    def proposals(self) -> Proposals: ...
