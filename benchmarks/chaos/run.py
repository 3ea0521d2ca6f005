"""One run: steady load, a series of faults, healing, and the audit's report."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterator, Sequence
from functools import partial

from aiokafka import AIOKafkaProducer

from benchmarks.chaos.audit import Audit, Report, record_id
from benchmarks.chaos.deployment import SLOW, Deployment
from benchmarks.chaos.faults import CLEAN, ROUGH, Fault
from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq import Request
from rerankq.kafka.producer import retry_forever
from rerankq_client.connection import open_admin, open_consumer, open_producer

SECONDS = CLEAN | ROUGH
HEALING_TIMEOUT_S = 60
FAULT_TIMEOUT_S = 120
SHORT_SESSION = {"session_timeout_ms": 3000}


def requests_from(chance: random.Random) -> Iterator[Request]:
    """The cache can answer most. The others have a new passage for the model, of which some are slow."""
    for number in itertools.count():
        [twist] = chance.choices(["", str(number), f"{SLOW} {number}"], weights=[70, 25, 5])
        documents = chance.sample([RELEVANT, f"{IRRELEVANT} {twist}"], 2)
        yield Request(query=QUERY, documents=documents, metadata=documents.index(RELEVANT))


async def send_steadily(
    producer: AIOKafkaProducer, topic: str, requests: list[Request], seconds: float
) -> set[str]:
    started, sends = time.monotonic(), []
    for number, request in enumerate(requests):
        await asyncio.sleep(started + seconds * number / len(requests) - time.monotonic())
        send = partial(producer.send_and_wait, topic, request.to_json())
        sends.append(asyncio.create_task(retry_forever("send a request", send)))
    return {record_id(topic, sent.partition, sent.offset) for sent in await asyncio.gather(*sends)}


async def run(
    deployment: Deployment, faults: Sequence[Fault], requests: int, chance: random.Random
) -> Report:
    config, source, is_over = deployment.config, requests_from(chance), asyncio.Event()
    elapsed = list(itertools.accumulate(map(SECONDS.get, faults), initial=0))
    sent_by = [round(requests * seconds / elapsed[-1]) for seconds in elapsed]
    async with (
        open_admin(config) as admin,
        open_producer(config) as producer,
        open_consumer(config, fetch_max_wait_ms=50) as consumer,
        asyncio.TaskGroup() as tasks,
    ):
        audit = Audit(config, admin, consumer)
        watching = tasks.create_task(audit.watch(is_over))
        for fault, (before, after) in zip(faults, itertools.pairwise(sent_by), strict=True):
            load = list(itertools.islice(source, after - before))
            sending = tasks.create_task(
                send_steadily(producer, config.kafka.requests_topic, load, SECONDS[fault])
            )
            await asyncio.sleep(chance.uniform(0.3, 1))
            async with asyncio.timeout(FAULT_TIMEOUT_S):
                await fault(deployment)
                audit.acknowledged |= await sending
        is_over.set()
        await watching
        give_up_at = time.monotonic() + HEALING_TIMEOUT_S
        while time.monotonic() < give_up_at:
            if not (await retry_forever("audit", audit.inspect)).lag:
                break
            await asyncio.sleep(0.2)
        else:
            deployment.print_logs()
        # A duplicate could still be on its way, until the worker has gone.
        await asyncio.wait_for(deployment.end_oldest_worker(), FAULT_TIMEOUT_S)
        return await audit.inspect()
