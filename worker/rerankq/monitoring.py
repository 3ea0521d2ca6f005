"""The worker's HTTP port: /healthz, /readyz and /metrics."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.aiohttp import make_aiohttp_handler

from rerankq.errors import ConfigError
from rerankq.kafka.worker import Worker
from rerankq.messages import Result


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.in_flight = Gauge("rerankq_in_flight", "Records being answered", registry=registry)
        self._results = Counter("rerankq_results", "Results published", ["status"], registry=registry)
        self._latency = Histogram("rerankq_latency_seconds", "From timestamp to result", registry=registry)

    def count(self, result: Result) -> None:
        self._results.labels(result.status).inc()
        if not result.error:
            self._latency.observe(result.latency_ms.total / 1000)


@contextlib.asynccontextmanager
async def serve_http(host: str, port: int, worker: Worker, metrics: Metrics) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ready\n") if worker.is_ready else web.Response(status=503)

    metrics.in_flight.set_function(lambda: worker.in_flight)
    app = web.Application()
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", readyz)
    app.router.add_get("/metrics", make_aiohttp_handler(metrics.registry))
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise ConfigError(f"cannot serve HTTP on {host}:{port}: {error.strerror}") from error
        yield
    finally:
        await runner.cleanup()
