"""What restarts and scaling cost: missed deadlines, and model calls that are made twice."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

from benchmarks import harness
from benchmarks.chaos.deployment import Deployment, local_broker
from benchmarks.chaos.faults import sigterm
from benchmarks.targets import Targets, ms, percentile
from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq import RerankClient, Result
from rerankq.dev_broker import LocalBroker

WORKERS = 4
RATE = 50
DEADLINES_MS = (200, 600)
REST_S = 5
SLOW_RATE = 5
SLOW_CALLS_S = (2, 20)


async def roll(deployment: Deployment) -> None:
    for _ in range(WORKERS):
        await sigterm(deployment)
    await asyncio.sleep(1)


async def send_during(
    event: Awaitable[object], rate: float, call: Callable[[int], Awaitable[Result]]
) -> list[tuple[Result, float]]:
    event, started, calls = asyncio.ensure_future(event), time.monotonic(), []
    while not event.done():
        calls.append(asyncio.create_task(harness.timed(call(len(calls)))))
        await asyncio.sleep(started + len(calls) / rate - time.monotonic())
    await event
    return await asyncio.gather(*calls)


async def missed_deadlines(broker: LocalBroker) -> None:
    unique = itertools.count()

    def call(number: int) -> Awaitable[Result]:
        deadline_ms = DEADLINES_MS[number % len(DEADLINES_MS)]
        return client.rerank(QUERY, [f"{IRRELEVANT} {next(unique)}", RELEVANT], deadline_ms=deadline_ms)

    async with (
        Deployment(broker, workers=WORKERS, settings={}, partitions=24) as deployment,
        RerankClient(config=deployment.config) as client,
    ):
        await send_during(asyncio.sleep(REST_S), RATE, call)
        for name, event in ("at rest", asyncio.sleep(REST_S)), ("restarting", roll(deployment)):
            outcomes = await send_during(event, RATE, call)
            for place, deadline_ms in enumerate(DEADLINES_MS):
                results, seconds = zip(*outcomes[place :: len(DEADLINES_MS)], strict=True)
                missed = sum(result.status != "ok" for result in results)
                p99 = ms(percentile(seconds, 99))
                print(f"{name}: {missed} of {len(results)} missed {deadline_ms} ms; p99 {p99}")


async def repeated_calls(broker: LocalBroker, call_s: float, targets: Targets) -> None:
    """Each request has one new passage, so an undisturbed run makes one call for each."""
    async with (
        Deployment(broker, workers=WORKERS, settings={}, partitions=24) as deployment,
        RerankClient(config=deployment.config, timeout=None) as client,
    ):
        deployment.server.delay_s = call_s

        async def fill_and_roll() -> None:
            await asyncio.sleep(call_s)
            await roll(deployment)

        outcomes = await send_during(
            fill_and_roll(), SLOW_RATE, lambda number: client.rerank(QUERY, [f"{IRRELEVANT} {number}"])
        )
    results, seconds = zip(*outcomes, strict=True)
    ranked = sum(result.status == "ok" for result in results)
    print(f"calls of {call_s} s: {ranked} of {len(results)} ranked, the slowest in {max(seconds):.1f} s")
    targets.at_most(
        f"calls of {call_s} s: calls for each request", len(deployment.server.bodies) / ranked, 1.3
    )


async def main() -> None:
    targets = Targets()
    async with local_broker() as broker:
        await missed_deadlines(broker)
        for call_s in SLOW_CALLS_S:
            await repeated_calls(broker, call_s, targets)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
