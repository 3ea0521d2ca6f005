"""Runs a stage's calls to a server: several at a time, identical ones once, and no more if it is down."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from typing import TypeVar

from rerankq.concurrency import for_each
from rerankq.config import ModelConfig
from rerankq.logs import log
from rerankq.models.remote.server import Ask, Reply, Server, ServerError
from rerankq.ranking.protocol import Scoresheet

# After this many calls in a row fail, a request stops asking.
MAX_FAILURES_IN_A_ROW = 3

T = TypeVar("T")


def has_given_up(sheet: Scoresheet) -> bool:
    return sheet.failed_in_a_row >= MAX_FAILURES_IN_A_ROW


class Caller:
    def __init__(self, server: Server, config: ModelConfig, *, share_calls: bool) -> None:
        self._server = server
        self._config = config
        self._share_calls = share_calls
        self._in_flight: dict[object, asyncio.Task[Reply]] = {}
        self._waiting: Counter[asyncio.Task[Reply]] = Counter()

    def expected_seconds(self, calls: int) -> float:
        config, rounds = self._config, math.ceil(calls / self._config.max_concurrency)
        return max(rounds * self._server.seconds_per_call, calls / (config.max_qps or math.inf))

    async def for_each(
        self, sheet: Scoresheet, items: Sequence[T], work: Callable[[T], Awaitable[None]]
    ) -> None:
        """Earliest first, and only as many at a time as the server may take, so that requests interleave."""
        wanted = takewhile(lambda _: not has_given_up(sheet), items)
        await for_each(wanted, work, min(len(items), self._config.max_concurrency))

    async def ask(
        self, sheet: Scoresheet, ask: Ask, is_complete: Callable[[str], bool] | None = None
    ) -> Reply | None:
        """None where the call failed, which is then noted on the sheet."""
        if has_given_up(sheet):
            return None
        try:
            reply = await self._share(
                sheet, ask, is_complete, (ask, sheet.urgency.bulk) if self._share_calls else object()
            )
        except ServerError as error:
            if sheet.failure != "model_error":
                log.warning("a call to a model's server failed", model=self._config.model, error=str(error))
            sheet.failure = "model_error"
            sheet.failed_in_a_row += MAX_FAILURES_IN_A_ROW if error.is_hang else not error.blames_the_prompt
            return None
        sheet.failed_in_a_row = 0
        sheet.replies += 1
        return reply

    async def _share(
        self, sheet: Scoresheet, ask: Ask, is_complete: Callable[[str], bool] | None, key: object
    ) -> Reply:
        if is_own := key not in self._in_flight:
            self._in_flight[key] = asyncio.create_task(self._server.ask(ask, sheet.urgency, is_complete))
            sheet.calls += 1
        call = self._in_flight[key]
        self._waiting[call] += 1
        try:
            return await asyncio.shield(call)
        except ServerError as error:
            if is_own or not error.lacked_time:
                raise
        finally:
            self._leave(key, call)
        # It was another request's deadline that ruled out a retry.
        return await self._share(sheet, ask, is_complete, object())

    def _leave(self, key: object, call: asyncio.Task[Reply]) -> None:
        self._waiting[call] -= 1
        if not self._waiting[call]:
            del self._waiting[call], self._in_flight[key]
            call.cancel()
