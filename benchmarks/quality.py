"""nDCG@10 of a whole collection sent through Kafka, beside its first stage."""

import asyncio

from benchmarks import harness
from rerankq import RerankClient
from rerankq.config import DEFAULT_MODEL


async def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--expect", type=float, help="the stock model's nDCG@10, to be met within 0.002")
    args = parser.parse_args()
    async with (
        harness.kafka() as servers,
        harness.worker(servers, models={"default": {"model": args.model}}) as config,
        RerankClient(config=config, timeout=None) as client,
    ):
        results = await asyncio.gather(*map(client.submit, args.collection.requests))
    ndcg = args.collection.ndcg(results)
    print(f"nDCG@10: first stage {args.collection.first_stage_ndcg():.4f}, reranked {ndcg:.4f}")
    targets = harness.Targets()
    targets.at_most("results that are not ok", sum(result.status != "ok" for result in results), 0)
    if args.expect:
        targets.at_most("distance from the expected nDCG@10", abs(ndcg - args.expect), 0.002)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
