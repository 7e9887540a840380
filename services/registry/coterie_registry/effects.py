"""The edges and powers that an `apply` would add or remove."""

from collections.abc import Callable, Collection, Iterator

from coterie.chart import Chart, powers
from coterie.v1.organization_pb2 import CHANGE_ACTION_CREATE, CHANGE_ACTION_REMOVE, Change


def _powers(chart: Chart, name: str) -> list[str]:
    agent = chart.agents.get(name)
    return powers(agent.spec) if agent and not agent.retired else []


def effects(before: Chart, after: Chart, changed: Collection[str], visible: Callable[[str], bool]) -> Iterator[Change]:
    """`changed` names the agents that were sent with changes. The edges of others can change with them."""
    sides = ((CHANGE_ACTION_REMOVE, before, after), (CHANGE_ACTION_CREATE, after, before))
    for name in sorted(changed):
        for action, has, lacks in sides:
            gained = (power for power in _powers(has, name) if power not in _powers(lacks, name))
            yield from (Change(action=action, kind="power", name=f"{name}: {power}") for power in gained)

    # Who joined or left a level, worked out once for each level and not for each of the agents wired to it.
    differences: dict[tuple[bool, tuple[str, str]], list[str]] = {}

    def targets(name: str, has: Chart, lacks: Chart) -> Iterator[str]:
        yield from has.manual_from(name)
        kept = lacks.groups_from(name)
        for group in has.groups_from(name):
            if group in kept and (has is after, group) not in differences:
                differences[has is after, group] = list(set(has.members(group)) - set(lacks.members(group)))
            yield from differences[has is after, group] if group in kept else has.members(group)

    for name in filter(visible, sorted(after.agents)):
        for action, has, lacks in sides:
            for to in sorted(set(targets(name, has, lacks))):
                if has.has_edge(name, to) and not lacks.has_edge(name, to) and visible(to):
                    held = ", ".join(_powers(has, to))
                    yield Change(action=action, kind="edge", name=f"{name} -> {to}", detail=held and f"{to} {held}")
