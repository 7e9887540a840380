"""The role x mode x action table, held against the gate and against what really happens."""

import pytest
from google.protobuf.message_factory import GetMessageClass

from coterie import access, names, paths
from coterie.access import Action, AsAgent
from coterie.client import Code, CoterieError
from coterie.directory import Directory
from coterie.rpc.rules import RULES, Rule
from coterie.rpc.serving import Server
from coterie.v1 import access_pb2, agents_pb2, memory_pb2
from coterie.v1 import runs_pb2 as pb
from coterie.v1.people_pb2 import User
from coterie_app.services import PUBLIC_SERVICES
from tests.support.access_table import MODES, PAGE, ROLES, ROWS, allows, with_table
from tests.support.install import eventually
from tests.support.model_server import Answer
from tests.support.scripts import calling, read_until, then_report

MODE = {word: number for number, word in names.words(agents_pb2.Mode.DESCRIPTOR).items()}
METHODS = [method for service in PUBLIC_SERVICES for method in service.methods]


def refused(call, *arguments):
    try:
        call(*arguments)
    except CoterieError as error:
        return error.code is Code.PERMISSION_DENIED or "there is no agent" in error.message
    return False


def attempt(person, agent, action, path):
    """The call that does an action, where the API has one."""
    return {
        "see": lambda: person.agents.get_agent(agents_pb2.GetAgentRequest(name=agent)),
        "chat": lambda: person.run(agent, "Go."),
        "read": lambda: person.get(agent, path),
        "write": lambda: person.put(agent, path, "text"),
        "recall": lambda: person.memory.list_memories(memory_pb2.ListMemoriesRequest(agent=agent)),
        "remember": lambda: person.memory.put_memory(memory_pb2.PutMemoryRequest(agent=agent, key="k", text="t")),
        "manage": lambda: person.runner.get_prompt(pb.GetPromptRequest(agent=agent)),
    }.get(action)


@pytest.mark.parametrize("mode", MODES)
def test_the_table(install, admin, model, mode):
    people = {role: install.person() for role in (None, *ROLES)}
    members = {person.name: f"ROLE_{role.upper()}" for role, person in people.items() if role}
    agent = admin.agent(mode=MODE[mode], visibility="VISIBILITY_RESTRICTED", members=members)
    for role, person in people.items():
        for action, pattern, least in ROWS:
            path = pattern.replace("ME", person.name).replace("OTHER", "admin")
            allowed = allows(least[MODES.index(mode)], role)
            if role:
                answer = person.access.check_access(
                    access_pb2.CheckAccessRequest(agent=agent, action=action, path=path)
                )
                assert (answer.allowed, bool(answer.reason)) == (allowed, True), (role, action, path)
            if call := attempt(person, agent, action, path):
                assert refused(call) != allowed, (role, action, path)


@pytest.mark.parametrize("mode", MODES)
def test_the_table_for_a_run_that_acts_as_the_agent(mode):
    for role in ROLES:
        who = AsAgent(User(id="1", name="me"))
        agent = agents_pb2.Agent(spec={"mode": MODE[mode], "members": {"me": f"ROLE_{role.upper()}"}})
        for action, path, least in ROWS:
            decision = access.decide(who, agent, Action(action), paths.resolve(path, access.home_of(who, agent)))
            assert decision.allowed == (mode != "personal" and allows(least[-1], role)), (role, action, path)


def test_the_docs_show_the_table():
    assert "| manage |" in PAGE.read_text() and with_table(PAGE.read_text()) == PAGE.read_text()


async def test_every_rpc_has_a_rule_and_one_without_cannot_be_served(monkeypatch):
    assert set(RULES) == {method.full_name for method in METHODS}
    monkeypatch.delitem(RULES, "coterie.v1.MemoryService.PutMemory")
    service = memory_pb2.DESCRIPTOR.services_by_name["MemoryService"]
    with pytest.raises(KeyError, match="PutMemory"):
        Server(Directory(), "token").add(service, type("Handler", (), dict.fromkeys(service.methods_by_name, print)))


