"""How one worker process starts and ends."""

import asyncio

import orjson
import pytest

from benchmarks.servers import KEY
from rerankq import Config, RerankClient, Reranker
from rerankq.dev_broker import free_port
from rerankq.scheduler.types import DeviceError
from rerankq.server.app import WorkerService
from tests.support.commands import get, read_until, run, started, until_ready
from tests.support.helpers import eventually
from tests.support.kafka import body, committed, produce

WITH_A_STUCK_DEVICE = """
import threading
from rerankq.cli.app import main
from rerankq.scheduler.types import DeviceError
from rerankq.reranker import Reranker

async def submit(*_, **__):
    threading.Thread(target=threading.Event().wait, daemon=False).start()
    raise DeviceError("the device is stuck")

Reranker.submit = submit
main()
"""

WITH_A_SLOW_DOWNLOAD = """
import asyncio, threading
from rerankq.cli.app import main
from rerankq.reranker import Reranker

async def load(_):
    print("loading", flush=True)
    await asyncio.to_thread(threading.Event().wait)

Reranker.__aenter__ = load
main()
"""


@pytest.mark.parametrize("command", [["serve"], ["rank", "-"]])
async def test_a_stuck_device_ends_the_process_and_its_request_stays_unanswered(command, config, server):
    await produce(config, body(1), partition=0)
    options = {"settings": {"models": {"m": server.settings()}}, "program": ("-c", WITH_A_STUCK_DEVICE)}
    status, stdout, log = await run(*command, stdin=b"\n".join([body(1)] * 3), config=config, **options)
    assert (status, stdout, log.splitlines()[-1]) == (3, "", "rerankq: the device is stuck")
    assert "Traceback" not in log
    assert not (commit := await committed(config)) or commit.offset <= 0


async def test_a_lost_device_fails_both_probes(config, server, monkeypatch):
    lost, probed = asyncio.Event(), asyncio.Event()

    async def watch(_):
        await lost.wait()
        raise DeviceError("lost")

    async def close_slowly(reranker, *_, close=Reranker.__aexit__):
        await probed.wait()
        await close(reranker)

    monkeypatch.setattr(Reranker, "watch", watch)
    monkeypatch.setattr(Reranker, "__aexit__", close_slowly)
    port = free_port()
    service = WorkerService(
        Config(kafka=config.kafka, models={"m": server.settings()}, worker={"http_port": port})
    )
    running = asyncio.create_task(service.run(asyncio.Event()))
    await until_ready(port)
    lost.set()
    await eventually(lambda: not service.is_healthy)
    assert [(await get(port, path))[0] for path in ("/healthz", "/readyz")] == [503, 503]
    probed.set()
    with pytest.RaisesGroup(DeviceError):
        await running


async def test_a_signal_does_not_wait_for_a_model_to_load(config):
    async with started("serve", config=config, program=("-c", WITH_A_SLOW_DOWNLOAD)) as serve:
        await read_until(serve.stdout, "loading")
        serve.terminate()
        assert await serve.wait() == 0


@pytest.mark.parametrize(("level", "options"), [("DEBUG", []), ("error", ["--processes", 1])])
async def test_a_worker_starts_while_its_model_is_down_and_logs_at_its_level(level, options, config, server):
    await server.stop()
    port = free_port()
    given = {
        "settings": {"models": {"m": server.settings(max_retries=1)}},
        "variables": {"RERANKQ_MONITORING__LOG_LEVEL": level},
    }
    async with (
        started("serve", "--http-port", port, *options, config=config, **given) as serve,
        RerankClient(config=config) as client,
    ):
        await until_ready(port)
        assert (await client.rerank("private", ["private"])).reason == "model_error"
        await server.start()

        async def is_ok():
            return (await client.rerank("private", ["private"])).status == "ok"

        await eventually(is_ok)
        serve.terminate()
        log = (await serve.communicate())[1].decode()
    levels = {orjson.loads(line)["level"] for line in log.splitlines()}
    assert levels >= {"debug", "info"} if level == "DEBUG" else levels == {"error"}
    assert log.count("a model's server is unavailable") == 1
    assert "private" not in log
    assert KEY not in log
