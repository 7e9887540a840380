"""The work that every contender does, and the clients that ask for it. The peers import this too."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

PERSONA = ("You keep the launch plan of a small company, and you answer briefly and with care. " * 25)[:2047] + "."
FILES = {f"knowledge/{name}.md": f"One line of the {name} notes. " * 40 + "End." for name in ("plan", "risks", "dates")}
COLLEAGUES = ("design", "finance", "legal")
TASK = "Report on your part."
ANSWER_DELTAS, REPORT_DELTAS = 200, 100
ANSWER = " ".join(f"word{i}" for i in range(ANSWER_DELTAS))
REPORT = " ".join(f"part{i}" for i in range(REPORT_DELTAS))

# Each agent, with the one group of tools that it has.
AGENTS: dict[str, str | None] = {"talker": None, "reader": "files", "lead": "delegation", **dict.fromkeys(COLLEAGUES)}

# The first speaker of a meeting is its facilitator.
SPEAKERS = ("chair", "design", "finance", "legal", "sales")
TOPIC, MEETING_TURNS = "Do we launch in March?", 20
# The agents of a run tree, from its top down. A task is SPLIT and then the fan-out of each level that is left.
TIERS = ("director", "manager", "senior", "junior")
SPLIT = "Split this among:"

# Runs an agent on a prompt in a new session, and returns the text that it streamed.
Turn = Callable[[str, str], Awaitable[str]]


@dataclass(frozen=True)
class Workload:
    agent: str
    prompt: str
    model_calls: int
    turns: int
    clients: int = 32
    pace: float = 0.0


WORKLOADS = {
    "chat": Workload("talker", "Say where we stand.", model_calls=1, turns=640),
    "tools": Workload("reader", "Read the notes.", model_calls=len(FILES) + 1, turns=320),
    "delegation": Workload("lead", "Ask your colleagues.", model_calls=len(COLLEAGUES) + 2, turns=160),
    "paced": Workload("talker", "Take your time.", model_calls=1, turns=200, clients=100, pace=0.02),
}


def last_word(said: list[str]) -> str:
    """The end of a meeting, once every turn of it has been checked."""
    if said != [ANSWER] * MEETING_TURNS:
        raise RuntimeError(f"a meeting had the wrong turns: {[text[:80] for text in said]}")
    return said[-1]


async def drive(turn: Turn, workload: Workload, turns: int) -> float:
    """Share the turns among the workload's clients, check each answer, and return the seconds taken."""
    remaining = iter(range(turns))

    async def client() -> None:
        for _ in remaining:
            text = await turn(workload.agent, workload.prompt)
            if text != ANSWER:
                raise RuntimeError(f"{workload.agent} gave a wrong answer of {len(text)} characters: {text[:300]!r}")

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(workload.clients)))
    return time.perf_counter() - started
