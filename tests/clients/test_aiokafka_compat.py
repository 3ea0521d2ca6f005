"""These fail when a release of aiokafka moves the private API that rerankq uses."""

import ast
import re

import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from confluent_kafka import TopicCollection
from confluent_kafka.admin import AdminClient

from rerankq.kafka.record_batches import FetchedBatches
from rerankq_client.aiokafka_compat import records
from rerankq_client.aiokafka_compat.clients import cause_of_death
from rerankq_client.aiokafka_compat.metadata import RequestWithIds
from rerankq_client.aiokafka_compat.network import ClusterClient
from rerankq_client.connection import open_consumer, open_producer
from tests.support.kafka import produce, records_in
from tests.test_structure import SOURCES

PUBLIC_MODULES = {"aiokafka", "aiokafka.admin", "aiokafka.errors", "aiokafka.helpers"}


def test_no_other_module_uses_the_private_api():
    for path, tree in SOURCES.items():
        imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        private = {name for name in imported if name.startswith("aiokafka")} - PUBLIC_MODULES
        private |= set(re.findall(r"(?:consumer|producer|admin|client)\._[a-z]\w+", path.read_text()))
        assert not private or path.parent.name == "aiokafka_compat", (path, private)


async def test_the_background_tasks_are_where_they_are_looked_for(config):
    async with (
        open_producer(config) as producer,
        open_consumer(config, group_id=config.kafka.group_id) as consumer,
    ):
        assert [cause_of_death(client) for client in (producer, consumer)] == [None, None]
    assert all(cause_of_death(client) for client in (producer, consumer))


async def test_the_fetcher_reads_batches_through_the_name_that_is_replaced(config):
    seen = []

    def reader(data):
        seen.append(data)
        return FetchedBatches(data, 2**20)

    await produce(config, b"value", partition=0)
    with records.reading_batches_with(reader):
        [record] = await records_in(config, config.kafka.requests_topic)
    assert (record.value, any(b"value" in data for data in seen)) == (b"value", True)


def test_the_python_parser_reads_header_names_from_the_buffer_that_is_replaced():
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**20)
    builder.append(0, 1000, b"key", b"value", [("name", b"x")])
    batch = bytes(builder.build()).replace(b"name", b"nam\xff")
    assert not records.has_valid_checksum(batch)
    with pytest.raises(UnicodeDecodeError):
        list(records.parse_batch(batch))
    [record] = records.parse_untrusted_batch(batch)
    assert (record.key, record.value, record.headers) == (b"key", b"value", [("nam\ufffd", b"x")])


@pytest.mark.parametrize("has_ids", [True, False])
async def test_metadata_has_kafkas_own_topic_id_if_the_broker_has_any(config, monkeypatch, has_ids):
    await produce(config)
    topic = config.kafka.requests_topic
    admin = AdminClient({"bootstrap.servers": config.kafka.bootstrap_servers})
    expected = str(admin.describe_topics(TopicCollection([topic]))[topic].result().topic_id)
    if not has_ids:
        monkeypatch.setattr(RequestWithIds, "API_VERSION", 1000)
    async with open_producer(config) as producer:
        assert await producer.partitions_for(topic) == {0, 1}
        found = [each.topic for each in ClusterClient.of(producer).topic_ids.values()]
    assert found == [expected.replace("+", "-").replace("/", "_")] * has_ids
