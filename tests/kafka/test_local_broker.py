import asyncio
import os
import socket
import sys

import psutil
import pytest

from rerankq import Config
from rerankq.errors import BrokerError
from rerankq.kafka.local import jars
from rerankq.kafka.local.broker import LocalBroker
from tests.support.helpers import eventually
from tests.support.kafka import produce, records_in

SMALL_JAR = next(jar for jar in jars.pinned_jars() if "slf4j-simple" in jar.coordinates)


@pytest.fixture
def no_java_or_maven(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("JAVA_HOME", raising=False)


@pytest.mark.usefixtures("no_java_or_maven")
async def test_it_needs_no_java_and_resumes_from_its_folder(tmp_path):
    async with LocalBroker(tmp_path) as broker:
        await produce(Config(kafka={"bootstrap_servers": broker.bootstrap_servers, "partitions": 1}), b"kept")
    async with LocalBroker(tmp_path) as broker:
        config = Config(kafka={"bootstrap_servers": broker.bootstrap_servers})
        assert [record.value for record in await records_in(config, "rerank.requests")] == [b"kept"]


async def test_the_jvm_does_not_outlive_a_command_that_is_killed(tmp_path):
    # Marks the storage as formatted, and the pipe then holds the JVM in its start-up for good.
    (tmp_path / "data").mkdir()
    os.mkfifo(tmp_path / "data" / "meta.properties")
    command = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "rerankq", "broker", "--port=0", f"--dir={tmp_path}"
    )
    children = await eventually(lambda: len(found := psutil.Process(command.pid).children()) == 2 and found)
    command.kill()
    await command.wait()

    def has_ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await eventually(lambda: all(map(has_ended, children)))


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(BrokerError, match="cannot listen"):
        LocalBroker(tmp_path, server.getsockname()[1])


@pytest.mark.usefixtures("no_java_or_maven")
def test_a_damaged_jar_is_fetched_again_and_an_intact_one_is_not(tmp_path, capsys):
    (tmp_path / SMALL_JAR.filename).write_bytes(b"half a download")
    [path] = jars.fetch([SMALL_JAR], tmp_path)
    assert SMALL_JAR.is_intact(path)
    assert "Fetching Apache Kafka" in capsys.readouterr().err
    jars.fetch([SMALL_JAR], tmp_path)
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("no_java_or_maven")
def test_a_jar_with_another_checksum_is_refused(tmp_path):
    with pytest.raises(BrokerError, match="SHA-256"):
        jars.fetch([jars.Jar(SMALL_JAR.coordinates, "0" * 64)], tmp_path)
    assert list(tmp_path.iterdir()) == []
