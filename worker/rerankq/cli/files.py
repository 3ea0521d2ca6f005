"""`send` and `rank`: stream a file's results to stdout in input order, with many requests in flight."""

import asyncio
import contextlib
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

from rerankq.config import Config
from rerankq.console import ExitStatus, progress
from rerankq.logs import log
from rerankq.request_files import open_input, read_requests
from rerankq.reranker import Reranker, seconds_allowed
from rerankq_client.client import RerankClient
from rerankq_client.messages import Request, Result

MAX_IN_FLIGHT = 64

Submit = Callable[[Request], Awaitable[Result]]

READ_AHEAD = 32
WRITE_BEHIND = 64

T = TypeVar("T")


async def rank_file(file: str, config: Config) -> ExitStatus:
    requests = read_requests(open_input(file), config.limits)

    def has_deadline(request: Request) -> bool:
        return seconds_allowed(config, request, 0, bulk=False) is not None

    async with Reranker(config, tune_process=True) as reranker:
        return await _print_results(requests, reranker.submit, has_deadline)


async def send_file(file: str, config: Config, bulk: bool, timeout_s: float) -> ExitStatus:
    requests = read_requests(open_input(file), config.limits)
    async with RerankClient(config=config, bulk=bulk, timeout=None, require_kafka=True) as client:
        submit = _IdleTimeout(client, timeout_s).submit
        return await _print_results(requests, submit, lambda request: request.seconds_allowed(0) is not None)


class _IdleTimeout:
    """A time-out that restarts at each result, so a request may wait as long as others are answered."""

    def __init__(self, client: RerankClient, timeout_s: float) -> None:
        self._client = client
        self._timeout_s = timeout_s
        self._last_heard = 0.0
        self._has_warned = False

    async def submit(self, request: Request) -> Result:
        sent = time.monotonic()
        exchange = asyncio.create_task(self._client.submit(request))
        try:
            while (seconds_left := max(sent, self._last_heard) + self._timeout_s - time.monotonic()) > 0:
                await asyncio.wait([exchange], timeout=seconds_left)
                if exchange.done():
                    self._last_heard = time.monotonic()
                    return exchange.result()
        finally:
            exchange.cancel()
        if not self._has_warned:
            log.error(self._client.timeout_message(self._timeout_s))
            self._has_warned = True
        return Result.unranked(request, "timeout", time.monotonic() - sent)


async def _print_results(
    requests: Iterator[Request | Result], submit: Submit, has_deadline: Callable[[Request], bool]
) -> ExitStatus:
    in_order: asyncio.Queue[asyncio.Task[Result] | None] = asyncio.Queue(MAX_IN_FLIGHT)

    async def answer(item: Request | Result) -> Result:
        return item if isinstance(item, Result) else await submit(item)

    async def feed() -> None:
        try:
            async for item in read_on_thread(requests):
                # A deadline is for the request's own work, not for the file's backlog.
                if isinstance(item, Request) and has_deadline(item):
                    await in_order.join()
                await in_order.put(asyncio.create_task(answer(item)))
        except Exception:
            await in_order.put(None)
            raise
        await in_order.put(None)

    feeding = asyncio.create_task(feed())
    all_ok, output = True, LineWriter()
    # On a terminal, the results themselves show the progress.
    with progress("results", hidden=sys.stdout.isatty()) as advance:
        try:
            while task := await in_order.get():
                result = await task
                all_ok &= result.status == "ok"
                await output.write(result.to_json())
                advance()
                in_order.task_done()
        finally:
            await output.flush()
    await feeding
    return ExitStatus.OK if all_ok else ExitStatus.NOT_ALL_OK


# Input and output happen off the event loop, so that a slow pipe makes no request late


async def read_on_thread(items: Iterator[T]) -> AsyncIterator[T]:
    """Iterates on a daemon thread, since a read from a pipe cannot be interrupted at exit."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Queue[T | Exception] = asyncio.Queue()
    room = threading.Semaphore(READ_AHEAD)

    def enqueue(item: T | Exception) -> None:
        room.acquire()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ready.put_nowait, item)

    def read() -> None:
        try:
            while True:
                enqueue(next(items))
        except Exception as ending:
            enqueue(ending)

    threading.Thread(target=read, name="read", daemon=True).start()
    while not isinstance(item := await ready.get(), Exception):
        room.release()
        yield item
    if not isinstance(item, StopIteration):
        raise item


class LineWriter:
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
