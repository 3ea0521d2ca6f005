"""Reads the records of a batch that aiokafka's parser refuses."""

from collections.abc import Iterator
from typing import NamedTuple

from aiokafka.record.util import decode_varint_py

from rerankq.kafka.headers import Headers


class Salvaged(NamedTuple):
    offset_delta: int = 0
    key: bytes | None = None
    value: bytes | None = None
    headers: Headers = ()


def salvage(records: bytes) -> Iterator[Salvaged]:
    """Raises `IndexError` or `ValueError` where the bytes stop making sense."""
    batch = _Cursor(records)
    while batch.position < len(records):
        record = _Cursor(batch.blob() or b"")
        _attributes, _timestamp_delta, offset_delta = record.number(), record.number(), record.number()
        key, value = record.blob(), record.blob()
        headers = [
            ((record.blob() or b"").decode(errors="replace"), record.blob()) for _ in range(record.number())
        ]
        yield Salvaged(offset_delta, key, value, headers)


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0

    def number(self) -> int:
        value, self.position = decode_varint_py(self._data, self.position)
        return int(value)

    def blob(self) -> bytes | None:
        if (length := self.number()) < 0:
            return None
        self.position += length
        return self._data[self.position - length : self.position]
