"""`meet` and `meetings`."""

from itertools import islice
from typing import Any

import click

from coterie import ids
from coterie.client import Client
from coterie.v1 import meetings_pb2 as pb
from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED
from coterie_app.cli.live import describe_proposal, describe_usage
from coterie_app.cli.output import json_option, limit_option, note, pages, plain, show, show_table

_id_argument = click.argument("meeting", metavar="ID")


def _described(meeting: pb.Meeting) -> dict[str, Any]:
    """`turns` has what was said, and `notes` what Coterie remarked."""
    about = plain(meeting)
    said = [turn for turn in about["turns"] if turn["agent"] or turn["person"]]
    return about | {"turns": said, "notes": [turn.text for turn in meeting.turns if not (turn.agent or turn.person)]}


def _turn(turn: pb.MeetingTurn) -> str:
    if not (turn.agent or turn.person):
        return f"[{turn.text}]\n"
    speaker = turn.agent or f"{turn.person} (in person)"
    # Indented, so that nobody's text can pass for the start of another's turn.
    body = "".join(f"  {line}\n" for line in turn.text.splitlines())
    return f"{speaker}{' to ' if turn.to else ''}{', '.join(turn.to)}:\n{body}" if body or turn.to else ""


def _conclusion(meeting: pb.Meeting) -> str:
    sections = (("Decisions", meeting.decisions), ("Action items", meeting.action_items))
    lists = "".join(f"\n\n{title}" + "".join(f"\n- {item}" for item in items) for title, items in sections if items)
    return f"Summary ({meeting.ending})\n{meeting.summary}{lists}" if meeting.summary else "It is still going."


def _attend(client: Client, meeting: str, as_json: bool, *, ends_it: bool) -> None:
    shown = 0
    while True:
        try:
            for update in client.meeting_updates(meeting, after=shown):
                for turn in update.turns:
                    shown += 1
                    if not as_json:
                        show(False, None, _turn(turn))
                    elif not (turn.agent or turn.person):
                        note(turn.text)
            break
        except KeyboardInterrupt:
            if not ends_it:
                raise
            ends_it = False
            note("Ending the meeting. The summary follows.")
            client.meetings.end_meeting(pb.EndMeetingRequest(id=meeting))
    ended = client.meetings.get_meeting(pb.GetMeetingRequest(id=meeting)).meeting
    show(as_json, _described(ended), _conclusion(ended))
    if not as_json:
        for proposal in ended.proposals:
            note(f"{describe_proposal(proposal)} ({proposal.agent})")
        note(f"[meeting {ended.id}: {describe_usage(ended.usage)}]")
    held = any(turn.agent for turn in ended.turns)
    if not held:
        note(f"coterie: no agent could speak. {ended.turns[0].text if ended.turns else ended.summary}")
    click.get_current_context().exit(not (held and ended.status == RUN_STATUS_COMPLETED))


@click.command()
@click.argument("topic")
@click.option("--facilitator", required=True, metavar="AGENT")
@click.option("--with", "guests", required=True, multiple=True, metavar="AGENT,AGENT", help="The participants.")
@click.option("--round-robin", is_flag=True, help="They speak in turn; the facilitator only opens and closes.")
@click.option("--shared", is_flag=True, help="Others may watch and speak, and the agents use shared data only.")
@click.option("--test", is_flag=True, help="Write nothing.")
@click.option("--max-turns", type=click.IntRange(1, 10**6), help="[default: 30]")
@click.option("--max-seconds", type=click.IntRange(1, 10**9), help="[default: 3600]")
@click.option("--max-tokens", type=click.IntRange(1, 10**15), help="[default: the budget of a run tree]")
@click.option("--detach", is_flag=True, help="Print the meeting's id once it is stored, and leave.")
@json_option
def meet(guests: tuple[str, ...], round_robin: bool, detach: bool, as_json: bool, **settings: Any) -> None:
    """Bring agents into one conversation about TOPIC. Ctrl-C ends it, with a summary."""
    client = Client()
    request = pb.StartMeetingRequest(
        participants=[name for given in guests for name in given.split(",") if name.strip()],
        format=pb.MEETING_FORMAT_ROUND_ROBIN if round_robin else pb.MEETING_FORMAT_FACILITATED,
        request_id=ids.fresh(),
        **settings,
    )
    meeting = client.meetings.start_meeting(request).meeting
    if detach:
        return show(as_json, _described(meeting), meeting.id)
    if not as_json:
        note(f"[to speak: coterie meetings say {meeting.id} TEXT]")
    return _attend(client, meeting.id, as_json, ends_it=True)


@click.group()
def meetings() -> None:
    """List, watch, speak in and end meetings."""


@meetings.command("list")
@limit_option
@json_option
def list_(limit: int | None, as_json: bool) -> None:
    """List your meetings and the shared ones that you may see, the newest first."""
    found = (m for page in pages(Client().meetings.list_meetings, pb.ListMeetingsRequest()) for m in page.meetings)
    show_table(
        as_json, map(plain, islice(found, limit)), ("id", "status", "user", "facilitator", "topic"), "No meetings."
    )


@meetings.command("show")
@_id_argument
@json_option
def show_(meeting: str, as_json: bool) -> None:
    """Print what has been said, and the summary."""
    found = Client().meetings.get_meeting(pb.GetMeetingRequest(id=meeting.strip())).meeting
    show(as_json, _described(found), "\n".join([*filter(None, map(_turn, found.turns)), _conclusion(found)]))


@meetings.command()
@_id_argument
@json_option
def watch(meeting: str, as_json: bool) -> None:
    """Follow a meeting from its start to its end."""
    _attend(Client(), meeting.strip(), as_json, ends_it=False)


@meetings.command()
@_id_argument
@click.argument("text")
@json_option
def say(meeting: str, text: str, as_json: bool) -> None:
    """Speak. Each agent hears it at its next turn."""
    Client().meetings.speak_in_meeting(pb.SpeakInMeetingRequest(id=meeting.strip(), text=text, request_id=ids.fresh()))
    show(as_json, {"id": meeting}, "")


@meetings.command()
@_id_argument
@json_option
def end(meeting: str, as_json: bool) -> None:
    """End a meeting that you convened, and print its summary."""
    client = Client()
    client.meetings.end_meeting(pb.EndMeetingRequest(id=meeting.strip()))
    *_, ended = client.meeting_updates(meeting.strip())
    whole = client.meetings.get_meeting(pb.GetMeetingRequest(id=ended.id)).meeting
    show(as_json, _described(whole), _conclusion(whole))
