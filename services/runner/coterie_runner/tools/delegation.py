"""The `delegation` group."""

from contextlib import aclosing
from typing import Annotated

import msgspec
from msgspec import Meta

from coterie import access, ids, limits, names
from coterie.errors import invalid, unavailable
from coterie.internal.v1.hosts_pb2 import Task
from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED, Child, Run, RunStatus, ToolCall
from coterie_runner.providers.interface import ToolOffer
from coterie_runner.state import has_ended
from coterie_runner.tools.tool import Outcome, tool
from coterie_runner.turn import Turn

# With more colleagues than this, the model gets their names alone.
_DESCRIBED = 30
_DESCRIPTION_CHARS = 200


def _name_colleagues(turn: Turn, offer: ToolOffer) -> ToolOffer | None:
    specs = [agent.spec for agent in access.colleagues(turn.equipment.directory, turn.user, turn.agent)]
    if not specs:
        return None
    schema = msgspec.json.decode(offer.schema)
    schema["properties"]["to"]["enum"] = [spec.name for spec in specs]
    described = [spec for spec in specs if spec.description] if len(specs) <= _DESCRIBED else []
    lines = (f"\n- {spec.name}: {' '.join(spec.description[:_DESCRIPTION_CHARS].split())}" for spec in described)
    return ToolOffer(offer.name, offer.description + "".join(lines), msgspec.json.encode(schema))


def _child_id(turn: Turn, call: ToolCall) -> str:
    return ids.run_id("", turn.state.id, str(turn.state.steps), call.id)


def _adopt(turn: Turn, call: ToolCall, child: Run) -> None:
    if call.id not in turn.state.children:
        turn.record(child=Child(run=child.id, agent=child.agent, call_id=call.id))


def _outcome(child: Run) -> Outcome:
    if child.status == RUN_STATUS_COMPLETED:
        cut = "\n[This answer was cut off by the model's output limit.]" if child.truncated else ""
        return Outcome(child.output + cut, child_usage=child.tree_usage)
    status = names.words(RunStatus.DESCRIPTOR)[child.status]
    partial = f"\nIt had written:\n{child.output}" if child.output else ""
    return Outcome(f"The run of {child.agent} ended as {status}: {child.error}{partial}", True, child.tree_usage)


async def _recall(turn: Turn, call: ToolCall) -> Outcome:
    child = await turn.equipment.delegator.recall(_child_id(turn, call))
    if child is None:
        return Outcome("This run was stopped before the colleague had started.", is_error=True)
    _adopt(turn, call, child)
    return _outcome(child)


@tool(group="delegation", switch="use_tools", idempotent=True, tailor=_name_colleagues, stop=_recall)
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
        user_id=turn.session.user_id,
        chain=[*state.chain, state.run.agent],
        to=names.canonical(to[:200]),
        text=task,
    )
    async with aclosing(turn.equipment.delegator.delegate(work)) as responses:
        async for response in responses:
            _adopt(turn, call, response.run)
            if has_ended(response.run):
                return _outcome(response.run)
    raise unavailable("the delegation service closed the stream")
