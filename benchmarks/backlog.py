"""A worker's memory under a long backlog, and under one of huge requests that it cannot finish."""

import asyncio

import psutil

from benchmarks.chaos.deployment import Deployment, local_broker
from benchmarks.targets import Targets
from benchmarks.texts import IRRELEVANT, QUERY
from rerankq import Request
from rerankq.dev_broker import LocalBroker
from rerankq_client.connection import open_admin, open_producer

MIB = 2**20
LONG_BACKLOG = 100_000
HUGE_REQUESTS = 300
HUGE_BYTES = 8 * MIB
STUCK_S = 10


def resident_mib(deployment: Deployment) -> float:
    return psutil.Process(deployment.workers[0].pid).memory_info().rss / MIB


async def restart_behind(deployment: Deployment, request: Request, count: int) -> None:
    await deployment.end_oldest_worker()
    value = request.to_json()
    async with open_producer(deployment.config, compression_type="zstd") as producer:
        await asyncio.gather(
            *[await producer.send(deployment.config.kafka.requests_topic, value) for _ in range(count)]
        )
    await deployment.add_worker()


async def long_backlog(broker: LocalBroker, targets: Targets) -> None:
    request = Request(query=QUERY, documents=[f"{IRRELEVANT * 8} {number}" for number in range(10)])
    async with Deployment(broker, partitions=24) as deployment, open_admin(deployment.config) as admin:
        idle = resident_mib(deployment)
        await restart_behind(deployment, request, LONG_BACKLOG)
        peaks, done = [0.0] * 5, 0
        while done < LONG_BACKLOG:
            fifth = done * len(peaks) // LONG_BACKLOG
            peaks[fifth] = max(peaks[fifth], resident_mib(deployment))
            await asyncio.sleep(0.5)
            commits = await admin.list_consumer_group_offsets(deployment.config.kafka.group_id)
            done = sum(commit.offset for commit in commits.values())
    print(f"{LONG_BACKLOG:,} requests of {len(request.to_json()):,} bytes; idle: {idle:.0f} MiB")
    print("peak MiB in each fifth of the backlog:", *map(round, peaks))
    targets.at_most("the highest peak over the first", max(peaks) / peaks[0], 1.1)


async def huge_requests(broker: LocalBroker, targets: Targets) -> None:
    request = Request(query=QUERY, documents=[IRRELEVANT], metadata="x" * HUGE_BYTES)
    async with Deployment(broker, partitions=24) as deployment:
        idle = resident_mib(deployment)
        deployment.server.script = lambda _: None
        await restart_behind(deployment, request, HUGE_REQUESTS)
        await asyncio.sleep(STUCK_S)
        growth = resident_mib(deployment) - idle
    print(f"{HUGE_REQUESTS} compressed requests of {HUGE_BYTES // MIB} MiB, behind a model that hangs")
    # A request in flight is held as bytes and as objects.
    targets.at_most("MiB above idle", growth, 3 * deployment.config.worker.max_in_flight_bytes / MIB)


async def main() -> None:
    targets = Targets()
    async with local_broker() as broker:
        await huge_requests(broker, targets)
        await long_backlog(broker, targets)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
