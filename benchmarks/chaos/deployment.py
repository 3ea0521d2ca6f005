"""Everything that a fault can hit: Kafka, Redis, a remote model and the worker processes."""

import asyncio
import contextlib
import logging
import signal
import sys
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Self

from benchmarks import harness
from benchmarks.chaos.cluster import Cluster
from benchmarks.servers import RedisServer, ScriptedServer
from benchmarks.texts import RELEVANT
from rerankq import Config
from rerankq.dev_broker import LocalBroker
from rerankq.kafka.worker import Worker
from rerankq.logs import log_to_stderr

SLOW = "Take your time."
SLOW_S = 1.5
# Shorter than a slow reply, so that a clean stop also hands unfinished records over.
SHORT_DRAIN = {"worker": {"drain_ms": 1200}}


async def judge(prompt: str) -> str:
    """Some replies are slow, so that requests finish out of order and every fault finds some in flight."""
    await asyncio.sleep(SLOW_S if SLOW in prompt else 0)
    return "0.9" if RELEVANT in prompt else "0.1"


@contextlib.asynccontextmanager
async def local_broker() -> AsyncIterator[LocalBroker]:
    log_to_stderr(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        async with LocalBroker(Path(folder)) as broker:
            yield broker


class Deployment:
    """Has topics of its own and, between faults, `workers` workers. Its model is remote, or `model`."""

    def __init__(
        self,
        brokers: Cluster | LocalBroker,
        program: Sequence[str] = harness.SERVE,
        model: str | None = None,
        workers: int = 1,
        settings: dict[str, Any] = SHORT_DRAIN,
        **kafka: Any,
    ) -> None:
        self.kafka = brokers
        self._initial_workers = workers
        self.workers: list[Process] = []
        self.server = ScriptedServer(judge)
        self.redis = RedisServer()
        self._settings = settings
        self._program = program
        self._model = model
        self._kafka = harness.own_topics(brokers.bootstrap_servers, **{"partitions": 6} | kafka)
        self.config = Config(kafka=self._kafka)
        self._resources = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as resources:
            self._logs = Path(resources.enter_context(tempfile.TemporaryDirectory()))
            await Worker(self.config).create_topics()
            await resources.enter_async_context(self.server)
            await resources.enter_async_context(self.redis)
            resources.push_async_callback(self._kill_all)
            await asyncio.gather(*(self.add_worker() for _ in range(self._initial_workers)))
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.print_logs()
        await self._resources.aclose()

    def print_logs(self) -> None:
        for log in self._logs.iterdir():
            events = [line for line in log.read_text().splitlines() if '"answered"' not in line]
            print(f"The end of a worker's log, {log.name}:", *events[-10:], sep="\n", file=sys.stderr)

    async def add_worker(self) -> None:
        remote = self.server.settings(revision="1", max_concurrency=256)
        settings = {
            "kafka": self._kafka,
            "cache": {"redis_url": self.redis.url},
            "models": {"default": {"model": self._model} if self._model else remote},
        } | self._settings
        with tempfile.NamedTemporaryFile(dir=self._logs, delete=False) as log:
            worker = await asyncio.create_subprocess_exec(
                sys.executable, *self._program, env=harness.environment(settings), stderr=log
            )
        self.workers.append(worker)
        await harness.until_ready(worker, Path(log.name))

    async def end_oldest_worker(self, how: signal.Signals = signal.SIGTERM) -> None:
        worker = self.workers[0]
        if worker.returncode is not None:
            raise RuntimeError(f"a worker exited by itself, with {worker.returncode}")
        worker.send_signal(how)
        if await worker.wait() and how == signal.SIGTERM:
            raise RuntimeError(f"a worker exited with {worker.returncode} on SIGTERM")
        self.workers.remove(worker)

    async def end_all_workers(self) -> None:
        while self.workers:
            await self.end_oldest_worker()

    async def _kill_all(self) -> None:
        for process in self.workers:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
