"""These fail when a release of aiokafka moves the private API that rerankq uses."""

import ast
import re

import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from rerankq.dev_broker import free_port
from rerankq.kafka.record_batches import FetchedBatches
from rerankq_client import aiokafka_compat
from rerankq_client.connection import open_consumer, open_producer
from tests.support.kafka import produce, records_in
from tests.test_structure import SOURCES

PUBLIC_MODULES = {"aiokafka", "aiokafka.admin", "aiokafka.errors", "aiokafka.helpers"}


def test_no_other_module_uses_the_private_api():
    for path, tree in SOURCES.items():
        imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        private = {name for name in imported if name.startswith("aiokafka")} - PUBLIC_MODULES
        private |= set(re.findall(r"(?:consumer|producer|admin|client)\._[a-z]\w+", path.read_text()))
        assert bool(private) == (path.name == "aiokafka_compat.py"), (path, private)


async def test_the_background_tasks_are_where_they_are_looked_for(config):
    async with (
        open_producer(config) as producer,
        open_consumer(config, group_id=config.kafka.group_id) as consumer,
    ):
        assert [aiokafka_compat.has_failed(client) for client in (producer, consumer)] == [False, False]
    assert [aiokafka_compat.has_failed(client) for client in (producer, consumer)] == [True, True]


async def test_the_fetcher_reads_batches_through_the_name_that_is_replaced(config):
    seen = []

    def reader(data):
        seen.append(data)
        return FetchedBatches(data, 2**20)

    await produce(config, b"value", partition=0)
    with aiokafka_compat.reading_batches_with(reader):
        [record] = await records_in(config, config.kafka.requests_topic)
    assert (record.value, any(b"value" in data for data in seen)) == (b"value", True)


def test_the_python_parser_reads_header_names_from_the_buffer_that_is_replaced():
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**20)
    builder.append(0, 1000, b"key", b"value", [("name", b"x")])
    batch = bytes(builder.build()).replace(b"name", b"nam\xff")
    assert not aiokafka_compat.has_valid_checksum(batch)
    with pytest.raises(UnicodeDecodeError):
        list(aiokafka_compat.parse_batch(batch))
    [record] = aiokafka_compat.parse_untrusted_batch(batch)
    assert (record.key, record.value, record.headers) == (b"key", b"value", [("nam\ufffd", b"x")])


async def test_a_single_connection_raises_its_own_failure(servers):
    await aiokafka_compat.try_first_server(servers)
    with pytest.raises(ConnectionRefusedError):
        await aiokafka_compat.try_first_server(f"127.0.0.1:{free_port()}")
