"""The commands, as real processes."""

import asyncio

import orjson
import pytest

from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq.dev_broker import free_port, has_brokers
from tests.support.commands import (
    assert_nothing_is_left_of,
    get,
    read_until,
    run,
    started,
    total,
    until_ready,
)
from tests.support.helpers import eventually
from tests.support.kafka import await_results, body, produce

GOOD = orjson.dumps({"query": QUERY, "documents": [IRRELEVANT, RELEVANT]})


def summary(stdout):
    results = [orjson.loads(line) for line in stdout.splitlines()]
    return [(r["id"], r["status"], [ranked["index"] for ranked in r["results"]]) for r in results]


async def test_demo():
    status, stdout, stderr = await run("demo")
    assert status == 0, stderr
    first_row = next(line for line in stdout.splitlines() if line.startswith("│"))
    assert [cell.strip() for cell in first_row.split("│")[1:3]] == ["4", "1"]


async def test_an_interrupted_demo_leaves_no_process():
    async with started("demo") as demo:
        await read_until(demo.stderr, "Starting a worker")
        demo.terminate()
        assert await demo.wait() == 130
        assert_nothing_is_left_of(demo)


async def test_broker(tmp_path):
    port = free_port()
    async with started("broker", "--port", port, "--dir", tmp_path) as broker:
        await read_until(broker.stdout, f"ready at 127.0.0.1:{port}")
        assert await has_brokers(f"127.0.0.1:{port}")
        broker.terminate()
        assert await broker.wait() == 0
        assert_nothing_is_left_of(broker)


async def test_rank_streams_results_in_order_and_goes_on_past_a_bad_line():
    async with started("rank", "-") as rank:
        rank.stdin.write(GOOD + b"\n")
        first = await rank.stdout.readline()
        rest, _ = await rank.communicate(b"nonsense\n" + GOOD)
    assert summary((first + rest).decode()) == [(1, "ok", [1, 0]), (2, "error", []), (3, "ok", [1, 0])]
    assert rank.returncode == 1


async def test_serve_and_send(config, tmp_path):
    (file := tmp_path / "requests.jsonl").write_bytes(b"\n".join([GOOD] * 100))
    port = free_port()
    every_result = {"monitoring": {"result_logs_per_second": 300}}
    async with started("serve", "--http-port", port, config=config, settings=every_result) as serve:
        await read_until(serve.stderr, "created topic")
        assert [(await get(port, path))[0] for path in ("/healthz", "/readyz")] == [200, 503]
        await until_ready(port)
        sends = await asyncio.gather(
            *(run("send", file, *flags, config=config) for flags in ([], [], ["--bulk"]))
        )

        async def all_are_counted():
            return await total(port, "rerankq_results_total", status="ok") == 300

        await eventually(all_are_counted)
        serve.terminate()
        _, log = await serve.communicate()
    for status, stdout, _ in sends:
        assert (status, summary(stdout)) == (0, [(line, "ok", [1, 0]) for line in range(1, 101)])
    assert serve.returncode == 0
    assert b"turtle" not in log
    lines = [orjson.loads(line) for line in log.splitlines()]
    assert 1 in [line["request_id"] for line in lines if line["event"] == "answered"]
    assert lines[-1]["event"] == "worker stopped"


async def test_sigterm_in_mid_backlog_loses_and_repeats_nothing(config):
    # Every tenth request is slow, so others finish beyond it.
    slow = [f"{number} {RELEVANT}" for number in range(300)]
    requests = [body(n, f"{QUERY} {n}", documents=[RELEVANT] if n % 10 else slow) for n in range(60)]
    await produce(config, *requests)
    async with started("serve", config=config) as first:
        await await_results(config, 1)
        first.terminate()
        assert await first.wait() == 0
    assert len(await await_results(config, 1)) < len(requests)
    async with started("serve", config=config) as second:
        await await_results(config, len(requests))
        second.terminate()
        await second.wait()
    assert sorted(result.id for result in await await_results(config, 1)) == list(range(len(requests)))


async def test_send_with_no_worker_says_so_and_prints_the_first_stage_order(config):
    status, stdout, stderr = await run("send", "-", "--timeout", 0.3, stdin=GOOD, config=config)
    assert (status, summary(stdout)) == (1, [(1, "fallback", [0, 1])])
    assert "is a worker serving" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rank", "absent.jsonl"], "cannot read absent.jsonl"),
        (["rank", "-", "--config", "absent.toml"], "cannot read absent.toml"),
        (["send", "-", "--bootstrap-servers", f"127.0.0.1:{free_port()}"], "cannot reach Kafka"),
        (["serve", "--bootstrap-servers", "localhost:port"], "host:port"),
        (["serve", "--gpus", "all", "--processes", "2"], "does not go with --processes"),
        (["load", "-", "--rate", "1"], "there are no requests in -"),
    ],
)
async def test_a_failure_is_one_line(arguments, message):
    status, stdout, stderr = await run(*arguments)
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert message in stderr
