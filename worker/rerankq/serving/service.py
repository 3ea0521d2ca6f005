"""One worker process: its models, its place in the group, and its HTTP port."""

import asyncio
import gc
import os
import socket
from contextlib import AsyncExitStack

from prometheus_client.registry import Collector

from rerankq.config import Config
from rerankq.errors import DeviceError
from rerankq.kafka.worker import Worker
from rerankq.logs import log
from rerankq.monitoring.http import serve_http
from rerankq.monitoring.monitor import Monitor
from rerankq.reranker import Reranker

# With Python's 700, and hundreds of requests in flight, collecting took a fifth of the event loop's time.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


class Service:
    def __init__(self, config: Config) -> None:
        self.is_healthy = True
        self._config = config
        self._monitor = Monitor(config)
        self._worker = Worker(config, self._monitor.on_answered)
        self._monitor.follow(self._worker)

    @property
    def is_ready(self) -> bool:
        return self.is_healthy and self._worker.is_ready

    async def metrics(self) -> Collector:
        return self._monitor.metrics.registry

    async def run(self, stop: asyncio.Event, listener: socket.socket | None = None) -> None:
        """Serve until `stop` is set. If that comes during start-up, the process ends at once."""
        async with AsyncExitStack() as resources:
            resources.callback(self._monitor.close)
            await resources.enter_async_context(serve_http(self, self._config.worker, listener))
            reranker = await self._start(resources, stop)
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(self._watch(reranker))
                await self._worker.run(reranker, stop)
                watching.cancel()

    async def _watch(self, reranker: Reranker) -> None:
        """Raising cancels the worker with no hand-over, so that the next one is wary of its requests."""
        try:
            await reranker.watch()
        except DeviceError:
            self.is_healthy = False
            raise

    async def _start(self, resources: AsyncExitStack, stop: asyncio.Event) -> Reranker:
        impatience = asyncio.create_task(_exit_on(stop))
        try:
            # Kafka first, since it fails in a moment and a model can take minutes.
            await self._worker.create_topics()
            reranker = Reranker(self._config, on_batch=self._monitor.on_batch)
            await resources.enter_async_context(reranker)
        finally:
            impatience.cancel()
        # Otherwise each full collection would walk all of torch's objects while deadlines pass.
        gc.freeze()
        resources.callback(gc.unfreeze)
        resources.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        return reranker


async def _exit_on(stop: asyncio.Event) -> None:
    """A worker that is still starting holds no work, and the thread that loads a model cannot be stopped."""
    await stop.wait()
    log.info("worker stopped")
    os._exit(0)
