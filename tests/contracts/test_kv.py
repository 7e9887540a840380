"""What every KeyValueStore must do."""

import asyncio

import pytest

from coterie.errors import Code
from coterie.storage.kv import MAX_BYTES, MAX_OPERATIONS, Changes, Item
from tests.contracts.waiting import refusal, soon


async def keys(store, prefix, **options):
    return [item.key for item in await store.range(prefix, **options)]


async def test_a_swap_writes_every_key_at_one_revision(store):
    assert await store.get("a") is None
    revision = await store.swap({"a": 0}, {"a": b"\0\xff", "b": b""})
    assert await store.get("a") == Item("a", b"\0\xff", revision)
    assert await store.get("b") == Item("b", b"", revision)
    assert await store.swap({"a": revision}, {"a": None}) > revision
    assert await store.get("a") is None


async def test_a_failed_expectation_writes_nothing(store):
    revision = await store.swap({}, {"a": b"1"})
    for expect in ({"a": 0}, {"a": revision + 1}, {"a": revision, "absent": revision}):
        assert await store.swap(expect, {"a": None, "b": b"2"}) is None
    assert await store.range("") == [Item("a", b"1", revision)]


async def test_a_swap_that_changes_nothing_takes_no_revision(store):
    revision = await store.swap({}, {"a": b"1"})
    assert await store.swap({"a": revision}, {}) == revision
    assert await store.swap({}, {"absent": None}) == revision


async def test_one_of_many_racing_swaps_wins(store):
    results = await asyncio.gather(*(store.swap({"a": 0}, {"a": bytes([n])}) for n in range(20)))
    [winner] = [n for n, revision in enumerate(results) if revision]
    assert (await store.get("a")).value == bytes([winner])


async def test_ranges_are_in_byte_order(store):
    inside = ["p/", "p/%", "p/B", "p/a", "p/a/b", "p/é", "p/\uffff", "p/😀"]
    await store.swap({}, dict.fromkeys(["p", "p0", "P/a", *reversed(inside)], b""))
    assert await keys(store, "p/") == inside
    assert await keys(store, "p/%") == ["p/%"]
    assert await keys(store, "p/", after="p/a", limit=2) == ["p/a/b", "p/é"]
    assert await keys(store, "p/", after="a") == inside
    assert await keys(store, "p/", after="z") == []


async def test_long_and_heavy_ranges_are_whole(store):
    light = {f"k/{n:04}": b"x" for n in range(300)}
    for start in range(0, 300, 100):
        await store.swap({}, dict(list(light.items())[start : start + 100]))
    heavy = {f"k/heavy{n:02}": bytes([n]) * 400_000 for n in range(15)}
    for key, value in heavy.items():
        await store.swap({}, {key: value})
    assert [(item.key, item.value) for item in await store.range("k/")] == list((light | heavy).items())
    assert await keys(store, "k/", limit=200) == list(light)[:200]


async def test_the_largest_swap_works_and_a_larger_one_is_refused(store):
    full = {f"{n:03}": b"x" * (MAX_BYTES // MAX_OPERATIONS - 3) for n in range(MAX_OPERATIONS)}
    assert await store.swap(dict.fromkeys(full, 0), full)
    for write in ({"big": b"x" * MAX_BYTES}, dict.fromkeys([*full, "more"], b"")):
        with pytest.raises(ValueError, match="too large"):
            await store.swap({}, write)


async def test_a_watch_yields_a_snapshot_then_each_swap(store):
    first = await store.swap({}, {"p/a": b"1", "q": b"1"})
    watch = store.watch("p/")
    assert await soon(anext(watch)) == Changes({"p/a": b"1"}, first, snapshot=True)
    second = await store.swap({}, {"p/a": None, "p/b": b"", "p/absent": None, "q": b"2"})
    await store.swap({}, {"q": b"3"})
    third = await store.swap({}, {"p/b": b"3"})
    assert await soon(anext(watch)) == Changes({"p/a": None, "p/b": b""}, second)
    assert await soon(anext(watch)) == Changes({"p/b": b"3"}, third)
    await watch.aclose()


async def test_a_watch_begun_amid_writes_misses_and_repeats_none(store):
    async def count():
        for n in range(1, 61):
            await store.swap({}, {"a": bytes([n]), "b": bytes([n])})

    async def follow(delay):
        await asyncio.sleep(delay)
        seen = []
        async for changes in store.watch(""):
            assert changes.values["a"] == changes.values["b"]
            seen += changes.values["a"]
            if seen[-1] == 60:
                break
        return seen

    await store.swap({}, {"a": b"\0", "b": b"\0"})
    _, *results = await soon(asyncio.gather(count(), *(follow(n / 500) for n in range(8))))
    for seen in results:
        assert seen == list(range(seen[0], 61))


async def test_watchers_hear_of_writes_whose_callers_were_cancelled(store):
    watch = store.watch("")
    await anext(watch)
    for n in range(30):
        swapping = asyncio.create_task(store.swap({}, {f"k{n}": b""}))
        await asyncio.sleep(n / 10_000)
        swapping.cancel()
    last = await store.swap({}, {"last": b""})
    heard = set()
    while "last" not in heard:
        heard |= (await soon(anext(watch))).values.keys()
    assert heard == {item.key for item in await store.range("") if item.revision <= last}
    await watch.aclose()


async def test_closing_the_store_ends_its_watches_and_refuses_calls(store):
    watch = store.watch("")
    await anext(watch)
    waiting = asyncio.ensure_future(anext(watch, "ended"))
    await asyncio.sleep(0.05)
    await store.close()
    assert await soon(waiting) == "ended"
    await refusal(store.get("a"), Code.UNAVAILABLE)
    await refusal(store.swap({}, {"a": b""}), Code.UNAVAILABLE)


async def test_revoking_a_lease_deletes_the_keys_that_it_still_holds(store):
    lease = await store.grant(60)
    await store.swap({}, {"a": b"", "b": b"", "rewritten": b""}, lease=lease)
    await store.swap({}, {"rewritten": b""})
    watch = store.watch("")
    await anext(watch)
    await store.revoke(lease)
    assert await keys(store, "") == ["rewritten"]
    assert (await soon(anext(watch))).values == {"a": None, "b": None}
    await watch.aclose()

    await store.revoke(lease)
    assert not await store.renew(lease)
    await refusal(store.swap({}, {"a": b"", "rewritten": None}, lease=lease), Code.NOT_FOUND)
    assert await keys(store, "") == ["rewritten"]


async def test_a_lease_expires_unless_it_is_renewed(store):
    kept, dropped = await store.grant(2), await store.grant(2)
    await store.swap({}, {"kept": b""}, lease=kept)
    await store.swap({}, {"dropped": b""}, lease=dropped)
    watch = store.watch("")
    await anext(watch)
    expiry = asyncio.ensure_future(soon(anext(watch)))
    while not expiry.done():
        assert await store.renew(kept)
        await asyncio.sleep(0.2)
    assert expiry.result().values == {"dropped": None}
    assert not await store.renew(dropped)
    assert await keys(store, "") == ["kept"]
    await watch.aclose()
