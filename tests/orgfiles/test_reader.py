import hashlib
import os
from pathlib import Path

import pytest

from coterie import limits
from coterie.orgfiles import read_folder
from coterie.v1.organization_pb2 import Problem

LEAD = {"agents/lead/AGENT.md": "Hello"}


def test_the_example_reads_cleanly():
    folder = read_folder(Path(__file__).parents[2] / "examples/startup")
    engineer, lead, marketer, *_ = folder.agents
    assert lead.spec.delegates_to == [engineer.spec.name, marketer.spec.name]
    assert (sorted(folder.org.departments), folder.notes, folder.whole) == (["engineering", "marketing"], [], True)
    for agent in folder.agents:
        assert agent.spec.permissions.read_workspace
        assert any(f"`{file.path}`" in agent.spec.persona for file in agent.files)


def test_files_get_standard_paths_and_keep_their_bytes(make):
    data = b"\xef\xbb\xbfa\r\n\xff"
    files = {"agent.md": "Hello", "Knowledge/Cafe\u0301.md": data, "Config/Context/a.md": data, "workspace/empty": ""}
    litter = (".DS_Store", "Thumbs.db", ".git/config", ".gitkeep", "a.md~", "._a.md", "__MACOSX/a")
    files |= {folder + name: "x" for name in litter for folder in ("", "Knowledge/", "../", "../../")}
    folder = read_folder(make({os.path.normpath(f"Agents/Lead/{path}"): text for path, text in files.items()}))
    [lead] = folder.agents
    digest = hashlib.sha256(data).hexdigest()
    assert [(file.path, file.size, file.digest) for file in lead.files] == [
        ("config/context/a.md", 7, digest),
        ("knowledge/Caf\u00e9.md", 7, digest),
        ("workspace/empty", 0, hashlib.sha256().hexdigest()),
    ]
    assert (lead.spec.name, folder.sources[digest].read_bytes(), folder.notes) == ("lead", data, [])


def test_what_is_skipped_is_noted(make):
    skipped = ["README.md", "agents/lead/knowlege", "agents/lead/users", "agents/solo.md", "skills"]
    root = make(LEAD | {path if "." in path else f"{path}/a": "x" for path in skipped})
    folder = read_folder(root)
    assert [note.partition(": skipped")[0] for note in folder.notes] == [str(root / path) for path in skipped]
    assert "did you mean 'knowledge/'?" in folder.notes[1]
    assert not folder.sources


@pytest.mark.parametrize("part", ["agents", "agents/lead"])
def test_a_part_of_the_folder_can_be_given(make, monkeypatch, part):
    root = make(LEAD | {"agents/lead/knowledge/a.md": "a"})
    monkeypatch.chdir(root / part)
    folder = read_folder(Path())
    assert folder.agents == read_folder(root).agents
    assert not folder.whole


def test_the_root_may_be_a_link(make, tmp_path):
    (tmp_path / "link").symlink_to(make(LEAD))
    assert read_folder(tmp_path / "link").agents[0].spec.persona == "Hello"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "nothing to apply"),
        ({"org.yaml": "# later", "agents/lead.md": "Hello"}, "agents/NAME/AGENT.md"),
        ({"inner/agents/lead/AGENT.md": ""}, "did you mean"),
        ({"org.yaml": "users: {ana: }", "lead/AGENT.md": ""}, "lead: this agent is in the wrong place"),
        ({"agents/lead/AGENT.md.txt": ""}, "rename 'AGENT.md.txt'"),
        ({"agents/Sales Lead/AGENT.md": ""}, "as in 'sales-lead'"),
        (LEAD | {"agents/lead /AGENT.md": ""}, "both mean 'lead'"),
        (LEAD | {"agents/lead/agent.md": ""}, "both mean 'AGENT.md'"),
        ({"org.yaml": "", "org.yml": ""}, "both mean 'org.yaml'"),
        (LEAD | {"agents/lead/knowledge": ""}, "must be a folder"),
        (LEAD | {"agents/lead/knowledge/a\\b": ""}, "backslash"),
        (LEAD | {"agents/lead/knowledge/a\x1b": ""}, "knowledge/a\\x1b: the path"),
        (LEAD | {"agents/lead/knowledge/\udcff": ""}, "not valid Unicode"),
        (LEAD | {"agents/lead/knowledge/" + "a/" * 40 + "b": ""}, "levels deep"),
    ],
)
def test_a_bad_layout_says_what_to_do(make, problems, files, message):
    [problem] = problems(make(files))
    assert message in problem


