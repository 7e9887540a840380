import threading

import pytest
from hypothesis import settings

from tests.support.model_server import ModelServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def model(model_server):
    model_server.reset()
    yield model_server
    assert (model_server.rejected, model_server.errors) == ([], [])


@pytest.fixture
def hold():
    """For Answer(hold=...). It is let go after the test, so that no run is left hanging."""
    event = threading.Event()
    yield event
    event.set()
