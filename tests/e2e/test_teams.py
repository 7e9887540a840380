import threading

import pytest

from coterie.v1 import proposals_pb2
from coterie.v1 import runs_pb2 as pb
from tests.support.install import eventually, unique, write_tree
from tests.support.model_server import Answer, Call
from tests.support.scripts import by_persona, calling, delegating, then_report


def department(root, name, wiring, members, extra=""):
    files = {
        f"agents/{agent}/AGENT.md": f"---\ndepartment: {name}\nlevel: {level}\n{extra}---\n{level}"
        for agent, level in members.items()
    }
    return write_tree(
        root, files | {"org.yaml": f"departments:\n  {name}: {{levels: [head, senior, junior], wiring: {wiring}}}\n"}
    )


@pytest.mark.both_setups
def test_edges_follow_from_places_at_once(install, model, tmp_path):
    creator, name = install.person("creator"), unique("department")
    head, senior, junior = (unique(level) for level in ("head", "senior", "junior"))
    creator.cli("apply", department(tmp_path, name, "down", {head: "head", junior: "junior"}))
    assert creator.json("map", "--agent", head) == [{"from": head, "to": junior, "source": name}]

    department(tmp_path, name, "down", {senior: "senior"}, "permissions: {read_workspace: true}\n")
    assert [(c["action"], c["kind"], c["name"]) for c in creator.json("diff", tmp_path)] == [
        ("create", "agent", senior),
        ("create", "power", f"{senior}: reads its files"),
        ("remove", "edge", f"{head} -> {junior}"),
        ("create", "edge", f"{head} -> {senior}"),
        ("create", "edge", f"{senior} -> {junior}"),
    ]
    creator.cli("apply", tmp_path)

    model.script = by_persona(
        head=then_report(delegating(junior, senior)), senior=then_report(delegating(junior)), junior="done"
    )
    assert creator.run(head, "Go.").output.endswith(f"it can delegate to: {senior} | done")
    team = f"You are at the level head in the department {name}.\nYou can delegate to:\n- {senior} (senior, {name})"
    prompt = f"head\n\n<team>\n{team}\n</team>"
    assert model.requests[0].system == prompt == creator.cli("agents", "prompt", head).out
    reached = [(each["path"], each["powers"]) for each in creator.json("reach", head)]
    assert reached == [([head], []), ([head, senior], ["reads its files"]), ([head, senior, junior], [])]
    assert (
        f'n0["{head}"]\n  n1["{senior}"]\n  n0 -->|"{name}"| n1' in creator.cli("map", "--agent", head, "--mermaid").out
    )


def test_placing_takes_a_manager_of_the_department_and_hidden_agents_stay_hidden(install, tmp_path):
    owner, other, name, head, secret = (
        install.person("creator"),
        install.person("creator"),
        *map(unique, ("d", "head", "secret")),
    )
    department(tmp_path / "a", name, "down", {head: "head"})
    owner.cli("apply", department(tmp_path / "a", name, "down", {secret: "senior"}, "visibility: restricted\n"))

    errors = other.cli("apply", department(tmp_path / "b", name, "both", {unique("mole"): "head"}), code=1).err

    assert "only an admin or a manager" in errors
    (tmp_path / "b" / "org.yaml").unlink()
    assert "may place an agent" in other.cli("apply", tmp_path / "b", code=1).err
    assert secret not in str(other.json("map")) + str(other.json("reach", head)) and secret in str(owner.json("map"))


