"""Each change to an agent is a new revision, and the earlier ones are kept."""

from coterie import times
from coterie.directory import Directory
from coterie.v1.agents_pb2 import Agent
from coterie.v1.people_pb2 import User

_NEWEST_FIRST = 10**9


def history_prefix(agent: Agent) -> str:
    return f"revisions/{agent.id}/"


def revise(directory: Directory, agent: Agent, author: User) -> dict[str, bytes | None]:
    """Makes `agent` its next revision, and returns the writes that store it."""
    agent.revision += 1
    agent.updated_by = author.name
    agent.updated_at.CopyFrom(times.now())
    value = agent.SerializeToString()
    return {
        directory.agents.key(agent.spec.name): value,
        f"{history_prefix(agent)}{_NEWEST_FIRST - agent.revision:09}": value,
    }
