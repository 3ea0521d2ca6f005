"""Every use of aiokafka's private API, by the clients and by the worker.

Check this module against aiokafka's source before allowing a new release of it.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import NewTopic
from aiokafka.codec import snappy_decode
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException
from aiokafka.partitioner import DefaultPartitioner
from aiokafka.protocol.admin import SaslAuthenticateRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.default_records import (
    DefaultRecord,
    DefaultRecordBase,
    DefaultRecordBatch,
    DefaultRecordBatchBuilder,
    _DefaultRecordBatchPy,
)
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import decode_varint_py

from rerankq_client.headers import Headers

# Clients


def has_failed(client: AIOKafkaConsumer | AIOKafkaProducer) -> bool:
    """Whether one of the client's background tasks has ended. aiokafka neither restarts nor reports it."""
    if isinstance(client, AIOKafkaProducer):
        tasks = [client._sender.sender_task]
    else:
        tasks = [client._fetcher.error_future, client._coordinator._coordination_task]
    return any(task.done() for task in tasks)


async def try_first_server(bootstrap_servers: str, **security_options: Any) -> None:
    """Makes one connection and one request. This raises the cause of a failure, which a client only logs."""
    host, port, _ = collect_hosts(bootstrap_servers, randomize=False)[0]
    with contextlib.closing(await create_conn(host, port, **security_options)) as connection:
        await connection.send(MetadataRequest([]))


def keep_passwords_out_of_logs() -> None:
    """At the debug level aiokafka logs every request whole, so the SASL exchange is filtered out."""
    logging.getLogger("aiokafka.conn").addFilter(_holds_no_password)


def _holds_no_password(line: logging.LogRecord) -> bool:
    return all(getattr(part, "API_KEY", None) != SaslAuthenticateRequest.API_KEY for part in line.args or ())


def topic_with_default_replication(name: str, partitions: int, settings: dict[str, str]) -> NewTopic:
    topic = NewTopic(name, partitions, replication_factor=1, topic_configs=settings)
    topic.replication_factor = -1  # The cluster's default, which the constructor refuses.
    return topic


def default_partition(key: bytes | None, partitions: list[int], available: list[int]) -> int:
    return int(DefaultPartitioner()(key, partitions, available))


def record_bytes(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    """An upper bound on the size of a batch that holds only this record."""
    return int(DefaultRecordBatchBuilder.estimate_size_in_bytes(key, value, headers))


# Record batches

BATCH_FORMAT = DefaultRecordBase
"""The header's struct, and the masks and codes of its attributes."""

BatchRecord = Any
"""A record as the fetcher takes it from a batch."""

_batch_reader: ContextVar[Callable[[bytes], Any]] = ContextVar("batch_reader", default=MemoryRecords)


@contextlib.contextmanager
def reading_batches_with(reader: Callable[[bytes], Any]) -> Iterator[None]:
    """Makes consumers that are started inside it use `reader` in place of `MemoryRecords`.

    aiokafka has no hook for this, so the name is replaced in its fetcher. Only a worker does that.
    """
    fetcher.MemoryRecords = lambda data: _batch_reader.get()(data)
    token = _batch_reader.set(reader)
    try:
        yield
    finally:
        _batch_reader.reset(token)


def has_valid_checksum(batch: bytes) -> bool:
    return bool(DefaultRecordBatch(batch).validate_crc())


def decompress_snappy(data: bytes) -> bytes:
    """In either of the framings that Kafka's clients use."""
    return bytes(snappy_decode(data))


def parse_batch(batch: bytes) -> Iterator[BatchRecord]:
    """Raises `CorruptRecordException` or `ValueError` at the first record that cannot be read."""
    yield from DefaultRecordBatch(batch)


def parse_untrusted_batch(batch: bytes) -> Iterator[BatchRecord]:
    """As `parse_batch`, for an uncompressed one that may be garbage. A header's name may be any bytes."""
    parser = _DefaultRecordBatchPy(batch)
    parser._buffer = _LenientBuffer(batch)
    # To the end of the bytes, since the header's count of records may be the damaged part.
    while parser._pos < len(batch):
        try:
            # The compiled varint decoder checks no bounds, so a damaged length would crash the process.
            yield parser._read_msg(decode_varint_py)
        except IndexError:
            raise CorruptRecordException from None


class _LenientBuffer(bytearray):
    """A buffer whose slices decode invalid UTF-8 to replacement characters."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _LenientBuffer(found) if isinstance(index, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


def new_record(
    offset: int, timestamp: int, key: bytes | None, value: bytes | None, headers: Headers
) -> BatchRecord:
    return DefaultRecord(offset, timestamp, BATCH_FORMAT.CREATE_TIME, key, value, list(headers))
