"""What every Bus must do."""

import asyncio

import pytest

from coterie.bus import jetstream, memory
from coterie.bus.interface import MAX_BYTES
from coterie.bus.rules import MAX_BACKLOG
from coterie.errors import Code
from tests.contracts.waiting import never, refusal, soon


async def test_each_subscriber_gets_its_subject_in_order_from_entry_on(bus):
    await bus.publish("news", b"too early")
    sent = [b"", bytes(MAX_BYTES), *(bytes([n]) for n in range(100))]
    async with bus.subscribe("news") as first, bus.subscribe("news") as second:
        await bus.publish("other", b"elsewhere")
        for data in sent:
            await bus.publish("news", data)
        for messages in (first, second):
            assert [await soon(anext(messages)) for _ in sent] == sent


async def test_one_subscriber_leaving_does_not_affect_another(bus):
    async with bus.subscribe("news") as staying:
        async with bus.subscribe("news"):
            pass
        await bus.publish("news", b"1")
        assert await soon(anext(staying)) == b"1"


async def test_a_subscriber_that_does_not_read_holds_nobody_up(bus):
    async with bus.subscribe("news") as slow, bus.subscribe("news") as quick:
        for batch in range(MAX_BACKLOG // 256 + 2):
            for _ in range(256):
                await bus.publish("news", bytes([batch]))
            assert [await soon(anext(quick)) for _ in range(256)] == [bytes([batch])] * 256
        assert await soon(anext(slow)) == b"\0"


async def test_jobs_wait_in_their_own_queue_in_order(bus):
    await bus.enqueue("other", "0", b"elsewhere")
    sent = [b"", bytes(MAX_BYTES), b"last"]
    for n, data in enumerate(sent):
        await bus.enqueue("work", str(n), data)
    for data in sent:
        job = await soon(bus.take("work"))
        await job.acknowledge()
        assert job.data == data


@pytest.mark.parametrize("redeliver_after", [60])
async def test_each_job_goes_to_one_of_the_waiting_consumers(bus, redeliver_after):
    taking = asyncio.gather(*(bus.take("work") for _ in range(20)))
    await asyncio.sleep(0.05)
    for n in range(20):
        await bus.enqueue("work", str(n), bytes([n]))
    assert sorted(job.data[0] for job in await soon(taking)) == list(range(20))


async def test_a_repeated_id_is_dropped(bus):
    for job_id, data in [("é 1\n", b"first"), ("é 1\n", b"repeat"), ("é 1", b"second")]:
        await bus.enqueue("work", job_id, data)
    for data in (b"first", b"second"):
        job = await soon(bus.take("work"))
        await job.acknowledge()
        assert job.data == data


async def test_a_job_comes_again_until_it_is_acknowledged(bus, redeliver_after):
    await bus.enqueue("work", "1", b"job")
    first, second = await soon(bus.take("work")), await soon(bus.take("work"))
    assert first.data == second.data == b"job"
    await second.acknowledge()
    await first.acknowledge()
    await never(bus.take("work"), 2 * redeliver_after)


async def test_cancelled_takes_lose_no_job(bus):
    left = set(range(20))
    for n in range(20):
        taking = asyncio.create_task(bus.take("work"))
        await asyncio.sleep(0)
        await bus.enqueue("work", str(n), bytes([n]))
        taking.cancel()
    while left:
        job = await soon(bus.take("work"))
        await job.acknowledge()
        left.discard(job.data[0])
    await never(bus.take("work"), 0.1)


async def test_bad_names_and_large_messages_are_refused(bus):
    for name, data in [("", b""), ("a.b", b""), ("a b", b""), (">", b""), ("fine", bytes(MAX_BYTES + 1))]:
        with pytest.raises(ValueError, match=r"cannot name|too large"):
            await bus.publish(name, data)
        with pytest.raises(ValueError, match=r"cannot name|too large"):
            await bus.enqueue(name, "1", data)


async def test_a_full_queue_refuses_new_jobs_and_keeps_the_old(bus, monkeypatch):
    for adapter in (memory, jetstream):
        monkeypatch.setattr(adapter, "MAX_JOBS", 1)
    await bus.enqueue("work", "1", b"old")
    await refusal(bus.enqueue("work", "2", b"new"), Code.UNAVAILABLE)
    assert (await soon(bus.take("work"))).data == b"old"
