import asyncio
import shutil
from dataclasses import replace

import pytest

from coterie.errors import Code, CoterieError
from coterie.storage import etcd_members
from coterie.storage.kv import Changes
from coterie.storage.kv_etcd import EtcdStore
from coterie.tls import TlsFiles
from scripts.servers import Etcd
from tests.contracts.waiting import once_available, refusal, soon


@pytest.fixture(scope="module")
def shared_trio(tmp_path_factory, tls):
    with Etcd(tmp_path_factory.mktemp("trio"), members=3, tls=tls, password="secret") as cluster:
        yield cluster


@pytest.fixture
def trio(shared_trio):
    yield shared_trio
    shared_trio.thaw()
    shared_trio.start()


@pytest.fixture
def lone(tmp_path):
    with Etcd(tmp_path) as server:
        yield server


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(etcd_members, "_PATIENCE", 0.5)
    monkeypatch.setattr(etcd_members, "_WRITE_TIMEOUT", 0.5)


async def streaming_watch(store):
    """A watch that is past its snapshot and has its stream open."""
    watch = store.watch("")
    await anext(watch)
    await once_available(lambda: store.swap({}, {"first": b""}))
    await soon(anext(watch))
    return watch


@pytest.mark.parametrize(("fault", "leader"), [("kill", True), ("freeze", True), ("freeze", False)])
async def test_calls_watches_and_leases_outlast_the_member_in_use(trio, tls, open_etcd, fault, leader):
    victim = next(member for member in trio.members if (member is trio.leader()) == leader)
    others = [member.url for member in trio.members if member is not victim]
    # Two stores, so that the watch has to notice by itself.
    store, watcher = [await open_etcd(",".join([victim.url, *others]), tls) for _ in range(2)]
    watch = await streaming_watch(watcher)
    lease = await store.grant(30)
    getattr(victim, fault)()
    change = asyncio.ensure_future(anext(watch))
    assert await once_available(lambda: store.renew(lease))
    revision = await store.swap({"a": 0}, {"a": b"1"}, lease=lease)
    assert await soon(change) == Changes({"a": b"1"}, revision)
    await watch.aclose()


async def test_a_watch_leaves_a_member_that_is_cut_off_from_its_quorum(trio, tls, open_etcd, caplog):
    store = await open_etcd(trio.members[0].url, tls)
    watch = await streaming_watch(store)
    change = asyncio.ensure_future(anext(watch))
    for member in trio.members[1:]:
        member.freeze()
    async with asyncio.timeout(20):
        while "interrupted" not in caplog.text:
            await asyncio.sleep(0.05)
    trio.thaw()
    await once_available(lambda: store.swap({}, {"a": b"1"}))
    assert (await soon(change)).values == {"a": b"1"}
    await watch.aclose()


async def test_a_swap_whose_answer_is_lost_is_not_called_a_failed_expectation(lone, open_etcd, monkeypatch):
    store = await open_etcd(lone.url)
    stub = store._members._current.kv
    send = stub.Txn

    async def lose_the_answer(request, **options):
        stub.Txn = send
        await send(request, **options)
        raise TimeoutError

    monkeypatch.setattr(stub, "Txn", lose_the_answer)
    await refusal(store.swap({"a": 0}, {"a": b"1"}), Code.UNAVAILABLE)
    assert (await store.get("a")).value == b"1"


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_an_outage_makes_calls_unavailable_and_pauses_watches(lone, open_etcd, impatient, fault):
    store = await open_etcd(lone.url)
    watch = await streaming_watch(store)
    change = asyncio.ensure_future(anext(watch))
    getattr(lone, fault)()
    calls = [store.get("a"), store.range(""), store.swap({}, {"lost": None}), store.grant(5), store.renew(1)]
    await asyncio.gather(*(refusal(call, Code.UNAVAILABLE) for call in [*calls, open_etcd(lone.url)]))
    lone.restart()
    revision = await once_available(lambda: store.swap({}, {"a": b"1"}))
    assert await soon(change) == Changes({"a": b"1"}, revision)
    await watch.aclose()


