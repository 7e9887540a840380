import pytest

from coterie import limits, specs
from coterie.orgfiles import read_folder
from coterie.v1 import agents_pb2 as agents
from coterie.v1 import organization_pb2 as organization
from coterie.v1.people_pb2 import PLATFORM_ROLE_ADMIN

FILE = "agents/lead/AGENT.md"
CLEAN = """---
name: lead
description: Plans the work
tools: [files, memory]
permissions:
  use_tools: false
  read_workspace: true
mode: personal+shared
members: {ana: editor}
delegates_to: [worker]
automations:
  digest: {cron: "0 9 * * mon", prompt: Sum up., webhook: false}
max_steps: 7
---
Lead.

---
Briefly.
"""
EXPECTED = agents.AgentSpec(
    name="lead",
    description="Plans the work",
    tools=["files", "memory"],
    permissions=agents.Permissions(use_tools=False, read_workspace=True),
    mode=agents.MODE_PERSONAL_SHARED,
    members={"ana": agents.ROLE_EDITOR},
    delegates_to=["worker"],
    automations={"digest": agents.Automation(cron="0 9 * * mon", prompt="Sum up.")},
    max_steps=7,
    persona="Lead.\n\n---\nBriefly.",
)


@pytest.fixture
def read(make):
    return lambda text: read_folder(make({FILE: text})).agents[0].spec


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("---\nname", "\ufeff---\nname"),
        ("---\nname", "\n  \n---  \nname"),
        ("7\n---", "7\n--- \t\n"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("name: lead", "name: ' Lead '"),
        ("name: lead", "name: lead # a comment\nmodel:\nskills:\nvisibility: ~\nlevel: null\nmax_seconds: ''"),
        ("ana: editor", "Ana: Editor"),
        ("personal+shared", "Personal + Shared"),
        ("use_tools", "Use-Tools"),
        ("delegates_to", "delegatesTo"),
        ("[files, memory]", "files, memory,"),
        ("[files, memory]", "\n- files\n- memory\n-"),
        ("[worker]", "worker"),
        ("false", "off"),
        ("false", "No"),
        ("true", "yes"),
        ("true", '"ON"'),
        (": 7", ":\t007"),
        (" ", "\xa0"),
        ('"0 9 * * mon"', "\u201c0 9 * * mon\u201d"),
        ("[worker]", "[\u2018worker\u2019]"),
    ],
)
def test_other_spellings_read_as_the_clean_file(read, old, new):
    assert old in CLEAN
    assert read(CLEAN.replace(old, new)) == EXPECTED


@pytest.mark.parametrize("text", ["off", "no", "1.10", "007", "2024-01-02", "1:30", "C#", "Plans: then acts", "Ends:"])
def test_text_stays_as_typed(read, text):
    assert read(f"---\ndescription: {text}\nlevel: a\n---\n").description == text


@pytest.mark.parametrize("text", ["", "Just a persona.", "Name: Scout\nBe kind.", "# Title\n\n---\nMore."])
def test_front_matter_is_optional(read, text):
    assert read(text) == agents.AgentSpec(name="lead", tools=specs.DEFAULT_TOOLS, persona=text)


@pytest.mark.parametrize("value", ["[]", ""])
def test_a_tools_key_without_tools_gives_none(read, value):
    assert read(f"---\ntools: {value}\n---").tools == []


def test_an_empty_file_is_noted(make):
    assert "the file is empty" in read_folder(make({FILE: "\n"})).notes[0]


