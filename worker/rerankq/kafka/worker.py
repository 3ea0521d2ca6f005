"""The worker: an intake for live traffic and one for bulk traffic, in front of one ranker."""

import asyncio
from collections.abc import Callable

from rerankq.config import Config
from rerankq.kafka import cluster
from rerankq.kafka.intake import Intake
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

    @property
    def is_ready(self) -> bool:
        """Whether it has joined the group, and has lately heard from the broker."""
        return self.ready.is_set() and all(intake.is_in_contact for intake in self._intakes)

    def lag(self) -> dict[str, int]:
        """By requests topic, the unanswered records in this worker's partitions. About a second old."""
        return {intake.topic: intake.lag for intake in self._intakes}

    @property
    def in_flight(self) -> int:
        return sum(intake.budget.records for intake in self._intakes)

    async def create_topics(self) -> None:
        """Call before `run`. Raises `BrokerError` if Kafka is out of reach."""
        kafka = self._config.kafka
        async with cluster.admin(self._config) as admin:
            topics = [*kafka.topics(bulk=False), *kafka.topics(bulk=True), kafka.dlq_topic]
            await cluster.ensure_topics(admin, self._config, topics)

    async def run(self, ranker: Ranker, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then hand the partitions over."""
        config = self._config
        async with cluster.admin(config) as admin, cluster.producer(config) as producer:
            # Looked up now, so that the first result does not spend its margin on it.
            await cluster.persistently(
                "find the results topic", lambda: producer.partitions_for(config.kafka.results_topic)
            )
            publisher = Publisher(producer, admin, config.kafka)
            # Each has a consumer of its own, so that a bulk backlog never delays a live fetch.
            responders = [
                Responder(config, ranker, publisher, bulk, self._on_answered) for bulk in (False, True)
            ]
            self._intakes = [Intake(config, admin, responder) for responder in responders]
            handed_over = asyncio.Barrier(len(self._intakes))
            async with asyncio.TaskGroup() as tasks:
                for intake in self._intakes:
                    # Neither starts until both have joined, as a join revokes the work under way.
                    tasks.create_task(intake.run(self.ready, stop, handed_over))
                announcing = tasks.create_task(self._announce_when_joined())
                await stop.wait()
                announcing.cancel()
                self.ready.clear()
        log.info("worker stopped")

    async def _announce_when_joined(self) -> None:
        for intake in self._intakes:
            await intake.joined.wait()
        log.info("worker ready", topics=[intake.topic for intake in self._intakes])
        self.ready.set()
