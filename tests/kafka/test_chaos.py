"""The short chaos run: each fault once. `python -m benchmarks.chaos` is the long one."""

import asyncio
import random

import pytest

from benchmarks.chaos.deployment import SLOW, Deployment, judge
from benchmarks.chaos.faults import CLEAN, ROUGH, redis_dies, sigkill
from benchmarks.chaos.run import SHORT_SESSION, run
from rerankq.dev_broker import LocalBroker
from tests.support.programs import needs

pytestmark = needs("redis-server")


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    broker = LocalBroker(tmp_path_factory.mktemp("chaos"))
    asyncio.run(broker.start())
    yield broker
    broker.kill()


async def test_clean_faults_lose_and_repeat_nothing(broker):
    async with Deployment(broker) as deployment:
        report = await run(deployment, list(CLEAN), 500, random.Random(0))
    assert (report.acknowledged, report.violations, report.duplicates) == (500, 0, 0), report
    assert report.degraded, "no request met the dead model"


async def test_the_audit_fails_a_worker_that_commits_too_early(broker):
    async with Deployment(broker, ["-m", "benchmarks.chaos.hasty_worker"], **SHORT_SESSION) as deployment:
        # Slow requests hang, and the first fault leaves time for a commit before the kill.
        deployment.server.script = lambda prompt: None if SLOW in prompt else judge(prompt)
        report = await run(deployment, [redis_dies, sigkill], 500, random.Random(0))
    assert report.committed_early
    assert report.missing


async def test_rough_faults_lose_nothing(broker):
    async with Deployment(broker, **SHORT_SESSION) as deployment:
        report = await run(deployment, list(ROUGH), 1000, random.Random(0))
    assert (report.acknowledged, report.violations) == (1000, 0), report
