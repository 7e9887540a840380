"""Who may hand work to whom, or meet with whom. This is the part of the gate that concerns several agents."""

from collections.abc import Iterator, Sequence
from itertools import islice

from coterie.access import Action, AsAgent, Decision, Principal, decide, decide_tool
from coterie.directory import Directory
from coterie.errors import Code, Refusal
from coterie.names import did_you_mean, quoted
from coterie.v1.agents_pb2 import MODE_SHARED, Agent

# Prompts, schemas and errors name this many colleagues at most.
NAMED = 40
_HINT_FROM = 2000


def colleagues(directory: Directory, who: Principal, agent: Agent) -> Iterator[Agent]:
    """The agents to which `agent` may hand work on behalf of `who`."""
    if decide_tool(agent, "delegation", "use_tools") and decide(who, agent, Action.DELEGATE):
        targets = (directory.agents[name] for name, _ in directory.chart.edges_from(agent.spec.name))
        yield from (target for target in targets if decide(who, target, Action.CHAT))


def guests(directory: Directory, who: Principal, agent: Agent) -> Iterator[Agent]:
    """The agents that `agent` may bring into a meeting on behalf of `who`."""
    if decide_tool(agent, "meetings", "use_tools") and decide(who, agent, Action.MEET):
        names = dict.fromkeys(
            [*agent.spec.meets_with, *(name for name, _ in directory.chart.edges_from(agent.spec.name))]
        )
        targets = (directory.agents.get(name) for name in names if name != agent.spec.name)
        yield from (target for target in targets if target and decide(who, target, Action.CHAT))


def _not_among(name: str, verb: str, to: str, allowed: Iterator[Agent]) -> Decision:
    names = [agent.spec.name for agent in islice(allowed, _HINT_FROM)]
    choices = ", ".join(names[:NAMED]) or "nobody"
    more = f" and more{did_you_mean(to, names)}" if len(names) > NAMED else ""
    return Decision(False, f"{name} cannot {verb} {quoted(to)}; it can {verb}: {choices}{more}", name)


def _decide_chain(directory: Directory, chain: Sequence[str], to: str) -> Decision:
    path, depth = " -> ".join([*chain, to]), directory.agents[chain[0]].spec.max_depth
    if to in chain:
        return Decision(False, f"that would be a cycle: {path}", chain[-1])
    if len(chain) > depth:
        return Decision(False, f"work may be handed {depth} levels deep, and this is deeper: {path}", chain[-1])
    return Decision(True, f"{chain[-1]} has an edge to {to}", chain[-1])


def decide_delegation(directory: Directory, who: Principal, chain: Sequence[str], to: str) -> Decision:
    """Whether the last agent of `chain` may hand work to `to`."""
    name = chain[-1]
    agent = directory.agents[name]
    for decision in (decide_tool(agent, "delegation", "use_tools"), decide(who, agent, Action.DELEGATE)):
        if not decision:
            return decision
    if to in chain or (directory.chart.has_edge(name, to) and decide(who, directory.agents[to], Action.CHAT)):
        return _decide_chain(directory, chain, to)
    return _not_among(name, "delegate to", to, colleagues(directory, who, agent))


def decide_invitation(directory: Directory, who: Principal, chain: Sequence[str], guest: str) -> Decision:
    """Whether the last agent of `chain` may bring `guest` into a meeting."""
    agent = directory.agents[chain[-1]]
    for decision in (decide_tool(agent, "meetings", "use_tools"), decide(who, agent, Action.MEET)):
        if not decision:
            return decision
    if guest in chain or any(other.spec.name == guest for other in guests(directory, who, agent)):
        return _decide_chain(directory, chain, guest)
    return _not_among(chain[-1], "meet with", guest, guests(directory, who, agent))


def require(directory: Directory, decision: Decision, named: str) -> None:
    """The audit log gets the reason only if the name that the model gave is an agent's, and so not private text."""
    if not decision:
        reason = (
            decision.reason if named in directory.agents else f"{decision.agent} named an agent that does not exist"
        )
        raise Refusal(Code.PERMISSION_DENIED, decision.reason, reason, decision.agent)


def goes_public(who: Principal, target: Agent) -> bool:
    """Whether private work would land in a shared history, which takes the person's approval."""
    return not isinstance(who, AsAgent) and target.spec.mode == MODE_SHARED
