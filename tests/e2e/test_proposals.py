import base64
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from coterie import limits
from coterie.client import Code, CoterieError
from coterie.v1 import memory_pb2, proposals_pb2
from coterie.v1 import runs_pb2 as pb
from tests.support.install import eventually, unique
from tests.support.model_server import Answer, Call
from tests.support.scripts import by_persona, calling, delegating, read_until, then_report

PNG = b"\x89PNG\r\n\x1a\n" + bytes(300_000)


def writer(admin, approval=True, **spec):
    permissions = {"read_workspace": True, "stage_changes": True, "require_approval": approval}
    return admin.agent(tools=["files", "memory"], permissions=permissions, **spec)


def do(person, model, agent, *calls, **request):
    """Runs the calls, each (name, arguments), in one step."""
    model.script = then_report(Answer(calls=[Call(*call) for call in calls]))
    return list(person.events(pb.StartRunRequest(agent=agent, text="Go.", **request)))[-1].finished


def write(path, content):
    return "files_write", {"path": path, "content": content}


def approve(person, *proposals):
    request = proposals_pb2.ApproveProposalsRequest(ids=[proposal.id for proposal in proposals])
    return person.proposals.approve_proposals(request).proposals


def code_of(call, *arguments):
    with pytest.raises(CoterieError) as refusal:
        call(*arguments)
    return refusal.value.code


@pytest.mark.both_setups
def test_a_write_is_staged_shown_approved_once_and_undone(install, admin, model):
    person, agent = install.person(), writer(admin)
    person.put(agent, "plan.md", "one\r\ntwo\r\nthree")
    run = do(person, model, agent, ("files_edit", {"path": "plan.md", "old": "one\ntwo", "new": "one\n2"}))
    path = f"users/{person.name}/workspace/plan.md"
    assert "Staged" in run.output and person.get(agent, path) == b"one\r\ntwo\r\nthree"

    (listed,) = person.json("proposals", "list")
    hunk = "@@ -1,3 +1,3 @@\n one\r\n-two\r\n+2\r\n three\n\\ No newline at end of file\n"
    assert (listed["agent"], listed["path"], listed["diff"]) == (agent, path, f"--- a/{path}\n+++ b/{path}\n{hunk}")
    assert code_of(approve, admin, *run.proposals) is Code.NOT_FOUND and not admin.json(
        "proposals", "list", "--agent", agent
    )

    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: approve(person, *run.proposals), range(6)))
    assert person.get(agent, path) == b"one\r\n2\r\nthree" and len(person.json("files", "history", agent, path)) == 2
    person.cli("proposals", "reject", listed["id"], code=1)

    person.cli("proposals", "undo", listed["id"])
    assert person.get(agent, path) == b"one\r\ntwo\r\nthree"


@pytest.mark.both_setups
def test_a_file_that_changed_is_a_conflict_for_the_whole_approval(admin, model):
    agent = writer(admin, files={"workspace/a": "old"})
    run = do(admin, model, agent, write("workspace/new", "x"), write("workspace/a", "agent's"))
    admin.put(agent, "workspace/a", "person's")

    assert "conflict: workspace/a" in admin.cli("proposals", "approve", "--run", run.id, code=1).err
    assert admin.ls(agent) == ["workspace/a"] and admin.get(agent, "workspace/a") == b"person's"

    admin.cli("files", "undo", agent, "workspace/a")
    assert [row["status"] for row in admin.json("proposals", "approve", "--run", run.id)] == ["approved"] * 2


def test_a_run_builds_on_what_it_staged_and_the_person_decides_on_the_net_change(admin, model):
    agent = writer(admin, files={"workspace/old": "draft"})
    steps = [
        Answer(
            calls=[
                Call(*write("workspace/a", "one two")),
                Call("files_edit", {"path": "workspace/a", "old": "two", "new": "2"}),
            ]
        ),
        calling("files_read", path="workspace/a"),
        calling("files_move", path="workspace/a", to="workspace/b"),
        calling("files_move", path="workspace/old", to="workspace/new"),
    ]
    model.play(*steps, "Done.")
    run = admin.run(agent, "Go.")

    assert model.requests[2].results[-1].text == "one 2"
    assert [row["path"] for row in admin.json("proposals", "list", "--agent", agent)] == [
        "workspace/new",
        "workspace/b",
    ]
    approve(admin, *run.proposals)
    assert {path: admin.get(agent, path) for path in admin.ls(agent)} == {
        "workspace/b": b"one 2",
        "workspace/new": b"draft",
    }


