"""`run`, `chat`, `runs` and `sessions`."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import click

from coterie import ids, limits
from coterie.client import Client
from coterie.errors import Code, CoterieError, invalid
from coterie.runs import add_usage
from coterie.v1 import runs_pb2 as pb
from coterie.v1.agents_pb2 import GetAgentRequest
from coterie.v1.proposals_pb2 import PROPOSAL_KIND_CALL
from coterie_app.cli.live import LiveView, describe_usage, status_of
from coterie_app.cli.output import json_option, limit_option, note, pages, plain, read_text, show, show_table

_session_option = click.option("--session", default="", metavar="ID", help="Go on in this session.")
_agent_option = click.option("--agent", default="", help="Only those with this agent.")
_test_option = click.option("--test", is_flag=True, help="Write nothing, and show what would have been written.")
_SELECTION = re.compile(r"(.+):(\d{1,9})(?:-(\d{1,9}))?")


def _attachment(given: str, *, local: bool) -> pb.Attachment:
    selection = None if local and Path(given).exists() else _SELECTION.fullmatch(given)
    name, attachment = selection[1] if selection else given, pb.Attachment()
    if selection:
        attachment.first_line, attachment.last_line = int(selection[2]), int(selection[3] or selection[2])
    if not local:
        attachment.path = name
        return attachment
    with open(name, "rb") as file:
        attachment.name, attachment.data = Path(name).name, file.read(limits.REQUEST_BYTES + 1)
    if len(attachment.data) > limits.REQUEST_BYTES:
        raise invalid(f"{name} is larger than {limits.size(limits.REQUEST_BYTES)}, the most to attach")
    return attachment


def _tree(client: Client, run: str) -> pb.GetRunResponse:
    return client.runner.get_run(pb.GetRunRequest(id=run, with_descendants=True))


def _plain(tree: pb.GetRunResponse) -> dict[str, Any]:
    keys = (
        "id",
        "agent",
        "parent",
        "children",
        "meeting",
        "woken_by",
        "status",
        "error",
        "usage",
        "tree_usage",
        "created_at",
        "ended_at",
    )
    return plain(tree.run) | {
        "descendants": [{key: about[key] for key in keys} for about in map(plain, tree.descendants)]
    }


def _outline(run: pb.Run, below: dict[str, list[pb.Run]], depth: int = 0) -> Iterator[str]:
    end = run.ended_at.ToMicroseconds() / 1e6 or time.time()
    seconds = end - run.created_at.ToMicroseconds() / 1e6
    yield f"{'  ' * depth}{run.agent} {run.id}: {status_of(run)}, {seconds:.1f} s, {describe_usage(run.usage)}"
    if run.status == pb.RUN_STATUS_WAITING:
        calls = [proposal for proposal in run.proposals if proposal.kind == PROPOSAL_KIND_CALL]
        yield from (f"{'  ' * depth}  asked for approval: coterie proposals show {call.id}" for call in calls)
    for child in below.get(run.id, ()):
        yield from _outline(child, below, depth + 1)


def _follow(client: Client, request: pb.StartRunRequest | pb.WatchRunRequest, as_json: bool) -> pb.Run:
    """Ctrl-C cancels a run that this command started."""
    request.detail = pb.DETAIL_OUTCOME if as_json else pb.DETAIL_TREE
    view, run = LiveView(), pb.Run()
    try:
        for event in client.events(request):
            if not as_json or event.HasField("proposal"):
                view.show(event)
            if not event.run and event.WhichOneof("kind") in ("accepted", "finished"):
                run = event.finished if event.HasField("finished") else event.accepted
    except KeyboardInterrupt:
        if not (run.id and isinstance(request, pb.StartRunRequest)):
            raise
        view.step("cancelling")
        run = client.runner.cancel_run(pb.CancelRunRequest(id=run.id)).run
    if as_json:
        show(True, _plain(_tree(client, run.id) if run.children or run.meetings else pb.GetRunResponse(run=run)), "")
    else:
        if run.background and run.status == pb.RUN_STATUS_COMPLETED:
            view.step(
                f"! it did not wait for all its children; their answers come to `coterie sessions show {run.session}`"
            )
        if run.truncated:
            view.step("! the answer was cut off by the model's output limit")
        view.step(f"[run {run.id}, session {run.session}: {describe_usage(run.tree_usage)}]")
    return run


def _require_success(run: pb.Run) -> None:
    if run.status != pb.RUN_STATUS_COMPLETED:
        raise CoterieError(
            Code.ABORTED, f"the run {'failed' if run.status == pb.RUN_STATUS_FAILED else 'ended'}: {run.error}"
        )


def _describe(tree: pb.GetRunResponse) -> str:
    run, total = tree.run, pb.Usage(cost_usd=0)
    below: dict[str, list[pb.Run]] = {}
    for each in (run, *tree.descendants):
        below.setdefault(each.parent or each.woken_by, []).append(each)
        add_usage(total, each.usage)
    facts = {
        "run": run.id,
        "session": run.session,
        "agent": run.agent,
        "user": run.user,
        "status": status_of(run),
        "model": run.model,
        "usage": describe_usage(run.usage),
        "whole tree": tree.descendants and describe_usage(total),
        "parent": run.parent,
        "tree": tree.descendants and "".join(f"\n  {line}" for line in _outline(run, below)),
        "meetings": " ".join(run.meetings),
        "test": run.test and "nothing was written",
        "attachments": ", ".join(run.attachments),
        "proposals": ", ".join(f"{proposal.id} ({proposal.path})" for proposal in run.proposals),
        "warnings": "; ".join(run.warnings),
        "error": run.error,
    }
    head = "\n".join(f"{name}: {value}" for name, value in facts.items() if value)
    return f"{head}\n\n> {run.input}\n\n{run.output}".rstrip()


@click.command()
@click.argument("agent")
@click.argument("text")
@_session_option
@click.option("--detach", is_flag=True, help="Print the run's id once it is stored, and leave.")
@_test_option
@click.option("--attach", multiple=True, metavar="FILE[:FROM-TO]", help="A local text file or image, or some lines.")
@click.option("--file", "paths", multiple=True, metavar="PATH[:FROM-TO]", help="Likewise, one of the agent's files.")
@click.option("--request-id", default="", help="A repeat with the same id attaches to the first run.")
@json_option
def run(
    agent: str,
    text: str,
    session: str,
    detach: bool,
    test: bool,
    attach: tuple[str, ...],
    paths: tuple[str, ...],
    request_id: str,
    as_json: bool,
) -> None:
    """Send TEXT to AGENT and stream the answer. With - for TEXT, it is read from standard input."""
    if text == "-":
        if len(data := sys.stdin.buffer.read(limits.INPUT_BYTES + 1)) > limits.INPUT_BYTES:
            raise invalid(f"a message may have {limits.size(limits.INPUT_BYTES)}; put longer text in a file")
        text = read_text(data, "the input")
    client = Client()
    request = pb.StartRunRequest(agent=agent, text=text, session=session.strip(), request_id=request_id, test=test)
    request.attachments.extend(
        [*(_attachment(a, local=True) for a in attach), *(_attachment(p, local=False) for p in paths)]
    )
    if not detach:
        return _require_success(_follow(client, request, as_json))
    request.detail = pb.DETAIL_OUTCOME
    with closing(client.events(request)) as events:
        accepted = next(events).accepted
    return show(as_json, plain(accepted), accepted.id)


@click.command()
@click.argument("agent")
@_session_option
@_test_option
@json_option
def chat(agent: str, session: str, test: bool, as_json: bool) -> None:
    """Talk with AGENT, a line a message. Ctrl-C stops an answer, and Ctrl-D leaves."""
    client = Client()
    name = client.agents.get_agent(GetAgentRequest(name=agent)).agent.spec.name
    interactive = sys.stdin.isatty() and not as_json
    if interactive:
        import readline  # noqa: F401 - gives input() line editing

        note(f"Chatting with {name}. Ctrl-C stops an answer, and Ctrl-D leaves.")
    last = None
    with suppress(EOFError):
        while (text := input("you> " if interactive else "")).strip() not in ("/exit", "/quit"):
            if text.strip():
                request = pb.StartRunRequest(
                    agent=name, text=text.encode(errors="replace").decode(), session=session, test=test
                )
                last = _follow(client, request, as_json)
                session = last.session
                if last.error:
                    note(f"The run ended: {last.error}")
    if session and not as_json:
        note(f"\nTo go on: coterie chat {name} --session {session}")
    if last and not interactive:
        click.get_current_context().exit(int(last.status != pb.RUN_STATUS_COMPLETED))


@click.group()
def runs() -> None:
    """List, show, wait for and cancel your runs."""


@runs.command("list")
@_agent_option
@click.option("--session", default="", metavar="ID", help="Only those in this session.")
@limit_option
@json_option
def list_runs(agent: str, session: str, limit: int | None, as_json: bool) -> None:
    """List your runs, the newest first. With --agent, its shared chats are among them."""
    request = pb.ListRunsRequest(agent=agent, session=session, page_size=min(limit or 0, limits.MAX_PAGE))
    found = (run for page in pages(Client().runner.list_runs, request) for run in page.runs)
    show_table(as_json, map(plain, islice(found, limit)), ("id", "agent", "status", "created_at", "input"), "No runs.")


@runs.command("show")
@click.argument("run_id", metavar="ID")
@json_option
def show_run(run_id: str, as_json: bool) -> None:
    """Show a run, with its whole tree."""
    found = _tree(Client(), run_id.strip())
    show(as_json, _plain(found), _describe(found))


@runs.command()
@click.argument("run_id", metavar="ID")
@json_option
def wait(run_id: str, as_json: bool) -> None:
    """Stream a run from its start to its end."""
    _require_success(_follow(Client(), pb.WatchRunRequest(id=run_id.strip()), as_json))


@runs.command()
@click.argument("run_id", metavar="ID")
@json_option
def cancel(run_id: str, as_json: bool) -> None:
    """Stop a run and all that it delegated."""
    ended = Client().runner.cancel_run(pb.CancelRunRequest(id=run_id.strip())).run
    already = "" if ended.status == pb.RUN_STATUS_CANCELLED else "already "
    show(as_json, plain(ended), f"The run is {already}{status_of(ended)}.")


@click.group()
def sessions() -> None:
    """List and read your conversations."""


@sessions.command("list")
@_agent_option
@limit_option
@json_option
def list_sessions(agent: str, limit: int | None, as_json: bool) -> None:
    """List your sessions, the newest first."""
    request = pb.ListSessionsRequest(agent=agent, page_size=min(limit or 0, limits.MAX_PAGE))
    found = (session for page in pages(Client().runner.list_sessions, request) for session in page.sessions)
    show_table(as_json, map(plain, islice(found, limit)), ("id", "agent", "created_at", "title"), "No sessions.")


@sessions.command("show")
@click.argument("session", metavar="ID")
@json_option
def show_session(session: str, as_json: bool) -> None:
    """Print a conversation. The JSON is its runs, the oldest first."""
    request = pb.ListRunsRequest(session=ids.session(session.strip()))
    found = [run for page in pages(Client().runner.list_runs, request) for run in page.runs][::-1]
    turns = (f"{r.user}> {r.input}\n{r.agent}> {r.output or f'[{r.error or status_of(r)}]'}" for r in found)
    show(as_json, [plain(run) for run in found], "\n\n".join(turns))
