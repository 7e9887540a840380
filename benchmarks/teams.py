"""Measure a large run tree, a meeting beside AutoGen's, and changes to a large organization."""

import argparse
import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.contenders import Contender, Server, coterie_up, peer, write_agent
from benchmarks.organization import SEATS, time_commands, time_moves
from benchmarks.processes import Worker, worker
from benchmarks.turns import add_shared_options, compare, markdown, positive, some_of
from benchmarks.workloads import MEETING_TURNS, SPEAKERS, SPLIT, TIERS, TOPIC, Workload, drive, last_word
from coterie.client import Client
from coterie.client.aio import AsyncClient
from coterie.v1.meetings_pb2 import MEETING_FORMAT_ROUND_ROBIN, StartMeetingRequest
from coterie.v1.runs_pb2 import RUN_STATUS_COMPLETED, GetRunRequest

AUTOGENS = ("autogen_quiet", "autogen")
# CPU time is counted in ticks of 10 ms, so a round needs several meetings.
MEETINGS_ALONE = 4

Rows = Iterator[tuple[str, str]]


def _contender(server: Server, turn: Callable[[AsyncClient, str, str], Awaitable[str]]) -> Contender:
    async def load(workload: Workload, turns: int) -> float:
        async with AsyncClient(server.url, server.token) as client:
            return await drive(partial(turn, client), workload, turns)

    return Contender([server.pid], lambda workload, turns: asyncio.run(load(workload, turns)))


def tree(server: Server, model: Worker, scratch: Path, options: argparse.Namespace) -> Rows:
    for name, below in zip_longest(TIERS, TIERS[1:]):
        settings = {"tools": ["delegation"], "delegates_to": [below]} if below else {"tools": []}
        write_agent(scratch / "organization", name, **settings)
    server.command("apply", scratch / "organization")
    tops: list[str] = []

    async def grow(client: AsyncClient, agent: str, prompt: str) -> str:
        run = await client.run(agent, prompt)
        tops.append(run.id)
        return run.error or run.output

    *parents, leaves = (options.fan_out**depth for depth in range(len(TIERS)))
    runs, calls = sum(parents) + leaves, 2 * sum(parents) + leaves
    workload = Workload(TIERS[0], f"{SPLIT}{f' {options.fan_out}' * len(parents)}.", calls, turns=1, clients=1)
    sample = compare({"coterie": _contender(server, grow)}, model, workload, options.rounds)["coterie"]
    with Client(server.url, server.token) as client:
        for top in tops:
            found = client.runner.get_run(GetRunRequest(id=top, with_descendants=True))
            statuses = [run.status for run in (found.run, *found.descendants)]
            if statuses != [RUN_STATUS_COMPLETED] * runs:
                completed = statuses.count(RUN_STATUS_COMPLETED)
                raise RuntimeError(f"a tree has {len(statuses)} runs, {completed} of them completed, and not {runs}")
    yield f"{runs:,} runs, {calls:,} model calls", f"{1 / sample.per_second:.2f} s; CPU {sample.cpu_ms / 1000:.2f} s"


async def _meet(client: AsyncClient, facilitator: str, topic: str) -> str:
    request = StartMeetingRequest(
        facilitator=facilitator,
        participants=SPEAKERS[1:],
        topic=topic,
        format=MEETING_FORMAT_ROUND_ROBIN,
        max_turns=MEETING_TURNS,
    )
    updates = client.meeting_updates((await client.meetings.start_meeting(request)).meeting.id)
    return last_word([turn.text async for update in updates for turn in update.turns])


def meeting(server: Server, model: Worker, scratch: Path, options: argparse.Namespace) -> Rows:
    for name in SPEAKERS:
        write_agent(scratch / "organization", name, tools=[])
    server.command("apply", scratch / "organization")
    with ExitStack() as stack:
        peers = {name: stack.enter_context(peer(name, model.greeting, scratch / name)) for name in AUTOGENS}
        contenders = {"coterie": _contender(server, _meet), **peers}
        for clients in dict.fromkeys((options.at_once, 1)):
            workload = Workload(SPEAKERS[0], TOPIC, MEETING_TURNS, max(clients, MEETINGS_ALONE), clients)
            samples = compare(contenders, model, workload, options.rounds)
            for name, sample in samples.items():
                share = (
                    f"; Coterie takes {samples['coterie'].cpu_ms / sample.cpu_ms:.2f} of that" if name in peers else ""
                )
                yield f"{clients} at once, {name}", f"CPU {sample.cpu_ms:.0f} ms a meeting{share}"


def edges(server: Server, model: Worker, scratch: Path, options: argparse.Namespace) -> Rows:
    for command, seconds in time_commands(server, scratch, options.departments):
        yield command, f"{seconds:.2f} s"
    moves = [1000 * seconds for seconds in time_moves(server, options.departments)]
    yield (
        f"a move shows, among {options.departments * len(SEATS):,} agents",
        f"median {median(moves):.1f} ms, worst {max(moves):.1f} ms of {len(moves)}",
    )


PARTS = {"tree": tree, "meeting": meeting, "edges": edges}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.teams", description=__doc__)
    parser.add_argument("--parts", type=some_of(PARTS), default=list(PARTS), help=f"some of {','.join(PARTS)}")
    parser.add_argument("--fan-out", type=positive, default=10, help="children of a run in the tree (default: 10)")
    parser.add_argument("--at-once", type=positive, default=16, help="meetings at once (default: 16)")
    parser.add_argument("--departments", type=positive, default=100, help="of 100 agents each (default: 100)")
    add_shared_options(parser)
    return parser.parse_args()


def main() -> None:
    options, rows = _options(), []
    with worker("the model server", sys.executable, "-m", "benchmarks.model") as model:
        for part in options.parts:
            with (
                TemporaryDirectory(prefix="bench-") as scratch,
                coterie_up(model.greeting, Path(scratch), "openai", options.up) as server,
            ):
                for what, result in PARTS[part](server, model, Path(scratch), options):
                    print(f"{part}, {what}: {result}", file=sys.stderr)
                    rows.append((part, what, result))
    print(f"Trees and meetings are the median of {options.rounds} round(s).\n")
    print(markdown(("part", "what", "result"), rows))


if __name__ == "__main__":
    main()
