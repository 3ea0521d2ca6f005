"""Waits out Kafka's failures, without flooding the log."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiokafka.errors import KafkaError
from cachetools import TTLCache

from rerankq.logs import log

FIRST_DELAY_S = 0.1
MAX_DELAY_S = 2
# A failure that ends sooner, such as a change of leader, is not worth a line.
QUIET_DELAY_S = 1

T = TypeVar("T")

_said_lately: TTLCache[str, bool] = TTLCache(maxsize=100, ttl=10)


def warn_rarely(event: str, error: Exception) -> None:
    if event not in _said_lately:
        _said_lately[event] = True
        log.warning(event, error=type(error).__name__)


async def persistently(what: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` until Kafka lets it succeed."""
    delay_s = FIRST_DELAY_S
    while True:
        try:
            return await attempt()
        except (KafkaError, OSError) as error:
            if delay_s >= QUIET_DELAY_S:
                warn_rarely(f"cannot {what}; retrying", error)
        await asyncio.sleep(delay_s)
        delay_s = min(delay_s * 2, MAX_DELAY_S)