def test_the_root_must_be_a_folder(make, problems):
    assert "no such folder" in problems(make({}) / "missing")[0]
    assert "not a folder" in problems(make(LEAD) / "agents/lead/AGENT.md")[0]


@pytest.mark.parametrize(
    "path", ["org.yaml", "agents/b", "agents/lead/AGENT.md", "agents/lead/config", "agents/lead/knowledge/b"]
)
@pytest.mark.parametrize(("kind", "message"), [("link", "symbolic link"), ("pipe", "pipe")])
def test_links_and_pipes_are_refused_by_name(make, problems, path, kind, message):
    root = make(LEAD | {"agents/lead/knowledge/a": "a"})
    (root / path).unlink(missing_ok=True)
    if kind == "link":
        (root / path).symlink_to(root / "agents/lead/knowledge/a")
    else:
        os.mkfifo(root / path)
    [problem] = problems(root)
    assert problem.startswith(f"{path}: this is a {message}")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"org.yaml": 2**32}, "larger than 8 MB"),
        ({"agents/lead/AGENT.md": 2**32}, "larger than 1 MB"),
        ({"agents/lead/knowledge/a": 2**32}, "larger than 100 MB"),
        ({"agents/lead/config/context/a": limits.CONTEXT_FILE_BYTES + 1}, "larger than 1 MB"),
        ({f"agents/lead/config/context/{n}": limits.CONTEXT_FILE_BYTES for n in range(6)}, "5 MB in all"),
    ],
)
def test_sizes_are_refused_without_reading(make, problems, sizes, message):
    root = make(LEAD | dict.fromkeys(sizes, ""))
    for path, size in sizes.items():
        os.truncate(root / path, size)
    [problem] = problems(root)
    assert message in problem


@pytest.mark.parametrize(
    ("limit", "path"), [("FILES_PER_AGENT", "agents/lead/knowledge/{}"), ("AGENTS_PER_APPLY", "agents/{}/AGENT.md")]
)
def test_counts_are_limited(make, problems, monkeypatch, limit, path):
    monkeypatch.setattr(limits, limit, 2)
    assert read_folder(make(LEAD | {path.format(name): "" for name in ("lead", "a")})).agents
    [problem] = problems(make({path.format("b"): ""}))
    assert "more than 2" in problem


def test_every_problem_is_reported(make, problems):
    bad = "---\nmode: x\ntols: []\n---"
    found = problems(make({"agents/a/AGENT.md": bad, "agents/b/AGENT.md": "---", "org.yaml": "user: {}"}))
    places = ["agents/a/AGENT.md:2", "agents/a/AGENT.md:3", "agents/b/AGENT.md:1", "org.yaml:1"]
    assert [problem.partition(": ")[0] for problem in found] == places


@pytest.mark.parametrize(
    ("problem", "place"),
    [
        (Problem(agent="lead", field=["tools", "filez"]), "/agents/Lead/agent.md:4"),
        (Problem(agent="lead", field=["tools", "absent"]), "/agents/Lead/agent.md:2"),
        (Problem(agent="lead", field=["members", "ana"]), "/agents/Lead/agent.md:6"),
        (Problem(agent="lead", field=["fallback_models", "a/Big"]), "/agents/Lead/agent.md:8"),
        (Problem(agent="lead", field=["persona"]), "/agents/Lead/agent.md:11"),
        (Problem(agent="lead", field=["model"]), "/agents/Lead/agent.md"),
        (Problem(agent="lead", path="knowledge/a.md"), "/agents/Lead/Knowledge/a.md"),
        (Problem(field=["users", "ana", "role"]), "/org.yaml:3"),
        (Problem(agent="other"), ": other"),
    ],
)
def test_locate(make, problem, place):
    text = "---\nTools:\n- files\n- Filez\nmembers:\n  Ana: editor\nfallback-models:\n- A/Big\n---\n\nHello"
    org = "users:\n  Ana:\n    role: admin"
    root = make({"agents/Lead/agent.md": text, "agents/Lead/Knowledge/a.md": "", "org.yaml": org})
    problem.message = "wrong"
    assert read_folder(root).locate(problem) == f"{root}{place}: wrong"
