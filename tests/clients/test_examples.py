"""The programs in examples/, as they are, against a real worker on the default topics."""

import os
import sys
from pathlib import Path

import pytest

from rerankq import Config, Reranker, Result
from rerankq.dev_broker import fetch_jars, pinned_jars
from tests.support.helpers import order
from tests.support.kafka import running_worker
from tests.support.programs import needs, output_of

EXAMPLES = Path(__file__).parents[2] / "examples"


def java():
    classpath = os.pathsep.join(map(str, fetch_jars(pinned_jars())))
    return ["java", "-XX:TieredStopAtLevel=1", "-cp", classpath, EXAMPLES / "Rerank.java"]


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(lambda: [sys.executable, EXAMPLES / "plain_aiokafka.py"], id="aiokafka"),
        pytest.param(lambda: [EXAMPLES / "kcat.sh"], id="kcat", marks=needs("kcat")),
        pytest.param(java, id="java", marks=needs("javac")),
    ],
)
async def test_an_example_prints_its_result(command, servers):
    config = Config(kafka={"bootstrap_servers": servers, "partitions": 2})
    async with Reranker(config) as reranker, running_worker(config, reranker):
        result = Result.model_validate_json(await output_of(*command(), servers))
    assert (result.status, order(result)) == ("ok", [1])
