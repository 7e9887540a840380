"""The `delegation` group."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from coterie import edges, ids, limits, names
from coterie.errors import invalid, unavailable
from coterie.internal.v1.hosts_pb2 import Task
from coterie.internal.v1.journal_pb2 import Delegated
from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED, Child, Run, RunStatus, ToolCall
from coterie_runner.providers.interface import ToolOffer
from coterie_runner.state import has_ended
from coterie_runner.tools.tool import Outcome, tool
from coterie_runner.turn import Turn

# With more colleagues than this, the model gets their names alone.
_DESCRIBED = 30
_DESCRIPTION_CHARS = 200


def _name_colleagues(turn: Turn, offer: ToolOffer) -> ToolOffer | None:
    specs = [agent.spec for agent in edges.colleagues(turn.equipment.directory, turn.who, turn.agent)]
    if not specs:
        return None
    schema = msgspec.json.decode(offer.schema)
    schema["properties"]["to"]["enum"] = [spec.name for spec in specs]
    described = [spec for spec in specs if spec.description] if len(specs) <= _DESCRIBED else []
    lines = (f"\n- {spec.name}: {' '.join(spec.description[:_DESCRIPTION_CHARS].split())}" for spec in described)
    return ToolOffer(offer.name, offer.description + "".join(lines), msgspec.json.encode(schema))


def _child_id(turn: Turn, call: ToolCall) -> str:
    return ids.run_id("", turn.effect_id(call))


def _adopt(turn: Turn, call: ToolCall, child: Run, allowance: int = 0) -> None:
    if call.id not in turn.state.children:
        named = Child(run=child.id, agent=child.agent, call_id=call.id)
        turn.record(delegated=Delegated(child=named, allowance=allowance))


def _outcome(child: Run) -> Outcome:
    if child.status == RUN_STATUS_COMPLETED:
        cut = "\n[This answer was cut off by the model's output limit.]" if child.truncated else ""
        return Outcome(child.output + cut, child=child)
    status = names.words(RunStatus.DESCRIPTOR)[child.status]
    partial = f"\nIt had written:\n{child.output}" if child.output else ""
    return Outcome(f"The run of {child.agent} ended as {status}: {child.error}{partial}", True, child)


async def _recall(turn: Turn, call: ToolCall) -> Outcome:
    child = await turn.equipment.delegator.recall(_child_id(turn, call))
    if child is None:
        return Outcome("This run was stopped before the colleague had started.", is_error=True)
    _adopt(turn, call, child)
    return _outcome(child)


def _if_it_goes_public(turn: Turn, arguments: Mapping[str, Any]) -> str | None:
    directory, to = turn.equipment.directory, names.canonical(arguments["to"][:200])
    allowed = edges.decide_delegation(directory, turn.who, [*turn.state.chain, turn.state.run.agent], to)
    if allowed and edges.goes_public(turn.who, directory.agents[to]) and not turn.state.run.test:
        return f"This task will be in the history of {to}, which everyone with a role on {to} can read."
    return None


@tool(idempotent=True, must_ask=_if_it_goes_public, tailor=_name_colleagues, stop=_recall)
async def delegate(
    turn: Turn,
    call: ToolCall,
    to: str,
    task: Annotated[str, Meta(description="All that they need: they see nothing of this conversation.")],
) -> Outcome:
    """Hand a task to a colleague and get their answer. Several calls in one message run at the same time."""
    if not task.strip() or len(task.encode()) > limits.INPUT_BYTES:
        raise invalid(f"the task must say what to do, in at most {limits.size(limits.INPUT_BYTES)}")
    state = turn.state
    work = Task(
        run=_child_id(turn, call),
        parent=state.id,
        user_id=state.user_id,
        chain=[*state.chain, state.run.agent],
        to=names.canonical(to[:200]),
        text=task,
        as_agent=state.run.as_agent,
        shared_with=state.run.shared_with,
        test=state.run.test,
        personal_data=turn.session.state.personal_data,
        approved=call.id in state.approved,
        # The run keeps a share for itself, to make something of the answers.
        allowance=state.allowance
        // (sum(c.name == call.name and c.id not in state.children for c in state.open_calls()) + 1),
    )
    if call.id not in state.children:
        # The service decides again. Asking here first gives the audit log a reason without the model's words.
        edges.require_delegation(turn.equipment.directory, turn.who, work.chain, work.to)
    async with aclosing(turn.equipment.delegator.delegate(work)) as responses:
        async for response in responses:
            _adopt(turn, call, response.run, work.allowance)
            if has_ended(response.run):
                return _outcome(response.run)
    raise unavailable("the delegation service closed the stream")
