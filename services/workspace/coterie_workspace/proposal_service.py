"""The gRPC edge of proposals: who may see one, and who may decide it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from sqlalchemy import Connection

from coterie import access, limits, memory, names, paging, paths
from coterie.access import Action, Decision
from coterie.directory import Directory
from coterie.errors import Code, CoterieError, denied, hidden, invalid, not_found
from coterie.internal.v1.changes_pb2 import FileEdit, StoredProposal
from coterie.internal.v1.hosts_pb2 import NudgeRequest
from coterie.rpc.routing import HostRouter
from coterie.rpc.serving import Caller
from coterie.storage.files import conflict
from coterie.v1 import proposals_pb2 as pb
from coterie.v1.memory_pb2 import MEMORY_SCOPE_PERSONAL
from coterie.v1.people_pb2 import User
from coterie_workspace.definitions import Definitions
from coterie_workspace.workspace import Workspace

Status: TypeAlias = pb.ProposalStatus.ValueType
PENDING, APPROVED, UNDONE = pb.PROPOSAL_STATUS_PENDING, pb.PROPOSAL_STATUS_APPROVED, pb.PROPOSAL_STATUS_UNDONE
_VERBS = {APPROVED: "approve", pb.PROPOSAL_STATUS_REJECTED: "reject", UNDONE: "undo"}
_PER_PAGE = 100


class _DryRun(Exception):
    """Rolls a transaction back."""


def _edits(stored: StoredProposal, to: Status) -> Sequence[FileEdit]:
    if to == UNDONE:
        return [FileEdit(new=edit.base, base=edit.new) for edit in stored.edits]
    return stored.edits if to == APPROVED else ()


def _is_due(stored: StoredProposal, to: Status) -> bool:
    """False for a repeat. Raises if the proposal has gone another way."""
    status = stored.proposal.status
    if status != to and status not in ((APPROVED, pb.PROPOSAL_STATUS_APPLIED) if to == UNDONE else (PENDING,)):
        word = names.words(pb.ProposalStatus.DESCRIPTOR)[status]
        raise CoterieError(Code.FAILED_PRECONDITION, f"cannot {_VERBS[to]} {stored.proposal.id}: it is {word}")
    return status != to


class ProposalService:
    def __init__(
        self, directory: Directory, workspace: Workspace, definitions: Definitions, router: HostRouter
    ) -> None:
        self._directory = directory
        self._proposals = workspace.proposals
        self._definitions = definitions
        self._router = router

    def _right(self, user: User, stored: StoredProposal) -> Decision:
        """Whether the person could make this change themselves, now."""
        agent = self._directory.agents[stored.proposal.agent]
        if stored.proposal.kind == pb.PROPOSAL_KIND_CALL:
            return access.decide(user, agent, Action.CHAT)
        if stored.proposal.kind == pb.PROPOSAL_KIND_MEMORY:
            return access.decide_memory(user, agent, stored.scope, Action.REMEMBER)
        decisions = [access.decide(user, agent, Action.WRITE, edit.new.path) for edit in stored.edits]
        return min(decisions, key=bool, default=Decision(False, "it changes nothing"))

    def _may_see(self, user: User, stored: StoredProposal) -> bool:
        return stored.user_id == user.id or (stored.proposal.shared and bool(self._right(user, stored)))

    async def _shown(self, user: User, stored: StoredProposal, most: int | None = None) -> pb.Proposal:
        """A diff quotes files, so it is only for someone who may still read them."""
        agent = self._directory.agents[stored.proposal.agent]
        if stored.scope:
            readable = bool(access.decide_memory(user, agent, stored.scope, Action.RECALL))
        else:
            readable = all(access.decide(user, agent, Action.READ, edit.new.path) for edit in stored.edits)
        return await self._proposals.shown(stored, most) if readable else stored.proposal

    async def _get(self, proposal: str, user: User) -> StoredProposal:
        stored = await self._proposals.get(proposal) if proposal.isprintable() else None
        message = f"there is no proposal {names.quoted(proposal)}; `coterie proposals list` shows yours"
        if stored is None:
            raise not_found(message)
        if not self._may_see(user, stored):
            raise hidden(message, "the proposal is someone else's", stored.proposal.agent)
        return stored

    def _require_right(self, user: User, stored: StoredProposal) -> None:
        proposal = stored.proposal
        if not (right := self._right(user, stored)):
            can_share = proposal.kind == pb.PROPOSAL_KIND_MEMORY and not proposal.shared
            hint = (
                f"; `coterie proposals share {proposal.id}` shows it to those who may approve it" if can_share else ""
            )
            raise denied(right.reason + hint, proposal.agent)
        if stored.scope:
            owner = memory.tier(stored.scope, user, self._directory.agents[proposal.agent])
            if owner != stored.owner:
                raise conflict(proposal.path)

    async def _decide(self, proposals: Sequence[str], caller: Caller, to: Status) -> list[pb.Proposal]:
        user = caller.user
        if not 1 <= len(proposals) <= limits.PENDING_PROPOSALS:
            raise invalid(f"name from 1 to {limits.PENDING_PROPOSALS} proposals")
        found = [await self._get(proposal, user) for proposal in dict.fromkeys(proposals)]
        found.sort(key=lambda stored: stored.proposal.created_at.ToMicroseconds(), reverse=to == UNDONE)
        for stored in found if to != pb.PROPOSAL_STATUS_REJECTED else ():
            self._require_right(user, stored)

        def change(connection: Connection) -> list[StoredProposal]:
            locked = [self._proposals.lock(connection, stored.proposal.id) or stored for stored in found]
            for stored in (stored for stored in locked if _is_due(stored, to)):
                self._proposals.carry_out(connection, stored, _edits(stored, to), user.name)
                stored.proposal.status, stored.proposal.decided_by = to, user.name
                self._proposals.save(connection, stored)
                self._proposals.audit(connection, user.name, f"proposal.{_VERBS[to]}", stored)
            return locked

        await self._edit_definitions([stored for stored in found if _is_due(stored, to)], caller, to, change)
        decided = await self._proposals.database.write(change)
        if any(stored.proposal.kind == pb.PROPOSAL_KIND_CALL for stored in decided):
            # A host that misses this finds out by itself a little later.
            credentials = self._router.credentials
            await self._router.ask_all(lambda link: link.host.Nudge(NudgeRequest(), metadata=credentials, timeout=1))
        return [await self._shown(user, stored, limits.DIFF_BYTES // len(decided)) for stored in decided]

    async def _edit_definitions(
        self, due: Sequence[StoredProposal], caller: Caller, to: Status, change: Callable[[Connection], object]
    ) -> None:
        """The registry goes first, once a dry run has shown that the records will follow."""
        by_agent: dict[str, list[FileEdit]] = {}
        for stored in due:
            if own := [edit for edit in _edits(stored, to) if paths.in_definition(edit.new.path)]:
                by_agent.setdefault(stored.proposal.agent, []).extend(own)
        if len(by_agent) > 1:
            raise invalid("changes to config/ or knowledge/ are approved for one agent at a time")

        def rehearse(connection: Connection) -> None:
            change(connection)
            raise _DryRun

        for agent, edits in by_agent.items():
            with suppress(_DryRun):
                await self._proposals.database.write(rehearse)
            await self._definitions.edit(caller, agent, edits)

    async def ListProposals(self, request: pb.ListProposalsRequest, caller: Caller) -> pb.ListProposalsResponse:
        user, size = caller.user, min(paging.page_size(request.page_size), _PER_PAGE)
        agent = request.agent and access.agent_for(self._directory, user, request.agent, Action.SEE).spec.name
        fetch = partial(self._proposals.newest, user.id, agent, not request.all)
        visible = await paging.filtered(fetch, partial(self._may_see, user), request.page_token, size)
        found, token = paging.page(visible, size)
        shown = [await self._shown(user, stored, limits.DIFF_BYTES) for stored in found]
        return pb.ListProposalsResponse(proposals=shown, next_page_token=token)

    async def GetProposal(self, request: pb.GetProposalRequest, caller: Caller) -> pb.GetProposalResponse:
        return pb.GetProposalResponse(proposal=await self._shown(caller.user, await self._get(request.id, caller.user)))

    async def ApproveProposals(
        self, request: pb.ApproveProposalsRequest, caller: Caller
    ) -> pb.ApproveProposalsResponse:
        return pb.ApproveProposalsResponse(proposals=await self._decide(request.ids, caller, APPROVED))

    async def RejectProposals(self, request: pb.RejectProposalsRequest, caller: Caller) -> pb.RejectProposalsResponse:
        return pb.RejectProposalsResponse(
            proposals=await self._decide(request.ids, caller, pb.PROPOSAL_STATUS_REJECTED)
        )

    async def UndoProposal(self, request: pb.UndoProposalRequest, caller: Caller) -> pb.UndoProposalResponse:
        if not (await self._get(request.id, caller.user)).edits:
            raise CoterieError(Code.FAILED_PRECONDITION, "a tool call cannot be undone")
        return pb.UndoProposalResponse(proposal=(await self._decide([request.id], caller, UNDONE))[0])

    async def ShareProposal(self, request: pb.ShareProposalRequest, caller: Caller) -> pb.ShareProposalResponse:
        found = await self._get(request.id, caller.user)
        if found.scope in (0, MEMORY_SCOPE_PERSONAL):
            raise invalid("only a suggestion for an agent's or the organization's memory can be passed on")

        def change(connection: Connection) -> StoredProposal:
            stored = self._proposals.lock(connection, request.id) or found
            if not stored.proposal.shared:
                stored.proposal.shared = True
                self._proposals.save(connection, stored)
                self._proposals.audit(connection, caller.user.name, "proposal.share", stored)
            return stored

        return pb.ShareProposalResponse(
            proposal=await self._shown(caller.user, await self._proposals.database.write(change))
        )
