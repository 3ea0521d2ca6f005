"""Pairs per second on a CPU, through Kafka, beside the peers: the same model and input, in turns."""

import argparse
import asyncio
import statistics
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer
from transformers.utils.hub import cached_file

from benchmarks import contenders, harness
from benchmarks.harness import Collection
from benchmarks.measures import flops_per_token, pairs_of, peak_flops
from benchmarks.targets import Targets
from rerankq import Request
from rerankq.config.models import DEFAULT_MODEL
from rerankq.models.profiles import PROFILES

MODELS = {"minilm": DEFAULT_MODEL, "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PEERS = {
    "minilm": {
        "sentence-transformers": "loops.SentenceTransformers",
        "sentence-transformers, tuned": "loops.TunedSentenceTransformers",
        "ONNX Runtime": "runtimes.OnnxRuntime",
        "OpenVINO": "runtimes.OpenVino",
        "infinity-emb": "runtimes.Infinity",
        "ONNX Runtime int8": "runtimes.OnnxRuntime",
    },
    "smollm2": {"textbook loop": "loops.TextbookLoop", "tuned loop": "loops.TunedLoop"},
}
OURS = {"minilm": {"rerankq": "fp32", "rerankq int8": "int8"}, "smollm2": {"rerankq": "fp32"}}
TUNING_PAIRS = {
    ("minilm", "short"): 40,
    ("minilm", "long"): 10,
    ("smollm2", "short"): 10,
    ("smollm2", "long"): 4,
}


class Case(NamedTuple):
    model: str
    passages: str
    documents: int
    in_flight: int
    requests: int

    @classmethod
    def parse(cls, text: str) -> "Case":
        model, passages, *numbers = text.split(",")
        return cls(model, passages, *map(int, numbers))

    def __str__(self) -> str:
        return (
            f"{self.model}, {self.passages}: {self.requests} x {self.documents}, {self.in_flight} in flight"
        )


CASES = [
    Case("minilm", "short", 100, 1, 3),
    Case("minilm", "short", 30, 1, 4),
    Case("minilm", "short", 5, 1, 16),
    Case("minilm", "short", 5, 64, 64),
    Case("minilm", "long", 30, 1, 2),
    Case("minilm", "long", 5, 1, 6),
    Case("smollm2", "short", 30, 1, 2),
]


@dataclass
class Figures:
    rate: float
    difference: float
    ndcg: float
    peak_mib: float
    setting: object


def requests_for(case: Case, collection: Collection) -> list[Request]:
    """Past a collection's last query come its next passages, and past its last passage other queries'."""
    count = len(collection.requests)

    def request(number: int) -> Request:
        pool = (
            each for step in range(count) for each in collection.requests[(number + step) % count].documents
        )
        skipped = number // count * case.documents
        documents = list(islice(pool, skipped, skipped + case.documents))
        return harness.changed(collection.requests[number % count], documents=documents)

    return list(map(request, range(case.requests)))


def chat_prompt(folder: str) -> str:
    turn = PROFILES["chat"].pointwise.prompt[0].replace("{instruction}", "")
    messages = [{"role": "user", "content": turn}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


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


def flops_per_pair(case: Case, collection: Collection) -> float:
    """The stock model's linear layers, on each prompt whole and unpadded."""
    name, pairs = MODELS[case.model], pairs_of(requests_for(case, collection))
    tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template:
        prompt = chat_prompt(name)
        ids = tokenizer(
            [prompt.format(query=query, document=document) for query, document in pairs]
        ).input_ids
    else:
        ids = tokenizer(pairs, truncation="only_second", max_length=512).input_ids
    return flops_per_token(name) * statistics.mean(map(len, ids))


def report(case: Case, figures: dict[str, Figures], ceiling: float) -> None:
    headings = "", "pairs/s", "of ceiling", "logit difference", "nDCG@10", "peak MiB", "setting"
    table = Table(*headings, title=str(case), title_justify="left")
    for name, each in figures.items():
        cells = f"{each.rate:.4g}", f"{each.rate / ceiling:.0%}", f"{each.difference:.0e}", f"{each.ndcg:.4f}"
        table.add_row(name, *cells, f"{each.peak_mib:.0f}", str(each.setting or "").strip("[]"))
    Console(width=110).print(table)


def judge(case: Case, figures: dict[str, Figures], targets: Targets) -> None:
    rates = {name: each.rate for name, each in figures.items()}
    if case.model == "smollm2":
        wanted = [("rerankq", "textbook loop", 3.8), ("rerankq", "tuned loop", 2)]
    else:
        exact = [name for name in rates if name in PEERS["minilm"] and "int8" not in name]
        wanted = [
            ("rerankq", max(exact, key=rates.get, default=""), 1.3 if case.passages == "short" else 1.2)
        ]
        wanted += [("rerankq", "sentence-transformers", 1.8), ("rerankq int8", "sentence-transformers", 2.6)]
        wanted += [("rerankq int8", "ONNX Runtime int8", 2)]
    for name, peer, target in wanted:
        if peer in rates:
            targets.at_least(f"{name} over {peer}", rates[name] / rates[peer], target)
    targets.at_most("largest logit difference", figures["rerankq"].difference, 1e-3)


def plot(results: dict[Case, dict[str, Figures]], path: str) -> None:
    from matplotlib import pyplot

    firsts = list({case[:2]: case for case in reversed(results)}.values())[::-1]
    heights = [len(results[case]) for case in firsts]
    figure, charts = pyplot.subplots(
        len(firsts),
        figsize=(8, 0.28 * sum(heights) + len(firsts) * 0.6),
        height_ratios=heights,
        squeeze=False,
        layout="constrained",
    )
    for case, [chart] in zip(firsts, charts, strict=True):
        names = sorted(results[case], key=lambda name: results[case][name].rate)
        colours = ["tab:blue" if name in OURS[case.model] else "silver" for name in names]
        chart.bar_label(
            chart.barh(names, [results[case][name].rate for name in names], color=colours), fmt=" %.3g"
        )
        chart.set_title(f"{case} (pairs/s)", loc="left", fontsize=10)
        chart.set_xticks([])
        chart.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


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
