import asyncio
from dataclasses import replace

import pytest

from coterie.bus import jetstream
from coterie.bus.interface import MAX_BYTES
from coterie.errors import Code
from coterie.tls import TlsFiles
from scripts.servers import Nats
from tests.contracts.waiting import never, once_available, refusal, soon


@pytest.fixture
def lone(tmp_path):
    with Nats(tmp_path) as server:
        yield server


async def assert_delivers(bus, messages, taking):
    await once_available(lambda: bus.enqueue("work", "proof", b"job"))
    assert (await soon(taking)).data == b"job"
    await bus.publish("news", b"back")
    assert await soon(anext(messages)) == b"back"


@pytest.mark.parametrize("wipe", [False, True])
async def test_takes_and_subscriptions_ride_through_a_restart(lone, open_nats, wipe):
    bus = await open_nats(lone.url)
    await bus.enqueue("stored", "1", b"old")
    async with bus.subscribe("news") as messages:
        taking = asyncio.create_task(bus.take("work"))
        await asyncio.sleep(0.1)
        lone.kill()
        await refusal(bus.enqueue("stored", "2", b"refused"), Code.UNAVAILABLE)
        await bus.publish("news", b"dropped")
        if wipe:
            lone.wipe()
        lone.start()
        await assert_delivers(bus, messages, taking)
    await bus.enqueue("stored", "3", b"new")
    assert (await soon(bus.take("stored"))).data == (b"new" if wipe else b"old")


async def test_an_acknowledgement_from_before_a_wipe_spares_newer_jobs(lone, open_nats):
    bus = await open_nats(lone.url)
    await bus.enqueue("work", "1", b"old")
    old = await soon(bus.take("work"))
    lone.kill()
    lone.wipe()
    lone.start()
    await once_available(lambda: bus.enqueue("work", "2", b"new"))
    await soon(bus.take("work"))
    await old.acknowledge()
    assert (await soon(bus.take("work"))).data == b"new"


async def test_it_opens_while_nats_is_down_and_connects_later(lone, open_nats):
    lone.kill()
    bus = await open_nats(lone.url)
    async with bus.subscribe("news") as messages:
        taking = asyncio.create_task(bus.take("work"))
        lone.start()
        await assert_delivers(bus, messages, taking)


async def test_a_frozen_server_blocks_no_publisher_and_is_left_for_the_next(lone, open_nats, tmp_path):
    with Nats(tmp_path / "next") as spare:
        bus = await open_nats(f"{lone.url},{spare.url}")
        async with bus.subscribe("news") as messages:
            taking = asyncio.create_task(bus.take("work"))
            await asyncio.sleep(0.1)
            lone.freeze()
            for _ in range(100):
                await soon(bus.publish("flood", bytes(MAX_BYTES)))
                await asyncio.sleep(0)
            assert bus._link.current.client.pending_data_size < 20 * MAX_BYTES
            await assert_delivers(bus, messages, taking)


async def test_a_deleted_stream_is_made_again(nats_bus):
    taking = asyncio.create_task(nats_bus.take("work"))
    await asyncio.sleep(0.1)
    await nats_bus._link.current.client.jsm().delete_stream(nats_bus._stream("work"))
    await nats_bus.enqueue("work", "1", b"job")
    assert (await soon(taking)).data == b"job"


async def test_a_new_redelivery_time_reaches_an_existing_consumer(lone, open_nats):
    await (await open_nats(lone.url, redeliver_after=600)).enqueue("work", "1", b"job")
    bus = await open_nats(lone.url, redeliver_after=0.1)
    assert [(await soon(bus.take("work"))).data for _ in range(2)] == [b"job", b"job"]


async def test_an_idle_take_sends_nothing(nats_bus):
    taking = asyncio.create_task(nats_bus.take("work"))
    await never(asyncio.shield(taking), 0.7)
    # The stream, the consumer and one pull.
    assert nats_bus._link.current.client.stats["out_msgs"] <= 3
    await nats_bus.close()
    await refusal(taking, Code.UNAVAILABLE)


async def test_an_expired_pull_is_made_again(nats_bus, monkeypatch, caplog):
    monkeypatch.setattr(jetstream, "_PULL_SECONDS", 1)
    taking = asyncio.create_task(nats_bus.take("work"))
    await never(asyncio.shield(taking), 1.2)
    await nats_bus.enqueue("work", "1", b"job")
    assert (await soon(taking)).data == b"job"
    assert not caplog.text


async def test_wrong_credentials_are_refused_and_not_repeated(nats, tls, open_nats):
    for credentials in ("coterie:hunter2@", "hunter2@", ""):
        opening = open_nats(f"tls://{credentials}127.0.0.1:{nats.port}", tls)
        message = await refusal(opening, Code.FAILED_PRECONDITION)
        assert "credentials" in message
        assert "hunter2" not in message


async def test_a_token_works(tmp_path, open_nats):
    with Nats(tmp_path, token="secret") as server:
        bus = await open_nats(server.url)
        await bus.enqueue("work", "1", b"job")
        assert (await soon(bus.take("work"))).data == b"job"


async def test_wrong_certificates_are_refused(nats, lone, tls, other_tls, open_nats):
    for url, files in (
        (nats.url, replace(tls, ca=other_tls.ca)),
        (nats.url, replace(other_tls, ca=tls.ca)),
        (nats.url, TlsFiles(ca=tls.ca)),
        (nats.url, replace(tls, ca="missing.pem")),
        (nats.url.replace("tls://", "nats://"), tls),
        (lone.url.replace("nats://", "tls://"), tls),
    ):
        assert "certificate" in await refusal(open_nats(url, files), Code.FAILED_PRECONDITION)
