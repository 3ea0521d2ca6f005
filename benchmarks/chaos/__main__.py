"""The long chaos run. Clean faults must repeat nothing, and no fault may lose anything."""

import argparse
import asyncio
import itertools
import random
import time
from collections import Counter

from benchmarks.chaos.deployment import Deployment, local_broker
from benchmarks.chaos.faults import CLEAN, ROUGH
from benchmarks.chaos.run import SHORT_SESSION, run
from benchmarks.targets import Targets

CLEAN_SHARE = 0.28


async def main(args: argparse.Namespace) -> None:
    chance, targets = random.Random(args.seed), Targets()
    phases = [("clean", CLEAN, CLEAN_SHARE, {}), ("rough", ROUGH | CLEAN, 1 - CLEAN_SHARE, SHORT_SESSION)]
    async with local_broker() as broker:
        for name, kinds, share, kafka in phases:
            faults = list(itertools.islice(itertools.cycle(kinds), round(args.faults * share)))
            chance.shuffle(faults)
            print(f"{name}:", dict(Counter(fault.__name__ for fault in faults)), flush=True)
            started = time.monotonic()
            async with Deployment(broker, model=args.model, **kafka) as deployment:
                report = await run(deployment, faults, round(args.requests * share), chance)
            print(f"{report} in {time.monotonic() - started:.0f} s")
            targets.at_most(f"{name}: missing, committed early, lagging or wrong", report.violations, 0)
            if kinds is CLEAN:
                targets.at_most(f"{name}: duplicates", report.duplicates, 0)
    targets.exit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="a local model, in place of the scripted remote one")
    asyncio.run(main(parser.parse_args()))
