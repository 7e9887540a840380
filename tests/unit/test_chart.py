import pytest
from hypothesis import given
from hypothesis import strategies as st

from coterie.chart import Chart
from coterie.specs import normalized
from coterie.v1.agents_pb2 import Agent, AgentSpec
from coterie.v1.organization_pb2 import CHANGE_ACTION_CREATE, DepartmentSpec
from coterie_delegation.teams import reach
from coterie_registry.effects import effects

LEVELS = ["head", "empty", "senior", "junior"]
NAMES = list("abcdef")


def agent(name, retired=False, **spec):
    return Agent(spec=normalized(AgentSpec(name=name, tools=["delegation"], **spec)), retired=retired)


def all_edges(chart):
    return {(name, to) for name in chart.agents for to, _ in chart.edges_from(name)}


@pytest.mark.parametrize(
    ("wiring", "how_far", "expected"),
    [
        ("OFF", "SUBTREE", ""),
        ("DOWN", "ADJACENT", "hs ht sj tj"),
        ("DOWN", "SUBTREE", "hs ht hj sj tj"),
        ("DOWN_ACROSS", "ADJACENT", "hs ht sj tj st ts"),
        ("BOTH", "ADJACENT", "hs ht sj tj st ts sh th js jt"),
        ("BOTH", "SUBTREE", "hs ht hj sj tj st ts sh th js jt jh"),
    ],
)
def test_wiring(wiring, how_far, expected):
    places = {"h": "head", "s": "senior", "t": "senior", "j": "junior"}
    agents = {name: agent(name, department="d", level=level) for name, level in places.items()}
    agents |= {
        "r": agent("r", True, department="d", level="empty"),
        "o": agent("o", department="other", level="junior"),
    }
    department = DepartmentSpec(levels=LEVELS, wiring=f"WIRING_{wiring}", reach=f"REACH_{how_far}")
    assert all_edges(Chart(agents, {"d": department, "other": department})) == set(map(tuple, expected.split()))


@st.composite
def charts(draw):
    def one(name):
        place = {"department": draw(st.sampled_from(["", "d", "e"])), "level": draw(st.sampled_from([*LEVELS, "gone"]))}
        return agent(
            name, draw(st.integers(0, 5)) == 0, delegates_to=draw(st.lists(st.sampled_from(NAMES), max_size=2)), **place
        )

    departments = {
        d: DepartmentSpec(levels=LEVELS, wiring=draw(st.integers(1, 4)), reach=draw(st.integers(1, 2))) for d in "de"
    }
    return Chart({name: one(name) for name in NAMES}, departments)


@given(charts(), charts())
def test_the_shortcuts_agree_with_the_plain_list_of_edges(before, after):
    edges = all_edges(after)
    assert edges == {(a, b) for a in NAMES for b in NAMES if after.has_edge(a, b)}

    told = [change for change in effects(before, after, NAMES, bool) if change.kind == "edge"]
    assert {(change.action == CHANGE_ACTION_CREATE, *change.name.split(" -> ")) for change in told} == {
        *((True, *edge) for edge in edges - all_edges(before)),
        *((False, *edge) for edge in all_edges(before) - edges),
    }

    closure = {"a"}
    for _ in NAMES:
        closure |= {to for name, to in edges if name in closure}
    found = list(reach(after, "a", bool))
    assert sorted(each.agent for each in found) == sorted(closure)
    assert all(step in edges for each in found for step in zip(each.path, each.path[1:], strict=False))
