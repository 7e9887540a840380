"""`can-i` and `audit`."""

from itertools import islice

import click

from coterie import limits
from coterie.client import Client
from coterie.v1 import access_pb2 as pb
from coterie_app.cli.output import json_option, limit_option, pages, plain, show, show_table


@click.command("can-i")
@click.argument("agent")
@click.argument("action")
@click.argument("path", default="")
@json_option
def can_i(agent: str, action: str, path: str, as_json: bool) -> None:
    """Say whether you may do something with AGENT, and why. It exits with 1 if not.

    ACTION is see, chat, read, write, recall, remember, delegate, meet, manage, or the name of a tool.
    PATH is a file, or for delegate and meet another agent.
    """
    answer = Client().access.check_access(pb.CheckAccessRequest(agent=agent, action=action, path=path))
    show(as_json, plain(answer), f"{'yes' if answer.allowed else 'no'}: {answer.reason}")
    click.get_current_context().exit(not answer.allowed)


@click.command()
@click.option("--agent", default="", help="Only what concerns this agent.")
@click.option("--actor", default="", metavar="NAME", help="Only what this person did.")
@click.option("--refused", is_flag=True, help="Only refusals.")
@limit_option
@json_option
def audit(agent: str, actor: str, refused: bool, limit: int | None, as_json: bool) -> None:
    """Show who changed, approved or was refused what, the newest first."""
    request = pb.ListAuditEventsRequest(
        agent=agent, actor=actor, refused_only=refused, page_size=min(limit or 0, limits.MAX_PAGE)
    )
    found = (event for page in pages(Client().access.list_audit_events, request) for event in page.events)
    columns = ("time", "actor", "action", "refused", "agent", "target", "detail")
    show_table(as_json, map(plain, islice(found, limit)), columns, "Nothing has happened.")