def test_each_rule_keeps_an_outsider_out(install, admin, model):
    outsider = install.person()
    agent = admin.agent(visibility="VISIBILITY_RESTRICTED", tools=["memory"])
    model.script = then_report(calling("memory_save", key="k", text="t"))
    run = admin.run(agent, "Go.")
    meeting = admin.meet(admin.agent(), admin.agent(), max_turns=3)
    for method in (m for m in METHODS if RULES[m.full_name] not in (Rule.OPEN, Rule.PERSON)):
        service = method.containing_service
        thing = {"ProposalService": run.proposals[0].id, "MeetingService": meeting.id}.get(service.name, run.id)
        values = {
            "agent": agent,
            "name": agent,
            "text": "x",
            "topic": "x",
            "facilitator": agent,
            "id": thing,
            "ids": [thing],
        }
        values |= {"spec": {"name": agent}, "budget": {"scope": "BUDGET_SCOPE_AGENT", "name": agent}}
        request = GetMessageClass(method.input_type)(
            **{k: v for k, v in values.items() if k in method.input_type.fields_by_name}
        )
        path, response = f"/{service.full_name}/{method.name}", GetMessageClass(method.output_type)
        with pytest.raises(CoterieError) as refusal:
            if method.client_streaming or method.server_streaming:
                list(outsider.client._http.stream(path, request, response))
            else:
                outsider.client._http.unary(path, request, response)
        by_platform_role = RULES[method.full_name] in (Rule.ADMIN, Rule.BUILDER)
        assert refusal.value.code is (Code.PERMISSION_DENIED if by_platform_role else Code.NOT_FOUND), method.name


def test_can_i_explains_tools_too(install, admin):
    person = install.person()
    agent = admin.agent(tools=["files"], permissions={"stage_changes": True})
    assert person.cli("can-i", agent, "files_write", "a.md").out.startswith("yes: ")
    assert "takes contributor" in person.json("can-i", agent, "files_write", "workspace/a.md", code=1)["reason"]
    assert "read_workspace turned off" in person.cli("can-i", agent, "files_read", code=1).out
    assert "did you mean 'write'" in person.cli("can-i", agent, "wirte", code=1).err


@pytest.mark.both_setups
def test_revoking_a_role_stops_a_running_runs_next_tool_call(install, admin, model, hold):
    person = install.person()
    agent = admin.reader(
        visibility="VISIBILITY_RESTRICTED", members={person.name: "ROLE_VIEWER"}, files={"knowledge/a": "SECRET"}
    )
    model.play(Answer("Reading.", calls=calling("files_read", path="knowledge/a").calls, hold=hold, hold_after=1))
    stream = person.events(pb.StartRunRequest(agent=agent, text="Go."))
    read_until(stream, "text")
    admin.change(agent, members={})
    hold.set()

    *_, result, end = stream
    assert "has no role" in result.tool_result.text and "has no role" in end.finished.error and len(model.requests) == 1


def test_a_shared_chat_is_read_by_all_and_written_by_editors_as_the_agent(install, admin, model):
    viewer, first, second, outsider = (install.person() for _ in range(4))
    members = {viewer.name: "ROLE_VIEWER", first.name: "ROLE_EDITOR", second.name: "ROLE_EDITOR"}
    agent = admin.agent(
        tools=["files", "memory"],
        permissions={"read_workspace": True},
        visibility="VISIBILITY_RESTRICTED",
        members=members,
    )
    first.put(agent, "diary.md", "PRIVATE file")
    first.put(agent, f"users/{first.name}/context/me.md", "PRIVATE context")
    first.cli("memory", "set", "me", "PRIVATE memory")
    before = first.run(agent, "PRIVATE chat")
    admin.change(agent, mode="MODE_SHARED")
    model.reset()
    model.script = lambda r: (
        "ok"
        if r.results
        else Answer(
            calls=[
                *calling("files_read", path=f"users/{first.name}/workspace/diary.md").calls,
                *calling("memory_read", key="me").calls,
                *calling("files_list").calls,
            ],
            usage=(100, 0),
        )
    )

    one = first.run(agent, "From the first.")
    two = second.run(agent, "From the second.", session=one.session)

    assert (one.as_agent, one.user, two.user) == (True, first.name, second.name)
    assert not [
        request for request in model.requests if "PRIVATE" in str(request.body) or "diary.md (" in str(request.body)
    ]
    assert [run["input"] for run in viewer.json("runs", "list", "--agent", agent)] == [two.input, one.input]
    assert viewer.wait(one) == one and [s["id"] for s in viewer.json("sessions", "list", "--agent", agent)] == [
        one.session
    ]
    assert refused(viewer.run, agent, "Me too.") and refused(viewer.cancel, one)
    with pytest.raises(CoterieError, match="no run"):
        outsider.show(one)
    spent = {row["name"]: row["calls"] for row in admin.json("usage", "--agent", agent, "--by", "person")}
    assert spent == {first.name: 3, second.name: 2}

    with pytest.raises(CoterieError, match="changed its mode"):
        first.run(agent, "Go on.", session=before.session)
    admin.change(agent, mode="MODE_PERSONAL")
    assert (
        first.get(agent, "diary.md") == b"PRIVATE file"
        and first.run(agent, "Go on.", session=before.session).output == "ok"
    )


