"""What the loop promises any tool, shown with tools that exist only here. The hosts run in this process, on SQLite."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from coterie import ids, limits
from coterie.background import Background
from coterie.bus.memory import MemoryBus
from coterie.directory import Directory
from coterie.internal.v1.journal_pb2 import Accepted
from coterie.internal.v1.registry_pb2 import StoredProvider
from coterie.keys import Keys
from coterie.specs import normalized
from coterie.storage.audit import AuditLog
from coterie.storage.blobs import Blobs
from coterie.storage.database import Database
from coterie.storage.migrate import migrate
from coterie.storage.spend import Spend
from coterie.tool_rights import TOOL_RIGHTS
from coterie.v1 import runs_pb2 as pb
from coterie.v1.agents_pb2 import Agent, AgentSpec
from coterie.v1.people_pb2 import User
from coterie.v1.proposals_pb2 import PROPOSAL_STATUS_APPROVED
from coterie_runner.admission import Admission
from coterie_runner.decisions import Decisions
from coterie_runner.endpoints import Endpoints
from coterie_runner.host import Host, NewRun
from coterie_runner.ledger import Ledger
from coterie_runner.metrics import HostMetrics
from coterie_runner.pauses import Pauses
from coterie_runner.prompt import Prompts
from coterie_runner.records import Records
from coterie_runner.tools import TOOLS
from coterie_runner.tools.tool import tool
from coterie_runner.turn import Equipment
from coterie_workspace.workspace import Workspace
from tests.support.scripts import calling, then_report


@pytest.fixture
async def world(tmp_path, model, monkeypatch):
    database, keys, directory, hosts = Database(str(tmp_path / "records.db")), Keys(b"k" * 32), Directory(), []
    await database.write(migrate)
    provider = {"name": "p", "kind": "PROVIDER_KIND_OPENAI", "base_url": f"{model.url}/v1"}
    directory.providers["p"] = StoredProvider(provider=provider, sealed_key=keys.seal("", "p"))
    directory.agents["a"] = Agent(spec=normalized(AgentSpec(name="a", model="p/m", tools=["files"])))
    directory.users_by_id["u"], directory.trusted_until = User(id="u", name="ana"), math.inf
    endpoints = Endpoints(directory, keys)
    records, blobs, audit = Records(database), Blobs(database), AuditLog(database)
    workspace = Workspace(database, blobs, audit)

    def host():
        hosts.append(tasks := Background())
        name, decisions = f"host{len(hosts)}", Decisions(workspace.proposals)
        ledger, pauses = Ledger(name, directory, Spend(database), audit), Pauses(MemoryBus())
        equipment = Equipment(
            directory,
            Prompts(blobs),
            endpoints,
            pauses,
            workspace,
            None,
            HostMetrics(),
            ledger,
            decisions,
            audit,
            records,
        )
        tasks.spawn(decisions.run())
        return Host(name, False, equipment, Admission(10, 10), tasks)

    def use(function, arguments=None, **traits):
        monkeypatch.setitem(TOOLS, function.__name__, tool(**traits)(function))
        monkeypatch.setitem(TOOL_RIGHTS, function.__name__, ("files", "use_tools"))
        model.script = then_report(calling(function.__name__, **arguments or {}))

    async def approve(proposal):
        def change(connection):
            stored = workspace.proposals.lock(connection, proposal)
            stored.proposal.status = PROPOSAL_STATUS_APPROVED
            workspace.proposals.save(connection, stored)

        await database.write(change)

    async def crash():
        await hosts[-1].close()
        await records.release([f"host{len(hosts)}"])

    yield SimpleNamespace(host=host, use=use, crash=crash, approve=approve, directory=directory)
    for tasks in hosts:
        await tasks.close()
    await endpoints.close()
    await database.close()


def new_run(session="", **fields):
    run = ids.run_id(session, ids.fresh())
    return NewRun(
        Accepted(
            run=pb.Run(id=run, session=ids.session_of(run), agent="a", input="Go.", **fields),
            user_id="u",
        )
    )


async def output_of(host, found):
    return (
        [update async for update in host.updates(found, pb.Cursor(), pb.DETAIL_OUTCOME)][-1].events[-1].finished.output
    )


@pytest.mark.parametrize(("idempotent", "times", "output"), [(False, 1, "outcome is unknown"), (True, 2, "sent")])
async def test_a_tool_that_had_started_runs_again_only_if_it_is_idempotent(world, model, idempotent, times, output):
    starts = asyncio.Queue()
    count = 0

    async def send(turn, call) -> str:
        nonlocal count
        count += 1
        starts.put_nowait(None)
        await asyncio.sleep(3600 if count == 1 else 0)
        return "sent"

    world.use(send, idempotent=idempotent)
    run = (await world.host().start(new_run())).run
    await starts.get()
    await world.crash()

    second = world.host()
    assert output in await output_of(second, await second.find(run.id, lambda _: None))
    assert (count, len(model.requests)) == (times, 2)


async def test_after_a_cancel_the_next_request_says_that_the_outcome_is_unknown(world, model):
    started = asyncio.Event()

    async def send(turn, call) -> str:
        started.set()
        await asyncio.sleep(3600)

    world.use(send, idempotent=False)
    host = world.host()
    found = await host.start(new_run())
    await started.wait()
    await host.cancel(found.run.id, lambda _: None, "cancelled")

    model.play("Fine.")
    assert await output_of(host, await host.add(new_run(found.run.session))) == "Fine."
    assert [
        "outcome is unknown" in message.text for message in model.requests[-1].messages if message.role == "tool"
    ] == [True]
    assert host.admission.running == 0


async def test_an_outside_tool_waits_through_a_restart_and_runs_once_with_what_was_shown(world):
    sent = []

    async def send(turn, call, to: str) -> str:
        sent.append(to)
        return "sent"

    world.use(send, {"to": "ops"}, idempotent=False, outside=True)
    first = world.host()
    found = await first.start(new_run())
    async for update in first.updates(found, pb.Cursor(), pb.DETAIL_RUN):
        if (proposal := update.events[-1].proposal).id:
            break
    assert '"to": "ops"' in proposal.diff
    assert (sent, found.run.status, first.admission.running) == ([], pb.RUN_STATUS_WAITING, 0)
    await world.crash()
    await world.approve(proposal.id)

    second = world.host()
    assert await output_of(second, await second.find(found.run.id, lambda _: None)) == "sent"
    assert "test run" in await output_of(second, await second.start(new_run(test=True)))
    assert sent == ["ops"]


async def test_a_huge_result_is_cut(world):
    async def flood(turn, call) -> str:
        return "x" * 50 * limits.MB

    world.use(flood, idempotent=True)
    host = world.host()
    output = await output_of(host, await host.start(new_run()))
    assert len(output) < limits.TOOL_RESULT_BYTES + 200 and "To read on" in output


async def test_a_host_that_is_cut_off_from_the_registry_runs_no_tool(world):
    async def send(turn, call) -> str:
        return "sent"

    world.use(send, idempotent=True)
    world.directory.trusted_until = 0
    host = world.host()
    assert "registry is out of reach" in await output_of(host, await host.start(new_run()))
