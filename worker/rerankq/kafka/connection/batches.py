"""Reads fetched record batches in aiokafka's place, so that no batch can stop or swamp a consumer.

aiokafka raises for ever on a bad checksum or a header name that is not UTF-8, and unpacks a batch of any
size. It has no hook for this, so the one name by which its fetcher reads batches is replaced.
"""

import contextlib
import mmap
import struct
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

import cramjam
from aiokafka.codec import snappy_decode
from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecord, DefaultRecordBase, DefaultRecordBatch
from aiokafka.record.memory_records import MemoryRecords

from rerankq.kafka.connection.salvage import Salvaged, salvage
from rerankq.messages import Failure

FORMAT = DefaultRecordBase
FRAME = struct.Struct(">8xI")
# Snappy is missing because it cannot shrink data more than about twentyfold.
BOUNDED_CODECS: dict[int, Any] = {
    FORMAT.CODEC_GZIP: cramjam.gzip,
    FORMAT.CODEC_LZ4: cramjam.lz4,
    FORMAT.CODEC_ZSTD: cramjam.zstd,
}

_max_unpacked_bytes: ContextVar[int | None] = ContextVar("max_unpacked_bytes", default=None)


class Unreadable(bytes):
    """The value of a record that cannot be trusted: whatever is left of it, and why."""

    failure: Failure

    @classmethod
    def because(cls, failure: Failure, remains: bytes | None) -> Self:
        value = cls(remains or b"")
        value.failure = failure
        return value


@contextlib.contextmanager
def tolerated(max_unpacked_bytes: int) -> Iterator[None]:
    """Applies to the consumers that are started inside it, and to no others in the program."""
    fetcher.MemoryRecords = _read
    token = _max_unpacked_bytes.set(max_unpacked_bytes)
    try:
        yield
    finally:
        _max_unpacked_bytes.reset(token)


def _read(data: bytes) -> Any:
    limit = _max_unpacked_bytes.get()
    return MemoryRecords(data) if limit is None else Batches(data, limit)


class Batches:
    """One partition's share of a fetch, whose last batch may be cut short."""

    def __init__(self, data: bytes, max_unpacked_bytes: int) -> None:
        self._rest = memoryview(data)
        self._max_unpacked_bytes = max_unpacked_bytes

    def has_next(self) -> bool:
        return len(self._rest) >= FORMAT.HEADER_STRUCT.size and len(self._rest) >= self._next_size()

    def next_batch(self) -> "Batch":
        size = self._next_size()
        data, self._rest = self._rest[:size], self._rest[size:]
        return Batch(bytes(data), self._max_unpacked_bytes)

    def size_in_bytes(self) -> int:
        """Asked only where no batch is whole. Any other answer makes aiokafka skip a record."""
        return 0

    def _next_size(self) -> int:
        return int(max(FRAME.size + FRAME.unpack_from(self._rest)[0], FORMAT.HEADER_STRUCT.size))


class Header(NamedTuple):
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


class Batch:
    """Yields a record for every request in it, and never raises. aiokafka drops any that it yields twice."""

    def __init__(self, data: bytes, max_unpacked_bytes: int) -> None:
        self._data = data
        self._max_unpacked_bytes = max_unpacked_bytes
        self._header = header = Header._make(FORMAT.HEADER_STRUCT.unpack_from(data))
        is_intact = DefaultRecordBatch(data).validate_crc()
        self.base_offset = header.base_offset
        self.next_offset = header.base_offset + header.last_offset_delta + 1
        self.producer_id = header.producer_id
        self.is_transactional = bool(header.attributes & FORMAT.TRANSACTIONAL_MASK)
        self.is_control_batch = is_intact and bool(header.attributes & FORMAT.CONTROL_MASK)
        self._records = self._intact() if is_intact else self._damaged("its batch fails its checksum")

    def __iter__(self) -> Iterator[DefaultRecord]:
        return self._records

    def __next__(self) -> DefaultRecord:
        return next(self._records)

    def validate_crc(self) -> bool:
        return True

    def _intact(self) -> Iterator[DefaultRecord]:
        try:
            plain = self._unpacked()
        except cramjam.DecompressionError:
            limit = f"worker.max_in_flight_bytes, {self._max_unpacked_bytes:,}"
            failure = Failure(code="too_large", message=f"the record's batch unpacks to more than {limit}")
            yield from self._unreadable(failure, [])
            return
        try:
            yield from DefaultRecordBatch(plain)
        except (CorruptRecordException, ValueError):
            try:
                for found in salvage(plain[FORMAT.HEADER_STRUCT.size :]):
                    yield self._record(found)
            except (IndexError, ValueError):
                yield from self._damaged("its batch is malformed")

    def _damaged(self, cause: str) -> Iterator[DefaultRecord]:
        remains: list[Salvaged] = []
        with contextlib.suppress(cramjam.DecompressionError, struct.error, IndexError, ValueError):
            remains.extend(salvage(self._unpacked()[FORMAT.HEADER_STRUCT.size :]))
        return self._unreadable(
            Failure(code="invalid_json", message=f"the record is damaged: {cause}"), remains
        )

    def _unreadable(self, failure: Failure, remains: list[Salvaged]) -> Iterator[DefaultRecord]:
        """Keys and headers are kept where they can be read, so that the error reaches its sender."""
        header = self._header
        # Either field may be the damaged part, and a count that is too high would pass over later records.
        is_sure = header.record_count == header.last_offset_delta + 1 > 0
        count = header.record_count if is_sure else max(len(remains), 1)
        self.next_offset = self.base_offset + count
        for delta, found in zip(range(count), chain(remains, repeat(Salvaged())), strict=False):
            yield self._record(
                found._replace(offset_delta=delta, value=Unreadable.because(failure, found.value))
            )

    def _record(self, found: Salvaged) -> DefaultRecord:
        offset, timestamp = self.base_offset + found.offset_delta, self._header.max_timestamp
        return DefaultRecord(
            offset, timestamp, FORMAT.CREATE_TIME, found.key, found.value, list(found.headers)
        )

    def _unpacked(self) -> bytes:
        header = self._header
        if not (codec := header.attributes & FORMAT.CODEC_MASK):
            return self._data
        packed = self._data[FORMAT.HEADER_STRUCT.size :]
        plain_header: bytes = FORMAT.HEADER_STRUCT.pack(
            *header._replace(attributes=header.attributes - codec)
        )
        if codec not in BOUNDED_CODECS:
            return plain_header + bytes(snappy_decode(packed))
        # Only the pages that are written take memory.
        with mmap.mmap(-1, self._max_unpacked_bytes, access=mmap.ACCESS_COPY) as room:
            return plain_header + room[: BOUNDED_CODECS[codec].decompress_into(packed, room)]