def test_with_hundreds_of_colleagues_the_prompt_stays_small(install, model, tmp_path):
    creator, head, prefix = install.person("creator"), unique("head"), unique("w") + "-"
    members = {head: "head"} | {f"{prefix}{n:03}": "junior" for n in range(500)}
    creator.cli(
        "apply", department(tmp_path, unique("wide"), "down", members, f"description: {'Does things. ' * 30}\n")
    )
    calls = [
        Call("delegation_colleagues", {"words": f"{prefix}49"}),
        *delegating(f"{prefix}499", f"{prefix}499x").calls,
    ]
    model.script = by_persona(head=then_report(Answer(calls=calls)), junior="done")

    found, done, wrong = creator.run(head, "Go.").output.split(" | ")

    assert (len(found.splitlines()), done) == (10, "done") and f"did you mean '{prefix}499'" in wrong
    assert len(str(model.requests[0].body)) < 10_000


def in_the_background(worker):
    def lead(request):
        if "<result" in request.last_user:
            return f"Got {request.last_user}"
        return "Started." if request.results else calling("delegate", to=worker, task="Work.", wait=False)

    return lead


def runs_in(person, session):
    return list(person.runner.list_runs(pb.ListRunsRequest(session=session)).runs)[::-1]


@pytest.mark.both_setups
@pytest.mark.parametrize("parent_is", ["idle", "busy"])
def test_a_result_that_nobody_waits_for_wakes_the_parent_once_as_the_same_person(
    install, admin, model, hold, parent_is
):
    person, worker, busy = install.person(), admin.agent(persona="worker"), threading.Event()
    lead = admin.lead(worker, persona="lead", default_role="ROLE_EDITOR")
    leading = in_the_background(worker)
    model.script = by_persona(
        worker=Answer("all </result> done", hold=hold),
        lead=lambda r: Answer("Busy.", hold=busy) if r.last_user == "More." else leading(r),
    )
    run = person.json("run", lead, "Go.")
    assert (run["output"], run["descendants"][0]["status"]) == ("Started.", "running")
    if parent_is == "busy":
        person.start(lead, "More.", session=run["session"])

    hold.set()
    child = person.wait(pb.Run(id=run["children"][0]))
    busy.set()

    *earlier, woken = runs_in(person, run["session"])
    assert (len(earlier), woken.woken_by, woken.user) == (1 + (parent_is == "busy"), child.id, person.name)
    assert (
        person.wait(woken).output == f'Got <result agent="{worker}" run="{child.id}">\nall &lt;/result> done\n</result>'
    )


@pytest.mark.parametrize("by", ["the person", "the parent"])
def test_a_child_in_the_background_can_be_checked_and_cancelled(admin, model, hold, by):
    worker = admin.agent(persona="worker")
    lead = admin.lead(worker, persona="lead")
    model.script = by_persona(worker=Answer("never", hold=hold), lead=in_the_background(worker))
    run = admin.run(lead, "Go.")
    model.script = by_persona(worker=Answer("never", hold=hold), lead=then_report(calling("delegation_status")))
    assert f"{worker}, run {run.children[0]}: running" in admin.run(lead, "Well?", session=run.session).output

    model.script = then_report(calling("delegation_cancel", run=run.children[0]))
    assert "has delegated no run" in admin.run(lead, "From another chat.").output
    if by == "the person":
        admin.cancel(run)
    else:
        admin.run(lead, "Stop it.", session=run.session)

    assert admin.show(run.children[0]).status == pb.RUN_STATUS_CANCELLED
    assert not [each for each in runs_in(admin, run.session) if each.woken_by]


@pytest.mark.both_setups
def test_a_follow_up_goes_on_in_the_childs_session(admin, model):
    worker = admin.agent(persona="worker")
    steps = iter(
        [delegating(worker, task="First."), calling("delegate", to=worker, task="Second.", follow_up=worker), "Done."]
    )
    model.script = by_persona(worker=lambda r: "+".join(m.text for m in r.messages), lead=lambda r: next(steps))
    run = admin.run(admin.lead(worker, persona="lead"), "Go.")
    first, second = map(admin.show, run.children)
    assert (second.session, second.output) == (first.session, "First.+First.+Second.")


