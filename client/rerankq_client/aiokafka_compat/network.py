"""The network layer under each consumer, producer and admin client, made to follow a cluster that changes.

aiokafka's own refreshes metadata every five minutes and never returns to the bootstrap addresses. It makes
every connection wait for one silent broker, and lets brokers create any topic that it has ever used.
"""

import asyncio
import contextlib
import logging
import random
import ssl
import time
from base64 import urlsafe_b64encode
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import AIOKafkaConnection, create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError, MetadataEmptyBrokerList, StaleMetadata, for_code
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.fetch import FetchRequest

from rerankq_client.aiokafka_compat.metadata import ResponseWithIds, TopicsRequest

METADATA_MAX_AGE_S = 2
# aiokafka asks again at once for as long as a partition has no leader.
METADATA_MIN_AGE_S = 0.02
RETRY_S = 0.25
ASK_NEXT_AFTER_S = 0.5
SILENCE_TIMEOUT_S = 5
TOPIC_IDLE_S = 60
NO_LEADER = -1
# A broker answers a connection's requests in order, so metadata must not queue behind a fetch.
METADATA_CONNECTION = "metadata"

Address = tuple[str, int]


class TopicId(NamedTuple):
    """What tells a topic from an earlier one of the same name."""

    cluster: str
    topic: str


class NoBrokerAnsweredError(KafkaConnectionError):  # type: ignore[misc]
    """Every address failed. `causes` says how."""

    def __init__(self, causes: dict[Address, Exception]) -> None:
        self.causes = causes

    def __str__(self) -> str:
        return ", ".join(f"{host}:{port} ({type(why).__name__})" for (host, port), why in self.causes.items())


class ClusterClient(AIOKafkaClient):  # type: ignore[misc]
    """Replaces aiokafka's network client. Its attributes are as of the last metadata refresh."""

    @classmethod
    def install(cls, owner: Any, connection_options: dict[str, Any]) -> None:
        """Call before the consumer, producer or admin client starts. aiokafka has no hook for this."""
        network = cls.of(owner)
        network.__class__ = cls
        _install_log_filter()
        network._set_up(connection_options)

    def _set_up(self, connection_options: dict[str, Any]) -> None:
        self.heard_at = 0.0
        """When a broker last answered, by `time.monotonic`."""
        self.outage: NoBrokerAnsweredError | None = None
        self.topic_ids: dict[str, TopicId] = {}
        """The last known id of each topic. Brokers before Kafka 2.8 have none."""
        self.on_end_offset: Callable[[TopicPartition, int], None] | None = None
        """Told each partition's end offset, from every fetch."""
        self._metadata_max_age_ms = 1000 * METADATA_MAX_AGE_S
        self._connection_options = connection_options
        self._connecting: dict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._used_at: dict[str, float] = {}
        self._responsive_node: int | None = None
        self._is_aborted = False

    @staticmethod
    def of(owner: Any) -> "ClusterClient":
        network: ClusterClient = owner.client if isinstance(owner, AIOKafkaProducer) else owner._client
        return network

    def partitions(self, topic: str) -> set[int]:
        """Empty unless the topic is in use, exists, and may be seen."""
        return self.cluster.partitions_for_topic(topic) or set()

    def has_leader(self, partition: TopicPartition) -> bool:
        return self.cluster.leader_for_partition(partition) not in (None, NO_LEADER)

    def use_topic(self, topic: str) -> None:
        """Keeps the topic in the metadata, until it has not been used for a while."""
        self._topics.add(topic)
        self._used_at[topic] = time.monotonic()

    async def wait_for_topic(self, topic: str) -> set[int]:
        """The topic's partitions, as `partitions_for` gives them to a producer."""
        self.use_topic(topic)
        partitions: set[int] = await super()._wait_on_metadata(topic)
        return partitions

    async def refresh(self) -> None:
        await self.force_metadata_update()

    def abort(self) -> None:
        """Ends what is left after a `stop` that did not finish, so that nothing reconnects."""
        self._is_aborted = True
        self._disconnect(lambda *_: True)
        if self._sync_task:
            self._sync_task.cancel()

    # What aiokafka calls

    async def bootstrap(self) -> None:
        await self._ask_bootstrap_servers([])
        await self._ask_brokers([])
        self._sync_task = asyncio.create_task(self._md_synchronizer())

    def get_random_node(self) -> int | None:
        return self._responsive_node

    async def send(self, node_id: int, request: Any, *, group: Any = ConnectionGroup.DEFAULT) -> Any:
        response = await super().send(node_id, request, group=group)
        if isinstance(request, OffsetFetchRequest) and (code := getattr(response, "error_code", 0)):
            # aiokafka ignores this field, and would conclude that the group has never committed.
            raise for_code(code)
        if self.on_end_offset and isinstance(request, FetchRequest):
            for topic, partitions in response.topics:
                for number, error_code, end_offset, *_ in partitions:
                    if not error_code:
                        self.on_end_offset(TopicPartition(topic, number), end_offset)
        return response

    _wait_on_metadata = wait_for_topic

    def set_topics(self, topics: Collection[str]) -> Any:
        # A consumer's topics are in use for as long as it reads them.
        self._used_at.clear()
        return super().set_topics(topics)

    async def _metadata_update(self, _: object, topics: set[str]) -> bool:
        await asyncio.sleep(self.heard_at + METADATA_MIN_AGE_S - time.monotonic())
        self._forget_idle_topics()
        try:
            await self._ask_brokers(topics)
        except NoBrokerAnsweredError as outage:
            self.outage = outage
            await asyncio.sleep(RETRY_S)
            with contextlib.suppress(NoBrokerAnsweredError):
                await self._ask_bootstrap_servers(topics)
                await self._ask_brokers(topics)
        return self.outage is None

    async def _get_conn(
        self, node_id: int, *, group: Any = ConnectionGroup.DEFAULT
    ) -> AIOKafkaConnection | None:
        if self._is_aborted:
            raise asyncio.CancelledError
        try:
            return await self._connection(node_id, group)
        except (KafkaError, OSError):
            self.force_metadata_update()
            return None

    # Metadata

    async def _ask_brokers(self, topics: Collection[str]) -> None:
        async def ask(node_id: int) -> tuple[int, Any]:
            try:
                connection = await self._connection(node_id, METADATA_CONNECTION)
                return node_id, await _ask(connection, topics)
            except TimeoutError:
                self._disconnect(lambda node, _: node == node_id)
                raise

        brokers = random.sample(list(self.cluster.brokers()), len(self.cluster.brokers()))
        # One broker's view never goes back in time, while another's may be older.
        brokers.sort(key=lambda broker: broker.nodeId != self._responsive_node)
        attempts = {(broker.host, broker.port): partial(ask, broker.nodeId) for broker in brokers}
        self._responsive_node, response = await _first_answer(attempts)
        self.heard_at, self.outage = time.monotonic(), None
        self._apply(response)

    async def _ask_bootstrap_servers(self, topics: Collection[str]) -> None:
        async def ask(host: str, port: int) -> Any:
            with contextlib.closing(await self._connect(host, port)) as connection:
                return await _ask(connection, topics)

        attempts = {(host, port): partial(ask, host, port) for host, port, _ in self.hosts}
        self._apply(await _first_answer(attempts))

    def _apply(self, response: Any) -> None:
        if isinstance(response, ResponseWithIds):
            for topic, uuid in response.topic_ids().items():
                as_kafka_prints_it = urlsafe_b64encode(uuid).decode().rstrip("=")
                self.topic_ids[topic] = TopicId(response.cluster_id or "", as_kafka_prints_it)
            response = response.without_ids()
        self.cluster.update_metadata(response)
        # A fenced broker is no longer listed. Requests to it fail now, and are retried on its successors.
        listed = {(broker.nodeId, (broker.host, broker.port)) for broker in self.cluster.brokers()}
        self._disconnect(lambda node, address: (node, address) not in listed)

    def _forget_idle_topics(self) -> None:
        for topic, used_at in list(self._used_at.items()):
            if time.monotonic() - used_at > TOPIC_IDLE_S:
                del self._used_at[topic]
                self._topics.discard(topic)
                self.topic_ids.pop(topic, None)

    # Connections

    async def _connection(self, node_id: int, group: object) -> AIOKafkaConnection:
        key = node_id, group
        async with self._connecting[key]:
            if key not in self._conns or not self._conns[key].connected():
                if (broker := self.cluster.broker_metadata(node_id)) is None:
                    raise StaleMetadata(f"there is no broker {node_id}")
                self._conns[key] = await self._connect(broker.host, broker.port, self._on_connection_closed)
            return self._conns[key]

    async def _connect(self, host: str, port: int, on_close: Any = None) -> AIOKafkaConnection:
        options = {"request_timeout_ms": self._request_timeout_ms, "on_close": on_close}
        with muted_logs():
            async with asyncio.timeout(SILENCE_TIMEOUT_S):
                return await create_conn(host, port, **options, **self._connection_options)

    def _disconnect(self, should_close: Callable[[int, Address], bool]) -> None:
        for (node_id, _), connection in self._conns.items():
            if should_close(node_id, (connection.host, connection.port)):
                connection.close()


