"""Turn-taking: a pure state machine. An event changes the minutes, whose cues then say who is to speak.

tests/meetings/scenarios has its transcripts.
"""

from coterie import limits, names
from coterie.internal.v1.convening_pb2 import Cue, Minutes
from coterie.runs import add_usage, tokens
from coterie.v1.meetings_pb2 import MEETING_FORMAT_ROUND_ROBIN
from coterie.v1.runs_pb2 import RUN_STATUS_CANCELLED, RUN_STATUS_COMPLETED, MeetingMove, Run

# This share of the tokens is kept for the summary.
_CLOSING_SHARE = 0.2
_QUOTED_CHARS = 300
_LISTED_PROPOSALS = 100


def present(minutes: Minutes) -> list[str]:
    return [name for name in minutes.meeting.participants if name not in minutes.gone]


def begin(minutes: Minutes) -> None:
    _cue(minutes, [minutes.meeting.facilitator])


def person_spoke(minutes: Minutes, person: str, text: str) -> None:
    minutes.meeting.turns.add(person=person, text=text)


def agent_asked(minutes: Minutes, agent: str, proposal: str) -> None:
    text = f"{agent} waits for {minutes.meeting.user} to decide: coterie proposals show {proposal}"
    if all(turn.text != text for turn in minutes.meeting.turns):
        _note(minutes, text)


def end(minutes: Minutes, why: str, *, cancel: bool = False) -> None:
    """Stops whoever has the floor. The summary follows, and with `cancel` no agent writes it."""
    minutes.meeting.ending = minutes.meeting.ending or why
    minutes.cancelled |= cancel
    for cue in minutes.cues:
        cue.cancelled |= cancel or not cue.closing


def agent_spoke(minutes: Minutes, number: int, run: Run) -> None:
    """The run of a cue has ended. A repeat changes nothing."""
    index = next((index for index, cue in enumerate(minutes.cues) if cue.number == number), None)
    if index is None:
        return None
    cue, meeting, move = minutes.cues.pop(index), minutes.meeting, run.move
    add_usage(meeting.usage, run.tree_usage)
    minutes.origin.personal_data |= run.saw_personal_data
    meeting.proposals.extend(run.proposals[: max(_LISTED_PROPOSALS - len(meeting.proposals), 0)])
    named: list[str] = []
    if run.status == RUN_STATUS_COMPLETED:
        text = _cut(run.output)
        if cue.closing or (move.HasField("summary") and cue.agent == meeting.facilitator):
            meeting.turns.add(agent=cue.agent, text=text, run=run.id)
            meeting.ending = meeting.ending or f"{cue.agent} ended it"
            return _finish(minutes, move, text)
        given = dict.fromkeys(map(names.canonical, move.floor)) if cue.agent == meeting.facilitator else {}
        named = [name for name in given if name in present(minutes)]
        meeting.turns.add(agent=cue.agent, text=text, to=named, run=run.id)
        if len(named) < len(given):
            _note(minutes, f"{cue.agent} gave the floor to someone who is not here.")
        if move.leave and cue.agent != meeting.facilitator:
            _drop(minutes, cue.agent, "has left")
    elif run.over_budget and not cue.closing and tokens(run.tree_usage) >= cue.allowance:
        end(minutes, "it reached its token limit")
    elif not cue.cancelled:
        _drop(minutes, cue.agent, f"could not speak, and the meeting goes on without them: {run.error}")
    if not minutes.cues:
        _go_on(minutes, cue.agent, named)
    return None


def _cut(text: str) -> str:
    return text if len(text) <= limits.TURN_CHARS else text[: limits.TURN_CHARS] + "\n[The rest was cut.]"


def _note(minutes: Minutes, text: str) -> None:
    minutes.meeting.turns.add(text=text)


def _drop(minutes: Minutes, agent: str, why: str) -> None:
    minutes.gone.append(agent)
    _note(minutes, f"{agent} {why.rstrip('.')}.")


def _tokens_left(minutes: Minutes) -> int:
    return minutes.meeting.max_tokens - tokens(minutes.meeting.usage)


def _spare_tokens(minutes: Minutes) -> int:
    return _tokens_left(minutes) - int(minutes.meeting.max_tokens * _CLOSING_SHARE)


def _go_on(minutes: Minutes, spoke_last: str, named: list[str]) -> None:
    meeting, here = minutes.meeting, present(minutes)
    chaired = meeting.facilitator not in minutes.gone
    # One turn is kept for the summary.
    room = meeting.max_turns - 1 - minutes.cued
    if room <= 0:
        end(minutes, f"it reached its limit of {meeting.max_turns} turns")
    elif _spare_tokens(minutes) <= 0:
        end(minutes, "it reached its token limit")
    elif not here:
        end(minutes, "no participant is left")
    elif not chaired and all(name in minutes.heard for name in here):
        end(minutes, "it lost its facilitator")
    if meeting.ending:
        writers = [meeting.facilitator] if chaired else here
        if writers and not minutes.cancelled and _tokens_left(minutes) > 0:
            _cue(minutes, writers[:1], closing=True)
        else:
            _finish(minutes, MeetingMove(), "")
    elif named:
        _cue(minutes, named[:room])
    elif chaired and spoke_last != meeting.facilitator and meeting.format != MEETING_FORMAT_ROUND_ROBIN:
        _cue(minutes, [meeting.facilitator])
    else:
        order = list(meeting.participants)
        start = order.index(minutes.last_speaker) + 1 if minutes.last_speaker else 0
        _cue(minutes, [next(name for name in order[start:] + order[:start] if name in here)])


def _cue(minutes: Minutes, agents: list[str], *, closing: bool = False) -> None:
    said = len(minutes.meeting.turns)
    allowance = _tokens_left(minutes) if closing else max(_spare_tokens(minutes) // len(agents), 1)
    for agent in agents:
        minutes.cued += 1
        cue = Cue(number=minutes.cued, agent=agent, until=said, closing=closing, allowance=allowance)
        cue.since, cue.follows = minutes.heard.get(agent, 0), agent in minutes.heard
        minutes.cues.append(cue)
        minutes.heard[agent] = said
        if agent != minutes.meeting.facilitator:
            minutes.last_speaker = agent


def _finish(minutes: Minutes, move: MeetingMove, text: str) -> None:
    meeting = minutes.meeting
    meeting.summary = _cut(move.summary.strip() or text.strip()) or _last_words(minutes)
    meeting.decisions.extend(move.decisions)
    meeting.action_items.extend(move.action_items)
    meeting.status = RUN_STATUS_CANCELLED if minutes.cancelled else RUN_STATUS_COMPLETED


def _last_words(minutes: Minutes) -> str:
    last = {
        turn.agent or turn.person: turn.text
        for turn in minutes.meeting.turns
        if turn.text and (turn.agent or turn.person)
    }
    lines = [f"- {speaker}: {' '.join(text.split())[:_QUOTED_CHARS]}" for speaker, text in last.items()]
    head = (
        f"The meeting ended because {minutes.meeting.ending}. No agent summed it up, so it has no recorded decisions."
    )
    return "\n".join([head, *(["The last that each said:"] if lines else []), *lines])
