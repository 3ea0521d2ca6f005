"""Pairs per second on a CPU, through Kafka, beside the peers: the same model and input, in turns."""

import argparse
import asyncio
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from transformers.utils.hub import cached_file

from benchmarks import harness
from benchmarks.harness import Dataset
from benchmarks.measures import pairs_of
from benchmarks.targets import Targets
from benchmarks.throughput import ceiling, contenders
from benchmarks.throughput.cases import (
    CASES,
    ENCODER_ENTRIES,
    LARGER_MODELS,
    LLM_ENTRIES,
    LLM_PASSAGE_CHARACTERS,
    LLMS,
    MODELS,
    NOT_FOR_LARGER_MODELS,
    Case,
    Entry,
    Supply,
    chat_prompt,
)
from benchmarks.throughput.report import Figures, judge, plot, report
from rerankq import Request


def entries_for(model: str, only: list[str] | None) -> dict[str, Entry]:
    entries = LLM_ENTRIES if model in LLMS else ENCODER_ENTRIES
    wanted = only or entries.keys() - (NOT_FOR_LARGER_MODELS if model in LARGER_MODELS else set())
    chosen = {name: entry for name, entry in entries.items() if name in wanted}
    if not any(entry.is_reference for entry in chosen.values()):
        raise SystemExit(
            "errors are measured against a peer in fp32: add one, such as --only='OpenVINO fp32'"
        )
    if any("llamacpp" in entry.kind for entry in chosen.values()) and not shutil.which("llama-server"):
        raise SystemExit(
            "llama-server is not on the PATH: install llama.cpp, or name the contenders with --only"
        )
    return chosen


async def start(
    model: str, entries: dict[str, Entry], sample: list[Request], servers: str, stack: AsyncExitStack
) -> dict:
    folder = str(Path(cached_file(MODELS[model], "config.json")).parent)
    scratch, started = stack.enter_context(tempfile.TemporaryDirectory()), {}
    for name, (kind, precision, _) in entries.items():
        if kind == "kafka":
            contender = contenders.worker(servers, MODELS[model], precision)
        elif kind == "in process":
            contender = contenders.in_process(MODELS[model], precision)
        else:
            arguments = {"model": folder, "precision": precision}
            arguments |= {} if kind.startswith("loops") else {"folder": scratch}
            arguments |= {"prompt": chat_prompt(folder), "answers": ["Yes", "No"]} if model in LLMS else {}
            arguments |= {"sample": pairs_of(sample)} if name == "OpenVINO int8" else {}
            contender = contenders.peer(kind, **arguments)
        started[name] = await stack.enter_async_context(contender)
        await started[name].tune([Request(query="warm", documents=["up"])])
    return started


async def measure(
    case: Case, supply: Supply, entries: dict[str, Entry], running: dict, rounds: int
) -> dict[str, Figures]:
    sample, figures = supply.take(1, case.tuning_pairs), {}
    for name, each in running.items():
        setting, precision = await each.tune(sample)
        figures[name] = Figures(entries[name], precision or entries[name].precision, setting)
    for number in range(rounds):
        requests = supply.take(case.requests, case.documents)
        flops = ceiling.needed_flops(MODELS[case.model], requests)
        # Each round in the other order, so that a drift of the machine's speed favours nobody.
        for name in list(running)[:: -1 if number % 2 else 1]:
            logits, seconds = await running[name].run(requests, case.in_flight)
            figures[name].logits += logits
            figures[name].seconds.append(seconds)
            if entries[name].is_ours:
                figures[name].shares.append(flops / ceiling.peak_flops(figures[name].precision) / seconds)
    return figures


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for passages in ("short", "long"):
        parser.add_argument(passages, type=Dataset.read, help=f"a collection of {passages} passages")
    parser.add_argument(
        "--case", type=Case.parse, action="append", help="model,passages,documents,in flight,requests"
    )
    parser.add_argument("--only", action="append", help="run only the contenders named")
    parser.add_argument("--rounds", type=int, help="default: 7, or 3 for a language model")
    parser.add_argument("--plot", help="where to save a chart")
    args = parser.parse_args()
    cases, targets, results = args.case or CASES, Targets(), {}
    entries = {case.model: entries_for(case.model, args.only) for case in cases}
    print(ceiling.describe_cpu())
    for precision in ("fp32", "bf16", "int8"):
        print(f"{precision} matrix products peak at {ceiling.peak_flops(precision) / 1e9:.0f} GFLOP/s")
    async with harness.kafka() as servers:
        for model in entries:
            limit = LLM_PASSAGE_CHARACTERS if model in LLMS else None
            supplies = {"short": Supply(args.short, limit), "long": Supply(args.long, limit)}
            sample = [request for supply in supplies.values() for request in supply.take(6, 8)]
            async with AsyncExitStack() as stack:
                running = await start(model, entries[model], sample, servers, stack)
                for case in (case for case in cases if case.model == model):
                    rounds = args.rounds or (3 if model in LLMS else 7)
                    results[case] = await measure(
                        case, supplies[case.passages], entries[model], running, rounds
                    )
                    report(case, results[case])
                    judge(case, results[case], targets)
    if args.plot:
        plot(results, args.plot)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