def test_the_approver_must_hold_the_right_at_that_moment(install, admin, model):
    person = install.person()
    agent = writer(admin, members={person.name: "ROLE_CONTRIBUTOR"})
    run = do(person, model, agent, write("workspace/a", "x"), write("knowledge/k", "x"))
    assert "writing knowledge/ takes manager" in run.output
    admin.change(agent, members={})
    assert code_of(approve, person, *run.proposals) is Code.PERMISSION_DENIED
    assert person.json("proposals", "reject", run.proposals[0].id)["status"] == "rejected"


def test_a_shared_chats_proposals_go_to_all_who_could_make_the_change(install, admin, model):
    viewer, contributor = install.person(), install.person()
    agent = writer(admin, mode="MODE_SHARED", members={contributor.name: "ROLE_CONTRIBUTOR"})
    run = do(admin, model, agent, write("a", "x"))
    assert not viewer.json("proposals", "list") and code_of(approve, viewer, *run.proposals) is Code.NOT_FOUND
    assert approve(contributor, *run.proposals)[0].decided_by == contributor.name and admin.ls(agent) == ["workspace/a"]


@pytest.mark.both_setups
def test_without_approval_writes_are_made_at_once_but_some_still_wait(admin, model):
    agent = writer(admin, approval=False)
    run = do(
        admin, model, agent, write("workspace/a", "x"), write("users/admin/context/c", "x"), write("knowledge/k", "v1")
    )
    assert [text.split()[0] for text in run.output.split(" | ")] == ["Changed", "Staged", "Staged"]
    assert admin.ls(agent) == ["workspace/a"]

    approve(admin, run.proposals[2])
    admin.put(agent, "knowledge/k", "v2")
    assert (
        code_of(admin.proposals.undo_proposal, proposals_pb2.UndoProposalRequest(id=run.proposals[2].id))
        is Code.ABORTED
    )
    assert [row["version"] for row in admin.json("files", "history", agent, "knowledge/k")] == [3, 2]
    admin.cli("files", "undo", agent, "knowledge/k")
    assert admin.get(agent, "knowledge/k") == b"v1"


def test_a_run_that_has_seen_personal_data_publishes_nothing_unasked(admin, model):
    agent = writer(admin, approval=False, files={"diary.md": "PRIVATE"})
    model.play(
        calling("files_read", path="diary.md"),
        "Read.",
        calling("files_write", path="workspace/out", content="PRIVATE"),
        "Done.",
    )
    admin.run(agent, "Publish it.", session=admin.run(agent, "Read it.").session)
    do(admin, model, agent, ("files_move", {"path": "diary.md", "to": "workspace/moved"}))
    assert admin.ls(agent, "workspace") == [] and len(admin.json("proposals", "list", "--agent", agent)) == 2


def test_only_a_manager_turns_approval_off(install, admin):
    editor = install.person()
    agent = writer(admin, members={editor.name: "ROLE_EDITOR"})
    assert code_of(lambda: editor.change(agent, permissions={"require_approval": False})) is Code.PERMISSION_DENIED


@pytest.mark.both_setups
@pytest.mark.parametrize("decision", ["approve", "reject", "cancel"])
def test_private_work_enters_a_shared_history_only_with_approval(install, admin, model, decision):
    reader, board = install.person(), admin.agent(persona="board", mode="MODE_SHARED")
    lead = admin.lead(board, persona="lead", max_seconds=600)
    model.script = by_persona(board="noted", lead=then_report(delegating(board, task="PRIVATE idea")))
    stream = admin.events(pb.StartRunRequest(agent=lead, text="Go."))
    events = read_until(stream, "proposal")
    run, proposal = events[0].accepted, events[-1].proposal
    assert "PRIVATE idea" in proposal.diff and admin.show(run).status == pb.RUN_STATUS_WAITING
    assert not reader.json("runs", "list", "--agent", board) and not any(host.running for host in admin.hosts())

    if decision == "cancel":
        admin.cancel(run)
    for _ in range(2):
        admin.cli("proposals", decision.replace("cancel", "approve"), proposal.id, code=int(decision == "cancel"))

    output = list(stream)[-1].finished.output
    assert (
        output
        == {"approve": "noted", "reject": "The person rejected this call, so it was not run.", "cancel": ""}[decision]
    )
    assert [run["input"] for run in reader.json("runs", "list", "--agent", board)] == ["PRIVATE idea"] * (
        decision == "approve"
    )


