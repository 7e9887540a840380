"""The one gate: pure decisions on what a person may do with an agent, each with its reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import assert_never

from coterie import limits
from coterie.directory import Directory
from coterie.errors import Code, CoterieError, denied, not_found
from coterie.names import canonical, did_you_mean, quoted, words
from coterie.v1 import agents_pb2 as pb
from coterie.v1.agents_pb2 import Agent, Role
from coterie.v1.people_pb2 import PLATFORM_ROLE_ADMIN, PLATFORM_ROLE_CREATOR, User


class Action(StrEnum):
    SEE = "see"
    CHAT = "chat"
    READ = "read"
    WRITE = "write"
    DELEGATE = "delegate"
    MANAGE = "manage"


@dataclass(frozen=True, slots=True)
class Decision:
    allowed: bool
    reason: str

    def __bool__(self) -> bool:
        return self.allowed

    def require(self) -> None:
        if not self.allowed:
            raise denied(self.reason)


def is_admin(user: User) -> bool:
    return user.role == PLATFORM_ROLE_ADMIN


def is_builder(user: User) -> bool:
    return user.role in (PLATFORM_ROLE_ADMIN, PLATFORM_ROLE_CREATOR)


def require_admin(user: User, to: str) -> None:
    if not is_admin(user):
        raise denied(f"only an admin may {to}")


def require_builder(user: User, to: str) -> None:
    if not is_builder(user):
        raise denied(f"only an admin or a creator may {to}")


def role_of(user: User, agent: Agent) -> Role.ValueType:
    """ROLE_UNSPECIFIED for someone who may not know that the agent exists."""
    if is_admin(user) or user.id == agent.creator_id:
        return pb.ROLE_MANAGER
    spec = agent.spec
    if user.name in spec.members:
        return spec.members[user.name]
    return spec.default_role if spec.visibility == pb.VISIBILITY_ORGANIZATION else pb.ROLE_UNSPECIFIED


def decide(user: User, agent: Agent, action: Action, path: str = "") -> Decision:
    """`path` is from the agent's root, for READ and WRITE."""
    if agent.retired and action in (Action.CHAT, Action.WRITE, Action.DELEGATE):
        return Decision(False, f"{agent.spec.name} is retired")
    match action:
        case Action.SEE:
            return _needs(pb.ROLE_MANAGER if agent.retired else pb.ROLE_VIEWER, "seeing it", user, agent)
        case Action.CHAT:
            return _needs(pb.ROLE_VIEWER, "chatting", user, agent)
        case Action.DELEGATE:
            return _needs(pb.ROLE_EDITOR, "delegating", user, agent)
        case Action.MANAGE:
            return _needs(pb.ROLE_MANAGER, "this", user, agent)
        case Action.READ | Action.WRITE:
            return _decide_file(user, agent, action is Action.WRITE, path)
    assert_never(action)


def _needs(least: Role.ValueType, what: str, user: User, agent: Agent) -> Decision:
    role, named = role_of(user, agent), words(Role.DESCRIPTOR)
    holds = f"is {named[role]}" if role else "has no role"
    return Decision(role >= least, f"{what} takes {named[least]} on {agent.spec.name}, and {user.name} {holds}")


def _decide_file(user: User, agent: Agent, writing: bool, path: str) -> Decision:
    area, *rest = path.split("/")
    what = f"{'writing' if writing else 'reading'} {area}/"
    mode = agent.spec.mode
    if area == "config":
        return _needs(pb.ROLE_MANAGER, what, user, agent)
    if area == "knowledge":
        return _needs(pb.ROLE_MANAGER if writing else pb.ROLE_VIEWER, what, user, agent)
    if area == "workspace":
        if mode == pb.MODE_PERSONAL:
            return Decision(False, f"{agent.spec.name} has no shared workspace, as its mode is personal")
        return _needs(pb.ROLE_CONTRIBUTOR if writing else pb.ROLE_VIEWER, what, user, agent)
    if area != "users" or rest[:1] != [user.name]:
        return Decision(False, f"under users/, only users/{user.name}/ is open to {user.name}")
    if mode == pb.MODE_SHARED:
        return Decision(False, f"{agent.spec.name} has no personal spaces, as its mode is shared")
    return _needs(pb.ROLE_VIEWER, what, user, agent)


def decide_tool(agent: Agent, group: str, switch: str) -> Decision:
    """Whether an agent's settings allow a tool of `group` that needs `switch`."""
    spec = agent.spec
    if group not in spec.tools:
        return Decision(False, f"{spec.name} does not have the tool group {group}")
    for needed in ("use_tools", switch):
        if not getattr(spec.permissions, needed):
            return Decision(False, f"{spec.name} has the permission {needed} turned off")
    return Decision(True, f"{spec.name} has the tool group {group} and the permission {switch}")


def colleagues(directory: Directory, user: User, agent: Agent) -> list[Agent]:
    """The agents to which `agent` may hand work on behalf of `user`."""
    if not decide(user, agent, Action.DELEGATE):
        return []
    targets = (directory.agents.get(name) for name in agent.spec.delegates_to)
    return [target for target in targets if target and decide(user, target, Action.CHAT)]


def decide_delegation(directory: Directory, user: User, chain: Sequence[str], to: str) -> Decision:
    """Whether the last agent of `chain` may hand work to `to`."""
    agent = directory.agents[chain[-1]]
    for decision in (decide_tool(agent, "delegation", "use_tools"), decide(user, agent, Action.DELEGATE)):
        if not decision:
            return decision
    allowed = [colleague.spec.name for colleague in colleagues(directory, user, agent)]
    path = " -> ".join([*chain, to])
    if to in chain:
        return Decision(False, f"that would be a cycle: {path}")
    if to not in allowed:
        choices = ", ".join(allowed[:50]) or "nobody"
        return Decision(False, f"{chain[-1]} cannot delegate to {quoted(to)}; it can delegate to: {choices}")
    if len(chain) > limits.DELEGATION_DEPTH:
        return Decision(False, f"delegation may go {limits.DELEGATION_DEPTH} levels deep, and this is deeper: {path}")
    return Decision(True, f"{chain[-1]} delegates to {to}")


def agent_for(directory: Directory, user: User, name: str, action: Action, path: str = "") -> Agent:
    """Fetches an agent and authorizes an action on it. One that the person may not see looks missing."""
    agent = directory.agents.get(canonical(name))
    if agent is None or not decide(user, agent, Action.SEE):
        visible = (n for n, other in directory.agents.items() if role_of(user, other) and not other.retired)
        hint = did_you_mean(canonical(name), visible) or "; `coterie agents list` shows the agents"
        raise not_found(f"there is no agent {quoted(name)}{hint}")
    decision = decide(user, agent, action, path)
    if agent.retired and not decision:
        hint = f"; `coterie agents restore {agent.spec.name}` brings it back"
        raise CoterieError(Code.FAILED_PRECONDITION, decision.reason + hint)
    decision.require()
    return agent
