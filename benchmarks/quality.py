"""nDCG@10 of a whole collection sent through Kafka, beside its first stage."""

import asyncio
import json
import statistics
import sys
import time
from contextlib import AsyncExitStack

from benchmarks import harness
from benchmarks.targets import Targets
from rerankq import Config, RerankClient, Reranker
from rerankq.config import DEFAULT_MODEL


async def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--stage", type=json.loads, default={}, help="the stage's settings, as JSON")
    parser.add_argument("--settings", type=json.loads, default={}, help="the model's settings, as JSON")
    parser.add_argument("--queries", type=int, help="use only the first so many")
    parser.add_argument("--in-process", action="store_true", help="leave Kafka out")
    parser.add_argument("--expect", type=float, help="a reference nDCG@10")
    parser.add_argument("--tolerance", type=float, default=0.002)
    args = parser.parse_args()
    collection = harness.Dataset(args.collection.requests[: args.queries], args.collection.qrels)
    models = {"model": {"model": args.model, **args.settings}}
    pipelines = {"default": {"stages": [{"use": "model", **args.stage}]}}
    async with AsyncExitStack() as stack:
        if args.in_process:
            client = await stack.enter_async_context(
                Reranker(Config(models=models, pipelines=pipelines), tune_process=True)
            )
        else:
            servers = await stack.enter_async_context(harness.kafka())
            config = await stack.enter_async_context(
                harness.worker(servers, models=models, pipelines=pipelines)
            )
            client = await stack.enter_async_context(RerankClient(config=config, timeout=None))
        started = time.perf_counter()
        results = []
        for call in asyncio.as_completed(
            [asyncio.create_task(client.submit(r)) for r in collection.requests]
        ):
            results.append(await call)
            print(f"{len(results)} of {len(collection.requests)}", end="\r", file=sys.stderr)
        seconds = time.perf_counter() - started
    ndcg = collection.ndcg(results)
    print(f"{args.model} {args.stage}, {len(results)} queries in {seconds:.0f} s")
    print(f"nDCG@10: first stage {collection.first_stage_ndcg():.4f}, reranked {ndcg:.4f}")
    calls = statistics.mean(result.stages[0].calls for result in results)
    print(f"calls a query {calls:.1f}, repair rate {statistics.mean(r.repair_rate for r in results):.2f}")
    targets = Targets()
    targets.at_most("results that are not ok", sum(result.status != "ok" for result in results), 0)
    if args.expect:
        targets.at_most("distance from the reference", abs(ndcg - args.expect), args.tolerance)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