def test_a_test_run_writes_nothing_in_its_whole_tree_and_shows_what_it_would(admin, model):
    worker = writer(
        admin, approval=False, persona="worker", files={"config/user-setup.md": "Set up"}, mode="MODE_SHARED"
    )
    lead = admin.lead(worker, persona="lead", files={"config/user-setup.md": "Set up"})
    calls = [Call(*write("a.md", "new line\n")), Call("memory_save", {"key": "k", "text": "a fact"})]
    model.script = by_persona(worker=then_report(Answer(calls=calls)), lead=then_report(delegating(worker)))

    run = admin.json("run", lead, "Go.", "--test")

    assert run["test"] and admin.show(run["children"][0]).test
    assert [(p["status"], p["diff"].splitlines()[-1]) for p in run["proposals"]] == [
        ("test", "+new line"),
        ("test", "+a fact"),
    ]
    assert admin.ls(worker) == admin.ls(lead) == ["config/user-setup.md"] and not admin.json(
        "memory", "--agent", worker
    )
    assert not admin.json("proposals", "list", "--all", "--agent", worker) and not admin.json(
        "sessions", "list", "--agent", worker
    )
    assert admin.json("usage", "--agent", worker)[0]["calls"] == 2
    assert "+new line" in admin.cli("run", lead, "Go.", "--test").err
    assert "is a test" in admin.cli("run", lead, "For real.", "--session", run["session"], code=1).err


def save(scope, key="k", text="a fact"):
    return "memory_save", {"key": key, "text": text, "scope": scope}


def test_personal_memory_needs_its_person_and_follows_only_them(install, admin, model):
    ana, bo = install.person(), install.person()
    agent, second, plain = writer(admin, approval=False), writer(admin), admin.agent()
    run = do(ana, model, agent, save("personal", "Drink ", "ANA likes tea"))
    assert ana.json("memory") == [] and code_of(approve, admin, *run.proposals) is Code.NOT_FOUND
    approve(ana, *run.proposals)

    for person, name, knows in ((ana, second, True), (bo, second, False), (admin, second, False), (ana, plain, False)):
        output = do(person, model, name, ("memory_read", {"key": "drink"})).output
        assert ("ANA likes tea" in output, "- drink: ANA likes tea" in model.requests[-1].system) == (knows, knows)

    approve(ana, *do(ana, model, agent, ("memory_forget", {"key": "drink"})).proposals)
    assert ana.json("memory") == []


@pytest.mark.parametrize("scope", ["agent", "organization"])
def test_a_suggestion_for_shared_memory_is_private_until_it_is_passed_on(install, admin, model, scope):
    viewer, editor, key = install.person(), install.person(), unique("key")
    agent = writer(admin, members={editor.name: "ROLE_EDITOR"})
    approver, bystander = (editor, install.person()) if scope == "agent" else (admin, editor)
    (proposal,) = do(viewer, model, agent, save(scope, key)).proposals
    assert "proposals share" in viewer.cli("proposals", "approve", proposal.id, code=1).err
    assert code_of(approve, approver, proposal) is Code.NOT_FOUND and key not in str(
        admin.json("audit", "--agent", agent)
    )

    viewer.cli("proposals", "share", proposal.id)

    assert code_of(approve, bystander, proposal) is Code.NOT_FOUND
    approve(approver, proposal)
    bystander.run(agent, "Go.")
    assert f'<memory scope="{scope}">\n- {key}: a fact\n</memory>' in model.requests[-1].system
    assert model.requests[-1].system == admin.cli("agents", "prompt", agent).out
    approver.cli("memory", "remove", key, "--scope", scope, "--agent", agent)


def test_a_large_tier_becomes_an_index_and_has_caps(admin, model):
    agent = writer(admin)

    def put(key, text):
        admin.memory.put_memory(memory_pb2.PutMemoryRequest(agent=agent, key=key, text=text))

    for number in range(limits.MEMORIES_PER_TIER):
        put(f"k{number}", f"</memory> start {'filler ' * 20} END{number}")
    assert "END7" in do(admin, model, agent, ("memory_read", {"key": "k7"})).output
    system = model.requests[0].system
    assert "- k499: " in system and "END" not in system and system.count("</memory>") == 1
    assert code_of(put, "one more", "x") is Code.FAILED_PRECONDITION
    assert code_of(put, "k1", "x" * (limits.MEMORY_BYTES + 1)) is code_of(put, " ", "x") is Code.INVALID_ARGUMENT


