"""A worker in the test's own loop, and plain Kafka clients to watch it with."""

import asyncio
import contextlib
from collections import defaultdict

import orjson
from aiokafka import TopicPartition
from aiokafka.admin import NewTopic

from rerankq import Result
from rerankq.kafka.worker import Worker
from rerankq_client.connection import open_admin, open_consumer, open_producer
from tests.support.helpers import eventually


class GatedRanker:
    """Holds each request whose query is "slow" until the test opens its gate."""

    def __init__(self):
        self.gates = defaultdict(asyncio.Event)
        self.seen = []
        self.sent_at = {}

    async def submit(self, request, sent_at=None, **_):
        self.seen.append(request.id)
        self.sent_at[request.id] = sent_at
        if request.query == "slow":
            await self.gates[request.id].wait()
        return Result.unranked(request, "timeout", 0).model_copy(update={"status": "ok", "reason": None})


@contextlib.asynccontextmanager
async def running_worker(config, ranker, **options):
    worker, stop = Worker(config, **options), asyncio.Event()
    running = asyncio.create_task(worker.run(ranker, stop))
    try:
        await eventually(lambda: worker.ready.is_set() or running.done())
        yield worker
    finally:
        stop.set()
        await running


def body(id, query="quick", **fields):
    return orjson.dumps({"id": id, "query": query, "documents": ["a", "b"], **fields})


async def produce(config, *values, topic=None, **options):
    await Worker(config).create_topics()
    async with open_producer(config) as producer:
        topic = topic or config.kafka.requests_topic
        await asyncio.gather(*[await producer.send(topic, value, **options) for value in values])


async def create_topic(config, name, partitions=2, **settings):
    async with open_admin(config) as admin:
        await admin.create_topics([NewTopic(name, partitions, 1, topic_configs=settings)])


async def delete_topic(config, name):
    async with open_admin(config) as admin:
        await admin.delete_topics([name])

        async def is_gone():
            return name not in await admin.list_topics()

        await eventually(is_gone)


async def list_topics(config):
    async with open_admin(config) as admin:
        return await admin.list_topics()


def ids(results):
    return sorted(result.id for result in results)


async def records_in(config, topic):
    """All that the topic holds now."""
    async with (
        open_producer(config) as producer,
        open_consumer(config, fetch_max_wait_ms=10) as consumer,
    ):
        partitions = [TopicPartition(topic, number) for number in await producer.partitions_for(topic)]
        consumer.assign(partitions)
        return [
            await consumer.getone() for _ in range(sum((await consumer.end_offsets(partitions)).values()))
        ]


async def await_records(config, topic, count, seconds=60):
    async def enough():
        return len(records := await records_in(config, topic)) >= count and records

    return await eventually(enough, seconds)


async def await_results(config, count, seconds=60):
    records = await await_records(config, config.kafka.results_topic, count, seconds)
    return [Result.model_validate_json(record.value) for record in records]


async def commit(config, topic, offset_and_metadata):
    """Commits for partition 0, from outside the group."""
    async with open_consumer(config, group_id=config.kafka.group_id) as consumer:
        consumer.assign([partition := TopicPartition(topic, 0)])
        await consumer.commit({partition: offset_and_metadata})


async def committed(config, partition=0):
    async with open_admin(config) as admin:
        offsets = await admin.list_consumer_group_offsets(config.kafka.group_id)
    return offsets.get(TopicPartition(config.kafka.requests_topic, partition))


async def await_commit(config, offset, partition=0):
    """Returns its metadata."""

    async def is_there():
        commit = await committed(config, partition)
        return commit and commit.offset == offset and commit

    return orjson.loads((await eventually(is_there)).metadata)
