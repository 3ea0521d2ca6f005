"""Generated listwise sweeps of 16 concurrent requests, beside a loop that calls `generate` for each window.

The loop gets the very prompts that rerankq ran, and writes as many tokens as each of its rankings has.
It runs in the precision that rerankq chooses.
"""

import asyncio
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from benchmarks.interception import Interceptor
from benchmarks.measures import cpu_precision
from benchmarks.targets import Targets
from rerankq import Config, Reranker
from rerankq.backends.local.loading import DTYPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def record_windows(interceptor: Interceptor) -> list[list[int]]:
    """From now on, note the prompt of each reply that the engine begins."""
    prompts = []

    def recording(run, batch):
        prompts.extend(step.token_ids for step in batch if step.kv_cache and not step.kv_cache.tokens)
        return run(batch)

    interceptor.around = recording
    return prompts


@torch.inference_mode()
def generate_each(prompts: list[list[int]], reply_tokens: int) -> float:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPES[cpu_precision("auto")])
    model.generate(torch.tensor([prompts[0][:64]]), max_new_tokens=4)
    started = time.perf_counter()
    for prompt in prompts:
        model.generate(
            torch.tensor([prompt]), do_sample=False, min_new_tokens=reply_tokens, max_new_tokens=reply_tokens
        )
    return time.perf_counter() - started


async def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--documents", type=int, default=30, help="at least 20, the window's size")
    parser.add_argument("--max-document-tokens", type=int, default=64)
    args = parser.parse_args()
    stage = {"use": "model", "mode": "listwise", "max_document_tokens": args.max_document_tokens}
    model = {"model": MODEL, "device": "cpu", "self_check": False}
    requests = args.collection.head(args.requests, args.documents)
    interceptor = Interceptor()
    config = Config(models={"model": model}, pipelines={"default": {"stages": [stage]}})
    async with Reranker(config, tune_process=True, engines=interceptor.engines) as reranker:
        prompts, started = record_windows(interceptor), time.perf_counter()
        results = await asyncio.gather(*map(reranker.submit, requests))
        ours = time.perf_counter() - started

    # Every permutation has the same length. Its first bracket is part of the prompt.
    ranking = " > ".join(f"[{label}]" for label in range(1, 21))
    reply_tokens = len(AutoTokenizer.from_pretrained(MODEL)(ranking).input_ids) - 1
    theirs = generate_each(prompts, reply_tokens)
    print(
        f"{len(prompts)} windows of {sum(map(len, prompts)) // len(prompts)} tokens in and {reply_tokens} out"
    )
    for name, seconds in (("rerankq", ours), ("generate loop", theirs)):
        print(f"  {name:15} {60 * len(prompts) / seconds:5.1f} windows/min")
    targets = Targets()
    targets.at_most("results that are not ok", sum(result.status != "ok" for result in results), 0)
    targets.at_least("speed-up", theirs / ours, 2)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
