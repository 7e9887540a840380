"""A call that waits for its person: it is shown, decided, and then runs once with the arguments that were shown."""

import json
from collections.abc import Mapping

from coterie import times
from coterie.internal.v1.changes_pb2 import StoredProposal
from coterie.internal.v1.journal_pb2 import Approved, Asked
from coterie.rpc.calling import patiently
from coterie.v1 import proposals_pb2 as pb
from coterie.v1.runs_pb2 import ToolCall
from coterie_runner.emergency import wait_out_stop
from coterie_runner.turn import Turn


def proposal_for(turn: Turn, call: ToolCall, kind: pb.ProposalKind.ValueType, path: str) -> StoredProposal:
    run = turn.state.run
    proposal = pb.Proposal(
        id=turn.effect_id(call),
        agent=run.agent,
        path=path,
        kind=kind,
        status=pb.PROPOSAL_STATUS_TEST if run.test else pb.PROPOSAL_STATUS_PENDING,
        user=run.user,
        run=run.id,
        # Whoever could approve it must also be able to read the chat that it comes from.
        shared=run.shared_with == [run.agent],
        created_at=times.now(),
    )
    return StoredProposal(proposal=proposal, user_id=turn.state.user_id)


def call_proposal(turn: Turn, call: ToolCall, arguments: Mapping[str, object], why: str) -> StoredProposal:
    stored = proposal_for(turn, call, pb.PROPOSAL_KIND_CALL, call.name)
    stored.proposal.diff = f"{why}\n{call.name} {json.dumps(arguments, indent=2, ensure_ascii=False)}\n"
    return stored


async def submit(turn: Turn, stored: StoredProposal) -> None:
    await turn.equipment.workspace.proposals.submit(stored, turn.session.id, turn.session.epoch)


async def is_approved(turn: Turn, call: ToolCall, stored: StoredProposal) -> bool:
    """Waits for as long as it takes. When it is true, the journal says that the call may have started."""
    if call.id not in turn.state.asked:
        await patiently(lambda: submit(turn, stored))
        turn.record(asked=Asked(call_id=call.id, proposal=stored.proposal))
    decided = await turn.equipment.decisions.wait(stored.proposal.id)
    if decided.status != pb.PROPOSAL_STATUS_APPROVED:
        return False
    await wait_out_stop(turn)
    await turn.seat.hold()
    turn.record(approved=Approved(call_id=call.id))
    await turn.session.durable()
    return True
