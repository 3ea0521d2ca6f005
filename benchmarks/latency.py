"""Latency through Kafka: a tight deadline, live traffic beside large jobs, and the cache."""

import asyncio
import random
import statistics

from benchmarks import harness
from benchmarks.harness import Dataset, changed
from benchmarks.targets import Targets, ms, percentile
from rerankq import Config, Request, RerankClient
from rerankq.backends.local.warmup import CPU_BATCH_TOKENS_PER_CORE
from rerankq.concurrency import usable_cores
from rerankq_client.connection import open_producer

BULK_BACKLOG = 100_000
HUGE_DOCUMENTS = 10_000


async def tight_deadline(client: RerankClient, collection: Dataset, targets: Targets) -> None:
    results = [await client.submit(changed(request, deadline_ms=600)) for request in collection.requests]
    targets.at_most("600 ms deadline, late results", sum(result.reason == "timeout" for result in results), 0)
    targets.at_least("600 ms deadline, nDCG@10", collection.ndcg(results), 0.675)


async def one_by_one(client: RerankClient, requests: list[Request]) -> list[float]:
    chance, seconds = random.Random(0), []
    for request in requests:
        await asyncio.sleep(chance.uniform(0, 0.2))
        seconds.append((await harness.timed(client.submit(request)))[1])
    return seconds


async def one_batch_seconds(client: RerankClient) -> float:
    """The time of a request that just fills a batch of bulk work: eight prompts of 128 tokens."""
    words = CPU_BATCH_TOKENS_PER_CORE * usable_cores() // 16 - 4
    results = [await client.rerank("river", ["water " * words] * 8) for _ in range(9)]
    return statistics.median(result.stages[0].ms for result in results) / 1000


async def fill_bulk_topic(config: Config, requests: list[Request]) -> None:
    values = [request.to_json() for request in requests]
    async with open_producer(config) as producer:
        for number in range(BULK_BACKLOG):
            await producer.send(config.kafka.bulk_requests_topic, values[number % len(values)])
        await producer.flush()


async def isolation(config: Config, client: RerankClient, collection: Dataset, targets: Targets) -> None:
    live = collection.head(len(collection.requests), 10)
    idle, batch_s = await one_by_one(client, live), await one_batch_seconds(client)
    print(f"10 documents on an idle worker: {ms(statistics.median(idle))}; a batch: {ms(batch_s)}")

    async def check(beside: str) -> None:
        busy = await one_by_one(client, live)
        print(f"beside {beside}: median {ms(statistics.median(busy))}, worst {ms(max(busy))}")
        worst = max(seconds / (3 * alone + batch_s) for seconds, alone in zip(busy, idle, strict=True))
        targets.at_most(f"beside {beside}, worst time over (3x idle + a batch)", worst, 1)

    documents = [document for request in collection.requests for document in request.documents]
    huge = changed(
        live[0], documents=(documents * HUGE_DOCUMENTS)[:HUGE_DOCUMENTS], top_n=10, deadline_ms=30_000
    )
    running = asyncio.create_task(client.submit(huge))
    await check(f"a request of {HUGE_DOCUMENTS:,} documents")
    if running.done():
        raise SystemExit("the huge request ended too early to be in the way")
    print(f"the huge request had {(await running).stages[0].scored:,} documents scored in its 30 s")
    await fill_bulk_topic(config, live)
    await check(f"{BULK_BACKLOG:,} bulk requests")


async def cached(client: RerankClient, collection: Dataset, targets: Targets) -> None:
    requests = collection.head(5, 100)
    await asyncio.gather(*map(client.submit, requests))
    results, seconds = zip(
        *[await harness.timed(client.submit(request)) for request in requests * 20], strict=True
    )
    print(f"fully cached, client to client: median {ms(statistics.median(seconds))}")
    targets.at_most("fully cached, model calls", sum(result.stages[0].calls for result in results), 0)
    totals = [result.latency_ms.total for result in results]
    print(
        f"fully cached, from the record's timestamp to its result: median {statistics.median(totals):.1f} ms"
    )
    in_worker = percentile((result.latency_ms.rerank for result in results), 99)
    targets.at_most("fully cached, p99 ms in the pipeline", in_worker, 5)


async def main() -> None:
    collection = harness.arguments(__doc__).parse_args().collection
    targets = Targets()
    async with harness.kafka() as servers:
        async with harness.worker(servers, cache={}) as config, RerankClient(config=config) as client:
            await cached(client, collection, targets)
        async with harness.worker(servers) as config, RerankClient(config=config) as client:
            await tight_deadline(client, collection, targets)
            await isolation(config, client, collection, targets)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
