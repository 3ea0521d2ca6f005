"""The policy for calling a model's server: rate limits, retries, deadlines and a circuit breaker."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from email.utils import parsedate_to_datetime
from itertools import takewhile
from typing import Any, TypeVar

from aiolimiter import AsyncLimiter
from cachetools import LRUCache

from rerankq.concurrency import PrioritySemaphore, backoff_delays, for_each
from rerankq.config import RemoteModelConfig
from rerankq.logs import log
from rerankq.ranking.types import ModelError, ModelUnavailableError, Priority, ScoreRequest, ScoreSink

FIRST_BACKOFF_S, MAX_WAIT_S, BACKOFF_JITTER = 0.2, 30, 0.25
RETRIED_STATUSES = {408, 409, 429}
# What reading a reply raises if it is not of the expected protocol, such as a web page.
MALFORMED_REPLY_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
# The circuit breaker: after this many calls in a row fail, a request's stage stops calling.
MAX_FAILURES_IN_A_ROW = 3
MAX_FAILING_REQUESTS = 100_000

HINTS = {
    400: "check the model's name, params and context_tokens",
    401: "check api_key",
    403: "check api_key",
    404: "check the model's name and base_url",
}

T = TypeVar("T")
Send = Callable[[], Awaitable[T]]
"""Makes one attempt at a call. An HTTP error is raised as `HttpStatusError`."""


class HttpStatusError(Exception):
    """A server answered with an error status."""

    def __init__(self, status: int, retry_after: str = "") -> None:
        self.status = status
        self.retry_after = retry_after

    @property
    def is_transient(self) -> bool:
        return self.status >= 500 or self.status in RETRIED_STATUSES


class ServerHungError(TimeoutError):
    """The server answered no call at all while this one waited."""


class RemoteCallError(Exception):
    """A call failed for good. The message never quotes the server, which could echo a key or a prompt."""

    def __init__(self, cause: Exception, *, lacked_time: bool = False) -> None:
        self.lacked_time = lacked_time
        """Whether only a deadline kept it from being retried."""
        self.is_hang = isinstance(cause, ServerHungError)
        self.status = cause.status if isinstance(cause, HttpStatusError) else None
        self._is_outage = (
            cause.is_transient
            if isinstance(cause, HttpStatusError)
            else not isinstance(cause, MALFORMED_REPLY_ERRORS)
        )
        what = f"HTTP {self.status}" if self.status else type(cause).__name__
        super().__init__(f"{what}: {HINTS.get(self.status or 0, 'check base_url and that the server is up')}")

    @property
    def is_bad_prompt(self) -> bool:
        return self.status in (400, 413, 422)

    def as_model_error(self) -> ModelError:
        """This failure as one of a start-up check, which tells an outage from a wrong setting."""
        kind = ModelUnavailableError if self._is_outage else ModelError
        return kind(f"its server failed with {self}")


class RemoteCaller:
    """Makes all the calls to one server. With `deduplicate`, identical calls in flight run once."""

    def __init__(self, config: RemoteModelConfig, *, deduplicate: bool) -> None:
        self._config = config
        self._deduplicate = deduplicate
        self._rate = AsyncLimiter(1, 1 / config.max_qps) if config.max_qps else None
        self._slots = PrioritySemaphore(config.max_concurrency)
        self._bulk_slots = asyncio.Semaphore(max(config.max_concurrency // 2, 1))
        self._in_flight: dict[Hashable, asyncio.Task[Any]] = {}
        self._waiters: Counter[asyncio.Task[Any]] = Counter()
        self._failures_in_a_row: LRUCache[int, int] = LRUCache(MAX_FAILING_REQUESTS)
        """By the id of the `ScoreRequest`."""
        self._seconds_per_call = 0.0
        self._answered_at = 0.0
        self._found_hung_at = 0.0
        self._sending: set[asyncio.Task[Any] | None] = set()
        self._health_check: asyncio.Task[Any] | None = None
        """A call that is left running past its deadline, to tell a hung server from a slow one."""
        self._is_down = False
        self._background: set[asyncio.Task[Any]] = set()

    def close(self) -> None:
        self._end_health_check()
        for task in self._background:
            task.cancel()

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs work that no one request owns, until `close` at the latest."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def expected_seconds(self, calls: int) -> float:
        rounds = math.ceil(calls / self._config.max_concurrency)
        return max(rounds * self._seconds_per_call, calls / (self._config.max_qps or math.inf))

    async def for_each(
        self, request: ScoreRequest, items: Sequence[T], work: Callable[[T], Awaitable[None]]
    ) -> None:
        """Works on items in order, only as many at a time as the server takes, so requests interleave."""
        wanted = takewhile(lambda _: not self._is_circuit_open(request), items)
        await for_each(wanted, work, min(len(items), self._config.max_concurrency))

    async def call(self, send: Send[T], body: Hashable, request: ScoreRequest, sink: ScoreSink) -> T | None:
        """Makes a call for a request, and counts it in the sink. None if it failed."""
        if self._is_circuit_open(request):
            return None
        key = (body, request.priority.bulk) if self._deduplicate else object()
        try:
            reply = await self._call_once(send, key, request.priority, sink)
        except asyncio.CancelledError:
            # The deadline has passed, but more time or more workers would not have helped.
            if self._is_down:
                sink.failure = "model_error"
            raise
        except RemoteCallError as error:
            if sink.failure != "model_error":
                log.warning("a call to a model's server failed", model=self._config.model, error=str(error))
            sink.failure = "model_error"
            if isinstance(outage := error.as_model_error(), ModelUnavailableError):
                sink.outage = outage
            if error.is_hang:
                self._mark_down(error)
                self._failures_in_a_row[request.id] = MAX_FAILURES_IN_A_ROW
            elif not error.is_bad_prompt:
                self._failures_in_a_row[request.id] = self._failures_in_a_row.get(request.id, 0) + 1
            return None
        self._failures_in_a_row.pop(request.id, None)
        sink.stats.replies += 1
        return reply

    async def call_with_retries(self, send: Send[T], priority: Priority, size: float = 1) -> T:
        """Never waits for a retry past the deadline. Raises `RemoteCallError`.

        `size` is how many ordinary calls this one is worth, which its time-out allows for.
        """
        delays = backoff_delays(FIRST_BACKOFF_S, MAX_WAIT_S, BACKOFF_JITTER)
        retries_left = self._config.max_retries
        while True:
            try:
                return await self._attempt(send, priority, size)
            # Anything at all, since an SDK passes on whatever a malformed reply or a broken stream raises.
            except Exception as error:
                wait_s = _wait_before_retry(error, next(delays)) if retries_left else None
                if wait_s is None:
                    raise RemoteCallError(error) from None
                if priority.deadline and time.monotonic() + wait_s >= priority.deadline:
                    raise RemoteCallError(error, lacked_time=True) from None
                cause = str(RemoteCallError(error))
            log.debug(
                "a call to a model's server is retried", model=self._config.model, error=cause, wait_s=wait_s
            )
            await asyncio.sleep(wait_s)
            retries_left -= 1

    def _is_circuit_open(self, request: ScoreRequest) -> bool:
        return self._failures_in_a_row.get(request.id, 0) >= MAX_FAILURES_IN_A_ROW

    async def _call_once(self, send: Send[T], key: Hashable, priority: Priority, sink: ScoreSink) -> T:
        """Joins the call in flight that has this key, or else starts it."""
        is_own = key not in self._in_flight
        if is_own:
            self._in_flight[key] = asyncio.create_task(self.call_with_retries(send, priority))
            sink.stats.calls += 1
        call: asyncio.Task[T] = self._in_flight[key]
        self._waiters[call] += 1
        try:
            return await asyncio.shield(call)
        except RemoteCallError as error:
            if is_own or not error.lacked_time:
                raise
        finally:
            self._waiters[call] -= 1
            if not self._waiters[call]:
                del self._waiters[call], self._in_flight[key]
                self._abandon(call, priority)
        # It was another request's deadline that ruled out a retry.
        return await self._call_once(send, object(), priority, sink)

    def _abandon(self, call: asyncio.Task[Any], priority: Priority) -> None:
        """Cancels a call that nobody waits for any more, or makes it the health check.

        If every call were cancelled at its deadline, none would time out, and a hang would go unseen.
        """
        was_silent = priority.deadline is not None and self._answered_at < priority.sent_at
        if was_silent and call in self._sending and not self._health_check:
            self._health_check = call
            call.add_done_callback(self._on_health_check_done)
        else:
            call.cancel()

    def _on_health_check_done(self, call: asyncio.Task[Any]) -> None:
        self._health_check = None
        error = None if call.cancelled() else call.exception()
        if isinstance(error, RemoteCallError) and not error.is_bad_prompt:
            self._mark_down(error)

    def _end_health_check(self) -> None:
        if self._health_check:
            self._health_check.cancel()

    def _mark_down(self, error: RemoteCallError) -> None:
        if not self._is_down:
            log.error("a model's server has stopped answering", model=self._config.model, error=str(error))
        self._is_down = True

    async def _attempt(self, send: Send[T], priority: Priority, size: float) -> T:
        queued_at = time.monotonic()
        async with (
            self._bulk_slots if priority.bulk else contextlib.nullcontext(),
            self._slots.held(priority.due_at()),
        ):
            # Calls that queued behind a hang have waited for it too, and need not each time out.
            if self._found_hung_at > queued_at:
                raise ServerHungError
            if self._rate:
                await self._rate.acquire()
            return await self._send_with_timeout(send, size)

    async def _send_with_timeout(self, send: Send[T], size: float) -> T:
        started, call = time.monotonic(), asyncio.current_task()
        self._sending.add(call)
        try:
            async with asyncio.timeout(size * self._config.timeout_seconds):
                reply = await send()
        except TimeoutError:
            if self._answered_at > started:
                raise
            self._found_hung_at = time.monotonic()
            raise ServerHungError from None
        finally:
            self._sending.remove(call)
        self._answered_at = time.monotonic()
        if self._is_down:
            log.info("a model's server answers again", model=self._config.model)
            self._is_down = False
        # The health check may have waited out a stall, which says nothing about the next call's time.
        if call is not self._health_check:
            self._end_health_check()
            seconds = (self._answered_at - started) / size
            average = self._seconds_per_call or seconds
            self._seconds_per_call = average + (seconds - average) / 4
        return reply


def _wait_before_retry(error: Exception, backoff_s: float) -> float | None:
    """None if a retry would not help. A call that timed out has been waited for long enough."""
    if not isinstance(error, HttpStatusError):
        return None if isinstance(error, TimeoutError) else backoff_s
    if not error.is_transient:
        return None
    wait_s = max(_retry_after_s(error.retry_after), backoff_s)
    return wait_s if wait_s <= MAX_WAIT_S else None


def _retry_after_s(header: str) -> float:
    with contextlib.suppress(ValueError):
        return float(header)
    with contextlib.suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0