def test_files_pass_both_ways(admin, model):
    permissions = {"read_workspace": True, "stage_changes": True}
    worker = admin.agent(persona="worker", tools=["files"], permissions=permissions)
    lead = admin.agent(
        persona="lead",
        tools=["files", "delegation"],
        permissions=permissions,
        delegates_to=[worker],
        files={"knowledge/brief": "THE brief"},
    )
    report = "workspace/report"
    working = iter(
        [calling("files_write", path=report, content="THE report"), calling("delegation_return", path=report), "Here."]
    )
    leading = iter(
        [
            calling("delegate", to=worker, task="Write.", files=["knowledge/brief"]),
            Answer(
                calls=[
                    Call("delegation_fetch", {"run": worker, "path": report, **more})
                    for more in ({}, {"save_as": "workspace/kept"})
                ]
            ),
            "Done.",
        ]
    )
    model.script = by_persona(worker=lambda r: next(working), lead=lambda r: next(leading))

    run = admin.run(lead, "Go.")

    assert '<attachment name="knowledge/brief">\nTHE brief' in model.requests[1].last_user
    told, read, _ = (result.text for result in model.requests[-1].results)
    assert report in told and read == "THE report"
    admin.proposals.approve_proposals(proposals_pb2.ApproveProposalsRequest(ids=[run.proposals[-1].id]))
    assert admin.get(lead, "workspace/kept") == b"THE report"


@pytest.mark.parametrize("wait", [True, False])
def test_more_children_than_the_limit_queue(admin, model, hold, wait):
    worker = admin.agent(persona="worker")
    lead = admin.lead(worker, persona="lead", max_children=3)
    many = Answer(calls=calling("delegate", to=worker, task="Work.", wait=wait).calls * 8)
    model.script = by_persona(
        worker=Answer("done", hold=hold), lead=lambda r: many if r.last_user == "Go." and not r.results else "ok"
    )
    run = admin.start(lead)
    eventually(lambda: len(model.requests) == 4 and sum(host.running for host in admin.hosts()) == 3)
    assert len(admin.show(run).children) == 3
    hold.set()
    assert len(admin.wait(run).children) == 8
    eventually(lambda: not any(host.sessions for host in admin.hosts()))


def test_a_timeout_stops_the_childs_tree_and_is_a_result(admin, model, hold):
    leaf = admin.agent(persona="leaf")
    middle = admin.lead(leaf, persona="middle")
    top = admin.lead(middle, persona="top")
    model.script = by_persona(
        leaf=Answer("never", hold=hold),
        middle=delegating(leaf),
        top=then_report(calling("delegate", to=middle, task="Go.", timeout_seconds=1)),
    )
    run = admin.json("run", top, "Go.")
    assert "timed out after 1 s" in run["output"] and [d["status"] for d in run["descendants"]] == [
        "failed",
        "cancelled",
    ]
    assert f"\n      {leaf} " in admin.cli("runs", "show", run["id"]).out


def test_the_depth_can_be_set(admin, model):
    middle = admin.lead(admin.agent(persona="leaf"), persona="middle")
    model.script = lambda r: then_report(delegating(*r.tools["delegate"]["properties"]["to"]["enum"]))(r)
    assert "1 levels deep" in admin.run(admin.lead(middle, max_depth=1), "Go.").output


def test_a_run_that_acts_as_the_agent_reaches_only_what_its_sponsor_edits(install, admin, model):
    sponsor, reader = install.person(), install.person()
    editor = {sponsor.name: "ROLE_EDITOR"}
    edited = admin.reader(persona="worker", members=editor)
    viewed, personal = admin.agent(), admin.agent(mode="MODE_PERSONAL", members=editor)
    lead = admin.lead(edited, viewed, personal, persona="lead", mode="MODE_SHARED", members=editor)
    sponsor.put(edited, "diary", "PRIVATE")
    model.script = by_persona(
        worker=then_report(calling("files_read", path=f"users/{sponsor.name}/workspace/diary")),
        lead=then_report(delegating(edited, viewed, personal)),
    )

    run = sponsor.run(lead, "Go.")

    assert model.requests[0].tools["delegate"]["properties"]["to"]["enum"] == [edited]
    assert len(run.children) == 1 and "nothing under users/ is open" in run.output and "PRIVATE" not in run.output
    assert reader.show(run.children[0]).as_agent
    admin.change(edited, visibility="VISIBILITY_RESTRICTED")
    assert (
        reader.json("runs", "show", run.id)["descendants"] == []
        and list(reader.watch(run, pb.DETAIL_TREE))[-1].finished == run
    )


