"""`proposals`."""

from collections.abc import Callable, Iterable

import click

from coterie.client import Client
from coterie.errors import invalid
from coterie.v1 import proposals_pb2 as pb
from coterie.v1.runs_pb2 import GetRunRequest
from coterie_app.cli.output import json_option, pages, plain, show, show_table

_agent_option = click.option("--agent", default="", help="Only those of this agent.")


def _listed(client: Client, agent: str, everything: bool = False) -> list[pb.Proposal]:
    request = pb.ListProposalsRequest(agent=agent, all=everything)
    return [proposal for page in pages(client.proposals.list_proposals, request) for proposal in page.proposals]


def _chosen(client: Client, ids: Iterable[str], run: str) -> list[str]:
    chosen = list(map(str.strip, ids))
    if run:
        tree = client.runner.get_run(GetRunRequest(id=run.strip(), with_descendants=True))
        runs = {each.id for each in (tree.run, *tree.descendants)}
        chosen += (proposal.id for proposal in _listed(client, "") if proposal.run in runs)
    if not chosen:
        if run:
            raise invalid("that run has no proposal waiting")
        raise click.UsageError("name the proposals, or give --run; `coterie proposals list` shows them")
    return chosen


def _report(as_json: bool, decided: Iterable[pb.Proposal]) -> None:
    rows = [plain(proposal) for proposal in decided]
    text = "\n".join(f"{row['status'].capitalize()} {row['id']}: {row['path']}" for row in rows)
    show(as_json, rows[0] if len(rows) == 1 else rows, text)


def _deciding(command: Callable[..., None]) -> Callable[..., None]:
    run = click.option("--run", default="", metavar="ID", help="All that this run and its descendants staged.")
    return click.argument("ids", metavar="[ID]...", nargs=-1)(run(json_option(command)))


@click.group()
def proposals() -> None:
    """Review what agents have staged."""


@proposals.command("list")
@_agent_option
@click.option("--all", "everything", is_flag=True, help="Also the decided ones.")
@json_option
def list_(agent: str, everything: bool, as_json: bool) -> None:
    """List the proposals that wait for you."""
    rows = map(plain, _listed(Client(), agent, everything))
    show_table(as_json, rows, ("id", "agent", "user", "status", "path"), "No proposals.")


@proposals.command("show")
@click.argument("proposal", metavar="[ID]", required=False)
@json_option
def show_(proposal: str | None, as_json: bool) -> None:
    """Show a proposal's exact diff. Without ID, show all that wait."""
    client = Client()
    ids = [proposal.strip()] if proposal else [each.id for each in _listed(client, "")]
    rows = [plain(client.proposals.get_proposal(pb.GetProposalRequest(id=each)).proposal) for each in ids]
    text = "\n".join(f"{r['id']}: {r['status']}, by {r['agent']} for {r['user']}\n{r['diff']}" for r in rows)
    show(as_json, rows[0] if proposal else rows, text.rstrip("\n") or "No proposals.")


@proposals.command()
@_deciding
def approve(ids: tuple[str, ...], run: str, as_json: bool) -> None:
    """Approve proposals: all of them, or if one conflicts, none."""
    client = Client()
    request = pb.ApproveProposalsRequest(ids=_chosen(client, ids, run))
    _report(as_json, client.proposals.approve_proposals(request).proposals)


@proposals.command()
@_deciding
def reject(ids: tuple[str, ...], run: str, as_json: bool) -> None:
    """Reject proposals."""
    client = Client()
    request = pb.RejectProposalsRequest(ids=_chosen(client, ids, run))
    _report(as_json, client.proposals.reject_proposals(request).proposals)


@proposals.command()
@click.argument("proposal", metavar="ID")
@json_option
def share(proposal: str, as_json: bool) -> None:
    """Show a suggestion for shared memory to those who may approve it."""
    shared = Client().proposals.share_proposal(pb.ShareProposalRequest(id=proposal.strip())).proposal
    show(as_json, plain(shared), f"Those who may approve {shared.path} can now see it.")


@proposals.command()
@click.argument("proposal", metavar="ID")
@json_option
def undo(proposal: str, as_json: bool) -> None:
    """Take an approved or applied change back."""
    _report(as_json, [Client().proposals.undo_proposal(pb.UndoProposalRequest(id=proposal.strip())).proposal])
