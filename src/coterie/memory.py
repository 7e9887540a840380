"""Where the tiers of memory are kept. An entry is stored as a file, so it has versions and proposals like one."""

from coterie import limits, names
from coterie.errors import invalid
from coterie.fences import plain_lines
from coterie.v1.agents_pb2 import Agent
from coterie.v1.memory_pb2 import MEMORY_SCOPE_AGENT, MEMORY_SCOPE_PERSONAL, MemoryScope
from coterie.v1.people_pb2 import User

SCOPES = names.words(MemoryScope.DESCRIPTOR)


def agent_tier(agent: Agent) -> str:
    """Retiring gives the agent a new tier, so the old one is out of reach even before it is erased."""
    return f"memory:{agent.id}:{agent.retirements}"


def tier(scope: MemoryScope.ValueType, user: User, agent: Agent | None) -> str:
    """The owner of a tier's files."""
    if scope == MEMORY_SCOPE_AGENT:
        assert agent is not None
        return agent_tier(agent)
    return f"memory:{user.id}" if scope == MEMORY_SCOPE_PERSONAL else "memory:organization"


def folder(scope: MemoryScope.ValueType) -> str:
    return f"memory/{SCOPES[scope]}"


def path_of(scope: MemoryScope.ValueType, key: str) -> str:
    key = " ".join(names.canonical(key).split())
    if not (key and key.isprintable() and len(key) <= limits.MEMORY_KEY_CHARS):
        raise invalid(f"a key is one line of 1 to {limits.MEMORY_KEY_CHARS} characters")
    return f"{folder(scope)}/{key}"


def key_of(path: str) -> str:
    return path.split("/", 2)[2]


def content_of(text: str) -> bytes:
    content = plain_lines(text).strip().encode()
    if not content or len(content) > limits.MEMORY_BYTES or b"\0" in content:
        raise invalid(f"an entry of memory is plain text of 1 byte to {limits.size(limits.MEMORY_BYTES)}")
    return content
