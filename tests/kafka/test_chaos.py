"""The short chaos run: each fault once. `python -m benchmarks.chaos` is the long one."""

import asyncio
import signal

import pytest

from benchmarks.chaos.audit import auditing
from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.deployment import SLOW, Deployment, judge
from benchmarks.chaos.faults import CLEAN, ROUGH, Fault, redis_dies, sigkill
from benchmarks.chaos.run import SHORT_SESSION, ChaosRun
from benchmarks.harness import own_topics
from rerankq import Config, RerankClient
from tests.support.kafka import GatedRanker, commit, ids, produce, running_worker
from tests.support.programs import needs

pytestmark = needs("redis-server")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = asyncio.run(Cluster(tmp_path_factory.mktemp("chaos"), fence_s=4).__aenter__())
    yield cluster
    asyncio.run(cluster.__aexit__())


async def test_clean_faults_lose_and_repeat_nothing(cluster):
    async with Deployment(cluster, workers=2) as deployment:
        report = await ChaosRun(deployment, CLEAN, 500).run()
    assert (report.acknowledged, report.violations, report.duplicates) == (800, 0, 0), report
    assert report.degraded, "no request met the dead model"


async def test_the_audit_fails_a_worker_that_commits_too_early(cluster):
    async with Deployment(cluster, ["-m", "benchmarks.chaos.hasty_worker"], **SHORT_SESSION) as deployment:
        # Slow requests hang, and the first fault leaves time for a commit before the kill.
        deployment.server.script = lambda prompt: None if SLOW in prompt else judge(prompt)
        report = await ChaosRun(deployment, [Fault(redis_dies, 2), Fault(sigkill, 2)], 500).run()
    assert report.committed_early
    assert report.missing


async def test_the_audit_sees_a_commit_that_goes_backwards_for_a_moment(cluster):
    await produce(config := Config(kafka=own_topics(cluster.bootstrap_servers, partitions=1)), b"", b"")
    async with auditing(config) as audit:
        for offset in 2, 0, 2:
            await commit(config, config.kafka.requests_topic, offset)
        assert (await audit.settled()).committed_backwards == 1


async def test_rough_faults_lose_nothing(cluster):
    async with Deployment(cluster, workers=2, **SHORT_SESSION) as deployment:
        report = await ChaosRun(deployment, ROUGH, 1000).run()
    assert (report.acknowledged, report.violations) == (2000, 0), report


async def test_requests_are_answered_while_the_coordinator_stays_frozen(cluster):
    config = Config(kafka=own_topics(cluster.bootstrap_servers, partitions=6))
    async with running_worker(config, GatedRanker()), RerankClient(config=config, timeout=30) as client:
        frozen = cluster.brokers[await cluster.coordinator()]
        frozen.send_signal(signal.SIGSTOP)
        try:
            results = await asyncio.gather(*(client.rerank("q", ["a"], id=number) for number in range(60)))
        finally:
            frozen.send_signal(signal.SIGCONT)
    assert ids(results) == list(range(60))
