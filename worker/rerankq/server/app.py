"""One worker process: its models, its Kafka worker, its monitoring and its HTTP port."""

import asyncio
import gc
import os
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from prometheus_client.registry import Collector

from rerankq.config import Config
from rerankq.kafka.worker import Worker
from rerankq.logs import log
from rerankq.reranker import Reranker
from rerankq.scheduler.types import DeviceError
from rerankq.server.metrics import TRAFFIC_LABELS
from rerankq.server.monitor import Monitor
from rerankq.server.probes import serve_probes
from rerankq_client.errors import BrokerOutageError, RerankqError

if TYPE_CHECKING:
    from rerankq.engines.registry import EngineFactory

# With Python's 700, and hundreds of requests in flight, garbage collection takes a fifth of the event loop.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


class WorkerService:
    """A worker as a whole process, whose settings it tunes. `engines` replaces the table of engines."""

    def __init__(self, config: Config, engines: "Sequence[EngineFactory] | None" = None) -> None:
        self.is_healthy = True
        self._config = config
        self._engines = engines
        self._wrong_setting: RerankqError | None = None
        self._monitor = Monitor(config)
        self._worker = worker = Worker(config, self._monitor.on_completed)
        metrics = self._monitor.metrics
        metrics.ready.set_function(lambda: worker.is_ready)
        metrics.in_flight.set_function(lambda: worker.in_flight)
        for bulk, traffic in TRAFFIC_LABELS.items():
            requests_topic, _ = config.kafka.topics(bulk=bulk)
            metrics.lag.labels(traffic).set_function(partial(self._lag, requests_topic))

    @property
    def is_ready(self) -> bool:
        return self.is_healthy and self._worker.is_ready

    async def metrics(self) -> Collector:
        return self._monitor.metrics.registry

    async def run(self, stop: asyncio.Event, listener: socket.socket | None = None) -> None:
        """Serves until `stop` is set. If that happens during start-up, the process ends at once."""
        async with AsyncExitStack() as resources:
            resources.callback(self._monitor.close)
            await resources.enter_async_context(serve_probes(self, self._config.worker, listener))
            reranker = await self._start(resources, stop)
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(self._watch(reranker, stop))
                await self._worker.run(reranker, stop)
                watching.cancel()
        if self._wrong_setting:
            raise self._wrong_setting

    def _lag(self, topic: str) -> int:
        return self._worker.lag().get(topic, 0)

    async def _watch(self, reranker: Reranker, stop: asyncio.Event) -> None:
        try:
            await reranker.watch()
        except DeviceError:
            # Raising cancels the worker with no final commit, so the next owner treats it as a crash.
            self.is_healthy = False
            raise
        except RerankqError as error:
            self._wrong_setting = error
            stop.set()

    async def _start(self, resources: AsyncExitStack, stop: asyncio.Event) -> Reranker:
        exiting = asyncio.create_task(_exit_on(stop))
        try:
            # Kafka first, since a wrong setting shows in a moment and a model can take minutes.
            with suppress(BrokerOutageError):
                await self._worker.create_topics()
            reranker = Reranker(
                self._config,
                tune_process=True,
                on_batch=self._monitor.on_batch,
                engines=self._engines,
                allow_outage=True,
            )
            await resources.enter_async_context(reranker)
        finally:
            exiting.cancel()
        # Otherwise each full collection would walk all of torch's objects while deadlines pass.
        gc.freeze()
        resources.callback(gc.unfreeze)
        resources.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        return reranker


async def _exit_on(stop: asyncio.Event) -> None:
    # A worker that is still starting holds no work, and the thread that loads a model cannot be stopped.
    await stop.wait()
    log.info("worker stopped")
    os._exit(0)
