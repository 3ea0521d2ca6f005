"""The Kafka worker: a consumer for live traffic and one for bulk traffic, in front of one ranker."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

from aiokafka import AIOKafkaProducer

from rerankq.config import Config
from rerankq.kafka.backpressure import InFlightLimiter
from rerankq.kafka.consumer import TopicConsumer
from rerankq.kafka.handler import RecordHandler
from rerankq.kafka.health import HEALTH_INTERVAL_S, UNREACHABLE, connect_or_stop
from rerankq.kafka.poison import Quarantine
from rerankq.kafka.producer import ResultProducer
from rerankq.logs import log, log_throttled
from rerankq.reranker import CompletedRequest, Ranker
from rerankq_client.aiokafka_compat.network import ClusterClient
from rerankq_client.connection import (
    check_alive,
    describe_error,
    ensure_topics,
    open_admin,
    open_producer,
    sticky_partition,
)
from rerankq_client.errors import RerankqError

# An operator who deletes a topic usually creates it again, with settings of their own.
RECREATE_AFTER_S = 30


class Worker:
    """Serves the request topics. `on_completed` is told of each delivered result, and must not block."""

    def __init__(
        self, config: Config, on_completed: Callable[[CompletedRequest], None] = lambda _: None
    ) -> None:
        self.ready = asyncio.Event()
        """Set from joining the group until stopping."""
        self._config = config
        self._on_completed = on_completed
        kafka = config.kafka
        self._topics = [*kafka.topics(bulk=False), *kafka.topics(bulk=True), kafka.dlq_topic]
        self._producer: AIOKafkaProducer
        self._consumers: list[TopicConsumer] = []
        self._live_limiter = InFlightLimiter(config.worker.max_in_flight, config.worker.max_in_flight_bytes)
        self._bulk_limiter = InFlightLimiter(
            config.worker.max_bulk_in_flight, config.worker.max_in_flight_bytes
        )

    @property
    def is_ready(self) -> bool:
        """Whether it has joined the group, and has recently heard from the broker."""
        return self.ready.is_set() and all(each.lag_monitor.is_in_contact for each in self._consumers)

    def lag(self) -> dict[str, int]:
        """The unanswered records in this worker's partitions, by topic. About a second old."""
        return {consumer.topic: consumer.lag_monitor.lag for consumer in self._consumers}

    @property
    def in_flight(self) -> int:
        return self._live_limiter.records + self._bulk_limiter.records

    async def create_topics(self) -> None:
        """Creates the missing ones. Raises `BrokerOutageError` if Kafka is down, or else `BrokerError`."""
        async with open_admin(self._config) as admin:
            await ensure_topics(admin, self._config, self._topics)

    async def run(self, ranker: Ranker, stop: asyncio.Event) -> None:
        """Waits for Kafka, serves until `stop` is set, then leaves the group. Being cancelled is a crash."""
        async with AsyncExitStack() as resources:
            if await connect_or_stop(partial(self._connect, resources), stop):
                await self._serve(ranker, stop)
        log.info("worker stopped")

    async def _connect(self, resources: AsyncExitStack) -> None:
        await self.create_topics()
        connection = open_producer(self._config, partitioner=sticky_partition)
        self._producer = await resources.enter_async_context(connection)
        # Looked up now, so that the first result does not wait for it.
        self._missing_topics()
        await ClusterClient.of(self._producer).refresh()

    async def _serve(self, ranker: Ranker, stop: asyncio.Event) -> None:
        config = self._config
        results = ResultProducer(self._producer, config.kafka)
        quarantine = Quarantine(config.worker.max_crashes_alone)
        # Two consumers, so that a bulk backlog never delays a live fetch.
        self._consumers = []
        for bulk, limiter in ((False, self._live_limiter), (True, self._bulk_limiter)):
            handler = RecordHandler(config, ranker, results, self._on_completed, bulk=bulk)
            self._consumers.append(TopicConsumer(config, handler, limiter, quarantine))
        async with asyncio.TaskGroup() as tasks:
            for consumer in self._consumers:
                # Neither starts until both have joined, since each join holds back the other's results.
                tasks.create_task(consumer.run(self.ready, stop))
            watching = [tasks.create_task(self._announce()), tasks.create_task(self._watch())]
            await stop.wait()
            for task in watching:
                task.cancel()
            self.ready.clear()

    async def _announce(self) -> None:
        for consumer in self._consumers:
            await consumer.joined.wait()
        log.info("worker ready", topics=[consumer.topic for consumer in self._consumers])
        self.ready.set()

    async def _watch(self) -> None:
        """Says when Kafka is unreachable or a topic is missing, and creates a topic that stays missing."""
        network = ClusterClient.of(self._producer)
        was_down, all_seen_at = False, time.monotonic()
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_S)
            check_alive(self._producer)
            if network.outage:
                log_throttled(UNREACHABLE, f"no answer from {network.outage}")
            elif was_down:
                log.info("Kafka is reachable again")
            was_down = network.outage is not None
            if not (missing := self._missing_topics()) or was_down:
                all_seen_at = time.monotonic()
                continue
            log_throttled("a topic is missing, or the worker may not see it", ", ".join(missing))
            if time.monotonic() - all_seen_at > RECREATE_AFTER_S:
                all_seen_at = time.monotonic()
                try:
                    await self.create_topics()
                except RerankqError as error:
                    log_throttled("cannot create a missing topic", describe_error(error))

    def _missing_topics(self) -> list[str]:
        network = ClusterClient.of(self._producer)
        for topic in self._topics:
            network.use_topic(topic)
        return [topic for topic in self._topics if not network.partitions(topic)]
