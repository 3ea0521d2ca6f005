"""What one worker process carries when the forward pass costs nothing: can the host keep up with a GPU?"""

import asyncio
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from itertools import cycle, islice

from aiokafka import TopicPartition
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import harness
from benchmarks.measures import pairs_of
from benchmarks.targets import Targets
from rerankq import Config, Request, RerankClient, Result
from rerankq.config import DEFAULT_MODEL
from rerankq_client.connection import open_consumer, open_producer

DOCUMENTS = 30
ROUNDS = 3
NOOP_WORKER = ("-m", "benchmarks.noop_worker")


@contextlib.asynccontextmanager
async def noop_worker(
    servers: str, tokenizing: bool, **settings: object
) -> AsyncIterator[tuple[Config, int]]:
    program = NOOP_WORKER if tokenizing else (*NOOP_WORKER, "--no-tokenizing")
    model = {"device": "cpu", "self_check": False, "batch_tokens": 16_384, **settings}
    async with harness.worker_process(servers, program, models={"default": model}) as started:
        yield started


async def backlog_rate(config: Config, pid: int, requests: list[Request], count: int) -> float:
    """Requests a second, from a backlog, so that no load generator takes the worker's cores."""
    values = [request.to_json() for request in requests]
    async with open_producer(config) as producer, open_consumer(config) as consumer:
        topic = config.kafka.results_topic
        partitions = [TopicPartition(topic, number) for number in await producer.partitions_for(topic)]
        before = await consumer.end_offsets(partitions)
        os.kill(pid, signal.SIGSTOP)
        try:
            for value in islice(cycle(values), count):
                await producer.send(config.kafka.requests_topic, value)
            await producer.flush()
        finally:
            os.kill(pid, signal.SIGCONT)
        started = time.perf_counter()
        while sum((await consumer.end_offsets(partitions)).values()) < sum(before.values()) + count:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        rate = count / (time.perf_counter() - started)
        consumer.assign(partitions[:1])
        consumer.seek(partitions[0], before[partitions[0]])
        if Result.model_validate_json((await consumer.getone()).value).stages[0].calls != DOCUMENTS:
            raise SystemExit("the worker did not put every pair to its engine")
    return rate


def bare_tokenizer_rate(requests: list[Request]) -> float:
    """The passages alone, in one call on all cores, with no ids read out."""
    tokenizer = Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    texts, started = [text for _, text in pairs_of(requests * 10)], time.perf_counter()
    tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return 10 * len(requests) / (time.perf_counter() - started)


def seconds_to_run(*arguments: str) -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(5))


async def main() -> None:
    collection = harness.arguments(__doc__).parse_args().collection
    requests, targets = collection.head(len(collection.requests), DOCUMENTS), Targets()
    async with harness.kafka() as servers:
        async with noop_worker(servers, tokenizing=False) as worker:
            await backlog_rate(*worker, requests, 5000)  # Warms the broker up.
            rates = [await backlog_rate(*worker, requests, 4000) for _ in range(ROUNDS)]
        targets.at_least("requests/s with no tokenizing", statistics.median(rates), 1000)

        for name, settings in (("all words known", {}), ("no word cache", {"cached_words": 0})):
            async with (
                noop_worker(servers, tokenizing=True, **settings) as worker,
                RerankClient(config=worker[0]) as client,
            ):
                rounds = [
                    (await backlog_rate(*worker, requests, 1500), bare_tokenizer_rate(requests))
                    for _ in range(ROUNDS)
                ]
                seconds = [(await harness.timed(client.submit(request)))[1] for request in requests * 5]
            ours, bare = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}: {ours:.0f} requests/s; the bare tokenizer {bare:.0f}")
            targets.at_least("share of the bare tokenizer's rate", ours / bare, 0.7)
            targets.at_most("ms that an idle worker adds", 1000 * statistics.median(seconds), 10)
    targets.at_most("seconds for --help", seconds_to_run("-m", "rerankq", "--help"), 0.5)
    targets.at_most(
        "seconds to import the client", seconds_to_run("-c", "from rerankq import RerankClient"), 0.5
    )
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
