import asyncio
import hashlib
import os
import socket
import sys

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rerankq import Config
from rerankq.dev_broker import Jar, LocalBroker, fetch_jars, pinned_jars
from rerankq_client.errors import BrokerError
from tests.support.helpers import eventually
from tests.support.kafka import produce, records_in

SMALL_JAR = next(jar for jar in pinned_jars() if "slf4j-simple" in jar.coordinates)


@pytest.fixture
def no_java(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("JAVA_HOME", raising=False)


@pytest.mark.usefixtures("no_java")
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


def test_a_damaged_jar_is_fetched_again_and_an_intact_one_is_not(tmp_path, capsys):
    (tmp_path / SMALL_JAR.filename).write_bytes(b"half a download")
    [path] = fetch_jars([SMALL_JAR], tmp_path)
    assert SMALL_JAR.is_intact(path)
    assert "Fetching Apache Kafka" in capsys.readouterr().err
    fetch_jars([SMALL_JAR], tmp_path)
    assert capsys.readouterr().err == ""


def test_a_jar_with_another_checksum_is_refused(tmp_path):
    with pytest.raises(BrokerError, match="SHA-256"):
        fetch_jars([Jar(SMALL_JAR.coordinates, "0" * 64)], tmp_path)
    assert list(tmp_path.iterdir()) == []


async def test_the_mirror_in_the_users_maven_settings_is_used(tmp_path, monkeypatch):
    jar, asked = Jar("org.example:tool:1.0", hashlib.sha256(b"a jar").hexdigest()), []

    async def serve(request):
        asked.append(request.path)
        return web.Response(body=b"a jar")

    async with RawTestServer(serve) as mirror:
        (tmp_path / ".m2").mkdir()
        (tmp_path / ".m2" / "settings.xml").write_text(
            f'<settings xmlns="urn:maven"><mirrors><mirror><url>{mirror.make_url("/maven/")}</url></mirror>'
            "</mirrors></settings>"
        )
        monkeypatch.setenv("HOME", str(tmp_path))
        [path] = await asyncio.to_thread(fetch_jars, [jar], tmp_path / "jars")
    assert (path.read_bytes(), asked[0]) == (b"a jar", "/maven/org/example/tool/1.0/tool-1.0.jar")
