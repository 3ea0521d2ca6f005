import asyncio

import pytest
import torch
from hypothesis import settings

from benchmarks.harness import own_topics
from benchmarks.interception import Interceptor
from benchmarks.servers import ScriptedServer
from rerankq import Config, logs
from rerankq.dev_broker import LocalBroker
from tests.support.proxy import KafkaProxy
from tests.support.tiny_models import TinyModels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """The address of a real Apache Kafka, shared by all tests."""
    broker = asyncio.run(LocalBroker(tmp_path_factory.mktemp("kafka")).__aenter__())
    yield broker.bootstrap_servers
    broker.kill()


@pytest.fixture
def config(servers):
    """Settings with topics and a group that belong to one test."""
    return Config(kafka=own_topics(servers, partitions=2), worker={"drain_ms": 2000})


@pytest.fixture(autouse=True)
def _forget_throttled_logs():
    logs._logged_lately.clear()


@pytest.fixture
async def proxy(servers):
    async with KafkaProxy(servers) as proxy:
        yield proxy


@pytest.fixture
def proxied(config, proxy):
    """The same settings, for a worker or a client that reaches Kafka through `proxy`."""
    return Config.load(config, bootstrap_servers=proxy.bootstrap_servers)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture
def interceptor():
    """Give its `engines` to a `Reranker`."""
    return Interceptor()


@pytest.fixture
async def server():
    """A remote model, with which a worker process starts quickly, since it does not import torch."""
    async with ScriptedServer() as server:
        yield server
