"""The `meetings` group, and the tools of a turn in a meeting. Each of those ends the turn."""

from collections.abc import Callable, Mapping
from contextlib import aclosing
from itertools import islice
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from coterie import edges, limits, names
from coterie.errors import invalid, unavailable
from coterie.internal.v1.convening_pb2 import ConveneRequest, Minutes
from coterie.internal.v1.tasks_pb2 import Marks, Seating
from coterie.runs import is_final
from coterie.v1.meetings_pb2 import MEETING_FORMAT_FACILITATED, MEETING_FORMAT_ROUND_ROBIN, StartMeetingRequest
from coterie.v1.runs_pb2 import Child, MeetingMove, Run, ToolCall
from coterie_runner.providers.interface import ToolOffer
from coterie_runner.tools.delegation import origin
from coterie_runner.tools.tool import Outcome, tool
from coterie_runner.turn import Turn

Name = Annotated[str, Meta(max_length=200)]
Points = Annotated[list[Annotated[str, Meta(max_length=2000)]], Meta(max_length=100)]


def _with_names(offer: ToolOffer, field: str, allowed: list[str]) -> ToolOffer:
    """The schema asks for a list of these. One name by itself is taken too."""
    schema = msgspec.json.decode(offer.schema)
    choices = {"enum": allowed} if len(allowed) <= edges.NAMED else {}
    schema["properties"][field] = {"type": "array", "items": {"type": "string", **choices}}
    return ToolOffer(offer.name, offer.description, msgspec.json.encode(schema))


def _listed(given: list[str] | str) -> list[str]:
    found = given.split(",") if isinstance(given, str) else given
    if len(found) > limits.PARTICIPANTS:
        raise invalid(f"a meeting may have {limits.PARTICIPANTS} participants")
    return [names.canonical(name) for name in found if name.strip()]


def _name_guests(turn: Turn, offer: ToolOffer) -> ToolOffer | None:
    some = islice(edges.guests(turn.equipment.directory, turn.who, turn.agent), edges.NAMED + 1)
    allowed = [] if turn.state.run.meeting else [agent.spec.name for agent in some]
    return _with_names(offer, "participants", allowed) if allowed else None


def _outcome(minutes: Minutes) -> Outcome:
    meeting = minutes.meeting
    sections = (("Decisions", meeting.decisions), ("Action items", meeting.action_items))
    lists = "".join(f"\n\n{title}:" + "".join(f"\n- {item}" for item in items) for title, items in sections if items)
    whole = Run(tree_usage=meeting.usage, proposals=meeting.proposals, saw_personal_data=minutes.origin.personal_data)
    return Outcome(meeting.summary + lists, child=whole)


async def _adjourn(turn: Turn, call: ToolCall, arguments: Mapping[str, Any]) -> Outcome:
    return _outcome(await turn.equipment.delegator.adjourn(turn.effect_id(call)))


@tool(idempotent=True, tailor=_name_guests, stop=_adjourn)
async def meeting_start(
    turn: Turn,
    call: ToolCall,
    topic: Annotated[str, Meta(description="All that they need: they see nothing of this conversation.")],
    participants: list[Name] | str,
    facilitator: Annotated[Name, Meta(description="Leave it out to lead the meeting yourself.")] = "",
    round_robin: bool = False,
    max_turns: Annotated[int, Meta(ge=0, le=limits.MAX_TURNS)] = 0,
) -> Outcome:
    """Hold a meeting with colleagues, and get its summary, decisions and action items."""
    run, directory, source = turn.state.run, turn.equipment.directory, origin(turn)
    if run.meeting:
        raise invalid("a meeting cannot be convened from inside another")
    start = StartMeetingRequest(
        facilitator=names.canonical(facilitator) or run.agent,
        participants=_listed(participants),
        topic=topic,
        format=MEETING_FORMAT_ROUND_ROBIN if round_robin else MEETING_FORMAT_FACILITATED,
        test=run.test,
        max_turns=max_turns,
    )
    for guest in {start.facilitator, *start.participants} - {run.agent} if call.id not in turn.state.children else ():
        edges.require(directory, edges.decide_invitation(directory, turn.who, source.chain, guest), guest)
    request = ConveneRequest(id=turn.effect_id(call), start=start, origin=source)
    async with aclosing(turn.equipment.delegator.convene(request)) as responses:
        async for response in responses:
            if call.id not in turn.state.children:
                turn.record(child=Child(meeting=request.id, agent=start.facilitator, call_id=call.id))
            if is_final(response.minutes.meeting.status):
                return _outcome(response.minutes)
    raise unavailable("the meetings service closed the stream")


def _when(fits: Callable[[Seating], object]) -> Callable[[Turn, ToolOffer], ToolOffer | None]:
    def tailor(turn: Turn, offer: ToolOffer) -> ToolOffer | None:
        seating = turn.state.accepted.seating
        if not (seating.meeting and fits(seating)):
            return None
        return _with_names(offer, "to", list(seating.present)) if offer.name == "meeting_direct" else offer

    return tailor


def _move(turn: Turn, move: MeetingMove, *, chairs: bool) -> Outcome:
    seating = turn.state.accepted.seating
    if not seating.meeting or seating.chairs != chairs:
        raise invalid(f"only {'the facilitator of' if chairs else 'a participant in'} a meeting can call this")
    return Outcome("Done.", marks=Marks(move=move))


@tool(idempotent=True, tailor=_when(lambda seating: seating.present))
async def meeting_direct(turn: Turn, call: ToolCall, to: list[Name] | str) -> Outcome:
    """Give the floor. Several speakers answer at the same time. Write what you ask of them in the same message."""
    return _move(turn, MeetingMove(floor=_listed(to)), chairs=True)


@tool(idempotent=True, tailor=_when(lambda seating: seating.chairs))
async def meeting_end(
    turn: Turn,
    call: ToolCall,
    summary: str,
    decisions: Points = [],  # noqa: B006
    action_items: Annotated[Points, Meta(description="Each with its owner.")] = [],  # noqa: B006
) -> Outcome:
    """End the meeting."""
    return _move(turn, MeetingMove(summary=summary, decisions=decisions, action_items=action_items), chairs=True)


@tool(idempotent=True, tailor=_when(lambda seating: not seating.chairs))
async def meeting_leave(turn: Turn, call: ToolCall) -> Outcome:
    """Leave the meeting. Write your last words in the same message."""
    return _move(turn, MeetingMove(leave=True), chairs=False)
