"""Pairs per second on a CPU, through Kafka, beside the peers: the same model and input, in turns."""

import argparse
import asyncio
import statistics
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import torch
from transformers.utils.hub import cached_file

from benchmarks import harness
from benchmarks.harness import Collection
from benchmarks.measures import peak_flops
from benchmarks.targets import Targets
from benchmarks.throughput import contenders
from benchmarks.throughput.cases import (
    CASES,
    MODELS,
    OURS,
    PEERS,
    TUNING_PAIRS,
    Case,
    chat_prompt,
    flops_per_pair,
    requests_for,
)
from benchmarks.throughput.report import Figures, judge, plot, report
from rerankq import Request


async def start(model: str, only: list[str] | None, servers: str, stack: AsyncExitStack) -> dict:
    folder = str(Path(cached_file(MODELS[model], "config.json")).parent)
    scratch = stack.enter_context(tempfile.TemporaryDirectory())
    started = {
        name: await stack.enter_async_context(contenders.ours(servers, MODELS[model], precision))
        for name, precision in OURS[model].items()
    }
    for name, kind in PEERS[model].items():
        arguments = {"prompt": chat_prompt(folder), "answers": ["Yes", "No"]} if "loop" in name else {}
        arguments |= {"folder": scratch} if name.startswith(("ONNX", "OpenVINO")) else {}
        arguments |= {"int8": True} if "int8" in name else {}
        if not only or name in only:
            started[name] = await stack.enter_async_context(contenders.peer(kind, model=folder, **arguments))
            await started[name].tune([Request(query="warm", documents=["up"])])
    return started


async def measure(case: Case, collection: Collection, running: dict, rounds: int) -> dict[str, Figures]:
    requests, seconds, logits = requests_for(case, collection), defaultdict(list), {}
    one_call = min(case.in_flight, case.requests) * case.documents
    sample = requests_for(
        case._replace(documents=min(one_call, TUNING_PAIRS[case[:2]]), requests=1), collection
    )
    settings = {name: await each.tune(sample) for name, each in running.items()}
    for _ in range(rounds):
        for name, each in running.items():
            logits[name], took = await each.run(requests, case.in_flight)
            seconds[name].append(took)
    reference = logits[next(name for name in running if name in PEERS[case.model])]
    return {
        name: Figures(
            rate=len(reference) / statistics.median(seconds[name]),
            difference=max(abs(a - b) for a, b in zip(logits[name], reference, strict=True)),
            ndcg=collection.ndcg_of_scores(requests, logits[name]),
            peak_mib=contenders.peak_mib(each.pid),
            setting=settings[name],
        )
        for name, each in running.items()
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for passages in ("short", "long"):
        parser.add_argument(passages, type=Collection.read, help=f"a collection of {passages} passages")
    parser.add_argument(
        "--case", type=Case.parse, action="append", help="model,passages,documents,in flight,requests"
    )
    parser.add_argument("--peer", action="append", help="run only the peers named")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", help="where to save a chart")
    args = parser.parse_args()
    cases, targets, results, flops = args.case or CASES, Targets(), {}, peak_flops("cpu", torch.float32)
    print(f"fp32 matrix products peak at {flops / 1e9:.0f} GFLOP/s")
    async with harness.kafka() as servers:
        for model in dict.fromkeys(case.model for case in cases):
            async with AsyncExitStack() as stack:
                running = await start(model, args.peer, servers, stack)
                for case in (case for case in cases if case.model == model):
                    collection = getattr(args, case.passages)
                    results[case] = await measure(case, collection, running, args.rounds)
                    report(case, results[case], flops / flops_per_pair(case, collection))
                    judge(case, results[case], targets)
    if args.plot:
        plot(results, args.plot)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
