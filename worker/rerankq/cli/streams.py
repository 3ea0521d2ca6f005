"""Reads requests and writes results off the event loop, so that a slow pipe makes no request late."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

READ_AHEAD = 32
WRITE_BEHIND = 64

T = TypeVar("T")


async def read_on_thread(items: Iterator[T]) -> AsyncIterator[T]:
    """On a daemon thread, since a read from a pipe cannot be interrupted and must not hold up an exit."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Queue[T | Exception] = asyncio.Queue()
    room = threading.Semaphore(READ_AHEAD)

    def hand_over(item: T | Exception) -> None:
        room.acquire()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ready.put_nowait, item)

    def read() -> None:
        try:
            while True:
                hand_over(next(items))
        except Exception as ending:
            hand_over(ending)

    threading.Thread(target=read, name="read", daemon=True).start()
    while not isinstance(item := await ready.get(), Exception):
        room.release()
        yield item
    if not isinstance(item, StopIteration):
        raise item


class Output:
    """Writes lines to stdout. Those that come during one write share the next."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._writing: asyncio.Task[None] | None = None

    async def write(self, line: bytes) -> None:
        """Waits only if the reader has fallen behind."""
        if self._writing and (self._writing.done() or len(self._lines) >= WRITE_BEHIND):
            await self.flush()
        self._lines.append(line + b"\n")
        self._writing = self._writing or asyncio.create_task(self._write_all())

    async def flush(self) -> None:
        if self._writing:
            await self._writing
            self._writing = None

    async def _write_all(self) -> None:
        while self._lines:
            lines, self._lines = self._lines, []
            await asyncio.to_thread(_write, b"".join(lines))


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
