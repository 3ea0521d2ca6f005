"""The Kafka worker: a consumer for live traffic and one for bulk traffic, in front of one ranker."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiokafka import AIOKafkaProducer

from rerankq.config import Config
from rerankq.kafka.admin import HEALTH_INTERVAL_S, check_alive
from rerankq.kafka.backpressure import InFlightLimiter
from rerankq.kafka.consumer import TopicConsumer
from rerankq.kafka.handler import RecordHandler
from rerankq.kafka.poison import Quarantine
from rerankq.kafka.producer import ResultProducer, retry_forever
from rerankq.logs import log
from rerankq.reranker import CompletedRequest, Ranker
from rerankq_client.connection import ensure_topics, open_admin, open_producer, sticky_partition


class Worker:
    """Serves the request topics. `on_completed` is told of each delivered result, and must not block."""

    def __init__(
        self, config: Config, on_completed: Callable[[CompletedRequest], None] = lambda _: None
    ) -> None:
        self.ready = asyncio.Event()
        """Set from joining the group until stopping."""
        self._config = config
        self._on_completed = on_completed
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
        """Call before `run`. Raises `BrokerError` if Kafka cannot be reached."""
        kafka = self._config.kafka
        async with open_admin(self._config) as admin:
            topics = [*kafka.topics(bulk=False), *kafka.topics(bulk=True), kafka.dlq_topic]
            await ensure_topics(admin, self._config, topics)

    async def run(self, ranker: Ranker, stop: asyncio.Event) -> None:
        """Serves until `stop` is set, then commits and leaves the group. Being cancelled is a crash."""
        config = self._config
        async with (
            open_admin(config) as admin,
            open_producer(config, partitioner=sticky_partition) as producer,
        ):
            # Looked up now, so that the first result does not wait for it.
            await retry_forever(
                "find the results topic", partial(producer.partitions_for, config.kafka.results_topic)
            )
            results = ResultProducer(producer, admin, config.kafka)
            quarantine = Quarantine([self._live_limiter, self._bulk_limiter])
            # Two consumers, so that a bulk backlog never delays a live fetch.
            self._consumers = []
            for bulk, limiter in ((False, self._live_limiter), (True, self._bulk_limiter)):
                handler = RecordHandler(config, ranker, results, self._on_completed, bulk=bulk)
                self._consumers.append(TopicConsumer(config, admin, handler, limiter, quarantine))
            all_revoked = asyncio.Barrier(len(self._consumers))
            async with asyncio.TaskGroup() as tasks:
                for consumer in self._consumers:
                    # Neither starts until both have joined, since a join revokes the work in flight.
                    tasks.create_task(consumer.run(self.ready, stop, all_revoked))
                watching = tasks.create_task(self._watch(producer))
                await stop.wait()
                watching.cancel()
                self.ready.clear()
        log.info("worker stopped")

    async def _watch(self, producer: AIOKafkaProducer) -> None:
        for consumer in self._consumers:
            await consumer.joined.wait()
        log.info("worker ready", topics=[consumer.topic for consumer in self._consumers])
        self.ready.set()
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_S)
            check_alive(producer)
