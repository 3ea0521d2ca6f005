"""Samples the requests topic without a group, so it takes no partition from a worker and commits nothing."""

import asyncio

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from rerankq.backends.truncation import equal_share
from rerankq.codecs import decode
from rerankq.config import Config
from rerankq.kafka.producer import source_of
from rerankq.kafka.record_batches import open_request_consumer
from rerankq_client.connection import open_admin
from rerankq_client.errors import BrokerError
from rerankq_client.messages import Request

FETCH_WAIT_MS = 500
SILENCE_TIMEOUT_S = 60


async def sample_requests(config: Config, count: int) -> list[Request]:
    """Up to `count` of the latest, spread evenly over the partitions. Unusable records are passed over."""
    topic = config.kafka.requests_topic
    try:
        async with open_admin(config) as admin:
            # Asked first, since describing a topic may create it.
            if topic not in await admin.list_topics():
                raise BrokerError(f"there is no topic {topic} to sample")
            [description] = await admin.describe_topics([topic])
        partitions = [TopicPartition(topic, each["partition"]) for each in description["partitions"]]
        return await _latest(config, partitions, count)
    except (KafkaError, TimeoutError) as error:
        raise BrokerError(f"cannot sample {topic}: {type(error).__name__}") from error


async def _latest(config: Config, partitions: list[TopicPartition], count: int) -> list[Request]:
    requests = []
    async with open_request_consumer(config) as consumer:
        consumer.assign(partitions)
        starts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
        share = equal_share([ends[each] - starts[each] for each in partitions], count) + 1
        for partition in partitions:
            consumer.seek(partition, max(starts[partition], ends[partition] - share))
        async with asyncio.timeout(SILENCE_TIMEOUT_S) as silence:
            while unread := [each for each in partitions if await consumer.position(each) < ends[each]]:
                for partition, records in (await consumer.getmany(*unread, timeout_ms=FETCH_WAIT_MS)).items():
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE_TIMEOUT_S)
                    for record in (each for each in records if each.offset < ends[partition]):
                        source = source_of(record)
                        if isinstance(request := decode(record.value or b"", source, config.limits), Request):
                            requests.append((record.timestamp, record.offset, source, request))
    return [request for *_, request in sorted(requests)[-count:]]
