"""Watches a deployment from outside, through nothing but its topics and its group's commits."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import astuple, dataclass, field

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from benchmarks.chaos.cluster import OFFSETS_TOPIC
from rerankq import Config, Result
from rerankq.kafka.health import retry_forever
from rerankq.kafka.offsets import Commit, CommitMetadata
from rerankq_client.connection import open_admin, open_consumer

INTERVAL_S = 0.2
INSPECTION_TIMEOUT_S = 5
HEALING_TIMEOUT_S = 60
COMMIT_KEY_VERSION = (1).to_bytes(2)


@dataclass(frozen=True)
class Report:
    acknowledged: int = 0
    missing: int = 0
    committed_early: int = 0
    """Requests that a commit or its metadata ever passed before their result was in the topic."""
    committed_backwards: int = 0
    lag: int = 0
    wrong: int = 0
    """Errors, and `ok` results with the wrong passage first."""
    duplicates: int = 0
    degraded: int = 0
    latencies: list[tuple[float, float]] = field(default_factory=list, repr=False)
    """For each live request with a deadline: when it was sent, and the seconds until it was ranked."""

    @property
    def violations(self) -> int:
        return self.missing + self.committed_early + self.committed_backwards + self.lag + self.wrong

    def __add__(self, other: "Report") -> "Report":
        return Report(*(own + theirs for own, theirs in zip(astuple(self), astuple(other), strict=True)))


def record_id(topic: str, partition: int, offset: int) -> str:
    """The id that a worker gives to a request with none."""
    return f"{topic}:{partition}:{offset}"


class Audit:
    """Audits the live and the bulk topics, for as long as none is deleted.

    A request's metadata has the index of its relevant passage and, if it has a deadline, when it was sent.
    """

    def __init__(self, config: Config, admin: AIOKafkaAdminClient, consumer: AIOKafkaConsumer) -> None:
        self.acknowledged: set[str] = set()
        self._kafka = config.kafka
        self._admin = admin
        self._consumer = consumer
        self._inspecting = asyncio.Lock()
        self._positions: dict[TopicPartition, int] = {}
        self._answers: Counter[object] = Counter()
        self._outcomes: Counter[str] = Counter()
        self._latencies: dict[float, float] = {}
        self._started_at = time.time()
        self._last_commits: Counter[bytes] = Counter()
        self._committed_early: set[str] = set()
        self._checked_below: Counter[TopicPartition] = Counter()

    async def watch(self) -> None:
        while True:
            with contextlib.suppress(KafkaError, OSError):
                await self._inspect_briefly()
            await asyncio.sleep(INTERVAL_S)

    async def settled(self) -> Report:
        """The report, once the workers have caught up or have had long enough."""
        give_up_at = time.monotonic() + HEALING_TIMEOUT_S
        while True:
            report = await retry_forever("audit", self._inspect_briefly)
            if not report.lag or time.monotonic() > give_up_at:
                return report
            await asyncio.sleep(INTERVAL_S)

    async def _inspect_briefly(self) -> Report:
        async with self._inspecting, asyncio.timeout(INSPECTION_TIMEOUT_S):
            return await self._inspect()

    async def _inspect(self) -> Report:
        kafka = self._kafka
        requests = await self._partitions_of(kafka.requests_topic, kafka.bulk_requests_topic)
        results = await self._partitions_of(kafka.results_topic, kafka.bulk_results_topic)
        read = [*results, *await self._partitions_of(OFFSETS_TOPIC)]
        if self._positions.keys() != set(read):
            self._consumer.assign(read)
            for partition in read:
                self._consumer.seek(partition, self._positions.setdefault(partition, 0))
        # Commits first: a result that was acknowledged before one of them is then sure to be read.
        commits = await self._admin.list_consumer_group_offsets(kafka.group_id, None, requests)
        ends = await self._consumer.end_offsets(requests + read)
        while any(self._positions[partition] < ends[partition] for partition in read):
            record = await self._consumer.getone()
            self._positions[TopicPartition(record.topic, record.partition)] = record.offset + 1
            (self._check_commit if record.topic == OFFSETS_TOPIC else self._count)(record)
        for partition, commit in commits.items():
            offset = max(commit.offset, 0)
            finished = CommitMetadata.read(Commit(offset, commit.metadata or "")).finished()
            for run in range(self._checked_below[partition], offset), *finished:
                claimed = (record_id(*partition, each) for each in run)
                self._committed_early.update(id for id in claimed if id not in self._answers)
            self._checked_below[partition] = max(offset, self._checked_below[partition])
        return Report(
            acknowledged=len(self.acknowledged),
            missing=len(self.acknowledged - self._answers.keys()),
            committed_early=len(self._committed_early),
            committed_backwards=self._outcomes["backwards"],
            lag=sum(ends[partition] - self._checked_below[partition] for partition in requests),
            wrong=self._outcomes["wrong"],
            duplicates=self._answers.total() - len(self._answers),
            degraded=self._outcomes["degraded"],
            latencies=list(self._latencies.items()),
        )

    async def _partitions_of(self, *topics: str) -> list[TopicPartition]:
        return [
            TopicPartition(topic["topic"], each["partition"])
            for topic in await self._admin.describe_topics()
            if topic["topic"] in topics
            for each in topic["partitions"]
        ]

    def _check_commit(self, record: ConsumerRecord) -> None:
        """Kafka's own log has every commit, in order. A coordinator shows only the last, and may be stale."""
        # The key is a version, the group, the topic and the partition. The value is a version and the offset.
        group = self._kafka.group_id.encode()
        if record.key.startswith(COMMIT_KEY_VERSION + len(group).to_bytes(2) + group):
            # A deleted topic's commits get a record with no value.
            offset = int.from_bytes(record.value[2:10]) if record.value else 0
            is_backwards = record.value and offset < self._last_commits[record.key]
            if is_backwards and record.timestamp / 1000 >= self._started_at:
                self._outcomes["backwards"] += 1
            self._last_commits[record.key] = offset

    def _count(self, record: ConsumerRecord) -> None:
        result = Result.model_validate_json(record.value)
        self._answers[result.id] += 1
        if result.status in ("partial", "fallback"):
            self._outcomes["degraded"] += 1
        elif result.error or result.results[0].index != result.metadata["relevant"]:
            self._outcomes["wrong"] += 1
        if sent_at := result.metadata.get("sent_at"):
            seconds = float("inf") if result.reason == "deadline" else record.timestamp / 1000 - sent_at
            self._latencies[sent_at] = min(seconds, self._latencies.get(sent_at, seconds))


@contextlib.asynccontextmanager
async def auditing(config: Config) -> AsyncIterator[Audit]:
    async with open_admin(config) as admin, open_consumer(config, fetch_max_wait_ms=50) as consumer:
        audit = Audit(config, admin, consumer)
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(audit.watch())
            yield audit
            watching.cancel()
