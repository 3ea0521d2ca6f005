"""The worker: an intake for live traffic and one for bulk traffic, in front of one ranker."""

import asyncio
from collections.abc import Callable

from aiokafka import AIOKafkaProducer

from rerankq.config import Config
from rerankq.kafka.connection import cluster
from rerankq.kafka.connection.retrying import persistently
from rerankq.kafka.connection.sending import sticky_partition
from rerankq.kafka.consuming import probe
from rerankq.kafka.consuming.budget import Budget, Quarantine
from rerankq.kafka.consuming.intake import Intake
from rerankq.kafka.publisher import Publisher
from rerankq.kafka.responder import Answered, Ranker, Responder
from rerankq.logs import log


class Worker:
    def __init__(self, config: Config, on_answered: Callable[[Answered], None] = lambda _: None) -> None:
        """`on_answered` is called on the loop, once Kafka has acknowledged a result. It must not block."""
        self.ready = asyncio.Event()
        """Set from joining the group until stopping."""
        self._config = config
        self._on_answered = on_answered
        self._intakes: list[Intake] = []
        limits = config.worker
        self._budgets = {
            False: Budget(limits.max_in_flight, limits.max_in_flight_bytes),
            True: Budget(limits.max_bulk_in_flight, limits.max_in_flight_bytes),
        }

    @property
    def is_ready(self) -> bool:
        """Whether it has joined the group, and has lately heard from the broker."""
        return self.ready.is_set() and all(intake.probe.is_in_contact for intake in self._intakes)

    def lag(self) -> dict[str, int]:
        """By requests topic, the unanswered records in this worker's partitions. About a second old."""
        return {intake.topic: intake.probe.lag for intake in self._intakes}

    @property
    def in_flight(self) -> int:
        return sum(budget.records for budget in self._budgets.values())

    async def create_topics(self) -> None:
        """Call before `run`. Raises `BrokerError` if Kafka is out of reach."""
        kafka = self._config.kafka
        async with cluster.admin(self._config) as admin:
            topics = [*kafka.topics(bulk=False), *kafka.topics(bulk=True), kafka.dlq_topic]
            await cluster.ensure_topics(admin, self._config, topics)

    async def run(self, ranker: Ranker, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then hand the partitions over. Being cancelled counts as a crash."""
        config = self._config
        async with (
            cluster.admin(config) as admin,
            cluster.producer(config, partitioner=sticky_partition) as producer,
        ):
            # Looked up now, so that the first result does not spend its margin on it.
            await persistently(
                "find the results topic", lambda: producer.partitions_for(config.kafka.results_topic)
            )
            publisher = Publisher(producer, admin, config.kafka)
            quarantine = Quarantine(self._budgets.values())
            # Each has a consumer of its own, so that a bulk backlog never delays a live fetch.
            self._intakes = [
                Intake(
                    config,
                    admin,
                    Responder(config, ranker, publisher, bulk, self._on_answered),
                    budget,
                    quarantine,
                )
                for bulk, budget in self._budgets.items()
            ]
            handed_over = asyncio.Barrier(len(self._intakes))
            async with asyncio.TaskGroup() as tasks:
                for intake in self._intakes:
                    # Neither starts until both have joined, as a join revokes the work under way.
                    tasks.create_task(intake.run(self.ready, stop, handed_over))
                watching = tasks.create_task(self._watch(producer))
                await stop.wait()
                watching.cancel()
                self.ready.clear()
        log.info("worker stopped")

    async def _watch(self, producer: AIOKafkaProducer) -> None:
        for intake in self._intakes:
            await intake.joined.wait()
        log.info("worker ready", topics=[intake.topic for intake in self._intakes])
        self.ready.set()
        while True:
            await asyncio.sleep(probe.INTERVAL_S)
            cluster.check_alive(producer)
