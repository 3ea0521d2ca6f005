"""What the benchmarks share: a labelled collection, a real deployment, and a report of targets."""

import argparse
import asyncio
import atexit
import contextlib
import gc
import logging
import os
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import orjson

from rerankq import Config, Request, Result
from rerankq.dev_broker import LocalBroker
from rerankq.logs import log_to_stderr
from rerankq.offline.datasets import Collection, ErrorCollector, Qrels, read_qrels
from rerankq.offline.metrics import DEFAULT_K, NDCG, Evaluator
from rerankq.request_files import open_input, read_requests
from rerankq_client.settings import Limits

SERVE = ("-m", "rerankq", "serve")


@dataclass(frozen=True)
class Dataset:
    """A folder's requests, and their judgments."""

    requests: list[Request]
    qrels: Qrels

    @classmethod
    def read(cls, folder: str) -> Self:
        requests = read_requests(open_input(f"{folder}/requests.jsonl.gz"), Limits())
        return cls(list(requests), read_qrels(f"{folder}/qrels.txt", ErrorCollector()))

    def head(self, queries: int, documents: int) -> list[Request]:
        return [
            changed(request, documents=request.documents[:documents]) for request in self.requests[:queries]
        ]

    def ndcg(self, results: Sequence[Result]) -> float:
        """Mean nDCG@10 as `rerankq eval` measures it. A query may have several results."""
        by_id = {request.id: request for request in self.requests}
        requests = [changed(by_id[result.id], id=number) for number, result in enumerate(results)]
        qrels = {str(number): self.qrels[str(result.id)] for number, result in enumerate(results)}
        rankings = [[ranked.index for ranked in result.results] for result in results]
        return Evaluator(Collection(requests, qrels), DEFAULT_K).measure(rankings).means[NDCG]

    def first_stage_ndcg(self) -> float:
        return self.ndcg([Result.unranked(request, "timeout", 0) for request in self.requests])


def changed(request: Request, **fields: Any) -> Request:
    return request.model_copy(update=fields)


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("collection", type=Dataset.read, help="a folder with requests.jsonl.gz and qrels.txt")
    return parser


@contextlib.asynccontextmanager
async def kafka() -> AsyncIterator[str]:
    log_to_stderr(logging.WARNING)
    # With torch imported, one full collection stalls this client for 200 ms, as if a result were late.
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.
    with tempfile.TemporaryDirectory() as folder:
        async with LocalBroker(Path(folder)) as broker:
            yield broker.bootstrap_servers


def own_topics(servers: str, **settings: Any) -> dict[str, Any]:
    """Kafka settings under which a worker sees nothing that another has left behind."""
    name = uuid.uuid4().hex[:8]
    topics = ("requests", "results", "bulk_requests", "bulk_results", "dlq")
    names = {f"{topic}_topic": f"{name}.{topic}" for topic in topics}
    return {"bootstrap_servers": servers, "group_id": name, **names, **settings}


def environment(settings: dict[str, Any]) -> dict[str, str]:
    sections = {f"RERANKQ_{name.upper()}": orjson.dumps(value).decode() for name, value in settings.items()}
    return os.environ | sections


@contextlib.asynccontextmanager
async def worker(servers: str, program: Sequence[str] = SERVE, **settings: Any) -> AsyncIterator[Config]:
    async with worker_process(servers, program, **settings) as (config, _):
        yield config


@contextlib.asynccontextmanager
async def worker_process(
    servers: str, program: Sequence[str] = SERVE, **settings: Any
) -> AsyncIterator[tuple[Config, int]]:
    """A worker's settings and process id. Its caches are off unless `settings` say otherwise."""
    uncached = {"cache": {"enabled": False}, "models": {"default": {"cached_words": 0}}}
    settings = {"kafka": own_topics(servers)} | uncached | settings
    with tempfile.NamedTemporaryFile("w+") as log:
        process = await asyncio.create_subprocess_exec(
            sys.executable, *program, env=environment(settings), stderr=log
        )
        try:
            await until_ready(process, Path(log.name))
            yield Config(**settings), process.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()


async def until_ready(worker: asyncio.subprocess.Process, log: Path) -> None:
    while "worker ready" not in (lines := await asyncio.to_thread(log.read_text)):
        if worker.returncode is not None:
            raise RuntimeError(f"a worker did not start:\n{lines}")
        await asyncio.sleep(0.1)


async def timed(call: Awaitable[Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    return await call, time.perf_counter() - started
