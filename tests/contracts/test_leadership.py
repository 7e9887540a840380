import asyncio

import pytest

from coterie.errors import CoterieError
from coterie.storage.leadership import lead


async def test_one_replica_leads_and_a_deposed_one_cannot_write(store):
    terms = asyncio.Queue()

    async def work(term):
        terms.put_nowait(term)
        await asyncio.Event().wait()

    replicas = [asyncio.create_task(lead(store, "duty", work)) for _ in range(3)]
    try:
        first = await terms.get()
        await first.write({"record": b"first"})
        await asyncio.sleep(0.7)
        assert terms.empty()

        await store.swap({}, {"leaders/duty": None})  # As when its lease runs out while it is paused.
        second = await terms.get()

        with pytest.raises(CoterieError):
            await first.write({"record": b"stale"})
        assert (await store.get("record")).value == b"first"
        await second.write({"record": b"second"})
    finally:
        for replica in replicas:
            replica.cancel()
        await asyncio.gather(*replicas, return_exceptions=True)
    assert await store.get("leaders/duty") is None
