"""Quality and latency as open-loop arrivals pass the worker's capacity, beside a first-come worker."""

import asyncio
import math
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import harness
from benchmarks.targets import Targets, ms, percentile
from rerankq import RerankClient
from rerankq.loadtest import run_open_loop

WORKERS = {"rerankq": harness.SERVE, "first come, first served": ("-m", "benchmarks.first_come_worker")}
NDCG_TARGETS = {2: 0.685, 4: 0.64}


@dataclass(frozen=True)
class Point:
    load: float
    ndcg: float
    in_time: float
    p99_s: float


async def measure_idle(client: RerankClient, collection: harness.Dataset) -> float:
    """The mean time of one request on an idle worker. Its inverse is the worker's capacity."""
    return statistics.mean(
        [(await harness.timed(client.submit(request)))[1] for request in collection.requests]
    )


async def measure_load(
    client: RerankClient, collection: harness.Dataset, load: float, idle_s: float
) -> Point:
    chance, deadline_s, rate = random.Random(0), 3 * idle_s, load / idle_s
    queries = collection.requests
    counted = chance.sample(queries, len(queries)) * math.ceil(load)
    # Uncounted traffic before and after, so that no counted request meets an emptier worker.
    padding = math.ceil(2 * deadline_s * rate)
    requests = chance.choices(queries, k=padding) + counted + chance.choices(queries, k=padding)
    hurried = [harness.changed(request, deadline_ms=deadline_s * 1000) for request in requests]
    calls = (await run_open_loop(client.submit, hurried, rate))[padding:-padding]
    results, seconds = [call.outcome for call in calls], [call.ended_s for call in calls]
    in_time = statistics.mean(result.reason != "timeout" for result in results)
    return Point(load, collection.ndcg(results), in_time, percentile(seconds, 99))


def plot(curves: dict[str, list[Point]], first_stage: float, deadline_s: float, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    quality, latency = figure.subplots(1, 2, sharex=True)
    for name, points in curves.items():
        loads = [point.load for point in points]
        quality.plot(loads, [point.ndcg for point in points], marker="o", label=name)
        latency.plot(loads, [point.p99_s for point in points], marker="o")
    quality.axhline(first_stage, color="grey", linestyle=":", label="no reranking")
    latency.axhline(deadline_s, color="grey", linestyle="--", label="deadline")
    quality.set(ylabel="nDCG@10", xscale="log")
    latency.set(ylabel="p99 latency at the client (s)", ylim=(0, 1.2 * deadline_s))
    for axes in (quality, latency):
        axes.set_xticks(loads, [f"{load:g}x" for load in loads])
        axes.set_xlabel("arrival rate over capacity")
        axes.minorticks_off()
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


async def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 1, 2, 4, 8])
    parser.add_argument("--only", choices=WORKERS)
    parser.add_argument("--plot", type=Path, help="write a chart to this file")
    args = parser.parse_args()
    curves: dict[str, list[Point]] = {}
    async with harness.kafka() as servers:
        async with harness.worker(servers) as config, RerankClient(config=config) as client:
            idle_s = await measure_idle(client, args.collection)
        print(f"one request on an idle worker: {ms(idle_s)}; deadline: {ms(3 * idle_s)}")
        for name in [args.only] if args.only else WORKERS:
            async with (
                harness.worker(servers, WORKERS[name]) as config,
                RerankClient(config=config) as client,
            ):
                for load in args.loads:
                    point = await measure_load(client, args.collection, load, idle_s)
                    curves.setdefault(name, []).append(point)
                    figures = f"nDCG@10 {point.ndcg:.4f}, {point.in_time:.1%} in time, p99 {ms(point.p99_s)}"
                    print(f"{name} at {load:g}x: {figures}", flush=True)
    if args.plot:
        plot(curves, args.collection.first_stage_ndcg(), 3 * idle_s, args.plot)
    targets = Targets()
    for point in curves.get("rerankq", []):
        if point.load in NDCG_TARGETS:
            targets.at_least(f"share in time at {point.load:g}x", point.in_time, 0.99)
            targets.at_least(f"nDCG@10 at {point.load:g}x", point.ndcg, NDCG_TARGETS[point.load])
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
