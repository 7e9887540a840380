"""The part of a prompt that names an agent's place and its colleagues. It stays small, however many there are."""

from itertools import islice

from coterie import edges
from coterie.access import Principal
from coterie.directory import Directory
from coterie.fences import fenced
from coterie.v1.agents_pb2 import Agent

_DESCRIPTION_CHARS = 100


def line_for(agent: Agent) -> str:
    spec = agent.spec
    place = f" ({spec.level}, {spec.department})" if spec.department else ""
    about = " ".join(spec.description[:_DESCRIPTION_CHARS].split())
    return f"- {spec.name}{place}{': ' if about else ''}{about}"


def with_team(directory: Directory, who: Principal, agent: Agent, notes: str) -> str:
    """Puts the team before the rest of a run's notes."""
    spec = agent.spec
    if not (spec.department or spec.delegates_to):
        return notes
    lines = [f"You are at the level {spec.level} in the department {spec.department}."] if spec.department else []
    if some := list(islice(edges.colleagues(directory, who, agent), edges.NAMED + 1)):
        lines += ["You can delegate to:", *map(line_for, some[: edges.NAMED])]
        lines += ["There are more. delegation_colleagues finds them."] if len(some) > edges.NAMED else []
    return "\n\n".join(filter(None, (fenced("team", "\n".join(lines)) if lines else "", notes)))
