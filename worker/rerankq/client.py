"""Request and reply through Kafka, for users' programs. Imports no torch."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from rerankq.config import Config
from rerankq.config.loading import load_config
from rerankq.errors import BrokerError, RerankTimeoutError
from rerankq.kafka.connection import cluster
from rerankq.kafka.connection.sending import send
from rerankq.kafka.inbox import Inbox, open_inbox
from rerankq.messages import Request, Result, build_request

DEFAULT_TIMEOUT_S = 60.0


class RerankClient:
    """Connects on entering `async with`. One client serves any number of concurrent calls.

    A request with a deadline gets a result by then: the first-stage order, as `fallback`, if no worker
    answered. One without raises `RerankTimeoutError` after `timeout` seconds, or never if that is None.
    """

    def __init__(
        self,
        bootstrap_servers: str | None = None,
        *,
        config: Config | Path | str | None = None,
        bulk: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT_S,
    ) -> None:
        self.config = load_config(config, bootstrap_servers=bootstrap_servers)
        self._requests_topic, self._results_topic = self.config.kafka.topics(bulk=bulk)
        self._timeout = timeout
        self._producer: AIOKafkaProducer
        self._inbox: Inbox | None = None
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        config = self.config
        async with cluster.admin(config) as admin:
            await cluster.ensure_topics(admin, config, [self._requests_topic, self._results_topic])
        async with AsyncExitStack() as resources:
            self._producer = await resources.enter_async_context(cluster.producer(config))
            await self._producer.partitions_for(self._requests_topic)
            partitions = await self._producer.partitions_for(self._results_topic)
            self._inbox = await resources.enter_async_context(
                open_inbox(config, self._results_topic, partitions)
            )
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._inbox = None
        await self._resources.aclose()

    async def rerank(
        self, query: str, documents: Sequence[str | dict[str, Any] | None], **options: Any
    ) -> Result:
        """Rank `documents`. The options are a request's other fields, such as `top_n` and `deadline_ms`."""
        return await self.submit(build_request(query, documents, **options))

    async def submit(self, request: Request) -> Result:
        """Send a request and return its result. One that a worker refuses has the status `error`."""
        if self._inbox is None:
            raise RuntimeError("use a RerankClient inside `async with`, which connects it")
        value = request.to_json()
        started = time.monotonic()
        allowed_s = request.seconds_allowed(time.time())
        if problem := self.config.limits.too_many_bytes(len(value)):
            return Result.refusing(request, "too_large", problem)
        if allowed_s is not None and allowed_s <= 0:
            return Result.unranked(request, "deadline", 0)
        try:
            async with asyncio.timeout(self._timeout if allowed_s is None else allowed_s):
                return await self._exchange(self._inbox, request, value)
        except (TimeoutError, KafkaError) as error:
            if allowed_s is not None:
                return Result.unranked(request, "timeout", time.monotonic() - started)
            if isinstance(error, KafkaError):
                raise BrokerError(f"cannot write to {self._requests_topic}: {error!r}") from error
            raise RerankTimeoutError(self.no_result_within(self._timeout)) from None

    def no_result_within(self, seconds: float | None) -> str:
        servers = self.config.kafka.bootstrap_servers
        return f"no result within {seconds:g} s: is a worker serving {self._requests_topic} at {servers}?"

    async def _exchange(self, inbox: Inbox, request: Request, value: bytes) -> Result:
        with inbox.expect() as (headers, reply):
            if not await send(self._producer, self._requests_topic, value, None, headers):
                problem = f"the message has {len(value):,} bytes, more than {self._requests_topic} takes"
                return Result.refusing(request, "too_large", problem)
            return Result.model_validate_json(await reply)
