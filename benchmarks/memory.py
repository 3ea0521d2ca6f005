"""A worker's resident memory over thousands of small requests of varied length, through Kafka."""

import asyncio
import json
import random

import psutil

from benchmarks import harness
from benchmarks.targets import Targets
from rerankq import RerankClient
from rerankq.concurrency import for_each
from rerankq_client.messages import document_text

SETTLED_AFTER, MAX_GROWTH_MIB, IN_FLIGHT = 100, 50, 4


async def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--settings", type=json.loads, default={}, help="the model's settings, as JSON")
    args = parser.parse_args()
    chance, resident, statuses = random.Random(0), {}, []
    async with (
        harness.kafka() as servers,
        harness.worker_process(servers, models={"default": args.settings}, cache={}) as (config, pid),
        RerankClient(config=config, timeout=None) as client,
    ):

        async def send(_: int) -> None:
            request = chance.choice(args.collection.requests)
            texts = map(document_text, chance.sample(request.documents, chance.randint(1, 8)))
            result = await client.rerank(request.query, [text[: chance.randint(20, 1200)] for text in texts])
            statuses.append(result.status)
            if len(statuses) in (SETTLED_AFTER, args.requests) or len(statuses) % 1000 == 0:
                resident[len(statuses)] = psutil.Process(pid).memory_info().rss / 2**20
                print(f"after {len(statuses)} requests: {resident[len(statuses)]:.0f} MiB", flush=True)

        await for_each(range(args.requests), send, IN_FLIGHT)
    targets = Targets()
    targets.at_most("results that are not ok", len(statuses) - statuses.count("ok"), 0)
    targets.at_most("growth in MiB", resident[args.requests] - resident[SETTLED_AFTER], MAX_GROWTH_MIB)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
