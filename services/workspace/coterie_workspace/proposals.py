"""Stored proposals, and carrying out their edits. Callers check rights first."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, false, func, select, true, update

from coterie import limits, paths
from coterie.errors import Code, CoterieError, unavailable
from coterie.internal.v1.changes_pb2 import FileEdit, StoredProposal
from coterie.storage.audit import AuditLog, event
from coterie.storage.blobs import Blobs
from coterie.storage.database import Database, in_lists
from coterie.storage.files import WorkspaceFiles
from coterie.storage.listing import newest
from coterie.storage.schema import proposals, sessions
from coterie.v1 import proposals_pb2 as pb
from coterie_workspace.diffs import diff_of

_ONE = select(proposals.c.data).where(proposals.c.id == bindparam("proposal"))
_EPOCH = select(sessions.c.epoch).where(sessions.c.id == bindparam("session")).with_for_update(read=True)


def _columns(stored: StoredProposal) -> dict[str, object]:
    pending = stored.proposal.status == pb.PROPOSAL_STATUS_PENDING
    return {"pending": pending, "shared": stored.proposal.shared, "data": stored.SerializeToString()}


def audit_target(stored: StoredProposal) -> str:
    """An unshared suggestion for any tier of memory is its person's own text, key and all."""
    proposal = stored.proposal
    if proposal.kind == pb.PROPOSAL_KIND_CALL:
        return proposal.path
    if proposal.shared or proposal.status in (pb.PROPOSAL_STATUS_APPROVED, pb.PROPOSAL_STATUS_APPLIED):
        return ", ".join(dict.fromkeys(paths.impersonal(edit.new.path) for edit in stored.edits))
    return "a private proposal"


class Proposals:
    def __init__(self, database: Database, blobs: Blobs, rows: WorkspaceFiles, audit: AuditLog) -> None:
        self.database = database
        self._blobs = blobs
        self._rows = rows
        self._audit = audit
        self._insert = database.insert(proposals).on_conflict_do_nothing().returning(proposals.c.id)

    async def get(self, proposal: str) -> StoredProposal | None:
        data = await self.database.read(lambda connection: connection.scalar(_ONE, {"proposal": proposal}))
        return StoredProposal.FromString(data) if data else None

    async def shown(self, stored: StoredProposal, most: int | None = None) -> pb.Proposal:
        """With its diff, cut at `most` characters."""
        proposal = pb.Proposal()
        proposal.CopyFrom(stored.proposal)
        diff = await diff_of(self._blobs, stored.edits) if stored.edits else proposal.diff
        proposal.diff, proposal.diff_is_cut = diff[:most], most is not None and len(diff) > most
        return proposal

    async def submit(self, stored: StoredProposal, session: str, epoch: int) -> None:
        """Stores a run's proposal once, and if its status is APPLIED makes its edits in the same transaction.

        It is fenced like an append, so a host that has lost the session can change nothing.
        """
        proposal = stored.proposal
        row = {"id": proposal.id, "user_id": stored.user_id, "agent": proposal.agent, **_columns(stored)}
        waiting = select(func.count()).where(proposals.c.user_id == stored.user_id, proposals.c.pending == true())

        def change(connection: Connection) -> None:
            if connection.scalar(_EPOCH, {"session": session}) != epoch:
                raise unavailable("the session has moved to another host")
            if not connection.execute(
                self._insert, {**row, "created_at": proposal.created_at.ToMicroseconds()}
            ).first():
                return
            for replaced in stored.replaces:
                self._withdraw(connection, replaced)
            if proposal.status == pb.PROPOSAL_STATUS_APPLIED:
                self.carry_out(connection, stored, stored.edits, proposal.user)
                self.audit(connection, proposal.user, "proposal.apply", stored)
            elif connection.execute(waiting).scalar_one() > limits.PENDING_PROPOSALS:
                message = f"{proposal.user} has {limits.PENDING_PROPOSALS} proposals to decide, the most that may wait"
                raise CoterieError(Code.FAILED_PRECONDITION, message)

        await self.database.write(change)

    def _withdraw(self, connection: Connection, proposal: str) -> None:
        stored = self.lock(connection, proposal)
        if stored and stored.proposal.status == pb.PROPOSAL_STATUS_PENDING:
            stored.proposal.status = pb.PROPOSAL_STATUS_WITHDRAWN
            self.save(connection, stored)

    async def withdraw(self, proposal: str) -> None:
        await self.database.write(lambda connection: self._withdraw(connection, proposal))

    async def decided(self, among: Collection[str]) -> dict[str, pb.Proposal]:
        def query(connection: Connection) -> list[bytes]:
            done = select(proposals.c.data).where(proposals.c.pending == false())
            return [d for some in in_lists(waiting) for d in connection.scalars(done.where(proposals.c.id.in_(some)))]

        waiting = list(among)
        found = (StoredProposal.FromString(data).proposal for data in await self.database.read(query))
        return {proposal.id: proposal for proposal in found}

    def lock(self, connection: Connection, proposal: str) -> StoredProposal | None:
        data = connection.scalar(_ONE.with_for_update(), {"proposal": proposal})
        return StoredProposal.FromString(data) if data else None

    def save(self, connection: Connection, stored: StoredProposal) -> None:
        connection.execute(update(proposals).where(proposals.c.id == stored.proposal.id).values(_columns(stored)))

    def carry_out(self, connection: Connection, stored: StoredProposal, edits: Sequence[FileEdit], author: str) -> None:
        """Makes the edits that are in the records. Those in config/ and knowledge/ are the registry's."""
        in_records = (edit for edit in edits if not paths.in_definition(edit.new.path))
        self._rows.edit(connection, stored.owner, in_records, f"{stored.proposal.agent} for {author}")

    def audit(self, connection: Connection, actor: str, action: str, stored: StoredProposal) -> None:
        proposal = stored.proposal
        self._audit.add(connection, [event(actor, action, audit_target(stored), proposal.id, agent=proposal.agent)])

    async def newest(
        self, user_id: str, agent: str, pending_only: bool, after: str, limit: int
    ) -> list[tuple[str, StoredProposal]]:
        """A person's own, and all the shared ones."""
        where = [proposals.c.pending == true()] * pending_only + [proposals.c.agent == agent] * bool(agent)
        own, shared = [proposals.c.user_id == user_id, *where], [proposals.c.shared == true(), *where]
        return await newest(self.database, proposals, StoredProposal, after, limit, own, shared)