async def test_closing_makes_calls_in_flight_unavailable(lone, open_etcd):
    store = await open_etcd(lone.url)
    lone.freeze()
    calls = asyncio.gather(*(refusal(call, Code.UNAVAILABLE) for call in (store.get("a"), store.swap({}, {"a": b""}))))
    await asyncio.sleep(0.05)
    await store.close()
    assert all("closed" in message for message in await calls)


async def test_a_watch_behind_a_compaction_starts_again_from_a_snapshot(lone, open_etcd):
    store = await open_etcd(lone.url)
    await store.swap({}, {"a": b"1", "b": b"1"})
    watch = store.watch("")
    await anext(watch)
    revision = await store.swap({}, {"a": None})
    lone.post("kv/compaction", revision=revision, physical=True)
    assert await soon(anext(watch)) == Changes({"b": b"1"}, revision, snapshot=True)
    await watch.aclose()


async def test_a_watch_starts_again_if_the_revision_goes_back(lone, open_etcd, tmp_path):
    store = await open_etcd(lone.url)
    watch = await streaming_watch(store)
    lone.kill()
    shutil.rmtree(tmp_path / "member0")
    lone.start()
    assert await soon(anext(watch)) == Changes({}, 1, snapshot=True)
    await watch.aclose()


@pytest.mark.parametrize("compact", [False, True])
async def test_the_pages_of_a_range_are_from_one_revision(lone, open_etcd, monkeypatch, compact):
    store, writer = await open_etcd(lone.url), await open_etcd(lone.url)
    keys = [f"{n:03}" for n in range(100)]
    await store.swap({}, dict.fromkeys(keys, b"old"))
    stub = store._members._current.kv
    read = stub.Range

    async def rewrite_after_the_first_page(request, **options):
        stub.Range = read
        page = await read(request, **options)
        assert page.more
        revision = await writer.swap({}, dict.fromkeys(keys, b"new"))
        if compact:
            lone.post("kv/compaction", revision=revision)
        return page

    monkeypatch.setattr(stub, "Range", rewrite_after_the_first_page)
    assert [item.value for item in await store.range("")] == [b"new" if compact else b"old"] * 100


async def test_an_expired_token_is_renewed(tmp_path, open_etcd):
    with Etcd(tmp_path, password="secret", flags=["--auth-token-ttl=1"]) as server:
        store = await open_etcd(server.url)
        member = store._members._current
        before = member.metadata
        await asyncio.sleep(2.2)
        assert await store.swap({"a": 0}, {"a": b""})
        assert member.metadata != before


async def test_wrong_credentials_are_refused_and_not_repeated(etcd, tls, open_etcd):
    address = etcd.url.split("@")[1]
    for credentials in ("coterie:hunter2@", "stranger:hunter2@", ""):
        message = await refusal(open_etcd(f"https://{credentials}{address}", tls), Code.FAILED_PRECONDITION)
        assert "password" in message
        assert "hunter2" not in message
    outside_its_role = EtcdStore.open([etcd.url], tls, prefix="elsewhere/")
    assert "permission denied" in await refusal(outside_its_role, Code.FAILED_PRECONDITION)


async def test_wrong_certificates_are_refused(etcd, tls, other_tls, open_etcd):
    for files in (
        replace(tls, ca=other_tls.ca),
        replace(other_tls, ca=tls.ca),
        TlsFiles(ca=tls.ca),
        replace(tls, key=other_tls.key),
        replace(tls, ca="missing.pem"),
    ):
        assert "certificate" in await refusal(open_etcd(etcd.url, files), Code.FAILED_PRECONDITION)


async def test_a_host_name_works_and_credentials_are_needed_once(etcd, tls, open_etcd):
    store = await open_etcd(f"https://localhost:{etcd.members[0].port},{etcd.url}", tls)
    assert await store.swap({}, {"a": b""})


@pytest.mark.parametrize("url", ["", "localhost:2379", "ftp://localhost", "http://me:hunter2/x@localhost"])
async def test_a_malformed_url_is_refused_without_being_quoted(open_etcd, url):
    with pytest.raises(CoterieError, match="must look like") as caught:
        await open_etcd(url)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__cause__ is None
