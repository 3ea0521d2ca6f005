"""Warms an engine up on its device, and finds the size of its batches and its speed."""

import functools
import time

import torch

from rerankq.config import ModelConfig
from rerankq.engines.base import LocalEngine
from rerankq.engines.batch import batch_tokens
from rerankq.scheduling.engine import Engine, Prompt
from rerankq.scheduling.jobs import Runner
from rerankq.scheduling.speed import Speed

# A CPU is near its best from here on, and a live request may have to wait for a whole batch. A language model
# gets twice as many, since a shared prefix is computed once for each batch.
CPU_BATCH_TOKENS_PER_CORE = 1024
# A GPU needs large batches to be busy, but a large model gets smaller ones, so that waits stay short.
MIN_GPU_BATCH_TOKENS, MAX_GPU_BATCH_TOKENS = 1024, 16_384
MAX_GPU_BATCH_S = 0.05
# The rest of the free memory is for passes outside the graphs, for KV caches, and for other models.
MEMORY_SHARE = 0.25
TRIAL_TOKENS = 4096


def warm_up(
    engine: LocalEngine, device: torch.device, config: ModelConfig, probes: list[Prompt], name: str
) -> Runner:
    if device.type == "cpu":
        usual = CPU_BATCH_TOKENS_PER_CORE * torch.get_num_threads()
        tokens = config.batch_tokens or usual * (2 if engine.shares_prefixes else 1)
    else:
        tokens = usual = config.batch_tokens or _try_out(engine, device, probes)
    engine.warm_up(probes, tokens)
    speed = _measure_speed(engine, probes, usual // 2)
    return Runner(engine, tokens, speed, name, probes[0], config.timeout_seconds)


def gpu_batch_tokens(seconds_per_token: float, bytes_per_token: float, free_bytes: int) -> int:
    affordable = min(MAX_GPU_BATCH_S / seconds_per_token, MEMORY_SHARE * free_bytes / bytes_per_token)
    return max(min(int(affordable), MAX_GPU_BATCH_TOKENS), MIN_GPU_BATCH_TOKENS)


def _try_out(engine: Engine, device: torch.device, probes: list[Prompt]) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    speed = _measure_speed(engine, probes, TRIAL_TOKENS)
    bytes_per_token = (torch.cuda.max_memory_allocated(device) - before) / TRIAL_TOKENS
    torch.cuda.empty_cache()
    return gpu_batch_tokens(speed.seconds_per_token, bytes_per_token, torch.cuda.mem_get_info(device)[0])


def _measure_speed(engine: Engine, probes: list[Prompt], tokens: int) -> Speed:
    """So that the first deadlines are judged by the device's real speed."""

    def measure(prompts: list[Prompt]) -> tuple[int, float]:
        started = time.perf_counter()
        engine.run(prompts)
        return batch_tokens(prompts, shares_prefixes=engine.shares_prefixes), time.perf_counter() - started

    short, long = probes[0], probes[-1]
    small = functools.partial(measure, [short])
    large = functools.partial(measure, [long] * max(tokens // long.tokens, 1))
    return Speed.from_two_batches(min(small(), small()), min(large(), large()))
