import asyncio

import pytest

from coterie import limits
from coterie.v1 import runs_pb2 as pb
from tests.support.install import eventually
from tests.support.model_server import Answer, Fail
from tests.support.scripts import by_persona, delegating, kinds, then_report


@pytest.mark.both_setups
def test_children_run_together_and_are_shown_as_they_happen(admin, model, wire):
    workers = [admin.agent(persona="worker", description=f"Does part {n}") for n in range(3)]
    lead = admin.lead(*workers, persona="lead", model=wire)
    all_there = asyncio.Barrier(3)

    async def work(request):
        await all_there.wait()
        return Answer(f"did {request.last_user}", reasoning="private thought")

    model.script = by_persona(worker=work, lead=then_report(delegating(*workers, task="it")))
    events = list(admin.events(pb.StartRunRequest(agent=lead, text="Go.", detail=pb.DETAIL_TREE)))

    run = events[-1].finished
    assert run.output == "did it | did it | did it" and len(run.children) == 3
    assert model.requests[0].tools["delegate"]["properties"]["to"]["enum"] == workers
    assert "private thought" not in str(model.requests[-1].body) + str(events)
    for named in (event.child for event in events if event.HasField("child")):
        own = [e for e in events if named.run in (e.run, e.child.run) or e.tool_result.call_id == named.call_id]
        order = [kind for kind in kinds(own) if kind != "text"]
        assert order == ["child", "accepted", "message_end", "finished", "tool_result"]


@pytest.mark.both_setups
def test_a_cycle_is_refused_with_its_chain(admin, model):
    first = admin.lead(persona="first")
    second = admin.lead(first, persona="second")
    admin.change(first, delegates_to=[second])
    model.script = by_persona(first=then_report(delegating(second)), second=then_report(delegating(first)))
    assert f"cycle: {first} -> {second} -> {first}" in admin.run(first, "Go.").output


def test_only_listed_colleagues_can_be_reached(admin, model):
    worker, stranger = admin.agent(persona="worker"), admin.agent()
    lead = admin.lead(worker, persona="lead")
    model.script = by_persona(worker="done", lead=then_report(delegating(stranger, "nobody", f" {worker.upper()}")))
    run = admin.run(lead, "Go.")
    known, unknown, misspelled = run.output.split(" | ")
    assert known.replace(stranger, "nobody") == unknown and unknown.endswith(f"it can delegate to: {worker}")
    assert (misspelled, len(run.children)) == ("done", 1)


def test_depth_is_limited(admin, model):
    chain = [admin.agent()]
    for _ in range(limits.DEFAULT_DEPTH + 1):
        chain.append(admin.lead(chain[-1], persona=chain[-1]))
    model.script = lambda request: then_report(delegating(request.system.split()[0]))(request)
    assert "5 levels deep" in admin.run(chain[-1], "Go.").output


def test_a_failed_child_is_a_result(admin, model):
    worker = admin.agent(persona="worker")
    model.script = by_persona(worker=Fail(400, "no such model"), lead=then_report(delegating(worker)))
    run = admin.run(admin.lead(worker, persona="lead"), "Go.")
    assert run.status == pb.RUN_STATUS_COMPLETED and "ended as failed" in run.output and "no such model" in run.output


def test_a_long_answer_arrives_whole(admin, model):
    worker, answer = admin.agent(persona="worker"), "word " * 40_000 + "end"
    model.script = by_persona(
        worker=Answer(answer, deltas=50), lead=lambda r: "ok" if r.results else delegating(worker)
    )
    admin.run(admin.lead(worker, persona="lead"), "Go.")
    assert model.requests[-1].results[0].text == answer


@pytest.mark.both_setups
def test_stopping_a_parent_stops_the_tree_and_answers_its_calls(admin, model, hold):
    leaf = admin.agent(persona="leaf")
    middle = admin.lead(leaf, persona="middle")
    top = admin.lead(middle, persona="top", model="anthropic/m")
    model.script = by_persona(
        leaf=Answer("Half done", hold=hold, hold_after=1), middle=delegating(leaf, leaf), top=delegating(middle)
    )
    run = admin.start(top)
    events = admin.watch(run, pb.DETAIL_TREE)
    for _ in range(2):
        next(event for event in events if event.text)
    assert admin.show(run).status == pb.RUN_STATUS_WAITING
    assert sum(host.running for host in admin.hosts()) == 2

    ended = admin.cancel(run)

    child = admin.show(ended.children[0])
    leaves = [admin.show(grandchild) for grandchild in child.children]
    assert [each.status for each in (child, *leaves)] == [pb.RUN_STATUS_CANCELLED] * 3
    assert [each.output.strip() for each in leaves] == ["Half", "Half"]
    eventually(lambda: all(request.aborted for request in model.requests if request.system.startswith("leaf")))

    model.play("Understood.")
    assert admin.run(top, "Never mind.", session=run.session).output == "Understood."
    assert "cancelled" in next(m.text for m in model.requests[-1].messages if m.role == "tool")


@pytest.mark.both_setups
def test_a_cancel_that_races_the_start_of_children_leaves_none_running(admin, model, hold):
    worker = admin.agent(persona="worker")
    lead = admin.lead(worker, persona="lead")
    model.script = by_persona(worker=Answer("never", hold=hold), lead=delegating(*[worker] * 4))
    named = set()
    for _ in range(15):
        events = admin.events(pb.StartRunRequest(agent=lead, text="Go."))
        run = next(events).accepted
        next(events)
        named.update(admin.cancel(run).children)
    children = admin.runner.list_runs(pb.ListRunsRequest(agent=worker)).runs
    assert {child.id for child in children} == named and {child.status for child in children} <= {
        pb.RUN_STATUS_CANCELLED
    }
    eventually(lambda: not any(host.sessions for host in admin.hosts()))
