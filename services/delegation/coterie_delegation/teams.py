"""`coterie map` and `coterie reach`."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from coterie import access, paging
from coterie.access import Action
from coterie.chart import Chart, powers
from coterie.directory import Directory
from coterie.rpc.serving import Caller
from coterie.v1 import teams_pb2 as pb


def reach(chart: Chart, start: str, visible: Callable[[str], bool]) -> Iterator[pb.Reached]:
    """Breadth first, along the edges that the agents' settings let them use."""
    depth = chart.agents[start].spec.max_depth
    queue, seen = deque([([start], "")]), {start}
    # Each level is opened once, so that a wide department costs its members and not its edges.
    opened: set[tuple[str, str]] = set()
    while queue:
        path, through = queue.popleft()
        name, spec = path[-1], chart.agents[path[-1]].spec
        yield pb.Reached(agent=name, path=path, through=through, powers=powers(spec))
        delegates, meets = (
            bool(access.decide_tool(chart.agents[name], g, "use_tools")) for g in ("delegation", "meetings")
        )
        if len(path) > depth or not (delegates or meets):
            continue
        groups = [group for group in chart.groups_from(name) if group not in opened]
        opened.update(groups)
        wired = [*chart.manual_from(name), *(member for group in groups for member in chart.members(group))]
        steps = [(to, "delegation" if delegates else "meeting") for to in wired]
        for to, how in steps + [(to, "meeting") for to in spec.meets_with if meets]:
            if to not in seen and visible(to):
                seen.add(to)
                queue.append(([*path, to], how))


class TeamService:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    def _visible(self, caller: Caller) -> Callable[[str], bool]:
        agents = self._directory.agents
        return lambda name: (
            name in agents and not agents[name].retired and bool(access.role_of(caller.user, agents[name]))
        )

    async def ListEdges(self, request: pb.ListEdgesRequest, caller: Caller) -> pb.ListEdgesResponse:
        chart, visible = self._directory.chart, self._visible(caller)
        after_from, _, after_to = request.page_token.partition(" ")
        if request.agent:
            starts = [access.agent_for(self._directory, caller.user, request.agent, Action.SEE).spec.name]
        else:
            starts = sorted(name for name in chart.agents if name >= after_from)
        listed = (
            (f"{name} {to}", pb.Edge(**{"from": name}, to=to, source=source))
            for name in filter(visible, starts)
            for to, source in sorted(chart.edges_from(name))
            if (name, to) > (after_from, after_to) and visible(to)
        )
        edges, token = paging.page(listed, request.page_size)
        return pb.ListEdgesResponse(edges=edges, next_page_token=token)

    async def ListReach(self, request: pb.ListReachRequest, caller: Caller) -> pb.ListReachResponse:
        name = access.agent_for(self._directory, caller.user, request.agent, Action.SEE).spec.name
        numbered = enumerate(reach(self._directory.chart, name, self._visible(caller)), 1)
        rest = islice(numbered, paging.number(request.page_token), None)
        agents, token = paging.page(((str(number), reached) for number, reached in rest), request.page_size)
        return pb.ListReachResponse(agents=agents, next_page_token=token)
