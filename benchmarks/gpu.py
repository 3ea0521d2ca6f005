"""The GPU targets, text in and results out, with no network and no broker. `--toy` runs it all on a CPU."""

import argparse
import asyncio
import gc
import logging
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks import shapes
from benchmarks.measures import flops_per_token, logits_of, pairs_of, peak_flops
from benchmarks.peers.loops import SentenceTransformers, TextbookLoop
from benchmarks.peers.tuning import best_setting
from benchmarks.targets import Targets, percentile
from rerankq import Config, Request, Reranker
from rerankq.concurrency import for_each
from rerankq.logs import log_to_stderr

SMALL, LARGE, LLM = shapes.SHAPES
SHARED_TOKENS, PAIR_TOKENS = 80, 330
IN_FLIGHT, ROUNDS = 64, 3
SPEED_UPS = {SMALL: 3, LARGE: 2, LLM: 3}
CASCADE_RATE = 30


@dataclass
class GpuBenchmark:
    checkpoints: dict[str, str]
    device: str
    requests: int
    peak_flops: float
    targets: Targets

    def make_requests(self, count: int, documents: int) -> list[Request]:
        """In the LLM's prompt, each has the wanted shared tokens, and passages of the wanted mean length."""
        chance, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(self.checkpoints[LLM])
        head, ending = shapes.QWEN3_PROMPT.replace(" {query}", "").split(" {document}")
        query_words = max(SHARED_TOKENS - len(tokenizer.encode(head)), 1)
        mean = PAIR_TOKENS - SHARED_TOKENS - len(tokenizer.encode(ending))
        return [
            Request(
                query=shapes.text(chance, query_words),
                documents=[
                    shapes.text(chance, chance.randint(mean - 100, mean + 100)) for _ in range(documents)
                ],
            )
            for _ in range(count)
        ]

    def reranker(self, precision: str, **depths: int) -> Reranker:
        common = {"device": self.device, "precision": precision, "self_check": False, "cached_words": 0}
        models = {name: {"model": self.checkpoints[name], "scripts": ["any"], **common} for name in depths}
        if LLM in models:
            models[LLM]["profile"] = "qwen3-reranker"
        stages = [{"use": name, "depth": depth, "truncation": "start"} for name, depth in depths.items()]
        return Reranker(
            Config(models=models, pipelines={"default": {"stages": stages}}, cache={"enabled": False}),
            tune_process=True,
        )

    async def throughput(self, name: str, precision: str) -> float:
        requests = self.make_requests(self.requests, 30)
        peer, pairs = self._peer(name, precision), pairs_of(requests[: max(self.requests // 8, 1)])
        ours, theirs, results, setting = [], [], {}, best_setting(peer, pairs)
        async with self.reranker(precision, **{name: 30}) as reranker:

            async def submit(place: int) -> None:
                results[place] = await reranker.submit(requests[place])

            gc.freeze()
            for _ in range(1 + ROUNDS):
                started = time.perf_counter()
                await for_each(range(len(requests)), submit, IN_FLIGHT)
                halfway = time.perf_counter()
                expected = peer.logits(pairs, setting)
                theirs.append(len(pairs) / (time.perf_counter() - halfway))
                ours.append(30 * len(requests) / (halfway - started))
        rate, peer_rate = statistics.median(ours[1:]), statistics.median(theirs[1:])
        found = [logit for place in range(len(pairs) // 30) for logit in logits_of(results[place])]
        difference = max(abs(a - b) for a, b in zip(found, expected, strict=True))
        print(f"\n{name} in {precision}: {rate:.0f} pairs/s; {type(peer).__name__} {peer_rate:.0f}")
        print(f"logits differ by {difference:.2g} at most, and vary by {statistics.stdev(expected):.2g}")
        share = (
            rate
            * self._tokens_per_pair(name, pairs)
            * flops_per_token(self.checkpoints[name])
            / self.peak_flops
        )
        print(f"{share:.0%} of the ceiling for the stock model's matrix products")
        self.targets.at_least(
            "correlation with the peer's logits", statistics.correlation(found, expected), 0.9
        )
        self.targets.at_least("speed-up", rate / peer_rate, SPEED_UPS[name])
        return rate

    async def cascade(self, precision: str) -> None:
        requests, chance = self.make_requests(2 * self.requests, 100), random.Random(0)
        async with self.reranker(precision, **{SMALL: 100, LLM: 30}) as reranker:
            await reranker.submit(requests[0])
            gc.freeze()
            calls, due = [], time.time()
            for request in requests:
                due += chance.expovariate(CASCADE_RATE)
                await asyncio.sleep(due - time.time())
                hurried = request.model_copy(update={"deadline_ms": 600})
                calls.append(asyncio.create_task(reranker.submit(hurried, sent_at=due)))
            results = await asyncio.gather(*calls)
        print(f"\n100 by {SMALL}, then 30 by {LLM}, at {CASCADE_RATE} requests/s")
        self.targets.at_most("results that are not ok", sum(result.status != "ok" for result in results), 0)
        self.targets.at_most("p99 ms", percentile((result.latency_ms.total for result in results), 99), 150)

    def _tokens_per_pair(self, name: str, pairs: list[tuple[str, str]]) -> float:
        inputs = [shapes.QWEN3_PROMPT.format(query=q, document=d) for q, d in pairs] if name == LLM else pairs
        tokens = statistics.mean(
            map(len, AutoTokenizer.from_pretrained(self.checkpoints[name])(inputs).input_ids)
        )
        print(f"{tokens:.0f} tokens a pair")
        return tokens

    def _peer(self, name: str, precision: str) -> SentenceTransformers | TextbookLoop:
        place = self.device, "fp32" if precision == "fp32" else "bf16"
        if name == LLM:
            return TextbookLoop(
                self.checkpoints[name], shapes.QWEN3_PROMPT, shapes.QWEN3_FORMAT.answers, *place
            )
        peer = SentenceTransformers(self.checkpoints[name], *place)
        peer.settings = (32, 128, 512)  # Batch sizes, of which it gets the best.
        return peer


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models on a CPU: its figures mean nothing")
    parser.add_argument("--requests", type=int, default=256)
    args = parser.parse_args()
    if not args.toy and not torch.cuda.is_available():
        parser.error("there is no GPU")
    device, precision = ("cpu", "fp32") if args.toy else ("cuda", "bf16")
    log_to_stderr(logging.INFO)
    flops = peak_flops(device, torch.float32 if args.toy else torch.bfloat16)
    print(f"{precision} matrix products peak at {flops / 1e12:.3g} TFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = {
            name: shapes.save_checkpoint(name, Path(folder), toy=args.toy) for name in shapes.SHAPES
        }
        bench = GpuBenchmark(checkpoints, device, 2 if args.toy else args.requests, flops, Targets())
        for name in (SMALL, LARGE):
            await bench.throughput(name, precision)
        bench.targets.at_least("pairs/s", await bench.throughput(LLM, precision), 2000)
        if not args.toy and torch.cuda.get_device_capability() >= (8, 9):
            bench.targets.at_least("pairs/s", await bench.throughput(LLM, "fp8"), 3000)
        await bench.cascade(precision)
    if not args.toy:
        print(f"peak GPU memory, peers included: {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB")
    bench.targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
