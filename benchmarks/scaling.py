"""Two single-threaded workers against one, with the second added and removed under load."""

import asyncio
import itertools
import os
from collections import Counter

from aiokafka import TopicPartition

from benchmarks import harness
from benchmarks.targets import Targets
from rerankq import Config, Request, RerankClient
from rerankq.concurrency import for_each
from rerankq_client.connection import open_consumer

IN_FLIGHT = 64
DOCUMENTS = 5
SETTLING_S = 2


class Callers:
    """Keep the workers busy, and count what comes back."""

    def __init__(self, client: RerankClient, requests: list[Request]) -> None:
        self.is_calling = True
        self.statuses: Counter[str] = Counter()
        self._client, self._requests = client, requests

    async def run(self) -> None:
        requests = itertools.takewhile(lambda _: self.is_calling, itertools.cycle(self._requests))
        await for_each(requests, self._call, IN_FLIGHT)

    async def pairs_per_second(self, seconds: float) -> float:
        await asyncio.sleep(SETTLING_S)
        before = self.statuses["ok"]
        await asyncio.sleep(seconds)
        return (self.statuses["ok"] - before) * DOCUMENTS / seconds

    async def _call(self, request: Request) -> None:
        try:
            status = (await self._client.submit(request)).status
        except TimeoutError:
            status = "lost"
        self.statuses[status] += 1


async def count_results(config: Config) -> int:
    topic = config.kafka.results_topic
    async with open_consumer(config) as consumer:
        partitions = [TopicPartition(topic, number) for number in range(config.kafka.partitions)]
        return sum((await consumer.end_offsets(partitions)).values())


async def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each of the three measurements")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    async with harness.kafka() as servers:
        kafka = harness.own_topics(servers)
        async with harness.worker(servers, kafka=kafka) as config, RerankClient(config=config) as client:
            callers = Callers(client, args.collection.head(len(args.collection.requests), DOCUMENTS))
            calling = asyncio.create_task(callers.run())
            before = await callers.pairs_per_second(args.seconds)
            async with harness.worker(servers, kafka=kafka):
                both = await callers.pairs_per_second(args.seconds)
            after = await callers.pairs_per_second(args.seconds)
            callers.is_calling = False
            await calling
        published = await count_results(config)
    sent = callers.statuses.total()
    print(f"pairs/s: {before:.1f} with one worker, {both:.1f} with two, {after:.1f} with one again")
    targets = Targets()
    targets.at_least("two workers over one", both / max(before, after), 1.7)
    targets.at_most(f"requests without an ok result, of {sent}", sent - callers.statuses["ok"], 0)
    targets.at_most("repeated results", published - (sent - callers.statuses["lost"]), 0)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
