"""Fits an engine to its device: the size of its batches, halves or CUDA graphs, and its measured speed."""

import functools
import time

import torch

from rerankq.config import ModelConfig
from rerankq.engines.cpu.streams import Halves
from rerankq.engines.packed import PackedEngine
from rerankq.logs import log
from rerankq.models.local import checks
from rerankq.scheduling.engine import Engine, Prompt
from rerankq.scheduling.jobs import Runner
from rerankq.scheduling.speed import Speed

# A CPU is near its best from here on, and a live request may have to wait for a whole batch. A language model
# gets twice as many, since its weights and the shared prefixes are read once for each half of a batch.
CPU_BATCH_TOKENS = 2048
# A GPU needs large batches to be busy, but a large model gets smaller ones, for the same reason.
MIN_GPU_BATCH_TOKENS, MAX_GPU_BATCH_TOKENS = 1024, 16_384
MAX_GPU_BATCH_S = 0.05
# The rest of the free memory is for passes outside the graphs, for replies being written, and other models.
MEMORY_SHARE = 0.25
TRIAL_TOKENS = 4096


def tuned(
    engine: Engine, device: torch.device, config: ModelConfig, probes: list[Prompt], name: str
) -> Runner:
    if device.type == "cpu":
        batch_tokens = config.batch_tokens or CPU_BATCH_TOKENS * (2 if engine.shares_prefixes else 1)
        engine = Halves(engine) if torch.get_num_threads() % 2 == 0 else engine
    else:
        batch_tokens = config.batch_tokens or _try_out(engine, device, probes)
    if config.compile and isinstance(engine, PackedEngine) and engine.has_kernel:
        record_graphs(engine, batch_tokens, probes, config.precision)
    speed = _measure_speed(engine, probes, (CPU_BATCH_TOKENS if device.type == "cpu" else batch_tokens) // 2)
    return Runner(engine, batch_tokens, speed, name, probes[0], config.timeout_seconds)


def record_graphs(engine: PackedEngine, batch_tokens: int, probes: list[Prompt], precision: str) -> None:
    """Keeps the graphs only if they agree with the passes that they replace."""
    log.info("compiling, and recording CUDA graphs", batch_tokens=batch_tokens)
    dtype = torch.float8_e4m3fn if precision == "fp8" else engine.model.base_model.dtype

    def logits() -> list[list[float]]:
        return engine.run(probes[:1]) + engine.run(probes)

    def replayed() -> list[list[float]]:
        engine.record_graphs(batch_tokens)
        return logits()

    if cause := checks.disagreement(replayed, logits(), dtype):
        engine.graphs = None
        log.error("the CUDA graphs do not work, so slower passes are used", cause=cause)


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
    """Warms the device up, so that the first deadlines are judged by its real speed."""

    def measure(prompt: Prompt, count: int) -> tuple[int, float]:
        started = time.perf_counter()
        engine.run([prompt] * count)
        prefixes = 1 if engine.shares_prefixes else count
        return prefixes * prompt.prefix_tokens + count * prompt.suffix_tokens, time.perf_counter() - started

    short, long = probes[0], probes[-1]
    small = functools.partial(measure, short, 1)
    large = functools.partial(measure, long, max(tokens // long.tokens, 1))
    return Speed.from_two_batches(min(small(), small()), min(large(), large()))
