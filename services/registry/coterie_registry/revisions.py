"""Each change to an agent is a new revision. The earlier ones are kept, and the change is audited."""

from coterie import memory, times
from coterie.directory import Directory
from coterie.internal.v1.registry_pb2 import FollowUp
from coterie.storage.audit import event
from coterie.v1.agents_pb2 import Agent, Permissions
from coterie.v1.people_pb2 import User
from coterie_registry.follow_ups import follow_up

_NEWEST_FIRST = 10**9


def history_prefix(agent: Agent) -> str:
    return f"revisions/{agent.id}/"


def _differences(before: Agent, after: Agent) -> str:
    """Names what changed. The revisions have the values, but those of permissions are worth seeing at once."""
    changed = [
        f.name for f in after.spec.DESCRIPTOR.fields if getattr(before.spec, f.name) != getattr(after.spec, f.name)
    ]
    old, new = before.spec.permissions, after.spec.permissions
    switches = (field.name for field in Permissions.DESCRIPTOR.fields)
    changed += (
        f"{name} {'on' if getattr(new, name) else 'off'}"
        for name in switches
        if getattr(old, name) != getattr(new, name)
    )
    return ", ".join(changed + ["files"] * (before.files_digest != after.files_digest))


def revise(directory: Directory, before: Agent | None, agent: Agent, author: User) -> dict[str, bytes | None]:
    """Makes `agent` the revision after `before`, and returns the writes that store it."""
    work = FollowUp()
    verb = "create" if before is None else "update"
    if before and before.retired != agent.retired:
        verb = "retire" if agent.retired else "restore"
    if verb == "retire":
        work.forget.append(memory.agent_tier(agent))
        agent.retirements += 1
        agent.disabled_automations[:] = sorted(agent.spec.automations)
    agent.revision += 1
    agent.updated_by = author.name
    agent.updated_at.CopyFrom(times.now())
    detail = _differences(before, agent) if before else ""
    work.events.append(event(author.name, f"agent.{verb}", f"revision {agent.revision}", detail, agent=agent.spec.name))
    value = agent.SerializeToString()
    return {
        directory.agents.key(agent.spec.name): value,
        f"{history_prefix(agent)}{_NEWEST_FIRST - agent.revision:09}": value,
        **follow_up(work),
    }