def test_a_message_carries_files_selections_and_images(admin, model, wire, tmp_path):
    agent = admin.agent(model=wire, files={"knowledge/code.py": "one\ntwo\nthree\nfour\n"})
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfhello </attachment>\r\n")
    (tmp_path / "shot.png").write_bytes(PNG)
    flags = itertools.chain(*(("--attach", tmp_path / name) for name in ("notes.txt", "shot.png")))

    run = admin.json("run", agent, "Look.", *flags, "--file", "knowledge/code.py:2-3")

    assert run["attachments"] == ["notes.txt", "shot.png", "knowledge/code.py"]
    assert model.requests[0].last_user == (
        'Look.\n\n<attachment name="notes.txt">\nhello &lt;/attachment>\n\n</attachment>'
        '\n\n<attachment name="knowledge/code.py" lines="2-3">\ntwo\nthree\n</attachment>'
    )
    url = "data:image/png;base64," + base64.b64encode(PNG).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    admin.openai().chat.completions.create(model=agent, messages=[{"role": "user", "content": content}])
    assert [base64.b64encode(PNG).decode() in str(request.body) for request in model.requests] == [True, True]


def test_an_attachment_obeys_the_gate_and_its_limits(install, admin, model):
    person, agent = install.person(), admin.agent(files={"config/context/a": "x"})
    for attachments, error in (
        ([{"path": "config/context/a"}], "takes manager"),
        ([{"name": "a.pdf", "data": b"%PDF\xff"}], "neither UTF-8 text"),
        ([{"data": b"one line", "first_line": 5}], "not within the 1 lines"),
        ([{"data": PNG * 20}], "larger than 5 MB"),
        ([{"data": b"x"}] * 21, "20 attachments"),
    ):
        with pytest.raises(CoterieError, match=error):
            person.start(agent, attachments=attachments)
    eventually(lambda: not any(host.sessions for host in admin.hosts()))
    assert not model.requests


@pytest.mark.parametrize(
    "peek",
    [
        calling("files_move", path="diary.md", to="workspace/moved"),
        calling("files_edit", path="diary.md", old="a guess", new="x"),
        calling("files_list"),
    ],
    ids=["a staged move", "an edit that fails", "a list of names"],
)
def test_any_look_at_a_personal_file_makes_shared_writes_wait(admin, model, peek):
    agent = writer(admin, approval=False, files={"diary.md": "PRIVATE"})
    model.play(peek, calling("files_write", path="workspace/out", content="learned"), "Done.")
    admin.run(agent, "Go.")
    assert admin.ls(agent, "workspace") == []


def test_a_write_that_changes_nothing_is_no_proposal(install, admin, model):
    agent = writer(admin, mode="MODE_SHARED", files={"a": "same"})
    assert do(admin, model, agent, write("a", "same")).output == "That changes nothing."
    do(admin, model, agent, write("a", "other"), write("a", "same"))
    assert (
        admin.json("proposals", "list", "--agent", agent)
        == install.person().json("proposals", "list", "--all", "--agent", agent)
        == []
    )


def test_someone_who_lost_their_role_sees_no_diff_of_their_old_proposal(install, admin, model):
    person = install.person()
    agent = writer(
        admin, visibility="VISIBILITY_RESTRICTED", members={person.name: "ROLE_EDITOR"}, files={"workspace/a": "SECRET"}
    )
    (proposal,) = do(person, model, agent, ("files_delete", {"path": "workspace/a"})).proposals
    admin.change(agent, members={})
    assert person.json("proposals", "show", proposal.id)["diff"] == ""


def test_setup_can_be_tried_in_a_test_run(admin, model):
    agent = admin.agent(files={"config/user-setup.md": "Set up"})
    assert "-Set up" in do(admin, model, agent, ("setup_complete", {}), test=True).proposals[0].diff


def test_an_approval_deep_in_a_tree_is_found_from_its_top(admin, model):
    board = admin.agent(persona="board", mode="MODE_SHARED")
    middle = admin.lead(board, persona="middle")
    model.script = by_persona(board="noted", middle=then_report(delegating(board)), top=then_report(delegating(middle)))
    run = admin.start(admin.lead(middle, persona="top"))
    eventually(lambda: "asked for approval" in admin.cli("runs", "show", run.id).out)
    admin.cli("proposals", "approve", "--run", run.id)
    assert admin.wait(run).output == "noted"
