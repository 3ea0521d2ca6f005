"""The HTTP port for probes and scrapes: /healthz, /readyz and /metrics."""

import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Protocol

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from rerankq.config import WorkerConfig
from rerankq_client.errors import ConfigError

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class ProbeTarget(Protocol):
    """A worker, or a supervisor of several."""

    @property
    def is_healthy(self) -> bool: ...

    @property
    def is_ready(self) -> bool: ...

    async def metrics(self) -> Collector: ...


@contextlib.asynccontextmanager
async def serve_probes(
    target: ProbeTarget, config: WorkerConfig, listener: socket.socket | None = None
) -> AsyncIterator[None]:
    """Serves on `listener` if there is one, or else on the configured port if there is one."""
    runner = web.AppRunner(_application(target), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        if listener:
            await web.SockSite(runner, listener).start()
        elif config.http_port:
            await _listen(runner, config.http_host, config.http_port)
        yield
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise ConfigError(f"cannot serve HTTP on {host}:{port}: {error.strerror}") from error


def _application(target: ProbeTarget) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return _probe_response("healthy", target.is_healthy)

    async def readyz(_: web.Request) -> web.Response:
        return _probe_response("ready", target.is_ready)

    async def metrics(_: web.Request) -> web.Response:
        body = generate_latest(await target.metrics())
        return web.Response(body=body, headers={"Content-Type": METRICS_TYPE})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    return app


def _probe_response(quality: str, holds: bool) -> web.Response:
    return web.Response(text=f"{quality}\n") if holds else web.Response(text=f"not {quality}\n", status=503)
