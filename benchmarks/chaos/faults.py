"""The faults. Each heals before it returns, but does not wait for the workers to catch up."""

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiokafka.admin import NewPartitions
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from benchmarks.chaos.cluster import NODES, OFFSETS_TOPIC
from benchmarks.chaos.deployment import Deployment
from rerankq.kafka.worker import Worker
from rerankq_client.connection import max_record_bytes, open_admin

OUTAGE_S = 1.5


@dataclass(frozen=True)
class Fault:
    apply: Callable[[Deployment], Awaitable[None]]
    seconds: float
    """Roughly how long it takes, so that the load lasts as long."""
    is_brokers: bool = False
    """Whether Kafka itself is at fault, so that no deadline can be kept."""
    bulk_requests: int = 0
    """A backlog that is sent just before it."""

    @property
    def name(self) -> str:
        return self.apply.__name__


# Workers, and what they call


async def sigterm(deployment: Deployment) -> None:
    await deployment.add_worker()
    await deployment.end_oldest_worker()


async def scale_up_and_down(deployment: Deployment) -> None:
    await asyncio.gather(deployment.add_worker(), deployment.add_worker())
    await deployment.end_oldest_worker()
    await deployment.end_oldest_worker()


async def redis_dies(deployment: Deployment) -> None:
    await deployment.redis.kill()
    await asyncio.sleep(OUTAGE_S)
    await deployment.redis.start()


async def model_dies(deployment: Deployment) -> None:
    await deployment.server.stop()
    await asyncio.sleep(OUTAGE_S)
    await deployment.server.start()


async def sigkill(deployment: Deployment) -> None:
    await deployment.end_oldest_worker(signal.SIGKILL)
    await deployment.add_worker()


async def sigkill_twice(deployment: Deployment) -> None:
    """Makes suspects of the bulk requests in flight."""
    await sigkill(deployment)
    await asyncio.sleep(OUTAGE_S)
    deployment.workers.reverse()
    await sigkill(deployment)


async def sigstop(deployment: Deployment) -> None:
    sleeper = deployment.workers[0]
    sleeper.send_signal(signal.SIGSTOP)
    # This one cannot join until the sleeper's session has timed out.
    await deployment.add_worker()
    sleeper.send_signal(signal.SIGCONT)
    await asyncio.sleep(OUTAGE_S)
    await deployment.end_oldest_worker()


# Brokers


async def broker_restarts(deployment: Deployment) -> None:
    broker = deployment.kafka.brokers[random.choice(NODES)]
    await broker.stop()
    await broker.start()
    await deployment.kafka.until_in_sync()


async def broker_dies(deployment: Deployment) -> None:
    broker = deployment.kafka.brokers[random.choice(NODES)]
    broker.kill()
    await broker.start()
    await deployment.kafka.until_in_sync()


async def broker_freezes(deployment: Deployment) -> None:
    cluster = deployment.kafka
    node = random.choice([*NODES, await cluster.coordinator()])
    cluster.brokers[node].send_signal(signal.SIGSTOP)
    await cluster.until_fenced(node)
    await asyncio.sleep(2 * OUTAGE_S)
    cluster.brokers[node].send_signal(signal.SIGCONT)
    await cluster.until_in_sync()


async def broker_moves(deployment: Deployment) -> None:
    await deployment.kafka.move_broker()
    await deployment.kafka.until_in_sync()


async def leaders_move(deployment: Deployment) -> None:
    await deployment.kafka.move_leaders(list(deployment.config.kafka.topics(bulk=False)))


async def coordinator_moves(deployment: Deployment) -> None:
    """Three times, around two rebalances. Each move restarts the session of any member that has just left."""
    restarting = asyncio.create_task(sigterm(deployment))
    for _ in range(3):
        await asyncio.sleep(random.uniform(0.5, 1.5))
        await deployment.kafka.move_leaders([OFFSETS_TOPIC])
    await restarting


# Topics


async def results_refused(deployment: Deployment) -> None:
    await _set_for_a_while(deployment, {"message.timestamp.before.max.ms": "0"})


async def results_compacted(deployment: Deployment) -> None:
    """A compacted topic refuses records with no key, and these results have none."""
    await _set_for_a_while(deployment, {"cleanup.policy": "compact"})


async def _set_for_a_while(deployment: Deployment, settings: dict[str, str]) -> None:
    config = deployment.config
    usual = {"max.message.bytes": str(max_record_bytes(config))}
    async with open_admin(config) as admin:
        for each, seconds in (usual | settings, OUTAGE_S), (usual, 0):
            await admin.alter_configs(
                [ConfigResource(ConfigResourceType.TOPIC, config.kafka.results_topic, each)]
            )
            await asyncio.sleep(seconds)


async def topics_grow(deployment: Deployment) -> None:
    async with open_admin(deployment.config) as admin:
        topics = await admin.describe_topics(list(deployment.config.kafka.topics(bulk=False)))
        await admin.create_partitions(
            {each["topic"]: NewPartitions(len(each["partitions"]) + 2) for each in topics}
        )


async def topics_recreated(deployment: Deployment) -> None:
    """With the partitions that they had at first. The run lets the workers catch up before this."""
    kafka = deployment.config.kafka
    topics = {*kafka.topics(bulk=False), *kafka.topics(bulk=True)}
    async with open_admin(deployment.config) as admin:
        await admin.delete_topics(list(topics))
        while topics & set(await admin.list_topics()):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    await asyncio.sleep(0.5)  # For the other brokers to hear of it.
    await Worker(deployment.config).create_topics()
    await deployment.kafka.until_in_sync()


async def bulk_backlog(deployment: Deployment) -> None:
    """Nothing but its backlog."""


CLEAN = [
    Fault(sigterm, 4),
    Fault(scale_up_and_down, 7),
    Fault(redis_dies, 2),
    Fault(model_dies, 2),
    Fault(bulk_backlog, 4, bulk_requests=300),
    Fault(topics_grow, 4),
    Fault(results_compacted, 2),
]
"""After these, no request may be answered twice."""
ROUGH = [
    Fault(sigkill, 5),
    Fault(sigkill_twice, 14, bulk_requests=1000),
    Fault(sigstop, 7),
    Fault(coordinator_moves, 5),
    Fault(leaders_move, 3),
    Fault(topics_recreated, 3),
    Fault(broker_restarts, 12, is_brokers=True),
    Fault(broker_dies, 12, is_brokers=True),
    Fault(broker_freezes, 14, is_brokers=True),
    Fault(broker_moves, 12, is_brokers=True),
    Fault(results_refused, 2, is_brokers=True),
]
