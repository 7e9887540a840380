"""`budgets`, `usage`, `pause` and `resume`."""

from collections.abc import Callable
from typing import Any

import click

from coterie.client import Client
from coterie.names import words
from coterie.v1 import budgets_pb2 as pb
from coterie_app.cli.output import json_option, pages, plain, show, show_table, with_default

_COLUMNS = ("scope", "name", "period", "limit", "used", "state")


def _choice(enum: Any) -> click.Choice[str]:
    return click.Choice(list(words(enum.DESCRIPTOR).values()), case_sensitive=False)


def _naming(command: Callable[..., None]) -> Callable[..., None]:
    per = click.option("--per", type=_choice(pb.Period), help="[default: month]")
    return click.argument("scope", type=_choice(pb.BudgetScope))(
        click.argument("name", default="")(per(json_option(command)))
    )


def _budget(scope: str, name: str, per: str | None, in_usd: bool) -> pb.Budget:
    period = per or ("unspecified" if scope == "run" else "month")
    fields: dict[str, Any] = {"scope": f"BUDGET_SCOPE_{scope.upper()}", "period": f"PERIOD_{period.upper()}"}
    return pb.Budget(name=name, unit=pb.UNIT_USD if in_usd else pb.UNIT_TOKENS, **fields)


def _readable(budget: pb.Budget) -> dict[str, Any]:
    amounts = {"limit": budget.limit} | ({"used": budget.used} if budget.period else {})
    written = {k: f"${v:,.2f}" if budget.unit == pb.UNIT_USD else f"{v:,.0f} tokens" for k, v in amounts.items()}
    return plain(budget) | {"used": ""} | written


@click.group(cls=with_default("list"))
def budgets() -> None:
    """Cap what the organization, a department, an agent, a person or one run tree may spend."""


@budgets.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List budgets, with what is used of them."""
    found = (b for page in pages(Client().budgets.list_budgets, pb.ListBudgetsRequest()) for b in page.budgets)
    show_table(as_json, map(plain if as_json else _readable, found), _COLUMNS, "")


@budgets.command("set")
@_naming
@click.option("--usd", type=click.FloatRange(0), help="The cap in US dollars.")
@click.option("--tokens", type=click.IntRange(0, 10**15), help="The cap in tokens, input and output together.")
def set_(scope: str, name: str, per: str | None, usd: float | None, tokens: int | None, as_json: bool) -> None:
    """Set a budget, as in: coterie budgets set agent lead --usd 50 --per day"""
    if (usd is None) == (tokens is None):
        raise click.UsageError("give one of --usd and --tokens")
    budget = _budget(scope, name, per, usd is not None)
    budget.limit = usd or tokens or 0
    budget = Client().budgets.set_budget(pb.SetBudgetRequest(budget=budget)).budget
    if as_json:
        return show(True, plain(budget), "")
    return show_table(False, [_readable(budget)], _COLUMNS, "")


@budgets.command()
@_naming
@click.option("--usd/--tokens", "in_usd", default=None, help="Which of the two.")
def remove(scope: str, name: str, per: str | None, in_usd: bool | None, as_json: bool) -> None:
    """Remove a budget. That of run trees goes back to its default."""
    if in_usd is None and scope != "run":
        raise click.UsageError("say which with --usd or --tokens")
    Client().budgets.remove_budget(pb.RemoveBudgetRequest(budget=_budget(scope, name, per, bool(in_usd))))
    show(as_json, {}, "Removed.")


@click.command()
@click.option("--by", type=_choice(pb.Grouping), default="agent", show_default=True)
@click.option("--agent", default="", help="Only this agent's calls.")
@click.option("--since", default="", metavar="DAY", help="[default: the first of this month]")
@click.option("--until", default="", metavar="DAY", help="[default: today]")
@json_option
def usage(by: str, agent: str, since: str, until: str, as_json: bool) -> None:
    """Break spend down. Admins see everyone's, and others their own."""
    request = pb.ListUsageRequest(by=pb.Grouping.Value(f"GROUPING_{by.upper()}"), agent=agent, since=since, until=until)

    def described(row: pb.UsageRow) -> dict[str, Any]:
        if as_json:
            return plain(row) | {"cost_usd": None if row.unpriced_calls else row.known_cost_usd}
        known = [f"${row.known_cost_usd:,.4f}"] * (row.unpriced_calls < row.calls)
        return plain(row) | {"cost": " + ".join(known + ["unknown"] * bool(row.unpriced_calls))}

    rows = (described(row) for page in pages(Client().budgets.list_usage, request) for row in page.rows)
    show_table(as_json, rows, ("name", "calls", "input_tokens", "output_tokens", "cost"), "Nothing was spent.")


def _target(command: Callable[..., None]) -> Callable[..., None]:
    everything = click.option("--all", "everything", is_flag=True, help="Every agent.")
    return click.argument("agent", default="")(everything(json_option(command)))


def _require_one(agent: str, everything: bool) -> None:
    if bool(agent) == everything:
        raise click.UsageError("name an agent, or give --all")


@click.command()
@_target
@click.option("--cancel", is_flag=True, help="Cancel the runs under way instead of holding them.")
def pause(agent: str, everything: bool, cancel: bool, as_json: bool) -> None:
    """The emergency stop: refuse new runs, and hold those under way before their next call."""
    _require_one(agent, everything)
    stop = Client().budgets.pause(pb.PauseRequest(agent=agent, cancel=cancel)).stop
    show(as_json, plain(stop), f"Paused. `coterie resume {stop.agent or '--all'}` ends that.")


@click.command()
@_target
def resume(agent: str, everything: bool, as_json: bool) -> None:
    """End a pause."""
    _require_one(agent, everything)
    Client().budgets.resume(pb.ResumeRequest(agent=agent))
    show(as_json, {"agent": agent}, "Resumed.")
