"""A large organization, and the time that commands and changes take in it."""

import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.contenders import Server, write_agent
from coterie.client import Client
from coterie.v1.agents_pb2 import GetAgentRequest, UpdateAgentRequest
from coterie.v1.teams_pb2 import ListEdgesRequest

# The level of each seat in a department.
SEATS = ["head"] + ["lead"] * 9 + ["member"] * 90
MOVES = 20
PATIENCE_SECONDS = 60


def _agent(department: int, seat: int) -> str:
    return f"agent-{department}-{seat}"


def _place(folder: Path, department: int, seat: int, **settings: object) -> None:
    place = {"department": f"department-{department}", "level": SEATS[seat]}
    write_agent(folder, _agent(department, seat), **{"tools": ["delegation"], **place, **settings})


def _write(folder: Path, departments: int) -> None:
    for department in range(departments):
        for seat in range(len(SEATS)):
            _place(folder, department, seat)
    _place(folder, 0, 0, delegates_to=[_agent(department, 0) for department in range(1, departments)])
    specs = {f"department-{number}": {"levels": list(dict.fromkeys(SEATS))} for number in range(departments)}
    (folder / "org.yaml").write_text(yaml.safe_dump({"departments": specs}))


def time_commands(server: Server, scratch: Path, departments: int) -> Iterator[tuple[str, float]]:
    """Apply the organization, and yield the seconds of that and of other commands."""
    folder, last = scratch / "organization", _agent(departments - 1, len(SEATS) - 1)

    def timed(*arguments: str | Path, shows: str = "") -> float:
        started = time.perf_counter()
        printed = server.command(*arguments)
        seconds = time.perf_counter() - started
        if shows not in printed:
            raise RuntimeError(f"`coterie {arguments[0]}` did not show {shows}: {printed[:300]!r}")
        return seconds

    _write(folder, departments)
    yield "`apply`, the first", timed("apply", folder)
    _place(folder, departments - 1, len(SEATS) - 1, level="lead")
    yield "`diff`, one agent moved", timed("diff", folder, shows=last)
    yield "`apply`, one agent moved", timed("apply", folder, shows=last)
    yield "`export`", timed("export", scratch / "exported")
    yield "`map --json`", timed("map", "--json", shows=last)
    yield "`reach`, of the top agent", timed("reach", _agent(0, 0), shows=last)
    yield "`agents list --json`", timed("agents", "list", "--json", shows=last)
    yield "`status`", timed("status")


def time_moves(server: Server, departments: int) -> list[float]:
    with Client(server.url, server.token) as client:
        return [_promote(client, move % departments, SEATS.index("member") + move) for move in range(MOVES)]


def _promote(client: Client, department: int, seat: int) -> float:
    """The seconds from making a member a lead until the head of its department has an edge to it."""
    name, of_head = _agent(department, seat), ListEdgesRequest(agent=_agent(department, 0), page_size=1000)

    def shown() -> bool:
        return any(edge.to == name for edge in client.teams.list_edges(of_head).edges)

    if shown():
        raise RuntimeError(f"the edge to {name} was there before the move")
    spec = client.agents.get_agent(GetAgentRequest(name=name)).agent.spec
    spec.level = "lead"
    started = time.perf_counter()
    client.agents.update_agent(UpdateAgentRequest(spec=spec))
    while not shown():
        if time.perf_counter() - started > PATIENCE_SECONDS:
            raise RuntimeError(f"the edge to {name} did not show in {PATIENCE_SECONDS} s")
    return time.perf_counter() - started
