"""Deadlines missed while two workers are replaced one after the other, beside those missed at rest."""

import asyncio
import itertools
import time
from collections.abc import Awaitable

from benchmarks import harness
from benchmarks.chaos.deployment import Deployment, local_broker
from benchmarks.chaos.faults import sigterm
from benchmarks.targets import ms, percentile
from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq import RerankClient

WORKERS = 2
RESTARTS = 3
RATE = 50
DEADLINES_MS = (200, 600)
REST_S = 5


async def measure(name: str, client: RerankClient, during: Awaitable[object]) -> None:
    event, started = asyncio.ensure_future(during), time.monotonic()
    calls = {deadline_ms: [] for deadline_ms in DEADLINES_MS}
    for number, deadline_ms in enumerate(itertools.cycle(DEADLINES_MS)):
        if event.done():
            break
        call = client.rerank(QUERY, [f"{IRRELEVANT} {name} {number}", RELEVANT], deadline_ms=deadline_ms)
        calls[deadline_ms].append(asyncio.create_task(harness.timed(call)))
        await asyncio.sleep(started + number / RATE - time.monotonic())
    await event
    print(f"{name}, {time.monotonic() - started:.0f} s:")
    for deadline_ms, sent in calls.items():
        results, seconds = zip(*await asyncio.gather(*sent), strict=True)
        missed = sum(result.status != "ok" for result in results)
        print(f"  {missed} of {len(sent)} missed {deadline_ms} ms; p99 {ms(percentile(seconds, 99))}")


async def roll(deployment: Deployment) -> None:
    for _ in range(WORKERS * RESTARTS):
        await sigterm(deployment)
    await asyncio.sleep(1)


async def main() -> None:
    async with local_broker() as broker, Deployment(broker, partitions=24) as deployment:
        for _ in range(WORKERS - 1):
            await deployment.add_worker()
        async with RerankClient(config=deployment.config) as client:
            await measure("warming up", client, asyncio.sleep(REST_S))
            await measure("at rest", client, asyncio.sleep(REST_S))
            await measure(f"{RESTARTS} rolling restarts", client, roll(deployment))


if __name__ == "__main__":
    asyncio.run(main())
