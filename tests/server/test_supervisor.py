"""`serve --gpus` and `--processes`, with real worker processes."""

import asyncio
import contextlib
import itertools

import orjson
import psutil

from rerankq import Config
from rerankq.dev_broker import free_port
from rerankq.server.supervisor import WorkerProcess, worker_specs
from rerankq_client.connection import open_producer
from tests.support.commands import get, read_until, run, started, total, until_ready
from tests.support.helpers import eventually
from tests.support.kafka import await_results, body


@contextlib.asynccontextmanager
async def under_load(config, ids):
    """Keeps sending requests, and yields the list of their ids."""
    sent, is_sending = [], True

    async def send(producer):
        while is_sending:
            sent.append(id := next(ids))
            await producer.send_and_wait(config.kafka.requests_topic, body(id, documents=["a"]))
            await asyncio.sleep(0.03)

    async with open_producer(config) as producer:
        sending = asyncio.create_task(send(producer))
        try:
            yield sent
        finally:
            is_sending = False
            await sending


async def answered_ids(config, expected):
    async def when_complete():
        ids = [result.id for result in await await_results(config, 1)]
        return set(ids) >= set(expected) and ids

    return await eventually(when_complete, 60)


def workers_of(supervisor):
    children = psutil.Process(supervisor.pid).children()
    return {child.environ()["CUDA_VISIBLE_DEVICES"]: child for child in children}


async def test_workers_come_and_go_under_load_and_nothing_is_lost(config, server):
    config.kafka.session_timeout_ms = 3000
    port, ids = free_port(), itertools.count()
    options = {
        "settings": {"models": {"m": server.settings()}},
        "variables": {"CUDA_VISIBLE_DEVICES": "a,b,c"},
    }

    async def until_working(worker, restarts):
        async def is_working():
            was_restarted = await total(port, "rerankq_worker_restarts_total", worker=worker) == restarts
            return was_restarted and await total(port, "rerankq_results_total", worker=worker, status="ok")

        await eventually(is_working, 120)

    async with started("serve", "--gpus", "0,2", "--http-port", port, config=config, **options) as serve:
        await until_ready(port)
        first = workers_of(serve)
        assert first.keys() == {"a", "c"}
        async with under_load(config, ids) as clean:
            await until_working("0", restarts=0)
            await until_working("2", restarts=0)
            first["a"].terminate()
            await until_working("0", restarts=1)
        assert sorted(await answered_ids(config, clean)) == clean

        async with under_load(config, ids) as rough:
            first["c"].kill()
            await read_until(serve.stderr, '"status":-9')
            assert [(await get(port, path))[0] for path in ("/healthz", "/readyz")] == [200, 503]
            await until_working("2", restarts=1)
        await answered_ids(config, rough)
        assert await total(port, "rerankq_worker_up") == 2

        last = workers_of(serve)
        serve.terminate()
        _, log = await serve.communicate()
    assert serve.returncode == 0
    assert not any(worker.is_running() for worker in last.values())
    lines = [orjson.loads(line) for line in log.splitlines()]
    assert sorted(line["worker"] for line in lines if line["event"] == "worker stopped") == ["0", "2"]


async def test_a_worker_stops_cleanly_when_its_supervisor_is_killed(config, server):
    settings = {"models": {"m": server.settings()}}
    async with started("serve", "--processes", 1, config=config, settings=settings) as serve:
        await read_until(serve.stderr, "worker ready")
        serve.kill()
        assert b"worker stopped" in await serve.stderr.read()


async def test_a_worker_that_cannot_start_is_not_restarted(config, server):
    settings = {"models": {"m": server.settings(api_key="sk-wrong")}}
    status, _, log = await run("serve", "--processes", 1, config=config, settings=settings)
    assert (status, log.count("worker started")) == (2, 1)
    assert "check api_key" in log
    assert log.endswith("rerankq: worker 0 could not start, so all are stopped\n")


async def test_a_worker_that_hangs_is_replaced(config, server, monkeypatch):
    [spec] = worker_specs(Config(kafka=config.kafka, models={"m": server.settings()}), {0: None})
    worker, stop = WorkerProcess(spec), asyncio.Event()
    monkeypatch.setattr("rerankq.server.supervisor.HTTP_TIMEOUT_S", 1)
    running = asyncio.create_task(worker.run(stop))
    await eventually(lambda: worker.is_ready, 120)
    psutil.Process((hung := worker.child.process).pid).suspend()
    monkeypatch.setattr("rerankq.server.supervisor.MAX_SILENCE_S", 1)
    await eventually(lambda: worker.restarts)
    stop.set()
    assert (hung.returncode, await running) == (-9, True)
