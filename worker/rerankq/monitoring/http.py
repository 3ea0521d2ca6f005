"""The HTTP port: /healthz, /readyz and /metrics."""

import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Protocol

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from rerankq.config.worker import WorkerConfig
from rerankq.errors import ConfigError

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Observable(Protocol):
    """A worker, or a supervisor of several."""

    @property
    def is_healthy(self) -> bool: ...

    @property
    def is_ready(self) -> bool: ...

    async def metrics(self) -> Collector: ...


@contextlib.asynccontextmanager
async def serve_http(
    subject: Observable, config: WorkerConfig, listener: socket.socket | None = None
) -> AsyncIterator[None]:
    """Serve on `listener` if there is one, or else on the configured port if there is one."""
    runner = web.AppRunner(_application(subject), access_log=None, shutdown_timeout=1)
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


def _application(subject: Observable) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return _verdict("healthy", subject.is_healthy)

    async def readyz(_: web.Request) -> web.Response:
        return _verdict("ready", subject.is_ready)

    async def metrics(_: web.Request) -> web.Response:
        body = generate_latest(await subject.metrics())
        return web.Response(body=body, headers={"Content-Type": METRICS_TYPE})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    return app


def _verdict(quality: str, holds: bool) -> web.Response:
    return web.Response(text=f"{quality}\n") if holds else web.Response(text=f"not {quality}\n", status=503)
