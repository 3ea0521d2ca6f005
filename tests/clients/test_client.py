import asyncio
import subprocess
import sys

import pytest
from aiokafka import TopicPartition

from rerankq import RerankClient, RerankTimeoutError
from rerankq.concurrency import first_of
from rerankq.dev_broker import free_port
from rerankq_client.connection import open_consumer
from rerankq_client.errors import BrokerError
from rerankq_client.replies import ReplyConsumer
from tests.support.helpers import order
from tests.support.kafka import GatedRanker, produce, records_in, running_worker


async def test_many_clients_with_many_callers_each_get_their_own_instant_replies(config):
    async def use_a_new_client(name):
        async with RerankClient(config=config) as client:
            calls = [client.rerank("q", ["a"], id="the same", metadata=[name, n]) for n in range(50)]
            return [result.metadata for result in await asyncio.gather(*calls)]

    async with running_worker(config, GatedRanker()):
        found = await asyncio.gather(*map(use_a_new_client, range(6)))
    assert found == [[[name, n] for n in range(50)] for name in range(6)]


async def test_with_no_worker_and_no_deadline_it_times_out_clearly(config):
    async with RerankClient(config=config, timeout=0.2) as client:
        with pytest.raises(RerankTimeoutError, match=f"is a worker serving {config.kafka.requests_topic}"):
            await client.rerank("q", ["a"])


async def test_with_no_result_by_the_deadline_the_first_stage_order_stands(config):
    async with RerankClient(config=config) as client:
        result = await client.rerank("q", ["a", "", "b", "c"], deadline_ms=100, top_n=2, id=7, min_score=0.5)
    assert (result.id, result.status, result.reason, order(result)) == (7, "fallback", "timeout", [0, 2])


async def test_bulk_requests_use_the_bulk_topics(config):
    async with running_worker(config, GatedRanker()), RerankClient(config=config, bulk=True) as client:
        result = await client.rerank("q", ["a"])
    assert result.id.startswith(config.kafka.bulk_requests_topic)
    assert await records_in(config, config.kafka.results_topic) == []


async def test_several_mebibytes_go_both_ways_and_more_than_the_limit_is_refused(config):
    async with running_worker(config, GatedRanker()), RerankClient(config=config) as client:
        large = await client.rerank("q", ["x" * 2**20] * 8, return_documents=True)
        too_large = await client.rerank("q", ["x" * 2**20] * 17)
    assert [len(ranked.document) for ranked in large.results] == [2**20] * 8
    assert too_large.error.code == "too_large"


async def test_an_absent_broker_is_named():
    servers = f"127.0.0.1:{free_port()}"
    with pytest.raises(BrokerError, match=f"cannot reach Kafka at {servers}"):
        await RerankClient(servers, require_kafka=True).__aenter__()


def test_the_client_loads_no_torch():
    program = "import sys; from rerankq import RerankClient; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


async def test_a_damaged_record_in_the_results_topic_is_passed_over(config, tmp_path_factory):
    await produce(config, b"intact", b"intact too", topic=config.kafka.results_topic, partition=0)
    [segment] = tmp_path_factory.getbasetemp().glob(f"kafka0/data/{config.kafka.results_topic}-0/*.log")
    with segment.open("r+b") as file:
        file.seek(file.read().index(b"intact"))
        file.write(b"rotten")
    async with open_consumer(config) as consumer:
        consumer.assign([partition := TopicPartition(config.kafka.results_topic, 0)])
        replies = ReplyConsumer(consumer, partition)
        with replies.expect() as (headers, reply):
            await produce(config, b"mine", topic=partition.topic, partition=0, headers=headers)
            assert await first_of(reply, replies.listen(), asyncio.sleep(30)) == b"mine"
