"""The async client: request and reply through Kafka."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from rerankq_client.aiokafka_compat.network import ClusterClient
from rerankq_client.connection import (
    check_alive,
    describe_error,
    ensure_topics,
    is_transient,
    logger,
    open_admin,
    open_producer,
    send_record,
)
from rerankq_client.errors import BrokerError, BrokerOutageError, RerankqError, RerankTimeoutError
from rerankq_client.headers import Headers
from rerankq_client.messages import Request, Result, build_request, too_many_bytes
from rerankq_client.replies import ReplyConsumer, open_reply_consumer
from rerankq_client.settings import ClientConfig

DEFAULT_TIMEOUT_S = 60.0
CONNECT_WAIT_S = 5
RECONNECT_S = 0.5
WATCH_INTERVAL_S = 0.1


class RerankClient:
    """An async client, which connects on entering `async with` and serves any number of concurrent calls.

    A request with a deadline gets a result by then: the first-stage order, as `fallback`, if no worker
    answered. One without raises `RerankTimeoutError` after `timeout` seconds, or never if that is None.
    If Kafka is down, the client connects in the background, unless `require_kafka` makes that an error.
    """

    def __init__(
        self,
        bootstrap_servers: str | None = None,
        *,
        config: ClientConfig | Path | str | None = None,
        bulk: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT_S,
        require_kafka: bool = False,
    ) -> None:
        self.config = ClientConfig.load(config, bootstrap_servers=bootstrap_servers)
        self._requests_topic, self._results_topic = self.config.kafka.topics(bulk=bulk)
        self._timeout = timeout
        self._require_kafka = require_kafka
        self._producer: AIOKafkaProducer
        self._replies: ReplyConsumer
        self._running: asyncio.Task[None] | None = None
        self._is_usable = asyncio.Event()
        self._problem: RerankqError | None = None
        """Why no request can be answered now."""
        self._write_error: str | None = None
        """The last failure to send that was logged, until a request is sent."""

    async def __aenter__(self) -> Self:
        first_attempt = asyncio.get_running_loop().create_future()
        self._running = running = asyncio.create_task(self._stay_connected(first_attempt))
        try:
            wait_s = None if self._require_kafka else CONNECT_WAIT_S
            await asyncio.wait([first_attempt, running], timeout=wait_s, return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()
        except BaseException:
            await self.__aexit__()
            raise
        if not first_attempt.done():
            first_attempt.cancel()
            self._report(self._outage(f"no connection within {CONNECT_WAIT_S} s"))
        return self

    async def __aexit__(self, *_: object) -> None:
        running, self._running = self._running, None
        if running:
            running.cancel()
            await asyncio.wait([running])
        self._is_usable, self._problem = asyncio.Event(), None

    async def rerank(
        self, query: str, documents: Sequence[str | dict[str, Any] | None], **options: Any
    ) -> Result:
        """Ranks `documents`. The options are a request's other fields, such as `top_n` and `deadline_ms`."""
        return await self.submit(build_request(query, documents, **options))

    async def submit(self, request: Request) -> Result:
        """Sends a request and returns its result. One that a worker refuses has the status `error`."""
        if self._running is None:
            raise RuntimeError("use a RerankClient inside `async with`, which connects it")
        value = request.to_json()
        started = time.monotonic()
        allowed_s = request.seconds_allowed(time.time())
        if problem := too_many_bytes(len(value), self.config.limits.max_message_bytes):
            return Result.refusing(request, "too_large", problem)
        if allowed_s is not None and allowed_s <= 0:
            return Result.unranked(request, "deadline", 0)
        if allowed_s is not None and self._problem:
            return Result.unranked(request, "timeout", 0)
        try:
            async with asyncio.timeout(self._timeout if allowed_s is None else allowed_s):
                return await self._exchange(request, value)
        except (TimeoutError, RerankqError) as error:
            if allowed_s is not None:
                return Result.unranked(request, "timeout", time.monotonic() - started)
            if isinstance(error, RerankqError):
                raise
            raise RerankTimeoutError(self.timeout_message(self._timeout)) from None

    def timeout_message(self, seconds: float | None) -> str:
        servers = self.config.kafka.bootstrap_servers
        cause = self._problem or f"is a worker serving {self._requests_topic} at {servers}?"
        return f"no result within {seconds:g} s: {cause}"

    async def _exchange(self, request: Request, value: bytes) -> Result:
        if self._problem and not isinstance(self._problem, BrokerOutageError):
            raise BrokerError(str(self._problem))
        await self._is_usable.wait()
        with self._replies.expect() as (headers, reply):
            if not await self._send(value, headers):
                problem = f"the message has {len(value):,} bytes, more than {self._requests_topic} takes"
                return Result.refusing(request, "too_large", problem)
            return Result.model_validate_json(await reply)

    async def _send(self, value: bytes, headers: Headers) -> bool:
        while True:
            try:
                fits = await send_record(self._producer, self._requests_topic, value, None, headers)
            except KafkaError as error:
                message = f"cannot write to {self._requests_topic}: {describe_error(error)}"
                if not self._problem and message != self._write_error:
                    logger.warning("%s; requests with a deadline fall back", message)
                self._write_error = message
                if not is_transient(error):
                    raise BrokerError(message) from error
                await asyncio.sleep(WATCH_INTERVAL_S)
                await self._is_usable.wait()
            else:
                self._write_error = None
                return fits

    # The connection

    async def _stay_connected(self, first_attempt: asyncio.Future[None]) -> None:
        """Runs until cancelled. Raises only if the first attempt shows that waiting would not help."""
        while True:
            try:
                async with AsyncExitStack() as resources:
                    await self._connect(resources)
                    _settle(first_attempt)
                    while True:
                        self._report(self._find_problem())
                        await asyncio.sleep(WATCH_INTERVAL_S)
            except RerankqError as error:
                can_wait = isinstance(error, BrokerOutageError) and not self._require_kafka
                if not first_attempt.done() and not can_wait:
                    raise
                self._report(error)
                _settle(first_attempt)
            await asyncio.sleep(RECONNECT_S)

    async def _connect(self, resources: AsyncExitStack) -> None:
        config = self.config
        async with open_admin(config) as admin:
            await ensure_topics(admin, config, [self._requests_topic, self._results_topic])
        self._producer = await resources.enter_async_context(open_producer(config))
        with contextlib.suppress(KafkaError):  # Only so that the first call does not wait for it.
            await self._producer.partitions_for(self._requests_topic)
        self._replies = await resources.enter_async_context(open_reply_consumer(config, self._results_topic))

    def _find_problem(self) -> RerankqError | None:
        """Raises if a client has died, so that all are made anew."""
        check_alive(self._producer)
        self._replies.check_alive()
        network = ClusterClient.of(self._producer)
        network.use_topic(self._requests_topic)
        if network.outage:
            return self._outage(f"no answer from {network.outage}")
        if not network.partitions(self._requests_topic):
            return BrokerOutageError(f"the topic {self._requests_topic} is missing, or may not be seen")
        return self._replies.problem

    def _outage(self, cause: str) -> BrokerOutageError:
        return BrokerOutageError(f"cannot reach Kafka at {self.config.kafka.bootstrap_servers}: {cause}")

    def _report(self, problem: RerankqError | None) -> None:
        """Logs one line when Kafka becomes unusable, and one when it is usable again."""
        if problem and type(problem) is not type(self._problem):
            logger.warning("%s; requests with a deadline fall back", problem)
        elif self._problem and not problem:
            logger.info("Kafka is usable again")
        self._problem = problem
        if problem:
            self._is_usable.clear()
        else:
            self._is_usable.set()


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
