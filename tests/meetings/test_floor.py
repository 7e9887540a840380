"""Turn-taking, by transcript.

A scenario's first line has the meeting's settings. A line that starts with `>` is an event, and the lines below it are
what follows. `REWRITE=1 pytest tests/meetings` writes those anew, so that a change in behaviour can be read as a diff.
"""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coterie.internal.v1.convening_pb2 import Minutes
from coterie.runs import is_final
from coterie.v1.meetings_pb2 import Meeting
from coterie.v1.runs_pb2 import Run
from coterie_meetings import floor

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


def convene(participants="a,b,c", format="facilitated", turns=30, tokens=1000):
    meeting = Meeting(
        facilitator="chair",
        participants=participants.split(","),
        format=f"MEETING_FORMAT_{format.upper()}",
        max_turns=int(turns),
        max_tokens=int(tokens),
    )
    floor.begin(minutes := Minutes(meeting=meeting))
    return minutes


def happen(minutes, event):
    who, verb, rest = [*event.split(" ", 2), ""][:3]
    if who == "convener":
        return (
            floor.person_spoke(minutes, who, rest)
            if verb == "says"
            else floor.end(minutes, rest, cancel=verb == "cancels")
        )
    cue = next(cue for cue in minutes.cues if cue.agent == who)
    run = {
        "says": lambda: Run(output=rest),
        "directs": lambda: Run(move={"floor": rest.split(",")}),
        "leaves": lambda: Run(move={"leave": True}),
        "sums": lambda: Run(move={"summary": rest}),
        "spends": lambda: Run(output="much", tree_usage={"input_tokens": int(rest)}),
        "fails": lambda: Run(status="RUN_STATUS_FAILED", error=rest),
        "stops": lambda: Run(status="RUN_STATUS_CANCELLED"),
    }[verb]()
    run.status = run.status or Run(status="RUN_STATUS_COMPLETED").status
    return floor.agent_spoke(minutes, cue.number, run)


def consequences(minutes, before):
    meeting = minutes.meeting
    yield from (
        f"note: {turn.text}" for turn in meeting.turns[len(before.meeting.turns) :] if not (turn.agent or turn.person)
    )
    for cue in (cue for cue in minutes.cues if cue not in before.cues):
        heard = [
            turn.agent or turn.person or "note"
            for turn in meeting.turns[cue.since : cue.until]
            if turn.agent != cue.agent
        ]
        what = "stop" if cue.cancelled else "close" if cue.closing else "floor"
        yield f"{what}: {cue.agent}" + (f", who hears {' '.join(heard)}" if heard and not cue.cancelled else "")
    if is_final(meeting.status):
        yield f"ended, as {meeting.ending}: {meeting.summary!r}"


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    head, *lines = path.read_text().splitlines()
    minutes = convene(**dict(setting.split("=") for setting in head.split()))
    transcript = [head, *consequences(minutes, Minutes())]
    for event in (line for line in lines if line.startswith("> ")):
        before = Minutes.FromString(minutes.SerializeToString())
        happen(minutes, event[2:])
        transcript += [event, *consequences(minutes, before)]
    if os.environ.get("REWRITE"):
        path.write_text("\n".join(transcript) + "\n")
    assert transcript == path.read_text().splitlines() and is_final(minutes.meeting.status)


@given(st.randoms(use_true_random=False), st.sampled_from(["facilitated", "round_robin"]), st.integers(3, 12))
def test_whatever_happens_a_meeting_ends_within_its_limit_with_a_summary(chance, format, turns):
    minutes = convene(format=format, turns=turns)
    deeds = [
        "says x",
        "says",
        "directs a,b,c",
        "directs nobody",
        "directs chair,b",
        "leaves",
        "spends 300",
        "fails no",
        "sums",
    ]
    for _ in range(100):
        if is_final(minutes.meeting.status):
            break
        assert minutes.cues and not {cue.agent for cue in minutes.cues} & set(minutes.gone)
        if chance.random() < 0.1:
            happen(minutes, chance.choice(["convener says hello", "convener ends enough", "convener cancels stop"]))
        cue = chance.choice(minutes.cues)
        happen(minutes, f"{cue.agent} {'stops' if cue.cancelled else chance.choice(deeds)}")
    assert is_final(minutes.meeting.status) and minutes.meeting.summary and not minutes.cues
    assert sum(bool(turn.agent) for turn in minutes.meeting.turns) <= turns
