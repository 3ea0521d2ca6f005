"""How quickly each limit refuses under a memory cap, and what ten times the usual size costs. Needs Linux."""

import asyncio
import multiprocessing
import resource
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks.targets import Targets
from benchmarks.texts import IRRELEVANT, QUERY
from rerankq import Config, Request, Reranker
from rerankq.codecs import decode
from rerankq_client.settings import Limits

MIB = 2**20
MEMORY_CAP_BYTES = 512 * MIB
FULL = Limits().max_message_bytes - 100
HALF_EMOJI = rb"\ud83d"


def request_with(documents: bytes = b"", metadata: bytes = b"0") -> bytes:
    return b'{"query":"q","documents":[%s""],"metadata":%s}' % (documents, metadata)


def with_rank_fields(paths: bytes, documents: bytes) -> bytes:
    return b'{"query":"q","rank_fields":[%s],"documents":[%s]}' % (paths, documents)


def million_keys() -> bytes:
    return b",".join(b'"%d":0' % n for n in range(10**6))


PAST_A_LIMIT: dict[str, Callable[[], bytes]] = {
    "17 MiB": lambda: request_with(b'"%s",' % (b"x" * 17 * MIB)),
    "10,001 documents": lambda: request_with(b'"%s",' % (b"x" * 1000) * 10_000),
    "16 MiB of two-letter documents": lambda: request_with(b'"ab",' * (FULL // 5)),
    "16 MiB of empty objects": lambda: request_with(b"{}," * (FULL // 3)),
    "nested 65 deep": lambda: request_with(metadata=b"[" * 64 + b"]" * 64),
    "16 MiB of opening brackets": lambda: request_with(metadata=b"[" * FULL),
    "16 MiB of lists nested 65 deep": lambda: request_with(
        metadata=b"[%s0]" % ((b"[" * 63 + b"]" * 63 + b",") * (FULL // 127))
    ),
    "16 MiB of brackets, in strings and out": lambda: request_with(
        metadata=b"[%s0]" % (b'"[[",[],' * (FULL // 8))
    ),
    "a million unknown fields": lambda: b"{%s}" % million_keys(),
    "16 MiB of numbers, the last NaN": lambda: request_with(metadata=b"[%sNaN]" % (b"0," * (FULL // 2))),
    "16 MiB of two-letter documents, and half an emoji": lambda: request_with(
        b'"ab",' * (FULL // 5) + b'"%s",' % HALF_EMOJI
    ),
    "a million unknown fields, and half an emoji": lambda: b'{%s,"a":"%s"}' % (million_keys(), HALF_EMOJI),
    "a text of 16 MiB of numbers": lambda: request_with(b'{"text":[%s0]},' % (b"0," * (FULL // 2))),
    "a path through 16 MiB of numbers": lambda: with_rank_fields(
        b'"a.b"', b'{"a":[%s0]}' % (b"0," * (FULL // 2))
    ),
    "a path among a million keys": lambda: with_rank_fields(b'"a.b"', b"{%s}" % million_keys()),
    "16 MiB of rank_fields": lambda: with_rank_fields(b"0," * (FULL // 2) + b"0", b""),
}
WITHIN_THE_LIMITS: dict[str, Callable[[], bytes]] = {
    "16 MiB of half emoji": lambda: request_with(b'"%s",' % (HALF_EMOJI * (FULL // 6))),
    "16 MiB of half emoji among letters": lambda: request_with(
        b'"%s",' % ((b"ab" + HALF_EMOJI) * (FULL // 8))
    ),
    "16 MiB of backslashes, and half an emoji": lambda: request_with(
        b'"%s%s",' % (rb"\\" * (FULL // 2), HALF_EMOJI)
    ),
    "64 paths of 250 dots in 10,000 documents": lambda: with_rank_fields(
        b",".join(b'"%d%s"' % (n, b"." * 250) for n in range(64)), b"{}," * 9999 + b'""'
    ),
}
HOSTILE = PAST_A_LIMIT | WITHIN_THE_LIMITS

USUAL = {"documents": 30, "document_repeats": 5, "query_repeats": 1}


def decode_capped(name: str) -> tuple[str, float]:
    raw = HOSTILE[name]()
    cap = psutil.Process().memory_info().vms + MEMORY_CAP_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    started = time.perf_counter()
    decoded = decode(raw, 0, Limits())
    seconds = time.perf_counter() - started
    assert isinstance(decoded, Request) == (name in WITHIN_THE_LIMITS), name
    return (
        f"accept {name}" if name in WITHIN_THE_LIMITS else f"refuse {name} as {decoded.error.code}",
        seconds,
    )


async def cost(
    reranker: Reranker, documents: int, document_repeats: int, query_repeats: int
) -> tuple[float, int]:
    """CPU seconds, and the peak of Python's and NumPy's heaps. A model's memory goes by its batch size."""
    texts = [f"{number} {IRRELEVANT * document_repeats}" for number in range(documents)]
    raw = Request(query=f"{QUERY} " * query_repeats, documents=texts).to_json()

    async def answer() -> float:
        started = time.process_time()
        result = await reranker.submit(decode(raw, 0, Limits()))
        result.to_json()
        assert result.status == "ok", result
        return time.process_time() - started

    seconds = min([await answer() for _ in range(3)])
    tracemalloc.start()
    await answer()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak


async def scaling(targets: Targets) -> None:
    config = Config(cache={"enabled": False}, models={"default": {"cached_words": 0}})
    async with Reranker(config) as reranker:
        usual = await cost(reranker, **USUAL)
        for size in USUAL:
            tenfold = await cost(reranker, **USUAL | {size: 10 * USUAL[size]})
            for what, large, small in zip(("time", "memory"), tenfold, usual, strict=True):
                targets.at_most(f"{what} for ten times the {size}, over the usual", large / small, 12)


def main() -> None:
    targets = Targets()
    for name in HOSTILE:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as capped:
            outcome, seconds = capped.submit(decode_capped, name).result()
        targets.at_most(f"seconds to {outcome}", seconds, 1)
    asyncio.run(scaling(targets))
    targets.exit()


if __name__ == "__main__":
    main()
