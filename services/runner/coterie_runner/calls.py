"""Offers tools to the model, and runs its calls. The gate is asked here, where a tool executes."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import msgspec

from coterie import access, ids, limits, names
from coterie.access import Action
from coterie.errors import CoterieError, Refusal, denied, invalid
from coterie.internal.v1.journal_pb2 import STOP_DONE, STOP_LENGTH, STOP_PAUSE, Message, Reply, ToolDone
from coterie.rpc.calling import patiently
from coterie.storage.audit import event
from coterie.tool_rights import TOOL_RIGHTS
from coterie.v1.runs_pb2 import ToolCall, ToolResult
from coterie_runner import approvals
from coterie_runner.providers.interface import ToolOffer
from coterie_runner.state import OUTCOME_UNKNOWN, calls_of
from coterie_runner.tools import TOOLS
from coterie_runner.tools.tool import Outcome, Tool
from coterie_runner.turn import Turn

log = logging.getLogger(__name__)


def offers(turn: Turn) -> list[ToolOffer]:
    rights = {right for right in set(TOOL_RIGHTS.values()) if access.decide_tool(turn.agent, *right)}
    allowed = (tool for name, tool in TOOLS.items() if TOOL_RIGHTS[name] in rights)
    return [offer for tool in allowed if (offer := tool.tailor(turn, tool.offer) if tool.tailor else tool.offer)]


def name_calls(reply: Reply, earlier: Sequence[Message]) -> None:
    """Gives an id to each call that has none, or has one that the conversation has used."""
    if calls := calls_of(reply):
        used = {message.result.call_id for message in earlier} | {""}
        for call in calls:
            if call.id in used or not call.id.strip():
                call.id = f"call_{ids.fresh()}"
            used.add(call.id)


def wants_calls_run(reply: Reply) -> bool:
    return reply.stop in (STOP_DONE, STOP_LENGTH, STOP_PAUSE)


def only_read(calls: Sequence[ToolCall]) -> bool:
    return bool(calls) and all(call.name in TOOLS and TOOLS[call.name].only_reads for call in calls)


async def run_calls(turn: Turn, *, resumed: bool) -> None:
    """Runs the open calls together. `resumed` says that another host may have started them."""
    first, *others = unanswered = turn.state.open_calls()
    if not others:
        return await _answer(turn, first, resumed)
    async with asyncio.TaskGroup() as tasks:
        for call in unanswered:
            tasks.create_task(_answer(turn, call, resumed))
    return None


async def stop_calls(turn: Turn) -> None:
    """Winds up the open calls of a run that is stopping. The rest get their result when it ends."""

    async def stop(call: ToolCall) -> None:
        if call.id in turn.state.asked and call.id not in turn.state.approved:
            await patiently(partial(turn.equipment.workspace.proposals.withdraw, turn.state.asked[call.id]))
            _record(turn, call, Outcome("This call was not run: the run was stopped first.", is_error=True))
        elif (tool := TOOLS.get(call.name)) and tool.stop:
            # A call whose arguments are refused has started nothing.
            with suppress(CoterieError):
                _record(turn, call, await patiently(partial(tool.stop, turn, call, _arguments(turn, call, tool))))

    await asyncio.gather(*map(stop, turn.state.open_calls()))


def decline_calls(turn: Turn, why: str) -> None:
    for call in turn.state.open_calls():
        _record(turn, call, Outcome(f"This call was not run: {why}.", is_error=True))


def _record(turn: Turn, call: ToolCall, outcome: Outcome) -> None:
    result = ToolResult(call_id=call.id, name=call.name, text=outcome.text, is_error=outcome.is_error)
    done = ToolDone(
        result=result, proposal=outcome.proposal, personal_data=turn.session.state.personal_data, marks=outcome.marks
    )
    if child := outcome.child:
        done.MergeFrom(ToolDone(child_usage=child.tree_usage, child_proposals=child.proposals))
        done.personal_data |= child.saw_personal_data
    turn.record(tool_done=done)
    name = call.name if call.name in TOOLS else "unknown"
    turn.equipment.metrics.tool_calls.labels(name, "error" if outcome.is_error else "ok").inc()


async def _answer(turn: Turn, call: ToolCall, resumed: bool) -> None:
    async with turn.writing if call.name in TOOLS and TOOLS[call.name].changes else nullcontext():
        _record(turn, call, await _outcome(turn, call, resumed))


async def _outcome(turn: Turn, call: ToolCall, resumed: bool) -> Outcome:
    try:
        return await _execute(turn, call, resumed)
    except CoterieError as error:
        if isinstance(error, Refusal):
            run = turn.state.run
            turn.equipment.audit.note(
                event(run.user, f"tool.{call.name}", "", error.reason, agent=run.agent, refused=True)
            )
        return Outcome(f"Error: {error.message}", is_error=True)
    except Exception:
        log.exception("The tool %s failed in the run %s", call.name, turn.state.id)
        return Outcome("Error: the tool failed; the server's log says why.", is_error=True)


async def _execute(turn: Turn, call: ToolCall, resumed: bool) -> Outcome:
    tool = TOOLS.get(call.name)
    if tool is None:
        available = ", ".join(offer.name for offer in offers(turn)) or "none"
        raise invalid(f"there is no tool {names.quoted(call.name)}; your tools are: {available}")
    state = turn.state
    arguments = _arguments(turn, call, tool)
    if call.id not in state.children:
        _authorize(turn, call)
        why = _why_ask(turn, tool, arguments)
        if (why or call.id in state.asked) and call.id not in state.approved:
            stored = approvals.call_proposal(turn, call, arguments, why or "")
            if state.run.test:
                return Outcome("This is a test run, so the call was not made.", proposal=stored)
            if not await approvals.is_approved(turn, call, stored):
                return Outcome("The person rejected this call, so it was not run.", is_error=True)
            _authorize(turn, call)
        elif resumed and not tool.idempotent:
            return Outcome(OUTCOME_UNKNOWN, is_error=True)
    run = partial(tool.function, turn, call, **arguments)
    result = await (patiently(run) if tool.idempotent else run())
    return result if isinstance(result, Outcome) else Outcome(_cut(result))


def _why_ask(turn: Turn, tool: Tool, arguments: Mapping[str, object]) -> str | None:
    if tool.outside and (turn.agent.spec.permissions.require_approval or turn.state.run.test):
        return "This call has effects outside Coterie."
    return tool.must_ask(turn, arguments) if tool.must_ask else None


def _authorize(turn: Turn, call: ToolCall) -> None:
    if not turn.equipment.directory.fresh:
        raise denied("the registry is out of reach, so rights cannot be checked and no tool may run")
    access.decide(turn.who, turn.agent, Action.CHAT).require()
    turn.require_tool(call.name)
    if any(late is call for late in turn.state.calls[limits.TOOL_CALLS_PER_STEP :]):
        raise invalid(f"one message may make {limits.TOOL_CALLS_PER_STEP} calls; make this one in the next")


def _arguments(turn: Turn, call: ToolCall, tool: Tool) -> dict[str, object]:
    cut_off = turn.state.reply is not None and turn.state.reply.stop == STOP_LENGTH
    try:
        # A call that was cut off before its first byte must not pass for one without arguments.
        given = msgspec.json.decode(call.arguments.strip() or ("" if cut_off else "{}"))
        if isinstance(given, dict):
            given = {name: value for name, value in given.items() if value is not None}
        return msgspec.structs.asdict(msgspec.convert(given, tool.arguments, strict=False))
    except msgspec.ValidationError as error:
        raise invalid(f"nothing was run, as the arguments do not fit {call.name}: {error}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        why = "were cut off by the output token limit" if cut_off else f"are not valid JSON ({error})"
        raise invalid(f"nothing was run, as the arguments {why}") from None


def _cut(text: str) -> str:
    if len(text) <= limits.TOOL_RESULT_BYTES:
        return text
    note = f"[Cut after {limits.TOOL_RESULT_BYTES} of {len(text)} characters. To read on, ask for a smaller part.]"
    return f"{text[: limits.TOOL_RESULT_BYTES]}\n{note}"
