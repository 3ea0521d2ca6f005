"""The faults. Each heals before it returns, but does not wait for the workers to catch up."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from functools import partial

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from benchmarks.chaos.deployment import Deployment
from rerankq_client.connection import open_admin

OUTAGE_S = 1.5

Fault = Callable[[Deployment], Awaitable[None]]


async def sigterm(deployment: Deployment) -> None:
    await deployment.add_worker()
    await deployment.end_oldest_worker()


async def scale_1_3_1(deployment: Deployment) -> None:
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


async def sigstop(deployment: Deployment) -> None:
    [sleeper] = deployment.workers
    sleeper.send_signal(signal.SIGSTOP)
    # This one cannot join until the sleeper's session has timed out.
    await deployment.add_worker()
    sleeper.send_signal(signal.SIGCONT)
    await asyncio.sleep(OUTAGE_S)
    await deployment.end_oldest_worker()


async def broker_restarts(deployment: Deployment) -> None:
    await deployment.broker.stop()
    await deployment.broker.start()


async def broker_dies(deployment: Deployment) -> None:
    deployment.broker.kill()
    await deployment.broker.start()


async def results_refused(deployment: Deployment) -> None:
    topic = partial(ConfigResource, ConfigResourceType.TOPIC, deployment.config.kafka.results_topic)
    async with open_admin(deployment.config) as admin:
        # A compacted topic refuses records with no key, and these results have none.
        await admin.alter_configs([topic({"cleanup.policy": "compact"})])
        await asyncio.sleep(OUTAGE_S)
        await admin.alter_configs([topic({"cleanup.policy": "delete"})])


# Each with the seconds that it takes, roughly, so that the load lasts as long as it does.
CLEAN: dict[Fault, float] = {sigterm: 4, scale_1_3_1: 6, redis_dies: 2, model_dies: 2}
"""After these, no request may be answered twice."""
ROUGH: dict[Fault, float] = {sigkill: 4, sigstop: 6, broker_restarts: 6, broker_dies: 6, results_refused: 2}
