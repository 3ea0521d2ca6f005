"""The long chaos run. Clean faults must repeat nothing, and no fault may lose anything."""

import argparse
import asyncio
import itertools
import logging
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.deployment import Deployment
from benchmarks.chaos.faults import CLEAN, ROUGH
from benchmarks.chaos.run import DEADLINE_S, SHORT_SESSION, ChaosRun, share_in_time
from benchmarks.targets import Targets
from rerankq.logs import log_to_stderr

CLEAN_SHARE = 0.25
WORKERS = 2


async def main(args: argparse.Namespace, folder: Path) -> None:
    random.seed(args.seed)
    targets = Targets()
    phases = [("clean", CLEAN, CLEAN_SHARE, {}), ("rough", ROUGH + CLEAN, 1 - CLEAN_SHARE, SHORT_SESSION)]
    async with Cluster(folder) as cluster:
        for name, kinds, share, kafka in phases:
            faults = list(itertools.islice(itertools.cycle(kinds), round(args.faults * share)))
            random.shuffle(faults)
            print(f"{name}:", dict(Counter(fault.name for fault in faults)), flush=True)
            started = time.monotonic()
            async with Deployment(cluster, model=args.model, workers=WORKERS, **kafka) as deployment:
                report = await ChaosRun(deployment, faults, round(args.requests * share), args.seed).run()
            print(f"{report} in {time.monotonic() - started:.0f} s")
            print(
                f"Of {len(report.latencies)} with a deadline, {share_in_time(report, 1):.2%} took under 1 s"
            )
            targets.at_most(f"{name}: missing, wrongly committed, lagging or wrong", report.violations, 0)
            targets.at_least(f"{name}: share ranked within {DEADLINE_S} s", share_in_time(report), 0.99)
            if kinds is CLEAN:
                targets.at_most(f"{name}: duplicates", report.duplicates, 0)
    targets.exit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="a local model, in place of the scripted remote one")
    log_to_stderr(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(parser.parse_args(), Path(folder)))
