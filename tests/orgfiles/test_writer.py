import hashlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coterie import names, specs
from coterie.errors import Code, CoterieError
from coterie.orgfiles import agent_file, read_folder, write_folder
from coterie.orgfiles.settings import map_value
from coterie.v1.agents_pb2 import AgentSpec, Permissions
from coterie.v1.files_pb2 import File
from coterie.v1.organization_pb2 import AgentFolder, Content, ExportResponse, OrgSpec

AWKWARD = ["---", "...", "\n", "\r", " ", "\t", "#", ": ", ",", "no", "null", "~", "007", "<<", "a", "'", '"', "\\"]
AWKWARD += ["\xa0", "\x85", "\u2028", "\ufeff", "\u201c", "\u201d", "\0", "&", "*", "!", "- ", "description: "]
TEXT = st.text(max_size=12) | st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join)
NAMES = st.sampled_from(["no", "007", "null", "1.10", "agents", "a@b.c", "\u00e9quipe", "\u55b6\u696d"])


def values(field):
    if field.message_type:
        return messages(field.message_type)
    if field.enum_type:
        return st.sampled_from(list(names.words(field.enum_type)))
    return {field.TYPE_STRING: TEXT, field.TYPE_BOOL: st.booleans()}.get(field.type, st.integers(-5, 2**31 - 1))


def messages(descriptor):
    """Arbitrary fields of a message, so that a new field is covered as soon as it exists."""
    fields = {}
    for field in descriptor.fields:
        if value := map_value(field):
            fields[field.name] = st.dictionaries(NAMES | TEXT.map(names.canonical), values(value), max_size=3)
        else:
            fields[field.name] = st.lists(values(field), max_size=8) if field.is_repeated else values(field)
    return st.fixed_dictionaries({}, optional=fields)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(NAMES, messages(AgentSpec.DESCRIPTOR), messages(OrgSpec.DESCRIPTOR))
def test_an_export_reads_back_unchanged(name, agent_fields, org_fields):
    spec, org = AgentSpec(**agent_fields | {"name": name}), OrgSpec(**org_fields)
    with tempfile.TemporaryDirectory() as root:
        write_folder(Path(root), [ExportResponse(org=org), ExportResponse(agent=AgentFolder(spec=spec))])
        folder = read_folder(Path(root))
    assert specs.normalized(folder.agents[0].spec) == specs.normalized(spec)
    assert folder.org == (org if org.ListFields() else None)
    assert folder.notes == []


def test_defaults_are_left_out():
    spec = AgentSpec(name="a", tools=specs.DEFAULT_TOOLS, persona="--- Hello")
    assert agent_file(specs.normalized(spec)) == "---\n---\n--- Hello\n"
    spec = AgentSpec(name="a", permissions=Permissions(use_tools=False, require_approval=True), max_steps=50)
    assert agent_file(spec) == "---\npermissions:\n  use_tools: false\ntools: []\n---\n"


def digest(data):
    return hashlib.sha256(data).hexdigest()


def agent(name, files):
    listed = [File(path=path, size=len(data), digest=digest(data)) for path, data in files.items()]
    return ExportResponse(agent=AgentFolder(spec=AgentSpec(name=name, tools=specs.DEFAULT_TOOLS), files=listed))


def content(whole, piece=None, last=True):
    return ExportResponse(content=Content(digest=digest(whole), data=whole if piece is None else piece, last=last))


def tree(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


EXPORT = [
    ExportResponse(org=OrgSpec()),
    agent("a", {"knowledge/one": b"plan", "knowledge/two": b"plan", "workspace/x/empty": b""}),
    content(b"plan", b"pl", last=False),
    content(b"plan", b"an"),
    content(b""),
    agent("b", {"config/context/three": b"plan"}),
]


def test_content_that_comes_once_reaches_every_file(tmp_path):
    root = tmp_path / "new/org"
    assert write_folder(root, iter(EXPORT)) == 2
    assert [path.name for path in root.iterdir()] == ["agents"]
    assert read_folder(root).agents == [EXPORT[1].agent, EXPORT[5].agent]
    before = tree(root)
    assert write_folder(root, EXPORT) == 2
    assert tree(root) == before


def test_changed_files_are_overwritten_only_on_request(make):
    root = make({"agents/B/agent.md": "mine", "agents/B/knowledge/extra": "kept"})
    before = tree(root)
    with pytest.raises(CoterieError, match=r"agent\.md: .*--force") as caught:
        write_folder(root, EXPORT)
    assert (caught.value.code, tree(root)) == (Code.ALREADY_EXISTS, before)
    write_folder(root, EXPORT, overwrite=True)
    b = read_folder(root).agents[1]
    assert (b.spec.persona, [file.path for file in b.files]) == ("", ["config/context/three", "knowledge/extra"])


@pytest.mark.parametrize("path", ["agents", "agents/b/config", "agents/b/AGENT.md"])
def test_links_are_not_followed(make, tmp_path, path):
    link = make({}) / path
    link.parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "outside").mkdir()
    link.symlink_to(tmp_path / "outside")
    before = tree(tmp_path)
    with pytest.raises(CoterieError, match="symbolic link"):
        write_folder(tmp_path / "org", EXPORT, overwrite=True)
    assert tree(tmp_path) == before


def test_a_folder_is_never_replaced_by_a_file(make):
    root = make({"agents/a/knowledge/one/mine": "kept"})
    before = tree(root)
    with pytest.raises(CoterieError, match="needs a file here"):
        write_folder(root, EXPORT, overwrite=True)
    assert tree(root) == before


BAD_PATHS = [
    "knowledge/../../../../x",
    "/knowledge/x",
    "AGENT.md",
    "users/ana/x",
    "knowledge",
    "knowledge/" + "x" * 300,
]


@pytest.mark.parametrize(
    "parts",
    [
        *([agent(name, {})] for name in ("../../x", "..", "", "A")),
        *([agent("c", {path: b"plan"})] for path in BAD_PATHS),
        [agent("c", {"knowledge/x": b"plan", "knowledge/x/y": b"plan"})],
        [agent("c", {"knowledge/x": b"new"})],
        [agent("c", {"knowledge/x": b"new"}), content(b"new", last=False)],
        [agent("c", {"knowledge/x": b"new"}), content(b"new", b"old")],
        [agent("c", {"knowledge/x": b"new"}), content(b"new", b"longer", last=False)],
        [content(b"unasked")],
        [ExportResponse()],
    ],
)
def test_a_bad_export_writes_nothing(tmp_path, parts):
    with pytest.raises(CoterieError):
        write_folder(tmp_path / "new/org", EXPORT + parts)
    assert tree(tmp_path) == {}