def test_a_comment_set_apart_from_a_description_is_noted(make):
    folder = read_folder(make({FILE: "---\ndescription: Plans    # shown in lists\n---\n"}))
    assert folder.agents[0].spec.description == "Plans"
    assert "AGENT.md:2: YAML reads '# shown in lists' as a comment" in folder.notes[0]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MISTAKES = [
    ("permisions:\n  use_tools: true", 3, "did you mean 'permissions'?"),
    ("permissions:\n  use_tool: true", 4, "did you mean 'use_tools'?"),
    ("permissions:\nuse_tools: true", 4, "indent it under `permissions:`"),
    ("permissions:\n\tuse_tools: true", 4, "spaces, not tabs"),
    ("permissions: {use_tools: maybe}", 3, "true or false"),
    ("permissions: [use_tools]", 3, "not a list"),
    ("default_role: editer", 3, "did you mean 'editor'?"),
    ("members:\n  ana:", 4, "not an empty value"),
    ("members:\n  ana: editor\n  ANA: viewer", 5, "already set on line 4"),
    ("max_steps: 1\nMax-Steps: 2", 4, "already set on line 3"),
    ("name: other", 3, "differs from the folder's"),
    ("persona: Hello", 3, "below the closing"),
    ("max_steps: 0", 3, "cannot be 0"),
    ("max_seconds: 00", 3, "cannot be 0"),
    ("max_seconds: 1.500", 3, "whole number"),
    ("max_steps: 99999999999", 3, "out of range"),
    ("tools: {files: true}", 3, "takes a list"),
    ("tools: [files\nmodel: a/b", 3, "close the bracket"),
    ("model:a/b\nmode: shared", 3, "space after the colon"),
    ("description: Handles #support", 3, "'#support' as a comment"),
    ("description: #1 in sales", 3, "as a comment"),
    ("description: Note: see #4", 3, '"quotes"'),
    ("description: Use when: a\n  and b", 3, '"quotes"'),
    ("description: !urgent work", 3, "as a tag"),
    ("description: &co work", 3, "as an anchor"),
    ("description: [draft]", 3, '"quotes"'),
    ('description: "C:\\work"', 3, "single quotes"),
    ("description: \u00e9\u00e9\u00e9\u00e9\nmodel: \x07\n\n", 4, "control character"),
    ("automations:\n  a:\n    cron: */5 * * * *", 5, '"quotes"'),
    ("automations:\n  a: {prompt: Read, then write}", 4, "has a comma"),
    ("```yaml\nmode: shared\n```", 3, "remove the lines of ```"),
    ("tools: " + "[" * 17 + "]" * 17, 3, "levels deep"),
    ("tools: &a [*a]", 3, "as an alias"),
    ("tools: " + "[" * 500_000, 3, "levels deep"),
    ("tools:\n" + "- " * 200_000, 4, "levels deep"),
    ("tools: [" + "a," * (limits.LIST_ITEMS + 1) + "]", 3, "10,000 items"),
    ("tools: " + "a," * (limits.LIST_ITEMS + 1), 3, "10,000 items"),
    ("members: {" + "a," * 70_000 + "}", 3, "131,072 keys and values"),
    (BOMB, 16, "aliases expand"),
]


@pytest.mark.parametrize(("settings", "line", "message"), MISTAKES, ids=[case[0][:30] for case in MISTAKES])
def test_a_bad_setting_is_named_with_its_line(make, problems, settings, line, message):
    [problem] = problems(make({FILE: f"\n---\n{settings}\n---\nHello"}))
    assert problem.startswith(f"{FILE}:{line}: ")
    assert message in problem


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("\n---\nmode: shared\nHello", 2, "never end"),
        ("visibility: restricted\n---\nHello", 1, "outside the front matter"),
        ("# Lead\n---\nvisibility: restricted\n---\nHello", 3, "outside the front matter"),
        ("\u2014\nvisibility: restricted\n\u2014\nHello", 2, "outside the front matter"),
        ("---\nJust words\n---", 2, "keys and values"),
        ("---\n---\ncaf\u00e9".encode("cp1252"), 3, "UTF-8"),
        ("Hello".encode("utf-16"), 1, "UTF-8"),
        ("Hello".encode("utf-16-le"), 1, "UTF-8"),
        pytest.param("---\n---\n\n" + "a" * (limits.PERSONA_BYTES + 1), 4, "256 KB", id="persona"),
    ],
)
def test_a_bad_file_is_named_with_its_line(make, problems, content, line, message):
    [problem] = problems(make({FILE: content}))
    assert problem.startswith(f"{FILE}:{line}: ")
    assert message in problem


def test_problems_of_one_file_are_capped(make, problems):
    found = problems(make({"org.yaml": "users:\n" + "".join(f"  u{n}: {{rol: a}}\n" for n in range(500))}))
    assert len(found) == 21
    assert found[-1].startswith("org.yaml: there are more problems")


def test_org_file(make):
    text = """---
users:
  No: {role: Admin}
  007:
departments:
  a: &base {levels: [1.10, on], wiring: off, managers: no}
  b: {<<: *base, wiring: down-across}
---
"""
    org = read_folder(make({"org.yml": text})).org
    assert {name: user.role for name, user in org.users.items()} == {"no": PLATFORM_ROLE_ADMIN, "007": 0}
    for name, wiring in (("a", organization.WIRING_OFF), ("b", organization.WIRING_DOWN_ACROSS)):
        assert org.departments[name] == organization.DepartmentSpec(
            levels=["1.10", "on"], wiring=wiring, managers=["no"]
        )


def test_a_second_document_is_not_dropped(make, problems):
    [problem] = problems(make({"org.yaml": "users: {ana: }\n---\nusers: {bo: }\n"}))
    assert problem.startswith("org.yaml:3: a second YAML document")
