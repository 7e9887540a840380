"""The `delegation` group."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, nullcontext, suppress
from itertools import islice
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from coterie import access, edges, ids, limits, names
from coterie.access import Action
from coterie.errors import CoterieError, Refusal, denied, invalid, not_found, unavailable
from coterie.internal.v1.delegation_pb2 import DelegateResponse
from coterie.internal.v1.tasks_pb2 import Marks, Task
from coterie.runs import is_final, tokens
from coterie.v1.files_pb2 import File
from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED, Attachment, Child, Run, RunStatus, ToolCall
from coterie_runner import attachments, children, team
from coterie_runner.providers.interface import ToolOffer
from coterie_runner.tools.changes import Plan, as_staged, change
from coterie_runner.tools.files import part_of
from coterie_runner.tools.tool import Outcome, tool
from coterie_runner.turn import Turn

ChildName = Annotated[str, Meta(description="A child's run id, or the name of a colleague for its latest run.")]


def _some_colleagues(turn: Turn) -> list[str]:
    found = edges.colleagues(turn.equipment.directory, turn.who, turn.agent)
    return [agent.spec.name for agent in islice(found, edges.NAMED + 1)]


def _name_colleagues(turn: Turn, offer: ToolOffer) -> ToolOffer | None:
    if not (some := _some_colleagues(turn)):
        return None
    schema = msgspec.json.decode(offer.schema)
    if len(some) <= edges.NAMED:
        schema["properties"]["to"]["enum"] = some
    return ToolOffer(offer.name, offer.description, msgspec.json.encode(schema))


def _with_colleagues(turn: Turn, offer: ToolOffer) -> ToolOffer | None:
    return offer if any(edges.colleagues(turn.equipment.directory, turn.who, turn.agent)) else None


async def _child(turn: Turn, named: str) -> Run:
    """A run that this session delegated."""
    known = turn.session.state.children
    run = next((child for child in reversed(known) if known[child] == names.canonical(named)), named.strip())
    stored = await turn.equipment.records.run(run) if run.isprintable() else None
    if stored is None or not stored.run.parent.startswith(turn.session.id) or stored.run.meeting:
        raise not_found(f"this conversation has delegated no run {names.quoted(named)}; delegation_status lists them")
    # In a shared chat, someone else may have delegated to an agent that this person has no role on.
    if not access.may_read_history(turn.equipment.directory, turn.user, stored.user_id, stored.run.shared_with):
        raise denied(f"{turn.user.name} has no role on the agent of that run", turn.state.run.agent)
    return stored.run


def origin(turn: Turn) -> Task:
    """For whom a run that this one starts acts, and where it belongs."""
    state, run = turn.state, turn.state.run
    return Task(
        parent=state.id,
        user_id=state.user_id,
        chain=[*state.chain, run.agent],
        as_agent=run.as_agent,
        shared_with=run.shared_with,
        test=run.test,
        personal_data=turn.session.state.personal_data,
        allowance=state.allowance,
        root=run.root or run.id,
    )


def _adopt(turn: Turn, call: ToolCall, child: Run, *, background: bool = False) -> None:
    if call.id not in turn.state.children:
        turn.record(child=Child(run=child.id, agent=child.agent, call_id=call.id, background=background))


def _outcome(child: Run) -> Outcome:
    return Outcome(children.result_of(child), is_error=child.status != RUN_STATUS_COMPLETED, child=child)


async def _run_id(turn: Turn, call: ToolCall, follow_up: str) -> str:
    if known := turn.state.children.get(call.id):
        return known.run
    return ids.run_id((await _child(turn, follow_up)).session if follow_up else "", turn.effect_id(call))


async def _recall(turn: Turn, call: ToolCall, arguments: Mapping[str, Any]) -> Outcome:
    run, stand_in = await _run_id(turn, call, follow_up := arguments["follow_up"]), None
    if follow_up and call.id not in turn.state.children:
        earlier = await _child(turn, follow_up)
        stand_in = Task(run=run, parent=turn.state.id, user_id=turn.state.user_id, to=earlier.agent, text="(withdrawn)")
        stand_in.MergeFrom(
            Task(
                allowance=0,
                root=earlier.root,
                as_agent=earlier.as_agent,
                shared_with=earlier.shared_with,
                test=earlier.test,
            )
        )
    child = await turn.equipment.delegator.recall(run, stand_in)
    if child is None:
        return Outcome("This run was stopped before the colleague had started.", is_error=True)
    _adopt(turn, call, child)
    return _outcome(child)


def _if_it_goes_public(turn: Turn, arguments: Mapping[str, Any]) -> str | None:
    directory, to = turn.equipment.directory, names.canonical(arguments["to"])
    if to not in directory.agents or not edges.goes_public(turn.who, directory.agents[to]) or turn.state.run.test:
        return None
    if not edges.decide_delegation(directory, turn.who, [*turn.state.chain, turn.state.run.agent], to):
        return None
    return f"This task will be in the history of {to}, which everyone with a role on {to} can read."


@tool(idempotent=True, must_ask=_if_it_goes_public, tailor=_name_colleagues, stop=_recall)
async def delegate(
    turn: Turn,
    call: ToolCall,
    to: Annotated[str, Meta(max_length=200)],
    task: Annotated[str, Meta(description="All that they need: they see nothing of this conversation.")],
    wait: Annotated[bool, Meta(description="If false, you go on, and the answer comes later as a message.")] = True,
    follow_up: Annotated[str, Meta(description="Their name or a run id, to go on from that earlier task.")] = "",
    files: Annotated[list[str], Meta(description="Paths of your files to attach.")] = [],  # noqa: B006
    timeout_seconds: Annotated[int, Meta(ge=0, le=limits.MAX_SECONDS)] = 0,
) -> Outcome:
    """Hand a task to a colleague and get their answer. Several calls in one message run at the same time."""
    if not task.strip() or len(task.encode()) > limits.INPUT_BYTES:
        raise invalid(f"the task must say what to do, in at most {limits.size(limits.INPUT_BYTES)}")
    state, directory = turn.state, turn.equipment.directory
    with turn.standing_by() if turn.child_slots.locked() else nullcontext():
        await turn.child_slots.acquire()
    keeps_slot = False
    try:
        work = origin(turn)
        work.run, work.to, work.text = await _run_id(turn, call, follow_up), names.canonical(to), task
        work.follows, work.timeout_seconds, work.approved = bool(follow_up), timeout_seconds, call.id in state.approved
        if call.id not in state.children:
            # The service decides again. Asking here first puts the refusal in the audit log.
            edges.require(directory, edges.decide_delegation(directory, turn.who, work.chain, work.to), work.to)
            await _attach(turn, work, files)
        # A run that owes its own parent an answer has no later message to be woken by.
        if not wait and not state.run.parent and not state.run.meeting:
            run, wake = state.run, children.wake_id(turn.session.id, work.run)
            work.wakes.CopyFrom(
                Task(
                    run=wake,
                    to=run.agent,
                    user_id=state.user_id,
                    as_agent=run.as_agent,
                    shared_with=run.shared_with,
                    test=run.test,
                )
            )
        responses = turn.equipment.delegator.delegate(work)
        async for response in responses:
            _adopt(turn, call, response.run, background=work.HasField("wakes"))
            if work.HasField("wakes"):
                keeps_slot = True
                turn.chores.spawn(_free_slot_at_end(turn.child_slots, responses))
                return Outcome(f"{work.to} has started, as the run {work.run}. The answer will come as a message.")
            if is_final(response.run.status):
                await responses.aclose()
                return _outcome(response.run)
        raise unavailable("the delegation service closed the stream")
    finally:
        if not keeps_slot:
            turn.child_slots.release()


async def _attach(turn: Turn, work: Task, paths: list[str]) -> None:
    if paths:
        turn.require_tool("files_read")
        opener = attachments.opener(turn.equipment.workspace.files, turn.who, turn.agent)
        work.attached.CopyFrom(await attachments.gather((Attachment(path=path) for path in paths), opener))


async def _free_slot_at_end(slots: asyncio.Semaphore, responses: AsyncGenerator[DelegateResponse, None]) -> None:
    with suppress(CoterieError):
        async with aclosing(responses):
            async for _ in responses:
                pass
    slots.release()


def _status(child: Run) -> str:
    status = names.words(RunStatus.DESCRIPTOR)[child.status]
    return f"{child.agent}, run {child.id}: {status}, {tokens(child.tree_usage)} tokens"


@tool(idempotent=True, tailor=_with_colleagues)
async def delegation_status(turn: Turn, call: ToolCall, run: ChildName = "") -> str:
    """See how far a task that you delegated is, or the latest ones. An answer comes by itself, not through this."""
    named = [run] if run else list(turn.session.state.children)[-edges.NAMED :]
    lines = []
    for each in named:
        with suppress(*[] if run else [Refusal]):
            lines.append(_status(await _child(turn, each)))
    return "\n".join(lines) or "You have delegated nothing."


@tool(idempotent=True, tailor=_with_colleagues)
async def delegation_cancel(turn: Turn, call: ToolCall, run: ChildName) -> str:
    """Stop a task that you delegated, and all that it delegated in turn."""
    child = await _child(turn, run)
    return _status(await turn.equipment.delegator.recall(child.id) or child)


@tool(idempotent=True, tailor=lambda turn, offer: offer if len(_some_colleagues(turn)) > edges.NAMED else None)
async def delegation_colleagues(turn: Turn, call: ToolCall, words: str) -> str:
    """Find colleagues whose name, place or description has all of these words."""
    lines = map(team.line_for, edges.colleagues(turn.equipment.directory, turn.who, turn.agent))
    found = (line for line in lines if all(word in line.lower() for word in words.lower().split()))
    return "\n".join(islice(found, edges.NAMED)) or "Nobody matches."


@tool(
    idempotent=True, tailor=lambda turn, offer: offer if turn.state.run.parent and not turn.state.run.meeting else None
)
async def delegation_return(turn: Turn, call: ToolCall, path: str) -> Outcome:
    """Return one of your files, with your answer, to the colleague who gave you this task."""
    files = turn.equipment.workspace.files
    if not (file := as_staged(turn, await files.current(turn.who, turn.agent, Action.READ, path))).digest:
        raise await files.absence(turn.who, turn.agent, path)
    if len(turn.state.run.files) >= limits.ATTACHMENTS:
        raise invalid(f"a run may return {limits.ATTACHMENTS} files")
    turn.touch(file)
    return Outcome(f"{file.path} goes with your answer.", marks=Marks(files=[file]))


@tool(idempotent=True, changes=True, tailor=_with_colleagues)
async def delegation_fetch(
    turn: Turn,
    call: ToolCall,
    run: ChildName,
    path: str,
    save_as: Annotated[str, Meta(description="Keep it among your own files, instead of reading it.")] = "",
    offset: Annotated[int, Meta(ge=0)] = 0,
) -> Outcome:
    """Read or keep a file that a colleague returned."""
    child, files = await _child(turn, run), turn.equipment.workspace.files
    if (file := next((file for file in reversed(child.files) if file.path == path), None)) is None:
        raise not_found(f"that run returned: {', '.join(file.path for file in child.files) or 'no files'}")
    turn.session.state.personal_data |= child.saw_personal_data
    if not save_as:
        return Outcome(await part_of(turn, file, offset))

    async def plan() -> Plan:
        turn.require_tool("files_write")
        stored = await files.current(turn.who, turn.agent, Action.WRITE, save_as)
        await files.check(copy := File(path=stored.path, digest=file.digest, size=file.size))
        return turn.agent.id, [(stored, copy)]

    return await change(turn, call, plan)
