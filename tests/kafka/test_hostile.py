"""Awkward requests and failing devices, with a real model behind a real broker."""

import pytest

from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq import Reranker
from rerankq.dev_broker import free_port
from rerankq.kafka.offsets import Commit, CommitMetadata
from tests.support.commands import get, started
from tests.support.helpers import order
from tests.support.kafka import await_commit, await_results, body, committed, ids, produce, running_worker

WORDS = " platform" * 100_000
UNBROKEN = "x" * 2**20

WITH_A_FRAGILE_DEVICE = """
import threading
from rerankq import Config
from rerankq.cli.app import main
from rerankq.cli.process import run_service
from rerankq.server.app import WorkerService
from benchmarks.interception import Interceptor

def lost(*_):
    raise RuntimeError("CUDA error: unspecified launch failure")

def stuck(*_):
    threading.Event().wait()

def fail_on_seven(run, prompts):
    if len(prompts) == 7:
        interceptor.around = {fault}
        {fault}()
    return run(prompts)

interceptor = Interceptor()
interceptor.around = fail_on_seven
main(lambda: run_service(WorkerService(Config(), interceptor.engines).run))
"""


async def test_awkward_requests_are_ranked_rightly_beside_each_other(config):
    twins = [{"id": 1, "text": text} for text in (IRRELEVANT, RELEVANT, RELEVANT)]
    cases = {
        "a huge query": (QUERY + " " * 300 + RELEVANT * 7000, [IRRELEVANT, RELEVANT], [1, 0]),
        "a huge document": (QUERY, [WORDS, RELEVANT + WORDS], [1, 0]),
        "no space in a megabyte": (QUERY, [UNBROKEN, RELEVANT], [1, 0]),
        "nor in the query": (f"{QUERY} {UNBROKEN}", [IRRELEVANT, RELEVANT], [1, 0]),
        "the same id and text": (QUERY, twins, [1, 2, 0]),
        "control characters": (QUERY, ["\0\x1b\u202e\ufffd", None, RELEVANT], [2, 0, 1]),
        "no documents": (QUERY, [], []),
    }
    requests = [
        body("same", query, documents=pool, metadata=name) for name, (query, pool, _) in cases.items()
    ]
    await produce(config, *requests)
    async with Reranker(config) as reranker, running_worker(config, reranker):
        results = await await_results(config, len(cases))
    assert {result.metadata: (result.status, order(result)) for result in results} == {
        name: ("ok", expected) for name, (*_, expected) in cases.items()
    }


@pytest.mark.parametrize(("fault", "cause"), [("lost", "launch failure"), ("stuck", "still running")])
async def test_a_failed_device_ends_the_worker_and_commits_only_what_was_answered(config, tiny, fault, cause):
    port, model = free_port(), tiny.settings("bert", timeout_seconds=3)
    program = ("-c", WITH_A_FRAGILE_DEVICE.format(fault=fault))
    await produce(config, body("before"), partition=0)
    settings = {"models": {"m": model}, "worker": {"http_port": port}}
    async with started(config=config, settings=settings, program=program) as serve:
        await await_results(config, 1, seconds=120)
        await await_commit(config, 1)
        assert (await get(port, "/healthz"))[0] == 200
        await produce(config, body("poison", documents=list("tuvwxyz")), partition=0)
        _, log = await serve.communicate()
    commit = await committed(config)
    assert (serve.returncode, cause in log.decode().splitlines()[-1]) == (3, True), log
    assert (commit.offset, CommitMetadata.read(Commit(*commit)).held) == (1, True)
    assert ids(await await_results(config, 1)) == ["before"]
