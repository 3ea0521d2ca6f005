"""A worker whose broker is down, moves or misleads it: a real broker behind a proxy."""

import asyncio
import ssl

import pytest
import trustme

from rerankq.dev_broker import HOST, free_port
from rerankq.kafka.worker import Worker
from rerankq_client.connection import open_admin
from tests.support.commands import get, read_until, started, until_ready
from tests.support.helpers import eventually
from tests.support.kafka import (
    GatedRanker,
    await_commit,
    await_results,
    body,
    committed,
    ids,
    produce,
    running_worker,
)


async def test_a_coordinator_that_moves_during_a_rebalance_replays_nothing(config, proxied, proxy):
    await produce(config, *map(body, range(5)), partition=0)
    async with running_worker(config, GatedRanker()):
        await await_commit(config, 5)
    proxy.offset_fetches_to_fail = 6
    async with running_worker(proxied, ranker := GatedRanker()):
        await produce(config, body(5), partition=0)
        await await_commit(config, 6)
    assert (ranker.seen, proxy.offset_fetches_to_fail) == ([5], 0)


async def test_a_worker_leaves_its_group_even_if_the_coordinator_moves(config, proxied, proxy):
    proxied.kafka.session_timeout_ms = 300_000
    async with running_worker(proxied, GatedRanker()):
        proxy.leaves_to_fail = 6
    async with open_admin(config) as admin:
        [description] = await admin.describe_consumer_groups([config.kafka.group_id])
    [group] = description.to_object()["groups"]
    assert (group["members"], proxy.leaves_to_fail) == ([], 0)


async def test_an_expelled_worker_does_not_commit_over_its_successor(config, proxied, proxy):
    proxied.kafka.session_timeout_ms = 1000
    await produce(config, body(0), partition=0)
    async with running_worker(proxied, sleeper := GatedRanker()):
        await await_commit(config, 1)
        proxy.is_flowing.clear()
        async with running_worker(config, successor := GatedRanker()):
            successor.gates[1].set()
            await produce(config, body(1, "slow"), partition=0)
            await await_commit(config, 2)
        proxy.is_flowing.set()
        await asyncio.sleep(0.2)
        offsets = []
        for _ in range(10):
            offsets.append((await committed(config)).offset)
            await asyncio.sleep(0.1)
        await produce(config, body(2), partition=0)
        await await_commit(config, 3)
    assert (set(offsets), sleeper.seen[-1]) == ({2}, 2)


async def test_a_broker_that_moves_behind_its_bootstrap_address_is_found(config, proxied, proxy):
    async with running_worker(proxied, GatedRanker()):
        await proxy.move()
        await produce(config, body(0))
        assert ids(await await_results(config, 1, seconds=20)) == [0]


async def test_an_outage_is_logged_once_and_so_is_its_end(proxied, proxy, caplog):
    caplog.set_level("INFO")
    async with running_worker(proxied, GatedRanker()):
        await proxy.stop()
        await eventually(lambda: "Kafka is unreachable" in caplog.text, 10)
        await proxy.start()
        await eventually(lambda: "Kafka is reachable again" in caplog.text)
    assert caplog.text.count("Kafka is unreachable") == 1


@pytest.mark.parametrize("ends_tls", [False, True])
async def test_a_load_balancer_with_no_broker_is_an_outage_and_the_wait_can_be_stopped(
    config, caplog, tmp_path, ends_tls
):
    ca, tls = trustme.CA(), None
    if ends_tls:
        ca.issue_cert(HOST).configure_cert(tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        ca.cert_pem.write_to_path(tmp_path / "ca.pem")
        config.kafka.security_protocol, config.kafka.ssl_ca_file = "SSL", tmp_path / "ca.pem"
    async with await asyncio.start_server(
        lambda _, writer: writer.close(), HOST, port := free_port(), ssl=tls
    ):
        config.kafka.bootstrap_servers = f"{HOST}:{port}"
        running = asyncio.create_task(Worker(config).run(GatedRanker(), stop := asyncio.Event()))
        await eventually(lambda: "Kafka is unreachable" in caplog.text or running.done())
        stop.set()
        await running


async def test_supervised_workers_wait_for_kafka_at_start_up(proxied, proxy, server):
    await proxy.stop()
    settings, port = {"models": {"judge": server.settings()}}, free_port()
    async with started(
        "serve", "--processes", 1, "--http-port", port, config=proxied, settings=settings
    ) as serve:
        await read_until(serve.stderr, "Kafka is unreachable")
        assert [(await get(port, path))[0] for path in ("/healthz", "/readyz")] == [200, 503]
        await proxy.start()
        await until_ready(port)
        serve.terminate()
        assert await serve.wait() == 0
