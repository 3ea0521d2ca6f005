"""From a model's settings to an engine that has proved itself on its device."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rerankq.config import ModelConfig
from rerankq.errors import ModelError
from rerankq.logs import log
from rerankq.models import checks
from rerankq.models.checkpoints import Checkpoint
from rerankq.models.devices import BATCH_TOKENS, choose_device, choose_dtype
from rerankq.models.engines import Network, PackedEngine, PaddedEngine
from rerankq.models.memory import keep_freed_memory
from rerankq.models.plain_text import PlainText
from rerankq.models.profiles import choose_profile
from rerankq.models.prompts import Prompter
from rerankq.models.scripts import Literacy
from rerankq.models.templates import compile_template
from rerankq.scheduling.jobs import Engine, Prompt, Runner
from rerankq.scheduling.speed import Speed


@dataclass(frozen=True)
class LoadedModel:
    name: str
    fingerprint: str
    """Differs wherever two models could score the same question and passage differently."""
    prompter: Prompter
    literacy: Literacy
    runner: Runner


def load_model(config: ModelConfig) -> LoadedModel:
    """Blocks, and should run on the thread that will run the model."""
    try:
        return _load(config)
    except (ModelError, OSError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"cannot use the model {config.model}: {cause}") from error


def _load(config: ModelConfig) -> LoadedModel:
    device = choose_device(config.device)
    dtype = choose_dtype(config.precision, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
    checkpoint = Checkpoint.open(config.model, config.revision)
    profile = choose_profile(config.model, checkpoint.architecture, config.profile)
    tokenizer = checkpoint.tokenizer.backend_tokenizer
    plain = PlainText(tokenizer)
    template = compile_template(profile, checkpoint.tokenizer, plain)
    prompter = Prompter(profile, template, plain, checkpoint.context_tokens)
    is_causal = profile.kind == "causal"
    answer_ids = (
        checks.answer_ids(profile, template, tokenizer, check=config.self_check) if is_causal else None
    )

    def network() -> Network:
        return Network(checkpoint.load_model(profile, device, dtype), template.tail_type, answer_ids)

    probes = checks.probes(prompter)
    if config.self_check:
        checks.check_tokens(prompter, tokenizer)
        engine = _proven_engine(network, probes, dtype)
    else:
        stock = network()
        engine = PackedEngine(stock) if stock.is_packable else PaddedEngine(stock)
    name = f"{config.model}@{checkpoint.revision}"
    batch_tokens = config.batch_tokens or BATCH_TOKENS[device.type]
    log.info("model ready", model=name, device=str(device), dtype=str(dtype), engine=type(engine).__name__)
    return LoadedModel(
        name=name,
        fingerprint=repr((checkpoint.revision, str(dtype), profile, template, prompter.context_tokens)),
        prompter=prompter,
        literacy=Literacy.named(config.scripts) if config.scripts else Literacy.of(tokenizer),
        runner=Runner(engine, batch_tokens, _measure_speed(engine, probes, batch_tokens)),
    )


def _proven_engine(load: Callable[[], Network], probes: list[Prompt], dtype: torch.dtype) -> Engine:
    network = load()
    stock = PaddedEngine(network)
    expected = [stock.run([prompt])[0] for prompt in probes]
    checks.check_sense(*expected[:2])
    if not network.is_packable:
        return stock
    try:
        packed = PackedEngine(network)
        if checks.agree(found := packed.run(probes), expected, dtype):
            return packed
        cause = f"its logits were {found}, not {expected}"
    except Exception as error:
        cause = repr(error)
    log.error("the fast path disagrees with the stock model, so the slower stock one is used", cause=cause)
    # Packing changed the model, so it is read again, once its memory is free.
    network.model.to("meta")
    return PaddedEngine(load())


def _measure_speed(engine: Engine, probes: list[Prompt], batch_tokens: int) -> Speed:
    """Warms the device up, so that the first deadlines are judged by its real speed."""

    def measure(prompt: Prompt, count: int) -> tuple[int, float]:
        started = time.perf_counter()
        engine.run([prompt] * count)
        heads = 1 if engine.shares_heads else count
        return heads * prompt.head_tokens + count * prompt.tail_tokens, time.perf_counter() - started

    short, long = probes[0], probes[-1]
    small = functools.partial(measure, short, 1)
    large = functools.partial(measure, long, max(batch_tokens // (2 * long.tail_tokens), 1))
    return Speed.from_two_batches(min(small(), small()), min(large(), large()))
