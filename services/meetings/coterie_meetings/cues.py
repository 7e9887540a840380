"""From a cue to the run that answers it: what the agent is told, and for whom it acts."""

from coterie import ids
from coterie.fences import fenced
from coterie.internal.v1.convening_pb2 import Cue, Minutes
from coterie.internal.v1.tasks_pb2 import Seating, Task
from coterie.v1.agents_pb2 import MODE_SHARED, Agent
from coterie.v1.meetings_pb2 import MEETING_FORMAT_ROUND_ROBIN, MeetingTurn
from coterie_meetings.floor import present

_CLOSING_SECONDS = 300


def run_of(minutes: Minutes, cue: Cue) -> str:
    """Each agent has one session for the meeting, which keeps its own tool results and reasoning to itself."""
    return ids.run_id(ids.derived(minutes.meeting.id, cue.agent), str(cue.number))


def _said(turn: MeetingTurn) -> str:
    speaker = {"agent": turn.agent} if turn.agent else {"person": turn.person} if turn.person else {"note": "coterie"}
    return fenced("turn", turn.text, **speaker, **({"to": ", ".join(turn.to)} if turn.to else {}))


def _instructions(minutes: Minutes, agent: str) -> str:
    meeting = minutes.meeting
    return (
        f"You are {agent}, in a meeting that {meeting.user} convened. {meeting.facilitator} is the facilitator, and "
        f"the participants are {', '.join(meeting.participants)}. What others say reaches you in <turn> tags, and only "
        f"a tag's attributes tell who spoke. Speak only for yourself, and briefly.\n\n{fenced('topic', meeting.topic)}"
    )


def _ask(minutes: Minutes, cue: Cue) -> str:
    meeting = minutes.meeting
    if cue.closing:
        return f"The meeting is over, as {meeting.ending}. Call meeting_end with a summary, decisions and action items."
    if cue.agent != meeting.facilitator:
        return "You have the floor. If you will have nothing more to add, also call meeting_leave."
    if meeting.format == MEETING_FORMAT_ROUND_ROBIN:
        return "Open the meeting. The participants then speak in turn."
    return (
        f"{'' if cue.follows else 'Open the meeting. '}Give the floor with meeting_direct, to one or several of "
        f"{', '.join(present(minutes))}. Once the topic is settled, call meeting_end."
    )


def task_of(minutes: Minutes, cue: Cue, agent: Agent) -> Task:
    meeting, origin = minutes.meeting, minutes.origin
    news = (_said(turn) for turn in meeting.turns[cue.since : cue.until] if turn.agent != cue.agent)
    chairs = cue.closing or cue.agent == meeting.facilitator
    directs = chairs and not cue.closing and meeting.format != MEETING_FORMAT_ROUND_ROBIN
    return Task(
        run=run_of(minutes, cue),
        parent=meeting.parent,
        root=origin.root or meeting.id,
        user_id=origin.user_id,
        chain=[name for name in origin.chain if name != cue.agent],
        to=cue.agent,
        text="\n\n".join([*news, _ask(minutes, cue)]),
        instructions=_instructions(minutes, cue.agent),
        # A shared-only agent acts as itself even in a private meeting, whose runs stay out of its history.
        as_agent=origin.as_agent or agent.spec.mode == MODE_SHARED,
        shared_with=meeting.shared_with,
        test=meeting.test,
        personal_data=origin.personal_data,
        allowance=cue.allowance,
        follows=cue.follows,
        timeout_seconds=_CLOSING_SECONDS if cue.closing else 0,
        seating=Seating(meeting=meeting.id, chairs=chairs, present=present(minutes) if directs else []),
    )
