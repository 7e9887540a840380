"""One embedded Coterie and one cluster serve all the tests here, each of which makes agents of its own."""

import pytest

from scripts.cluster import Cluster
from tests.support.install import Install, Up


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_setups"):
        metafunc.parametrize("install", ["embedded", "cluster"], indirect=True)


@pytest.fixture(scope="package")
def up(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("up")) as process:
        yield process
    assert "Traceback" not in process.log.read_text()


@pytest.fixture(scope="package")
def embedded(up, model_server):
    return up.install(model_server).with_providers()


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    """With TLS and passwords everywhere, and two replicas of each service."""
    with (
        Cluster(tmp_path_factory.mktemp("cluster"), secure=True, replicas=2) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SSL_CERT_FILE", cluster.tls.ca)
        yield cluster
        assert not [log.name for log in (cluster.folder / "logs").iterdir() if "Traceback" in log.read_text()]


@pytest.fixture(scope="package")
def cluster(servers, model_server):
    return Install(servers.urls[0], servers.token, servers.folder, model_server, ca=servers.tls.ca).with_providers()


@pytest.fixture
def install(request):
    return request.getfixturevalue(getattr(request, "param", "embedded"))


@pytest.fixture
def admin(install):
    return install.admin


@pytest.fixture(params=["openai/m", "anthropic/m"], ids=["openai", "anthropic"])
def wire(request):
    return request.param
