"""Watches a deployment from outside, through nothing but its topics and its group's commits."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from rerankq import Config, Result
from rerankq.kafka.offsets import Commit, CommitMetadata

INTERVAL_S = 0.2
INSPECTION_TIMEOUT_S = 5


@dataclass(frozen=True)
class Report:
    acknowledged: int
    missing: int
    committed_early: int
    """Requests that a commit or its metadata ever passed before their result was in the topic."""
    lag: int
    wrong: int
    """Errors, and `ok` results with the wrong passage first."""
    duplicates: int
    degraded: int

    @property
    def violations(self) -> int:
        return self.missing + self.committed_early + self.lag + self.wrong


def record_id(topic: str, partition: int, offset: int) -> str:
    """The id that a worker gives to a request with none."""
    return f"{topic}:{partition}:{offset}"


class Audit:
    def __init__(self, config: Config, admin: AIOKafkaAdminClient, consumer: AIOKafkaConsumer) -> None:
        self.acknowledged: set[str] = set()
        self._group = config.kafka.group_id
        self._requests, self._results = (
            [TopicPartition(topic, number) for number in range(config.kafka.partitions)]
            for topic in config.kafka.topics(bulk=False)
        )
        self._admin = admin
        self._consumer = consumer
        self._answers: Counter[object] = Counter()
        self._outcomes: Counter[str] = Counter()
        self._committed_early: set[str] = set()
        self._checked_below = dict.fromkeys(self._requests, 0)
        consumer.assign(self._results)

    async def watch(self, is_over: asyncio.Event) -> None:
        while not is_over.is_set():
            with contextlib.suppress(KafkaError, OSError):
                async with asyncio.timeout(INSPECTION_TIMEOUT_S):
                    await self.inspect()
            await asyncio.sleep(INTERVAL_S)

    async def inspect(self) -> Report:
        # Commits first: a result that was acknowledged before one of them is then sure to be read.
        commits = await self._admin.list_consumer_group_offsets(self._group, None, self._requests)
        ends = await self._consumer.end_offsets(self._requests + self._results)
        for partition in self._results:
            while await self._consumer.position(partition) < ends[partition]:
                self._count(Result.model_validate_json((await self._consumer.getone(partition)).value))
        for partition, commit in commits.items():
            finished = CommitMetadata.read(Commit(commit.offset, commit.metadata or "")).finished()
            for run in range(self._checked_below[partition], commit.offset), *finished:
                claimed = (record_id(*partition, offset) for offset in run)
                self._committed_early.update(id for id in claimed if id not in self._answers)
            self._checked_below[partition] = max(commit.offset, 0)
        return Report(
            acknowledged=len(self.acknowledged),
            missing=len(self.acknowledged - self._answers.keys()),
            committed_early=len(self._committed_early),
            lag=sum(ends[partition] - offset for partition, offset in self._checked_below.items()),
            wrong=self._outcomes["wrong"],
            duplicates=self._answers.total() - len(self._answers),
            degraded=self._outcomes["degraded"],
        )

    def _count(self, result: Result) -> None:
        """A request's metadata is the index of its relevant passage."""
        self._answers[result.id] += 1
        if result.status in ("partial", "fallback"):
            self._outcomes["degraded"] += 1
        elif result.error or result.results[0].index != result.metadata:
            self._outcomes["wrong"] += 1
