"""Awkward requests and failing devices, with a real model behind a real broker."""

import pytest

from rerankq import Reranker
from rerankq.kafka.committing.notes import Checkpoint, Note
from rerankq.kafka.local.broker import free_port
from tests.support.commands import get, started
from tests.support.helpers import order
from tests.support.kafka import await_commit, await_results, body, committed, ids, produce, running_worker
from tests.support.texts import IRRELEVANT, QUERY, RELEVANT

WORDS = " platform" * 100_000
UNBROKEN = "x" * 2**20

WITH_A_FRAGILE_DEVICE = """
import threading
from rerankq.cli.app import main
from rerankq.engines import registry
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
interceptor.around, registry.ENGINES = fail_on_seven, interceptor.engines
main()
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
    options = {"config": config, "settings": {"models": {"m": model}}, "program": program}
    async with started("serve", "--http-port", port, **options) as serve:
        await await_results(config, 1, seconds=120)
        await await_commit(config, 1)
        assert (await get(port, "/healthz"))[0] == 200
        await produce(config, body("killer", documents=list("tuvwxyz")), partition=0)
        _, log = await serve.communicate()
    commit = await committed(config)
    assert (serve.returncode, cause in log.decode().splitlines()[-1]) == (3, True), log
    assert (commit.offset, Note.read(Checkpoint(*commit)).held) == (1, True)
    assert ids(await await_results(config, 1)) == ["before"]
