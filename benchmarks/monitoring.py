"""What metrics, logs and the tracking of winners cost a result of 30 passages, at 1,000 results a second."""

import asyncio
import contextlib
import logging
import random
import statistics
import string
import tempfile
import time

from benchmarks import harness
from benchmarks.targets import Targets
from rerankq import Reranker
from rerankq.logs import log_to_stderr
from rerankq.reranker import CompletedRequest
from rerankq.server.monitor import Monitor

RATE = 1000
SECONDS = 9
TARGET_US = 40


async def main() -> None:
    requests = harness.arguments(__doc__).parse_args().collection.head(4, 30)
    async with Reranker() as reranker:
        ranked = [(request, await reranker.submit(request)) for request in requests]

    def with_a_new_query() -> CompletedRequest:
        request, result = random.choice(ranked)
        query = f"{request.query} {''.join(random.choices(string.ascii_lowercase, k=8))}"
        return CompletedRequest(harness.changed(request, query=query), result, [], False, time.time())

    monitor, costs_us = Monitor(reranker.config), []
    with tempfile.TemporaryFile("w") as file, contextlib.redirect_stderr(file):
        log_to_stderr(logging.INFO)
        for _ in range(SECONDS):
            answers = [with_a_new_query() for _ in range(RATE)]
            started = time.perf_counter()
            for completed in answers:
                monitor.on_completed(completed)
            costs_us.append((time.perf_counter() - started) / RATE * 1e6)
            await asyncio.sleep(1)
    targets = Targets()
    targets.at_most("microseconds a result", statistics.median(costs_us), TARGET_US)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
