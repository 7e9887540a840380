"""How budgets are named, and which ones a model call counts against."""

import time

from coterie import limits
from coterie.directory import Directory
from coterie.names import words
from coterie.v1 import budgets_pb2 as pb
from coterie.v1.agents_pb2 import Agent
from coterie.v1.people_pb2 import User

WARNING_SHARE = 0.8
TREE_KEY = f"{pb.BUDGET_SCOPE_RUN}:"


def key_of(budget: pb.Budget) -> str:
    if budget.scope == pb.BUDGET_SCOPE_RUN:
        return TREE_KEY
    return f"{budget.scope}:{budget.name}:{budget.period}:{budget.unit}"


def today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


def period_of(budget: pb.Budget, day: str) -> str:
    """The start that all the days of the period share."""
    return day if budget.period == pb.PERIOD_DAY else day[:7]


def describe(budget: pb.Budget) -> str:
    """Without its figures, as people who may not see those are told of it too."""
    if budget.scope == pb.BUDGET_SCOPE_RUN:
        return "the token budget of each run tree"
    period = "daily" if budget.period == pb.PERIOD_DAY else "monthly"
    unit = "money" if budget.unit == pb.UNIT_USD else "token"
    return f"the {period} {unit} budget of the {words(pb.BudgetScope.DESCRIPTOR)[budget.scope]} {budget.name}".strip()


def covering(directory: Directory, user: User, agent: Agent) -> list[pb.Budget]:
    """Always in the same order, so that calls which wait for one while holding another cannot deadlock."""
    if not directory.budgets:
        return []
    scopes = (
        (pb.BUDGET_SCOPE_PERSON, user.name),
        (pb.BUDGET_SCOPE_AGENT, agent.spec.name),
        (pb.BUDGET_SCOPE_DEPARTMENT, agent.spec.department),
        (pb.BUDGET_SCOPE_ORGANIZATION, ""),
    )
    keys = (
        f"{scope}:{name}:{period}:{unit}"
        for scope, name in scopes
        for period in (pb.PERIOD_DAY, pb.PERIOD_MONTH)
        for unit in (pb.UNIT_TOKENS, pb.UNIT_USD)
    )
    return [directory.budgets[key] for key in keys if key in directory.budgets]


def tree_tokens(directory: Directory) -> int:
    budget = directory.budgets.get(TREE_KEY)
    return int(budget.limit) if budget else limits.DEFAULT_TREE_TOKENS
