"""Pairs per second through Kafka, beside the same model run the usual way, in alternating rounds."""

import asyncio
import math
import statistics
import time
from dataclasses import dataclass

from benchmarks import harness
from benchmarks.peers import SentenceTransformers, TextbookLoop
from rerankq import Request, RerankClient, Result
from rerankq.config.models import DEFAULT_MODEL


@dataclass(frozen=True)
class Case:
    model: str
    peer: type[SentenceTransformers | TextbookLoop]
    queries: int
    documents: int
    target: float


CASES = {
    "minilm": Case(DEFAULT_MODEL, SentenceTransformers, queries=8, documents=100, target=1.5),
    "smollm2": Case("HuggingFaceTB/SmolLM2-135M-Instruct", TextbookLoop, queries=3, documents=30, target=3),
}


def logits(result: Result) -> list[float]:
    scores = [ranked.relevance_score for ranked in sorted(result.results, key=lambda ranked: ranked.index)]
    return [math.log(score / (1 - score)) for score in scores]


async def compare(
    case: Case, requests: list[Request], rounds: int, servers: str, targets: harness.Targets
) -> None:
    peer = case.peer(case.model)
    warm_up = harness.changed(requests[0], documents=requests[0].documents[:8])
    ours, theirs = [], []
    async with (
        harness.worker(servers, models={"default": {"model": case.model, "device": "cpu"}}) as config,
        RerankClient(config=config, timeout=None) as client,
    ):
        await client.submit(warm_up)
        peer.logits(warm_up)
        for _ in range(rounds):
            started = time.perf_counter()
            results = await asyncio.gather(*map(client.submit, requests))
            halfway = time.perf_counter()
            expected = [logit for request in requests for logit in peer.logits(request)]
            theirs.append(len(expected) / (time.perf_counter() - halfway))
            ours.append(len(expected) / (halfway - started))

    found = [logit for result in results for logit in logits(result)]
    print(f"\n{case.model}, {len(found)} pairs")
    for name, rates in (("rerankq through Kafka", ours), (peer.name, theirs)):
        print(f"  {name:30} {statistics.median(rates):7.2f} pairs/s ({min(rates):.2f} to {max(rates):.2f})")
    targets.at_least("speed-up", statistics.median(ours) / statistics.median(theirs), case.target)
    targets.at_most(
        "largest logit difference", max(abs(a - b) for a, b in zip(found, expected, strict=True)), 1e-3
    )


async def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--queries", type=int, help="in place of each case's own number")
    parser.add_argument("--documents", type=int, help="in place of each case's own number")
    args = parser.parse_args()
    targets = harness.Targets()
    async with harness.kafka() as servers:
        for case in [CASES[args.only]] if args.only else CASES.values():
            requests = args.collection.head(args.queries or case.queries, args.documents or case.documents)
            await compare(case, requests, args.rounds, servers, targets)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
