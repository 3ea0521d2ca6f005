"""From a model's settings to an engine that has proved itself on its device."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rerankq.config import ModelConfig
from rerankq.logs import log
from rerankq.models.local import checks, t5
from rerankq.models.local.allocator import keep_freed_memory
from rerankq.models.local.architectures import PACKABLE, architecture_of
from rerankq.models.local.checkpoints import Checkpoint
from rerankq.models.local.devices import (
    MAX_GPU_BATCH_TOKENS,
    SMALL_BATCH_TOKENS,
    choose_batch_tokens,
    choose_device,
    choose_dtype,
)
from rerankq.models.local.packed import PackedEngine
from rerankq.models.local.padded import PaddedEngine
from rerankq.models.local.plain_text import PlainText
from rerankq.models.local.prompts import Prompter, Tokenizing
from rerankq.models.profiles import choose_profile
from rerankq.models.scripts import Literacy
from rerankq.prompt_formats import Profile
from rerankq.scheduling.jobs import Engine, Prompt, Runner
from rerankq.scheduling.speed import Speed


@dataclass(frozen=True)
class LoadedModel:
    name: str
    weights: str
    """Differs wherever the same tokens could give different logits."""
    profile: Profile
    tokenizing: Tokenizing
    literacy: Literacy
    runner: Runner


def load_model(config: ModelConfig, profiles: Mapping[str, Profile] | None = None) -> LoadedModel:
    """Blocks, and should run on the thread that will run the model."""
    device = choose_device(config.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
    checkpoint = Checkpoint.open(config.model, config.revision)
    profile = choose_profile(config.model, checkpoint.architecture, config.profile, profiles)
    dtype = choose_dtype(config.precision, device, overflows_fp16=profile.kind == "seq2seq")
    context_tokens = checkpoint.context_tokens(config.context_tokens or profile.context_tokens)
    backend = checkpoint.tokenizer.backend_tokenizer
    tokenizing = Tokenizing(checkpoint.tokenizer, PlainText(backend), profile.kind, context_tokens)
    prompter = Prompter(profile.formats[0], tokenizing)
    probes = checks.probes(prompter)
    tail_type = prompter.template(1, False).tail_type

    load = functools.partial(checkpoint.load_model, profile.kind, device, dtype)
    engine = _fastest_engine(load, profile.kind, tail_type, probes if config.self_check else [], dtype)
    name = f"{config.model}@{checkpoint.revision}"
    speed = _measure_speed(
        engine,
        probes,
        config.batch_tokens or (SMALL_BATCH_TOKENS if device.type == "cpu" else MAX_GPU_BATCH_TOKENS),
    )
    batch_tokens = config.batch_tokens or choose_batch_tokens(device, profile.kind, speed.seconds_per_token)
    log.info("model loaded", model=name, device=str(device), dtype=str(dtype), engine=type(engine).__name__)
    return LoadedModel(
        name=name,
        weights=f"{checkpoint.revision} {dtype}",
        profile=profile,
        tokenizing=tokenizing,
        literacy=Literacy.named(config.scripts) if config.scripts else Literacy.of(backend),
        runner=Runner(engine, batch_tokens, speed, name, probes[0], config.timeout_seconds),
    )


def _fastest_engine(
    load: Callable[[], Any], kind: str, tail_type: int, probes: list[Prompt], dtype: torch.dtype
) -> Engine:
    """The architecture's fast path, where it has one that agrees with the stock model on the probes."""
    model = load()
    stock = PaddedEngine(model, kind, tail_type)
    is_t5 = architecture_of(model) == "T5ForConditionalGeneration"
    if not is_t5 and architecture_of(model) not in PACKABLE:
        return stock
    expected = [stock.run([prompt])[0] for prompt in probes]
    try:
        fast: Engine = (
            PaddedEngine(t5.streamline(model), kind, tail_type)
            if is_t5
            else PackedEngine(model, kind, tail_type)
        )
        found = fast.run(probes) if probes else []
        if probes and kind == "causal":
            found.append(checks.in_two_steps(fast, probes[0]))
            expected.append(expected[0])
        if checks.agree(found, expected, dtype):
            return fast
        cause = f"its logits were {found}, not {expected}"
    except Exception as error:
        cause = repr(error)
    log.error("the fast path disagrees with the stock model, so the slower stock one is used", cause=cause)
    # The fast path changed the model, so it is read again, once its memory is free.
    model.to("meta")
    return PaddedEngine(load(), kind, tail_type)


def _measure_speed(engine: Engine, probes: list[Prompt], batch_tokens: int) -> Speed:
    """Warms the device up, so that the first deadlines are judged by its real speed."""

    def measure(prompt: Prompt, count: int) -> tuple[int, float]:
        started = time.perf_counter()
        engine.run([prompt] * count)
        heads = 1 if engine.shares_heads else count
        return heads * prompt.head_tokens + count * prompt.tail_tokens, time.perf_counter() - started

    short, long = probes[0], probes[-1]
    small = functools.partial(measure, short, 1)
    large = functools.partial(measure, long, max(batch_tokens // (2 * long.tokens), 1))
    return Speed.from_two_batches(min(small(), small()), min(large(), large()))
