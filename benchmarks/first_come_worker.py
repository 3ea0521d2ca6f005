"""The usual worker, for comparison: one request at a time, in full or not at all, with a timeout.

It runs rerankq's engine and Kafka code, so that the two differ in scheduling alone.
"""

import asyncio
import time

from benchmarks.harness import changed
from rerankq import Config, Request, Reranker, Result
from rerankq.cli.process import run_service
from rerankq.kafka.worker import Worker


class FirstComeFirstServed:
    def __init__(self, reranker: Reranker) -> None:
        self._reranker = reranker
        self._turn = asyncio.Lock()

    async def submit(self, request: Request, *, sent_at: float, bulk: bool, margin_ms: float) -> Result:
        try:
            async with (
                asyncio.timeout(sent_at + (request.deadline_ms - margin_ms) / 1000 - time.time()),
                self._turn,
            ):
                return await self._reranker.submit(changed(request, deadline_ms=None), sent_at=sent_at)
        except TimeoutError:
            return Result.unranked(request, "deadline", time.time() - sent_at)


async def serve(stop: asyncio.Event) -> None:
    config = Config()
    worker = Worker(config)
    async with Reranker(config, tune_process=True) as reranker:
        await worker.run(FirstComeFirstServed(reranker), stop)


if __name__ == "__main__":
    run_service(serve)
