"""What a run does for the children that nobody waits for, and as such a child."""

import asyncio
from functools import partial

from coterie import ids, names
from coterie.fences import fenced
from coterie.internal.v1.tasks_pb2 import Task
from coterie.rpc.calling import patiently
from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED, Run, RunStatus
from coterie_runner.delegator import Delegator
from coterie_runner.turn import Turn


def result_of(child: Run) -> str:
    """What a parent is told."""
    if child.status == RUN_STATUS_COMPLETED:
        text = child.output + ("\n[This answer was cut off by the model's output limit.]" if child.truncated else "")
    else:
        status = names.words(RunStatus.DESCRIPTOR)[child.status]
        text = f"The run of {child.agent} ended as {status}: {child.error}"
        text += f"\nIt had written:\n{child.output}" if child.output else ""
    returned = ", ".join(file.path for file in child.files)
    return text + (f"\n[It returned files, which delegation_fetch gives: {returned}]" if returned else "")


def wake_id(session: str, child: str) -> str:
    return ids.run_id(session, "result", child)


async def report(turn: Turn) -> None:
    """Gives the result to the parent's session. The run ends only after that, so a restart cannot lose it."""
    state, child = turn.state, Run()
    child.CopyFrom(state.run)
    child.status = state.stopping.status if state.stopping else RUN_STATUS_COMPLETED
    child.error = state.stopping.error if state.stopping else ""
    wake = Task(woken_by=child.id, follows=True, root=child.root)
    wake.MergeFrom(state.accepted.wakes)
    wake.text = fenced("result", result_of(child), agent=child.agent, run=child.id)
    wake.personal_data = turn.session.state.personal_data
    await turn.session.durable()
    await patiently(partial(turn.equipment.delegator.report, wake))


async def recall_background(delegator: Delegator, run: Run) -> None:
    """Stops the children that a run left working, and the runs that their results have woken."""

    async def recall(child: str) -> None:
        for each in (child, wake_id(run.session, child)):
            await patiently(partial(delegator.recall, each))

    await asyncio.gather(*map(recall, run.background))
