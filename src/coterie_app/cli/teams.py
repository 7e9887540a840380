"""`map` and `reach`."""

import click

from coterie.client import Client
from coterie.v1 import teams_pb2 as pb
from coterie_app.cli.output import json_option, pages, plain, show


def _mermaid(edges: list[dict[str, str]]) -> str:
    names = dict.fromkeys(edge[end] for edge in edges for end in ("from", "to"))
    # Names may be words of Mermaid's own, such as `end`, so nodes are numbered.
    node = {name: f"n{number}" for number, name in enumerate(names)}
    lines = [f'{node[name]}["{name}"]' for name in names]
    lines += (f'{node[edge["from"]]} -->|"{edge["source"]}"| {node[edge["to"]]}' for edge in edges)
    return "\n  ".join(["flowchart TD", *lines])


@click.command("map")
@click.option("--agent", default="", help="Only the edges from this agent.")
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart.")
@json_option
def map_(agent: str, mermaid: bool, as_json: bool) -> None:
    """Show who may hand work to whom."""
    edges = [
        plain(e) for page in pages(Client().teams.list_edges, pb.ListEdgesRequest(agent=agent)) for e in page.edges
    ]
    text = "\n".join(f"{edge['from']} -> {edge['to']} ({edge['source']})" for edge in edges)
    show(as_json, edges, _mermaid(edges) if mermaid else text or "No agent may hand work to another.")


@click.command()
@click.argument("agent")
@json_option
def reach(agent: str, as_json: bool) -> None:
    """Show all that AGENT could touch, by itself and through others."""
    found = [
        each for page in pages(Client().teams.list_reach, pb.ListReachRequest(agent=agent)) for each in page.agents
    ]
    lines = []
    for each in found:
        how = " (in a meeting)" if each.through == "meeting" else ""
        lines.append(f"{' -> '.join(each.path)}{how}: {', '.join(each.powers) or 'only answers'}")
    show(as_json, [plain(each) for each in found], "\n".join(lines))
