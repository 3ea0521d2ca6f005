"""How soon results flow again after a broker of three freezes, and after a topic gains partitions."""

import asyncio
import logging
import signal
import tempfile
import time
from pathlib import Path

from benchmarks.chaos.cluster import NODES, Cluster
from benchmarks.chaos.deployment import Deployment
from benchmarks.chaos.faults import topics_grow
from benchmarks.rolling_restart import RATE, send_during
from benchmarks.targets import Targets
from benchmarks.texts import QUERY, RELEVANT
from rerankq import RerankClient, Result
from rerankq.logs import log_to_stderr
from rerankq_client.connection import open_producer

TARGET_S = 10
STAYS_FROZEN_S = 15


async def freeze(deployment: Deployment, client: RerankClient, node: int) -> tuple[float, float]:
    """The seconds until Kafka fenced the broker, and from then until the last delayed result."""
    cluster, fenced_at, caught_up_at = deployment.kafka, 0.0, 0.0

    async def call(_: int) -> Result:
        nonlocal caught_up_at
        sent_at, result = time.monotonic(), await client.rerank(QUERY, [RELEVANT])
        if time.monotonic() - sent_at > 1:
            caught_up_at = time.monotonic()
        return result

    async def stay_frozen() -> None:
        nonlocal fenced_at
        await cluster.until_fenced(node)
        fenced_at = time.monotonic()
        await asyncio.sleep(STAYS_FROZEN_S)

    frozen_at = time.monotonic()
    cluster.brokers[node].send_signal(signal.SIGSTOP)
    await send_during(stay_frozen(), RATE, call)
    cluster.brokers[node].send_signal(signal.SIGCONT)
    await cluster.until_in_sync()
    return fenced_at - frozen_at, max(caught_up_at - fenced_at, 0)


async def grow(deployment: Deployment) -> float:
    """The seconds until a request on an added partition reaches the model."""
    kafka, calls = deployment.config.kafka, len(deployment.server.bodies)
    await topics_grow(deployment)
    grown_at = time.monotonic()
    await asyncio.sleep(0.2)
    async with open_producer(deployment.config) as producer:
        value = b'{"query": "new", "documents": ["new"]}'
        await producer.send_and_wait(kafka.requests_topic, value, partition=kafka.partitions)
    while len(deployment.server.bodies) == calls:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return time.monotonic() - grown_at


async def main(folder: Path) -> None:
    targets = Targets()
    async with (
        Cluster(folder) as cluster,
        Deployment(cluster, workers=2) as deployment,
        RerankClient(config=deployment.config, timeout=None) as client,
    ):
        for node in NODES:
            await cluster.move_leaders(list(deployment.config.kafka.topics(bulk=False)))
            role = "the coordinator" if node == await cluster.coordinator() else "a broker"
            fencing_s, recovery_s = await freeze(deployment, client, node)
            targets.at_most(f"{role} fenced in {fencing_s:.1f} s: seconds to catch up", recovery_s, TARGET_S)
        targets.at_most("seconds to read an added partition", await grow(deployment), TARGET_S)
    targets.exit()


if __name__ == "__main__":
    log_to_stderr(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
