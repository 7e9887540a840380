"""The one gate: pure decisions on what a principal may do with an agent, each with its reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import assert_never

from coterie import paths
from coterie.directory import Directory
from coterie.errors import Code, CoterieError, denied, hidden, not_found
from coterie.names import canonical, did_you_mean, quoted, words
from coterie.v1 import agents_pb2 as pb
from coterie.v1.agents_pb2 import Agent, Role
from coterie.v1.memory_pb2 import MEMORY_SCOPE_AGENT, MEMORY_SCOPE_PERSONAL, MemoryScope
from coterie.v1.people_pb2 import PLATFORM_ROLE_ADMIN, PLATFORM_ROLE_CREATOR, User


@dataclass(frozen=True, slots=True)
class AsAgent:
    """The agent itself, in its shared space. Its sponsor pays, and bounds what it may reach."""

    sponsor: User


Principal = User | AsAgent


class Action(StrEnum):
    SEE = "see"
    CHAT = "chat"
    READ = "read"
    WRITE = "write"
    RECALL = "recall"
    REMEMBER = "remember"
    DELEGATE = "delegate"
    MEET = "meet"
    MANAGE = "manage"


@dataclass(frozen=True, slots=True)
class Decision:
    allowed: bool
    reason: str
    agent: str = ""

    def __bool__(self) -> bool:
        return self.allowed

    def require(self) -> None:
        if not self.allowed:
            raise denied(self.reason, self.agent)


def person(who: Principal) -> User:
    return who.sponsor if isinstance(who, AsAgent) else who


def principal_in_chat(user: User, agent: Agent) -> Principal:
    return AsAgent(user) if agent.spec.mode == pb.MODE_SHARED else user


def is_admin(user: User) -> bool:
    return user.role == PLATFORM_ROLE_ADMIN and not user.deactivated


def is_builder(user: User) -> bool:
    return user.role in (PLATFORM_ROLE_ADMIN, PLATFORM_ROLE_CREATOR) and not user.deactivated


def require_admin(user: User, to: str) -> None:
    if not is_admin(user):
        raise denied(f"only an admin may {to}")


def require_builder(user: User, to: str) -> None:
    if not is_builder(user):
        raise denied(f"only an admin or a creator may {to}")


def role_of(user: User, agent: Agent) -> Role.ValueType:
    """ROLE_UNSPECIFIED for someone who may not know that the agent exists."""
    if user.deactivated:
        return pb.ROLE_UNSPECIFIED
    if is_admin(user) or user.id == agent.creator_id:
        return pb.ROLE_MANAGER
    spec = agent.spec
    if user.name in spec.members:
        return spec.members[user.name]
    return spec.default_role if spec.visibility == pb.VISIBILITY_ORGANIZATION else pb.ROLE_UNSPECIFIED


def home_of(who: Principal, agent: Agent) -> str:
    """The workspace in which a relative path starts."""
    if isinstance(who, AsAgent) or agent.spec.mode in (pb.MODE_SHARED, pb.MODE_SHARED_PERSONAL):
        return "workspace"
    return f"users/{who.name}/workspace"


def decide(who: Principal, agent: Agent, action: Action, path: str = "") -> Decision:
    """`path` is from the agent's root, for READ and WRITE."""
    mode = agent.spec.mode
    if agent.retired and action not in (Action.SEE, Action.READ, Action.MANAGE):
        return _no(agent, "is retired")
    if isinstance(who, AsAgent) and mode == pb.MODE_PERSONAL:
        return _no(agent, "is personal only, so no shared run can reach it")
    match action:
        case Action.SEE:
            return _needs(pb.ROLE_VIEWER, "seeing it", who, agent)
        case Action.CHAT if mode == pb.MODE_SHARED:
            return _needs(pb.ROLE_EDITOR, "writing in a shared chat", who, agent)
        case Action.CHAT:
            return _needs(pb.ROLE_VIEWER, "chatting", who, agent)
        case Action.READ | Action.WRITE:
            return _decide_file(who, agent, action is Action.WRITE, path)
        case Action.RECALL | Action.REMEMBER if mode == pb.MODE_PERSONAL:
            return _no(agent, "has no memory of its own, as its mode is personal")
        case Action.RECALL:
            return _needs(pb.ROLE_VIEWER, "reading its memory", who, agent)
        case Action.REMEMBER:
            return _needs(pb.ROLE_EDITOR, "changing its memory", who, agent)
        case Action.DELEGATE:
            return _needs(pb.ROLE_EDITOR, "delegating", who, agent)
        case Action.MEET:
            return _needs(pb.ROLE_EDITOR, "convening a meeting", who, agent)
        case Action.MANAGE:
            return _needs(pb.ROLE_MANAGER, "managing", who, agent)
    assert_never(action)


