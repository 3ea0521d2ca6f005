"""Three real brokers with replicated topics, and what an operator can do to them."""

import asyncio
import contextlib
import random
from pathlib import Path
from typing import Self

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError
from aiokafka.protocol.admin import AlterPartitionReassignmentsRequest
from confluent_kafka import ElectionType, TopicPartition
from confluent_kafka.admin import AdminClient

from rerankq.dev_broker import HOST, LocalBroker, free_port, new_cluster_id
from rerankq.kafka.health import retry_forever
from rerankq_client import ClientConfig
from rerankq_client.aiokafka_compat.network import ClusterClient
from rerankq_client.connection import open_admin

NODES = (1, 2, 3)
OFFSETS_TOPIC = "__consumer_offsets"
PROPERTIES = """\
node.id={node}
listeners=PLAINTEXT://{host}:{port},CONTROLLER://{host}:{controller_port}
controller.quorum.voters={voters}
default.replication.factor=3
offsets.topic.replication.factor=3
min.insync.replicas=2
broker.session.timeout.ms={fence_ms}
broker.heartbeat.interval.ms={heartbeat_ms}
"""
DEFAULT_FENCE_S = 9


class Cluster:
    """Each node is a broker and a controller. One that is silent for `fence_s` is fenced."""

    def __init__(self, folder: Path, fence_s: float = DEFAULT_FENCE_S) -> None:
        self._folder = folder
        self._fence_s = fence_s
        self._cluster_id = new_cluster_id()
        self._controller_ports = {node: free_port() for node in NODES}
        self.brokers = {node: self._broker(node, free_port()) for node in NODES}
        self.bootstrap_servers = ",".join(broker.bootstrap_servers for broker in self.brokers.values())

    async def __aenter__(self) -> Self:
        await asyncio.gather(*(broker.start() for broker in self.brokers.values()))
        await self.until_in_sync()
        return self

    async def __aexit__(self, *_: object) -> None:
        for broker in self.brokers.values():
            broker.kill()

    async def move_broker(self) -> None:
        """Restarts the first broker at a new address. The others keep the bootstrap list valid."""
        await self.brokers[1].stop()
        self.brokers[1] = self._broker(1, free_port())
        await self.brokers[1].start()

    async def move_leaders(self, topics: list[str]) -> None:
        """Gives each partition another leader. That of `OFFSETS_TOPIC` is the group's coordinator."""
        async with self._admin() as admin:
            wanted = {
                (topic, each["partition"]): random.choice([node for node in NODES if node != each["leader"]])
                for topic, each in await self._partitions(admin)
                if topic in topics
            }
            orders = [
                (topic, [(number, sorted(NODES, key=lambda node: node != leader))])
                for (topic, number), leader in wanted.items()
            ]
            network = ClusterClient.of(admin)
            await network.send(network.get_random_node(), AlterPartitionReassignmentsRequest(30_000, orders))
            electing = AdminClient({"bootstrap.servers": self.bootstrap_servers, "log_level": 0})
            while any(
                wanted.get((topic, each["partition"]), each["leader"]) != each["leader"]
                for topic, each in await self._partitions(admin)
            ):
                election = electing.elect_leaders(
                    ElectionType.PREFERRED, [TopicPartition(*key) for key in wanted]
                )
                await asyncio.to_thread(election.result)
                await asyncio.sleep(0.1)

    async def coordinator(self) -> int:
        async with self._admin() as admin:
            return await retry_forever("find the coordinator", lambda: admin.find_coordinator("any"))

    async def until_fenced(self, node: int) -> None:
        async with self._admin() as admin:
            network = ClusterClient.of(admin)
            while network.cluster.broker_metadata(node):
                await network.refresh()

    async def until_in_sync(self) -> None:
        async with self._admin() as admin:
            while True:
                with contextlib.suppress(KafkaError):
                    is_whole = len((await admin.describe_cluster())["brokers"]) == len(NODES)
                    if is_whole and all(
                        len(each["isr"]) == len(NODES) for _, each in await self._partitions(admin)
                    ):
                        return
                await asyncio.sleep(0.1)

    def _admin(self) -> contextlib.AbstractAsyncContextManager[AIOKafkaAdminClient]:
        return open_admin(ClientConfig(kafka={"bootstrap_servers": self.bootstrap_servers}))

    @staticmethod
    async def _partitions(admin: AIOKafkaAdminClient) -> list[tuple[str, dict]]:
        return [
            (topic["topic"], each) for topic in await admin.describe_topics() for each in topic["partitions"]
        ]

    def _broker(self, node: int, port: int) -> LocalBroker:
        properties = PROPERTIES.format(
            node=node,
            host=HOST,
            port=port,
            controller_port=self._controller_ports[node],
            voters=",".join(f"{each}@{HOST}:{port}" for each, port in self._controller_ports.items()),
            fence_ms=round(1000 * self._fence_s),
            heartbeat_ms=round(1000 * self._fence_s / 4.5),
        )
        return LocalBroker(self._folder / str(node), port, properties, self._cluster_id)
