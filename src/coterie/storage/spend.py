"""What was spent, and the slices of budgets that hosts have leased."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, case, func, select, update

from coterie.storage.database import Database, starts_with
from coterie.storage.schema import leases, spend
from coterie.v1 import budgets_pb2 as pb

Row = dict[str, Any]

COUNTS = ("calls", "input_tokens", "output_tokens", "known_cost_usd", "unpriced_calls")
_SCOPES = {pb.BUDGET_SCOPE_DEPARTMENT: "department", pb.BUDGET_SCOPE_AGENT: "agent", pb.BUDGET_SCOPE_PERSON: "person"}
_LEASE = (leases.c.budget == bindparam("of"), leases.c.period == bindparam("during"))
# A host writes its row from two threads, and the older total may arrive last.
_USED = case((leases.c.used > bindparam("total"), leases.c.used), else_=bindparam("total"))
_OWN = update(leases).where(*_LEASE, leases.c.host == bindparam("by")).values(used=_USED)


@dataclass(frozen=True, slots=True)
class Others:
    """All of a budget that is not this host's."""

    used: float
    # Used, or promised to a host that is alive.
    taken: float


def _spent(connection: Connection, budget: pb.Budget, period: str) -> float:
    amount = spend.c.known_cost_usd if budget.unit == pb.UNIT_USD else spend.c.input_tokens + spend.c.output_tokens
    where: list[ColumnElement[bool]] = [starts_with(spend.c.day, period)]
    where += [spend.c[_SCOPES[budget.scope]] == budget.name] if budget.scope in _SCOPES else []
    return float(connection.scalar(select(func.sum(amount)).where(*where)) or 0)


class Spend:
    def __init__(self, database: Database) -> None:
        self.database = database
        insert = database.insert(spend)
        totals = {name: insert.excluded[name] for name in COUNTS}
        self._put = insert.on_conflict_do_update(index_elements=list(spend.primary_key), set_=totals)
        self._open = database.insert(leases).on_conflict_do_nothing()

    def put(self, connection: Connection, totals: Sequence[Row], used: Sequence[Row]) -> None:
        """`used` has `of`, `during`, `by` and `total`: a budget, a period, a host and what it has used."""
        for statement, rows in ((self._put, totals), (_OWN, used)):
            if rows:
                connection.execute(statement, rows)

    def lock(self, connection: Connection, budget: pb.Budget, period: str, host: str, alive: Collection[str]) -> Others:
        """No other host can lease from this budget until the transaction ends."""
        key = {"of": budget.id, "during": period}
        first = select(leases.c.used).where(*_LEASE, leases.c.host == "").with_for_update()
        row = {"budget": budget.id, "period": period, "granted": 0}
        if connection.execute(first, key).first() is None:
            connection.execute(self._open, {**row, "host": "", "used": _spent(connection, budget, period)})
            connection.execute(first, key).one()
        connection.execute(self._open, {**row, "host": host, "used": 0})
        rows = connection.execute(select(leases).where(*_LEASE, leases.c.host != host), key).all()
        taken = sum(max(row.used, row.granted if row.host in alive else 0) for row in rows)
        return Others(sum(row.used for row in rows), taken)

    def grant(self, connection: Connection, used: Row, granted: float) -> None:
        connection.execute(_OWN.values(granted=granted), used)

    async def spent(self, budgets: Sequence[tuple[pb.Budget, str]]) -> list[float]:
        return await self.database.read(lambda connection: [_spent(connection, *budget) for budget in budgets])

    async def report(
        self, by: str, days: tuple[str, str], only: dict[str, str], after: str, limit: int
    ) -> list[pb.UsageRow]:
        where: list[ColumnElement[bool]] = [
            spend.c.day >= days[0],
            spend.c.day <= days[1],
            *(spend.c[k] == v for k, v in only.items()),
        ]
        where += [spend.c[by] > after.removeprefix("/")] if after else []
        sums = (func.sum(spend.c[name]) for name in COUNTS)
        query = select(spend.c[by], *sums).where(*where).group_by(spend.c[by]).order_by(spend.c[by]).limit(limit)
        return [
            pb.UsageRow(
                name=name,
                calls=int(n),
                input_tokens=int(i),
                output_tokens=int(o),
                known_cost_usd=cost,
                unpriced_calls=int(u),
            )
            for name, n, i, o, cost, u in await self.database.read(lambda connection: connection.execute(query).all())
        ]
