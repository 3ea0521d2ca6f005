"""The CPU, and the time that matrix products alone would take on it."""

import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks.measures import flops_per_token, pairs_of
from benchmarks.throughput.cases import chat_prompt
from rerankq import Request
from rerankq.concurrency import usable_cores
from rerankq.engines.cpu.matmul import ProductTrial, fastest_method

INSTRUCTION_SETS = (
    "avx2",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_bf16",
    "amx_int8",
    "asimd",
)
SECONDS = 0.1


def describe_cpu() -> str:
    with open("/proc/cpuinfo") as file:  # noqa: PTH123
        fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in file)}
    flags = (fields.get("flags") or fields["Features"]).split()
    name = f"{fields.get('model name')} (family {fields.get('cpu family')}, model {fields.get('model')})"
    sets = ", ".join(each for each in INSTRUCTION_SETS if each in flags)
    return f"{usable_cores()} cores of {name}, with {sets}; torch {torch.__version__}"


def peak_flops(precision: str) -> float:
    """Of all cores at once, each on a product that fits its own cache. A shared machine's peak drifts."""

    def one_core(trial: ProductTrial) -> float:
        ends_at, seconds = time.perf_counter() + SECONDS, []
        while time.perf_counter() < ends_at:
            seconds.append(trial.seconds())
        return trial.flops / statistics.median(seconds)

    trials = [ProductTrial(fastest_method(precision), rows=256, width=512) for _ in range(usable_cores())]
    with ThreadPoolExecutor(len(trials)) as pool:
        return sum(pool.map(one_core, trials))


def needed_flops(model: str, requests: list[Request]) -> float:
    """Of the linear layers before the last, on unpadded prompts, with a request's shared prefix once."""
    tokenizer, per_token = _facts(model)
    if not tokenizer.chat_template:
        ids = tokenizer(pairs_of(requests), truncation="only_second", max_length=512).input_ids
        return per_token * sum(map(len, ids))
    prompt, tokens = chat_prompt(model), 0
    for request in requests:
        prefix = len(tokenizer.encode(prompt.partition("{document}")[0].format(query=request.query)))
        prompts = [prompt.format(query=query, document=text) for query, text in pairs_of([request])]
        tokens += prefix + sum(len(ids) - prefix for ids in tokenizer(prompts).input_ids)
    return per_token * tokens


@functools.cache
def _facts(model: str) -> tuple[AutoTokenizer, float]:
    layers = AutoConfig.from_pretrained(model).num_hidden_layers
    return AutoTokenizer.from_pretrained(model), flops_per_token(model) * (layers - 1) / layers