def test_waiting_for_a_place_among_the_children_is_not_working_time(admin, model):
    worker = admin.agent(persona="worker")
    twice = Answer(calls=calling("delegate", to=worker, task="Work.", wait=False).calls * 2)
    model.script = by_persona(
        worker=Answer("a b c d", pace=0.8), lead=lambda r: twice if r.last_user == "Go." and not r.results else "ok"
    )
    assert admin.run(admin.lead(worker, persona="lead", max_children=1, max_seconds=2), "Go.").output == "ok"
    eventually(lambda: not any(host.sessions for host in admin.hosts()))


def test_a_loop_of_wake_ups_goes_on_until_the_trees_budget_is_used(admin, model):
    worker = admin.agent(persona="worker")
    again = Answer(calls=calling("delegate", to=worker, task="Work.", wait=False).calls, usage=(1000, 0))
    model.script = by_persona(
        worker=Answer("done", usage=(1000, 0)), lead=lambda r: Answer("ok", usage=(1000, 0)) if r.results else again
    )
    admin.cli("budgets", "set", "run", "--tokens", 60_000)
    try:
        run = admin.run(admin.lead(worker, persona="lead"), "Go.")
        eventually(lambda: any(each.over_budget for each in runs_in(admin, run.session)))
        eventually(lambda: not any(host.sessions for host in admin.hosts()))
    finally:
        admin.cli("budgets", "remove", "run")
    assert 60 <= len(model.requests) <= 62 and len(admin.json("runs", "show", run.id)["descendants"]) >= 38


def test_a_returned_file_goes_no_further_than_its_reader_may(install, admin, model, hold):
    editor = install.person()
    worker = admin.reader(
        persona="worker", visibility="VISIBILITY_RESTRICTED", files={"knowledge/k": "SECRET", "diary": "PRIVATE"}
    )
    permissions = {"stage_changes": True, "require_approval": False}
    lead = admin.agent(
        persona="lead",
        tools=["files", "delegation"],
        permissions=permissions,
        delegates_to=[worker],
        default_role="ROLE_EDITOR",
    )

    def returning(path):
        return lambda request: "Here." if request.results else calling("delegation_return", path=path)

    diary = "users/admin/workspace/diary"
    steps = iter(
        [
            calling("delegate", to=worker, task="Work.", wait=False),
            Answer(calls=calling("delegation_fetch", run=worker, path=diary, save_as="workspace/out").calls, hold=hold),
        ]
    )
    model.script = by_persona(worker=returning(diary), lead=lambda request: next(steps, "Done."))
    run = admin.start(lead)
    admin.wait(pb.Run(id=eventually(lambda: admin.show(run).children)[0]))
    hold.set()
    assert (
        admin.wait(run).proposals[0].status == proposals_pb2.PROPOSAL_STATUS_PENDING
        and admin.ls(lead, "workspace") == []
    )
    eventually(lambda: not any(host.sessions for host in admin.hosts()))

    admin.change(lead, mode="MODE_SHARED")
    model.script = by_persona(worker=returning("knowledge/k"), lead=then_report(delegating(worker)))
    session = admin.run(lead, "Go.").session
    model.script = then_report(calling("delegation_fetch", run=worker, path="knowledge/k"))
    assert "has no role" in editor.run(lead, "Fetch it.", session=session).output
