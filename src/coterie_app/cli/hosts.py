"""`status` and `hosts`."""

import click

from coterie import limits
from coterie.client import Client
from coterie.v1.runs_pb2 import GetStatusRequest, ScaleHostsRequest
from coterie_app.cli.output import json_option, plain, show, show_table


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the server's health and its hosts."""
    client = Client()
    answer = client.runner.get_status(GetStatusRequest())
    text = (
        f"Coterie {answer.version} at {client.login.url} is {'ready' if answer.ready else 'not ready'}.\n"
        f"Default model: {answer.default_model or 'none; see `coterie provider add`'}"
    )
    text += "".join(f"\nPaused by {stop.by}: {stop.agent or 'every agent'}" for stop in answer.paused)
    show(as_json, plain(answer), text)
    if not as_json:
        columns = ("id", "pid", "sessions", "running", "queued", "draining", "isolated")
        show_table(False, map(plain, answer.hosts), columns, "No host is running; the server's log says why.")
    click.get_current_context().exit(0 if answer.ready else 1)


@click.group()
def hosts() -> None:
    """Change the pool of hosts."""


@hosts.command()
@click.argument("count", type=click.IntRange(1, limits.HOSTS))
@json_option
def scale(count: int, as_json: bool) -> None:
    """Keep COUNT hosts. Those that go hand their sessions over first."""
    Client().runner.scale_hosts(ScaleHostsRequest(hosts=count))
    show(as_json, {"hosts": count}, f"The pool is going to {count}; `coterie status` shows it.")
