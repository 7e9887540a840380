"""A host's spending: reserved before each model call, settled after it, and stored with the next journal commit.

A host leases a slice of each budget and spends it locally, so calls do not queue on one row.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import Connection

from coterie import budgets, ids
from coterie.background import Signal
from coterie.directory import Directory
from coterie.errors import CoterieError
from coterie.rpc.calling import patiently
from coterie.storage.audit import SYSTEM, AuditLog, event
from coterie.storage.spend import COUNTS, Others, Row, Spend
from coterie.v1.budgets_pb2 import UNIT_USD, Budget
from coterie.v1.runs_pb2 import Usage

# A slice is this share of what is free, and at most this many reservations.
_SLICE_SHARE = 8
_SLICE_CALLS = 500
_IDLE_SECONDS = 1.0
_POLL_SECONDS = 0.2

# Day, agent, person, department, model.
SpendKey = tuple[str, str, str, str, str]


class Exhausted(Exception):
    def __init__(self, budget: Budget) -> None:
        super().__init__(f"{budgets.describe(budget)} is used up; `coterie budgets` shows those that you may see")


@dataclass(eq=False)
class _Lease:
    budget: Budget
    period: str
    used: float = 0
    reserved: float = 0
    calls: int = 0
    granted: float = 0
    others_used: float = 0
    touched: float = 0
    # The stored grant may be more than is in use.
    spare: bool = False
    reported: set[str] = field(default_factory=set)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    settled: Signal = field(default_factory=Signal)

    @property
    def share_used(self) -> float:
        return (self.used + self.others_used) / self.budget.limit if self.budget.limit else 1


Reservation = list[tuple[_Lease, float]]


def _amount(budget: Budget, usage: Usage) -> float:
    return usage.cost_usd if budget.unit == UNIT_USD else usage.input_tokens + usage.output_tokens


def _zeros() -> dict[str, float]:
    return dict.fromkeys(COUNTS, 0)


class Ledger:
    def __init__(self, host: str, directory: Directory, spend: Spend, audit: AuditLog) -> None:
        self._host = host
        self._directory = directory
        self._spend = spend
        self._audit = audit
        self._leases: dict[tuple[str, str], _Lease] = {}
        self._totals: defaultdict[SpendKey, dict[str, float]] = defaultdict(_zeros)
        self._new_totals: set[SpendKey] = set()
        self._new_use: set[_Lease] = set()

    async def reserve(self, caps: Sequence[Budget], most: Usage) -> Reservation:
        """Waits while other calls hold what is left. Raises Exhausted once a budget is really used up."""
        taken: Reservation = []
        try:
            for budget in caps:
                key = (budget.id, budgets.period_of(budget, budgets.today()))
                lease = self._leases.get(key) or self._leases.setdefault(key, _Lease(budget, key[1]))
                await self._take(lease, budget, _amount(budget, most))
                taken.append((lease, _amount(budget, most)))
        except BaseException:
            self._release(taken, None)
            raise
        return taken

    async def _take(self, lease: _Lease, budget: Budget, amount: float) -> None:
        async with lease.turn:
            lease.touched = time.monotonic()
            if budget.limit != lease.budget.limit:
                lease.budget, lease.granted, lease.reported = budget, 0, set()
            while lease.used + lease.reserved + amount > lease.granted or not lease.granted:
                if await patiently(lambda: self._renew(lease, amount)):
                    break
                if lease.share_used >= 1:
                    self._report(lease, "budget.exhausted")
                    raise Exhausted(budget)
                with suppress(TimeoutError):
                    await asyncio.wait_for(lease.settled.wait(), _POLL_SECONDS)
                lease.budget = self._directory.budgets.get(budgets.key_of(budget), budget)
            lease.reserved += amount
            lease.calls += 1

    async def _renew(self, lease: _Lease, amount: float | None) -> bool:
        """Leases a slice with room for `amount`, if anything at all is free. Else it keeps only what is in use."""
        mine, alive, row = lease.used + lease.reserved, set(self._directory.hosts), self._use_row(lease)
        limit = lease.budget.limit

        def change(connection: Connection) -> tuple[Others, bool, float]:
            others = self._spend.lock(connection, lease.budget, lease.period, self._host, alive)
            free = limit - others.taken - mine
            more = (
                max(amount, min(free / _SLICE_SHARE, amount * _SLICE_CALLS)) if amount is not None and free > 0 else 0
            )
            self._spend.grant(connection, row, mine + more)
            return others, free > 0, mine + more

        # Until the answer is known, nothing of the old slice may be counted on.
        lease.granted = 0
        others, has_room, granted = await self._spend.database.write(change)
        lease.others_used, lease.granted = others.used, min(granted, limit - others.taken)
        lease.spare = granted > lease.used + lease.reserved
        return has_room

    def settle(self, taken: Reservation, key: SpendKey, usage: Usage | None) -> list[str]:
        """`usage` is None for a call that cost nothing. Returns a warning for each budget that is nearly used up."""
        self._release(taken, usage)
        if usage is not None:
            total = self._totals[key]
            added = (1, usage.input_tokens, usage.output_tokens, usage.cost_usd, not usage.HasField("cost_usd"))
            for name, amount in zip(COUNTS, added, strict=True):
                total[name] += amount
            self._new_totals.add(key)
        near = [lease for lease, _ in taken if lease.share_used >= budgets.WARNING_SHARE]
        for lease in near:
            self._report(lease, "budget.warning")
        return [f"{budgets.describe(lease.budget)} is at least {budgets.WARNING_SHARE:.0%} used" for lease in near]

    def _release(self, taken: Reservation, usage: Usage | None) -> None:
        for lease, amount in taken:
            lease.calls -= 1
            lease.reserved = lease.reserved - amount if lease.calls else 0
            lease.used += _amount(lease.budget, usage) if usage else 0
            lease.spare = True
            self._new_use.add(lease)
            lease.settled.fire()

    def _report(self, lease: _Lease, action: str) -> None:
        if action not in lease.reported:
            lease.reported.add(action)
            noted = event(SYSTEM, action, budgets.describe(lease.budget), lease.period)
            noted.id = ids.derived(action, lease.budget.id, lease.period, str(lease.budget.limit))
            self._audit.note(noted)

    def _use_row(self, lease: _Lease) -> Row:
        return {"of": lease.budget.id, "during": lease.period, "by": self._host, "total": lease.used}

    def take_pending(self) -> Callable[[Connection], None]:
        """What to store with the next commit. It may be repeated."""
        names = ("day", "agent", "person", "department", "model")
        totals = [
            {**dict(zip(names, key, strict=True)), "host": self._host, **self._totals[key]} for key in self._new_totals
        ]
        used = [self._use_row(lease) for lease in self._new_use]
        self._new_totals, self._new_use = set(), set()
        return lambda connection: self._spend.put(connection, totals, used)

    async def run(self) -> None:
        """Hands back the slices that are not being used, and forgets past periods."""
        day = budgets.today()
        while True:
            await asyncio.sleep(_IDLE_SECONDS / 4)
            for lease in [lease for lease in self._leases.values() if lease.spare]:
                if time.monotonic() - lease.touched > _IDLE_SECONDS and not lease.turn.locked():
                    async with lease.turn:
                        with suppress(CoterieError):
                            await self._renew(lease, None)
            if day != budgets.today() and not self._new_totals:
                day = budgets.today()
                self._totals = defaultdict(_zeros, {key: total for key, total in self._totals.items() if key[0] == day})
                self._leases = {key: lease for key, lease in self._leases.items() if day.startswith(lease.period)}
