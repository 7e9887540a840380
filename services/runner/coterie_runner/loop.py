"""The one agent loop. It goes on from whatever the journal says, so a resumed run takes the same path."""

import asyncio
import logging
import time
from contextlib import suppress

from coterie import access, names
from coterie.access import Action
from coterie.internal.v1 import journal_pb2 as pb
from coterie.internal.v1.changes_pb2 import Notes
from coterie.rpc.calling import patiently
from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED, RUN_STATUS_FAILED, RunStatus
from coterie_runner import calls, children, prices, team
from coterie_runner.asking import BYTES_PER_TOKEN, Overflow, ask
from coterie_runner.compaction import compact
from coterie_runner.emergency import wait_out_stop
from coterie_runner.providers.interface import ModelError, Request
from coterie_runner.state import RunState
from coterie_runner.turn import RunFailed, Turn

log = logging.getLogger(__name__)

_MOST_PAUSES = 8
_MOST_COMPACTIONS = 6
# The share of the context window that a request may fill. The rest is for the answer, and for error.
_WINDOW_SHARE = 0.8


async def run_turn(turn: Turn) -> None:
    """Takes a run to its end, whatever that is."""
    state, live = turn.state, turn.live
    error, marks = "", {}
    try:
        if not state.stopping:
            if state.accepted.timeout_seconds:
                turn.chores.spawn(_time_out(turn))
            async with asyncio.timeout(None) as live.scope:
                await _work(turn)
    except RunFailed as failure:
        error, marks = str(failure), failure.marks
    except Exception as failure:
        if isinstance(failure, TimeoutError) and live.scope and live.scope.expired():
            error = f"the run reached its time limit of {turn.agent.spec.max_seconds} s; `max_seconds` sets it"
        else:
            log.exception("The run %s failed", state.id)
            error = "the run failed inside Coterie; the server's log says why"
    finally:
        live.scope = None
        turn.chores.cancel()
        turn.seat.release()
    if error and not state.stopping:
        turn.record(stopping=pb.Stopping(status=RUN_STATUS_FAILED, error=error, **marks))
    if state.open_calls():
        await turn.session.durable()
        await calls.stop_calls(turn)
    if state.stopping and state.run.background:
        await turn.session.durable()
        await children.recall_background(turn.equipment.delegator, state.run)
    if state.accepted.HasField("wakes") and not (state.stopping and state.stopping.recalled):
        await children.report(turn)
    end(turn)


async def _time_out(turn: Turn) -> None:
    seconds = turn.state.accepted.timeout_seconds
    await asyncio.sleep(turn.state.entries[0].time / 1e6 + seconds - time.time())
    turn.session.stop(turn.live, pb.Stopping(status=RUN_STATUS_FAILED, error=f"it timed out after {seconds} s"))


def end(turn: Turn) -> None:
    stopping, draft = turn.state.stopping, turn.live.draft
    ended = pb.Ended(status=RUN_STATUS_COMPLETED, usage=turn.live.interrupted)
    if stopping:
        ended.status, ended.error = stopping.status, stopping.error
    if draft and not draft.recorded:
        ended.partial, ended.attempt = draft.text, draft.attempt
    turn.record(ended=ended)
    turn.equipment.metrics.runs.labels(names.words(RunStatus.DESCRIPTOR)[ended.status]).inc()


async def _work(turn: Turn) -> None:
    state = turn.state
    resumed = bool(state.open_calls())
    if not state.waiting:
        await turn.seat.hold(first=state.started or bool(state.chain))
    if not state.started:
        turn.record(started=pb.Started())
    turn.keep_time()
    while not _has_answered(turn):
        await wait_out_stop(turn)
        if not state.waiting:
            await turn.seat.hold()
        # Nothing is sent to a model or has an effect before all that led to it is stored.
        if not calls.only_read(state.open_calls()):
            await turn.session.durable()
        if state.open_calls():
            await calls.run_calls(turn, resumed=resumed)
            resumed = False
        else:
            reply = await _ask_model(turn)
            calls.name_calls(reply, turn.session.state.messages)
            reply.personal_data = bool(turn.notes and turn.notes.personal)
            turn.record(reply=reply)
            for warning in dict.fromkeys(w for w in turn.warnings if w not in state.run.warnings):
                turn.record(notice=pb.Notice(text=warning, warning=True))


def _has_answered(turn: Turn) -> bool:
    """Raises RunFailed if the run can neither end well nor go on."""
    state, spec = turn.state, turn.agent.spec
    reply = state.reply
    if reply is None:
        return False
    if not calls.wants_calls_run(reply):
        detail = names.quoted(reply.stop_detail)
        refused = reply.stop == pb.STOP_REFUSAL
        failure = f"the model refused ({detail})" if refused else f"the model stopped for an unknown reason ({detail})"
    elif (reply.stop != pb.STOP_PAUSE and not any(part.HasField("call") for part in reply.parts)) or (
        state.run.HasField("move") and not state.open_calls()
    ):
        return True
    elif state.pauses > _MOST_PAUSES:
        failure = f"the model paused {state.pauses} times in a row without finishing"
    elif state.steps >= spec.max_steps and not (state.children or state.asked or _ends_turn(state)):
        failure = f"the run reached its limit of {spec.max_steps} steps; `max_steps` sets it"
    else:
        return False
    calls.decline_calls(turn, failure)
    raise RunFailed(failure)


def _ends_turn(state: RunState) -> bool:
    """A move in a meeting needs no further step."""
    return bool(state.run.meeting and state.calls) and all(call.name.startswith("meeting_") for call in state.calls)


async def _ask_model(turn: Turn) -> pb.Reply:
    conversation = turn.session.state
    if not (allowed := access.decide(turn.who, turn.agent, Action.CHAT)):
        raise RunFailed(allowed.reason)
    prompt = await patiently(lambda: turn.equipment.prompts.of(turn.agent))
    turn.notes = turn.notes or await patiently(lambda: _notes(turn))
    instructions = "\n\n".join(filter(None, (turn.notes.text, turn.session.header.instructions)))
    tools = calls.offers(turn)
    room = _window_bytes(turn) - len(prompt) - len(instructions)
    # If the prompt alone seems to fill the window, the window is unknown: the provider will say.
    if conversation.size > room > 0 and not turn.compaction_is_futile:
        turn.compaction_is_futile = not await compact(turn, room)
    for _ in range(_MOST_COMPACTIONS):
        try:
            return await ask(
                turn, Request(prompt, instructions, conversation.messages, tools), shown=True, can_shrink=True
            )
        except Overflow:
            if not await compact(turn, int(conversation.size * _WINDOW_SHARE)):
                break
    return await ask(turn, Request(prompt, instructions, conversation.messages, tools), shown=True, can_shrink=False)


async def _notes(turn: Turn) -> Notes:
    """Read once for each run, so that its prompt stays the same from step to step."""
    taker, run = turn.equipment.workspace.notes, turn.state.run
    notes = await taker.of(turn.who, turn.agent, onboards=not turn.session.delegated)
    if notes.HasField("new_setup") and not run.test:
        await taker.keep_setup(turn.agent, notes.new_setup)
    notes.text = team.with_team(turn.equipment.directory, turn.who, turn.agent, notes.text)
    return notes


def _window_bytes(turn: Turn) -> int:
    endpoints = turn.equipment.endpoints
    for reference in endpoints.references(turn.agent):
        with suppress(ModelError):
            choice = endpoints.choose(reference)
            return int(prices.context_window(choice.provider, choice.model) * _WINDOW_SHARE * BYTES_PER_TOKEN)
    return 0
