"""The event loop's longest stall while a request of 16 MiB is ranked and monitored. The model is a no-op."""

import argparse
import asyncio
import contextlib
import gc
import random
import statistics
import time

import uvloop

from benchmarks.interception import Interceptor
from benchmarks.servers import RedisServer
from benchmarks.targets import Targets
from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq import Config, Request, Reranker
from rerankq.reranker import CompletedRequest
from rerankq.server.app import OBJECTS_BETWEEN_COLLECTIONS
from rerankq.server.monitor import Monitor

REQUEST_CHARACTERS = 16_000_000
RUNS = 3
TARGET_MS = 20
WORDS = f"{RELEVANT} {IRRELEVANT}".split()


def huge_request(document_count: int) -> Request:
    characters = REQUEST_CHARACTERS // document_count
    text = " ".join(random.choices(WORDS, k=characters // 3))[:characters]
    documents = [{"id": number, "title": str(number), "text": text} for number in range(document_count)]
    return Request(query=f"{QUERY} {random.random()}", documents=documents, min_score=0.01)


async def longest_stall_ms(reranker: Reranker, monitor: Monitor, request: Request) -> float:
    """In the CPU time of the loop's thread, so that other programs on the machine do not count."""

    async def answer() -> None:
        result = await reranker.submit(request, bulk=True)
        assert result.status == "ok", result.reason
        await asyncio.sleep(0)  # Where a worker publishes the result.
        monitor.on_completed(CompletedRequest(request, result, [], True, time.time()))
        results.append(result)

    results, longest_s = [], 0.0
    answering = asyncio.create_task(answer())
    while not answering.done():
        started = time.thread_time()
        await asyncio.sleep(0)
        longest_s = max(longest_s, time.thread_time() - started)
    await answering
    return 1000 * longest_s


async def main(*, with_redis: bool) -> None:
    interceptor, targets = Interceptor(), Targets()
    async with contextlib.AsyncExitStack() as resources:
        cache = {}
        if with_redis:
            redis = await resources.enter_async_context(RedisServer())
            cache = {"redis_url": redis.url, "redis_timeout_ms": 1000}
        config = Config(cache=cache)
        reranker = await resources.enter_async_context(Reranker(config, engines=interceptor.engines))
        interceptor.around = lambda _, prompts: [[random.random()] for _ in prompts]
        monitor = Monitor(config)
        # As `serve` does.
        gc.freeze()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        for document_count in (10_000, 2):
            requests = [huge_request(document_count) for _ in range(RUNS)]
            for state in ("new", "cached"):
                stalls = [await longest_stall_ms(reranker, monitor, request) for request in requests]
                what = f"ms of the longest stall, for {document_count:,} {state} documents"
                targets.at_most(what, statistics.median(stalls), TARGET_MS)
    targets.exit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redis", action="store_true", help="Also cache scores in Redis.")
    uvloop.run(main(with_redis=parser.parse_args().redis))
