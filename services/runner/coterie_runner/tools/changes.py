"""Every change that a tool makes to a file or to memory: staged, made at once, or in a test only shown."""

from collections.abc import Awaitable, Callable, Sequence

from coterie import access, limits
from coterie.internal.v1.changes_pb2 import FileEdit, StoredProposal
from coterie.v1 import proposals_pb2 as pb
from coterie.v1.files_pb2 import File
from coterie.v1.memory_pb2 import MEMORY_SCOPE_UNSPECIFIED, MemoryScope
from coterie.v1.runs_pb2 import ToolCall
from coterie_runner.approvals import proposal_for, submit
from coterie_runner.tools.tool import Outcome
from coterie_runner.turn import Turn

# The owner of the files, and for each one what is stored now and what it should become.
Plan = tuple[str, Sequence[tuple[File, File]]]


def _earlier(turn: Turn, stored: File) -> tuple[StoredProposal, FileEdit] | None:
    """This run's own staged edit of a file, as long as the file is still what that edit starts from."""
    if proposal := turn.state.staged.get(stored.path):
        edit = next(edit for edit in proposal.edits if edit.new.path == stored.path)
        if edit.base.digest == stored.digest:
            return proposal, edit
    return None


def as_staged(turn: Turn, stored: File) -> File:
    """A file as this run should see it."""
    earlier = _earlier(turn, stored)
    return earlier[1].new if earlier else stored


def _build(turn: Turn, call: ToolCall, plan: Plan, scope: MemoryScope.ValueType) -> StoredProposal:
    """It takes over the run's earlier proposals for the same files, so that the person decides on the net change."""
    owner, changes = plan
    kind = pb.PROPOSAL_KIND_MEMORY if scope else pb.PROPOSAL_KIND_FILES
    stored = proposal_for(turn, call, kind, changes[0][1].path)
    stored.owner, stored.scope = owner, scope
    edits = {new.path: FileEdit(new=new, base=old) for old, new in changes}
    for old, _ in changes:
        if (earlier := _earlier(turn, old)) and earlier[0].proposal.id not in stored.replaces:
            stored.replaces.append(earlier[0].proposal.id)
            for edit in earlier[0].edits:
                edits.setdefault(edit.new.path, edit)
    stored.edits.extend(edit for edit in edits.values() if edit.new.digest != edit.base.digest)
    waits = any(access.needs_approval(turn.agent, path, turn.session.state.personal_data) for path in edits)
    if stored.proposal.status == pb.PROPOSAL_STATUS_PENDING and not (waits and stored.edits):
        stored.proposal.status = pb.PROPOSAL_STATUS_APPLIED if stored.edits else pb.PROPOSAL_STATUS_WITHDRAWN
    return stored


def _told(stored: StoredProposal) -> str:
    proposal, what = stored.proposal, ", ".join(edit.new.path for edit in stored.edits)
    if not stored.edits:
        return "That changes nothing."
    if proposal.status == pb.PROPOSAL_STATUS_APPLIED:
        return f"Changed {what}."
    if proposal.status == pb.PROPOSAL_STATUS_TEST:
        return f"This is a test run, so nothing was written. A real run would have changed {what}."
    return (
        f"Staged as proposal {proposal.id}: {what}. Nothing changes until a person approves it; tell them, and go on."
    )


async def change(
    turn: Turn,
    call: ToolCall,
    plan: Callable[[], Awaitable[Plan]],
    scope: MemoryScope.ValueType = MEMORY_SCOPE_UNSPECIFIED,
) -> Outcome:
    """`plan` checks the rights. It is not called again once the change is stored, so a repeat changes nothing."""
    proposals, test = turn.equipment.workspace.proposals, turn.state.run.test
    stored = None if test else await proposals.get(turn.effect_id(call))
    if stored is None:
        stored = _build(turn, call, await plan(), scope)
        if test:
            stored.proposal.CopyFrom(await proposals.shown(stored, limits.DIFF_BYTES))
        elif stored.edits or stored.replaces:
            await submit(turn, stored)
    for edit in stored.edits:
        turn.touch(edit.base)
    return Outcome(_told(stored), proposal=stored)