async def _ask(connection: AIOKafkaConnection, topics: Collection[str]) -> Any:
    async with asyncio.timeout(SILENCE_TIMEOUT_S):
        response = await connection.send(TopicsRequest(sorted(topics)))
    if not response.brokers:
        raise MetadataEmptyBrokerList
    return response


async def _first_answer(attempts: Mapping[Address, Callable[[], Awaitable[Any]]]) -> Any:
    """Hedged requests: each attempt starts when the one before has failed, or is slow."""
    causes: dict[Address, Exception] = {}

    async def run(address: Address) -> Any:
        try:
            return await attempts[address]()
        except (KafkaError, OSError) as error:
            causes[address] = error
            return None

    waiting = list(attempts)
    running: set[asyncio.Task[Any]] = set()
    try:
        while waiting or running:
            if waiting:
                running.add(asyncio.create_task(run(waiting.pop(0))))
            done, running = await asyncio.wait(
                running, timeout=ASK_NEXT_AFTER_S, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                if (answer := task.result()) is not None:
                    return answer
    finally:
        for task in running:
            task.cancel()
    raise NoBrokerAnsweredError(causes)


async def broker_answers(host: str, port: int, tls: ssl.SSLContext | None = None) -> bool:
    """Whether a broker answers the one request that needs no login."""
    with contextlib.suppress(KafkaError, OSError), muted_logs():
        async with asyncio.timeout(SILENCE_TIMEOUT_S):
            (
                await create_conn(
                    host, port, ssl_context=tls, security_protocol="SSL" if tls else "PLAINTEXT"
                )
            ).close()
            return True
    return False


# Logs

_is_muted = ContextVar("is_muted", default=False)


@contextlib.contextmanager
def muted_logs() -> Iterator[None]:
    """Drops what aiokafka logs here, and in tasks started here. A program's own Kafka clients still log.

    It logs every retry of an outage and, at the debug level, every record and password.
    """
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def _install_log_filter() -> None:
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == "aiokafka":
            logging.getLogger(name).addFilter(_is_not_muted)


def _is_not_muted(_: logging.LogRecord) -> bool:
    return not _is_muted.get()