def _no(agent: Agent, why: str) -> Decision:
    return Decision(False, f"{agent.spec.name} {why}", agent.spec.name)


def _needs(least: Role.ValueType, what: str, who: Principal, agent: Agent) -> Decision:
    user, named, name = person(who), words(Role.DESCRIPTOR), agent.spec.name
    if user is not who:
        if least == pb.ROLE_MANAGER:
            return Decision(False, f"{what} takes a manager in person, and this run acts as the agent", name)
        least = pb.ROLE_EDITOR
    role = role_of(user, agent)
    holds = f"is {named[role]}" if role else "is deactivated" if user.deactivated else "has no role"
    return Decision(role >= least, f"{what} takes {named[least]} on {name}, and {user.name} {holds}", name)


def _decide_file(who: Principal, agent: Agent, writing: bool, path: str) -> Decision:
    area, *rest = path.split("/")
    what = f"{'writing' if writing else 'reading'} {area}/"
    mode = agent.spec.mode
    if area == "config":
        return _needs(pb.ROLE_MANAGER, what, who, agent)
    if area == "knowledge":
        return _needs(pb.ROLE_MANAGER if writing else pb.ROLE_VIEWER, what, who, agent)
    if area == "workspace":
        if mode == pb.MODE_PERSONAL:
            return _no(agent, "has no shared workspace, as its mode is personal")
        return _needs(pb.ROLE_CONTRIBUTOR if writing else pb.ROLE_VIEWER, what, who, agent)
    if isinstance(who, AsAgent):
        return _no(agent, "acts as itself in this run, so nothing under users/ is open to it")
    if area != "users" or rest[:1] != [who.name]:
        return Decision(False, f"under users/, only users/{who.name}/ is open to {who.name}", agent.spec.name)
    if mode == pb.MODE_SHARED:
        return _no(agent, "has no personal spaces, as its mode is shared")
    return _needs(pb.ROLE_VIEWER, what, who, agent)


def decide_memory(who: Principal, agent: Agent | None, scope: MemoryScope.ValueType, action: Action) -> Decision:
    """`action` is RECALL or REMEMBER. The agent's tier needs the agent."""
    if scope == MEMORY_SCOPE_AGENT:
        assert agent is not None
        return decide(who, agent, action)
    if scope == MEMORY_SCOPE_PERSONAL:
        return Decision(not isinstance(who, AsAgent), "personal memory is open to its person alone, in private chats")
    allowed = action is Action.RECALL or (not isinstance(who, AsAgent) and is_admin(who))
    return Decision(allowed, "everyone reads the organization's memory, and only an admin changes it")


def decide_tool(agent: Agent, group: str, switch: str) -> Decision:
    """Whether an agent's settings allow a tool that needs `switch`. Every agent has the tools without a group."""
    spec = agent.spec
    if group and group not in spec.tools:
        return _no(agent, f"does not have the tool group {group}")
    for needed in ("use_tools", switch):
        if not getattr(spec.permissions, needed):
            return _no(agent, f"has the permission {needed} turned off")
    return Decision(True, f"{spec.name} has {f'the tool group {group} and ' if group else ''}the permission {switch}")


def needs_approval(agent: Agent, path: str, saw_personal_data: bool) -> bool:
    """Whether an agent's change to a file or an entry of memory waits for a person."""
    if agent.spec.permissions.require_approval or paths.is_context(path):
        return True
    # Without this, a persona could have the agent publish the files of whoever talks to it.
    if path.startswith("workspace/"):
        return saw_personal_data
    return not path.startswith("users/")


def may_read_history(directory: Directory, user: User, owner_id: str, shared_with: Sequence[str]) -> bool:
    """Whether a person may see a run or a session."""
    if not shared_with:
        return user.id == owner_id and not user.deactivated
    return all(role_of(user, directory.agents[name]) for name in shared_with)


def agent_for(directory: Directory, user: User, name: str, action: Action, path: str = "") -> Agent:
    """Fetches an agent and authorizes an action on it. One that the person may not see looks missing."""
    agent = directory.agents.get(canonical(name))
    if agent is None or not (seen := decide(user, agent, Action.SEE)):
        visible = (n for n, other in directory.agents.items() if role_of(user, other) and not other.retired)
        hint = did_you_mean(canonical(name), visible) or "; `coterie agents list` shows the agents"
        message = f"there is no agent {quoted(name)}{hint}"
        raise not_found(message) if agent is None else hidden(message, seen.reason, seen.agent)
    decision = decide(user, agent, action, path)
    if agent.retired and not decision and action is not Action.MANAGE:
        hint = f"; a manager can bring it back with `coterie agents restore {agent.spec.name}`"
        raise CoterieError(Code.FAILED_PRECONDITION, decision.reason + hint)
    decision.require()
    return agent
