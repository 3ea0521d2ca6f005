"""`Reranker` and the clients change nothing in the program that uses them."""

import sys

import orjson
import pytest

from benchmarks.harness import environment
from tests.support.programs import output_of

PROGRAM = """
import asyncio, gc, logging, os, signal, sys
from concurrent.futures import ThreadPoolExecutor

import orjson, torch
from aiokafka.consumer import fetcher

from rerankq import Reranker, RerankClient


def note_mallopt(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] == "mallopt":
        mallopt_calls.append(arguments)


def state():
    with ThreadPoolExecutor() as pool:
        threads = pool.submit(torch.get_num_threads).result()
    return {
        "switch interval": sys.getswitchinterval(),
        "collector": [gc.get_threshold(), gc.get_freeze_count()],
        "torch threads": [threads, torch.get_num_threads()],
        "aiokafka": id(fetcher.MemoryRecords),
        "log handlers": len(logging.root.handlers),
        "signals": repr(signal.getsignal(signal.SIGTERM)),
        "mallopt": len(mallopt_calls),
    }


async def main():
    torch.set_num_threads(2)
    before = state()
    os.environ["OMP_NUM_THREADS"] = "1"  # Fewer cores than torch would use, as under a CPU quota.
    async with Reranker(tune_process=sys.argv[1] == "tuned") as reranker, RerankClient() as client:
        assert (await reranker.rerank("q", ["a"])).status == "ok"
        assert (await client.rerank("q", ["a"], deadline_ms=50)).status == "fallback"
        print(orjson.dumps([name for name, value in state().items() if value != before[name]]).decode())


mallopt_calls = []
sys.addaudithook(note_mallopt)
asyncio.run(main())
"""


@pytest.mark.parametrize(("tuning", "changed"), [("default", []), ("tuned", ["mallopt"])])
async def test_only_tune_process_changes_the_process(config, tiny, tuning, changed):
    # ModernBERT runs on the packed engine, which has streams and wants malloc tuned.
    env = environment({"kafka": config.kafka.model_dump(), "models": {"m": tiny.settings("modernbert")}})
    assert orjson.loads(await output_of(sys.executable, "-c", PROGRAM, tuning, env=env)) == changed
