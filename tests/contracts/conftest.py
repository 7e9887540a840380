import secrets
from contextlib import AsyncExitStack

import pytest

from coterie.bus.jetstream import NatsBus
from coterie.bus.memory import MemoryBus
from coterie.bus.relay import RelayBus, RelayService
from coterie.directory import Directory
from coterie.internal.v1 import relay_pb2
from coterie.rpc.calling import bearer, dial
from coterie.rpc.serving import Server
from coterie.storage.kv_etcd import EtcdStore
from coterie.storage.kv_sqlite import SqliteStore
from coterie.tls import TlsFiles
from scripts.servers import Etcd, Nats, Postgres, make_certificates

PASSWORD = "s3cret:/@%word"
NO_TLS = TlsFiles()


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def other_tls(tmp_path_factory):
    """From an authority that no server trusts."""
    return make_certificates(tmp_path_factory.mktemp("other_tls"))


@pytest.fixture(scope="module")
def etcd(tmp_path_factory, tls):
    with Etcd(tmp_path_factory.mktemp("etcd"), tls=tls, password=PASSWORD) as server:
        yield server


@pytest.fixture(scope="module")
def nats(tmp_path_factory, tls):
    with Nats(tmp_path_factory.mktemp("nats"), tls=tls, password=PASSWORD) as server:
        yield server


@pytest.fixture
async def closing():
    """Awaits an adapter's `open`, and closes the adapter after the test."""
    async with AsyncExitStack() as stack:

        async def keep(opening):
            adapter = await opening
            stack.push_async_callback(adapter.close)
            return adapter

        yield keep


@pytest.fixture
def open_etcd(closing):
    prefix = f"/{secrets.token_hex(4)}/"
    return lambda url, tls=NO_TLS: closing(EtcdStore.open(url.split(","), tls, prefix=prefix))


@pytest.fixture
def redeliver_after():
    return 0.4


@pytest.fixture
def open_nats(closing, redeliver_after):
    defaults = {"prefix": f"test_{secrets.token_hex(4)}", "redeliver_after": redeliver_after}
    return lambda url, tls=NO_TLS, **options: closing(NatsBus.open(url.split(","), tls, **defaults | options))


@pytest.fixture
async def sqlite_store(tmp_path, closing):
    return await closing(SqliteStore.open(tmp_path / "registry.db"))


@pytest.fixture
async def etcd_store(etcd, tls, open_etcd):
    return await open_etcd(etcd.url, tls)


@pytest.fixture(params=["sqlite_store", "etcd_store"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def memory_bus(redeliver_after):
    bus = MemoryBus(redeliver_after)
    yield bus
    await bus.close()


@pytest.fixture
async def nats_bus(nats, tls, open_nats):
    return await open_nats(nats.url, tls)


@pytest.fixture
async def relay_bus(memory_bus):
    server = Server(Directory(), "token")
    server.add(relay_pb2.DESCRIPTOR.services_by_name["RelayService"], RelayService(memory_bus))
    port = server.listen("127.0.0.1:0", NO_TLS)
    await server.start()
    async with dial(f"127.0.0.1:{port}", NO_TLS) as channel:
        yield RelayBus(channel, bearer("token"))
    await server.stop(0)


@pytest.fixture(scope="module")
def postgres(tmp_path_factory, tls):
    with Postgres(tmp_path_factory.mktemp("postgres"), tls=tls, password=PASSWORD) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """Of an empty database."""
    if request.param == "sqlite":
        return str(tmp_path / "records.db")
    return request.getfixturevalue("postgres").create_database()


# To hold another adapter to the contract, write a fixture like those above and name it here.
@pytest.fixture(params=["memory_bus", "relay_bus", "nats_bus"])
def bus(request):
    return request.getfixturevalue(request.param)
