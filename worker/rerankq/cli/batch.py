"""`send` and `rank`: stream a file's results to stdout in input order, with many requests in flight."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from rerankq.cli.streams import Output, read_on_thread
from rerankq.client import RerankClient
from rerankq.config import Config
from rerankq.logs import log
from rerankq.messages import Request, Result
from rerankq.request_files import open_requests, read_requests
from rerankq.reranker import Reranker

MAX_IN_FLIGHT = 64

Submit = Callable[[Request], Awaitable[Result]]


async def rank_file(file: str, config: Config) -> bool:
    requests = read_requests(open_requests(file), config.limits)
    default_deadlines = {name for name, pipeline in config.pipelines.items() if pipeline.deadline_ms}
    async with Reranker(config) as reranker:
        return await _print_results(requests, reranker.submit, default_deadlines)


async def send_file(file: str, config: Config, bulk: bool, timeout_s: float) -> bool:
    requests = read_requests(open_requests(file), config.limits)
    async with RerankClient(config=config, bulk=bulk, timeout=None) as client:
        return await _print_results(requests, _UntilSilence(client, timeout_s).submit, set())


class _UntilSilence:
    """Times out on silence, so that a request may wait as long as results keep coming for the others."""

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
            log.error(self._client.no_result_within(self._timeout_s))
            self._has_warned = True
        return Result.unranked(request, "timeout", time.monotonic() - sent)


async def _print_results(
    requests: Iterator[Request | Result], submit: Submit, default_deadlines: set[str]
) -> bool:
    """Return whether every result is `ok`."""
    in_order: asyncio.Queue[asyncio.Task[Result] | None] = asyncio.Queue(MAX_IN_FLIGHT)

    async def answer(item: Request | Result) -> Result:
        return item if isinstance(item, Result) else await submit(item)

    async def feed() -> None:
        try:
            async for item in read_on_thread(requests):
                has_deadline = isinstance(item, Request) and (
                    item.seconds_allowed(0) is not None or item.pipeline in default_deadlines
                )
                # A deadline is for the request's own work, not for the file's backlog.
                if has_deadline:
                    await in_order.join()
                await in_order.put(asyncio.create_task(answer(item)))
        except Exception:
            await in_order.put(None)
            raise
        await in_order.put(None)

    feeding = asyncio.create_task(feed())
    all_ok, output = True, Output()
    with _progress() as progress:
        counter = progress.add_task("")
        try:
            while task := await in_order.get():
                result = await task
                all_ok &= result.status == "ok"
                await output.write(result.to_json())
                progress.advance(counter)
                in_order.task_done()
        finally:
            await output.flush()
    await feeding
    return all_ok


def _progress() -> Progress:
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.completed:.0f} results"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=sys.stdout.isatty() or not sys.stderr.isatty(),
    )
