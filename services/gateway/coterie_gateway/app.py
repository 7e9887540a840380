"""The routes of the one HTTP port."""

from collections.abc import Mapping

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf.descriptor import ServiceDescriptor

from coterie import __version__, limits
from coterie.directory import Directory
from coterie.errors import Code, CoterieError
from coterie.names import quoted
from coterie.rpc.routing import HostRouter
from coterie_gateway.bridge import Bridge, error_response
from coterie_gateway.completions import Completions
from coterie_gateway.health import Health
from coterie_gateway.heartbeat import Heartbeat

_INDEX = f"""Coterie {__version__}

/v1/chat/completions, /v1/models   OpenAI-compatible; `model` is an agent's name
/coterie.v1.SERVICE/METHOD         the API, as Connect
/healthz, /readyz, /metrics

This version has no web console. Use the `coterie` command.
"""


async def _index(request: web.Request) -> web.Response:
    return web.Response(text=_INDEX)


async def _no_method(request: web.Request) -> web.Response:
    return error_response(CoterieError(Code.UNIMPLEMENTED, f"the API has no method {quoted(request.path)}"), 404)


class OpenRequests:
    """Counts the requests that an application is answering."""

    def __init__(self, app: web.Application) -> None:
        self.count = 0

        @web.middleware
        async def counting(request: web.Request, handler: Handler) -> web.StreamResponse:
            self.count += 1
            try:
                return await handler(request)
            finally:
                self.count -= 1

        app.middlewares.append(counting)


def make_app(
    directory: Directory,
    router: HostRouter,
    heartbeat: Heartbeat,
    health: Health,
    services: Mapping[ServiceDescriptor, grpc.aio.Channel],
) -> web.Application:
    completions = Completions(directory, router, heartbeat)
    app = web.Application(client_max_size=limits.REQUEST_BYTES)
    bridges = [
        Bridge(method, channel, directory, heartbeat)
        for service, channel in services.items()
        for method in service.methods
    ]
    app.add_routes(
        [
            web.post("/v1/chat/completions", completions.chat),
            web.get("/v1/models", completions.models),
            web.get("/v1/models/{name}", completions.models),
            *(web.post(bridge.path, bridge.handle) for bridge in bridges),
            web.post("/coterie.{rest:.*}", _no_method),
            web.get("/healthz", health.alive),
            web.get("/readyz", health.ready),
            web.get("/metrics", health.metrics),
            web.get("/", _index),
        ]
    )
    app.on_response_prepare.append(health.count)
    return app