def test_a_watcher_who_loses_their_role_gets_no_more(install, admin, model, hold):
    viewer = install.person()
    agent = admin.agent(mode="MODE_SHARED", visibility="VISIBILITY_RESTRICTED", members={viewer.name: "ROLE_VIEWER"})
    model.play(Answer("Before SECRET", hold=hold, hold_after=1))
    stream = viewer.watch(admin.start(agent))
    read_until(stream, "text")
    admin.change(agent, members={})
    hold.set()
    with pytest.raises(CoterieError, match="no run"):
        next(stream)


def test_context_loads_only_for_its_person_and_setup_until_it_is_done(install, admin, model):
    ana, bo = install.person(), install.person()
    agent = admin.agent(files={"config/user-setup.md": "ASK their name"})
    ana.put(agent, f"users/{ana.name}/context/me.md", "ANA likes tea")
    model.script = lambda r: calling("setup_complete") if r.last_user == "Done." and not r.results else "ok"

    def prompt_of(person, text="Hello."):
        run = person.run(agent, text)
        return model.requests[-1].system, run

    assert "ASK their name" in prompt_of(bo)[0] and "ANA" not in model.requests[-1].system
    assert bo.get(agent, f"users/{bo.name}/context/user-setup.md") == b"ASK their name"
    (proposal,) = prompt_of(ana, "Done.")[1].proposals
    assert "ASK their name" in prompt_of(ana)[0]
    ana.cli("proposals", "approve", proposal.id)
    assert (
        "ASK" not in prompt_of(ana)[0] and "ANA likes tea" in model.requests[-1].system and not model.requests[-1].tools
    )
    assert "ASK their name" in prompt_of(bo)[0]


@pytest.mark.both_setups
def test_the_audit_log_says_who_changed_approved_or_was_refused_what(install, admin, model):
    person, other = install.person(), install.person()
    agent = admin.agent(tools=["files"], permissions={"stage_changes": True})
    admin.change(agent, permissions={"stage_changes": True, "require_approval": False})
    assert refused(person.put, agent, "workspace/a", "x")
    model.script = then_report(
        calling("files_write", path=f"users/{person.name}/context/SECRET-name.md", content="SECRET")
    )
    person.cli("proposals", "approve", person.run(agent, "Go.").proposals[0].id)
    model.script = then_report(calling("files_read", path="SECRET-path"))
    person.run(agent, "SECRET words")

    def log():
        events = admin.json("audit", "--agent", agent)
        return len(events) == 5 and events

    events = eventually(log)
    assert [(e["actor"], e["action"], e["refused"]) for e in events][::-1] == [
        ("admin", "agent.create", False),
        ("admin", "agent.update", False),
        (person.name, "PutFile", True),
        (person.name, "proposal.approve", False),
        (person.name, "tool.files_read", True),
    ]
    assert "require_approval off" in events[3]["detail"] and "SECRET" not in str(events)
    assert not other.json("audit", "--agent", agent) and len(person.json("audit", "--agent", agent)) == 1


def test_retiring_deletes_the_agents_memory_and_keeps_the_rest(install, admin, model):
    person = install.person()
    agent = admin.agent(automations={"digest": {"every": "4h", "prompt": "Sum up."}})
    lead = admin.lead(agent)
    admin.cli("memory", "set", "fact", "AGENT fact", "--agent", agent)
    person.put(agent, "mine.md", "still mine")
    run = person.run(agent, "Hello.")
    assert "deletes the memory" in admin.cli("agents", "retire", agent, code=1).err

    admin.cli("agents", "retire", agent, "--yes")

    assert agent not in str(person.json("agents", "list")) + str(person.openai().models.list())
    assert "is retired" in person.cli("run", agent, "More.", "--session", run.session, code=1).err
    assert person.show(run) == run and person.get(agent, "mine.md") == b"still mine"
    assert "is taken" in admin.cli("agents", "create", agent, code=1).err
    admin.run(lead, "Go.")
    assert not model.requests[-1].tools

    assert admin.json("agents", "restore", agent)["disabled_automations"] == ["digest"]
    person.run(agent, "More.", session=run.session)
    assert "AGENT fact" not in model.requests[-1].system and admin.json("memory", "--agent", agent) == []
