"""Probes and metrics."""

import asyncio
from collections.abc import Collection, Iterable

import grpc
from aiohttp import web
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from coterie.directory import Directory
from coterie.internal.v1.hosts_pb2 import GetMetricsRequest
from coterie.rpc.routing import HostRouter

_TIMEOUT = 2


class _Families:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Health:
    def __init__(self, directory: Directory, router: HostRouter, services: Collection[grpc.aio.Channel]) -> None:
        self._directory = directory
        self._router = router
        self._checks = [HealthStub(channel).Check for channel in services]  # type: ignore[attr-defined]
        self._registry = CollectorRegistry()
        self._requests = Counter("coterie_http_requests", "HTTP requests", ["route", "status"], registry=self._registry)

    async def count(self, request: web.Request, response: web.StreamResponse) -> None:
        resource = request.match_info.route.resource
        self._requests.labels(resource.canonical if resource else "other", response.status).inc()

    async def alive(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def not_ready(self) -> str | None:
        """What is missing, if anything."""
        if not self._directory.fresh:
            return "the registry is out of reach"
        checks = (check(HealthCheckRequest(), timeout=_TIMEOUT) for check in self._checks)
        for answer in await asyncio.gather(*checks, return_exceptions=True):
            if not isinstance(answer, HealthCheckResponse) or answer.status != HealthCheckResponse.SERVING:
                return "a service is not answering"
        hosts = await self._router.ping(timeout=1)
        return None if any(not (host.draining or host.isolated) for host in hosts.values()) else "no host is running"

    async def ready(self, request: web.Request) -> web.Response:
        missing = await self.not_ready()
        return web.Response(text=f"{missing or 'ok'}\n", status=503 if missing else 200)

    async def metrics(self, request: web.Request) -> web.Response:
        answers = await self._router.ask_all(
            lambda link: link.host.GetMetrics(GetMetricsRequest(), metadata=self._router.credentials, timeout=_TIMEOUT)
        )
        hosts = Metric("coterie_hosts", "Hosts that answer", "gauge")
        hosts.add_sample("coterie_hosts", {}, len(answers))
        families = {family.name: family for family in (hosts, *self._registry.collect())}
        for host, answer in answers.items():
            for family in text_string_to_metric_families(answer.text):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += (sample._replace(labels={**sample.labels, "host": host}) for sample in family.samples)
        body = generate_latest(_Families(families.values()))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
