import pytest
from aiohttp import web

from tests.providers.wire import Client
from tests.support.model_server import ModelServer


@pytest.fixture(scope="package")
def running_server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.reset()
    yield running_server
    assert not running_server.errors


@pytest.fixture(params=["openai", "anthropic"])
def kind(request):
    return request.param


@pytest.fixture
async def client(kind, server):
    async with Client(kind, server.url) as client:
        yield client


@pytest.fixture
async def serve():
    """Starts a server that misbehaves as its one handler says, and returns its address."""
    runners = []

    async def start(handler):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        runners.append(runner)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    yield start
    for runner in runners:
        await runner.cleanup()
