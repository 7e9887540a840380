from pathlib import Path

import pytest

from tests.support.scripts import chairing, startup_company

EXAMPLE = Path(__file__).parents[2] / "examples" / "startup"


@pytest.mark.both_setups
def test_the_lead_reads_delegates_and_answers(admin, model):
    model.script = startup_company
    admin.cli("apply", EXAMPLE)

    done = admin.cli("run", "lead", "What is left before launch?")

    assert done.out.startswith("Two things are left. Status: # ") and done.out.count("Status:") == 2
    steps = done.err.splitlines()
    assert '> files_read {"path":"knowledge/launch-plan.md"}' in steps[0].replace('": "', '":"')
    for colleague in ("engineer", "marketer"):
        own = [line.split(": ")[1].split()[0] for line in steps if line.startswith(f"  {colleague}: ")]
        assert own == ["started", ">", "<", ">", "<", "completed"]
    assert "cost unknown" in steps[-1]

    (run,) = admin.json("runs", "list", "--agent", "lead")
    assert (run["status"], run["user"], run["parent"], run["error"]) == ("completed", "admin", None, None)
    shown = admin.json("runs", "show", run["id"])
    assert run.items() <= shown.items() and shown == admin.json("runs", "wait", run["id"])
    children = [admin.json("runs", "show", child) for child in run["children"]]
    assert {(child["agent"], child["parent"]) for child in children} == {
        ("engineer", run["id"]),
        ("marketer", run["id"]),
    }
    used = sum(each["usage"]["output_tokens"] for each in (run, *children))
    assert run["tree_usage"]["output_tokens"] == used > run["usage"]["output_tokens"]
    assert model.requests[0].system == admin.cli("agents", "prompt", "lead").out

    model.play("Friday.")
    again = admin.json("run", "Lead ", "By when?", "--session", run["session"])
    assert (again["output"], again["session"]) == ("Friday.", run["session"])
    assert [m.text for m in model.requests[-1].messages if m.role == "user"] == [run["input"], "By when?"]


def test_the_tour_in_the_docs(admin, model):
    assert admin.cli("apply", EXAMPLE).err == ""
    edges = [line for line in admin.cli("map").out.splitlines() if line.split()[0] in ("lead", "engineer", "marketer")]
    assert "\n".join(edges) in (EXAMPLE.parents[1] / "docs" / "teams.md").read_text()
    assert (
        "lead -> marketer -> writer: reads its files, changes its files with approval" in admin.cli("reach", "lead").out
    )

    guests = ["engineer", "tester", "marketer"]
    model.script = lambda request: chairing(guests)(request) if "meeting_end" in request.tools else "Not yet."
    shown = admin.cli("meet", "--facilitator", "lead", "--with", ",".join(guests), "Do we launch on 3 March?").out
    assert shown.startswith("lead to engineer, tester, marketer:\n  Over to you") and shown.count("  Not yet.") == 3
    assert shown.endswith("Summary (lead ended it)\nWe agreed.\n\nDecisions\n- Ship\n\nAction items\n- Tag it\n")
