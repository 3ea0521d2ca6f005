"""Reads fetched record batches in aiokafka's place, so that no batch can stall or flood a consumer.

aiokafka raises for ever on a bad checksum or a header name that is not UTF-8, and decompresses a batch of
any size. The classes here have the methods that its fetcher calls.
"""

import contextlib
import mmap
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

import cramjam
from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CorruptRecordException

from rerankq.config import Config
from rerankq_client.aiokafka_compat.records import (
    BATCH_FORMAT,
    BatchRecord,
    decompress_snappy,
    has_valid_checksum,
    new_record,
    parse_batch,
    parse_untrusted_batch,
    reading_batches_with,
)
from rerankq_client.connection import max_record_bytes, open_consumer
from rerankq_client.messages import Failure

BATCH_HEADER = BATCH_FORMAT.HEADER_STRUCT
BATCH_LENGTH = struct.Struct(">8xI")
# Snappy is missing because it cannot shrink data more than about twentyfold.
BOUNDED_CODECS: dict[int, Any] = {
    BATCH_FORMAT.CODEC_GZIP: cramjam.gzip,
    BATCH_FORMAT.CODEC_LZ4: cramjam.lz4,
    BATCH_FORMAT.CODEC_ZSTD: cramjam.zstd,
}


@contextlib.asynccontextmanager
async def open_request_consumer(config: Config, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
    """A consumer that yields a record for every offset, with an `UnreadableValue` where it must."""
    limit = max(config.worker.max_in_flight_bytes, max_record_bytes(config))
    async with AsyncExitStack() as resources:
        with reading_batches_with(partial(FetchedBatches, max_decompressed_bytes=limit)):
            consumer = await resources.enter_async_context(open_consumer(config, **options))
        yield consumer


class UnreadableValue(bytes):
    """The value of a record that cannot be trusted: whatever is left of it, and why."""

    failure: Failure


class FetchedBatches:
    """One partition's part of a fetch response, whose last batch may be cut short."""

    def __init__(self, data: bytes, max_decompressed_bytes: int) -> None:
        self._rest = memoryview(data)
        self._max_decompressed_bytes = max_decompressed_bytes

    def has_next(self) -> bool:
        return len(self._rest) >= BATCH_HEADER.size and len(self._rest) >= self._next_size()

    def next_batch(self) -> "RecordBatch":
        size = self._next_size()
        data, self._rest = self._rest[:size], self._rest[size:]
        return RecordBatch(bytes(data), self._max_decompressed_bytes)

    def size_in_bytes(self) -> int:
        """Called only if no batch is whole. Any other answer makes aiokafka skip a record."""
        return 0

    def _next_size(self) -> int:
        [length] = BATCH_LENGTH.unpack_from(self._rest)
        return int(max(BATCH_LENGTH.size + length, BATCH_HEADER.size))


class BatchHeader(NamedTuple):
    """The header of a record batch in Kafka's format 2."""

    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    crc: int
    attributes: int
    last_offset_delta: int
    first_timestamp: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    record_count: int


class RecordBatch:
    """An iterator over one batch's records that never raises. aiokafka drops any that it yields twice."""

    def __init__(self, data: bytes, max_decompressed_bytes: int) -> None:
        self._data = data
        self._max_decompressed_bytes = max_decompressed_bytes
        self._header = header = BatchHeader._make(BATCH_HEADER.unpack_from(data))
        is_intact = has_valid_checksum(data)
        self.base_offset = header.base_offset
        self.next_offset = header.base_offset + header.last_offset_delta + 1
        self.producer_id = header.producer_id
        self.is_transactional = bool(header.attributes & BATCH_FORMAT.TRANSACTIONAL_MASK)
        self.is_control_batch = is_intact and bool(header.attributes & BATCH_FORMAT.CONTROL_MASK)
        self._records = (
            self._read_intact() if is_intact else self._read_damaged("its batch fails its checksum")
        )

    def __iter__(self) -> Iterator[BatchRecord]:
        return self._records

    def __next__(self) -> BatchRecord:
        return next(self._records)

    def validate_crc(self) -> bool:
        return True

    def _read_intact(self) -> Iterator[BatchRecord]:
        try:
            batch = self._decompressed()
        except cramjam.DecompressionError:
            limit = f"worker.max_in_flight_bytes, {self._max_decompressed_bytes:,}"
            failure = Failure(code="too_large", message=f"the record's batch unpacks to more than {limit}")
            yield from self._unreadable(failure, [])
            return
        for parse in (parse_batch, parse_untrusted_batch):
            with contextlib.suppress(CorruptRecordException, ValueError):
                yield from parse(batch)
                return
        yield from self._read_damaged("its batch is malformed")

    def _read_damaged(self, cause: str) -> Iterator[BatchRecord]:
        readable: list[BatchRecord] = []
        with contextlib.suppress(
            cramjam.DecompressionError, CorruptRecordException, struct.error, ValueError
        ):
            readable.extend(parse_untrusted_batch(self._decompressed()))
        return self._unreadable(
            Failure(code="invalid_json", message=f"the record is damaged: {cause}"), readable
        )

    def _unreadable(self, failure: Failure, readable: list[BatchRecord]) -> Iterator[BatchRecord]:
        """A record for each offset, with any key and headers that could be read, for its caller."""
        header = self._header
        # Either field may be the damaged part, and a count that is too high would skip later records.
        is_count_sure = header.record_count == header.last_offset_delta + 1 > 0
        count = header.record_count if is_count_sure else max(len(readable), 1)
        self.next_offset = self.base_offset + count
        empty = new_record(0, 0, None, None, ())
        for delta in range(count):
            found = readable[delta] if delta < len(readable) else empty
            value = UnreadableValue(found.value or b"")
            value.failure = failure
            yield new_record(self.base_offset + delta, header.max_timestamp, found.key, value, found.headers)

    def _decompressed(self) -> bytes:
        codec = self._header.attributes & BATCH_FORMAT.CODEC_MASK
        if not codec:
            return self._data
        attributes = self._header.attributes - codec
        header: bytes = BATCH_HEADER.pack(*self._header._replace(attributes=attributes))
        body = self._data[BATCH_HEADER.size :]
        if codec not in BOUNDED_CODECS:
            return header + decompress_snappy(body)
        # Only the pages that are written take memory.
        with mmap.mmap(-1, self._max_decompressed_bytes, access=mmap.ACCESS_COPY) as buffer:
            return header + buffer[: BOUNDED_CODECS[codec].decompress_into(body, buffer)]
