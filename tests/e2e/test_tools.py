import re

import pytest

from coterie import limits
from coterie.client import CoterieError
from coterie.v1 import runs_pb2 as pb
from tests.support.model_server import Answer, Call
from tests.support.scripts import calling, read_until, then_report


def result_of(person, model, agent, tool, **arguments):
    model.script = then_report(calling(tool, **arguments))
    return person.run(agent, "Go.").output


@pytest.mark.both_setups
def test_parallel_calls_get_their_results_in_order(admin, model, wire):
    agent = admin.reader(model=wire, files={"knowledge/a.md": "\ufeffA\r\nfile", "workspace/b.md": "B", "c.md": "C"})
    calls = [Call("files_read", {"path": path}) for path in ("knowledge/a.md", "/workspace//b.md", "./c.md")]
    model.script = then_report(Answer(calls=[*calls, Call("files_list", {"path": None})]))
    listing = "knowledge/a.md (10 bytes)\nusers/admin/workspace/c.md (1 bytes)\nworkspace/b.md (1 bytes)"
    assert admin.run(agent, "Go.").output == f"A\nfile | B | C | {listing}"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tools": ["files"]}, "read_workspace"),
        ({"tools": ["files"], "permissions": {"read_workspace": True, "use_tools": False}}, "use_tools"),
        ({"permissions": {"read_workspace": True}}, "tool group files"),
    ],
)
def test_a_denied_tool_is_not_offered_and_is_refused_if_called(admin, model, wire, settings, reason):
    agent = admin.agent(model=wire, files={"knowledge/a.md": "SECRET"}, **settings)
    output = result_of(admin, model, agent, "files_read", path="knowledge/a.md")
    assert reason in output and "SECRET" not in output and not model.requests[0].tools


@pytest.mark.both_setups
def test_a_switch_bites_at_the_next_call(admin, model, hold):
    agent = admin.reader(files={"knowledge/a.md": "SECRET"})
    model.script = then_report(
        Answer("Reading.", calls=[Call("files_read", {"path": "knowledge/a.md"})], hold=hold, hold_after=1)
    )
    stream = admin.events(pb.StartRunRequest(agent=agent, text="Go."))
    read_until(stream, "text")
    admin.change(agent, permissions={"read_workspace": False})
    hold.set()
    assert "read_workspace turned off" in list(stream)[-1].finished.output


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("knowledge/../config/context/a.md", "'..'"),
        ("..\\other\\knowledge\\a.md", "'..'"),
        ("/etc/passwd", "there is no file users/admin/workspace/etc/passwd"),
        ("plan.md", "did you mean 'knowledge/plan.md'"),
        ("knowledge", "is a folder"),
        ("knowledge/image.png", "not a UTF-8 text file"),
        ("a\0b", "control character"),
        ("", "give the path"),
    ],
)
def test_a_bad_path_is_refused_by_name(admin, model, path, error):
    agent = admin.reader(files={"knowledge/plan.md": "x", "knowledge/image.png": b"\x89PNG\0\0"})
    assert error in result_of(admin, model, agent, "files_read", path=path)


def test_an_unknown_tool_gets_the_names_of_the_real_ones(admin, model, wire):
    output = result_of(admin, model, admin.reader(model=wire), "files.write")
    assert "files_list, files_read" in output


@pytest.mark.both_setups
def test_a_huge_file_is_cut_with_a_note_on_how_to_read_on(admin, model):
    content = "€ line of text\n".encode() * 3_100_000
    assert len(content) > 50 * limits.MB
    agent = admin.reader(files={"knowledge/big.txt": content})
    first = result_of(admin, model, agent, "files_read", path="knowledge/big.txt", offset=17 * 15_000 + 3)
    assert len(first.encode()) <= limits.TOOL_RESULT_BYTES
    offset = int(re.search(r"offset=(\d+)", first)[1])
    second = result_of(admin, model, agent, "files_read", path="knowledge/big.txt", offset=str(offset))
    both = "".join(part.rpartition("\n[Cut")[0] for part in (first, second)).encode()
    assert both == content[17 * 15_000 + 3 :][: len(both)]
    assert admin.get(agent, "knowledge/big.txt") == content


def test_the_prompt_has_the_persona_then_the_context_in_order(admin, model):
    files = {
        "config/context/b.md": "\ufeffSecond\r\nfile\r\n",
        "config/context/a.md": "First",
        "knowledge/k.md": "Never",
    }
    agent = admin.agent(model="anthropic/m", persona="Be brief.", files=files)
    admin.run(agent, "Go.")
    assert model.requests[0].body["system"] == [
        {
            "type": "text",
            "text": 'Be brief.\n\n<context path="config/context/a.md">\nFirst\n</context>'
            '\n\n<context path="config/context/b.md">\nSecond\nfile\n</context>',
            "cache_control": {"type": "ephemeral"},
        }
    ]
    admin.put(agent, "config/context/a.md", "Changed")
    admin.run(agent, "Go.")
    assert "Changed" in model.requests[1].system == admin.cli("agents", "prompt", agent).out


@pytest.mark.parametrize(
    ("path", "content", "error"),
    [
        ("config/context/big.md", b"x" * (limits.CONTEXT_FILE_BYTES + 1), "larger than 1 MB"),
        ("config/context/latin.md", b"ok\ncaf\xe9", r"not UTF-8 text \(line 2\)"),
        ("config/other.md", b"x", "must be inside config/context/"),
        ("workspace/a/b", b"x", "both a file and a folder"),
        ("knowledge/d", b"x", "both a file and a folder"),
        ("workspace/" + "n" * 256, b"x", "longer than 255 bytes"),
        ("users/admin/a", b"x", "must be inside users/NAME/workspace/"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_not_stored(admin, path, content, error):
    agent = admin.agent(files={"workspace/a": "x", "knowledge/d/e": "x"})
    with pytest.raises(CoterieError, match=error):
        admin.put(agent, path, content)
    assert admin.ls(agent) == ["knowledge/d/e", "workspace/a"]
