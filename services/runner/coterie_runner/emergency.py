"""What an emergency stop does to a run that is under way."""

from coterie.directory import Directory
from coterie.internal.v1.journal_pb2 import Notice, Stopping
from coterie.v1.budgets_pb2 import EmergencyStop
from coterie.v1.runs_pb2 import RUN_STATUS_CANCELLED
from coterie_runner.turn import Turn


def describe(stop: EmergencyStop) -> str:
    return f"{stop.by} has paused {stop.agent or 'every agent'}"


def _stop_on(directory: Directory, turn: Turn) -> EmergencyStop | None:
    """A stop on an agent also holds what that agent delegated."""
    agents = (*turn.state.chain, turn.state.run.agent) if directory.stops else ()
    return next(filter(None, map(directory.stop_on, agents)), None)


async def wait_out_stop(turn: Turn) -> None:
    """Called before each model call and each round of tool calls."""
    directory, state = turn.equipment.directory, turn.state
    while stop := _stop_on(directory, turn):
        if stop.cancel:
            turn.session.stop(turn.live, Stopping(status=RUN_STATUS_CANCELLED, error=describe(stop)))
        elif not state.held:
            turn.record(notice=Notice(text=describe(stop), held=True))
        await directory.stops.changed.wait()
    if state.held:
        turn.record(notice=Notice(text="the pause is over", held=False))
