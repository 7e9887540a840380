import asyncio

import pytest

from coterie.client.aio import AsyncClient
from coterie.v1 import runs_pb2 as pb
from tests.support.install import eventually, unique, write_tree
from tests.support.model_server import Answer
from tests.support.scripts import by_persona, calling, delegating, read_until, then_report


def budget_of(person, name):
    return next(budget for budget in person.json("budgets") if budget["name"] == name)


@pytest.mark.both_setups
def test_a_budget_counts_earlier_spend_warns_and_then_stops(admin, model):
    agent = admin.agent()
    model.play(Answer("ok", usage=(250, 50)))
    admin.run(agent, "Before the budget.")
    admin.cli("budgets", "set", "agent", agent, "--tokens", 1000, "--per", "day")

    runs = [admin.run(agent, "Go.") for _ in range(4)]

    assert [(run.output, len(run.warnings), run.over_budget) for run in runs] == [
        ("ok", 0, False),
        *[("ok", 1, False)] * 2,
        ("", 0, True),
    ]
    assert (
        runs[-1].status == pb.RUN_STATUS_FAILED
        and f"daily token budget of the agent {agent} is used up" in runs[-1].error
    )
    assert (budget_of(admin, agent)["used"], budget_of(admin, agent)["state"], len(model.requests)) == (
        1200,
        "exhausted",
        4,
    )
    response = admin.http().post(
        "/v1/chat/completions", json={"model": agent, "messages": [{"role": "user", "content": "x"}]}
    )
    assert (response.status_code, response.json()["error"]["code"]) == (429, "insufficient_quota")

    admin.cli("budgets", "set", "agent", agent, "--tokens", 5000, "--per", "day")
    assert admin.run(agent, "Go.").output == "ok"


@pytest.mark.both_setups
async def test_a_thousand_runs_at_once_overshoot_by_at_most_one_call(install, admin, model):
    agent = admin.agent(model=install.provider(input_price=10, output_price=10, max_output_tokens=1000))
    admin.cli("budgets", "set", "agent", agent, "--usd", 3)
    model.play(Answer("a b", usage=(10, 990), pace=0.05))
    async with AsyncClient(install.url, admin.token) as client:
        runs = await asyncio.gather(*(client.run(agent, "Go.") for _ in range(1000)))

    assert len(model.requests) in (300, 301) and sum(run.over_budget for run in runs) == 1000 - len(model.requests)
    (row,) = admin.json("usage", "--agent", agent)
    assert (
        row["cost_usd"]
        == pytest.approx(len(model.requests) * 0.01)
        == pytest.approx(sum(run.usage.cost_usd for run in runs))
    )


def test_a_money_cap_rules_out_a_model_with_no_price(install, admin, model):
    person, priced = install.person(), install.provider(input_price=1, output_price=1)
    admin.cli("budgets", "set", "person", person.name, "--usd", 10)
    assert "price is unknown" in person.run(admin.agent(), "Go.").error and not model.requests
    assert person.run(admin.agent(fallback_models=[priced]), "Go.").model == priced
    assert admin.run(admin.agent(), "Others are not capped.").output == "ok"


def test_a_department_and_the_organization_have_budgets_too(admin, model, tmp_path):
    department, agent = unique("department"), unique("agent")
    place = f"---\ndepartment: {department}\nlevel: head\n---\n"
    admin.cli(
        "apply",
        write_tree(
            tmp_path,
            {"org.yaml": f"departments: {{{department}: {{levels: head}}}}", f"agents/{agent}/AGENT.md": place},
        ),
    )
    for scope in (["department", department], ["organization"]):
        admin.cli("budgets", "set", *scope, "--tokens", 0)
        try:
            assert f"of the {' '.join(scope)} is used up" in admin.run(agent, "Go.").error
        finally:
            admin.cli("budgets", "remove", *scope, "--tokens")
    assert admin.run(agent, "Go.").output == "ok"
    assert {"name": department, "calls": 1}.items() <= next(
        r for r in admin.json("usage", "--by", "department") if r["name"] == department
    ).items()


def test_a_cancelled_call_gives_its_reservation_back(admin, model, hold):
    agent = admin.agent()
    admin.cli("budgets", "set", "agent", agent, "--tokens", 2000)
    model.play(Answer("never", hold=hold), "ok")
    first = admin.start(agent)
    eventually(lambda: model.requests)
    second = admin.start(agent)
    admin.cancel(first)
    assert admin.wait(second).output == "ok"


def test_the_cap_on_a_run_tree_covers_what_it_delegates(admin, model):
    worker = admin.reader(persona="worker")
    lead = admin.lead(worker, persona="lead")
    spending = {"usage": (1000, 0)}
    model.script = by_persona(
        worker=Answer(calls=calling("files_list").calls, **spending),
        lead=Answer(calls=delegating(worker, worker).calls, **spending),
    )
    admin.cli("budgets", "set", "run", "--tokens", 20_000)
    try:
        run = admin.run(lead, "Go.")
    finally:
        admin.cli("budgets", "remove", "run")
    assert run.over_budget and 20_000 <= run.tree_usage.input_tokens == 1000 * len(model.requests) <= 21_000


def test_who_may_set_and_see_budgets_and_usage(install, admin, model):
    creator, member = install.person("creator"), install.person()
    agent = creator.agent()
    member.run(agent, "Go.")
    creator.cli("budgets", "set", "agent", agent, "--tokens", 10**6)
    admin.cli("budgets", "set", "agent", agent, "--usd", 5)
    assert "an admin set" in creator.cli("budgets", "remove", "agent", agent, "--usd", code=1).err
    member.cli("budgets", "set", "person", member.name, "--tokens", 1, code=1)
    assert [budget["scope"] for budget in member.json("budgets")] == ["run"]
    assert [(row["name"], row["cost_usd"]) for row in member.json("usage", "--by", "person")] == [(member.name, None)]
    assert creator.json("usage") == [] and creator.json("usage", "--agent", agent)[0]["calls"] == 1


@pytest.mark.both_setups
def test_a_pause_refuses_new_runs_and_holds_a_tree_until_it_ends(install, admin, model, hold):
    person, worker = install.person(), admin.reader(persona="worker")
    lead = admin.lead(worker, persona="lead", default_role="ROLE_EDITOR")
    listing = Answer("Looking.", calls=calling("files_list").calls, hold=hold, hold_after=1)
    model.script = by_persona(worker=then_report(listing), lead=then_report(delegating(worker)))
    stream = person.events(pb.StartRunRequest(agent=lead, text="Go.", detail=pb.DETAIL_TREE))
    read_until(stream, "text")
    person.cli("pause", lead, code=1)

    admin.cli("pause", lead)
    hold.set()

    assert read_until(stream, "notice")[-1].notice == f"admin has paused {lead}"
    assert "has paused" in person.cli("run", lead, "Another.", code=1).err
    assert len(model.requests) == 2 and not any(host.running for host in admin.hosts())
    admin.cli("resume", lead)
    assert list(stream)[-1].finished.output == "There are no files here."


def test_everything_can_be_stopped(install, admin, model, hold):
    person, agent = install.person(), admin.reader()
    model.play(Answer(calls=calling("files_list").calls, hold=hold))
    run = person.start(agent)
    eventually(lambda: model.requests)
    admin.cli("pause", "--all", "--cancel")
    try:
        hold.set()
        assert (person.wait(run).status, len(model.requests)) == (pb.RUN_STATUS_CANCELLED, 1)
        assert "Paused by admin" in person.cli("status").out
    finally:
        admin.cli("resume", "--all")
