"""`serve` and `broker`: the commands that run until they are stopped."""

import asyncio
import gc
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from pathlib import Path

from platformdirs import user_data_path

from rerankq.config import Config
from rerankq.kafka.local.broker import LocalBroker, free_port
from rerankq.kafka.worker import Worker
from rerankq.monitoring import Metrics, serve_http
from rerankq.reranker import Reranker


async def run_worker(config: Config, stop: asyncio.Event) -> None:
    metrics = Metrics()
    worker = Worker(config, lambda answered: metrics.count(answered.result))
    async with AsyncExitStack() as resources:
        if port := config.worker.http_port:
            await resources.enter_async_context(serve_http(config.worker.http_host, port, worker, metrics))
        # Kafka first, since it fails in a moment and a model can take minutes.
        await worker.create_topics()
        reranker = await resources.enter_async_context(Reranker(config))
        # Otherwise each full collection would walk all of torch's objects while deadlines pass.
        gc.freeze()
        resources.callback(gc.unfreeze)
        if not stop.is_set():
            await worker.run(reranker, stop)


async def run_broker(port: int, folder: Path | None, stop: asyncio.Event) -> None:
    port = free_port(port)
    folder = folder or user_data_path("rerankq") / f"broker-{port}"
    async with LocalBroker(folder, port) as broker:
        print(f"Kafka is ready at {broker.bootstrap_servers}, with its data in {folder}", flush=True)
        await _first_of(stop.wait(), broker.watch())


async def _first_of(*awaitables: Awaitable[object]) -> None:
    """Wait for the first to end, raise what it raised, and cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
