"""Who may hand work to whom. This is the part of the gate that concerns two agents."""

from collections.abc import Sequence

from coterie import limits
from coterie.access import Action, AsAgent, Decision, Principal, decide, decide_tool
from coterie.directory import Directory
from coterie.errors import Code, Refusal
from coterie.names import quoted
from coterie.v1.agents_pb2 import MODE_SHARED, Agent


def colleagues(directory: Directory, who: Principal, agent: Agent) -> list[Agent]:
    """The agents to which `agent` may hand work on behalf of `who`."""
    if not decide(who, agent, Action.DELEGATE):
        return []
    targets = (directory.agents.get(name) for name in agent.spec.delegates_to)
    return [target for target in targets if target and decide(who, target, Action.CHAT)]


def decide_delegation(directory: Directory, who: Principal, chain: Sequence[str], to: str) -> Decision:
    """Whether the last agent of `chain` may hand work to `to`."""
    name = chain[-1]
    agent = directory.agents[name]
    for decision in (decide_tool(agent, "delegation", "use_tools"), decide(who, agent, Action.DELEGATE)):
        if not decision:
            return decision
    allowed = [colleague.spec.name for colleague in colleagues(directory, who, agent)]
    path = " -> ".join([*chain, to])
    if to in chain:
        return Decision(False, f"that would be a cycle: {path}", name)
    if to not in allowed:
        choices = ", ".join(allowed[:50]) or "nobody"
        return Decision(False, f"{name} cannot delegate to {quoted(to)}; it can delegate to: {choices}", name)
    if len(chain) > limits.DELEGATION_DEPTH:
        return Decision(
            False, f"delegation may go {limits.DELEGATION_DEPTH} levels deep, and this is deeper: {path}", name
        )
    return Decision(True, f"{name} delegates to {to}", name)


def require_delegation(directory: Directory, who: Principal, chain: Sequence[str], to: str) -> None:
    if not (decision := decide_delegation(directory, who, chain, to)):
        reason = decision.reason if to in directory.agents else f"{chain[-1]} named a colleague that does not exist"
        raise Refusal(Code.PERMISSION_DENIED, decision.reason, reason, chain[-1])


def goes_public(who: Principal, target: Agent) -> bool:
    """Whether private work would land in a shared history, which takes the person's approval."""
    return not isinstance(who, AsAgent) and target.spec.mode == MODE_SHARED
