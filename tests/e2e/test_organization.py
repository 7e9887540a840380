import hashlib
import random

import pytest

from coterie.client import CoterieError
from coterie.v1 import organization_pb2 as pb
from coterie.v1.agents_pb2 import AgentSpec
from coterie.v1.files_pb2 import File
from tests.support.install import unique, write_tree


@pytest.fixture
def creator(install):
    """Someone whose `apply`, `export` and `--prune` cover only this test's agents."""
    return install.person("creator")


def tree(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def changes(person, *arguments):
    return [(change["action"], change["name"]) for change in person.json(*arguments)]


@pytest.mark.both_setups
def test_an_export_applies_back_unchanged(creator, tmp_path):
    lead, worker = unique("lead"), unique("worker")
    binary = random.Random(1).randbytes(2 * 256 * 1024)
    source = {
        f"agents/{lead.title()}/agent.md": f"\ufeff\r\n---\r\ntools: files, memory\r\nmembers: {{Admin: Editor}}\r\n"
        f"delegates_to: {worker.upper()}\r\nmode: shared\r\n---\r\nLead.\r\n---\r\nMore.\r\n",
        f"agents/{lead.title()}/config/context/a.md": "Context",
        f"agents/{lead.title()}/knowledge/deep/data.bin": binary,
        f"agents/{lead.title()}/knowledge/empty": "",
        f"agents/{lead.title()}/workspace/same.bin": binary,
        f"agents/{worker}/AGENT.md": "Work.",
    }
    folder = write_tree(tmp_path / "in", source)
    assert changes(creator, "diff", folder) == changes(creator, "apply", folder) != []
    shown = creator.json("agents", "show", lead)
    assert (shown["tools"], shown["members"], shown["mode"]) == (["files", "memory"], {"admin": "editor"}, "shared")
    assert (shown["persona"], shown["permissions"]["require_approval"]) == ("Lead.\n---\nMore.", True)
    creator.put(worker, "private.md", "PERSONAL")
    creator.put(worker, "workspace/.gitignore", "a name that `apply` passes over")

    creator.cli("export", tmp_path / "out")

    exported = tree(tmp_path / "out")
    assert len(exported) == len(source) + 1 and exported[f"agents/{lead}/workspace/same.bin"] == binary
    assert changes(creator, "apply", tmp_path / "out", "--prune") == changes(creator, "apply", folder) == []
    assert creator.json("agents", "show", lead)["revision"] == 1


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"AGENT.md": "---\ndescription: x\npermisions:\n  use_tools: true\n---\n"}, "AGENT.md:3: "),
        (
            {"AGENT.md": "---\ntools:\n  - files\n  - filez\n---\n"},
            "AGENT.md:4: there is no tool group 'filez'; did you",
        ),
        ({"AGENT.md": "---\n\ndelegates_to: [nobody]\n---\n"}, "AGENT.md:3: delegates_to names 'nobody'"),
        ({"AGENT.md": "---\nmembers:\n  stranger: editor\n---\n"}, "AGENT.md:3: members names 'stranger'"),
        ({"AGENT.md": "---\nmodel: gpt-4o\n---\n"}, "AGENT.md:2: write a model as PROVIDER/MODEL"),
        ({"AGENT.md": "---\ndepartment: none\n---\n"}, "AGENT.md:2: department names 'none'"),
        ({"AGENT.md": "x", "config/context/a.pdf": b"%PDF\n\xe9"}, "a.pdf is not UTF-8 text (line 2)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_file_names_its_line_and_nothing_is_applied(creator, tmp_path, files, error):
    good = unique("a-good")
    write_tree(
        tmp_path, {f"agents/{good}/AGENT.md": "Fine."} | {f"agents/bad/{path}": text for path, text in files.items()}
    )
    refused = creator.cli("apply", tmp_path, code=1)
    assert error in refused.err and len(refused.err.splitlines()) == 2
    creator.cli("agents", "show", good, code=1)


@pytest.mark.both_setups
def test_nothing_is_removed_without_prune_and_changed_workspace_files_are_spared(creator, tmp_path):
    kept, dropped = unique("kept"), unique("dropped")
    files = {
        f"agents/{kept}/{path}": "v1"
        for path in ("AGENT.md", "knowledge/k", "workspace/a", "workspace/b", "workspace/c")
    }
    creator.cli("apply", write_tree(tmp_path / "1", files | {f"agents/{dropped}/AGENT.md": "x"}))
    creator.put(kept, "workspace/a", "edited")
    creator.put(kept, "workspace/new", "made there")
    second = write_tree(
        tmp_path / "2", {f"agents/{kept}/{path}": "v2" for path in ("AGENT.md", "workspace/a", "workspace/b")}
    )

    assert "-v1\n    +v2" in creator.cli("diff", second).out
    assert "workspace/a was changed" in creator.cli("apply", second).err
    assert [creator.get(kept, f"workspace/{name}") for name in "abc"] == [b"edited", b"v2", b"v1"]

    removed = [f"{kept}/knowledge/k", f"{kept}/workspace/c", dropped]
    assert changes(creator, "apply", second, "--prune") == [("remove", name) for name in removed]
    assert creator.ls(kept) == ["workspace/a", "workspace/b", "workspace/new"]
    assert "is retired" in creator.cli("run", dropped, "Go.", code=1).err
    assert [revision["persona"] for revision in creator.json("agents", "history", kept)] == ["v2", "v2", "v1"]


def test_apply_covers_only_what_the_caller_manages(admin, creator, tmp_path):
    theirs = admin.agent(persona="Original")
    write_tree(
        tmp_path, {f"agents/{theirs}/AGENT.md": "Mine.", "org.yaml": f"users:\n  {creator.name}: {{role: admin}}\n"}
    )
    errors = creator.cli("apply", tmp_path, code=1).err
    assert "org.yaml:2: only an admin" in errors and "you do not manage" in errors


def test_org_yaml_adds_people_and_departments(admin, tmp_path):
    person, department, agent = unique("ana"), unique("department"), unique("agent")
    org = f"users:\n  {person}: {{role: Creator}}\ndepartments:\n  {department}:\n    levels: [head]\n    wiring: off\n"
    place = f"---\ndepartment: {department}\nlevel: head\nmembers: {{{person}: manager}}\n---\n"
    admin.cli("apply", write_tree(tmp_path, {"org.yaml": org, f"agents/{agent}/AGENT.md": place}))
    exported = next(admin.organization.export(pb.ExportRequest())).org
    assert exported.departments[department].wiring == pb.WIRING_OFF and person in exported.users
    assert changes(admin, "diff", tmp_path) == []


def test_knowing_a_digest_gives_no_right_to_its_content(admin, creator):
    admin.agent(files={"diary.md": "SECRET"})
    file = File(path="knowledge/stolen", size=6, digest=hashlib.sha256(b"SECRET").hexdigest())
    folder = pb.AgentFolder(spec=AgentSpec(name=unique("thief")), files=[file])
    forged = pb.Content(digest=file.digest, data=b"123456", last=True)
    answer = creator.organization.apply(
        [pb.ApplyRequest(agent=folder), pb.ApplyRequest(content=forged), pb.ApplyRequest(end={})]
    )
    assert "did not arrive" in answer.problems[0].message


def test_an_upload_that_breaks_off_prunes_nothing(creator):
    agent = creator.agent()
    with pytest.raises(CoterieError, match="ended early"):
        creator.organization.apply([pb.ApplyRequest(options=pb.ApplyOptions(prune=True))])
    assert not creator.json("agents", "show", agent)["retired"]


@pytest.mark.both_setups
def test_more_agents_than_one_transaction_holds(creator, model, tmp_path):
    prefix = unique("many") + "-"
    write_tree(tmp_path, {f"agents/{prefix}{n}/AGENT.md": f"Agent {n}. " + "x" * 9000 for n in range(300)})
    assert len(changes(creator, "apply", tmp_path)) == 300
    assert creator.run(f"{prefix}99", "Go.").output == "ok" and model.requests[0].system.startswith("Agent 99.")
    assert (
        len(changes(creator, "apply", write_tree(tmp_path / "rest", {f"agents/{prefix}0/AGENT.md": "x"}), "--prune"))
        == 300
    )
