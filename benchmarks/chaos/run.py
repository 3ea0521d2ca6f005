"""One run: steady load, a series of faults, healing, and the audit's report."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import replace

from aiokafka import AIOKafkaProducer

from benchmarks.chaos.audit import Audit, Report, auditing, record_id
from benchmarks.chaos.deployment import SLOW, Deployment
from benchmarks.chaos.faults import Fault, topics_recreated
from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq import Request
from rerankq.kafka.health import retry_forever
from rerankq_client.connection import open_producer

FAULT_TIMEOUT_S = 120
SHORT_SESSION = {"session_timeout_ms": 3000}
# It leaves room for a session's time-out, which is how long a group takes to notice a dead worker.
DEADLINE_S = 5
DEADLINE_SHARE = 0.8


def live_request(chance: random.Random) -> Request:
    """The cache can answer most. The others have a new passage for the model, and some of those are slow."""
    [twist] = chance.choices(["", chance.random(), f"{SLOW} {chance.random()}"], weights=[70, 25, 5])
    # A slow request has no time to spare for a fault, so it gets no deadline.
    has_deadline = SLOW not in str(twist) and chance.random() < DEADLINE_SHARE
    return _request(chance, twist, has_deadline)


def _request(chance: random.Random, twist: object, has_deadline: bool) -> Request:
    documents = chance.sample([RELEVANT, f"{IRRELEVANT} {twist}"], 2)
    metadata = {"relevant": documents.index(RELEVANT), "sent_at": has_deadline and time.time()}
    deadline_ms = 1000 * DEADLINE_S if has_deadline else None
    return Request(query=QUERY, documents=documents, metadata=metadata, deadline_ms=deadline_ms)


class ChaosRun:
    def __init__(self, deployment: Deployment, faults: Sequence[Fault], requests: int, seed: int = 0) -> None:
        self._deployment = deployment
        self._chance = random.Random(seed)
        elapsed = list(itertools.accumulate((fault.seconds for fault in faults), initial=0))
        sent_by = [round(requests * seconds / elapsed[-1]) for seconds in elapsed]
        self._steps = [
            (fault, after - before)
            for fault, (before, after) in zip(faults, itertools.pairwise(sent_by), strict=True)
        ]
        self._outages: list[tuple[float, float]] = []

    async def run(self) -> Report:
        """The report's latencies leave out the requests that waited while a broker was at fault."""
        config, report = self._deployment.config, Report()
        while self._steps:
            # Offsets start again with a new topic, and so does the audit.
            if self._steps[0][0].apply is topics_recreated:
                await topics_recreated(self._deployment)
            async with open_producer(config) as producer, auditing(config) as audit:
                await self._step(producer, audit)
                while self._steps and self._steps[0][0].apply is not topics_recreated:
                    await self._step(producer, audit)
                if (await audit.settled()).lag:
                    self._deployment.print_logs()
                if not self._steps:
                    # A duplicate could still be on its way, until the workers have gone.
                    await asyncio.wait_for(self._deployment.end_all_workers(), FAULT_TIMEOUT_S)
                report += await audit.settled()
        latencies = [
            (sent_at, seconds)
            for sent_at, seconds in report.latencies
            if not any(start - min(seconds, DEADLINE_S) < sent_at < end for start, end in self._outages)
        ]
        return replace(report, latencies=latencies)

    async def _step(self, producer: AIOKafkaProducer, audit: Audit) -> None:
        (fault, count), chance, kafka = self._steps.pop(0), self._chance, self._deployment.config.kafka

        async def send(topic: str, request: Request) -> None:
            sent = await retry_forever(
                "send a request", lambda: producer.send_and_wait(topic, request.to_json())
            )
            audit.acknowledged.add(record_id(topic, sent.partition, sent.offset))

        async def send_steadily() -> None:
            started = time.monotonic()
            for number in range(count):
                await asyncio.sleep(started + fault.seconds * number / count - time.monotonic())
                tasks.create_task(send(kafka.requests_topic, live_request(chance)))

        async with asyncio.timeout(FAULT_TIMEOUT_S), asyncio.TaskGroup() as tasks:
            for _ in range(fault.bulk_requests):
                request = _request(chance, f"{SLOW} {chance.random()}", has_deadline=False)
                tasks.create_task(send(kafka.bulk_requests_topic, request))
            tasks.create_task(send_steadily())
            await asyncio.sleep(chance.uniform(0.3, 1))
            started = time.time()
            if fault.apply is not topics_recreated:
                await fault.apply(self._deployment)
            if fault.is_brokers:
                self._outages.append((started, time.time()))


def share_in_time(report: Report, limit_s: float = DEADLINE_S) -> float:
    return sum(seconds <= limit_s for _, seconds in report.latencies) / len(report.latencies)
