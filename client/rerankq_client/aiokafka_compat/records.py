"""aiokafka's record batches: their format, their parsers, and the place where its fetcher reads them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from aiokafka.codec import snappy_decode
from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException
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


def record_bytes(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    """An upper bound on the size of a batch that holds only this record."""
    return int(DefaultRecordBatchBuilder.estimate_size_in_bytes(key, value, headers))
