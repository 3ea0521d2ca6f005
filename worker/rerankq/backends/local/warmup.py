"""What a model runs at start-up: the probe prompts, the check of its tokens, and the timed warm-up."""

import functools
import time

import torch

from rerankq.backends.local.pair_template import LITERAL_BRACE
from rerankq.backends.local.prompts import PromptBuilder
from rerankq.backends.truncation import PLACEHOLDER
from rerankq.config import LocalModelConfig
from rerankq.engines.batch import batch_tokens
from rerankq.ranking.types import IRRELEVANT_PASSAGE, RELEVANT_PASSAGE, SELF_CHECK_QUERY, ModelError, Query
from rerankq.scheduler.types import Engine, LatencyModel, OutputSpec, Prompt, ScheduledModel

LONG_PASSAGE = " ".join(
    f"On day {day} the barge carried {day * 7} sacks of grain down the river." for day in range(60)
)

# For each query: its answer, and a passage on its topic that does not answer it.
VARIED_PASSAGES = {
    "how do vaccines train the immune system": [
        "A vaccine shows the body a harmless piece of a virus, so that B cells make antibodies against it.",
        "The clinic gives flu vaccines on Mondays from 9:30 a.m. No appointment is needed.",
    ],
    "define amortization": [
        "Amortization is the gradual repayment of a loan by regular payments of interest and principal.",
        "Mortgage rates rose to 6.8% in March, and lenders reported 12% fewer applications.",
    ],
    "Warm water slows the growth of cold-water corals.": [
        "In 42 colonies kept at 8, 10 and 12 °C, calcification fell by 31% in the warmest tanks (p < 0.01).",
        "Coral reefs shelter a quarter of all marine species, and draw millions of divers a year.",
    ],
    "python read a file line by line": [
        "Open it in a with statement and loop over it: for line in file: print(line).",
        "The reticulated python is the world's longest snake, and can grow to more than six metres.",
    ],
}

# A CPU is near its best from here on, and a live request may have to wait for a whole batch. A language model
# gets twice as many, since a shared prefix is computed once for each batch.
CPU_BATCH_TOKENS_PER_CORE = 1024
# A GPU needs large batches to be busy, but a large model gets smaller ones, so that waits stay short.
MIN_GPU_BATCH_TOKENS, MAX_GPU_BATCH_TOKENS = 1024, 16_384
MAX_GPU_BATCH_S = 0.05
# The rest of the free memory is for passes outside the graphs, for KV caches, and for other models.
MEMORY_SHARE = 0.25
TRIAL_TOKENS = 4096


def probe_prompts(builder: PromptBuilder) -> list[Prompt]:
    """Two short prompts and a long one."""
    return _prompts(builder, SELF_CHECK_QUERY, [RELEVANT_PASSAGE, IRRELEVANT_PASSAGE, LONG_PASSAGE])


def varied_probe_prompts(builder: PromptBuilder) -> list[Prompt]:
    """Enough prompts of differing relevance to measure the error of 8 bits."""
    return [
        prompt
        for query, passages in VARIED_PASSAGES.items()
        for prompt in _prompts(builder, SELF_CHECK_QUERY._replace(text=query), passages)
    ]


def _prompts(builder: PromptBuilder, query: Query, passages: list[str]) -> list[Prompt]:
    form = builder.form
    others = [IRRELEVANT_PASSAGE] if form.passage else []
    output = builder.output_spec(form.answers or (form.labels_for(2) if others else ()), check=False)
    frame = builder.frame(query, 1 + len(others))
    return [builder.group_prompt(frame, [text, *others], output)[0] for text in passages]


def check_tokenization(builder: PromptBuilder) -> None:
    """Filling the template's slots must give the ids that the stock tokenizer gives."""
    count, instruction = builder.form.min_passages, builder.form.default_instruction
    frame = builder.frame(SELF_CHECK_QUERY, count)
    prompt, truncated = builder.group_prompt(frame, [RELEVANT_PASSAGE] * count, OutputSpec())
    if frame.budget.query_truncated or any(truncated):
        return
    tokenizer = builder.tokenizer.stock.backend_tokenizer
    values = {"query": SELF_CHECK_QUERY.text, "document": RELEVANT_PASSAGE, "instruction": instruction}

    def fill(text: str) -> str:
        return PLACEHOLDER.sub(lambda match: values[match[1]], text).replace(LITERAL_BRACE, "{")

    if texts := builder.template(count, bool(instruction)).texts:
        expected = [id_ for text in texts for id_ in builder.tokenizer.encode(fill(text))]
    else:
        query_side = builder.form.query_side(with_instruction=bool(instruction))
        expected = tokenizer.encode(fill(str(query_side)), RELEVANT_PASSAGE).ids
    if prompt.token_ids != expected:
        raise ModelError(
            "its prompt is tokenized differently in pieces than as a whole; name another 'profile'"
        )


def warm_up(
    engine: Engine, device: torch.device, config: LocalModelConfig, probes: list[Prompt], name: str
) -> ScheduledModel:
    """Chooses the size of batches, prepares the engine for them, and measures its latency."""
    if device.type == "cpu":
        usual = CPU_BATCH_TOKENS_PER_CORE * torch.get_num_threads()
        tokens = config.batch_tokens or (2 * usual if engine.shares_prefixes else usual)
    else:
        tokens = usual = config.batch_tokens or _choose_gpu_batch_tokens(engine, device, probes)
    engine.warm_up(probes, tokens)
    latency = _measure_latency(engine, probes, usual // 2)
    return ScheduledModel(engine, tokens, latency, name, probes[0], config.timeout_seconds)


def gpu_batch_tokens(seconds_per_token: float, bytes_per_token: float, free_bytes: int) -> int:
    affordable = min(MAX_GPU_BATCH_S / seconds_per_token, MEMORY_SHARE * free_bytes / bytes_per_token)
    return max(min(int(affordable), MAX_GPU_BATCH_TOKENS), MIN_GPU_BATCH_TOKENS)


def _choose_gpu_batch_tokens(engine: Engine, device: torch.device, probes: list[Prompt]) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    latency = _measure_latency(engine, probes, TRIAL_TOKENS)
    bytes_per_token = (torch.cuda.max_memory_allocated(device) - before) / TRIAL_TOKENS
    torch.cuda.empty_cache()
    return gpu_batch_tokens(latency.seconds_per_token, bytes_per_token, torch.cuda.mem_get_info(device)[0])


def _measure_latency(engine: Engine, probes: list[Prompt], tokens: int) -> LatencyModel:
    """Fits the latency model to a small and a large batch."""

    def measure(prompts: list[Prompt]) -> tuple[int, float]:
        started = time.perf_counter()
        engine.run(prompts)
        return batch_tokens(prompts, shares_prefixes=engine.shares_prefixes), time.perf_counter() - started

    short, long = probes[0], probes[-1]
    small = functools.partial(measure, [short])
    large = functools.partial(measure, [long] * max(tokens // long.tokens, 1))
    return LatencyModel.from_two_batches(min(small(), small()), min(large(), large()))
