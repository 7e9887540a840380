"""What works while one of a cluster's servers is down."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from coterie.client import Code, CoterieError
from coterie.v1 import runs_pb2 as pb
from scripts.cluster import Cluster
from tests.support.install import Install, eventually
from tests.support.model_server import Answer
from tests.support.scripts import by_persona, calling, delegating, then_report


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def admin(cluster, model_server):
    return Install(cluster.urls[0], cluster.token, cluster.folder, model_server).with_providers().admin


@pytest.fixture
def lead(admin, model, hold):
    worker = admin.reader(persona="worker", files={"knowledge/a": "facts"})
    model.script = by_persona(
        worker=then_report(calling("files_read", path="knowledge/a")),
        lead=then_report(Answer(calls=delegating(worker).calls, hold=hold)),
    )
    return admin.lead(worker, persona="lead")


def test_sessions_go_on_while_etcd_and_nats_are_down(cluster, admin, lead, hold):
    run, hosts = admin.start(lead), {host.pid for host in admin.hosts()}
    cluster.etcd.kill()
    cluster.nats.kill()
    with pytest.raises(CoterieError) as refusal:
        admin.agent()
    assert refusal.value.code is Code.UNAVAILABLE

    hold.set()
    assert admin.wait(run).output == admin.run(lead, "A new one.").output == "facts"

    cluster.etcd.start()
    cluster.nats.start()
    assert admin.run(admin.agent(persona="worker"), "Go.").status == pb.RUN_STATUS_COMPLETED
    assert {host.pid for host in admin.hosts()} == hosts


def test_nothing_is_acknowledged_while_the_database_is_down(cluster, admin, model, lead, hold):
    run = admin.start(lead)
    eventually(lambda: model.requests)
    cluster.postgres.kill()
    hold.set()
    with ThreadPoolExecutor() as threads:
        starts = [threads.submit(admin.start, lead, session=session) for session in ("", run.session)]
        assert not wait(starts, timeout=2).done and len(model.requests) == 1

        cluster.postgres.start()

        runs = [run, *(start.result() for start in starts)]
    assert [admin.wait(each).output for each in runs] == ["facts"] * 3 and len(model.requests) == 12
