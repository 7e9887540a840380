"""Budgets, usage reports and the emergency stop. The hosts enforce them."""

import math
from collections.abc import Collection
from datetime import date

from coterie import access, budgets, ids, limits, names, paging
from coterie.access import Action
from coterie.directory import EVERYTHING
from coterie.errors import denied, invalid, not_found
from coterie.rpc.serving import Caller
from coterie.storage.audit import event
from coterie.storage.spend import Spend
from coterie.v1 import budgets_pb2 as pb
from coterie.v1.people_pb2 import User
from coterie_registry.edits import Edit, edit
from coterie_registry.hub import Hub

_LARGEST = 1e15
_DEFAULT_TREE = pb.Budget(scope=pb.BUDGET_SCOPE_RUN, unit=pb.UNIT_TOKENS, limit=limits.DEFAULT_TREE_TOKENS)


def _day(text: str, default: str) -> str:
    try:
        return date.fromisoformat(text.strip() or default).isoformat()
    except ValueError:
        raise invalid(f"{names.quoted(text)} is not a day; write it as 2027-01-31") from None


class BudgetService:
    def __init__(self, hub: Hub, spend: Spend) -> None:
        self._hub = hub
        self._directory = hub.directory
        self._spend = spend

    def _may_set(self, user: User, budget: pb.Budget) -> bool:
        if budget.scope == pb.BUDGET_SCOPE_AGENT:
            return bool(access.decide(user, self._directory.agents[budget.name], Action.MANAGE))
        department = (
            self._directory.departments.get(budget.name) if budget.scope == pb.BUDGET_SCOPE_DEPARTMENT else None
        )
        return access.is_admin(user) or (department is not None and user.name in department.managers)

    def _named(self, user: User, given: pb.Budget) -> pb.Budget:
        """The budget that a request means, if the person may set it."""
        budget = pb.Budget(scope=given.scope, name=names.canonical(given.name), period=given.period, unit=given.unit)
        if budget.scope == pb.BUDGET_SCOPE_AGENT:
            access.agent_for(self._directory, user, budget.name, Action.MANAGE)
        if not self._may_set(user, budget):
            raise denied("only an admin, or a manager of the agent or department, may set this budget")
        if budget.scope == pb.BUDGET_SCOPE_RUN:
            if budget.period or budget.unit != pb.UNIT_TOKENS:
                raise invalid("the budget of a run tree is in tokens, and has no period")
        elif not all(
            0 < value in enum.values()
            for value, enum in ((budget.scope, pb.BudgetScope), (budget.period, pb.Period), (budget.unit, pb.Unit))
        ):
            raise invalid("a budget needs a scope, a period and a unit")
        if bool(budget.name) != (budget.scope not in (pb.BUDGET_SCOPE_RUN, pb.BUDGET_SCOPE_ORGANIZATION)):
            raise invalid("the budget of a department, an agent or a person needs its name, and the others take none")
        if budget.name and (fault := names.fault(budget.name)):
            raise invalid(fault)
        return budget

    async def _stored(self, change: Edit, user: User, budget: pb.Budget) -> pb.Budget | None:
        stored = await change.read(self._directory.budgets, budgets.key_of(budget))
        if stored and stored.set_by_admin:
            access.require_admin(user, "change a budget that an admin set")
        return stored

    def _audit(self, change: Edit, user: User, action: str, budget: pb.Budget, detail: str = "") -> None:
        agent = budget.name if budget.scope == pb.BUDGET_SCOPE_AGENT else ""
        change.audit(event(user.name, action, budgets.describe(budget), detail, agent=agent))

    async def _with_use(self, stored: list[pb.Budget]) -> list[pb.Budget]:
        shown = [pb.Budget.FromString(budget.SerializeToString()) for budget in stored]
        counted = [budget for budget in shown if budget.period]
        spent = await self._spend.spent([(budget, budgets.period_of(budget, budgets.today())) for budget in counted])
        for budget, used in zip(counted, spent, strict=True):
            near = pb.BUDGET_STATE_WARNING if used >= budget.limit * budgets.WARNING_SHARE else pb.BUDGET_STATE_OK
            budget.used, budget.state = used, pb.BUDGET_STATE_EXHAUSTED if used >= budget.limit else near
        return shown

    async def SetBudget(self, request: pb.SetBudgetRequest, caller: Caller) -> pb.SetBudgetResponse:
        user, directory = caller.user, self._directory
        budget = self._named(user, request.budget)
        budget.limit, budget.set_by_admin = request.budget.limit, access.is_admin(user)
        if not (math.isfinite(budget.limit) and 0 <= budget.limit <= _LARGEST):
            raise invalid(f"the limit must be from 0 to {_LARGEST:,.0f}")
        known: dict[int, Collection[str]] = {
            pb.BUDGET_SCOPE_PERSON: directory.users,
            pb.BUDGET_SCOPE_DEPARTMENT: directory.departments,
        }
        if budget.scope in known and budget.name not in (table := known[budget.scope]):
            kind = names.words(pb.BudgetScope.DESCRIPTOR)[budget.scope]
            raise not_found(f"there is no {kind} {names.quoted(budget.name)}{names.did_you_mean(budget.name, table)}")

        async def decide(change: Edit) -> None:
            stored = await self._stored(change, user, budget)
            budget.id = stored.id if stored else ids.fresh()
            change.put(directory.budgets, budgets.key_of(budget), budget)
            self._audit(change, user, "budget.set", budget, f"{budget.limit:,g}")

        await edit(self._hub, decide)
        return pb.SetBudgetResponse(budget=(await self._with_use([budget]))[0])

    async def RemoveBudget(self, request: pb.RemoveBudgetRequest, caller: Caller) -> pb.RemoveBudgetResponse:
        budget = self._named(caller.user, request.budget)

        async def decide(change: Edit) -> None:
            if await self._stored(change, caller.user, budget) is None:
                raise not_found(f"{budgets.describe(budget)} is not set; `coterie budgets` shows those that are")
            change.put(self._directory.budgets, budgets.key_of(budget), None)
            self._audit(change, caller.user, "budget.remove", budget)

        await edit(self._hub, decide)
        return pb.RemoveBudgetResponse()

    async def ListBudgets(self, request: pb.ListBudgetsRequest, caller: Caller) -> pb.ListBudgetsResponse:
        user, table = caller.user, {budgets.TREE_KEY: _DEFAULT_TREE, **self._directory.budgets}

        def visible(budget: pb.Budget) -> bool:
            own = budget.scope == pb.BUDGET_SCOPE_PERSON and budget.name == user.name
            return own or budget.scope == pb.BUDGET_SCOPE_RUN or self._may_set(user, budget)

        listed = ((key, table[key]) for key in paging.names_after(table, request.page_token) if visible(table[key]))
        found, token = paging.page(listed, request.page_size)
        return pb.ListBudgetsResponse(budgets=await self._with_use(found), next_page_token=token)

    async def ListUsage(self, request: pb.ListUsageRequest, caller: Caller) -> pb.ListUsageResponse:
        user, only = caller.user, {}
        sees_all = access.is_admin(user)
        if request.agent:
            agent = access.agent_for(self._directory, user, request.agent, Action.SEE)
            only["agent"], sees_all = agent.spec.name, bool(access.decide(user, agent, Action.MANAGE))
        if not sees_all:
            only["person"] = user.name
        if not request.page_token.isprintable():
            raise invalid("the page token is not one that this list gave")
        today, size = budgets.today(), paging.page_size(request.page_size)
        days = (_day(request.since, today[:8] + "01"), _day(request.until, today))
        by = names.words(pb.Grouping.DESCRIPTOR).get(request.by, "agent")
        found = await self._spend.report(by, days, only, request.page_token, size + 1)
        rows, token = paging.page((("/" + row.name, row) for row in found), size)
        return pb.ListUsageResponse(rows=rows, next_page_token=token)

    async def _set_stop(self, user: User, name: str, stop: pb.EmergencyStop | None) -> None:
        if name:
            name = access.agent_for(self._directory, user, name, Action.MANAGE).spec.name
        else:
            access.require_admin(user, "pause or resume everything")
        if stop:
            stop.agent, stop.by, stop.by_admin = name, user.name, access.is_admin(user)

        async def decide(change: Edit) -> None:
            stored = await change.read(self._directory.stops, name or EVERYTHING)
            if stored and stored.by_admin:
                access.require_admin(user, "change a pause that an admin made")
            if stored != stop:
                change.put(self._directory.stops, name or EVERYTHING, stop)
                change.audit(event(user.name, "pause" if stop else "resume", name or "everything", agent=name))

        await edit(self._hub, decide)

    async def Pause(self, request: pb.PauseRequest, caller: Caller) -> pb.PauseResponse:
        stop = pb.EmergencyStop(cancel=request.cancel)
        await self._set_stop(caller.user, request.agent, stop)
        return pb.PauseResponse(stop=stop)

    async def Resume(self, request: pb.ResumeRequest, caller: Caller) -> pb.ResumeResponse:
        await self._set_stop(caller.user, request.agent, None)
        return pb.ResumeResponse()
