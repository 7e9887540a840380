"""The edges that departments and `delegates_to` give. Pure, and nothing here is stored."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from coterie.v1 import organization_pb2 as pb
from coterie.v1.agents_pb2 import Agent, AgentSpec

MANUAL = "manual"


class Chart:
    """Of one state of the organization. Retired agents have no edges."""

    def __init__(self, agents: Mapping[str, Agent], departments: Mapping[str, pb.DepartmentSpec]) -> None:
        self.agents = agents
        self._departments = departments

    @cached_property
    def _members(self) -> dict[tuple[str, str], list[str]]:
        members = defaultdict(list)
        for name, agent in self.agents.items():
            if (department := (spec := agent.spec).department) and not agent.retired:
                members[department, spec.level].append(name)
        return {place: sorted(names) for place, names in members.items()}

    def _wired_levels(self, spec: AgentSpec) -> list[str]:
        department = self._departments.get(spec.department)
        if department is None or department.wiring == pb.WIRING_OFF or spec.level not in department.levels:
            return []
        levels = [level for level in department.levels if (spec.department, level) in self._members]
        own = levels.index(spec.level)
        most = 1 if department.reach == pb.REACH_ADJACENT else len(levels)
        peers = [] if department.wiring == pb.WIRING_DOWN else [spec.level]
        above = levels[:own][::-1][:most] if department.wiring == pb.WIRING_BOTH else []
        return [*levels[own + 1 :][:most], *peers, *above]

    def _active(self, name: str) -> AgentSpec | None:
        agent = self.agents.get(name)
        return agent.spec if agent and not agent.retired else None

    def groups_from(self, name: str) -> list[tuple[str, str]]:
        """The (department, level) to all of whose members an agent is wired."""
        spec = self._active(name)
        return [(spec.department, level) for level in self._wired_levels(spec)] if spec else []

    def members(self, group: tuple[str, str]) -> list[str]:
        return self._members[group]

    def manual_from(self, name: str) -> list[str]:
        spec = self._active(name)
        return [to for to in spec.delegates_to if self._active(to)] if spec else []

    def edges_from(self, name: str) -> Iterator[tuple[str, str]]:
        """(to, source), the manual ones first. An edge that has both sources counts as manual."""
        manual = dict.fromkeys(self.manual_from(name), MANUAL)
        yield from manual.items()
        for group in self.groups_from(name):
            yield from ((to, group[0]) for to in self._members[group] if to != name and to not in manual)

    def has_edge(self, name: str, to: str) -> bool:
        spec, target = self._active(name), self._active(to)
        if not (spec and target):
            return False
        return to in spec.delegates_to or (to != name and (target.department, target.level) in self.groups_from(name))


def powers(spec: AgentSpec) -> list[str]:
    """What an agent's own tools can touch, in words."""
    allowed, tools = spec.permissions, spec.tools
    approval = "with approval" if allowed.require_approval else "without approval"
    held = {
        "reads its files": "files" in tools and allowed.read_workspace,
        f"changes its files {approval}": "files" in tools and allowed.stage_changes,
        "reads and suggests memory": "memory" in tools,
        "convenes meetings": "meetings" in tools,
        "uses the network": allowed.use_network,
    }
    return [power for power, holds in held.items() if holds and allowed.use_tools]
