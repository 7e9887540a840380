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
from coterie.storage.blobs import Blobs
from coterie.storage.database import Database
from coterie.storage.migrate import migrate
from coterie.v1 import runs_pb2 as pb
from coterie.v1.agents_pb2 import Agent, AgentSpec
from coterie.v1.people_pb2 import User
from coterie_runner.admission import Admission
from coterie_runner.endpoints import Endpoints
from coterie_runner.host import Host, NewRun
from coterie_runner.metrics import HostMetrics
from coterie_runner.pauses import Pauses
from coterie_runner.prompt import Prompts
from coterie_runner.records import Records
from coterie_runner.tools import TOOLS
from coterie_runner.tools.tool import tool
from coterie_runner.turn import Equipment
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
    equipment = Equipment(
        directory, Prompts(Blobs(database)), endpoints, Pauses(MemoryBus()), None, None, HostMetrics()
    )
    records = Records(database)

    def host():
        hosts.append(Background())
        return Host(f"host{len(hosts)}", False, equipment, records, Admission(10, 10), hosts[-1])

    def use(function, idempotent):
        monkeypatch.setitem(
            TOOLS, function.__name__, tool(group="files", switch="use_tools", idempotent=idempotent)(function)
        )
        model.script = then_report(calling(function.__name__))

    async def crash():
        await hosts[-1].close()
        await records.release([f"host{len(hosts)}"])

    yield SimpleNamespace(host=host, use=use, crash=crash, directory=directory)
    for tasks in hosts:
        await tasks.close()
    await endpoints.close()
    await database.close()


def new_run(session=""):
    run = ids.run_id(session, ids.fresh())
    return NewRun(Accepted(run=pb.Run(id=run, session=ids.session_of(run), agent="a", input="Go.")), "u")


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

    world.use(send, idempotent)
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
    await host.cancel(found, "cancelled")

    model.play("Fine.")
    assert await output_of(host, await host.add(new_run(found.run.session))) == "Fine."
    assert [
        "outcome is unknown" in message.text for message in model.requests[-1].messages if message.role == "tool"
    ] == [True]
    assert host.admission.running == 0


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
